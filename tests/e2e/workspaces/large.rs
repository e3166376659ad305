//! Memory and deltas at a large size.

use std::fs;
use std::io::Write;
use std::time::Instant;

use super::job::{Job, Site};

const MAX_MIB: u64 = 200;

/// Runs the CLI, and returns the most memory that it held, in MiB.
async fn measured(job: &Job, verb: &str) -> u64 {
    let (began, mut command) = (Instant::now(), job.command(&[verb]));
    let peak = tokio::task::spawn_blocking(move || {
        #[allow(clippy::zombie_processes)] // `wait4` reaps it.
        let child = command.spawn().unwrap();
        // SAFETY: all zeroes are a valid `rusage`, and both pointers are valid for the call.
        let (status, usage) = unsafe {
            let (mut status, mut usage) = (0, std::mem::zeroed());
            libc::wait4(child.id() as i32, &mut status, 0, &mut usage);
            (status, usage)
        };
        assert_eq!(status, 0);
        usage.ru_maxrss as u64 / 1024
    });
    let peak = peak.await.unwrap();
    println!("{verb}: {:.1?}, client {peak} MiB", began.elapsed());
    peak
}

async fn there_and_back(job: &Job, fingerprint: &str) {
    let mut peak = measured(job, "push").await;
    let pushed = job.on_host(fingerprint);
    job.in_sandbox("mv in out").await;
    peak = peak.max(measured(job, "pull").await);
    assert_eq!(job.on_host(&format!("test ! -e in; {fingerprint}")), pushed);
    let core = job.site.deployment.cores[0].peak_memory();
    let worker = job.site.local.worker.process.peak_memory();
    println!("so far: core {core} MiB, worker {worker} MiB");
    assert!(peak.max(core).max(worker) < MAX_MIB);
}

#[tokio::test]
#[ignore = "takes minutes, and 8 GiB of disk"]
async fn a_2_gib_file_and_100_000_files_go_in_and_out_in_flat_memory() {
    let site = Site::start().await;
    let job = site.job("local", false).await;
    job.on_host("head -c 2G /dev/urandom >in");
    there_and_back(&job, "cat * | cksum").await;
    job.on_host("rm out");
    job.in_sandbox("rm out").await;

    for dir in (0..1000).map(|dir| job.dir.join(format!("in/package-{dir}/src"))) {
        fs::create_dir_all(&dir).unwrap();
        for file in 0..100 {
            let mut content = [0; 4096];
            rand::fill(&mut content[..]);
            fs::File::create(dir.join(format!("module-{file}.rs")))
                .unwrap()
                .write_all(&content)
                .unwrap();
        }
    }
    there_and_back(&job, "cd *; find . -type f | sort | xargs cat | cksum").await;

    let edit = |name| format!("for f in out/*/src/{name}; do echo edit >>$f; done");
    job.on_host(&edit("module-1.rs"));
    job.wire.take_count();
    let (pushed, on_wire) = (job.push().await, job.wire.take_count());
    println!("1% push: {} bytes of content, {on_wire} on the wire", pushed.bytes);
    job.in_sandbox(&edit("module-2.rs")).await;
    let (pulled, on_wire) = (job.pull().await.changes, job.wire.take_count());
    println!("1% pull: {} bytes of content, {on_wire} on the wire", pulled.bytes);
    assert_eq!((pushed.written.len(), pulled.written.len()), (1000, 1000));
}
