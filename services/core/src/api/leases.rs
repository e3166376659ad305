//! `LeaseService`.

use std::time::Duration;

use leasehold_proto::provider::v1 as plugin;
use leasehold_proto::v1::lease_service_server::LeaseService;
use leasehold_proto::v1::{self, *};
use prost::Message;
use sha2::{Digest, Sha256};
use tonic::Request;

use super::call::Call;
use super::settings::{self, parse_settings};
use super::{Api, Reply, or_empty, paging, parse, reply};
use crate::error::{Error, Result};
use crate::operations::acquire::Acquire;
use crate::operations::forks::Fork;
use crate::store::Written;
use crate::store::leases::{Lease, LeaseFilter};
use crate::store::placement::{Choices, NewLease};
use crate::store::shares::ShareOptions;
use crate::timestamps::encode;

const MAX_CHILDREN: u32 = 100;
const MAX_QUEUE: Duration = Duration::from_hours(24);
const DEFAULT_ACCESS_TTL: Duration = Duration::from_secs(60 * 60);
const MAX_ACCESS_TTL: Duration = Duration::from_secs(24 * 60 * 60);

#[tonic::async_trait]
impl LeaseService for Api {
    async fn acquire_lease(
        &self,
        request: Request<AcquireLeaseRequest>,
    ) -> Reply<AcquireLeaseResponse> {
        let (call, request) = Call::split(request)?;
        let share = self.share_options(&call, request.share)?;
        let lease =
            self.acquires.acquire(&call.caller, parse_acquire(&call, request, share)?).await?;
        reply(AcquireLeaseResponse { lease: Some(lease.into()) })
    }

    async fn fork_lease(&self, request: Request<ForkLeaseRequest>) -> Reply<ForkLeaseResponse> {
        let (call, request) = Call::split(request)?;
        let share = self.share_options(&call, request.share)?;
        let children = self.forks.fork(&call.caller, parse_fork(request, share)?).await?;
        let by_copy = children.iter().filter_map(|it| it.choices.fork).any(|it| it.by_copy);
        let method = if by_copy { ForkMethod::Copy } else { ForkMethod::Snapshot }.into();
        reply(ForkLeaseResponse { leases: children.into_iter().map(Into::into).collect(), method })
    }

    async fn resume_lease(
        &self,
        request: Request<ResumeLeaseRequest>,
    ) -> Reply<ResumeLeaseResponse> {
        let (call, request) = Call::split(request)?;
        let (id, ttl) =
            (parse::id("lease_id", &request.lease_id)?, parse::duration("ttl", request.ttl)?);
        let last = self.leases.get(&call.caller, id).await?;
        reply(ResumeLeaseResponse {
            lease: Some(self.acquires.resume(&call.caller, &last, ttl).await?.into()),
        })
    }

    async fn wait_lease(&self, request: Request<WaitLeaseRequest>) -> Reply<WaitLeaseResponse> {
        let (call, request) = Call::split(request)?;
        let lease =
            self.leases.get(&call.caller, parse::id("lease_id", &request.lease_id)?).await?;
        reply(WaitLeaseResponse { lease: Some(self.leases.wait_until_active(lease).await?.into()) })
    }

    async fn get_lease(&self, request: Request<GetLeaseRequest>) -> Reply<GetLeaseResponse> {
        let (call, request) = Call::split(request)?;
        let lease =
            self.leases.get(&call.caller, parse::id("lease_id", &request.lease_id)?).await?;
        let asleep = !self.store.leases_asleep(std::slice::from_ref(&lease)).await?.is_empty();
        reply(GetLeaseResponse { lease: Some(v1::Lease { asleep, ..lease.into() }) })
    }

    async fn list_leases(&self, request: Request<ListLeasesRequest>) -> Reply<ListLeasesResponse> {
        let (call, request) = Call::split(request)?;
        let filter = LeaseFilter {
            tenant: call.tenant_filter(&request.tenant)?,
            environment: parse::optional_name("environment", &request.environment)?,
            holder: parse::text("holder", &request.holder)?,
            labels: parse::labels(request.labels)?,
            include_ended: request.include_ended,
        };
        let page = paging::request(request.page_size, &request.page_token)?;
        let (ids, since) = (
            paging::IdRange::of(&request.id_prefix)?,
            parse::time("start_time", request.start_time)?,
        );
        let listing = self.store.list_leases(filter, ids.seek(page, crate::ids::LeaseId)).await?;
        let listing = listing.up_to(|it| it.id.0 >= ids.first && Some(it.created_at) >= since);
        let asleep = self.store.leases_asleep(&listing.items).await?;
        let (mut leases, next_page_token): (Vec<v1::Lease>, _) =
            paging::respond(listing, |it| it.id);
        leases
            .iter_mut()
            .for_each(|it| it.asleep = it.id.parse().is_ok_and(|id| asleep.contains(&id)));
        reply(ListLeasesResponse { leases, next_page_token })
    }

    async fn renew_lease(&self, request: Request<RenewLeaseRequest>) -> Reply<RenewLeaseResponse> {
        let (call, request) = Call::split(request)?;
        let (id, ttl) =
            (parse::id("lease_id", &request.lease_id)?, parse::duration("ttl", request.ttl)?);
        reply(RenewLeaseResponse {
            lease: Some(self.leases.renew(&call.caller, id, ttl).await?.into()),
        })
    }

    async fn release_lease(
        &self,
        request: Request<ReleaseLeaseRequest>,
    ) -> Reply<ReleaseLeaseResponse> {
        let (call, request) = Call::split(request)?;
        let (id, keep) =
            (parse::id("lease_id", &request.lease_id)?, parse::choice("keep", request.keep)?);
        let key = parse::text("reuse_key", &request.reuse_key)?;
        if key.is_some() && keep.is_none() {
            return Err(Error::invalid(
                "reuse_key",
                "needs `keep`, to say how to keep the sandbox",
            )
            .into());
        }
        let deadline = request.wait.then_some(call.deadline);
        let (lease, written) =
            self.leases.release(&call.caller, id, keep, key.as_deref(), deadline).await?;
        reply(ReleaseLeaseResponse {
            lease: Some(lease.into()),
            had_ended: written == Written::Stale,
        })
    }

    async fn release_holder_leases(
        &self,
        request: Request<ReleaseHolderLeasesRequest>,
    ) -> Reply<ReleaseHolderLeasesResponse> {
        let (call, request) = Call::split(request)?;
        let holder = parse::required("holder", parse::text("holder", &request.holder)?)?;
        let (tenant, wait) = (call.tenant(&request.tenant)?, request.wait.then_some(call.deadline));
        let ended = self.leases.release_holder(&call.caller, &tenant, &holder, wait).await?;
        reply(ReleaseHolderLeasesResponse {
            lease_ids: ended.iter().map(ToString::to_string).collect(),
        })
    }

    async fn get_access(&self, request: Request<GetAccessRequest>) -> Reply<GetAccessResponse> {
        let (call, request) = Call::split(request)?;
        let ttl = parse::duration("ttl", request.ttl)?.unwrap_or(DEFAULT_ACCESS_TTL);
        if ttl > MAX_ACCESS_TTL {
            return Err(Error::invalid("ttl", "must be at most 24h").into());
        }
        let lease = self.active_lease(&call, &request.lease_id).await?;
        // Started first, the agent can tell what came with the sandbox from what is done over SSH.
        _ = self.agents.connect(&lease).await;
        let plugin::SshAccess { host, port, user, expire_time } =
            self.sandbox_calls.ssh_access(&call.caller, &lease, ttl).await?;
        reply(GetAccessResponse { ssh: Some(SshAccess { host, port, user, expire_time }) })
    }
}

fn parse_acquire(
    call: &Call,
    request: AcquireLeaseRequest,
    share: Option<ShareOptions>,
) -> Result<Acquire> {
    // Maps encode in key order and unset fields not at all, so this hash holds across releases.
    let content = AcquireLeaseRequest {
        no_wait: false,
        queue: None,
        tenant: String::new(),
        ..request.clone()
    };
    let choices = Choices {
        settings: parse_settings!(request)?,
        template_id: parse::optional_id("template_id", &request.template_id)?,
        env: settings::env(request.env)?,
        sleep_after_ms: settings::sleep_after(request.sleep_after)?.map(|it| it.as_millis() as u64),
        share,
        ..Choices::default()
    };
    let queue = request.queue.filter(|it| *it != Default::default());
    let queue = parse::duration("queue", queue)?.unwrap_or_default();
    if queue > MAX_QUEUE {
        return Err(Error::invalid("queue", "must be at most 24h"));
    }
    if choices.settings.image.is_some() && choices.template_id.is_some() {
        return Err(Error::invalid("image", "cannot go with template_id: a template has its own"));
    }
    let lease = NewLease {
        choices,
        holder: parse::text("holder", &request.holder)?,
        labels: parse::labels(request.labels)?,
        request_id: parse::text("request_id", &request.request_id)?,
        request_sha256: Sha256::digest(content.encode_to_vec()).into(),
        reuse_key: parse::text("reuse_key", &request.reuse_key)?,
        on_expiry: parse::choice("on_expiry", request.on_expiry)?,
    };
    if lease.on_expiry.is_some() && lease.reuse_key.is_none() {
        return Err(Error::invalid("on_expiry", "needs a reuse_key to keep the sandbox under"));
    }
    Ok(Acquire {
        tenant: call.tenant(&request.tenant)?,
        environment: parse::name("environment", &request.environment)?,
        ttl: parse::duration("ttl", request.ttl)?,
        min_lifetime: parse::duration("min_lifetime", request.min_lifetime)?.unwrap_or_default(),
        template_setup: request.template_setup,
        no_wait: request.no_wait,
        queue,
        lease,
    })
}

fn parse_fork(mut request: ForkLeaseRequest, share: Option<ShareOptions>) -> Result<Fork> {
    request.count = request.count.max(1);
    if request.count > MAX_CHILDREN {
        return Err(Error::invalid(
            "count",
            format!("must be at most {MAX_CHILDREN}; fork again for more"),
        ));
    }
    Ok(Fork {
        request_sha256: Sha256::digest(request.encode_to_vec()).into(),
        source: parse::id("lease_id", &request.lease_id)?,
        count: request.count as usize,
        request_id: parse::text("request_id", &request.request_id)?,
        ttl: parse::duration("ttl", request.ttl)?,
        holder: parse::text("holder", &request.holder)?,
        labels: parse::labels(request.labels)?,
        keepable: request.keepable,
        share,
    })
}

impl From<Lease> for v1::Lease {
    fn from(lease: Lease) -> Self {
        Self {
            id: lease.id.to_string(),
            tenant: lease.tenant,
            environment: lease.environment,
            state: lease.state.into(),
            end_reason: lease.end_reason.map_or(0, Into::into),
            end_detail: or_empty(lease.end_detail),
            holder: or_empty(lease.holder),
            labels: lease.labels.0,
            request_id: or_empty(lease.request_id),
            reuse_key: or_empty(lease.reuse_key),
            sandbox_id: lease.sandbox_id.to_string(),
            origin: lease.origin.into(),
            replace_reason: or_empty(lease.replace_reason),
            template_id: or_empty(lease.template_id),
            work_dir: lease.work_dir,
            shell: lease.shell,
            ttl: lease.ttl.try_into().ok(),
            create_time: Some(encode(lease.created_at)),
            expire_time: Some(encode(lease.expires_at)),
            max_expire_time: Some(encode(lease.max_expires_at)),
            end_time: lease.ended_at.map(encode),
            recover_time: lease.recovered_at.map(encode),
            on_expiry: lease.on_expiry.map_or(0, Into::into),
            settings: settings::by_name(&lease.settings),
            forked_from: or_empty(lease.choices.fork.map(|it| it.source)),
            sleep_after: lease.choices.sleep_after().and_then(|it| it.try_into().ok()),
            asleep: false,
        }
    }
}
