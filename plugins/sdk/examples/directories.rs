//! The smallest provider that passes conformance: a sandbox is an empty directory.
//!
//! ```sh
//! cargo run -p leasehold-sdk --example directories -- --listen unix:///tmp/w.sock --root /tmp/boxes
//! ```

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use leasehold_sdk::{
    Capability, Create, Description, DestroyOutcome, Error, Provider, Ref, Result, Sandbox,
    SandboxState, Scope, Secrets, ServeArgs, ServeError, Validation,
};
use tokio::fs;
use uuid::Uuid;

/// This provider takes no settings.
#[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Config {}

#[derive(clap::Args)]
pub(crate) struct Directories {
    /// The absolute path of the directory that holds the sandboxes
    #[arg(long, value_name = "DIR")]
    pub(crate) root: PathBuf,
}

impl Directories {
    /// The name has both ids, so a sandbox is found without a handle, and only by its deployment.
    fn path(&self, scope: &Scope<Config>, id: Uuid) -> PathBuf {
        self.root.join(format!("{}.{id}", scope.deployment_id))
    }
}

/// When in doubt, an error is transient: the core then allows for a late effect, and retries.
fn transient(error: io::Error) -> Error {
    Error::transient(error.to_string())
}

impl Provider for Directories {
    type Config = Config;

    fn describe(&self) -> Description {
        let mut description = Description::new("directories", env!("CARGO_PKG_VERSION"));
        description.capabilities = vec![Capability::IdempotentCreate];
        description.settle_window = Some(Duration::from_secs(5));
        description
    }

    async fn validate_config(&self, _: &mut Config, _: &Secrets) -> Result<Validation> {
        Ok(Validation::default())
    }

    async fn account(&self, _: &Config, _: &Secrets) -> Result<Option<String>> {
        Ok(Some(self.root.display().to_string()))
    }

    async fn create(&self, scope: Scope<Config>, Create { id, .. }: Create) -> Result<Sandbox> {
        let path = self.path(&scope, id);
        fs::create_dir_all(&path).await.map_err(transient)?;
        let mut sandbox = Sandbox::new(id, SandboxState::Running);
        sandbox.work_dir = path.display().to_string();
        sandbox.shell = "/bin/sh".into();
        Ok(sandbox)
    }

    async fn get(&self, scope: Scope<Config>, Ref { id, .. }: Ref) -> Result<Sandbox> {
        if !fs::try_exists(self.path(&scope, id)).await.map_err(transient)? {
            return Err(Error::not_found(format!("there is no sandbox {id}")));
        }
        Ok(Sandbox::new(id, SandboxState::Running))
    }

    async fn destroy(&self, scope: Scope<Config>, Ref { id, .. }: Ref) -> Result<DestroyOutcome> {
        match fs::remove_dir_all(self.path(&scope, id)).await {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(transient(error)),
            _ => Ok(DestroyOutcome::Gone),
        }
    }
}

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    serve: ServeArgs,
    #[command(flatten)]
    provider: Directories,
}

#[tokio::main]
async fn main() -> Result<(), ServeError> {
    let Flags { serve, provider } = Flags::parse();
    leasehold_sdk::serve(provider, &serve).await
}
