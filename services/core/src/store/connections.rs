//! Connections to Postgres: which to keep, how each is set up, and the migrations.

use std::time::{Duration, Instant};

use sqlx::migrate::MigrateError;
use sqlx::pool::PoolConnection;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{Connection, PgConnection, PgPool, Postgres, Row, Transaction};

use super::error::Error;
use crate::start_error::StartError;

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection that has been idle this long is checked before it is used.
const CHECK_AFTER: Duration = Duration::from_millis(250);
/// How often a migration gives way to the running replicas, and how long it leaves them each time.
const MIGRATION_ATTEMPTS: u32 = 120;
const MIGRATION_PAUSE: Duration = Duration::from_secs(1);

/// The level is given each time, since a pooler may run the transaction in a session that is not ours.
pub(super) const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED";
/// For a transaction that locks leases. Renewals wait for those locks, so a replica that freezes
/// must lose them soon.
pub(super) const BEGIN_BRIEF: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '2s'";

/// Ledger-first needs a commit to be durable, and the statements' races are closed under `read committed`.
/// The second timeout ends the transaction of a replica that froze, and so frees its locks.
///
/// The last two only save time: to make a plan or compile it costs more than to run most of our statements.
const SESSION_SETTINGS: &str = "SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
    SET statement_timeout = '30s'; SET idle_in_transaction_session_timeout = '10s'; SET jit = off;
    SELECT set_config('plan_cache_mode', 'force_generic_plan', false) WHERE current_setting('plan_cache_mode') = 'auto'";

pub(super) fn pool(options: PgConnectOptions, connections: u32) -> PgPool {
    PgPoolOptions::new()
        .max_connections(connections)
        .acquire_timeout(CONNECT_TIMEOUT)
        .test_before_acquire(false)
        .before_acquire(|connection, metadata| {
            Box::pin(async move {
                Ok(metadata.idle_for < CHECK_AFTER || can_write(connection).await.unwrap_or(false))
            })
        })
        .after_release(|connection, _| Box::pin(can_write(connection)))
        .after_connect(|connection, _| {
            Box::pin(
                async move { sqlx::raw_sql(SESSION_SETTINGS).execute(connection).await.map(drop) },
            )
        })
        .connect_lazy_with(options)
}

/// During a failover an address can lead to a standby, or to a server that has gone silent. Such a
/// connection is dropped, so that the next goes wherever the address leads by then.
async fn can_write(connection: &mut PgConnection) -> sqlx::Result<bool> {
    let ask = sqlx::raw_sql("SHOW transaction_read_only").fetch_one(connection);
    let answer = tokio::time::timeout(CONNECT_TIMEOUT, ask).await;
    Ok(answer.map_err(|silence| sqlx::Error::Io(silence.into()))??.try_get::<&str, _>(0)? == "off")
}

/// The connection that one writer used last. Keeping it for the next statement saves the two round
/// trips of giving it back, and that statement finds its backend's caches warm.
#[derive(Default)]
pub(crate) struct LastUsed(Option<(PoolConnection<Postgres>, Instant)>);

impl LastUsed {
    /// That connection, unless it has been idle long enough to need the pool's check.
    pub(super) async fn take(&mut self, pool: &PgPool) -> sqlx::Result<PoolConnection<Postgres>> {
        self.give_back_if_idle();
        match self.0.take() {
            Some((connection, _)) => Ok(connection),
            None => pool.acquire().await,
        }
    }

    pub(crate) fn give_back_if_idle(&mut self) {
        if let Some((connection, _)) = self.0.take_if(|(_, since)| since.elapsed() >= CHECK_AFTER) {
            give_back(connection);
        }
    }

    /// Keeps a connection, if the pool can spare it.
    pub(super) fn keep(&mut self, pool: &PgPool, connection: PoolConnection<Postgres>) {
        let can_spare = pool.num_idle() > 0 || pool.size() < pool.options().get_max_connections();
        match can_spare {
            true => self.0 = Some((connection, Instant::now())),
            false => give_back(connection),
        }
    }
}

impl Drop for LastUsed {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|(connection, _)| give_back(connection));
    }
}

/// A drop would do the same with no time limit. It pings the connection, and so one that has just gone
/// silent would keep its place in the pool for as long as it stays open.
fn give_back(mut connection: PoolConnection<Postgres>) {
    tokio::spawn(tokio::time::timeout(SILENCE_TIMEOUT, connection.return_to_pool()));
}

pub(super) async fn begin(pool: &PgPool) -> sqlx::Result<Transaction<'static, Postgres>> {
    pool.begin_with(BEGIN).await
}

/// Bounds a statement that others wait on, since a connection can go silent and stay open.
pub(super) async fn with_timeout<T>(
    statement: impl Future<Output = Result<T, impl Into<Error>>>,
) -> Result<T, Error> {
    within(SILENCE_TIMEOUT, statement).await
}

pub(super) async fn within<T>(
    limit: Duration,
    statement: impl Future<Output = Result<T, impl Into<Error>>>,
) -> Result<T, Error> {
    let answer = tokio::time::timeout(limit, statement).await;
    answer.map_err(|silence| sqlx::Error::Io(silence.into()))?.map_err(Into::into)
}

/// Renewals queue behind a migration that waits for a lock. So it waits only briefly, and starts over.
pub(super) async fn migrate(connection: &mut PgConnection) -> Result<(), StartError> {
    for attempt in 1..MIGRATION_ATTEMPTS {
        match try_to_migrate(connection, attempt > 1).await {
            Err(error) if is_contended(&error) => tokio::time::sleep(MIGRATION_PAUSE).await,
            outcome => return outcome.map_err(explain),
        }
    }
    try_to_migrate(connection, true).await.map_err(explain)
}

/// sqlx's own lock lasts for a session, which a pooler may hand to someone else.
async fn try_to_migrate(
    connection: &mut PgConnection,
    was_contended: bool,
) -> Result<(), MigrateError> {
    let mut tx = connection.begin_with(BEGIN).await?;
    let lock = "SET LOCAL statement_timeout = 0; SELECT pg_advisory_xact_lock(hashtextextended('migrate', 0))";
    sqlx::raw_sql(lock).execute(&mut *tx).await?;
    let run = async {
        if was_contended {
            // Autovacuum yields only to a lock that has waited for a second. This one blocks no renewal.
            let evict = "SET LOCAL lock_timeout = '5s'; LOCK leases IN SHARE UPDATE EXCLUSIVE MODE";
            sqlx::raw_sql(evict).execute(&mut *tx).await?;
        }
        sqlx::raw_sql("SET LOCAL lock_timeout = '250ms'").execute(&mut *tx).await?;
        sqlx::migrate!("./migrations").set_locking(false).run(&mut *tx).await
    };
    match run.await {
        Ok(()) => Ok(tx.commit().await?),
        // Dropping would only queue the rollback, and so hold the locks through the pause.
        Err(error) => tx.rollback().await.map_or_else(|cause| Err(cause.into()), |()| Err(error)),
    }
}

fn is_contended(error: &MigrateError) -> bool {
    let (MigrateError::ExecuteMigration(error, _) | MigrateError::Execute(error)) = error else {
        return false;
    };
    matches!(error.as_database_error().and_then(|it| it.code()).as_deref(), Some("55P03" | "40P01"))
}

fn explain(error: MigrateError) -> StartError {
    match error {
        MigrateError::VersionMissing(version) => StartError::SchemaTooNew(version),
        other => StartError::Migration(other.to_string()),
    }
}
