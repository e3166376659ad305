//! The calls about sandboxes and templates, in the core's terms. Where the two kinds have the same
//! call, it is one function here, so that cleanup and the inventory need not tell them apart.

use std::time::Duration;

use leasehold_proto::provider::v1::SandboxState::{Recoverable, Stopped, Unrecoverable};
use leasehold_proto::provider::v1::{self as pb, Capability, ERROR_DOMAIN, ErrorReason};
use leasehold_settings::{Egress, Settings};
use time::OffsetDateTime;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use super::credentials::Purpose;
use super::error::{or_unknown, scrub};
use super::{CallError, Client, Workers};
use crate::ids::ResourceId;
use crate::settings::MAX_CAPTURE_TIMEOUT;
use crate::states::ResourceKind;
use crate::store::claims::{Claimed, Created};
use crate::store::locator::Locator;
use crate::timestamps;

const MAX_HANDLE_LEN: usize = 4096;
const PAGE_SIZE: i32 = 500;

/// A sandbox or template as its provider has it.
pub(crate) struct Observed {
    /// `None` if its label is no id of ours.
    pub(crate) id: Option<ResourceId>,
    pub(crate) handle: String,
    pub(crate) condition: Condition,
}

impl Observed {
    /// What is said of another resource is no evidence about this one.
    fn of(self, asked: Locator<'_>) -> Result<Self, CallError> {
        let invalid =
            || CallError::invalid_response(asked.provider, "another id than was asked about");
        (self.id == Some(asked.id)).then_some(self).ok_or_else(invalid)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Condition {
    /// A running sandbox, or a ready template.
    Ready,
    /// It will get somewhere by itself.
    InTransition,
    /// It needs a `Start`.
    Stopped,
    Dead(String),
}

pub(crate) enum Destroyed {
    Gone,
    InProgress,
    /// It is to be asked for again, by this handle.
    Found(String),
}

impl Locator<'_> {
    pub(super) fn to_ref(self) -> Option<pb::Ref> {
        Some(pb::Ref { id: self.id.to_string(), handle: self.handle.into() })
    }
}

impl Workers {
    pub(super) async fn unary<T, F>(
        &self,
        resource: Locator<'_>,
        purpose: Purpose,
        timeout: Duration,
        send: impl Fn(Client, Option<pb::Scope>) -> F,
    ) -> Result<T, CallError>
    where
        F: Future<Output = Result<T, Status>>,
    {
        self.scoped(resource, purpose, timeout, |endpoint, scope| {
            send(endpoint.client(timeout), Some(scope))
        })
        .await
    }

    /// What a row is being made from, which is not destroyed meanwhile.
    async fn source_of(&self, row: &Claimed) -> Result<Option<pb::Ref>, CallError> {
        let Some(id) = row.source_id else { return Ok(None) };
        let handle = self.store.resource(id).await?.map(|it| it.handle).unwrap_or_default();
        Ok(Some(pb::Ref { id: id.to_string(), handle }))
    }

    pub(crate) async fn create(
        &self,
        row: &Claimed,
        not_after: OffsetDateTime,
    ) -> Result<Created, CallError> {
        let revision = self.revision(row.revision_id).await?;
        let (owner, environment) = (&revision.tenant, &revision.environment);
        let template = &self.source_of(row).await?;
        let send = |mut client: Client, scope| async move {
            let request = pb::CreateRequest {
                scope,
                sandbox_id: row.id.to_string(),
                not_after: Some(timestamps::encode(not_after)),
                hard_deadline: row.requested_deadline.map(timestamps::encode),
                template: template.clone(),
                settings: Some(row.settings.0.clone().into()),
                owner: owner.clone(),
                labels: [("environment".into(), environment.clone())].into(),
            };
            client.create(request).await
        };
        let answer =
            self.unary(row.locator(), Purpose::Create, self.settings.acquire_timeout, send).await?;
        let sandbox = answer.into_inner().sandbox.unwrap_or_default();
        let is_running = !matches!(sandbox.state(), Stopped | Recoverable | Unrecoverable);
        if sandbox.id.parse().ok() != Some(row.id) || !is_running {
            let what = "a sandbox that does not run, or is not the one that was asked for";
            return Err(CallError::invalid_response(&row.provider, what));
        }
        // A worker that does not know a setting would otherwise ignore it.
        let enforced = Settings::try_from(sandbox.settings.clone().unwrap_or_default());
        if let Some(missing) = row.settings.first_not_in(&enforced.unwrap_or_default()) {
            return Err(not_enforced(row.locator(), missing.name));
        }
        let texts = [&sandbox.handle, &sandbox.work_dir, &sandbox.shell];
        if !sandbox.work_dir.starts_with('/')
            || sandbox.shell.is_empty()
            || !texts.iter().all(|it| is_storable(it))
        {
            let what = "a sandbox that lacks a usable handle, work_dir or shell";
            return Err(CallError::invalid_response(&row.provider, what));
        }
        let hard_deadline = sandbox.hard_deadline.and_then(timestamps::decode);
        let usable_until = match hard_deadline {
            Some(deadline) if deadline > row.claimed_at => {
                Some(deadline - self.settings.margin((deadline - row.claimed_at).unsigned_abs()))
            }
            Some(_) => {
                return Err(CallError::invalid_response(
                    &row.provider,
                    "a hard deadline in the past",
                ));
            }
            None => row.usable_until,
        };
        let pb::Sandbox { handle, work_dir, shell, .. } = sandbox;
        Ok(Created { handle, work_dir, shell, hard_deadline, usable_until })
    }

    pub(crate) async fn capture(
        &self,
        row: &Claimed,
        not_after: OffsetDateTime,
    ) -> Result<Observed, CallError> {
        let sandbox = &self.source_of(row).await?;
        let send = |mut client: Client, scope: Option<pb::Scope>| async move {
            let secrets = secrets_of(&scope);
            let request = pb::CaptureTemplateRequest {
                scope,
                sandbox: sandbox.clone(),
                template_id: row.id.to_string(),
                label: row.label.clone().unwrap_or_default(),
                not_after: Some(timestamps::encode(not_after)),
            };
            observed_template(
                client.capture_template(request).await?.into_inner().template,
                &secrets,
            )
        };
        self.unary(row.locator(), Purpose::Create, MAX_CAPTURE_TIMEOUT, send)
            .await?
            .of(row.locator())
    }

    /// `None` is evidence that it is not there.
    pub(crate) async fn get(&self, resource: Locator<'_>) -> Result<Option<Observed>, CallError> {
        let send = |mut client: Client, scope: Option<pb::Scope>| async move {
            let secrets = secrets_of(&scope);
            match resource.kind {
                ResourceKind::Sandbox => {
                    let request =
                        pb::GetRequest { scope, sandbox: resource.to_ref(), with_stats: false };
                    let answer = client.get(request).await?;
                    observed_sandbox(answer.into_inner().sandbox, &secrets)
                }
                ResourceKind::Template => {
                    let request = pb::GetTemplateRequest { scope, template: resource.to_ref() };
                    observed_template(
                        client.get_template(request).await?.into_inner().template,
                        &secrets,
                    )
                }
            }
        };
        match self.unary(resource, Purpose::Use, self.settings.call_timeout, send).await {
            Err(error) if error.reason() == Some(ErrorReason::NotFound) => Ok(None),
            answer => answer?.of(resource).map(Some),
        }
    }

    pub(crate) async fn destroy(&self, resource: Locator<'_>) -> Result<Destroyed, CallError> {
        let send = |mut client: Client, scope| async move {
            let (outcome, handle) = match resource.kind {
                ResourceKind::Sandbox => {
                    let request = pb::DestroyRequest { scope, sandbox: resource.to_ref() };
                    let answer = client.destroy(request).await?.into_inner();
                    (answer.outcome(), answer.handle)
                }
                ResourceKind::Template => {
                    let request = pb::DestroyTemplateRequest { scope, template: resource.to_ref() };
                    let answer = client.destroy_template(request).await?.into_inner();
                    (answer.outcome(), answer.handle)
                }
            };
            match outcome {
                pb::DestroyOutcome::InProgress
                    if resource.handle.is_empty() && !handle.is_empty() =>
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
        match self.unary(resource, Purpose::Use, self.settings.call_timeout, send).await {
            Err(error) if error.reason() == Some(ErrorReason::NotFound) => Ok(Destroyed::Gone),
            answer => answer,
        }
    }

    /// One page of what is in the account of `like`, and of its kind, with the next page's token.
    pub(crate) async fn list(
        &self,
        like: Locator<'_>,
        page_token: &str,
    ) -> Result<(Vec<Observed>, String), CallError> {
        let send = |mut client: Client, scope: Option<pb::Scope>| async move {
            let (secrets, page_token) = (secrets_of(&scope), page_token.to_owned());
            match like.kind {
                ResourceKind::Sandbox => {
                    let request = pb::ListRequest { scope, page_size: PAGE_SIZE, page_token };
                    let page = client.list(request).await?.into_inner();
                    let observed =
                        page.sandboxes.into_iter().map(|it| observed_sandbox(Some(it), &secrets));
                    Ok((observed.collect::<Result<_, _>>()?, page.next_page_token))
                }
                ResourceKind::Template => {
                    let request =
                        pb::ListTemplatesRequest { scope, page_size: PAGE_SIZE, page_token };
                    let page = client.list_templates(request).await?.into_inner();
                    let observed =
                        page.templates.into_iter().map(|it| observed_template(Some(it), &secrets));
                    Ok((observed.collect::<Result<_, _>>()?, page.next_page_token))
                }
            }
        };
        self.unary(like, Purpose::Use, self.settings.call_timeout, send).await
    }

    /// Makes a sandbox run, and says whether it had to be recovered. Of a provider that cannot
    /// start anything, it can only ask whether the sandbox runs. `egress` is to be its new one.
    pub(crate) async fn ensure_running(
        &self,
        resource: Locator<'_>,
        egress: Option<&Egress>,
    ) -> Result<bool, CallError> {
        let wanted = &egress.map(Egress::to_list).unwrap_or_default();
        if self.describe_for(resource.revision_id).await?.can(Capability::Start) || egress.is_some()
        {
            let send = |mut client: Client, scope| async move {
                let (sandbox, egress) = (resource.to_ref(), wanted.clone());
                client.start(pb::StartRequest { scope, sandbox, egress }).await
            };
            let answer =
                self.unary(resource, Purpose::Use, self.settings.acquire_timeout, send).await?;
            let pb::StartResponse { recovered, egress } = answer.into_inner();
            return if egress == *wanted {
                Ok(recovered)
            } else {
                Err(not_enforced(resource, "egress"))
            };
        }
        let (reason, message) = match self.get(resource).await?.map(|observed| observed.condition) {
            Some(Condition::Ready) => return Ok(false),
            Some(Condition::InTransition) => {
                (ErrorReason::Transient, "the sandbox is in transition".into())
            }
            Some(Condition::Stopped) => {
                (ErrorReason::Unrecoverable, "it stopped, and cannot be started".into())
            }
            Some(Condition::Dead(reason)) => (ErrorReason::Unrecoverable, reason),
            None => (ErrorReason::NotFound, String::new()),
        };
        Err(CallError::new(reason, resource.provider, message))
    }

    pub(crate) async fn stop(
        &self,
        resource: Locator<'_>,
        not_after: OffsetDateTime,
        freeze: bool,
    ) -> Result<(), CallError> {
        let send = |mut client: Client, scope| async move {
            let not_after = Some(timestamps::encode(not_after));
            client
                .stop(pb::StopRequest { scope, sandbox: resource.to_ref(), not_after, freeze })
                .await
        };
        self.unary(resource, Purpose::Use, self.settings.acquire_timeout, send).await.map(drop)
    }

    pub(crate) async fn keep_alive(
        &self,
        resource: Locator<'_>,
        idle: bool,
    ) -> Result<(), CallError> {
        let send = |mut client: Client, scope| async move {
            client
                .keep_alive(pb::KeepAliveRequest { scope, sandbox: resource.to_ref(), idle })
                .await
        };
        self.unary(resource, Purpose::Use, self.settings.call_timeout, send).await.map(drop)
    }

    pub(crate) async fn ssh_access(
        &self,
        resource: Locator<'_>,
        ttl: Duration,
    ) -> Result<pb::SshAccess, CallError> {
        let send = |mut client: Client, scope| async move {
            let ttl = ttl.try_into().ok();
            client.get_access(pb::GetAccessRequest { scope, sandbox: resource.to_ref(), ttl }).await
        };
        let answer = self.unary(resource, Purpose::Use, self.settings.call_timeout, send).await?;
        // These end up on the command line of somebody's ssh, which must not take them for options.
        let is_word = |it: &String| {
            (1..=MAX_HANDLE_LEN).contains(&it.len())
                && !it.starts_with('-')
                && it.bytes().all(|byte| byte.is_ascii_graphic())
        };
        (answer.into_inner().ssh)
            .filter(|it| is_word(&it.host) && is_word(&it.user) && (1..=65_535).contains(&it.port))
            .ok_or_else(|| {
                CallError::invalid_response(resource.provider, "no usable host, port or user")
            })
    }
}

fn not_enforced(sandbox: Locator<'_>, setting: &str) -> CallError {
    let message = format!("its worker did not enforce `{setting}`; upgrade it");
    CallError::new(ErrorReason::Unsupported, sandbox.provider, message)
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

fn observed_sandbox(sandbox: Option<pb::Sandbox>, secrets: &[String]) -> Result<Observed, Status> {
    use pb::SandboxState::{InTransition, Running, Unspecified};
    let sandbox = sandbox.ok_or_else(|| Status::unknown("its worker answered with no sandbox"))?;
    let condition = match sandbox.state() {
        Running => Condition::Ready,
        Unspecified | InTransition => Condition::InTransition,
        Stopped | Recoverable => Condition::Stopped,
        Unrecoverable => Condition::Dead(scrub(or_unknown(&sandbox.reason), secrets)),
    };
    observed(&sandbox.id, sandbox.handle, condition)
}

fn observed_template(
    template: Option<pb::Template>,
    secrets: &[String],
) -> Result<Observed, Status> {
    use pb::TemplateState::*;
    let template =
        template.ok_or_else(|| Status::unknown("its worker answered with no template"))?;
    let condition = match template.state() {
        Ready => Condition::Ready,
        Unspecified | Capturing => Condition::InTransition,
        Failed => Condition::Dead(scrub(or_unknown(&template.reason), secrets)),
    };
    observed(&template.id, template.handle, condition)
}

fn observed(id: &str, handle: String, condition: Condition) -> Result<Observed, Status> {
    Ok(Observed { id: id.parse().ok(), handle: storable(handle)?, condition })
}

fn storable(handle: String) -> Result<String, Status> {
    (Some(handle).filter(|it| is_storable(it)))
        .ok_or_else(|| Status::unknown("its worker answered with a handle that cannot be stored"))
}
