//! Adding a template; and using one and deleting it, which its row's lock keeps apart.

use std::time::Duration;

use sqlx::{PgConnection, query_file, query_file_scalar};
use time::OffsetDateTime;

use super::claims::{Claimed, claim};
use super::connections::begin;
use super::environments::{Environment, Spec};
use super::leases::Lease;
use super::placement::trace_parent;
use super::resources::Resource;
use super::{Error, Result, Store};
use crate::ids::{AccountId, EnvironmentId, ResourceId};
use crate::states::ResourceState;

pub(crate) struct NewTemplate {
    pub(crate) label: String,
    /// How long its capture may take.
    pub(crate) timeout: Duration,
    pub(crate) purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// To be an environment's current one.
    Environment,
    /// With the most snapshots that the environment may have.
    Snapshot { quota: i32 },
    /// A snapshot that its fork deletes, and that expires only after a crash.
    Fork,
}

#[derive(PartialEq)]
pub(super) enum Lifetime {
    Lasts,
    Expires,
}

/// An environment that is to make sandboxes from a template.
pub(super) struct TemplateUser<'a> {
    pub(super) environment: EnvironmentId,
    pub(super) tenant: &'a str,
    pub(super) account: AccountId,
    pub(super) spec: &'a Spec,
}

impl<'a> TemplateUser<'a> {
    pub(super) fn of(Environment { id, revision, .. }: &'a Environment) -> Self {
        let (tenant, spec) = (&revision.tenant, &revision.spec);
        Self { environment: *id, tenant, account: revision.account_id, spec }
    }

    /// Checks that it may use the template, which then cannot be deleted until the commit.
    pub(super) async fn lock(&self, tx: &mut PgConnection, id: ResourceId) -> Result<Lifetime> {
        let query = query_file!(
            "queries/templates/lock_for_use.sql",
            id.0,
            self.environment.0,
            self.tenant,
            &self.spec.template_environments,
        );
        match query.fetch_optional(tx).await? {
            None => {
                let name = format!("{id} in this environment, or in its template_environments");
                Err(Error::NotFound("template", name))
            }
            Some(it) if it.state != ResourceState::Ready => {
                Err(Error::TemplateNotReady(id, it.state))
            }
            Some(it) if it.is_unconfirmed => {
                Err(Error::TemplateNotReady(id, ResourceState::Creating))
            }
            Some(it) if it.account_id != self.account => Err(Error::TemplateInOtherAccount(id)),
            Some(it) => Ok(if it.is_snapshot { Lifetime::Expires } else { Lifetime::Lasts }),
        }
    }
}

impl Store {
    /// Adds a template of an active lease's sandbox, claimed. `None` if the lease is not active.
    /// A snapshot expires soon after its capture, unless it is confirmed.
    pub(crate) async fn place_template(
        &self,
        actor: &str,
        lease: &Lease,
        NewTemplate { label, timeout, purpose }: &NewTemplate,
        claim_ttl: Duration,
    ) -> Result<Option<Claimed>> {
        let (mut tx, id) = (begin(&self.pool).await?, ResourceId::generate());
        if let Purpose::Snapshot { quota } = *purpose {
            let lock = query_file_scalar!("queries/tenants/lock.sql", lease.tenant, true);
            lock.fetch_optional(&mut *tx).await?;
            let count = query_file_scalar!("queries/templates/count_snapshots.sql", lease.id.0);
            if count.fetch_one(&mut *tx).await? >= quota.into() {
                return Err(Error::TooManySnapshots(quota));
            }
        }
        let query = query_file!(
            "queries/placement/insert_template.sql",
            id.0,
            actor,
            lease.id.0,
            label,
            *timeout,
            trace_parent(),
            (*purpose != Purpose::Environment).then_some(claim_ttl * 4) as _,
            *purpose == Purpose::Fork,
        );
        query.execute(&mut *tx).await?;
        let row = claim(&mut tx, id, claim_ttl).await?;
        tx.commit().await?;
        Ok(row)
    }

    /// Lets a snapshot be used, and returns when it will expire. `None` if it has gone to cleanup.
    pub(crate) async fn confirm_snapshot(
        &self,
        id: ResourceId,
        ttl: Duration,
    ) -> Result<Option<OffsetDateTime>> {
        let query = query_file_scalar!("queries/templates/confirm.sql", id.0, ttl);
        Ok(query.fetch_optional(&self.pool).await?.flatten())
    }

    /// Sends a template to cleanup, unless it is an environment's current one.
    pub(crate) async fn delete_template(&self, actor: &str, template: &Resource) -> Result<()> {
        let (mut tx, id) = (begin(&self.pool).await?, template.id);
        // So that it is not made current meanwhile.
        query_file!("queries/resources/lock.sql", id.0).execute(&mut *tx).await?;
        let user = query_file_scalar!("queries/templates/find_user.sql", id.0, template.tenant);
        if let Some(environment) = user.fetch_optional(&mut *tx).await? {
            return Err(Error::TemplateIsCurrent(id, environment));
        }
        let query = query_file!("queries/resources/send_template_to_cleanup.sql", id.0, actor);
        query.execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }
}
