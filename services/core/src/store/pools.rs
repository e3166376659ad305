//! Filling warm pools. Taking from one is in `sourcing`.

use std::time::Duration;

use super::environments::{Hold, hold};
use super::quotas::hold_quotas;
use super::sourcing::{Blueprint, Tenancy, insert_sandboxes};
use super::work::{Created, Work, fenced};
use super::{Store, Written, begin};
use crate::caller::SYSTEM;
use crate::error::Result;
use crate::ids::EnvironmentId;

impl Store {
    /// Adds rows to a warm pool until it is full, a quota is, or `in_flight` are being created.
    pub(crate) async fn refill_pool(&self, blueprint: &Blueprint, in_flight: i64) -> Result<()> {
        let environment = &blueprint.environment;
        let mut tx = begin(&self.pool).await?;
        if hold(&mut tx, environment, Hold::Shared).await? == Written::Stale {
            return Ok(());
        }
        // One refill at a time, or two replicas would both count the same shortfall.
        let turn =
            sqlx::query_scalar("SELECT pg_try_advisory_xact_lock(hashtextextended($1::text, 1))");
        if !turn.bind(environment.id).fetch_one(&mut *tx).await? {
            return Ok(());
        }
        let quotas = hold_quotas(&mut tx, environment).await?;
        let (pooled, creating, is_due): (i64, i64, bool) = sqlx::query_as(concat!(
            "SELECT count(*), count(*) FILTER (WHERE state = 'creating'),
                (SELECT pool_due_at <= clock_timestamp() FROM environments WHERE id = $1)
             FROM resources WHERE environment_id = $1 AND",
            in_pool!()
        ))
        .bind(environment.id)
        .fetch_one(&mut *tx)
        .await?;
        let shortfall = i64::from(environment.revision.spec.warm_pool_size) - pooled;
        let room =
            quotas.room(&mut tx, environment).await?.map_or(i64::MAX, |room| room.left as i64);
        let wanted = if is_due { shortfall.min(in_flight - creating).min(room) } else { 0 };
        let tenancy = Tenancy { actor: SYSTEM, ..Tenancy::default() };
        insert_sandboxes(&mut tx, blueprint, &vec![tenancy; wanted.try_into().unwrap_or(0)])
            .await?;
        Ok(tx.commit().await?)
    }

    /// Puts a created sandbox in its pool. It leaves while it can still cover `default_ttl`, but
    /// not before half its life is over, or a pool of short-lived sandboxes would churn. And it
    /// leaves after `longest_wait`, so that most of its life is left for a lease with a reuse key.
    pub(crate) async fn add_to_pool(
        &self,
        work: &Work,
        created: &Created,
        default_ttl: Duration,
        longest_wait: Duration,
    ) -> Result<Written> {
        let add = work.claim.query(fenced!(
            "state = 'idle', actor = $1, reason = 'it is ready for the pool', claim = NULL, tries = 0,
             last_error = NULL, due_at = now() + keep_alive_interval, create_settles_at = $4,
             handle = $5, work_dir = $6, shell = $7, hard_deadline = $8, usable_until = $9,
             expires_at = least(greatest($9 - $10, now() + ($9 - now()) / 2), now() + $11)"
        ));
        let add = add
            .bind(work.create_settles_at)
            .bind(&created.handle)
            .bind(&created.work_dir)
            .bind(&created.shell)
            .bind(created.hard_deadline)
            .bind(created.usable_until)
            .bind(default_ttl)
            .bind(longest_wait);
        Ok(add.execute(&self.reserve).await?.into())
    }

    /// Sets when a pool is next refilled: after a failed create, later; after a good one, now.
    pub(crate) async fn pace_pool(
        &self,
        id: EnvironmentId,
        failures: i32,
        wait: Duration,
    ) -> Result<()> {
        let pace = sqlx::query(
            "UPDATE environments SET pool_failures = $2, pool_due_at = now() + $3
             WHERE id = $1 AND pool_failures + $2 > 0",
        );
        pace.bind(id).bind(failures).bind(wait).execute(&self.reserve).await?;
        Ok(())
    }
}
