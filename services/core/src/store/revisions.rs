//! Creating and editing environments, each of which adds a revision.

use sqlx::types::Json;
use sqlx::{PgConnection, query_file, query_file_scalar};

use super::connections::begin;
use super::environments::{self, Environment, Spec, Validation};
use super::error::violated;
use super::events::NewEvent;
use super::templates::{Lifetime, TemplateUser};
use super::tenants::ensure_tenant;
use super::{Error, Result, Store};
use crate::ids::{AccountId, EnvironmentId, RevisionId};

#[derive(Debug)]
pub(crate) struct NewRevision {
    pub(crate) number: i32,
    pub(crate) generation: i32,
    /// With `None`, it is the account that `validation` names, or else a new one.
    pub(crate) account_id: Option<AccountId>,
    pub(crate) spec: Spec,
    pub(crate) validation: Validation,
}

/// What an edit does with the kept sandboxes that the new revision would make differently.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OutdatedKept {
    Leave,
    CleanUp,
    /// If there are any, the edit is not made.
    Refuse,
}

#[derive(Debug)]
pub(crate) enum Edit {
    Applied(Box<Edited>),
    /// The environment is no longer as it was read.
    Stale,
    /// After [`OutdatedKept::Refuse`].
    Refused,
}

#[derive(Debug)]
pub(crate) struct Edited {
    pub(crate) environment: Environment,
    /// How many outdated sandboxes with a reuse key are left, and how many were sent to cleanup.
    pub(crate) outdated_left: i64,
    pub(crate) outdated_cleaned_up: i64,
}

impl Store {
    pub(crate) async fn insert_environment(
        &self,
        actor: &str,
        tenant: &str,
        name: &str,
        new: &NewRevision,
    ) -> Result<Environment> {
        let (id, revision) = (EnvironmentId::generate(), RevisionId::generate());
        let mut tx = begin(&self.pool).await?;
        ensure_tenant(&mut tx, tenant).await?;
        let insert = query_file!("queries/environments/insert.sql", id.0, tenant, name, revision.0);
        match insert.execute(&mut *tx).await {
            Err(error) if violated(&error) == Some("environment_name") => {
                return Err(Error::AlreadyExists("environment", name.into()));
            }
            inserted => inserted?,
        };
        let created = new.insert(&mut tx, revision, id, tenant).await?;
        created.event("environment_created", actor).record(&mut tx).await?;
        tx.commit().await?;
        Ok(created)
    }

    /// Makes `new` the current revision, and sends what the warm pool no longer needs to cleanup.
    pub(crate) async fn edit_environment(
        &self,
        actor: &str,
        changed_fields: &str,
        old: &Environment,
        new: &NewRevision,
        outdated: OutdatedKept,
    ) -> Result<Edit> {
        let (mut tx, id) = (begin(&self.pool).await?, old.id.0);
        if !environments::lock_exclusive(&mut tx, old.id)
            .await?
            .is_some_and(|it| it.is_same_as(old))
        {
            return Ok(Edit::Stale);
        }
        let revision = RevisionId::generate();
        let query = query_file!("queries/environments/set_revision.sql", id, revision.0);
        query.execute(&mut *tx).await?;
        let environment = new.insert(&mut tx, revision, old.id, &old.revision.tenant).await?;
        let query = query_file_scalar!(
            "queries/revisions/send_outdated_to_cleanup.sql",
            id,
            actor,
            new.generation,
            new.spec.warm_pool_size,
            outdated == OutdatedKept::CleanUp,
        );
        let outdated_cleaned_up = query.fetch_all(&mut *tx).await?.into_iter().map(i64::from).sum();
        let query =
            query_file_scalar!("queries/revisions/count_outdated_kept.sql", id, new.generation);
        let outdated_left = query.fetch_one(&mut *tx).await?;
        if outdated == OutdatedKept::Refuse && outdated_left > 0 {
            return Ok(Edit::Refused);
        }
        let reason = &format!("revision {}: {changed_fields}", new.number);
        NewEvent { reason, ..old.event("environment_updated", actor) }.record(&mut tx).await?;
        tx.commit().await?;
        Ok(Edit::Applied(Box::new(Edited { environment, outdated_left, outdated_cleaned_up })))
    }
}

impl NewRevision {
    async fn insert(
        &self,
        tx: &mut PgConnection,
        id: RevisionId,
        environment: EnvironmentId,
        tenant: &str,
    ) -> Result<Environment> {
        let Self { spec, validation, .. } = self;
        self.lock_references(tx, tenant).await?;
        let account = self.account(tx).await?;
        if let Some(template) = spec.template_id {
            let user = TemplateUser { environment, tenant, account, spec };
            if user.lock(tx, template).await? == Lifetime::Expires {
                return Err(Error::SnapshotAsCurrent(template));
            }
        }
        let query = query_file!(
            "queries/revisions/insert.sql",
            id.0,
            environment.0,
            self.number,
            self.generation,
            account.0,
            spec.provider,
            Json(&spec.config) as _,
            Json(&spec.secrets) as _,
            Json(&spec.secret_env) as _,
            spec.template_id as _,
            spec.protected,
            spec.default_ttl,
            spec.max_ttl,
            spec.keep_duration,
            spec.max_sandboxes,
            spec.warm_pool_size,
            &validation.pinned_secrets,
            &validation.withheld_capabilities,
            validation.keep_alive_interval,
            Json(&spec.settings) as _,
            Json(&spec.env) as _,
            Json(&spec.allowed_images) as _,
            &spec.template_environments,
            spec.max_snapshots,
            spec.max_snapshot_ttl,
            spec.sleep_after as _,
            spec.prices.sandbox,
            spec.prices.cpu,
            spec.prices.gib,
        );
        query.execute(&mut *tx).await?;
        environments::get(tx, environment).await?.ok_or(Error::Conflict("the environment"))
    }

    /// Locks the provider and the secrets, so that none is deleted before this commits.
    async fn lock_references(&self, tx: &mut PgConnection, tenant: &str) -> Result<()> {
        let Spec { provider, secrets, secret_env, .. } = &self.spec;
        let lock = query_file!("queries/revisions/lock_provider.sql", provider);
        if lock.execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(Error::NotFound("provider", provider.clone()));
        }
        let names: Vec<_> = secrets.values().chain(secret_env.values()).cloned().collect();
        let lock = query_file_scalar!("queries/revisions/lock_secrets.sql", tenant, &names);
        let found = lock.fetch_all(tx).await?;
        match names.into_iter().find(|name| !found.contains(name)) {
            Some(missing) => Err(Error::NotFound("secret", missing)),
            None => Ok(()),
        }
    }

    async fn account(&self, tx: &mut PgConnection) -> Result<AccountId> {
        if let Some(id) = self.account_id {
            return Ok(id);
        }
        let (id, provider) = (AccountId::generate(), &self.spec.provider);
        let name = self.validation.account.as_deref();
        let query =
            query_file_scalar!("queries/revisions/upsert_account.sql", id.0, provider, name);
        Ok(query.fetch_one(tx).await?)
    }
}
