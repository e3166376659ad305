//! Filling and emptying warm pools. Taking from one is in `placement`.

use std::time::Duration;

use sqlx::{query_file, query_file_as, query_file_scalar};
use time::OffsetDateTime;

use super::claims::{Claimed, Created};
use super::cleanups::PendingCleanup;
use super::connections::begin;
use super::environments::{Environment, lock_shared};
use super::quotas::lock_quotas;
use super::sourcing::{Recipient, SandboxPlan, insert_sandboxes};
use super::{Quota, Result, SYSTEM, Store, UNQUEUED, Written};
use crate::ids::EnvironmentId;

impl Store {
    /// Adds rows to a warm pool until it is full, a quota is, or `max_creating` are being created.
    pub(crate) async fn refill_pool(&self, plan: &SandboxPlan, max_creating: i64) -> Result<()> {
        let (mut tx, environment) = (begin(&self.pool).await?, &plan.environment);
        let try_lock = query_file_scalar!("queries/pools/try_lock.sql", environment.id.0);
        if lock_shared(&mut tx, environment).await? == Written::Stale
            || !try_lock.fetch_one(&mut *tx).await?
        {
            return Ok(());
        }
        let quotas = lock_quotas(&mut tx, environment).await?;
        let pool = query_file!("queries/pools/count.sql", environment.id.0);
        let pool = pool.fetch_one(&mut *tx).await?;
        if !pool.is_due {
            return Ok(());
        }
        let shortfall = i64::from(environment.revision.spec.warm_pool_size) - pool.size;
        let wanted = usize::try_from(shortfall.min(max_creating - pool.creating)).unwrap_or(0);
        let quota = quotas.tightest(&mut tx, environment, UNQUEUED).await?;
        let count = wanted.min(quota.as_ref().map_or(usize::MAX, Quota::room));
        let recipient = Recipient { actor: SYSTEM, ..Recipient::default() };
        insert_sandboxes(&mut tx, plan, recipient, count).await?;
        Ok(tx.commit().await?)
    }

    /// Puts a created sandbox in its pool, where it stays until `expires_at`.
    pub(crate) async fn add_to_pool(
        &self,
        row: &Claimed,
        created: &Created,
        expires_at: OffsetDateTime,
    ) -> Result<Written> {
        let query = query_file!(
            "queries/pools/add.sql",
            row.id.0,
            row.token.0,
            row.create_settles_at,
            created.handle,
            created.work_dir,
            created.shell,
            created.hard_deadline,
            created.usable_until,
            expires_at,
        );
        Ok(query.execute(&self.reserve).await?.into())
    }

    /// Sends to cleanup as many pooled sandboxes as makes room for `count` of `plan` under `quota`, or none.
    /// For `pause`, no pool under that quota is refilled, so that none takes the place back.
    pub(crate) async fn make_room(
        &self,
        actor: &str,
        plan: &SandboxPlan,
        (quota, count): (&Quota, usize),
        pause: Duration,
    ) -> Result<Vec<PendingCleanup>> {
        let Environment { id, revision, .. } = &*plan.environment;
        let tenant = (quota.kind == "tenant").then_some(&revision.tenant);
        let query = query_file_scalar!("queries/pools/find_under_quota.sql", id.0, tenant);
        let pools = query.fetch_all(&self.pool).await?;
        if pools.is_empty() {
            return Ok(Vec::new());
        }
        let (needed, own) =
            (quota.used + quota.queued - quota.max + count as i64, plan.fits_pool.then_some(id.0));
        let query = query_file_as!(
            PendingCleanup,
            "queries/pools/give_way.sql",
            &pools as _,
            actor,
            needed.max(1),
            own,
        );
        let evicted = query.fetch_all(&self.pool).await?;
        for pool in pools.iter().filter(|_| !evicted.is_empty()) {
            query_file!("queries/pools/pause.sql", pool.0, pause).execute(&self.pool).await?;
        }
        Ok(evicted)
    }

    /// Records how many of a pool's creates have failed in a row, and when it is next refilled.
    pub(crate) async fn set_pool_backoff(
        &self,
        id: EnvironmentId,
        failures: i32,
        wait: Duration,
    ) -> Result<()> {
        let query = query_file!("queries/pools/set_backoff.sql", id.0, failures, wait);
        query.execute(&self.reserve).await?;
        Ok(())
    }

    /// Sends the sandboxes of one provider's pools, or of all, to cleanup. Says how many.
    pub(crate) async fn empty_pools(
        &self,
        actor: &str,
        reason: &str,
        provider: Option<&str>,
    ) -> Result<u64> {
        let query = query_file!("queries/pools/empty.sql", provider, actor, reason);
        Ok(query.execute(&self.pool).await?.rows_affected())
    }
}
