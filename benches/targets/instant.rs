//! The instant provider: a real worker, on the SDK and in a process of its own, whose backend takes
//! no time.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use leasehold_sdk::{
    self as sdk, Capability, Create, Description, DestroyOutcome, Provider, Ref, Sandbox,
    SandboxState, Scope, Secrets, ServeArgs, Validation,
};
use leasehold_telemetry::{Telemetry, TelemetryArgs};
use leasehold_transport::Address;

use crate::rig::{Process, Rig};

/// The name of the provider, and of its environment.
pub(crate) const INSTANT: &str = "instant";
const ARGUMENT: &str = "--serve-instant-provider";

#[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
struct Config {
    #[serde(default)]
    account: usize,
}

struct Instant {
    destroy_takes: Duration,
}

impl Provider for Instant {
    type Config = Config;

    fn describe(&self) -> Description {
        let mut description = Description::new(INSTANT, env!("CARGO_PKG_VERSION"));
        description.capabilities = vec![Capability::IdempotentCreate];
        description
    }

    async fn validate_config(&self, _: &mut Config, _: &Secrets) -> sdk::Result<Validation> {
        Ok(Validation::default())
    }

    async fn account(&self, config: &Config, _: &Secrets) -> sdk::Result<Option<String>> {
        Ok(Some(config.account.to_string()))
    }

    async fn create(&self, _: Scope<Config>, Create { id, .. }: Create) -> sdk::Result<Sandbox> {
        let mut sandbox = Sandbox::new(id, SandboxState::Running);
        sandbox.handle = id.to_string();
        (sandbox.work_dir, sandbox.shell) = ("/work".into(), "/bin/sh".into());
        Ok(sandbox)
    }

    async fn get(&self, _: Scope<Config>, _: Ref) -> sdk::Result<Sandbox> {
        Err(sdk::Error::not_found("it keeps nothing"))
    }

    async fn destroy(&self, _: Scope<Config>, _: Ref) -> sdk::Result<DestroyOutcome> {
        if !self.destroy_takes.is_zero() {
            tokio::time::sleep(self.destroy_takes).await;
        }
        Ok(DestroyOutcome::Gone)
    }
}

/// Runs the worker, if this process was started as one.
pub(crate) fn serve_if_asked() -> Option<Result<()>> {
    let [_, argument, socket, millis] = std::env::args().collect::<Vec<_>>().try_into().ok()?;
    let serve = async {
        let mut telemetry = TelemetryArgs::default();
        telemetry.log = Some("error".into());
        let _telemetry = Telemetry::start(INSTANT, &telemetry).await?;
        let provider = Instant { destroy_takes: Duration::from_millis(millis.parse()?) };
        Ok(sdk::serve(provider, &ServeArgs::new(Address::Unix(socket.into()))).await?)
    };
    (argument == ARGUMENT).then(|| tokio::runtime::Runtime::new()?.block_on(serve))
}

impl Rig {
    /// Registers the provider and its environment, and starts its worker.
    pub(crate) async fn instant(&self) -> Result<Process> {
        let worker = self.start_instant(Duration::ZERO)?;
        self.add_provider(INSTANT, &self.path("instant.sock")).await?;
        Ok(worker)
    }

    pub(crate) fn start_instant(&self, destroy_takes: Duration) -> Result<Process> {
        let mut command = Command::new(std::env::current_exe()?);
        command.env_clear().arg(ARGUMENT).arg(self.path("instant.sock"));
        Process::spawn(command.arg(destroy_takes.as_millis().to_string()))
    }
}
