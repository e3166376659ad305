//! Every call to a provider's worker. This module finds a ready endpoint and the right credentials,
//! puts a deadline on the call, and types and scrubs what comes back. It never retries.

mod calls;
mod connection;
mod credentials;
mod description;
mod endpoints;
pub(crate) mod exec;
mod fault;
pub(crate) mod sync;

use std::sync::Arc;
use std::time::Duration;

use leasehold_proto::provider::v1::{ErrorReason, Scope};
use leasehold_transport::json;
use tonic::Status;

pub(crate) use self::calls::{Condition, Destroyed, Seen};
use self::credentials::Purpose;
pub(crate) use self::description::Description;
use self::endpoints::{Client, Endpoint, Endpoints};
pub(crate) use self::fault::Fault;
use crate::cache::{Cache, if_ok};
use crate::error::Result;
use crate::ids::RevisionId;
use crate::keyring::Keyring;
use crate::settings::Settings;
use crate::store::Store;
use crate::store::environments::Revision;
use crate::store::ledger::Address;

pub(crate) struct Workers {
    store: Store,
    keyring: Keyring,
    settings: Settings,
    endpoints: Endpoints,
    descriptions: Cache<String, Result<Arc<Description>, Fault>>,
    revisions: Cache<RevisionId, Result<Arc<Revision>>>,
}

impl Workers {
    pub(crate) fn new(store: Store, keyring: Keyring, settings: Settings) -> Self {
        Self {
            store,
            keyring,
            settings,
            endpoints: Endpoints::default(),
            descriptions: Cache::new(if_ok::<_, _, 5_000>),
            revisions: Cache::new(if_ok::<_, _, 600_000>),
        }
    }

    /// Drops what is remembered of a provider that has just been changed.
    pub(crate) fn forget(&self, provider: &str) {
        self.endpoints.forget_provider(provider);
        self.descriptions.forget(&provider.to_owned());
    }

    pub(crate) async fn revision(&self, id: RevisionId) -> Result<Arc<Revision>> {
        let store = self.store.clone();
        self.revisions.get(id, || async move { store.revision(id).await.map(Arc::new) }).await
    }

    /// Fails only if waiting may help. A permanent fault counts as ready, so that the attempt runs
    /// and its failure is seen.
    pub(crate) async fn readiness(&self, provider: &str) -> Result<()> {
        match self.endpoint(provider).await {
            Err(Fault::NotSent(error)) => Err(error),
            Ok(_) | Err(Fault::Failed(_)) => Ok(()),
        }
    }

    /// Awaits one call, for at most `timeout`.
    async fn answer<T>(
        &self,
        endpoint: &Endpoint,
        timeout: Duration,
        secrets: &[String],
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Fault> {
        let fault = match tokio::time::timeout(timeout, call).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(status)) => Fault::from_status(&endpoint.provider, &status, secrets),
            Err(_) => {
                let message = format!("no answer in {}", humantime::format_duration(timeout));
                Fault::new(ErrorReason::Transient, &endpoint.provider, message)
            }
        };
        if let Fault::NotSent(_) = fault {
            self.endpoints.doubt(endpoint);
        }
        Err(fault)
    }

    /// Makes a call about a resource, with each of its credentials in turn until one is accepted.
    async fn scoped<T, F>(
        &self,
        address: &Address,
        purpose: Purpose,
        timeout: Duration,
        send: impl Fn(Endpoint, Scope) -> F,
    ) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let endpoint = self.endpoint(&address.provider).await?;
        let revision = self.revision(address.revision_id).await?;
        let candidates = self.credentials(&revision, &address.pinned_secrets, purpose).await?;
        let values: Vec<_> =
            candidates.iter().flat_map(|it| it.secrets.values().cloned()).collect();

        let mut outcome = Err(Fault::new(
            ErrorReason::Credentials,
            &address.provider,
            "a secret that it needs has been deleted; set it again",
        ));
        for candidate in candidates {
            let scope = Scope {
                deployment_id: self.store.identity().deployment_id.to_string(),
                config: Some(json::to_struct(revision.spec.config.clone())),
                secrets: candidate.secrets,
                account: revision.findings.account.clone().unwrap_or_default(),
            };
            outcome = self.answer(&endpoint, timeout, &values, send(endpoint.clone(), scope)).await;
            match outcome.as_ref().err().and_then(Fault::reason) {
                Some(ErrorReason::Credentials | ErrorReason::AccountMismatch) => {}
                Some(ErrorReason::NotFound) if !candidate.proves_absence => {
                    let message = "it was not found, but not with the credential that made it";
                    outcome = Err(Fault::new(ErrorReason::Credentials, &address.provider, message));
                }
                _ => break,
            }
        }
        outcome
    }
}
