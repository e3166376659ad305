//! Upkeep of the schema while replicas serve: the slow steps of migrations, and statistics.

use std::time::Duration;

use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, PgConnection, query_file, query_file_scalar, raw_sql,
};

use super::connections::with_timeout;
use super::{Result, Store};

/// Shows the other replicas that a step is under way, also after the replica that began it has died.
const APPLICATION_NAME: &str = "leasehold-migration";
/// A little longer than `has_old_replicas()` takes to forget one that has stopped.
const OLD_REPLICA_WAIT: Duration = Duration::from_secs(6);

impl Store {
    /// Runs the next step, and returns what it was about. `None` if there is none, or it must wait.
    pub(crate) async fn run_migration_step(&self) -> Result<Option<String>> {
        let claim = query_file!("queries/schema/claim_migration_step.sql", APPLICATION_NAME);
        let Some(step) = with_timeout(claim.fetch_optional(&self.pool)).await? else {
            return Ok(None);
        };
        let options = (*self.pool.connect_options()).clone().application_name(APPLICATION_NAME);
        let mut connection = with_timeout(options.connect()).await?;
        raw_sql("SET statement_timeout = 0").execute(&mut connection).await?;
        let outcome = run(&mut connection, &step.subject, step.statement).await;
        // A pooler hands the session on.
        raw_sql("RESET statement_timeout").execute(&mut connection).await?;
        connection.close().await?;
        outcome?;
        let finish = query_file!("queries/schema/finish_migration_step.sql", step.position);
        with_timeout(finish.execute(&self.pool)).await?;
        Ok(Some(step.subject))
    }

    pub(crate) async fn has_migration_step(&self, subject: &str) -> Result<bool> {
        let query = query_file_scalar!("queries/schema/has_migration_step.sql", subject);
        Ok(query.fetch_one(&self.pool).await?)
    }

    /// Whether a replica of the previous release still runs. It waits out one that has just stopped.
    pub(crate) async fn has_old_replicas(&self) -> Result<bool> {
        let deadline = tokio::time::Instant::now() + OLD_REPLICA_WAIT;
        let query = || query_file_scalar!("queries/schema/has_old_replicas.sql");
        while query().fetch_one(&self.pool).await? {
            if tokio::time::Instant::now() > deadline {
                return Ok(true);
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        Ok(false)
    }

    /// Makes Postgres drop the plans that it made for a much smaller table.
    ///
    /// To read a table of a few pages whole is the best plan, and a prepared statement keeps its plan
    /// until the table is next analyzed. Autovacuum may take minutes to do that, or be off.
    pub(crate) async fn analyze_grown_tables(&self) -> Result<()> {
        let query = query_file_scalar!("queries/schema/grown_tables.sql");
        for table in query.fetch_all(&self.pool).await? {
            let sql =
                format!("SET LOCAL client_min_messages = error; ANALYZE (SKIP_LOCKED) {table}");
            raw_sql(AssertSqlSafe(sql)).execute(&self.pool).await?;
        }
        Ok(())
    }
}

async fn run(connection: &mut PgConnection, subject: &str, statement: String) -> Result<()> {
    // A build that was cut short leaves an index that exists, but cannot be used.
    let invalid = query_file_scalar!("queries/schema/invalid_index.sql", subject);
    let invalid = invalid.fetch_optional(&mut *connection).await?;
    let drop_index = invalid.map(|index| format!("DROP INDEX CONCURRENTLY {index}"));
    for statement in drop_index.into_iter().chain([statement]) {
        raw_sql(AssertSqlSafe(statement)).execute(&mut *connection).await?;
    }
    Ok(())
}
