//! A namespace of one test's own that enforces Pod Security `restricted`, and a worker for it.

use std::process::Command;

use leasehold_proto::provider::v1::worker_service_client::WorkerServiceClient;
use leasehold_proto::provider::v1::*;
use leasehold_transport::Address;
use leasehold_transport::json::to_struct;
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Status;
use tonic::transport::Channel;
use tonic_types::StatusExt;
use uuid::Uuid;

use crate::harness::plugin::by_id;
use crate::harness::{Deployment, Outcome, Process, Worker, dial, leasehold, scratch, until};

pub(super) const KINDS: [&str; 3] = ["pod", "pvc", "networkpolicy"];

fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("set {name}"))
}

pub(super) fn images() -> Vec<String> {
    setting("LEASEHOLD_TEST_IMAGES").split(',').map(String::from).collect()
}

/// The administrator's kubectl. `line` is split as a shell would.
fn kubectl(namespace: &str, line: &str) -> Command {
    let mut command = Command::new("kubectl");
    command.env("KUBECONFIG", setting("LEASEHOLD_TEST_KUBECONFIG"));
    command.args(["--cache-dir=", "--namespace", namespace]).args(shlex::split(line).unwrap());
    command.current_dir(env!("CARGO_MANIFEST_DIR"));
    command
}

pub(super) struct Namespace {
    pub(super) worker: Worker,
    pub(super) name: String,
    deployment_id: String,
    pub(super) dir: TempDir,
}

impl Namespace {
    /// The worker gets these flags, and the token of an account that has the shipped Role.
    pub(super) async fn new(flags: &str) -> Self {
        let (dir, name) = (scratch(), format!("leasehold-test-{:08x}", rand::random::<u32>()));
        let admin = async |line: &str| Outcome::of(kubectl(&name, line), b"").await.ok();
        admin(&format!("create namespace {name}")).await;
        admin(&format!("label namespace {name} pod-security.kubernetes.io/enforce=restricted"))
            .await;
        admin("apply --filename deploy/kubernetes-worker/sandboxes/role.yaml").await;
        admin("create serviceaccount leasehold-worker").await;
        let binding = format!("--role leasehold-worker --serviceaccount {name}:leasehold-worker");
        admin(&format!("create rolebinding leasehold-worker {binding}")).await;
        admin("wait --for=create serviceaccount/default").await;

        let own = admin("config view --minify --flatten --output json").await;
        let mut kubeconfig: Value = serde_json::from_str(&own).unwrap();
        kubeconfig["users"][0]["user"] =
            json!({"token": admin("create token leasehold-worker").await});
        kubeconfig["contexts"][0]["context"]["namespace"] = name.clone().into();
        std::fs::write(dir.path().join("kubeconfig"), kubeconfig.to_string()).unwrap();

        let address = Address::Unix(dir.path().join("socket"));
        let mut command = leasehold(dir.path());
        command.args(["worker", "kubernetes", "--listen", &address.to_string()]);
        command.args(flags.split_whitespace()).env("KUBECONFIG", dir.path().join("kubeconfig"));
        let worker = Worker { process: Process::spawn(command, dir.path().join("log")), address };
        let mut namespace = Self { worker, name, deployment_id: Uuid::new_v4().to_string(), dir };
        namespace.worker.revive().await;
        until("the Role is in force", async || namespace.validate(json!({})).await.is_ok()).await;
        namespace
    }

    pub(super) async fn kubectl(&self, line: &str) -> String {
        self.kubectl_with(line, &Value::Null).await
    }

    pub(super) async fn kubectl_with(&self, line: &str, stdin: &Value) -> String {
        Outcome::of(kubectl(&self.name, line), stdin.to_string().as_bytes()).await.ok()
    }

    pub(super) async fn object(&self, kind: &str, id: &str) -> Value {
        let text = self.kubectl(&format!("get {kind} leasehold-{id} --output json")).await;
        serde_json::from_str(&text).unwrap()
    }

    /// The names of all objects of the kinds that the worker makes, whatever their labels.
    pub(super) async fn objects(&self) -> String {
        self.kubectl(&format!("get {} --output name", KINDS.join(","))).await
    }

    pub(super) fn config_file(&self, keys: Value) -> String {
        let path = self.dir.path().join("config.json");
        std::fs::write(&path, Value::from(config(keys)).to_string()).unwrap();
        path.display().to_string()
    }

    /// A deployment that has this worker, as the provider and environment `pods`.
    pub(super) async fn deployment(&self, keys: Value) -> Deployment {
        let deployment = Deployment::start().await;
        deployment.ok(&format!("provider add pods --endpoint {}", self.worker.address)).await;
        let config = self.config_file(keys);
        deployment.ok(&format!("env create pods --provider pods --config {config}")).await;
        deployment
    }

    pub(super) fn client(&self) -> WorkerServiceClient<Channel> {
        WorkerServiceClient::new(dial(&self.worker.address))
    }

    pub(super) fn scope(&self, keys: Value) -> Option<Scope> {
        let (deployment_id, config) = (self.deployment_id.clone(), Some(to_struct(config(keys))));
        Some(Scope { deployment_id, config, ..Scope::default() })
    }

    pub(super) async fn validate(&self, keys: Value) -> Result<Vec<Violation>, Status> {
        let config = Some(to_struct(config(keys)));
        let request = ValidateConfigRequest { config, ..Default::default() };
        Ok(self.client().validate_config(request).await?.into_inner().violations)
    }

    pub(super) fn create_request(&self, keys: Value) -> CreateRequest {
        let sandbox_id = Uuid::new_v4().to_string();
        CreateRequest { scope: self.scope(keys), sandbox_id, ..Default::default() }
    }

    pub(super) async fn create(&self, keys: Value) -> Result<String, Status> {
        let created = self.client().create(self.create_request(keys)).await?;
        Ok(created.into_inner().sandbox.unwrap().id)
    }

    pub(super) async fn get(&self, id: &str) -> Sandbox {
        let request =
            GetRequest { scope: self.scope(json!({})), sandbox: by_id(id), with_stats: false };
        self.client().get(request).await.unwrap().into_inner().sandbox.unwrap()
    }

    pub(super) async fn list(&self) -> Vec<String> {
        let request = ListRequest { scope: self.scope(json!({})), ..Default::default() };
        let listed = self.client().list(request).await.unwrap().into_inner().sandboxes;
        listed.into_iter().map(|sandbox| sandbox.id).collect()
    }

    /// Whether it was recovered.
    pub(super) async fn start(&self, id: &str) -> Result<bool, Status> {
        let request =
            StartRequest { scope: self.scope(json!({})), sandbox: by_id(id), egress: Vec::new() };
        Ok(self.client().start(request).await?.into_inner().recovered)
    }

    pub(super) async fn destroy(&self, id: &str) -> Result<DestroyOutcome, Status> {
        let request = DestroyRequest { scope: self.scope(json!({})), sandbox: by_id(id) };
        Ok(self.client().destroy(request).await?.into_inner().outcome())
    }

    pub(super) async fn until_gone(&self, id: &str) {
        until("it is gone", async || self.destroy(id).await.unwrap() == DestroyOutcome::Gone).await;
    }

    /// Destroys all that is listed, which must leave no object.
    pub(super) async fn destroy_all(&self) {
        futures::future::join_all(self.list().await.iter().map(|id| self.until_gone(id))).await;
        assert_eq!(self.objects().await, "");
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        _ = kubectl(&self.name, &format!("delete namespace {} --wait=false", self.name)).output();
    }
}

/// These keys, and the first image unless they name one.
fn config(keys: Value) -> serde_json::Map<String, Value> {
    let mut keys = keys.as_object().unwrap().clone();
    keys.entry("image").or_insert_with(|| images().remove(0).into());
    keys
}

/// Asserts a typed error that has these words.
#[track_caller]
pub(super) fn assert_refused<T: std::fmt::Debug>(
    outcome: Result<T, Status>,
    reason: ErrorReason,
    words: &str,
) {
    let status = outcome.unwrap_err();
    assert_eq!(status.get_details_error_info().unwrap().reason, reason.short_name(), "{status}");
    assert!(status.message().contains(words), "{status}");
}
