//! What every confined sandbox gets, as whichever user runs the tests: a network and limits of its own.
//! `machine` has what needs root to set up.

use crate::harness::{Deployment, Local, until};

/// Prints what the server on a port of the sandbox's loopback says.
fn fetch(port: u16) -> String {
    format!("bash -c 'cat </dev/tcp/127.0.0.1/{port}'")
}

#[tokio::test]
async fn each_sandbox_has_a_loopback_of_its_own() {
    let (deployment, _local) = Deployment::with_local("").await;
    let on_host = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let server = r#"import socket, sys
server = socket.create_server(("", 3000))
print(flush=True)
while True: server.accept()[0].sendall(sys.argv[1].encode())"#;
    let mut leases = Vec::new();
    for _ in 0..2 {
        let lease = deployment.ok("lease acquire local").await;
        deployment.ok(&format!("exec {lease} --detach -- python3 -c '{server}' {lease}")).await;
        leases.push(lease);
    }
    for lease in leases {
        let own = format!("exec {lease} -- {}", fetch(3000));
        until("its server answers", async || deployment.cli(&own).await.code == Some(0)).await;
        assert_eq!(deployment.ok(&own).await, lease);
        let hosts = format!("exec {lease} -- {}", fetch(on_host.local_addr().unwrap().port()));
        deployment.fails(&hosts, &["Connection refused"]).await;
    }
}

/// Each test of a limit takes a bounded amount. The worker must have `--max-processes 64`.
pub(crate) async fn check_limits(deployment: &Deployment, flags: &str) {
    let acquire = format!("lease acquire local --memory 64MiB --disk 32MiB {flags}");
    let (lease, neighbour) = (deployment.ok(&acquire).await, deployment.ok(&acquire).await);
    let sh =
        |script: &str| format!("exec {lease} -- bash -c {}", shlex::try_quote(script).unwrap());
    let stats = async |lease: &str| {
        let id = deployment.lease(lease).await.sandbox_id;
        deployment.json(&format!("sandbox get {id}")).await["stats"].clone()
    };
    deployment.ok(&format!("exec {lease} --detach --id calm -- sleep 600")).await;

    // `tail` keeps a line in memory until its end.
    let hog = "exec tail < <(head -c 300M /dev/zero; exec sleep 20 2>&-) >/dev/null";
    deployment.fails(&sh(hog), &["ran out of memory"]).await;

    // Without a cgroup, only a look while the sandbox is full can tell.
    let forks = "pipe $ended, $alive;
for (1..100) {
    if (defined($child = fork)) { $child or close($alive), <$ended>, exit }
    else { $refused = 1; select undef, undef, undef, 0.05 }
}
exit $refused";
    deployment
        .fails(&format!("exec {lease} -- perl -e '{forks}'"), &["ran out of processes"])
        .await;
    let processes =
        async || stats(&lease).await["processes"].as_str().unwrap().parse::<u32>().unwrap();
    until("they have ended", async || processes().await < 16).await;

    deployment.fails(&sh("head -c 100M /dev/zero >one"), &["limit on disk"]).await;
    deployment.fails(&sh("echo more >two"), &["limit on disk"]).await;
    assert_eq!(
        stats(&lease).await["limitsHit"],
        serde_json::json!(["memory", "processes", "disk"])
    );
    deployment.ok(&sh("rm one two")).await;
    until("it can write again", async || {
        deployment.cli(&sh("echo more >two")).await.code == Some(0)
    })
    .await;
    // Many files, and files that have no name, count as well.
    let many = "for n in $(seq 300); do head -c 1M /dev/zero >/tmp/f$n || exit; sleep 0.01; done";
    deployment.fails(&sh(many), &["limit on disk"]).await;
    deployment.ok(&sh("rm /tmp/f*")).await;
    until("it can write again", async || {
        deployment.cli(&sh("echo more >two")).await.code == Some(0)
    })
    .await;
    let nameless = "for n in $(seq 300); do exec {f}>f; rm f; head -c 1M /dev/zero >&$f || exit; sleep 0.01; done";
    let outcome = deployment.cli(&sh(nameless)).await;
    assert_eq!(outcome.code, Some(128 + libc::SIGXFSZ), "{outcome:?}");

    assert!(deployment.ok(&format!("execs {lease}")).await.contains("RUNNING"));
    deployment.ok(&format!("exec {neighbour} -- sh -c 'head -c 20M /dev/zero >f'")).await;
    let used = stats(&neighbour).await;
    assert!(used["limitsHit"].is_null(), "{used}");
    assert!(
        (20 << 20..21 << 20).contains(&used["diskBytes"].as_str().unwrap().parse().unwrap()),
        "{used}"
    );
}

#[tokio::test]
async fn whoever_hits_a_limit_suffers_alone_and_is_told_which() {
    for flags in [&["--max-processes=64"][..], &["--max-processes=64", "--cgroup=none"]] {
        let (deployment, local) = (Deployment::start().await, Local::with(flags).await);
        deployment.register("local", &local.worker.address).await;
        check_limits(&deployment, "").await;
    }
}

/// The agent compares this count before and after a command, so one wrong reading misleads.
#[tokio::test]
async fn without_a_cgroup_the_count_of_hits_never_falls_while_it_is_rewritten() {
    let deployment = Deployment::start().await;
    let local = Local::with(&["--max-processes=64", "--cgroup=none"]).await;
    deployment.register("local", &local.worker.address).await;
    let lease = deployment.ok("lease acquire local --memory 64MiB").await;
    let watch = r#"pipe $ended, $alive;
while ($hits < 20) {
    if ($children < 100 && defined($child = fork)) {
        $child or close($alive), <$ended>, exit;
        $children++;
    }
    open $file, "/sys/fs/cgroup/pids.events" or next;
    ($read) = <$file> =~ /(\d+)/;
    $read >= $hits or die "it fell from $hits";
    $hits = $read;
}"#;
    deployment.ok(&format!("exec {lease} --timeout 50s -- perl -e '{watch}'")).await;
}

#[tokio::test]
async fn a_workers_flags_cap_sizes_and_keep_space_free() {
    let deployment = Deployment::start().await;
    let local = Local::with(&["--max-memory=128MiB", "--min-free-disk=1000TiB"]).await;
    deployment.register("local", &local.worker.address).await;
    assert_eq!(deployment.json("env probe local").await["settings"]["memory"], "128MiB");
    deployment.fails("env update local --memory 1GiB", &["worker allows", "128MiB"]).await;
    deployment.fails("lease acquire local", &["PROVIDER_QUOTA", "--min-free-disk"]).await;
}

#[tokio::test]
async fn dangerous_system_calls_are_refused() {
    let (deployment, _local) = Deployment::with_local("").await;
    let lease = deployment.ok("lease acquire local").await;
    let call = "import ctypes, errno, sys
ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, map(int, sys.argv[1:])))
print(errno.errorcode.get(ctypes.get_errno()))";
    let flags = (libc::CLONE_NEWUSER | libc::CLONE_NEWNS).into();
    for (arguments, expected) in [
        ([libc::SYS_keyctl, 0, -3], "EPERM"),
        ([libc::SYS_io_uring_setup, 0, 0], "EPERM"),
        ([libc::SYS_userfaultfd, 1, 0], "EPERM"),
        ([libc::SYS_unshare, flags, 0], "EPERM"),
        ([libc::SYS_personality, 0x40000, 0], "EPERM"),
        ([libc::SYS_socket, libc::AF_ALG.into(), 5], "EAFNOSUPPORT"),
        ([libc::SYS_fallocate, 1, 1], "ENOTSUP"),
        ([libc::SYS_ioctl, 1, 0x4030_5828], "ENOTSUP"),
        ([libc::SYS_clone3, 0, 0], "ENOSYS"),
        ([458, 0, 0], "ENOSYS"),
        ([libc::SYS_unshare, libc::CLONE_NEWUSER.into(), 0], "None"),
    ] {
        let arguments = arguments.map(|it| it.to_string()).join(" ");
        let found =
            deployment.ok(&format!("exec {lease} -- python3 -c '{call}' {arguments}")).await;
        assert_eq!(found, expected, "{arguments}");
    }
}

#[tokio::test]
async fn a_sandbox_whose_folder_is_moved_away_still_ends() {
    let (deployment, local) = Deployment::with_local("").await;
    let (lease, sleeper) =
        (deployment.ok("lease acquire local").await, super::worker::Sleeper::new());
    deployment.ok(&format!("exec {lease} --detach -- {sleeper}")).await;
    sleeper.reaches(1).await;
    let id = deployment.lease(&lease).await.sandbox_id;
    std::fs::rename(local.dir.sandbox(&id), local.dir.path().join("elsewhere")).unwrap();
    deployment.ok("env delete local --revoke-leases --destroy-sandboxes").await;
    assert_eq!(sleeper.count(), 0);
    assert_eq!(crate::crash::machine::leftovers(&local.dir, &[id].into()), [].into());
}
