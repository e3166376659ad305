//! The yardstick P: what Postgres itself does for one claim and one fenced settle, in two commits.

use anyhow::{Context, Result};
use tokio::process::Command;

use crate::rig::{Rig, output};

const SET_UP: [&str; 2] = [
    "DROP TABLE IF EXISTS yardstick;
     CREATE TABLE yardstick (
         id bigint PRIMARY KEY, state int NOT NULL DEFAULT 0, epoch bigint NOT NULL DEFAULT 0,
         due timestamptz NOT NULL);
     INSERT INTO yardstick (id, due) SELECT n, now() - n * interval '1 ms' FROM generate_series(1, 50000) n;
     CREATE INDEX ON yardstick (due) WHERE state < 2",
    "VACUUM ANALYZE yardstick",
];

const CYCLE: &str = r"
WITH oldest AS (
    SELECT id FROM yardstick WHERE state < 2 AND due <= now() ORDER BY due LIMIT 1 FOR UPDATE SKIP LOCKED
)
UPDATE yardstick SET state = 1, epoch = epoch + 1, due = now() + interval '1 hour'
WHERE id = (SELECT id FROM oldest) RETURNING id AS claimed, epoch AS fence \gset
UPDATE yardstick SET state = 2 WHERE id = :claimed AND epoch = :fence;
";

impl Rig {
    /// Cycles a second on this rig's own Postgres. With eight clients, that is P.
    pub(crate) async fn pgbench(&self, clients: usize) -> Result<f64> {
        let mut database = self.database().await?;
        for statements in SET_UP {
            sqlx::raw_sql(statements).execute(&mut database).await?;
        }
        std::fs::write(self.path("cycle.sql"), CYCLE)?;
        let mut pgbench = Command::new(self.postgres.bin_dir().join("pgbench"));
        pgbench.args(["-n", "-M", "prepared", "-t", "750", "-f"]).arg(self.path("cycle.sql"));
        pgbench.args([
            "-c",
            &clients.to_string(),
            "-j",
            &clients.min(2).to_string(),
            self.postgres.url(),
        ]);
        let printed = output(&mut pgbench).await?;
        let tps = printed.split_once("tps = ").and_then(|(_, rest)| rest.split(' ').next());
        Ok(tps.context("pgbench printed no rate")?.parse()?)
    }
}
