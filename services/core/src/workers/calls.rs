//! The calls about sandboxes and templates, in the core's terms. Where the two kinds have the same
//! call, it is one function here, so that cleanup and the inventory need not tell them apart.

use std::time::Duration;

use leasehold_proto::provider::v1::SandboxState::{Recoverable, Stopped, Unrecoverable};
use leasehold_proto::provider::v1::{self as pb, Capability, ERROR_DOMAIN, ErrorReason};
use time::OffsetDateTime;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use super::credentials::Purpose;
use super::fault::{or_unknown, scrub};
use super::{Client, Fault, Workers};
use crate::ids::ResourceId;
use crate::settings::MAX_CAPTURE_TIMEOUT;
use crate::states::ResourceKind;
use crate::store::ledger::Address;
use crate::store::work::{Created, Work};
use crate::timestamps;

const MAX_HANDLE_LEN: usize = 4096;
const PAGE_SIZE: i32 = 500;

/// A sandbox or template as its provider has it.
pub(crate) struct Seen {
    /// `None` if its label is no id of ours.
    pub(crate) id: Option<ResourceId>,
    pub(crate) handle: String,
    pub(crate) condition: Condition,
}

impl Seen {
    /// What is said of another resource is no evidence about this one.
    fn of(self, asked: &Address) -> Result<Self, Fault> {
        let nonsense = || Fault::nonsense(&asked.provider, "another id than was asked about");
        (self.id == Some(asked.id)).then_some(self).ok_or_else(nonsense)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Condition {
    /// A running sandbox, or a ready template.
    Ready,
    /// It will get somewhere by itself.
    InTransition,
    /// It needs a `Start`.
    Resting,
    Dead(String),
}

pub(crate) enum Destroyed {
    Gone,
    InProgress,
    /// It is to be asked for again, by this handle.
    Found(String),
}

impl Address {
    pub(super) fn to_ref(&self) -> Option<pb::Ref> {
        Some(pb::Ref { id: self.id.to_string(), handle: self.handle.clone() })
    }
}

impl Workers {
    async fn unary<T, F>(
        &self,
        address: &Address,
        purpose: Purpose,
        timeout: Duration,
        send: impl Fn(Client, Option<pb::Scope>) -> F,
    ) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, Status>>,
    {
        self.scoped(address, purpose, timeout, |endpoint, scope| {
            send(endpoint.client(timeout), Some(scope))
        })
        .await
    }

    pub(crate) async fn create(
        &self,
        work: &Work,
        not_after: OffsetDateTime,
    ) -> Result<Created, Fault> {
        let send = |mut client: Client, scope| async move {
            let request = pb::CreateRequest {
                scope,
                sandbox_id: work.address.id.to_string(),
                not_after: Some(timestamps::encode(not_after)),
                hard_deadline: work.requested_deadline.map(timestamps::encode),
                template: source_of(work),
            };
            client.create(request).await
        };
        let answer =
            self.unary(&work.address, Purpose::Make, self.settings.acquire_timeout, send).await?;
        let sandbox = answer.into_inner().sandbox.unwrap_or_default();
        let is_running = !matches!(sandbox.state(), Stopped | Recoverable | Unrecoverable);
        if sandbox.id.parse().ok() != Some(work.address.id) || !is_running {
            let what = "a sandbox that does not run, or is not the one that was asked for";
            return Err(Fault::nonsense(&work.address.provider, what));
        }
        let texts = [&sandbox.handle, &sandbox.work_dir, &sandbox.shell];
        if !sandbox.work_dir.starts_with('/')
            || sandbox.shell.is_empty()
            || !texts.iter().all(|it| is_storable(it))
        {
            let what = "a sandbox that lacks a usable handle, work_dir or shell";
            return Err(Fault::nonsense(&work.address.provider, what));
        }
        let hard_deadline = sandbox.hard_deadline.and_then(timestamps::decode);
        let usable_until = match hard_deadline {
            Some(deadline) if deadline > work.claimed_at => {
                Some(deadline - self.settings.margin((deadline - work.claimed_at).unsigned_abs()))
            }
            Some(_) => {
                return Err(Fault::nonsense(&work.address.provider, "a hard deadline in the past"));
            }
            None => work.usable_until,
        };
        let pb::Sandbox { handle, work_dir, shell, .. } = sandbox;
        Ok(Created { handle, work_dir, shell, hard_deadline, usable_until })
    }

    pub(crate) async fn capture(
        &self,
        work: &Work,
        not_after: OffsetDateTime,
    ) -> Result<Seen, Fault> {
        let send = |mut client: Client, scope: Option<pb::Scope>| async move {
            let secrets = secrets_of(&scope);
            let request = pb::CaptureTemplateRequest {
                scope,
                sandbox: source_of(work),
                template_id: work.address.id.to_string(),
                label: work.label.clone().unwrap_or_default(),
                not_after: Some(timestamps::encode(not_after)),
            };
            seen_template(client.capture_template(request).await?.into_inner().template, &secrets)
        };
        self.unary(&work.address, Purpose::Make, MAX_CAPTURE_TIMEOUT, send).await?.of(&work.address)
    }

    /// `None` is evidence that it is not there.
    pub(crate) async fn get(&self, address: &Address) -> Result<Option<Seen>, Fault> {
        let send = |mut client: Client, scope: Option<pb::Scope>| async move {
            let secrets = secrets_of(&scope);
            match address.kind {
                ResourceKind::Sandbox => {
                    let answer =
                        client.get(pb::GetRequest { scope, sandbox: address.to_ref() }).await?;
                    seen_sandbox(answer.into_inner().sandbox, &secrets)
                }
                ResourceKind::Template => {
                    let request = pb::GetTemplateRequest { scope, template: address.to_ref() };
                    seen_template(
                        client.get_template(request).await?.into_inner().template,
                        &secrets,
                    )
                }
            }
        };
        match self.unary(address, Purpose::Reach, self.settings.call_timeout, send).await {
            Err(fault) if fault.reason() == Some(ErrorReason::NotFound) => Ok(None),
            answer => answer?.of(address).map(Some),
        }
    }

    pub(crate) async fn destroy(&self, address: &Address) -> Result<Destroyed, Fault> {
        let send = |mut client: Client, scope| async move {
            let (outcome, handle) = match address.kind {
                ResourceKind::Sandbox => {
                    let request = pb::DestroyRequest { scope, sandbox: address.to_ref() };
                    let answer = client.destroy(request).await?.into_inner();
                    (answer.outcome(), answer.handle)
                }
                ResourceKind::Template => {
                    let request = pb::DestroyTemplateRequest { scope, template: address.to_ref() };
                    let answer = client.destroy_template(request).await?.into_inner();
                    (answer.outcome(), answer.handle)
                }
            };
            match outcome {
                pb::DestroyOutcome::InProgress
                    if address.handle.is_empty() && !handle.is_empty() =>
                {
                    storable(handle).map(Destroyed::Found)
                }
                pb::DestroyOutcome::InProgress => Ok(Destroyed::InProgress),
                pb::DestroyOutcome::Unspecified => {
                    Err(Status::unknown("its worker gave no outcome"))
                }
                // Like any "not found", it counts only if said to the right credential.
                pb::DestroyOutcome::Gone => Err(not_found()),
            }
        };
        match self.unary(address, Purpose::Reach, self.settings.call_timeout, send).await {
            Err(fault) if fault.reason() == Some(ErrorReason::NotFound) => Ok(Destroyed::Gone),
            answer => answer,
        }
    }

    /// One page of what is in the account of `like`, and of its kind, with the next page's token.
    pub(crate) async fn list(
        &self,
        like: &Address,
        page_token: &str,
    ) -> Result<(Vec<Seen>, String), Fault> {
        let send = |mut client: Client, scope: Option<pb::Scope>| async move {
            let (secrets, page_token) = (secrets_of(&scope), page_token.to_owned());
            match like.kind {
                ResourceKind::Sandbox => {
                    let request = pb::ListRequest { scope, page_size: PAGE_SIZE, page_token };
                    let page = client.list(request).await?.into_inner();
                    let seen =
                        page.sandboxes.into_iter().map(|it| seen_sandbox(Some(it), &secrets));
                    Ok((seen.collect::<Result<_, _>>()?, page.next_page_token))
                }
                ResourceKind::Template => {
                    let request =
                        pb::ListTemplatesRequest { scope, page_size: PAGE_SIZE, page_token };
                    let page = client.list_templates(request).await?.into_inner();
                    let seen =
                        page.templates.into_iter().map(|it| seen_template(Some(it), &secrets));
                    Ok((seen.collect::<Result<_, _>>()?, page.next_page_token))
                }
            }
        };
        self.unary(like, Purpose::Reach, self.settings.call_timeout, send).await
    }

    /// Makes a sandbox run, and says whether it had to be recovered. Of a provider that cannot
    /// start anything, it can only ask whether the sandbox runs.
    pub(crate) async fn ensure_running(&self, address: &Address) -> Result<bool, Fault> {
        if self.describe_for(address).await?.can(Capability::Start) {
            let send = |mut client: Client, scope| async move {
                client.start(pb::StartRequest { scope, sandbox: address.to_ref() }).await
            };
            let answer =
                self.unary(address, Purpose::Reach, self.settings.acquire_timeout, send).await?;
            return Ok(answer.into_inner().recovered);
        }
        let (reason, message) = match self.get(address).await?.map(|seen| seen.condition) {
            Some(Condition::Ready) => return Ok(false),
            Some(Condition::InTransition) => {
                (ErrorReason::Transient, "the sandbox is in transition".into())
            }
            Some(Condition::Resting) => {
                (ErrorReason::Unrecoverable, "it stopped, and cannot be started".into())
            }
            Some(Condition::Dead(reason)) => (ErrorReason::Unrecoverable, reason),
            None => (ErrorReason::NotFound, String::new()),
        };
        Err(Fault::new(reason, &address.provider, message))
    }

    pub(crate) async fn stop(
        &self,
        address: &Address,
        not_after: OffsetDateTime,
    ) -> Result<(), Fault> {
        let send = |mut client: Client, scope| async move {
            let not_after = Some(timestamps::encode(not_after));
            client.stop(pb::StopRequest { scope, sandbox: address.to_ref(), not_after }).await
        };
        self.unary(address, Purpose::Reach, self.settings.acquire_timeout, send).await.map(drop)
    }

    pub(crate) async fn keep_alive(&self, address: &Address) -> Result<(), Fault> {
        let send = |mut client: Client, scope| async move {
            client.keep_alive(pb::KeepAliveRequest { scope, sandbox: address.to_ref() }).await
        };
        self.unary(address, Purpose::Reach, self.settings.call_timeout, send).await.map(drop)
    }

    pub(crate) async fn ssh_access(
        &self,
        address: &Address,
        ttl: Duration,
    ) -> Result<pb::SshAccess, Fault> {
        let send = |mut client: Client, scope| async move {
            let ttl = ttl.try_into().ok();
            client.get_access(pb::GetAccessRequest { scope, sandbox: address.to_ref(), ttl }).await
        };
        let answer = self.unary(address, Purpose::Reach, self.settings.call_timeout, send).await?;
        // These end up on the command line of somebody's ssh, which must not take them for options.
        let is_word = |it: &String| {
            (1..=MAX_HANDLE_LEN).contains(&it.len())
                && !it.starts_with('-')
                && it.bytes().all(|byte| byte.is_ascii_graphic())
        };
        (answer.into_inner().ssh)
            .filter(|it| is_word(&it.host) && is_word(&it.user) && (1..=65_535).contains(&it.port))
            .ok_or_else(|| Fault::nonsense(&address.provider, "no usable host, port or user"))
    }
}

fn source_of(work: &Work) -> Option<pb::Ref> {
    let handle = work.source_handle.clone().unwrap_or_default();
    work.source_id.map(|id| pb::Ref { id: id.to_string(), handle })
}

fn secrets_of(scope: &Option<pb::Scope>) -> Vec<String> {
    scope.iter().flat_map(|scope| scope.secrets.values().cloned()).collect()
}

fn is_storable(text: &str) -> bool {
    text.len() <= MAX_HANDLE_LEN && !text.contains('\0')
}

fn not_found() -> Status {
    let info = ErrorDetails::with_error_info(ErrorReason::NotFound.short_name(), ERROR_DOMAIN, []);
    Status::with_error_details(Code::NotFound, "", info)
}

fn seen_sandbox(sandbox: Option<pb::Sandbox>, secrets: &[String]) -> Result<Seen, Status> {
    use pb::SandboxState::{InTransition, Running, Unspecified};
    let sandbox = sandbox.ok_or_else(|| Status::unknown("its worker answered with no sandbox"))?;
    let condition = match sandbox.state() {
        Running => Condition::Ready,
        Unspecified | InTransition => Condition::InTransition,
        Stopped | Recoverable => Condition::Resting,
        Unrecoverable => Condition::Dead(scrub(or_unknown(&sandbox.reason), secrets)),
    };
    seen(&sandbox.id, sandbox.handle, condition)
}

fn seen_template(template: Option<pb::Template>, secrets: &[String]) -> Result<Seen, Status> {
    use pb::TemplateState::*;
    let template =
        template.ok_or_else(|| Status::unknown("its worker answered with no template"))?;
    let condition = match template.state() {
        Ready => Condition::Ready,
        Unspecified | Capturing => Condition::InTransition,
        Failed => Condition::Dead(scrub(or_unknown(&template.reason), secrets)),
    };
    seen(&template.id, template.handle, condition)
}

fn seen(id: &str, handle: String, condition: Condition) -> Result<Seen, Status> {
    Ok(Seen { id: id.parse().ok(), handle: storable(handle)?, condition })
}

fn storable(handle: String) -> Result<String, Status> {
    (Some(handle).filter(|it| is_storable(it)))
        .ok_or_else(|| Status::unknown("its worker answered with a handle that cannot be stored"))
}
