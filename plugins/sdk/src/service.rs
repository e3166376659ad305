//! The gRPC edge of a worker. Each handler parses, calls the provider, and converts the answer.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use leasehold_proto::provider::v1::worker_service_server::WorkerService;
use leasehold_proto::provider::v1::{self as wire, exec_request};
use leasehold_transport::heartbeat;
use secrecy::ExposeSecret;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use tracing::{Instrument, Span, field};

use crate::request::{into_secrets, parse_id, parse_time};
use crate::{
    Capability, Capture, Command, Create, DestroyOutcome, Error, ErrorReason, ExecInput,
    ExecOutput, Exit, NotAfter, PageRequest, Provider, Ref, Result, Sandbox, Scope, SshAccess,
    Started, Template, config, sync,
};

/// How long a caller may take to say what an exec is to run.
const EXEC_START_TIMEOUT: Duration = Duration::from_secs(30);

type Answer<T> = Result<Response<T>, Status>;

pub(crate) struct Service<P>(pub(crate) Arc<P>);

impl<P: Provider> Service<P> {
    /// Decodes a scope, and refuses one whose config points at another account than it names.
    pub(crate) async fn scope(&self, scope: Option<wire::Scope>) -> Result<Scope<P::Config>> {
        let scope = scope.unwrap_or_default();
        let deployment_id = parse_id("scope.deployment_id", &scope.deployment_id)?;
        let config = config::decode(scope.config).map_err(|fault| {
            Error::bad_config(format!("config key {:?}: {}", fault.field, fault.description))
        })?;
        let secrets = into_secrets(scope.secrets);
        if !scope.account.is_empty() {
            let actual = self.0.account(&config, &secrets).await?.unwrap_or_default();
            if actual != scope.account {
                return Err(Error::account_mismatch(format!(
                    "the call is for the account {:?}, but this worker reaches {actual:?}",
                    scope.account
                )));
            }
        }
        Ok(Scope { deployment_id, config, secrets })
    }

    async fn run_command(
        &self,
        mut requests: Streaming<wire::ExecRequest>,
        output: ExecOutput,
    ) -> Result<Exit> {
        let first = tokio::time::timeout(EXEC_START_TIMEOUT, requests.message()).await;
        let Ok(Ok(Some(wire::ExecRequest { input: Some(exec_request::Input::Start(mut start)) }))) =
            first
        else {
            return Err(Error::invalid_request("an exec must begin with `start`"));
        };
        let scope = self.scope(start.scope.take()).await?;
        let sandbox = subject("sandbox", start.sandbox.take())?;
        let command = Command::parse(start)?;
        if command.pty.is_some() && !self.0.describe().capabilities.contains(&Capability::ExecPty) {
            return Err(Error::unsupported("this provider cannot give a command a terminal"));
        }
        self.0.exec(scope, sandbox, command, ExecInput::new(requests), output).await
    }
}

/// Runs one call, and logs why it failed.
pub(crate) async fn logged<T>(call: impl Future<Output = Result<T>>) -> Result<T, Status> {
    let outcome = call.await;
    match &outcome {
        Err(error) if error.is_hang_up => {}
        Err(error) if error.reason() == ErrorReason::Transient => tracing::warn!(%error, "failed"),
        Err(error) => tracing::debug!(reason = error.reason().short_name(), %error, "refused"),
        Ok(_) => {}
    }
    Ok(outcome?)
}

async fn answer<T>(call: impl Future<Output = Result<T>>) -> Answer<T> {
    logged(call).await.map(Response::new)
}

/// Parses the name of what a call is about, and notes it in the call's span.
pub(crate) fn subject(name: &str, reference: Option<wire::Ref>) -> Result<Ref> {
    let reference = Ref::parse(name, reference)?;
    Span::current().record("id", field::display(reference.id));
    Ok(reference)
}

#[tonic::async_trait]
impl<P: Provider> WorkerService for Service<P> {
    type ExecStream = tonic::codegen::BoxStream<wire::ExecResponse>;
    type SyncInStream = sync::Responses<wire::SyncInResponse>;
    type SyncOutStream = sync::Responses<wire::SyncOutResponse>;
    type ScanStream = sync::Responses<wire::ScanResponse>;

    async fn describe(&self, _: Request<wire::DescribeRequest>) -> Answer<wire::DescribeResponse> {
        answer(async {
            let description = self.0.describe();
            Ok(wire::DescribeResponse {
                name: description.name,
                version: description.version,
                capabilities: description.capabilities.into_iter().map(Into::into).collect(),
                config_schema: Some(config::encode(&schemars::schema_for!(P::Config))?),
                settle_window: wire_duration(description.settle_window),
                max_lifetime: wire_duration(description.max_lifetime),
            })
        })
        .await
    }

    async fn validate_config(
        &self,
        request: Request<wire::ValidateConfigRequest>,
    ) -> Answer<wire::ValidateConfigResponse> {
        let request = request.into_inner();
        let faulty = |violations| wire::ValidateConfigResponse { violations, ..Default::default() };
        answer(async {
            let secrets = into_secrets(request.secrets);
            let mut config = match config::decode(request.config) {
                Ok(config) => config,
                Err(violation) => return Ok(faulty(vec![violation])),
            };
            let verdict = self.0.validate_config(&mut config, &secrets).await?;
            if !verdict.violations.is_empty() {
                return Ok(faulty(verdict.violations));
            }
            let withheld = verdict.withheld_capabilities.into_iter().map(Into::into).collect();
            Ok(wire::ValidateConfigResponse {
                violations: Vec::new(),
                config: Some(config::encode(&config)?),
                account: self.0.account(&config, &secrets).await?.unwrap_or_default(),
                withheld_capabilities: withheld,
                keep_alive_interval: wire_duration(verdict.keep_alive_interval),
            })
        })
        .await
    }

    async fn create(&self, request: Request<wire::CreateRequest>) -> Answer<wire::CreateResponse> {
        let request = request.into_inner();
        answer(async {
            let scope = self.scope(request.scope).await?;
            let id = parse_id("sandbox_id", &request.sandbox_id)?;
            Span::current().record("id", field::display(id));
            let create = Create {
                id,
                not_after: NotAfter::parse(request.not_after)?,
                hard_deadline: parse_time("hard_deadline", request.hard_deadline)?,
                template: request
                    .template
                    .map(|it| Ref::parse("template", Some(it)))
                    .transpose()?,
            };
            if create.hard_deadline.is_some_and(|deadline| deadline <= SystemTime::now()) {
                return Err(Error::invalid_request("hard_deadline has passed already"));
            }
            if create.template.is_some()
                && !self.0.describe().capabilities.contains(&Capability::Templates)
            {
                return Err(Error::unsupported("this provider cannot create from a template"));
            }
            Ok(wire::CreateResponse { sandbox: Some(self.0.create(scope, create).await?.into()) })
        })
        .await
    }

    async fn get(&self, request: Request<wire::GetRequest>) -> Answer<wire::GetResponse> {
        let wire::GetRequest { scope, sandbox } = request.into_inner();
        answer(async {
            let found = self.0.get(self.scope(scope).await?, subject("sandbox", sandbox)?).await?;
            Ok(wire::GetResponse { sandbox: Some(found.into()) })
        })
        .await
    }

    async fn destroy(
        &self,
        request: Request<wire::DestroyRequest>,
    ) -> Answer<wire::DestroyResponse> {
        let wire::DestroyRequest { scope, sandbox } = request.into_inner();
        answer(async {
            let scope = self.scope(scope).await?;
            let outcome = self.0.destroy(scope, subject("sandbox", sandbox)?).await?;
            Ok(outcome.into())
        })
        .await
    }

    async fn list(&self, request: Request<wire::ListRequest>) -> Answer<wire::ListResponse> {
        let wire::ListRequest { scope, page_size, page_token } = request.into_inner();
        answer(async {
            let scope = self.scope(scope).await?;
            let page = self.0.list(scope, PageRequest::parse(page_size, page_token)?).await?;
            Ok(wire::ListResponse {
                sandboxes: page.items.into_iter().map(Into::into).collect(),
                next_page_token: page.next_token.unwrap_or_default(),
            })
        })
        .await
    }

    async fn start(&self, request: Request<wire::StartRequest>) -> Answer<wire::StartResponse> {
        let wire::StartRequest { scope, sandbox } = request.into_inner();
        answer(async {
            let how = self.0.start(self.scope(scope).await?, subject("sandbox", sandbox)?).await?;
            Ok(wire::StartResponse { recovered: how == Started::Recovered })
        })
        .await
    }

    async fn stop(&self, request: Request<wire::StopRequest>) -> Answer<wire::StopResponse> {
        let wire::StopRequest { scope, sandbox, not_after } = request.into_inner();
        answer(async {
            let scope = self.scope(scope).await?;
            self.0.stop(scope, subject("sandbox", sandbox)?, NotAfter::parse(not_after)?).await?;
            Ok(wire::StopResponse {})
        })
        .await
    }

    async fn keep_alive(
        &self,
        request: Request<wire::KeepAliveRequest>,
    ) -> Answer<wire::KeepAliveResponse> {
        let wire::KeepAliveRequest { scope, sandbox } = request.into_inner();
        answer(async {
            self.0.keep_alive(self.scope(scope).await?, subject("sandbox", sandbox)?).await?;
            Ok(wire::KeepAliveResponse {})
        })
        .await
    }

    async fn get_access(
        &self,
        request: Request<wire::GetAccessRequest>,
    ) -> Answer<wire::GetAccessResponse> {
        let wire::GetAccessRequest { scope, sandbox, ttl } = request.into_inner();
        answer(async {
            let scope = self.scope(scope).await?;
            let ttl =
                (ttl.and_then(|ttl| Duration::try_from(ttl).ok()).filter(|ttl| !ttl.is_zero()))
                    .ok_or_else(|| Error::invalid_request("ttl must be positive"))?;
            let ssh = self.0.get_access(scope, subject("sandbox", sandbox)?, ttl).await?;
            Ok(wire::GetAccessResponse { ssh: Some(ssh.into()) })
        })
        .await
    }

    async fn exec(
        &self,
        request: Request<Streaming<wire::ExecRequest>>,
    ) -> Answer<Self::ExecStream> {
        let interval = heartbeat::interval(request.metadata());
        let (output, last, responses) = ExecOutput::channel();
        let service = Self(self.0.clone());
        // A task of its own outlives a cancelled call, and so can still kill the command.
        let running = async move {
            let exit = logged(service.run_command(request.into_inner(), output)).await;
            _ = last.send(exit.map(Into::into)).await;
        };
        tokio::spawn(running.in_current_span());
        let responses = Box::pin(ReceiverStream::new(responses));
        let beat = || wire::ExecResponse {
            output: Some(wire::exec_response::Output::Stdout(Default::default())),
        };
        Ok(match interval {
            Some(interval) => heartbeat::respond(responses, interval, beat),
            None => Response::new(responses),
        })
    }

    async fn sync_in(
        &self,
        request: Request<Streaming<wire::SyncInRequest>>,
    ) -> Answer<Self::SyncInStream> {
        Ok(Response::new(Self(self.0.clone()).unpack(request.into_inner())))
    }

    async fn sync_out(
        &self,
        request: Request<wire::SyncOutRequest>,
    ) -> Answer<Self::SyncOutStream> {
        Ok(Response::new(Self(self.0.clone()).pack(request.into_inner())))
    }

    async fn scan(&self, request: Request<wire::ScanRequest>) -> Answer<Self::ScanStream> {
        answer(self.list_tree(request.into_inner())).await
    }

    async fn capture_template(
        &self,
        request: Request<wire::CaptureTemplateRequest>,
    ) -> Answer<wire::CaptureTemplateResponse> {
        let request = request.into_inner();
        answer(async {
            let scope = self.scope(request.scope).await?;
            let capture = Capture {
                sandbox: subject("sandbox", request.sandbox)?,
                template_id: parse_id("template_id", &request.template_id)?,
                label: request.label,
                not_after: NotAfter::parse(request.not_after)?,
            };
            let template = self.0.capture_template(scope, capture).await?;
            Ok(wire::CaptureTemplateResponse { template: Some(template.into()) })
        })
        .await
    }

    async fn get_template(
        &self,
        request: Request<wire::GetTemplateRequest>,
    ) -> Answer<wire::GetTemplateResponse> {
        let wire::GetTemplateRequest { scope, template } = request.into_inner();
        answer(async {
            let scope = self.scope(scope).await?;
            let found = self.0.get_template(scope, subject("template", template)?).await?;
            Ok(wire::GetTemplateResponse { template: Some(found.into()) })
        })
        .await
    }

    async fn list_templates(
        &self,
        request: Request<wire::ListTemplatesRequest>,
    ) -> Answer<wire::ListTemplatesResponse> {
        let wire::ListTemplatesRequest { scope, page_size, page_token } = request.into_inner();
        answer(async {
            let scope = self.scope(scope).await?;
            let page = PageRequest::parse(page_size, page_token)?;
            let page = self.0.list_templates(scope, page).await?;
            Ok(wire::ListTemplatesResponse {
                templates: page.items.into_iter().map(Into::into).collect(),
                next_page_token: page.next_token.unwrap_or_default(),
            })
        })
        .await
    }

    async fn destroy_template(
        &self,
        request: Request<wire::DestroyTemplateRequest>,
    ) -> Answer<wire::DestroyTemplateResponse> {
        let wire::DestroyTemplateRequest { scope, template } = request.into_inner();
        answer(async {
            let scope = self.scope(scope).await?;
            let outcome = self.0.destroy_template(scope, subject("template", template)?).await?;
            let wire::DestroyResponse { outcome, handle } = outcome.into();
            Ok(wire::DestroyTemplateResponse { outcome, handle })
        })
        .await
    }
}

fn wire_duration(duration: Option<Duration>) -> Option<prost_types::Duration> {
    duration?.try_into().ok()
}

impl From<Sandbox> for wire::Sandbox {
    fn from(sandbox: Sandbox) -> Self {
        Self {
            id: sandbox.id.to_string(),
            handle: sandbox.handle,
            state: sandbox.state.into(),
            reason: sandbox.reason,
            work_dir: sandbox.work_dir,
            shell: sandbox.shell,
            hard_deadline: sandbox.hard_deadline.map(Into::into),
        }
    }
}

impl From<Template> for wire::Template {
    fn from(Template { id, handle, state, reason }: Template) -> Self {
        Self { id: id.to_string(), handle, state: state.into(), reason }
    }
}

impl From<DestroyOutcome> for wire::DestroyResponse {
    fn from(outcome: DestroyOutcome) -> Self {
        let (outcome, handle) = match outcome {
            DestroyOutcome::Gone => (wire::DestroyOutcome::Gone, String::new()),
            DestroyOutcome::InProgress => (wire::DestroyOutcome::InProgress, String::new()),
            DestroyOutcome::Found(handle) => (wire::DestroyOutcome::InProgress, handle),
        };
        Self { outcome: outcome.into(), handle }
    }
}

impl From<SshAccess> for wire::SshAccess {
    fn from(SshAccess { host, port, user, expire_time }: SshAccess) -> Self {
        let user = user.expose_secret().into();
        Self { host, port: port.into(), user, expire_time: Some(expire_time.into()) }
    }
}
