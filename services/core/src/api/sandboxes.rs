//! `SandboxService`.

use futures::StreamExt;
use leasehold_proto::v1::retry_cleanup_request::Scope;
use leasehold_proto::v1::sandbox_service_server::SandboxService;
use leasehold_proto::v1::{self, *};
use tonic::Request;

use super::access::Call;
use super::{Api, Reply, or_empty, parse, reply};
use crate::error::{Error, Reason, Result};
use crate::ids::ResourceId;
use crate::operations::cleanup::{Outcome, Patience};
use crate::operations::inventory::Report;
use crate::states::{ResourceKind, ResourceState};
use crate::store::cleanups::{Attempt, RetryScope};
use crate::store::inventory::Orphan;
use crate::store::ledger::{Resource, ResourceFilter};
use crate::timestamps::encode;

const MAX_RETRY_RESULTS: usize = 1000;
const INVENTORIES_AT_ONCE: usize = 8;

#[tonic::async_trait]
impl SandboxService for Api {
    async fn get_sandbox(&self, request: Request<GetSandboxRequest>) -> Reply<GetSandboxResponse> {
        let (call, request) = Call::split(request)?;
        let id = parse::id("sandbox_id", &request.sandbox_id)?;
        let sandbox = self.core.resource(&call.caller, Some(ResourceKind::Sandbox), id).await?;
        reply(GetSandboxResponse { sandbox: Some(sandbox.into()) })
    }

    async fn list_sandboxes(
        &self,
        request: Request<ListSandboxesRequest>,
    ) -> Reply<ListSandboxesResponse> {
        let (call, request) = Call::split(request)?;
        let states =
            request.states.iter().filter_map(|&state| parse::choice("states", state).transpose());
        let filter = ResourceFilter {
            kind: Some(ResourceKind::Sandbox),
            reuse_key: parse::text("reuse_key", &request.reuse_key)?,
            states: states.collect::<Result<_>>()?,
            ..filter(&call, &request.tenant, &request.environment, &request.provider)?
        };
        let page = parse::page(request.page_size, &request.page_token)?;
        let (sandboxes, next_page_token) =
            self.core.store.list_resources(&filter, page).await?.convert();
        reply(ListSandboxesResponse { sandboxes, next_page_token })
    }

    async fn destroy_sandbox(
        &self,
        request: Request<DestroySandboxRequest>,
    ) -> Reply<DestroySandboxResponse> {
        let (call, request) = Call::split(request)?;
        let id = parse::optional_id("sandbox_id", &request.sandbox_id)?;
        let id = match (id, parse::text("reuse_key", &request.reuse_key)?) {
            (Some(id), None) => id,
            (None, Some(key)) => {
                let environment = parse::name("environment", &request.environment)?;
                self.core.sandbox_under_key(call.tenant(&request.tenant)?, environment, key).await?
            }
            _ => {
                return Err(
                    Error::invalid("sandbox_id", "or reuse_key is required, and not both").into()
                );
            }
        };
        self.core.destroy_sandbox(&call.caller, id, request.revoke_lease).await?;
        if request.wait {
            self.core.await_rest(id, call.patience).await?;
        }
        let row = self.core.resource(&call.caller, None, id).await?;
        reply(DestroySandboxResponse { cleanup: Some(self.cleanup(row).await) })
    }

    async fn list_cleanups(
        &self,
        request: Request<ListCleanupsRequest>,
    ) -> Reply<ListCleanupsResponse> {
        let (call, request) = Call::split(request)?;
        let filter = ResourceFilter {
            states: vec![ResourceState::PendingCleanup, ResourceState::Unconfirmed],
            stuck_only: request.stuck_only,
            ..filter(&call, &request.tenant, &request.environment, &request.provider)?
        };
        let page = parse::page(request.page_size, &request.page_token)?;
        let listing = self.core.store.list_resources(&filter, page).await?;
        let cleanups =
            futures::future::join_all(listing.items.into_iter().map(|row| self.cleanup(row))).await;
        reply(ListCleanupsResponse { cleanups, next_page_token: listing.next_page_token })
    }

    async fn get_cleanup(&self, request: Request<GetCleanupRequest>) -> Reply<GetCleanupResponse> {
        let (call, request) = Call::split(request)?;
        let row = self
            .core
            .resource(&call.caller, None, parse::id("resource_id", &request.resource_id)?)
            .await?;
        let attempts =
            self.core.store.attempts(row.address.id).await?.into_iter().map(Into::into).collect();
        reply(GetCleanupResponse { cleanup: Some(self.cleanup(row).await), attempts })
    }

    async fn retry_cleanup(
        &self,
        request: Request<RetryCleanupRequest>,
    ) -> Reply<RetryCleanupResponse> {
        let (call, request) = Call::split(request)?;
        let reason = parse::note("reason", &request.reason)?.unwrap_or_else(|| "requested".into());
        let (tenant, scope) = self.retry_scope(&call, request).await?;
        let actor = call.caller.actor();
        let outcomes = self
            .core
            .retry(&actor, &reason, tenant.as_deref(), &scope, Patience::OneAnswer, call.patience)
            .await?;
        let total = outcomes.len() as i64;
        reply(RetryCleanupResponse {
            results: outcomes.into_iter().take(MAX_RETRY_RESULTS).map(retry_result).collect(),
            total,
        })
    }

    async fn abandon_cleanup(
        &self,
        request: Request<AbandonCleanupRequest>,
    ) -> Reply<AbandonCleanupResponse> {
        let (call, request) = Call::split(request)?;
        let id = parse::id("resource_id", &request.resource_id)?;
        let reason = parse::required("reason", parse::note("reason", &request.reason)?)?;
        let row = self.core.abandon(&call.caller, id, &reason).await?;
        reply(AbandonCleanupResponse { cleanup: Some(self.cleanup(row).await) })
    }

    async fn run_inventory(
        &self,
        request: Request<RunInventoryRequest>,
    ) -> Reply<RunInventoryResponse> {
        let (call, request) = Call::split(request)?;
        let provider = parse::optional_name("provider", &request.provider)?;
        let (core, provider) = (&self.core, provider.as_deref());
        if let Some(name) = provider {
            core.store.provider(name).await?.ok_or_else(|| Error::not_found("provider", name))?;
        }
        let mut retired_pool_sandboxes = 0;
        if request.after_restore {
            // Confirming the database lets callers at every provider's pools.
            let scope = provider.filter(|_| !core.store.identity().is_unconfirmed);
            let actor = call.caller.actor();
            retired_pool_sandboxes = core.store.retire_pools(&actor, scope).await?;
            core.store.put_accounts_on_round(scope).await?;
            core.store.confirm_restore(&actor).await?;
        }
        core.store.identity().ensure_confirmed()?;
        let accounts = futures::stream::iter(core.store.accounts_on_round(provider, false).await?);
        let reports =
            accounts.map(|account| core.take_inventory(account)).buffered(INVENTORIES_AT_ONCE);
        reply(RunInventoryResponse {
            reports: reports.map(Into::into).collect().await,
            retired_pool_sandboxes,
        })
    }

    async fn declare_copy(
        &self,
        request: Request<DeclareCopyRequest>,
    ) -> Reply<DeclareCopyResponse> {
        let (call, _) = Call::split(request)?;
        let id = self.core.store.declare_copy(&call.caller.actor()).await?.ok_or_else(|| {
            let message = "this is the deployment's own database, and emptying its ledger would leak its \
                sandboxes; check which server you are calling";
            Error::new(Reason::WrongState, message)
        })?;
        reply(DeclareCopyResponse { deployment_id: id.to_string() })
    }

    async fn abandon_account(
        &self,
        request: Request<AbandonAccountRequest>,
    ) -> Reply<AbandonAccountResponse> {
        let (call, request) = Call::split(request)?;
        let provider = parse::name("provider", &request.provider)?;
        let account = parse::note("account", &request.account)?;
        let reason = parse::required("reason", parse::note("reason", &request.reason)?)?;
        self.core
            .store
            .abandon_account(&call.caller.actor(), &reason, &provider, account.as_deref())
            .await?;
        reply(AbandonAccountResponse {})
    }

    async fn list_orphans(
        &self,
        request: Request<ListOrphansRequest>,
    ) -> Reply<ListOrphansResponse> {
        let request = request.into_inner();
        let provider = parse::optional_name("provider", &request.provider)?;
        let page = parse::page(request.page_size, &request.page_token)?;
        let (orphans, next_page_token) =
            self.core.store.list_orphans(provider.as_deref(), None, page).await?.convert();
        reply(ListOrphansResponse { orphans, next_page_token })
    }
}

impl Api {
    /// The scope, and the tenant to which it is limited. An id that names nothing is an error,
    /// since "nothing was owed" would be a dangerous answer to a typo.
    async fn retry_scope(
        &self,
        call: &Call,
        request: RetryCleanupRequest,
    ) -> Result<(Option<String>, RetryScope)> {
        let (any_tenant, one_tenant) =
            (call.tenant_filter(&request.tenant)?, Some(call.tenant(&request.tenant)?));
        Ok(
            match request.scope.ok_or_else(|| {
                Error::invalid(
                    "scope",
                    "is required: one of resource_id, lease_id, holder, environment and provider",
                )
            })? {
                Scope::ResourceId(id) => {
                    let row = self
                        .core
                        .resource(&call.caller, None, parse::id("resource_id", &id)?)
                        .await?;
                    (any_tenant, RetryScope::Resource(row.address.id))
                }
                Scope::LeaseId(id) => (
                    any_tenant,
                    RetryScope::Lease(
                        self.core.lease(&call.caller, parse::id("lease_id", &id)?).await?.id,
                    ),
                ),
                Scope::Holder(holder) => (
                    one_tenant,
                    RetryScope::Holder(parse::required("holder", parse::text("holder", &holder)?)?),
                ),
                Scope::Environment(name) => {
                    (one_tenant, RetryScope::EnvironmentNamed(parse::name("environment", &name)?))
                }
                Scope::Provider(name) => {
                    (any_tenant, RetryScope::Provider(parse::name("provider", &name)?))
                }
            },
        )
    }

    async fn cleanup(&self, row: Resource) -> Cleanup {
        let (waiting_for, waiting_detail) = self.core.waiting_for(&row).await;
        let is_open = waiting_for != WaitingFor::Unspecified;
        let is_owed = row.state == ResourceState::PendingCleanup;
        Cleanup {
            resource_id: row.address.id.to_string(),
            kind: row.address.kind.into(),
            tenant: or_empty(row.tenant),
            environment: or_empty(row.environment),
            provider: row.address.provider,
            account: or_empty(row.account),
            handle: row.address.handle,
            state: row.state.into(),
            state_reason: row.reason,
            attempts: row.attempts,
            last_error: or_empty(row.last_error),
            waiting_for: waiting_for.into(),
            waiting_detail,
            next_try_time: row
                .due_at
                .filter(|_| is_open && !row.is_claimed)
                .map(|due| encode(due.max(row.now))),
            owed_time: is_owed.then(|| encode(row.state_changed_at)),
            stuck: is_owed && row.stuck_at.is_some(),
        }
    }
}

fn filter(call: &Call, tenant: &str, environment: &str, provider: &str) -> Result<ResourceFilter> {
    Ok(ResourceFilter {
        tenant: call.tenant_filter(tenant)?,
        environment: parse::optional_name("environment", environment)?,
        provider: parse::optional_name("provider", provider)?,
        ..ResourceFilter::default()
    })
}

fn retry_result((outcome, id): (Outcome, ResourceId)) -> RetryResult {
    let (outcome, detail) = match outcome {
        Outcome::AtRest => (RetryOutcome::Gone, String::new()),
        Outcome::Failed(error) => (RetryOutcome::Failed, error),
        Outcome::WorkerNotReady(error) => (RetryOutcome::WorkerNotReady, error),
        Outcome::InFlight => (RetryOutcome::InFlight, "another attempt is running".into()),
        Outcome::InProgress => (RetryOutcome::InProgress, "the provider has not finished".into()),
    };
    RetryResult { resource_id: id.to_string(), outcome: outcome.into(), detail }
}

impl From<Resource> for Sandbox {
    fn from(row: Resource) -> Self {
        let is_waiting = matches!(row.state, ResourceState::Parking | ResourceState::Idle);
        Self {
            id: row.address.id.to_string(),
            tenant: or_empty(row.tenant),
            environment: or_empty(row.environment),
            revision: row.revision,
            provider: row.address.provider,
            account: or_empty(row.account),
            handle: row.address.handle,
            state: row.state.into(),
            state_reason: row.reason,
            lease_id: or_empty(row.lease_id),
            reuse_key: or_empty(row.reuse_key),
            template_id: or_empty(row.source_id),
            create_time: Some(encode(row.created_at)),
            state_time: Some(encode(row.state_changed_at)),
            idle_expire_time: row.expires_at.filter(|_| is_waiting).map(encode),
            hard_deadline: row.hard_deadline.map(encode),
        }
    }
}

impl From<Attempt> for CleanupAttempt {
    fn from(Attempt { number, started_at, ended_at, error }: Attempt) -> Self {
        Self {
            number,
            start_time: Some(encode(started_at)),
            end_time: Some(encode(ended_at)),
            error: or_empty(error),
        }
    }
}

impl From<Report> for InventoryReport {
    fn from(Report { account, listed, reopened, orphans, lost, error }: Report) -> Self {
        Self {
            provider: account.provider,
            account: or_empty(account.name),
            listed,
            reopened,
            orphans,
            lost,
            error: or_empty(error),
        }
    }
}

impl From<Orphan> for v1::Orphan {
    fn from(Orphan { address, account, first_seen_at }: Orphan) -> Self {
        Self {
            id: address.id.to_string(),
            kind: address.kind.into(),
            provider: address.provider,
            account: or_empty(account),
            handle: address.handle,
            first_seen_time: Some(encode(first_seen_at)),
        }
    }
}
