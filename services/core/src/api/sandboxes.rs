//! `SandboxService`.

use leasehold_proto::v1::retry_cleanup_request::Scope;
use leasehold_proto::v1::sandbox_service_server::SandboxService;
use leasehold_proto::v1::{self, *};
use tonic::Request;

use super::call::Call;
use super::{Api, Reply, or_empty, paging, parse, reply, settings};
use crate::error::{Error, Reason, Result};
use crate::ids::ResourceId;
use crate::operations::cleanups::{Outcome, WaitMode};
use crate::operations::inventory::Report;
use crate::states::{ResourceKind, ResourceState};
use crate::store::Written;
use crate::store::cleanups::{Attempt, RetryScope};
use crate::store::inventory::Orphan;
use crate::store::resources::{Resource, ResourceFilter};
use crate::timestamps::encode;

const MAX_RETRY_RESULTS: usize = 1000;

#[tonic::async_trait]
impl SandboxService for Api {
    async fn get_sandbox(&self, request: Request<GetSandboxRequest>) -> Reply<GetSandboxResponse> {
        let (call, request) = Call::split(request)?;
        let id = parse::id("sandbox_id", &request.sandbox_id)?;
        let sandbox = self.resources.get(&call.caller, Some(ResourceKind::Sandbox), id).await?;
        let stats = match request.with_stats && sandbox.state != ResourceState::Destroyed {
            true => self.workers.stats(sandbox.locator()).await,
            false => None,
        };
        reply(GetSandboxResponse { sandbox: Some(sandbox.into()), stats })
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
        let page = paging::request(request.page_size, &request.page_token)?;
        let ids = paging::IdRange::of(&request.id_prefix)?;
        let listing =
            self.store.list_resources(&filter, ids.seek(page, crate::ids::ResourceId)).await?;
        let listing = listing.up_to(|it| it.id.0 >= ids.first);
        let (sandboxes, next_page_token) = paging::respond(listing, |it| it.id);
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
                self.resources
                    .sandbox_under_key(call.tenant(&request.tenant)?, environment, key)
                    .await?
            }
            _ => {
                return Err(
                    Error::invalid("sandbox_id", "or reuse_key is required, and not both").into()
                );
            }
        };
        let had_ended =
            self.resources.destroy(&call.caller, id, request.revoke_lease).await? == Written::Stale;
        if request.wait {
            self.cleanups.wait_until_done(id, call.deadline).await?;
        }
        let row = self.resources.get(&call.caller, None, id).await?;
        reply(DestroySandboxResponse { cleanup: Some(self.cleanup(row).await), had_ended })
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
        let page = paging::request(request.page_size, &request.page_token)?;
        let listing = self.store.list_resources(&filter, page).await?;
        let next_page_token = paging::next_token(&listing, |it| it.id);
        let cleanups =
            futures::future::join_all(listing.items.into_iter().map(|row| self.cleanup(row))).await;
        reply(ListCleanupsResponse { cleanups, next_page_token })
    }

    async fn get_cleanup(&self, request: Request<GetCleanupRequest>) -> Reply<GetCleanupResponse> {
        let (call, request) = Call::split(request)?;
        let row = self
            .resources
            .get(&call.caller, None, parse::id("resource_id", &request.resource_id)?)
            .await?;
        let attempts = self.store.attempts(row.id).await?.into_iter().map(Into::into).collect();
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
            .cleanups
            .retry(&actor, &reason, tenant.as_deref(), &scope, WaitMode::OneAnswer, call.deadline)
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
        let row = self.resources.get(&call.caller, None, id).await?;
        let row = self.cleanups.abandon(&call.caller.actor(), row, &reason).await?;
        reply(AbandonCleanupResponse { cleanup: Some(self.cleanup(row).await) })
    }

    async fn run_inventory(
        &self,
        request: Request<RunInventoryRequest>,
    ) -> Reply<RunInventoryResponse> {
        let (call, request) = Call::split(request)?;
        let provider = parse::optional_name("provider", &request.provider)?;
        let provider = provider.as_deref();
        if let Some(name) = provider {
            self.store.provider(name).await?.ok_or_else(|| Error::not_found("provider", name))?;
        }
        let retired_pool_sandboxes = match request.after_restore {
            true => self.inventory.accept_restore(&call.caller.actor(), provider).await? as i64,
            false => 0,
        };
        let reports = self.inventory.run_all(provider).await?.into_iter().map(Into::into).collect();
        reply(RunInventoryResponse { reports, retired_pool_sandboxes })
    }

    async fn declare_copy(
        &self,
        request: Request<DeclareCopyRequest>,
    ) -> Reply<DeclareCopyResponse> {
        let (call, _) = Call::split(request)?;
        let id = self.store.declare_copy(&call.caller.actor()).await?.ok_or_else(|| {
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
        self.store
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
        let page = paging::request(request.page_size, &request.page_token)?;
        let listing = self.store.list_orphans(provider.as_deref(), None, page).await?;
        let (orphans, next_page_token) = paging::respond(listing, |it| it.id);
        reply(ListOrphansResponse { orphans, next_page_token })
    }
}

impl Api {
    /// The scope, and the tenant to which it is limited. An id that names nothing is an error,
    /// since "nothing was pending" would be a dangerous answer to a typo.
    async fn retry_scope(
        &self,
        call: &Call,
        request: RetryCleanupRequest,
    ) -> Result<(Option<String>, RetryScope)> {
        let (any_tenant, one_tenant) =
            (call.tenant_filter(&request.tenant)?, Some(call.tenant(&request.tenant)?));
        let missing = "is required: one of resource_id, lease_id, holder, environment and provider";
        Ok(match request.scope.ok_or_else(|| Error::invalid("scope", missing))? {
            Scope::ResourceId(id) => {
                let id = parse::id("resource_id", &id)?;
                (
                    any_tenant,
                    RetryScope::Resource(self.resources.get(&call.caller, None, id).await?.id),
                )
            }
            Scope::LeaseId(id) => {
                let id = parse::id("lease_id", &id)?;
                (any_tenant, RetryScope::Lease(self.leases.get(&call.caller, id).await?.id))
            }
            Scope::Holder(holder) => {
                let holder = parse::required("holder", parse::text("holder", &holder)?)?;
                (one_tenant, RetryScope::Holder(holder))
            }
            Scope::Environment(name) => {
                (one_tenant, RetryScope::EnvironmentNamed(parse::name("environment", &name)?))
            }
            Scope::Provider(name) => {
                (any_tenant, RetryScope::Provider(parse::name("provider", &name)?))
            }
        })
    }

    async fn cleanup(&self, row: Resource) -> Cleanup {
        let (waiting_for, waiting_detail) = self.cleanups.waiting_for(&row).await;
        let is_open = waiting_for != WaitingFor::Unspecified;
        let is_pending = row.state == ResourceState::PendingCleanup;
        Cleanup {
            resource_id: row.id.to_string(),
            kind: row.kind.into(),
            tenant: or_empty(row.tenant),
            environment: or_empty(row.environment),
            provider: row.provider,
            account: or_empty(row.account),
            handle: row.handle,
            state: row.state.into(),
            state_reason: row.reason,
            attempts: row.attempts,
            last_error: or_empty(row.last_error),
            waiting_for: waiting_for.into(),
            waiting_detail,
            next_try_time: row
                .due_at
                .filter(|_| is_open && !row.is_claimed)
                .map(|due| encode(due.max(row.read_at))),
            owed_time: is_pending.then(|| encode(row.state_changed_at)),
            stuck: is_pending && row.stuck_at.is_some(),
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
        Outcome::Done => (RetryOutcome::Gone, String::new()),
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
            id: row.id.to_string(),
            tenant: or_empty(row.tenant),
            environment: or_empty(row.environment),
            revision: row.revision,
            provider: row.provider,
            account: or_empty(row.account),
            handle: row.handle,
            state: row.state.into(),
            state_reason: row.reason,
            lease_id: or_empty(row.lease_id),
            reuse_key: or_empty(row.reuse_key),
            template_id: or_empty(row.source_id),
            create_time: Some(encode(row.created_at)),
            state_time: Some(encode(row.state_changed_at)),
            idle_expire_time: row.expires_at.filter(|_| is_waiting).map(encode),
            hard_deadline: row.hard_deadline.map(encode),
            settings: settings::by_name(&row.settings),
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
    fn from(Orphan { id, kind, provider, handle, account, first_seen_at, .. }: Orphan) -> Self {
        Self {
            id: id.to_string(),
            kind: kind.into(),
            provider,
            account: or_empty(account),
            handle,
            first_seen_time: Some(encode(first_seen_at)),
        }
    }
}
