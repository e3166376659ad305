//! Creating, editing and probing environments.

use leasehold_proto::provider::v1::Capability;

use crate::Core;
use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::store::environments::{Environment, Findings, Revision, Spec};
use crate::store::revisions::Revised;
use crate::workers::Description;

/// The fields of a spec that decide where and how the provider is called.
const FOR_THE_WORKER: [&str; 3] = ["provider", "config", "secrets"];

impl Core {
    pub(crate) async fn create_environment(
        &self,
        caller: &Caller,
        tenant: &str,
        name: &str,
        mut spec: Spec,
    ) -> Result<Environment> {
        let findings = self.vet(tenant, &mut spec).await?;
        self.store.insert_environment(&caller.actor(), tenant, name, &spec, &findings).await
    }

    /// `edit` makes the new spec from the current one, by replacing `fields`.
    pub(crate) async fn update_environment(
        &self,
        caller: &Caller,
        tenant: &str,
        name: &str,
        fields: &[&str],
        retires_kept: bool,
        edit: impl Fn(&Spec) -> Result<Spec>,
    ) -> Result<Revised> {
        for _ in 0..10 {
            let old = self.store.environment(tenant, name).await?;
            old.ensure_active()?;
            let mut spec = edit(&old.revision.spec)?;
            let findings = if fields.iter().any(|field| FOR_THE_WORKER.contains(field)) {
                self.vet(tenant, &mut spec).await?
            } else {
                old.revision.findings.clone()
            };
            let (actor, fields) = (caller.actor(), fields.join(", "));
            if let Some(new) = self
                .store
                .revise_environment(&actor, &fields, &old, &spec, &findings, retires_kept)
                .await?
            {
                return Ok(new);
            }
        }
        Err(Error::conflict("the environment"))
    }

    async fn vet(&self, tenant: &str, spec: &mut Spec) -> Result<Findings> {
        if self.store.provider(&spec.provider).await?.is_none() {
            return Err(Error::not_found("provider", &spec.provider));
        }
        // It may have been registered through another replica a moment ago.
        self.workers.forget(&spec.provider);
        let findings = self.workers.validate(tenant, spec).await?;
        self.workers.rehearse_destroy(tenant, spec, &findings).await?;
        Ok(findings)
    }

    /// Asks the worker about a revision now, with the newest secrets.
    pub(crate) async fn probe(&self, revision: &Revision) -> Result<Description> {
        let provider = self.workers.describe(&revision.spec.provider).await?;
        let findings = self.workers.validate(&revision.tenant, &mut revision.spec.clone()).await?;
        if let (Some(recorded), Some(found)) = (&revision.findings.account, &findings.account)
            && recorded != found
        {
            let message = format!(
                "the environment was made for the account {recorded}, and now points at {found}; \
                 put the old credential back, or update its config or secrets to move it"
            );
            return Err(Error::new(Reason::AccountMismatch, message));
        }
        Ok(provider.narrowed(&findings))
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
