//! What a release stored opens whole, and what was built from its protos still works.
//!
//! `tests/releases/record` made the recording, with the release's own binary.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use leasehold_postgres::Postgres;
use serde_json::Value;
use sha2::{Digest, Sha256};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tempfile::TempDir;
use tokio_util::task::AbortOnDropHandle;

use crate::harness::{Deployment, Local, Outcome, Process, leasehold, scratch, until};

/// Where the project was when it was recorded.
const RECORDED_PROJECT: &str = "/tmp/leasehold-recording/project";

pub(crate) fn release_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/releases/0.1.0").join(name)
}

pub(crate) fn unpack_recording(into: &Path) {
    tar::Archive::new(fs::File::open(release_file("stored.tar")).unwrap()).unpack(into).unwrap();
}

/// The recording, and its database as the release left it.
async fn restored() -> (TempDir, Postgres) {
    let (dir, postgres) = (scratch(), Postgres::throwaway().await.unwrap());
    unpack_recording(dir.path());
    let dump = fs::read_to_string(dir.path().join("database.sql")).unwrap();
    let mut database = PgConnection::connect(postgres.url()).await.unwrap();
    sqlx::raw_sql(AssertSqlSafe(dump)).execute(&mut database).await.unwrap();
    (dir, postgres)
}

/// Today's core and worker, on what the release stored.
async fn upgraded() -> (Deployment, Local) {
    let ((dir, postgres), of_worker) = (restored().await, scratch());
    let stored = dir.path().join("leasehold");
    fs::rename(stored.join("local"), of_worker.path().join("state")).unwrap();
    if rustix::process::geteuid().is_root() {
        // Root's worker gives a sandbox's files to this user, and the recording has no owners.
        let mut hand_over = Command::new("sh");
        hand_over
            .args(["-c", "chown -hR 65530:65530 state/sandboxes/*/*/*/"])
            .current_dir(&of_worker);
        Outcome::of(hand_over, b"").await.ok();
    }
    let local = Local::start_in(of_worker).await;
    let read = |name| fs::read_to_string(stored.join(name)).unwrap().trim().to_owned();
    let (token, encryption_key) = (read("token"), read("encryption-key"));
    let flags = "--retention 3650days";
    let deployment = Deployment::on(dir, postgres, token, encryption_key, flags).await;
    deployment.ok(&format!("provider update local --endpoint {}", local.worker.address)).await;
    (deployment, local)
}

/// Whether `new` has all that `old` has. Fields may have been added.
fn covers(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(_), Value::Object(old)) => old.iter().all(|(key, it)| covers(&new[key], it)),
        (Value::Array(new), Value::Array(old)) => {
            old.iter().all(|old| new.iter().any(|new| covers(new, old)))
        }
        _ => new == old,
    }
}

#[tokio::test]
async fn every_list_shows_all_that_the_release_showed() {
    let (deployment, _local) = upgraded().await;
    let shown: serde_json::Map<String, Value> =
        serde_json::from_slice(&fs::read(deployment.path("shown.json")).unwrap()).unwrap();
    assert_eq!(shown.len(), 7);
    for (list, old) in shown {
        let new = deployment.json(&list).await;
        assert!(covers(&new, &old[0]), "{list} showed {old:#}\nand now shows {new:#}");
    }
}

#[tokio::test]
async fn a_live_lease_a_key_a_secret_and_a_template_still_work_and_all_can_be_destroyed() {
    let (deployment, local) = upgraded().await;
    let held = &deployment.json("lease list --holder held").await["leases"][0]["id"];
    for line in [format!("exec {}", held.as_str().unwrap()), "run".into()] {
        let line = format!("{line} --token-file caller-key -- sh -c 'echo $TOKEN; cat ~/tool'");
        assert_eq!(deployment.ok(&line).await, "stored\ninstalled");
    }
    deployment.ok("env delete local --revoke-leases --destroy-sandboxes --destroy-templates").await;
    assert!(deployment.ok("usage --by holder").await.contains("\nheld "));
    for shelf in ["sandboxes", "templates"] {
        for of_deployment in local.dir.path().join("state").join(shelf).read_dir().unwrap() {
            assert_eq!(of_deployment.unwrap().path().read_dir().unwrap().count(), 0);
        }
    }
}

#[tokio::test]
async fn the_releases_sandboxes_count_against_a_quota_and_its_lease_expires() {
    let (deployment, _local) = upgraded().await;
    let mut database = deployment.database().await;
    let is_done = "SELECT NOT EXISTS (TABLE migration_steps)";
    until("the migration is done", async || {
        sqlx::query_scalar(is_done).fetch_one(&mut database).await.unwrap()
    })
    .await;
    assert_eq!(crate::counts::miscounted(&mut database).await, [""; 0]);
    deployment.ok("env update local --max-sandboxes 2").await;
    deployment.fails("lease acquire local", &["QUOTA_EXCEEDED"]).await;

    // As a replica of the release renews it, which knows nothing of when expiry looks.
    let shorten = "UPDATE leases SET ttl = '1s', expires_at = now() + '1s' WHERE state = 'active'";
    assert_eq!(sqlx::raw_sql(shorten).execute(&mut database).await.unwrap().rows_affected(), 1);
    deployment.until_prints("events --type lease_ended", "expired").await;
}

#[tokio::test]
async fn the_work_in_a_kept_sandbox_comes_home_by_the_releases_baseline() {
    let (deployment, _local) = upgraded().await;
    let lease = deployment.acquire("local --reuse-key kept").await;
    let project = deployment.path("project").canonicalize().unwrap();
    let baseline = |dir: &str| {
        let key = Sha256::digest(format!("{}\0{dir}", lease.sandbox_id));
        let key: String = key[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        deployment.path("leasehold/sync").join(format!("baseline-{key}"))
    };
    fs::rename(baseline(RECORDED_PROJECT), baseline(project.to_str().unwrap())).unwrap();
    fs::write(project.join("mine"), "meanwhile\n").unwrap();
    let git = async |line: &str| {
        let mut git = Command::new("git");
        git.args(line.split(' ')).current_dir(&project);
        Outcome::of(git, b"").await.ok()
    };

    deployment.ok(&format!("pull {} project", lease.id)).await;
    assert_eq!(git("log --format=%an:%s").await, "Agent:work\nHost:base");
    assert_eq!(git("show --format= --name-status").await, "D\tdeleted\nM\tedited");
    assert_eq!(git("status --porcelain").await, " M mine\n?? excluded\n?? untracked");

    deployment.ok(&format!("push {} project", lease.id)).await;
    let inside = format!("exec {} -- sh -c 'ls; cat mine ~/runs; git status -s'", lease.id);
    assert_eq!(
        deployment.ok(&inside).await,
        "edited\nmine\nuntracked\nmeanwhile\nran\n M mine\n?? untracked"
    );
}

#[tokio::test]
async fn a_command_outlasts_an_emptying_of_tmp_in_a_sandbox_of_the_release() {
    let (deployment, local) = upgraded().await;
    let detach = async |lease: &str| {
        let script = "echo a; find /tmp -mindepth 1 -delete; echo b";
        let id = deployment.ok(&format!("exec {lease} --detach -- sh -c '{script}'")).await;
        assert_eq!(deployment.ok(&format!("attach {lease} {id}")).await, "a\nb");
        id
    };
    detach(&deployment.acquire("local --reuse-key kept").await.id).await;

    // One that has run since before the upgrade has no directory for the agent.
    let lease = deployment.acquire("local --reuse-key running").await;
    fs::remove_dir_all(local.dir.sandbox(&lease.sandbox_id).join("agent")).unwrap();
    let id = detach(&lease.id).await;
    let snapshot = deployment.ok(&format!("template capture {} --ttl 1h", lease.id)).await;
    deployment.ok(&format!("lease release {} --keep=stopped --wait", lease.id)).await;
    let resumed = deployment.acquire("local --reuse-key running").await;
    assert_eq!(deployment.ok(&format!("attach {} {id}", resumed.id)).await, "a\nb");
    let copy = deployment.acquire(&format!("local --template {snapshot}")).await;
    for lease in [resumed, copy] {
        let line = format!("exec {} -- find /home/sandbox -name '.leasehold-*'", lease.id);
        assert_eq!(deployment.ok(&line).await, "");
    }
}

#[tokio::test]
async fn a_migration_that_waits_for_a_lock_lets_renewals_pass() {
    let (dir, postgres) = restored().await;
    let connect = async || PgConnection::connect(postgres.url()).await.unwrap();
    let (mut slow, mut old_replica) = (connect().await, connect().await);
    sqlx::raw_sql("BEGIN; LOCK leases IN ROW EXCLUSIVE MODE").execute(&mut slow).await.unwrap();
    let mut migrate = leasehold(dir.path());
    migrate.args(["key", "create", "--role", "operator", "--database-url", postgres.url()]);
    let mut migrating = Process::spawn(migrate, dir.path().join("log"));

    let waits =
        "SELECT count(*) > 0 FROM pg_locks WHERE relation = 'leases'::regclass AND NOT granted";
    until("the migration waits", async || {
        sqlx::query_scalar(waits).fetch_one(&mut old_replica).await.unwrap()
    })
    .await;
    let renew = "SET lock_timeout = '30s'; UPDATE leases SET ttl = ttl WHERE ended_at IS NULL";
    assert_eq!(sqlx::raw_sql(renew).execute(&mut old_replica).await.unwrap().rows_affected(), 1);
    assert!(migrating.is_running());
    slow.close().await.unwrap();
    assert!(migrating.exit().await.success(), "{}", migrating.log());
}

/// A heartbeat as a replica of the release makes it.
const OLD_HEARTBEAT: &str =
    "SET application_name = 'leasehold'; UPDATE deployment SET heartbeat_at = now()";

#[tokio::test]
async fn beside_an_old_replica_its_indexes_stay_and_what_it_would_undo_is_refused() {
    let (dir, postgres) = restored().await;
    let read = |name| {
        fs::read_to_string(dir.path().join("leasehold").join(name)).unwrap().trim().to_owned()
    };
    let (token, key) = (read("token"), read("encryption-key"));
    let mut old = PgConnection::connect(postgres.url()).await.unwrap();
    // An index that a crash left half built, and labels that the release never indexed.
    let prepare = r#"UPDATE leases SET labels = '{"team": "old"}';
        CREATE INDEX leases_of_tenant ON leases (tenant, state, id);
        UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'leases_of_tenant'::regclass"#;
    sqlx::raw_sql(prepare).execute(&mut old).await.unwrap();
    let beating = AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            sqlx::raw_sql(OLD_HEARTBEAT).execute(&mut old).await.unwrap();
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }));
    let deployment = Deployment::on(dir, postgres, token, key, "--retention 3650days").await;
    let all = deployment.json("lease list --all").await;
    assert_eq!(deployment.json("lease list --all --label team=old").await, all);

    let (change, close) = ("env update local --reset template_id", "secret set shut --close");
    let (closed, budget) =
        (Outcome::of(deployment.command(close), b"x"), deployment.cli("budget set 1 --per day"));
    for outcome in <[_; 3]>::from(tokio::join!(deployment.cli(change), closed, budget)) {
        outcome.fails_with(&["WRONG_STATE", "finish the upgrade"]);
    }
    let mut database = deployment.database().await;
    let mut holds = async |condition: &str| {
        sqlx::query_scalar(AssertSqlSafe(format!("SELECT {condition}")))
            .fetch_one(&mut database)
            .await
            .unwrap()
    };
    until("the new indexes are built", async || {
        holds("bool_and(waits_for_old_replicas) FROM migration_steps").await
    })
    .await;
    assert!(
        holds("to_regclass('cleanup_queue') IS NOT NULL AND bool_and(indisvalid) FROM pg_index")
            .await
    );
    assert_eq!(deployment.json("lease list --all --label team=old").await, all);

    drop(beating);
    deployment.ok(change).await;
    until("the old ones are gone", async || {
        holds("count(*) = 0 AND to_regclass('cleanup_queue') IS NULL FROM migration_steps").await
    })
    .await;
}
