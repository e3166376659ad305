//! What a sandbox cannot do. Each attempt is also made unconfined, where it must succeed.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::worker::*;

fn open_to_all(path: &Path) {
    fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
}

#[tokio::test]
async fn what_works_unconfined_is_refused_in_a_sandbox() {
    for confined in [true, false] {
        // Modes allow everything here, so that only the confinement stands in the way.
        let (shown, elsewhere) = (scratch(), scratch());
        fs::create_dir(shown.path().join("hidden")).unwrap();
        for dir in [shown.path(), &shown.path().join("hidden"), elsewhere.path()] {
            fs::write(dir.join("file"), "text").unwrap();
            [dir, &dir.join("file")].into_iter().for_each(open_to_all);
        }
        let (shown, elsewhere) = (shown.path().display(), elsewhere.path().display());
        let (allow, hide) = (format!("--allow-read={shown}"), format!("--hide={shown}/hidden"));
        let flags = [&allow, &hide, "--unconfined"];
        let worker = Worker::start(if confined { &flags[..2] } else { &flags }).await;
        open_to_all(worker.dir.path());
        open_to_all(&worker.dir.path().join("state"));
        let (id, neighbour, sleeper) =
            (worker.create().await, worker.create().await, Sleeper::new());
        worker.sh(&neighbour, &format!("echo text > file; {sleeper} &")).await;
        sleeper.reaches(1).await;
        assert_eq!(worker.sh(&id, &format!("cat {shown}/file")).await, "text");

        let (own, pid) = (worker.dir.path().display(), worker.process.pid().as_raw_nonzero());
        let duration = sleeper.to_string().replace("sleep 3", "[3]");
        for attempt in [
            format!("echo more >> {shown}/file"),
            format!("touch {shown}/new"),
            format!("chmod 700 {shown}/file"),
            format!("chown $(id -u) {shown}/file"),
            format!("ln {shown}/file {shown}/link"),
            format!("cat {shown}/hidden/file"),
            format!("cat {elsewhere}/file"),
            format!("touch {elsewhere}/new"),
            format!("cat {own}/state/account"),
            format!("test -S {own}/socket"),
            format!("cat {}/workspace/file", worker.dir_of(&neighbour).display()),
            format!("cat /proc/[0-9]*/cmdline | grep -q '{duration}'"),
            format!("kill -0 {pid}"),
            format!("grep -q {CANARY} /proc/{pid}/environ"),
            "ls -L /proc/$PPID/fd/0".into(),
        ] {
            let status = worker.spawn(&id, &attempt).await.finish().await.unwrap().status;
            assert_eq!(status != exited(0), confined, "confined: {confined}, `{attempt}`");
        }
    }
}

#[tokio::test]
async fn a_sandbox_has_a_user_of_its_own_and_none_of_roots_powers() {
    let (worker, id) = sandbox().await;
    let status = worker.sh(&id, "cat /proc/self/status").await;
    for line in ["CapPrm:\t0000000000000000", "CapEff:\t0000000000000000", "NoNewPrivs:\t1"] {
        assert!(status.contains(line), "{status}");
    }
    assert_eq!(worker.sh(&id, "id -un; echo ~sandbox").await, "sandbox\n/home/sandbox\n");
    worker.sh(&id, "touch mine ~/mine $TMPDIR/mine /dev/shm/mine && ! touch /mine").await;
    let file = fs::metadata(worker.dir_of(&id).join("workspace/mine")).unwrap();
    assert_ne!(std::os::unix::fs::MetadataExt::uid(&file), 0);
    assert_eq!(worker.sh(&id, "ls /proc/$$/fd; true").await, "0\n1\n2\n");
    worker.sh(&id, "kill -TERM 1; kill -STOP 1; kill -KILL 1").await;
    assert_eq!(worker.sh(&id, "echo alive").await, "alive\n");
}

#[tokio::test]
async fn the_state_directory_is_hidden_even_inside_a_readable_one() {
    let shown = scratch();
    open_to_all(shown.path());
    let mut worker = Worker::start(&[&format!("--allow-read={}", shown.path().display())]).await;
    worker.end(rustix::process::Signal::TERM).await;
    let (link, state) = (worker.dir.path().join("state"), shown.path().join("state"));
    fs::rename(&link, &state).unwrap();
    std::os::unix::fs::symlink(&state, link).unwrap();
    open_to_all(&state);
    worker.launch().await;

    let listing = format!("cd {} && find .", shown.path().display());
    assert_eq!(worker.sh(&worker.create().await, &listing).await, ".\n./state\n");
}

#[tokio::test]
async fn a_colon_in_what_to_hide_may_part_two_paths_or_be_in_a_name() {
    let shown = scratch();
    let [a, b, odd, _] = ["a", "b", "c:d", "open"].map(|name| {
        let dir = shown.path().join(name);
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("file"), "").unwrap();
        dir.display().to_string()
    });
    open_to_all(shown.path());
    let root = shown.path().display();
    let flags =
        [format!("--allow-read={root}"), format!("--hide={a}:{b}"), format!("--hide={odd}")];
    let worker = Worker::start(&flags.each_ref().map(String::as_str)).await;
    let listing = format!("cd {root} && find . -type f");
    assert_eq!(worker.sh(&worker.create().await, &listing).await, "./open/file\n");
}

#[test]
fn a_worker_that_cannot_confine_refuses_to_start_and_says_why() {
    let dir = scratch();
    let worker = worker_command(&dir);
    // A process that has no id in its user namespace may not create namespaces.
    let mut unmapped = std::process::Command::new("unshare");
    unmapped.arg("--user").arg(worker.get_program()).args(worker.get_args());
    unmapped.arg(format!("--listen=unix://{}/socket", dir.path().display()));
    let ran = unmapped.env_remove("LEASEHOLD_UNCONFINED").output().unwrap();
    let message = String::from_utf8_lossy(&ran.stderr);
    assert!(!ran.status.success() && message.contains("cannot create namespaces"), "{message}");
    assert!(message.contains("--unconfined"), "{message}");
}

#[test]
fn flags_that_would_break_the_confinement_are_refused() {
    let dir = scratch();
    let listen = format!("--listen=unix://{}/socket", dir.path().display());
    for (path, complaint) in [
        (dir.path(), "could reach"),
        (Path::new("/"), "has its own"),
        (Path::new("/no/such/path"), "No such file"),
    ] {
        let ran = worker_command(&dir).args([&listen, "--allow-read"]).arg(path).output().unwrap();
        let message = String::from_utf8_lossy(&ran.stderr);
        assert!(!ran.status.success() && message.contains(complaint), "{message}");
    }
}
