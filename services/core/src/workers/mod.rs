//! Every call to a provider's worker. This module finds a ready endpoint and the right credentials,
//! puts a deadline on the call, and types and scrubs what comes back. It never retries.

mod calls;
mod connection;
mod credentials;
mod description;
mod endpoints;
mod error;
pub(crate) mod exec;
mod stats;
pub(crate) mod sync;

use std::sync::Arc;
use std::time::Duration;

use leasehold_proto::provider::v1::{ErrorReason, Scope};
use leasehold_transport::json;
use tonic::Status;

pub(crate) use self::calls::{Condition, Destroyed, Observed};
use self::credentials::Purpose;
pub(crate) use self::description::Description;
use self::endpoints::{Client, Endpoint, Endpoints};
pub(crate) use self::error::{CallError, scrub};
use crate::cache::Loads;
use crate::error::{Error, Result};
use crate::ids::RevisionId;
use crate::keyring::Keyring;
use crate::settings::Settings;
use crate::store::Store;
use crate::store::environments::Revision;
use crate::store::locator::Locator;

pub(crate) struct Workers {
    store: Store,
    keyring: Keyring,
    settings: Arc<Settings>,
    endpoints: Endpoints,
    descriptions: Loads<String, Arc<Description>, CallError>,
    revisions: Loads<RevisionId, Arc<Revision>, Error>,
}

impl Workers {
    pub(crate) fn new(store: Store, keyring: Keyring, settings: Arc<Settings>) -> Self {
        Self {
            store,
            keyring,
            settings,
            endpoints: Endpoints::default(),
            descriptions: Loads::new(Duration::from_secs(5)),
            revisions: Loads::new(Duration::from_mins(10)),
        }
    }

    /// Call it after a provider has been changed, so that the next call reads it again.
    pub(crate) fn forget(&self, provider: &str) {
        self.endpoints.forget_provider(provider);
        self.descriptions.entries.invalidate(provider);
    }

    pub(crate) async fn revision(&self, id: RevisionId) -> Result<Arc<Revision>> {
        let load = || {
            let store = self.store.clone();
            async move { Ok(Arc::new(store.revision(id).await?)) }
        };
        self.revisions.get(id, load).await
    }

    /// Fails only if waiting may help. A permanent failure counts as ready, so that the attempt runs
    /// and its failure is seen.
    pub(crate) async fn readiness(&self, provider: &str) -> Result<()> {
        match self.endpoint(provider).await {
            Err(CallError::NotSent(error)) => Err(error),
            Ok(_) | Err(CallError::Failed(_)) => Ok(()),
        }
    }

    /// Awaits one call, for at most `timeout`.
    async fn answer<T>(
        &self,
        endpoint: &Endpoint,
        timeout: Duration,
        secrets: &[String],
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, CallError> {
        let error = match tokio::time::timeout(timeout, call).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(status)) => CallError::from_status(&endpoint.provider, &status, secrets),
            Err(_) => {
                let message = format!("no answer in {}", humantime::format_duration(timeout));
                CallError::new(ErrorReason::Transient, &endpoint.provider, message)
            }
        };
        if let CallError::NotSent(_) = error {
            self.endpoints.recheck(endpoint);
        }
        Err(error)
    }

    /// Makes a call about a resource, with each of its credentials in turn until one is accepted.
    async fn scoped<T, F>(
        &self,
        resource: Locator<'_>,
        purpose: Purpose,
        timeout: Duration,
        send: impl Fn(Endpoint, Scope) -> F,
    ) -> Result<T, CallError>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let endpoint = self.endpoint(resource.provider).await?;
        let revision = self.revision(resource.revision_id).await?;
        let candidates = self.credentials(&revision, resource.pinned_secrets, purpose).await?;
        let values: Vec<_> =
            candidates.iter().flat_map(|it| it.secrets.values().cloned()).collect();

        let mut outcome = Err(CallError::new(
            ErrorReason::Credentials,
            resource.provider,
            "a secret that it needs has been deleted; set it again",
        ));
        for candidate in candidates {
            let scope = Scope {
                deployment_id: self.store.identity().deployment_id.to_string(),
                config: Some(json::to_struct(revision.spec.config.clone())),
                secrets: candidate.secrets,
                account: revision.validation.account.clone().unwrap_or_default(),
            };
            outcome = self.answer(&endpoint, timeout, &values, send(endpoint.clone(), scope)).await;
            match outcome.as_ref().err().and_then(CallError::reason) {
                Some(ErrorReason::Credentials | ErrorReason::AccountMismatch) => {}
                Some(ErrorReason::NotFound) if !candidate.proves_absence => {
                    let message = "it was not found, but not with the credential that made it";
                    outcome =
                        Err(CallError::new(ErrorReason::Credentials, resource.provider, message));
                }
                _ => break,
            }
        }
        outcome
    }
}
