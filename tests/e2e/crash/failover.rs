//! A failover that loses no commit, as a managed Postgres does it.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use leasehold_postgres::Postgres;
use sqlx::{Connection, PgConnection};

use crate::harness::{Link, Outcome, until};

/// Gives `primary` a synchronous standby, crashes it, and returns the promoted standby.
///
/// `url` reaches whichever server has its socket in the `host` that is added to it.
pub(super) async fn fail_over(primary: &Postgres, url: &str) -> Postgres {
    let url_of = |it: &Postgres| format!("{url}&host={}", it.url().rsplit_once("host=").unwrap().1);
    let standby = Postgres::throwaway().await.unwrap();
    standby.stop().await.unwrap();
    let data = standby.private_dirs()[0].join("cluster/data");
    let owner = data.metadata().unwrap();
    std::fs::remove_dir_all(&data).unwrap();
    let (open, _replication) = Link::for_any_user(primary);
    let mut copy = Command::new(primary.bin_dir().join("pg_basebackup"));
    copy.args(["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]);
    // Without a slot, a checkpoint can remove the log that the standby has yet to fetch.
    copy.args(["--create-slot", "--slot=standby"]);
    copy.args(["--dbname", &format!("{url}&host={}", open.path().display()), "--pgdata"])
        .arg(&data);
    Outcome::of(copy, b"").await.ok();
    let mut hand_over = Command::new("chown");
    hand_over.args(["-R", &format!("{}:{}", owner.uid(), owner.gid())]).arg(&data);
    Outcome::of(hand_over, b"").await.ok();
    standby.restart().await.unwrap();

    let mut old = PgConnection::connect(&url_of(primary)).await.unwrap();
    for statement in ["ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()"]
    {
        sqlx::raw_sql(statement).execute(&mut old).await.unwrap();
    }
    // The checkpointer is what tells commits to wait, and it reads the settings before it works.
    sqlx::raw_sql("CHECKPOINT").execute(&mut old).await.unwrap();
    let written: String =
        sqlx::query_scalar("SELECT pg_current_wal_lsn()::text").fetch_one(&mut old).await.unwrap();
    let has_it = "SELECT count(*) > 0 FROM pg_stat_replication WHERE sync_state = 'sync' AND flush_lsn >= $1::pg_lsn";
    until("the standby has all that was committed without it", async || {
        sqlx::query_scalar(has_it).bind(&written).fetch_one(&mut old).await.unwrap()
    })
    .await;

    primary.crash().await.unwrap();
    let mut new = PgConnection::connect(&url_of(&standby)).await.unwrap();
    assert!(
        sqlx::query_scalar::<_, bool>("SELECT pg_promote()").fetch_one(&mut new).await.unwrap()
    );
    standby
}
