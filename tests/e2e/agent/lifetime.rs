//! The agent across restarts, upgrades and leases, and sandboxes where it cannot run or is root.

use leasehold_client::v1::*;
use leasehold_client::{Client, command};

use super::files::call;
use super::{Leased, sync};
use crate::exec::sleepers;
use crate::harness::{Deployment, Link, Outcome, Process, reason, socket_of, until};
use crate::upgrades::release_file;
use crate::workspaces::job::Site;

#[tokio::test]
async fn a_later_lease_cuts_the_streams_of_a_replica_that_has_lost_postgres() {
    let (deployment, _local) = Deployment::with_local("").await;
    let (dir, link) = Link::for_any_user(&deployment.postgres);
    let own_dir = socket_of(&deployment.postgres).parent().unwrap().display().to_string();
    let url = deployment.postgres.url().replace(&own_dir, dir.path().to_str().unwrap());
    assert_ne!(url, deployment.postgres.url());
    let mut serve = deployment.serve(1);
    serve.env("DATABASE_URL", url);
    let _replica = Process::spawn(serve, deployment.path("core-1.log"));
    until("it answers", async || deployment.answers(1).await).await;
    let old = Client::new(deployment.core_address(1), &deployment.token).unwrap();

    let first = Leased::acquire(&deployment, "local", "k").await;
    first.ok("exec", "--detach -i --id cat -- cat").await;
    let (_input, mut attached) =
        old.exec(&first.id, command(["sleep", "300"]), None).await.unwrap();
    let request = AttachExecRequest {
        lease_id: first.id.clone(),
        exec_id: "cat".into(),
        ..Default::default()
    };
    let mut following = old.execs().attach_exec(request).await.unwrap().into_inner();
    link.redirect("/nowhere".into());
    link.cut();

    let next = first.keep_and_resume("running").await;
    next.client.detached_input(&next.id, "cat").write("secret".into()).await.unwrap();
    assert_eq!(reason(attached.next().await), ErrorReason::LeaseEnded);
    assert_eq!(reason(following.message().await), ErrorReason::LeaseEnded);
    assert_eq!(sleepers(&deployment, &next.id).await, 0);
}

#[tokio::test]
async fn an_epoch_from_the_future_does_not_lock_an_active_lease_out() {
    let (deployment, _local) = Deployment::with_local("").await;
    let first = Leased::acquire(&deployment, "local", "k").await;
    first
        .sh(&format!(
            "cd $LEASEHOLD_AGENT_HOME/.leasehold-*; ln -sfn '9000000000000000000 {}' epoch",
            first.id
        ))
        .await;
    assert_eq!(first.keep_and_resume("running").await.sh("echo in").await, "in\n");
}

#[tokio::test]
async fn a_command_whose_sandbox_was_killed_is_lost_and_never_starts_again() {
    let (deployment, local) = Deployment::with_local("").await;
    let sandbox = Leased::acquire(&deployment, "local", "k").await;
    let start = "--detach --id once -- sh -c 'echo ran >>log; sleep 300'";
    sandbox.ok("exec", start).await;
    until("it runs", async || sleepers(&deployment, &sandbox.id).await == 1).await;
    let keeper = local.dir.sandbox(&sandbox.lease.sandbox_id).join("keeper.sock");
    let mut keeper = std::os::unix::net::UnixStream::connect(short(&keeper, &deployment)).unwrap();
    std::io::Write::write_all(&mut keeper, b"S").unwrap();
    std::io::Read::read_to_end(&mut keeper, &mut Vec::new()).unwrap();

    until("it answers", async || sandbox.cli("exec", start).await.code == Some(0)).await;
    assert_eq!(sandbox.exec("once").await.state(), ExecState::Lost);
    assert_eq!(sandbox.sh("cat log").await, "ran\n");
}

/// A socket's path must be short.
fn short(socket: &std::path::Path, deployment: &Deployment) -> std::path::PathBuf {
    let link = deployment.path("short");
    std::os::unix::fs::symlink(socket, &link).unwrap();
    link
}

#[tokio::test]
async fn the_commands_of_the_first_release_stay_attachable_and_never_start_again() {
    let site = Site::start().await;
    let sandbox = Leased::acquire(&site.deployment, "raw", "k").await;
    let supervisor = std::fs::read_to_string(release_file("supervise.sh")).unwrap();
    let scripts = [
        ("running", "echo ran >>log; echo before; sleep 300"),
        ("finished", "echo out; echo err >&2; exit 3"),
    ];
    for (id, script) in scripts {
        let dir = format!("/tmp/leasehold-execs/{}/{id}", sandbox.id);
        let start = r#": "$(setsid setsid sh -c "$0" leasehold-exec "$@" </dev/null 2>/dev/null)""#;
        let start = command(["sh", "-c", start, &supervisor, &dir, "sh", "0", "sh", "-c", script]);
        sandbox.client.run(&sandbox.id, start).await.unwrap();
        sandbox.ok("exec", &format!("--detach --id {id} -- sh -c '{script}'")).await;
    }
    sandbox.cli("exec", "--detach --id finished -- true").await.fails_with(&["ALREADY_EXISTS"]);
    let finished = sandbox.cli("attach", "finished").await;
    assert_eq!((&*finished.stdout, &*finished.stderr, finished.code), ("out", "err\n", Some(3)));

    let next = sandbox.keep_and_resume("running").await;
    until("it has begun", async || next.exec("running").await.stdout_size > 0).await;
    assert_eq!(next.exec("running").await.state(), ExecState::Running);
    next.ok("signal", "running").await;
    let ended = next.cli("attach", "running").await;
    assert_eq!((&*ended.stdout, ended.code), ("before", Some(143)));
    assert_eq!(next.sh("cat log").await, "ran\n");
}

#[tokio::test]
async fn another_build_starts_beside_the_old_and_leaves_its_commands_alone() {
    let mut site = Site::start().await;
    let deployment = &mut std::sync::Arc::get_mut(&mut site).unwrap().deployment;
    let lease = deployment.acquire("raw").await.id;
    deployment.ok(&format!("exec {lease} --detach -i --id cat -- cat")).await;

    let agents = deployment.path("agents");
    std::fs::create_dir(&agents).unwrap();
    deployment
        .fails(&format!("serve --agent-dir {}", agents.display()), &["leasehold-agent-aarch64"])
        .await;
    std::fs::write(agents.join("leasehold-agent-vax"), "another build").unwrap();
    deployment.cores[0].command.env("LEASEHOLD_AGENT_DIR", agents);
    deployment.crash_core().await;

    let typed =
        Outcome::of(deployment.command(&format!("attach {lease} cat -i")), b"still here").await;
    assert_eq!(typed.ok(), "still here");
    let builds = format!(
        "exec {lease} -- sh -c 'ls $LEASEHOLD_AGENT_HOME/.leasehold-*/agent-*.sock | wc -l'"
    );
    assert_eq!(deployment.ok(&builds).await, "2");
}

#[tokio::test]
async fn input_survives_a_crash_of_the_core_and_of_the_worker() {
    let (mut deployment, mut local) = Deployment::with_local("").await;
    let (lease, client) = (deployment.acquire("local").await.id, deployment.client.clone());
    deployment.ok(&format!("exec {lease} --detach -i --id sum -- sh -c 'until [ -e go ]; do sleep 0.1; done; uniq -c'")).await;
    let mut input = client.detached_input(&lease, "sum");
    let (sent, mut progress) = tokio::sync::watch::channel(0);
    let typing = async {
        for number in 0..6 {
            input.write(format!("{number}\n").repeat(200_000).into()).await.unwrap();
            sent.send_replace(number);
        }
        input.close().await.unwrap();
    };
    let crashes = async {
        // By then the command's input is backed up.
        progress.wait_for(|number| *number >= 1).await.unwrap();
        deployment.crash_core().await;
        local.worker.process.kill();
        local.worker.revive().await;
        until("it is told", async || {
            deployment.cli(&format!("exec {lease} -- touch go")).await.code == Some(0)
        })
        .await;
    };
    tokio::join!(typing, crashes);
    let counts = deployment.ok(&format!("attach {lease} sum")).await;
    assert_eq!(
        Vec::from_iter(counts.lines().map(str::trim)),
        Vec::from_iter((0..6).map(|n| format!("200000 {n}")))
    );
}

#[tokio::test]
async fn commands_in_a_row_share_a_connection_and_one_that_left_children_does_not_doom_them() {
    let site = Site::start().await;
    for route in ["local", "raw"] {
        let sandbox = Leased::acquire(&site.deployment, route, "k").await;
        assert_eq!(sandbox.sh("echo $PPID").await, sandbox.sh("echo $PPID").await);
        sandbox.sh("sleep 300 >/dev/null 2>&1 &").await;
        assert_eq!(sandbox.cli("exec", "--timeout 100ms -- sleep 9").await.code, Some(124));
        assert_eq!(sleepers(&site.deployment, &sandbox.id).await, 1);
    }
}

#[tokio::test]
async fn without_an_agent_the_released_calls_work_and_the_rest_say_why_not() {
    let site = Site::start().await;
    for route in ["script", "script64"] {
        let sandbox = Leased::acquire(&site.deployment, route, "k").await;
        site.local.dir.disguise(&sandbox.lease.sandbox_id);
        let cause = ["Linux vax", "--agent-dir", "CAPABILITY_UNSUPPORTED"];
        sandbox.cli("exec", "--detach -- true").await.fails_with(&cause);
        sandbox.cli("exec", "--user root -- true").await.fails_with(&cause);
        assert_eq!(
            reason(call!(sandbox.read_file(ReadFileRequest { path: "/etc/passwd" }))),
            ErrorReason::CapabilityUnsupported
        );
        call!(sandbox.write_file(WriteFileRequest { path: "/workspace/note", content: "1" }))
            .unwrap();
        assert_eq!(
            call!(sandbox.read_file(ReadFileRequest { path: "note" })).unwrap().content,
            "1"
        );

        let job = sync::Job::new(sandbox);
        sync::what_the_sandbox_wrote_before_the_first_push_stays(&job).await;
        sync::what_it_writes_during_a_push_stays(&job).await;
    }
}

#[tokio::test]
async fn a_write_with_no_room_is_a_typed_error_and_the_old_file_stays() {
    let (deployment, _local) = Deployment::with_local("").await;
    let sandbox = Leased::acquire(&deployment, "local --disk 1MiB", "k").await;
    sandbox.sh("head -c 600000 /dev/zero >file").await;
    for (size, append) in [(1_200_000, false), (600_000, true)] {
        let written = call!(sandbox.write_file(WriteFileRequest {
            path: "file",
            content: vec![1; size],
            append: append
        }));
        assert_eq!(reason(written), ErrorReason::NoSpace);
        assert_eq!(sandbox.sh("ls -A; wc -c <file").await, "file\n600000\n");
    }
    let read_only = call!(sandbox.write_file(WriteFileRequest { path: "/usr/new" }));
    assert_eq!(reason(read_only), ErrorReason::FilePermissionDenied);
}

#[tokio::test]
async fn only_a_sandbox_whose_user_is_root_can_name_another() {
    let (deployment, _local) = Deployment::with_local("").await;
    let sandbox = Leased::acquire(&deployment, "local", "k").await;
    assert_eq!(sandbox.ok("exec", "--user sandbox -- id -un").await, "sandbox");
    sandbox.cli("exec", "--user root -- id").await.fails_with(&["not root", "PERMISSION_DENIED"]);
    sandbox.cli("exec", "--user stranger -- id").await.fails_with(&["no user", "stranger"]);
}

#[tokio::test]
#[ignore = "needs root"]
async fn as_root_a_command_and_a_file_have_the_rights_of_their_user_who_cannot_reach_the_agent() {
    let (deployment, mut local) = Deployment::with_local("").await;
    local.worker.process.kill();
    local.worker.process.command.arg("--unconfined");
    local.worker.revive().await;
    let sandbox = Leased::acquire(&deployment, "local", "k").await;
    let shared = crate::harness::scratch();
    let dir = shared.path().display();
    sandbox.sh(&format!("cd {dir}; chmod 777 .; echo root >secret; chmod 600 secret")).await;

    let script = "id -un; echo $USER >/dev/stdout";
    assert_eq!(
        sandbox.ok("exec", &format!("--user nobody --cwd / -- sh -c '{script}'")).await,
        "nobody\nnobody"
    );
    let id =
        sandbox.ok("exec", "--detach -t --user 65534 --cwd / -- sh -c 'id -un >/dev/tty'").await;
    assert_eq!(sandbox.ok("attach", &id).await, "nobody");
    let written =
        call!(sandbox.write_file(WriteFileRequest { path: format!("{dir}/own"), user: "nobody" }));
    assert_eq!(written.unwrap().file.unwrap().user_id, 65534);
    let read =
        call!(sandbox.read_file(ReadFileRequest { path: format!("{dir}/secret"), user: "nobody" }));
    assert_eq!(reason(read), ErrorReason::FilePermissionDenied);
    let rewritten = call!(
        sandbox.write_file(WriteFileRequest { path: format!("{dir}/own"), content: "root's" })
    );
    assert_eq!(rewritten.unwrap().file.unwrap().user_id, 65534);
    assert_eq!(sandbox.sh("stat -c '%a %u' $LEASEHOLD_AGENT_HOME/.leasehold-*").await, "700 0\n");
    sandbox
        .cli("exec", "--user nobody --cwd / -- sh -c 'ls /proc/$PPID/fd'")
        .await
        .fails_with(&["denied"]);
}

#[tokio::test]
async fn a_detached_command_outlasts_an_emptying_of_tmp() {
    let (deployment, _local) = Deployment::with_local("").await;
    let sandbox = Leased::acquire(&deployment, "local", "k").await;
    let id = sandbox
        .ok("exec", "--detach -- sh -c 'echo a; find /tmp -mindepth 1 -delete; echo b'")
        .await;
    assert_eq!(sandbox.ok("attach", &id).await, "a\nb");
    assert_eq!(
        sandbox.keep_and_resume("stopped").await.ok("execs", "").await.matches(&id).count(),
        1
    );
}
