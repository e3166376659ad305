//! Implements the plugin API on the Kubernetes objects of each call's sandbox.

use std::ops::Bound;
use std::time::Duration;

use futures::stream;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt};
use leasehold_sdk::{
    Capability, Command, Create, Description, DestroyOutcome, Error, ErrorReason, ExecInput,
    ExecOutput, Exit, NotAfter, Page, PageRequest, Provider, Ref, Result, Sandbox, SandboxState,
    Secrets, Started, Validation, Violation,
};
use uuid::Uuid;

use crate::config::Config;
use crate::error::call;
use crate::exec::{self, Job};
use crate::manifests::{self, Identity, WORK_DIR};
use crate::objects::{self, Objects};
use crate::policy::{Allowed, Policy};

/// The API server's own minute for a request, and as much again for clock skew.
const SETTLE_WINDOW: Duration = Duration::from_secs(120);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);

type Scope = leasehold_sdk::Scope<Config>;

pub(crate) struct Kubernetes {
    pub(crate) client: Client,
    pub(crate) policy: Policy,
}

impl Kubernetes {
    fn objects(&self, config: &Config, deployment: Uuid, sandbox: Uuid) -> Result<Objects> {
        let (client, namespace) = (self.client.clone(), self.policy.namespace(config)?.into());
        Ok(Objects { client, namespace, identity: Identity { deployment, sandbox } })
    }

    fn objects_of(&self, scope: &Scope, sandbox: &Ref) -> Result<Objects> {
        self.objects(&scope.config, scope.deployment_id, sandbox.id)
    }

    /// Has the cluster validate a sandbox's objects without storing them.
    async fn dry_run(&self, allowed: &Allowed<'_>) -> Result<()> {
        let objects = self.objects(&allowed.config, Uuid::nil(), Uuid::new_v4())?;
        let identity = objects.identity;
        let claim = objects.dry_run(&manifests::claim(identity, allowed, None)?).await?;
        objects.dry_run(&manifests::network_policy(identity, allowed, &claim)?).await?;
        objects.dry_run(&manifests::pod(identity, allowed, &claim)?).await.map(drop)
    }
}

impl Provider for Kubernetes {
    type Config = Config;

    fn describe(&self) -> Description {
        use Capability::*;
        let mut description = Description::new("kubernetes", env!("CARGO_PKG_VERSION"));
        description.capabilities =
            vec![IdempotentCreate, List, Start, Stop, Exec, ExecBinarySafe, ExecPty];
        description.settle_window = Some(SETTLE_WINDOW);
        description
    }

    async fn validate_config(&self, config: &mut Config, _: &Secrets) -> Result<Validation> {
        let mut validation = Validation::default();
        validation.violations = match self.policy.validate(config) {
            Err(violations) => violations,
            Ok(allowed) => {
                *config = allowed.config.clone();
                match self.dry_run(&allowed).await {
                    Err(error) if error.reason() == ErrorReason::BadConfig => {
                        vec![Violation { field: String::new(), description: error.to_string() }]
                    }
                    // A full quota does not make the config invalid.
                    Err(error) if error.reason() != ErrorReason::Quota => return Err(error),
                    _ => Vec::new(),
                }
            }
        };
        Ok(validation)
    }

    /// Uses the namespace's UID: it is unique across clusters, and a namespaced Role can read it.
    async fn account(&self, config: &Config, _: &Secrets) -> Result<Option<String>> {
        let (name, namespaces) = (self.policy.namespace(config)?, Api::all(self.client.clone()));
        let namespace: Namespace = call("read the namespace", namespaces.get(name)).await?;
        Ok(Some(format!("{name}/{}", namespace.uid().unwrap_or_default())))
    }

    /// A refusal counts as serving, so that bad credentials show as failures rather than as a wait.
    async fn is_serving(&self) -> bool {
        match tokio::time::timeout(HEALTH_TIMEOUT, self.client.apiserver_version()).await {
            Ok(Err(kube::Error::Api(status))) => status.code < 500,
            answer => matches!(answer, Ok(Ok(_))),
        }
    }

    async fn create(&self, scope: Scope, request: Create) -> Result<Sandbox> {
        let allowed = self.policy.admit(&scope.config)?;
        let objects = self.objects(&scope.config, scope.deployment_id, request.id)?;
        let claim = objects.create(&allowed, request.hard_deadline, request.not_after).await?;
        let mut sandbox = Sandbox::new(request.id, SandboxState::Running);
        sandbox.work_dir = WORK_DIR.into();
        sandbox.shell = exec::find_shell(&objects).await?;
        sandbox.hard_deadline = manifests::deadline_of(&claim);
        Ok(sandbox)
    }

    async fn get(&self, scope: Scope, sandbox: Ref) -> Result<Sandbox> {
        Ok(self.objects_of(&scope, &sandbox)?.existing_parts().await?.describe(sandbox.id))
    }

    async fn destroy(&self, scope: Scope, sandbox: Ref) -> Result<DestroyOutcome> {
        self.objects_of(&scope, &sandbox)?.destroy().await
    }

    async fn list(&self, scope: Scope, page: PageRequest) -> Result<Page<Sandbox>> {
        let after = page.token.as_deref().map(Uuid::try_parse).transpose();
        let after = after.map_err(|_| Error::invalid_request("page_token is not this worker's"))?;
        let namespace = self.policy.namespace(&scope.config)?;
        let all = objects::list_sandboxes(&self.client, namespace, scope.deployment_id).await?;
        let mut rest =
            all.range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let items: Vec<_> =
            rest.by_ref().take(page.size).map(|(id, it)| it.describe(*id)).collect();
        let next_token = rest.next().and(items.last()).map(|last| last.id.to_string());
        Ok(Page::new(items, next_token))
    }

    async fn start(&self, scope: Scope, sandbox: Ref) -> Result<Started> {
        self.objects_of(&scope, &sandbox)?.start(|| self.policy.admit(&scope.config)).await
    }

    async fn stop(&self, scope: Scope, sandbox: Ref, not_after: NotAfter) -> Result<()> {
        self.objects_of(&scope, &sandbox)?.stop(not_after).await
    }

    async fn exec(
        &self,
        scope: Scope,
        sandbox: Ref,
        command: Command,
        input: ExecInput,
        output: ExecOutput,
    ) -> Result<Exit> {
        let (objects, job) = (self.objects_of(&scope, &sandbox)?, Job::try_from(command)?);
        let inputs =
            stream::unfold(input, |mut input| async { Some((input.next().await?, input)) });
        tokio::select! {
            biased;
            gone = output.disconnected() => Err(gone.into()),
            exit = exec::run(&objects, &job, inputs, &output) => exit,
        }
    }
}
