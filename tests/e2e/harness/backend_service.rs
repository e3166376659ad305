//! The simulated backend's side of the plugin API: each call's effect, and how a scripted
//! [`Behavior`] changes it.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use futures::stream::BoxStream;
use leasehold_proto::provider::v1::worker_service_server::{WorkerService, WorkerServiceServer};
use leasehold_proto::provider::v1::*;
use leasehold_sdk::Error;
use leasehold_transport::Address;
use prost_types::Timestamp;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};

use super::backend::{Backend, Behavior, Call, Change, Op, Resource, State, World};
use super::plugin::by_id;

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

/// What a call is about, once its credentials have been accepted.
struct Target {
    deployment: String,
    account: String,
    reference: Ref,
    is_stalled: bool,
}

impl Target {
    fn sees(&self, resource: &Resource) -> bool {
        (&resource.deployment, &resource.account) == (&self.deployment, &self.account)
    }

    fn names(&self, handle: u64, resource: &Resource) -> bool {
        let Ref { id, handle: wanted } = &self.reference;
        self.sees(resource)
            && resource.id == *id
            && (wanted.is_empty() || *wanted == handle.to_string())
    }

    fn find<'w>(&self, world: &'w mut World) -> Result<(u64, &'w mut Resource), Error> {
        let found =
            world.resources.iter_mut().find(|(handle, resource)| self.names(**handle, resource));
        found
            .map(|(handle, resource)| (*handle, resource))
            .ok_or_else(|| Error::not_found("no such thing"))
    }

    fn make(&self, world: &mut World, op: Op, state: State, made_from: String) -> (u64, Resource) {
        let resource = Resource {
            id: self.reference.id.clone(),
            deployment: self.deployment.clone(),
            account: self.account.clone(),
            state,
            made_from,
            reason: String::new(),
            last_activity: SystemTime::now(),
        };
        self.record(world, op);
        (world.add(resource.clone()), resource)
    }

    fn record(&self, world: &mut World, op: Op) {
        world.changes.push(Change { op, id: self.reference.id.clone(), time: SystemTime::now() });
    }
}

fn account_of(world: &World, secrets: &BTreeMap<String, String>) -> Result<String, Error> {
    let Some(key) = secrets.get("key") else { return Ok("main".into()) };
    // Real backends echo keys in errors too, and Leasehold must not repeat them.
    let invalid = || Error::credentials(format!("401: the key {key} is not valid"));
    world.keys.get(key).cloned().ok_or_else(invalid)
}

fn has_passed(limit: Option<Timestamp>, slack: Duration) -> bool {
    limit.is_some_and(|limit| SystemTime::try_from(limit).unwrap() + slack < SystemTime::now())
}

impl Backend {
    pub(crate) async fn serve(&self, address: &Address) {
        let (listener, routes) =
            (address.bind().await.unwrap(), Routes::new(WorkerServiceServer::new(self.clone())));
        tokio::spawn(listener.serve(routes, std::future::pending(), Duration::ZERO));
    }

    async fn perform<T: Send + 'static>(
        &self,
        (op, scope, reference, not_after): (Op, Option<Scope>, Option<Ref>, Option<Timestamp>),
        effect: impl FnOnce(&mut World, &Target) -> Result<T, Error> + Send + 'static,
    ) -> Reply<T> {
        let (scope, reference) = (scope.unwrap(), reference.unwrap_or_default());
        let mut behavior = {
            let mut world = self.world();
            world.in_flight += 1;
            world.behavior(Call { op, id: reference.id.clone(), secrets: scope.secrets.clone() })
        };
        let (backend, (answer, answered)) = (self.clone(), tokio::sync::oneshot::channel());
        let mut answer = Some(answer);
        let mut reply = move |reply| drop(answer.take().map(|answer| answer.send(reply)));
        let lost = || Err(Error::transient("500: the connection was reset").into());

        tokio::spawn(async move {
            let outcome = async {
                if let Behavior::HoldUnread(gate) = &behavior {
                    gate.0.cancelled().await;
                }
                let account = account_of(&backend.world(), &scope.secrets)?;
                if !scope.account.is_empty() && scope.account != account {
                    return Err(
                        Error::account_mismatch(format!("this is the account {account}")).into()
                    );
                }
                if has_passed(not_after, Duration::ZERO) {
                    backend.world().too_late += 1;
                    return Err(Error::too_late("not_after has passed").into());
                }
                match behavior.clone() {
                    Behavior::Slowly(delay, then) => {
                        tokio::time::sleep(delay).await;
                        behavior = *then;
                    }
                    Behavior::After(gate, then) => {
                        gate.0.cancelled().await;
                        behavior = *then;
                    }
                    _ => {}
                }
                if matches!(behavior, Behavior::LandLate(_) | Behavior::LandAfter(_)) {
                    reply(lost());
                }
                match &behavior {
                    Behavior::Fail(reason) => {
                        return Err(Error::new(*reason, "scripted failure").into());
                    }
                    Behavior::FailUntyped(code) => {
                        return Err(Status::new(*code, "scripted failure"));
                    }
                    Behavior::HoldBefore(gate) | Behavior::LandLate(gate) => {
                        gate.0.cancelled().await
                    }
                    Behavior::LandAfter(delay) => tokio::time::sleep(*delay).await,
                    _ => {}
                }
                let mut world = backend.world();
                // However slow this machine is, the backend keeps to the window that it declared.
                if !world.breaks_its_window
                    && has_passed(not_after, world.settle_window.mul_f32(0.9))
                {
                    return lost();
                }
                let is_stalled = matches!(behavior, Behavior::Stall);
                let target =
                    Target { deployment: scope.deployment_id, account, reference, is_stalled };
                Ok(Response::new(effect(&mut world, &target)?))
            };
            let outcome = outcome.await;
            backend.world().in_flight -= 1;
            if let Behavior::HoldAfter(gate) = &behavior {
                gate.0.cancelled().await;
            }
            reply(if matches!(behavior, Behavior::LoseReply) { lost() } else { outcome });
        });
        answered.await.unwrap()
    }
}

fn sandbox((handle, resource): (u64, &Resource)) -> Option<Sandbox> {
    let State::Sandbox(state) = resource.state else { return None };
    Some(Sandbox {
        id: resource.id.clone(),
        handle: handle.to_string(),
        state: state.into(),
        reason: resource.reason.clone(),
        work_dir: "/work".into(),
        shell: "/bin/sh".into(),
        ..Default::default()
    })
}

fn reported(world: &World, mut sandbox: Option<Sandbox>) -> Option<Sandbox> {
    sandbox.iter_mut().for_each(world.misreport);
    sandbox
}

fn template((handle, resource): (u64, &Resource)) -> Option<Template> {
    let State::Template(state) = resource.state else { return None };
    Some(Template {
        id: resource.id.clone(),
        handle: handle.to_string(),
        state: state.into(),
        reason: resource.reason.clone(),
    })
}

fn destroy(world: &mut World, target: &Target) -> i32 {
    let before = world.resources.len();
    if target.is_stalled && target.find(world).is_ok() {
        return DestroyOutcome::InProgress.into();
    }
    world.resources.retain(|handle, resource| !target.names(*handle, resource));
    if world.resources.len() < before {
        target.record(world, Op::Destroy);
    }
    DestroyOutcome::Gone.into()
}

fn list<T>(
    world: &mut World,
    target: &Target,
    token: &str,
    show: fn((u64, &Resource)) -> Option<T>,
) -> (Vec<T>, String) {
    if !target.is_stalled {
        world.last_listing = world.resources.clone();
    }
    let rest = world
        .last_listing
        .range(token.parse().unwrap_or(0)..)
        .filter(|(_, resource)| target.sees(resource));
    let mut rest =
        rest.filter_map(|(handle, resource)| Some((*handle, show((*handle, resource))?)));
    let page = rest.by_ref().take(world.page_size).map(|(_, shown)| shown).collect();
    (page, rest.next().map(|(handle, _)| handle.to_string()).unwrap_or_default())
}

#[tonic::async_trait]
impl WorkerService for Backend {
    type ExecStream = Replies<ExecResponse>;
    type SyncInStream = Replies<SyncInResponse>;
    type SyncOutStream = Replies<SyncOutResponse>;
    type ScanStream = Replies<ScanResponse>;

    async fn describe(&self, _: Request<DescribeRequest>) -> Reply<DescribeResponse> {
        let world = self.world();
        Ok(Response::new(DescribeResponse {
            name: "simulated".into(),
            capabilities: world.capabilities.iter().map(|&it| it.into()).collect(),
            settle_window: world.settle_window.try_into().ok(),
            max_lifetime: world.max_lifetime.and_then(|it| it.try_into().ok()),
            ..Default::default()
        }))
    }

    async fn validate_config(
        &self,
        request: Request<ValidateConfigRequest>,
    ) -> Reply<ValidateConfigResponse> {
        let (world, request) = (self.world(), request.into_inner());
        let account = account_of(&world, &request.secrets)?;
        Ok(Response::new(ValidateConfigResponse {
            config: request.config,
            account: if world.knows_account { account } else { String::new() },
            withheld_capabilities: world.withheld.iter().map(|&it| it.into()).collect(),
            keep_alive_interval: Duration::from_millis(100).try_into().ok(),
            violations: Vec::new(),
        }))
    }

    async fn create(&self, request: Request<CreateRequest>) -> Reply<CreateResponse> {
        let request = request.into_inner();
        // It takes any size, and forgets the egress.
        let settings = request.settings.map(|it| Settings { egress: Default::default(), ..it });
        let call = (Op::Create, request.scope, by_id(&request.sandbox_id), request.not_after);
        self.perform(call, |world, target| {
            if world.capabilities.contains(&Capability::IdempotentCreate)
                && let Ok((handle, resource)) = target.find(world)
            {
                return Ok(CreateResponse { sandbox: sandbox((handle, resource)) });
            }
            let template = request.template.map(|template| template.id).unwrap_or_default();
            if !template.is_empty()
                && world.resources.values().all(|resource| resource.id != template)
            {
                return Err(Error::bad_config("no such template"));
            }
            let (handle, resource) =
                target.make(world, Op::Create, State::Sandbox(SandboxState::Running), template);
            let made = sandbox((handle, &resource)).map(|it| Sandbox { settings, ..it });
            Ok(CreateResponse { sandbox: reported(world, made) })
        })
        .await
    }

    async fn get(&self, request: Request<GetRequest>) -> Reply<GetResponse> {
        let GetRequest { scope, sandbox: reference, .. } = request.into_inner();
        self.perform((Op::Get, scope, reference, None), |world, target| {
            let found = target.find(world).map(|(handle, resource)| sandbox((handle, resource)))?;
            Ok(GetResponse { sandbox: reported(world, found), stats: None })
        })
        .await
    }

    async fn destroy(&self, request: Request<DestroyRequest>) -> Reply<DestroyResponse> {
        let request = request.into_inner();
        let call = (Op::Destroy, request.scope, request.sandbox, None);
        self.perform(call, |world, target| {
            Ok(DestroyResponse { outcome: destroy(world, target), handle: String::new() })
        })
        .await
    }

    async fn list(&self, request: Request<ListRequest>) -> Reply<ListResponse> {
        let ListRequest { scope, page_token, .. } = request.into_inner();
        self.perform((Op::List, scope, None, None), move |world, target| {
            let (sandboxes, next_page_token) = list(world, target, &page_token, sandbox);
            Ok(ListResponse { sandboxes, next_page_token })
        })
        .await
    }

    async fn start(&self, request: Request<StartRequest>) -> Reply<StartResponse> {
        let request = request.into_inner();
        self.perform((Op::Start, request.scope, request.sandbox, None), |world, target| {
            let (_, resource) = target.find(world)?;
            if resource.state == State::Sandbox(SandboxState::Unrecoverable) {
                return Err(Error::unrecoverable(&resource.reason));
            }
            let recovered = resource.state == State::Sandbox(SandboxState::Recoverable);
            (resource.state, resource.last_activity) =
                (State::Sandbox(SandboxState::Running), SystemTime::now());
            Ok(StartResponse { recovered, egress: Vec::new() })
        })
        .await
    }

    async fn stop(&self, request: Request<StopRequest>) -> Reply<StopResponse> {
        let request = request.into_inner();
        let call = (Op::Stop, request.scope, request.sandbox, request.not_after);
        self.perform(call, |world, target| {
            target.find(world)?.1.state = State::Sandbox(SandboxState::Stopped);
            target.record(world, Op::Stop);
            Ok(StopResponse {})
        })
        .await
    }

    async fn keep_alive(&self, request: Request<KeepAliveRequest>) -> Reply<KeepAliveResponse> {
        let request = request.into_inner();
        self.perform((Op::KeepAlive, request.scope, request.sandbox, None), |world, target| {
            target.find(world)?.1.last_activity = SystemTime::now();
            Ok(KeepAliveResponse {})
        })
        .await
    }

    /// Every command does nothing, and succeeds if the sandbox runs.
    async fn exec(&self, request: Request<Streaming<ExecRequest>>) -> Reply<Self::ExecStream> {
        let first = request.into_inner().message().await?.and_then(|it| it.input);
        let Some(exec_request::Input::Start(start)) = first else { panic!("no start") };
        self.perform((Op::Exec, start.scope, start.sandbox, None), |world, target| {
            if target.find(world)?.1.state != State::Sandbox(SandboxState::Running) {
                return Err(Error::not_running("it does not run"));
            }
            let result =
                ExecResult { status: Some(exec_result::Status::ExitCode(0)), ..Default::default() };
            let mut outputs = vec![exec_response::Output::Started(ExecStarted::default())];
            outputs.extend((!target.is_stalled).then_some(exec_response::Output::Result(result)));
            Ok(futures::stream::iter(outputs)
                .map(|output| Ok(ExecResponse { output: Some(output) }))
                .boxed())
        })
        .await
    }

    async fn capture_template(
        &self,
        request: Request<CaptureTemplateRequest>,
    ) -> Reply<CaptureTemplateResponse> {
        let request = request.into_inner();
        let call = (Op::Capture, request.scope, by_id(&request.template_id), request.not_after);
        self.perform(call, |world, target| {
            let (handle, resource) =
                target.make(world, Op::Capture, State::Template(world.captures_as), request.label);
            Ok(CaptureTemplateResponse { template: template((handle, &resource)) })
        })
        .await
    }

    async fn get_template(
        &self,
        request: Request<GetTemplateRequest>,
    ) -> Reply<GetTemplateResponse> {
        let request = request.into_inner();
        self.perform((Op::Get, request.scope, request.template, None), |world, target| {
            target.find(world).map(|(handle, resource)| GetTemplateResponse {
                template: template((handle, resource)),
            })
        })
        .await
    }

    async fn list_templates(
        &self,
        request: Request<ListTemplatesRequest>,
    ) -> Reply<ListTemplatesResponse> {
        let ListTemplatesRequest { scope, page_token, .. } = request.into_inner();
        self.perform((Op::List, scope, None, None), move |world, target| {
            let (templates, next_page_token) = list(world, target, &page_token, template);
            Ok(ListTemplatesResponse { templates, next_page_token })
        })
        .await
    }

    async fn destroy_template(
        &self,
        request: Request<DestroyTemplateRequest>,
    ) -> Reply<DestroyTemplateResponse> {
        let request = request.into_inner();
        let call = (Op::Destroy, request.scope, request.template, None);
        self.perform(call, |world, target| {
            Ok(DestroyTemplateResponse { outcome: destroy(world, target), handle: String::new() })
        })
        .await
    }

    async fn get_access(&self, _: Request<GetAccessRequest>) -> Reply<GetAccessResponse> {
        Err(Error::unsupported("it has no SSH").into())
    }

    async fn sync_in(&self, _: Request<Streaming<SyncInRequest>>) -> Reply<Self::SyncInStream> {
        Err(Error::unsupported("it has no files").into())
    }

    async fn sync_out(&self, _: Request<SyncOutRequest>) -> Reply<Self::SyncOutStream> {
        Err(Error::unsupported("it has no files").into())
    }

    async fn scan(&self, _: Request<ScanRequest>) -> Reply<Self::ScanStream> {
        Err(Error::unsupported("it has no files").into())
    }
}
