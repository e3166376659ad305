//! The managed Postgres, against the installed binaries.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use leasehold_postgres::Postgres;
use rustix::process::{Pid, Signal};
use sqlx::{Connection, PgConnection};

async fn connect(postgres: &Postgres) -> PgConnection {
    PgConnection::connect(postgres.url()).await.unwrap()
}

async fn commit_a_row(postgres: &Postgres) {
    let sql = "CREATE TABLE kept AS SELECT 7 AS n";
    sqlx::query(sql).execute(&mut connect(postgres).await).await.unwrap();
}

async fn assert_row_is_kept(postgres: &Postgres) {
    let query = sqlx::query_scalar::<_, i32>("SELECT n FROM kept");
    assert_eq!(query.fetch_one(&mut connect(postgres).await).await.unwrap(), 7);
}

fn server_pid(dir: &Path) -> Pid {
    Pid::from_raw(fs::read_to_string(dir.join("server.pid")).unwrap().parse().unwrap()).unwrap()
}

#[tokio::test]
async fn throwaways_are_separate_and_leave_nothing() {
    let mut all = Vec::new();
    for _ in 0..3 {
        all.push(Postgres::throwaway().await.unwrap());
        commit_a_row(all.last().unwrap()).await;
    }
    for postgres in all {
        let dir = postgres.private_dirs().remove(0);
        let pid = server_pid(&dir);
        assert_ne!(rustix::process::getpgid(Some(pid)).unwrap(), rustix::process::getpgrp());
        drop(postgres);
        assert!(!dir.exists());
        assert!(rustix::process::test_kill_process(pid).is_err());
    }
}

#[tokio::test]
async fn a_commit_survives_a_crash() {
    let postgres = Postgres::throwaway().await.unwrap();
    commit_a_row(&postgres).await;
    postgres.crash().await.unwrap();
    assert!(PgConnection::connect(postgres.url()).await.is_err());
    postgres.restart().await.unwrap();
    assert_row_is_kept(&postgres).await;
}

#[tokio::test]
async fn the_password_is_required() {
    let postgres = Postgres::throwaway().await.unwrap();
    let wrong = postgres.url().replace("leasehold:", "leasehold:x");
    let error = PgConnection::connect(&wrong).await.unwrap_err().to_string();
    assert!(error.contains("password authentication failed"), "{error}");
}

#[tokio::test]
async fn a_killed_server_is_noticed_and_restarts() {
    let postgres = Postgres::throwaway().await.unwrap();
    commit_a_row(&postgres).await;
    rustix::process::kill_process(server_pid(&postgres.private_dirs()[0]), Signal::KILL).unwrap();
    assert!(postgres.exited().await.to_string().contains("ended unexpectedly"));
    postgres.restart().await.unwrap();
    assert_row_is_kept(&postgres).await;
}

#[tokio::test]
async fn state_persists_under_a_long_odd_private_path_after_an_interrupted_initdb() {
    let parent = tempfile::tempdir().unwrap();
    let dir = parent.path().join("a, b's & ü".repeat(12));
    fs::create_dir_all(dir.join("cluster/data.new/base")).unwrap();
    let postgres = Postgres::start(&dir).await.unwrap();
    commit_a_row(&postgres).await;
    assert!(Postgres::start(&dir).await.unwrap_err().to_string().contains("another process"));

    let mut psql = Command::new(postgres.bin_dir().join("psql"));
    let output = psql.args([postgres.url(), "-XAtc", "SHOW fsync"]).output().unwrap();
    assert_eq!(output.stdout, b"on\n", "{output:?}");

    let (url, socket_dir) = (postgres.url().to_owned(), postgres.private_dirs().remove(1));
    postgres.stop().await.unwrap();
    drop(postgres);
    assert!(!socket_dir.exists());
    let postgres = Postgres::start(&dir).await.unwrap();
    assert_eq!(postgres.url(), url);
    assert_row_is_kept(&postgres).await;
}

/// The test runs itself again as the parent to kill.
#[tokio::test]
async fn the_server_dies_with_a_killed_parent_and_starts_again() {
    const CHILD_DIR: &str = "LEASEHOLD_TEST_POSTGRES_DIR";
    if let Some(dir) = env::var_os(CHILD_DIR) {
        let postgres = Postgres::start(dir).await.unwrap();
        commit_a_row(&postgres).await;
        eprintln!("committed");
        std::io::stdin().lines().count();
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    let mut parent = Command::new(env::current_exe().unwrap())
        .args(["the_server_dies_with_a_killed_parent", "--nocapture"])
        .env(CHILD_DIR, dir.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(parent.stderr.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "committed");
    parent.kill().unwrap();
    parent.wait().unwrap();

    let gone = async {
        while dir.path().join("cluster/data/postmaster.pid").exists() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), gone).await.expect("Postgres lives on");
    assert_row_is_kept(&Postgres::start(dir.path()).await.unwrap()).await;
}
