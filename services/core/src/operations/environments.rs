//! Creating, editing and probing environments.

use std::sync::Arc;

use leasehold_proto::provider::v1::Capability;
use leasehold_settings::Settings;

use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::policy::{recipes, revisions, sleep};
use crate::refusals::old_replicas_would;
use crate::states::EnvironmentState;
use crate::store::Store;
use crate::store::environments::{Environment, Prices, Revision, Spec, Validation};
use crate::store::placement::Choices;
use crate::store::revisions::{Edit, Edited, OutdatedKept};
use crate::workers::{Description, Workers};

/// The fields of a spec that decide where and how the provider is called.
const FOR_THE_WORKER: [&str; 3] = ["provider", "config", "secrets"];

pub(crate) struct Environments {
    pub(crate) store: Store,
    pub(crate) workers: Arc<Workers>,
}

impl Environments {
    pub(crate) async fn create(
        &self,
        caller: &Caller,
        tenant: &str,
        name: &str,
        mut spec: Spec,
    ) -> Result<Environment> {
        let validation = self.check_new(tenant, &mut spec).await?;
        let revision = revisions::first(spec, validation);
        Ok(self.store.insert_environment(&caller.actor(), tenant, name, &revision).await?)
    }

    /// Checks and normalizes the spec of a new environment.
    pub(crate) async fn check_new(&self, tenant: &str, spec: &mut Spec) -> Result<Validation> {
        let names = Vec::from_iter(spec.secret_env.values().cloned());
        let stored = self.store.secrets(tenant, &names).await?;
        if let Some(missing) = names.iter().find(|name| stored.iter().all(|it| it.name != **name)) {
            return Err(Error::not_found("secret", missing));
        }
        let validation = self.validate(tenant, spec).await?;
        self.check_settings(&Spec::default(), spec, &validation).await.map(|()| validation)
    }

    /// `edit` makes the new spec from the current one, by replacing `fields`.
    pub(crate) async fn update(
        &self,
        caller: &Caller,
        tenant: &str,
        name: &str,
        fields: &[&str],
        cleans_up_kept: bool,
        edit: impl Fn(&Spec) -> Result<Spec>,
    ) -> Result<Edited> {
        for _ in 0..10 {
            let old = self.store.environment(tenant, name).await?;
            ensure_active(&old)?;
            let mut spec = edit(&old.revision.spec)?;
            let validation = if fields.iter().any(|field| FOR_THE_WORKER.contains(field)) {
                self.validate(tenant, &mut spec).await?
            } else {
                if ![&old.revision.spec.settings, &Settings::default()].contains(&&spec.settings) {
                    // Only for its refusal: this edit moves neither the account nor the pinned secrets.
                    self.workers.validate(tenant, &mut spec.clone()).await?;
                }
                old.revision.validation.clone()
            };
            self.check_settings(&old.revision.spec, &spec, &validation).await?;
            let new = revisions::next(&old.revision, spec, validation);
            let may_outdate = new.generation != old.revision.generation
                || new.spec.secrets != old.revision.spec.secrets;
            let outdated = if cleans_up_kept {
                OutdatedKept::CleanUp
            } else if may_outdate && self.store.has_old_replicas().await? {
                OutdatedKept::Refuse
            } else {
                OutdatedKept::Leave
            };
            let (actor, fields) = (caller.actor(), fields.join(", "));
            match self.store.edit_environment(&actor, &fields, &old, &new, outdated).await? {
                Edit::Applied(edited) => return Ok(*edited),
                Edit::Stale => {}
                Edit::Refused => {
                    let harm = "destroy the sandboxes that are kept under a reuse key";
                    return Err(old_replicas_would(harm));
                }
            }
        }
        Err(Error::conflict("the environment"))
    }

    async fn validate(&self, tenant: &str, spec: &mut Spec) -> Result<Validation> {
        if self.store.provider(&spec.provider).await?.is_none() {
            return Err(Error::not_found("provider", &spec.provider));
        }
        // It may have been registered through another replica a moment ago.
        self.workers.forget(&spec.provider);
        let validation = self.workers.validate(tenant, spec).await?;
        self.workers.check_destroy(tenant, spec, &validation).await?;
        Ok(validation)
    }

    /// Refuses settings that the provider, or a replica, would not enforce.
    async fn check_settings(&self, old: &Spec, new: &Spec, validation: &Validation) -> Result<()> {
        if new.template_id.is_some()
            && new.settings.image.is_some()
            && new.settings.image != old.settings.image
        {
            let problem =
                "would go unused, as a template brings its own; also pass --reset template_id";
            return Err(Error::invalid("image", problem));
        }
        let has_settings = new.settings != Settings::default();
        if has_settings && (&old.settings, &old.provider) != (&new.settings, &new.provider) {
            let provider = self.workers.describe(&new.provider).await?.narrowed(validation);
            recipes::resolve(new, &provider, &Choices::default())?;
        }
        if new.sleep_after.is_some()
            && (old.sleep_after, &old.provider, &old.config)
                != (new.sleep_after, &new.provider, &new.config)
        {
            sleep::resolve(
                new,
                &self.workers.describe(&new.provider).await?.narrowed(validation),
                None,
            )?;
        }
        let has_more = !new.env.is_empty()
            || !new.template_environments.is_empty()
            || new.prices != Prices::default();
        if (has_settings || has_more || new.sleep_after.is_some())
            && self.store.has_old_replicas().await?
        {
            return Err(old_replicas_would("ignore an environment's settings"));
        }
        Ok(())
    }

    /// Asks the worker about a revision now, with the newest secrets.
    pub(crate) async fn probe(&self, revision: &Revision) -> Result<Description> {
        let provider = self.workers.describe(&revision.spec.provider).await?;
        let validation =
            self.workers.validate(&revision.tenant, &mut revision.spec.clone()).await?;
        if let (Some(recorded), Some(found)) = (&revision.validation.account, &validation.account)
            && recorded != found
        {
            let message = format!(
                "the environment was made for the account {recorded}, and now points at {found}; \
                 put the old credential back, or update its config or secrets to move it"
            );
            return Err(Error::new(Reason::AccountMismatch, message));
        }
        Ok(provider.narrowed(&validation))
    }

    /// A worker may have learned, since the revision was made, that its backend cannot capture.
    pub(super) async fn require_capture_now(&self, revision: &Revision) -> Result<()> {
        match self.probe(revision).await {
            Ok(provider) => provider.require(Capability::Templates, "capture a template"),
            // The pinned credentials may still work, and the capture itself would use them.
            Err(error)
                if matches!(
                    error.reason,
                    Reason::AccountMismatch | Reason::ProviderCredentials
                ) =>
            {
                Ok(())
            }
            Err(error) => Err(error),
        }
    }
}

pub(super) fn ensure_active(environment: &Environment) -> Result<()> {
    if environment.state == EnvironmentState::Active {
        return Ok(());
    }
    let message = format!(
        "the environment {} is being deleted; use another, or create it anew once it is gone",
        environment.name
    );
    Err(Error::new(Reason::EnvironmentDeleting, message))
}
