//! Making and editing environments, each of which adds a revision.

use sqlx::PgConnection;
use sqlx::types::Json;

use super::environments::{Environment, Findings, Hold, Revision, Spec, environment_by_id, hold};
use super::events::NewEvent;
use super::migration_steps::old_replicas_would;
use super::tenants::ensure_tenant;
use super::{Store, Written, begin, violates};
use crate::error::{Error, Reason, Result};
use crate::ids::{AccountId, EnvironmentId, RevisionId};
use crate::states::ResourceState;

/// An edited environment, and what that meant for its sandboxes with a reuse key.
pub(crate) struct Revised {
    pub(crate) environment: Environment,
    /// Those that stay, though the new revision would make them otherwise.
    pub(crate) outdated_kept: i64,
    pub(crate) retired_kept: i64,
}

impl Store {
    pub(crate) async fn insert_environment(
        &self,
        actor: &str,
        tenant: &str,
        name: &str,
        spec: &Spec,
        findings: &Findings,
    ) -> Result<Environment> {
        let (id, revision) = (EnvironmentId::generate(), RevisionId::generate());
        let mut tx = begin(&self.pool).await?;
        ensure_tenant(&mut tx, tenant).await?;
        let insert =
            "INSERT INTO environments (id, tenant, name, revision_id) VALUES ($1, $2, $3, $4)";
        let insert = sqlx::query(insert).bind(id).bind(tenant).bind(name).bind(revision);
        let inserted = insert.execute(&mut *tx).await;
        if inserted.as_ref().is_err_and(|error| violates(error, "environment_name")) {
            let message =
                format!("the environment {name} exists; update it, or choose another name");
            return Err(Error::new(Reason::AlreadyExists, message));
        }
        inserted?;
        let new = NewRevision { id: revision, environment: id, tenant, spec, findings };
        let created = new.insert(&mut tx, None).await?;
        created.event("environment_created", actor).record(&mut *tx).await?;
        tx.commit().await?;
        Ok(created)
    }

    /// Makes a new revision, and retires what the warm pool has no more use for. `None` if the
    /// environment is no longer as `old` has it.
    pub(crate) async fn revise_environment(
        &self,
        actor: &str,
        changed_fields: &str,
        old: &Environment,
        spec: &Spec,
        findings: &Findings,
        retires_kept: bool,
    ) -> Result<Option<Revised>> {
        let (was, is) = (&old.revision.spec, spec);
        let may_outdate = (&was.provider, &was.config, &was.secrets, was.template_id)
            != (&is.provider, &is.config, &is.secrets, is.template_id)
            || old.revision.findings.account != findings.account;
        let must_stay_current = may_outdate && !retires_kept && self.has_old_replicas().await?;
        let mut tx = begin(&self.pool).await?;
        if hold(&mut tx, old, Hold::Exclusive).await? == Written::Stale {
            return Ok(None);
        }
        let (id, tenant) = (RevisionId::generate(), &*old.revision.tenant);
        sqlx::query(
            "UPDATE environments SET revision_id = $2, pool_due_at = now(), pool_failures = 0
             WHERE id = $1",
        )
        .bind(old.id)
        .bind(id)
        .execute(&mut *tx)
        .await?;
        let new = NewRevision { id, environment: old.id, tenant, spec, findings };
        let revised = new.insert(&mut tx, Some(&old.revision)).await?;
        let retired: Vec<bool> = sqlx::query_scalar(concat!(
            "UPDATE resources SET ",
            owe_teardown!("'its environment was changed'"),
            "WHERE indexed_by('resources_of_environment', id) AND environment_id = $2
                AND state <= 'idle' AND state <> 'leased' AND kind = 'sandbox'
                AND (lease_id IS NULL OR $5 AND state <> 'creating')
                AND (revision_id IN (SELECT id FROM revisions WHERE environment_id = $2 AND generation < $3)
                    OR id = ANY(ARRAY(SELECT id FROM resources WHERE environment_id = $2 AND",
            in_pool!(),
            "ORDER BY id OFFSET $4)))
             RETURNING lease_id IS NOT NULL"
        ))
        .bind(actor)
        .bind(old.id)
        .bind(revised.revision.generation)
        .bind(i64::from(spec.warm_pool_size))
        .bind(retires_kept)
        .fetch_all(&mut *tx)
        .await?;
        let outdated_kept = sqlx::query_scalar(
            "SELECT count(*) FROM resources
             WHERE indexed_by('one_sandbox_per_reuse_key', id) AND environment_id = $1
                AND state IN ('creating', 'leased', 'parking', 'idle') AND reuse_key IS NOT NULL
                AND revision_id NOT IN (SELECT id FROM revisions WHERE environment_id = $1 AND generation = $2)",
        )
        .bind(old.id)
        .bind(revised.revision.generation)
        .fetch_one(&mut *tx)
        .await?;
        if must_stay_current && outdated_kept > 0 {
            return Err(old_replicas_would(
                "destroy the sandboxes that are kept under a reuse key",
            ));
        }
        let reason = &format!("revision {}: {changed_fields}", revised.revision.number);
        NewEvent { reason, ..revised.event("environment_updated", actor) }.record(&mut *tx).await?;
        tx.commit().await?;
        let retired_kept = retired.into_iter().map(i64::from).sum();
        Ok(Some(Revised { environment: revised, outdated_kept, retired_kept }))
    }
}

struct NewRevision<'a> {
    id: RevisionId,
    environment: EnvironmentId,
    tenant: &'a str,
    spec: &'a Spec,
    findings: &'a Findings,
}

impl NewRevision<'_> {
    async fn insert(&self, tx: &mut PgConnection, old: Option<&Revision>) -> Result<Environment> {
        let Self { spec, findings, .. } = self;
        self.hold_what_it_names(tx).await?;
        let same_place = old.filter(|old| {
            (&old.spec.provider, &old.spec.config, &old.findings.account)
                == (&spec.provider, &spec.config, &findings.account)
                && (findings.account.is_some() || old.spec.secrets == spec.secrets)
        });
        let account = match same_place {
            Some(old) => old.account_id,
            None => self.account(tx).await?,
        };
        self.check_template(tx, account).await?;
        let interchangeable =
            same_place.is_some_and(|old| old.spec.template_id == spec.template_id);

        sqlx::query(
            "INSERT INTO revisions (id, environment_id, number, generation, provider, account_id,
                config, secrets, secret_env, pinned_secrets, withheld_capabilities,
                keep_alive_interval, default_ttl, max_ttl, keep_duration, max_sandboxes,
                warm_pool_size, template_id, protected)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19)",
        )
        .bind(self.id)
        .bind(self.environment)
        .bind(old.map_or(1, |old| old.number + 1))
        .bind(old.map_or(1, |old| old.generation + i32::from(!interchangeable)))
        .bind(&spec.provider)
        .bind(account)
        .bind(Json(&spec.config))
        .bind(Json(&spec.secrets))
        .bind(Json(&spec.secret_env))
        .bind(&findings.pinned_secrets)
        .bind(&findings.withheld_capabilities)
        .bind(findings.keep_alive_interval)
        .bind(spec.default_ttl)
        .bind(spec.max_ttl)
        .bind(spec.keep_duration)
        .bind(spec.max_sandboxes)
        .bind(spec.warm_pool_size)
        .bind(spec.template_id)
        .bind(spec.protected)
        .execute(&mut *tx)
        .await?;
        let inserted = environment_by_id(tx, self.environment).await?;
        inserted.ok_or_else(|| Error::conflict("the environment"))
    }

    /// Locks the provider and the secrets, so that none is removed before this commits.
    async fn hold_what_it_names(&self, tx: &mut PgConnection) -> Result<()> {
        let provider = sqlx::query("SELECT FROM providers WHERE name = $1 FOR KEY SHARE");
        if provider.bind(&self.spec.provider).execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(Error::not_found("provider", &self.spec.provider));
        }
        let names: Vec<_> =
            self.spec.secrets.values().chain(self.spec.secret_env.values()).collect();
        let secrets = "SELECT name FROM secrets WHERE tenant = $1 AND name = ANY($2) FOR KEY SHARE";
        let found: Vec<String> =
            sqlx::query_scalar(secrets).bind(self.tenant).bind(&names).fetch_all(tx).await?;
        match names.into_iter().find(|name| !found.contains(name)) {
            Some(missing) => Err(Error::not_found("secret", missing)),
            None => Ok(()),
        }
    }

    /// Finds or makes the account, and puts it on the inventory's round.
    async fn account(&self, tx: &mut PgConnection) -> Result<AccountId> {
        let upsert = sqlx::query_scalar(
            "INSERT INTO accounts (id, provider, name, inventory_due_at) VALUES ($1, $2, $3, now())
             ON CONFLICT (provider, name)
                DO UPDATE SET inventory_due_at = coalesce(accounts.inventory_due_at, now())
             RETURNING id",
        );
        let upsert = upsert.bind(AccountId::generate()).bind(&self.spec.provider);
        Ok(upsert.bind(&self.findings.account).fetch_one(tx).await?)
    }

    async fn check_template(&self, tx: &mut PgConnection, account: AccountId) -> Result<()> {
        let Some(id) = self.spec.template_id else { return Ok(()) };
        let select = sqlx::query_as::<_, (ResourceState, AccountId)>(
            "SELECT state, account_id FROM resources
             WHERE id = $1 AND kind = 'template' AND environment_id = $2",
        );
        let problem = match select.bind(id).bind(self.environment).fetch_optional(tx).await? {
            None => return Err(Error::not_found("template", format!("{id} in this environment"))),
            Some((ResourceState::Ready, its_account)) if its_account == account => return Ok(()),
            Some((ResourceState::Ready, _)) => {
                "is in another account; clear template_id".to_owned()
            }
            Some((state, _)) => format!("is {state}; only one that is READY can be made current"),
        };
        Err(Error::new(Reason::WrongState, format!("the template {id} {problem}")))
    }
}
