//! The part of a migration that takes long on a large database, and so is done while replicas serve.

use std::time::Duration;

use sqlx::{AssertSqlSafe, ConnectOptions, Connection, PgConnection};

use super::{Store, promptly};
use crate::error::{Error, Reason, Result};

/// Shows the other replicas that a step is under way, also after the replica that began it has died.
const APPLICATION_NAME: &str = "leasehold-migration";
/// A little longer than `has_old_replicas()` takes to forget one that has stopped.
const OLD_REPLICAS_FADE: Duration = Duration::from_secs(6);

impl Store {
    /// Runs the next step, and returns what it was about. `None` if there is none, or it must wait.
    pub(crate) async fn take_migration_step(&self) -> Result<Option<String>> {
        let claim = sqlx::query_as::<_, (i32, String, String)>(
            "UPDATE migration_steps SET begun_at = now()
             WHERE position = (SELECT min(position) FROM migration_steps)
                AND (begun_at IS NULL OR begun_at < now() - interval '10 seconds')
                AND NOT (waits_for_old_replicas AND has_old_replicas())
                AND NOT EXISTS (SELECT FROM pg_stat_activity
                    WHERE datname = current_database() AND application_name = $1 AND state = 'active')
             RETURNING position, subject, statement",
        );
        let claimed = promptly(claim.bind(APPLICATION_NAME).fetch_optional(&self.pool)).await?;
        let Some((position, subject, statement)) = claimed else { return Ok(None) };

        let options = (*self.pool.connect_options()).clone().application_name(APPLICATION_NAME);
        let mut connection = promptly(options.connect()).await?;
        sqlx::raw_sql("SET statement_timeout = 0").execute(&mut connection).await?;
        let outcome = run(&mut connection, &subject, statement).await;
        // A pooler hands the session on.
        sqlx::raw_sql("RESET statement_timeout").execute(&mut connection).await?;
        connection.close().await?;
        outcome?;
        let finish = sqlx::query("DELETE FROM migration_steps WHERE position = $1");
        promptly(finish.bind(position).execute(&self.pool)).await?;
        Ok(Some(subject))
    }

    pub(crate) async fn has_migration_step(&self, subject: &str) -> Result<bool> {
        let select =
            sqlx::query_scalar("SELECT EXISTS (SELECT FROM migration_steps WHERE subject = $1)");
        Ok(select.bind(subject).fetch_one(&self.pool).await?)
    }

    /// Whether a replica of the previous release still runs. It waits out one that has just stopped.
    pub(super) async fn has_old_replicas(&self) -> Result<bool> {
        let deadline = tokio::time::Instant::now() + OLD_REPLICAS_FADE;
        while sqlx::query_scalar("SELECT has_old_replicas()").fetch_one(&self.pool).await? {
            if tokio::time::Instant::now() > deadline {
                return Ok(true);
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        Ok(false)
    }
}

pub(super) fn old_replicas_would(harm: &str) -> Error {
    let message = format!(
        "a replica of the previous release still runs, and would {harm}; finish the upgrade first"
    );
    Error::new(Reason::WrongState, message)
}

async fn run(connection: &mut PgConnection, subject: &str, statement: String) -> Result<()> {
    // A build that was cut short leaves an index that exists, but cannot be used.
    let remains = sqlx::query_scalar::<_, String>(
        "SELECT 'DROP INDEX CONCURRENTLY ' || indexrelid::regclass FROM pg_index
         WHERE indexrelid = to_regclass($1) AND NOT indisvalid",
    );
    let clearing = remains.bind(subject).fetch_optional(&mut *connection).await?;
    for statement in clearing.into_iter().chain([statement]) {
        sqlx::raw_sql(AssertSqlSafe(statement)).execute(&mut *connection).await?;
    }
    Ok(())
}
