//! A sandbox's life: create, list, connect, pause, fork and kill.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use futures::{StreamExt, stream};
use http::StatusCode;
use leasehold_client::v1::*;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::failure::{Failure, Kind, Result, unless};
use super::json;
use super::options::{self, NewSandbox};
use super::views::{self, is_paused};
use super::{Control, call, in_own_tenant};
use crate::body::Response;

/// A list is sorted here, so it reads all of a tenant's sandboxes, a thousand at a time.
pub(super) const MAX_PAGES: usize = 100;
/// How often a call starts over because the sandbox was paused or resumed meanwhile.
const MAX_ROUNDS: usize = 5;
const SHARES_AT_ONCE: usize = 8;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Filter {
    metadata: Option<String>,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
    order: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
pub(super) struct Timeout {
    timeout: u32,
}

#[derive(Deserialize)]
pub(super) struct Pause {
    memory: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
pub(super) struct Fork {
    timeout: Option<u32>,
    count: Option<u32>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Control {
    /// Keeps memory where the provider can, unless `memory` says which it is to be.
    async fn keeping<T, F>(&self, memory: Option<bool>, keep: impl Fn(KeepMode) -> F) -> Result<T>
    where
        F: Future<Output = leasehold_client::Result<T>>,
    {
        if memory != Some(false)
            && let Some(frozen) = unless(Kind::NotServed, keep(KeepMode::Frozen).await)?
        {
            return Ok(frozen);
        }
        if memory == Some(true) {
            return Err(Failure::not_served(
                "a pause with memory on this provider",
                "ask for the filesystem alone, which in older SDKs is `keep_memory=False`",
            ));
        }
        Ok(keep(KeepMode::Stopped).await?)
    }

    pub(super) async fn create(&self, new: NewSandbox) -> Result<Response> {
        let acquire = new.acquire()?;
        let (environment, template_id) = self.find_template(&new.template).await?;
        let acquire = AcquireLeaseRequest {
            environment,
            template_id,
            reuse_key: self.request_id.clone(),
            request_id: self.request_id.clone(),
            ..acquire
        };
        let acquire = |on_expiry: KeepMode| {
            let request = AcquireLeaseRequest { on_expiry: on_expiry.into(), ..acquire.clone() };
            async move { call!(self.client, leases.acquire_lease(request)) }
        };
        let acquired = match new.auto_pause {
            Some(true) => self.keeping(new.auto_pause_memory, acquire).await?,
            _ => acquire(KeepMode::Unspecified).await?,
        };
        let sandbox = self.hand_out(acquired.lease.unwrap_or_default(), new.share());
        Ok(json::respond(StatusCode::CREATED, &sandbox.await?))
    }

    /// Gets the id and the tokens of a new lease, which has had its share since it turned active. If that
    /// fails, so does the caller's create, and the lease is released.
    async fn hand_out(&self, lease: Lease, share: ShareOptions) -> Result<Value> {
        let ShareOptions { public_ports, resume_on_use } = share;
        let request =
            CreateShareRequest { lease_id: lease.id.clone(), public_ports, resume_on_use };
        match call!(self.client, shares.create_share(request)) {
            Ok(it) => Ok(views::sandbox(
                &it.share.unwrap_or_default(),
                &lease,
                it.tokens.as_ref(),
                &self.domain,
            )),
            Err(error) => {
                // An earlier request may have handed it out.
                if !self.may_be_repeat {
                    _ = self.release(&lease, KeepMode::Unspecified).await;
                }
                Err(error.into())
            }
        }
    }

    /// Makes a call that answers `had_ended`, and says whether it may have done the work. A retry
    /// cannot tell another call's from that of its own first try.
    async fn end<F>(&self, call: impl Fn() -> F) -> leasehold_client::Result<bool>
    where
        F: Future<Output = Result<tonic::Response<bool>, tonic::Status>>,
    {
        let is_in_doubt = AtomicBool::new(false);
        let is_worth_retrying = |error: &leasehold_client::Error| {
            is_in_doubt.fetch_or(!error.had_no_effect(), Ordering::Relaxed);
            error.is_outage()
        };
        Ok(!self.client.retry_if(is_worth_retrying, call).await? || is_in_doubt.into_inner())
    }

    /// Says whether it was this call that ended the lease.
    async fn release(&self, lease: &Lease, keep: KeepMode) -> leasehold_client::Result<bool> {
        let (lease_id, wait) = (lease.id.clone(), keep != KeepMode::Unspecified);
        let request =
            ReleaseLeaseRequest { lease_id, keep: keep.into(), wait, ..Default::default() };
        self.end(|| async {
            Ok(self.client.leases().release_lease(request.clone()).await?.map(|it| it.had_ended))
        })
        .await
    }

    /// The sandbox's share, and its current or last lease.
    pub(super) async fn get(&self, id: &str) -> Result<(Share, Lease)> {
        let request = GetShareRequest { name: id.into(), with_tokens: false };
        let mut share = call!(self.client, shares.get_share(request))?.share.unwrap_or_default();
        let lease = share.lease.take().ok_or_else(Failure::gone)?;
        Ok((share, lease))
    }

    pub(super) async fn info(&self, id: &str) -> Result<Response> {
        let (share, lease) = self.get(id).await?;
        Ok(json::respond(StatusCode::OK, &views::sandbox(&share, &lease, None, &self.domain)))
    }

    pub(super) async fn list(&self, mut filter: Filter) -> Result<Response> {
        if let Some(name) = &mut filter.template
            && let Some((_, id)) = unless(Kind::NotFound, self.find_template(name).await)?
            && !id.is_empty()
        {
            *name = id;
        }
        in_own_tenant(|tenant| self.list_in(tenant, &filter)).await
    }

    async fn list_in(&self, tenant: &str, filter: &Filter) -> Result<Response> {
        let (matches, mut found) = (filter.compile()?, Vec::new());
        let mut request =
            ListSharesRequest { tenant: tenant.into(), page_size: 1000, ..Default::default() };
        for _ in 0..MAX_PAGES {
            let page = call!(self.client, shares.list_shares(request.clone()))?;
            for share in &page.shares {
                if let Some(lease) = share.lease.as_ref().filter(|lease| matches(share, lease)) {
                    // Leases' ids are in the order of their starts.
                    found
                        .push((lease.id.clone(), views::sandbox(share, lease, None, &self.domain)));
                }
            }
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                let is_ascending = filter.order.as_deref() == Some("asc");
                return Ok(json::page(
                    found,
                    filter.limit,
                    filter.next_token.clone(),
                    is_ascending,
                ));
            }
        }
        Err(Failure::not_served(
            "a list of more than 100,000 sandboxes",
            "use `leasehold lease list`",
        ))
    }

    /// Of several kills at once, one succeeds, and the others find the sandbox gone.
    pub(super) async fn kill(&self, id: &str) -> Result<Response> {
        let mut was_first = false;
        for _ in 0..MAX_ROUNDS {
            was_first |= match unless(Kind::Gone, self.get(id).await)? {
                None if was_first => return Ok(json::empty(StatusCode::NO_CONTENT)),
                None => return Err(Failure::gone()),
                Some((share, lease)) if is_paused(&share) => self.destroy_paused(lease).await?,
                Some((_, lease)) => self.release(&lease, KeepMode::Unspecified).await?,
            };
        }
        Err(Failure::restless())
    }

    /// Says whether it was this call that ended the sandbox. It may have been resumed meanwhile.
    async fn destroy_paused(&self, Lease { sandbox_id, .. }: Lease) -> Result<bool> {
        let request = DestroySandboxRequest { sandbox_id, ..Default::default() };
        let destroy = || async {
            Ok(self
                .client
                .sandboxes()
                .destroy_sandbox(request.clone())
                .await?
                .map(|it| it.had_ended))
        };
        match self.end(destroy).await.map_err(Failure::from) {
            Err(failure) if matches!(failure.kind, Kind::Denied | Kind::Conflict) => Ok(false),
            destroyed => destroyed,
        }
    }

    pub(super) async fn connect(
        &self,
        id: &str,
        Connect { timeout, memory, others }: Connect,
    ) -> Result<Response> {
        options::refuse(&others)?;
        for _ in 0..MAX_ROUNDS {
            let request = GetShareRequest { name: id.into(), with_tokens: true };
            let found = call!(self.client, shares.get_share(request))?;
            // Its lease may end meanwhile in a pause, which must not pass for its end.
            if let Some(response) = unless(Kind::Gone, self.join(found, timeout, memory).await)? {
                return Ok(response);
            }
        }
        Err(Failure::restless())
    }

    async fn join(
        &self,
        GetShareResponse { share, tokens }: GetShareResponse,
        timeout: Option<u32>,
        memory: Option<bool>,
    ) -> Result<Response> {
        let (mut share, ttl) = (share.unwrap_or_default(), options::ttl(timeout));
        let mut lease = share.lease.take().ok_or_else(Failure::gone)?;
        let resume = |last: Lease| async move {
            let request = ResumeLeaseRequest { lease_id: last.id, ttl: Some(ttl) };
            call!(self.client, leases.resume_lease(request)).map(|it| it.lease.unwrap_or_default())
        };
        let status = if share.keep_expire_time.take().is_some() {
            lease = resume(lease).await?;
            if memory == Some(false) {
                self.release(&lease, KeepMode::Stopped).await?;
                lease = resume(lease).await?;
            }
            StatusCode::CREATED
        } else {
            let request = WaitLeaseRequest { lease_id: lease.id };
            lease = call!(self.client, leases.wait_lease(request))?.lease.unwrap_or_default();
            StatusCode::OK
        };
        // A connect never shortens a sandbox's life.
        let wanted =
            SystemTime::now() + Duration::from_secs(ttl.seconds.unsigned_abs().saturating_sub(1));
        if lease
            .expire_time
            .is_some_and(|it| SystemTime::try_from(it).is_ok_and(|end| end < wanted))
            && lease.expire_time != lease.max_expire_time
        {
            lease = self.renew(lease, ttl).await?;
        }
        Ok(json::respond(status, &views::sandbox(&share, &lease, tokens.as_ref(), &self.domain)))
    }

    async fn renew(&self, lease: Lease, ttl: prost_types::Duration) -> Result<Lease> {
        let request = RenewLeaseRequest { lease_id: lease.id, ttl: Some(ttl) };
        Ok(call!(self.client, leases.renew_lease(request))?.lease.unwrap_or_default())
    }

    pub(super) async fn set_timeout(
        &self,
        id: &str,
        Timeout { timeout }: Timeout,
    ) -> Result<Response> {
        self.renew(self.running(id).await?.1, options::ttl(Some(timeout))).await?;
        Ok(json::empty(StatusCode::NO_CONTENT))
    }

    pub(super) async fn pause(
        &self,
        id: &str,
        Pause { memory, others }: Pause,
    ) -> Result<Response> {
        options::refuse(&others)?;
        let paused = || Failure::new(Kind::Conflict, "the sandbox is paused already");
        let (share, lease) = self.get(id).await?;
        if is_paused(&share) {
            return Err(paused());
        }
        let was_first = self.keeping(memory, |keep| self.release(&lease, keep)).await?;
        // It may have timed out just before.
        self.get(id).await?;
        if was_first { Ok(json::empty(StatusCode::NO_CONTENT)) } else { Err(paused()) }
    }

    /// Like `get`, for a call that a paused sandbox cannot serve.
    pub(super) async fn running(&self, id: &str) -> Result<(Share, Lease)> {
        match self.get(id).await? {
            (share, _) if is_paused(&share) => {
                Err(Failure::new(Kind::Conflict, "the sandbox is paused; connect to it first"))
            }
            running => Ok(running),
        }
    }

    pub(super) async fn fork(
        &self,
        id: &str,
        Fork { timeout, count, others }: Fork,
    ) -> Result<Response> {
        options::refuse(&others)?;
        let (Share { public_ports, resume_on_use, .. }, lease) = self.running(id).await?;
        let share = ShareOptions { public_ports, resume_on_use };
        let (count, ttl) = (count.unwrap_or(1), Some(options::ttl(timeout)));
        let request = ForkLeaseRequest {
            lease_id: lease.id,
            count,
            request_id: self.request_id.clone(),
            ttl,
            keepable: true,
            share: Some(share),
            ..Default::default()
        };
        let hand_out = |child| async move {
            match self.hand_out(child, share).await {
                Ok(sandbox) => json!({"sandbox": sandbox}),
                Err(failure) => json!({"error": failure.for_rest()}),
            }
        };
        let children = stream::iter(call!(self.client, leases.fork_lease(request))?.leases);
        let results: Vec<_> = children.map(hand_out).buffered(SHARES_AT_ONCE).collect().await;
        Ok(json::respond(StatusCode::CREATED, &results.into()))
    }
}

impl Filter {
    fn compile(&self) -> Result<impl Fn(&Share, &Lease) -> bool> {
        let invalid = |name| Failure::invalid(format!("the filter's {name} is not valid"));
        let pairs = serde_urlencoded::from_str(self.metadata.as_deref().unwrap_or_default());
        let pairs: Vec<(String, String)> = pairs.map_err(|_| invalid("metadata"))?;
        // The SDKs encode each key and value once more.
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let labels = Vec::from_iter(pairs.iter().map(|(key, value)| (decode(key), decode(value))));
        let since =
            self.started_after.as_deref().map(str::parse::<prost_types::Timestamp>).transpose();
        let since = since.map_err(|_| invalid("startedAfter"))?.map(|it| (it.seconds, it.nanos));
        Ok(move |share: &Share, lease: &Lease| {
            labels.iter().all(|(key, value)| lease.labels.get(key) == Some(value))
                && self
                    .state
                    .as_ref()
                    .is_none_or(|states| states.split(',').any(|it| it == views::state(share)))
                && self
                    .template
                    .as_ref()
                    .is_none_or(|it| [&lease.environment, &lease.template_id].contains(&it))
                && lease.create_time.map(|it| (it.seconds, it.nanos)) >= since
        })
    }
}
