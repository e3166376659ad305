//! A whole Leasehold in one process: Postgres and a worker as children, and the core within.
//!
//! `dev` keeps one in a state directory, and `run` makes one that leaves nothing behind.

pub(crate) mod backend;
pub(crate) mod state_dir;
mod supervisor;
pub(crate) mod throwaway;

use anyhow::{Context, Result};
use leasehold_client::v1::{self, ErrorReason};
use leasehold_client::{Client, Error};
use leasehold_core::{Database, Keyring, Replica, Settings};
use leasehold_local::SandboxFlags;
use leasehold_postgres::Postgres;
use leasehold_transport::{Address, Listener, PreviewUrl};
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::backend::Backend;
use self::state_dir::{StateDir, TOKEN};

/// The name of the environment, and of the local provider.
pub(crate) const LOCAL: &str = "local";
const ENCRYPTION_KEY: &str = "encryption-key";
pub(crate) const POSTGRES: &str = "postgres";
const SANDBOXES: &str = "local";
/// A length of socket path that every system allows.
const MAX_SOCKET_PATH: usize = 100;

pub(crate) struct StackConfig<'a> {
    pub(crate) state: StateDir,
    pub(crate) postgres: Postgres,
    pub(crate) listener: Listener,
    pub(crate) settings: Settings,
    pub(crate) sandbox_flags: &'a SandboxFlags,
    pub(crate) is_quiet: bool,
}

pub(crate) struct Stack {
    pub(crate) client: Client,
    core: Task,
    worker: Task,
    postgres: Postgres,
    _socket_dir: Option<TempDir>,
    pub(crate) state: StateDir,
}

/// A task that can be asked to stop.
struct Task(CancellationToken, AbortOnDropHandle<()>);

impl Task {
    fn spawn<F: Future<Output = ()> + Send + 'static>(
        task: impl FnOnce(CancellationToken) -> F,
    ) -> Self {
        let stop = CancellationToken::new();
        Self(stop.clone(), AbortOnDropHandle::new(tokio::spawn(task(stop))))
    }

    async fn stop(self) {
        self.0.cancel();
        self.1.await.ok();
    }
}

impl Stack {
    /// Returns once a lease can be acquired in the environment `local`.
    pub(crate) async fn start(config: StackConfig<'_>) -> Result<Self> {
        let StackConfig { state, postgres, listener, settings, sandbox_flags, is_quiet } = config;
        let (socket, socket_dir) = socket_path(state.path(), "worker.sock")?;
        let mut hidden = postgres.private_dirs();
        hidden.push(state.path().into());
        hidden.extend(socket_dir.as_ref().map(|dir| dir.path().into()));
        let backend = Backend {
            state: &state,
            socket: &socket,
            hidden,
            flags: sandbox_flags.clone(),
            is_quiet,
        };
        let database = Database::from_url(postgres.url(), false)?;
        let ((provider, worker), replica) = tokio::try_join!(backend.start(), async {
            Ok(Replica::open(&database, keyring(&state)?, settings).await?)
        },)?;

        let address = listener.address().clone();
        let worker = Task::spawn(|stop| worker.supervise(stop));
        let core = Task::spawn(|stop| async move {
            if let Err(error) = replica.serve(listener, stop.cancelled()).await {
                tracing::error!(%error, "the core failed");
            }
        });
        let client = operator(&state, &database, &address).await?;
        register(&client, provider, &Address::Unix(socket))
            .await
            .context("cannot set up the environment `local`")?;
        Ok(Self { client, core, worker, postgres, _socket_dir: socket_dir, state })
    }

    /// Resolves if Postgres dies, without which nothing works.
    pub(crate) async fn failure(&self) -> anyhow::Error {
        self.postgres.exited().await.into()
    }

    /// Stops the core, the worker and Postgres, in dependency order. Sandboxes keep running.
    pub(crate) async fn stop(self) -> Result<()> {
        drop(self.client);
        self.core.stop().await;
        self.worker.stop().await;
        Ok(self.postgres.stop().await?)
    }
}

/// Browsers and curl take any name below `localhost` for this machine.
pub(crate) fn preview_url(gateway: &Listener) -> Result<PreviewUrl> {
    format!("http://*.localhost:{}", port(gateway)).parse().map_err(anyhow::Error::msg)
}

pub(crate) fn port(listener: &Listener) -> String {
    listener.address().to_string().rsplit(':').next().unwrap_or_default().into()
}

/// A place for a socket: in `dir`, or if that is too deep, in a temporary directory.
fn socket_path(dir: &std::path::Path, name: &str) -> Result<(std::path::PathBuf, Option<TempDir>)> {
    let path = dir.join(name);
    if path.to_str().is_some_and(|path| path.len() <= MAX_SOCKET_PATH) {
        return Ok((path, None));
    }
    let short = tempfile::Builder::new()
        .prefix("leasehold-")
        .tempdir_in("/tmp")
        .context("cannot make a directory in /tmp")?;
    Ok((short.path().join(name), Some(short)))
}

fn keyring(state: &StateDir) -> Result<Keyring> {
    if state.read(ENCRYPTION_KEY)?.is_none() {
        state.write(ENCRYPTION_KEY, &Keyring::generate_key())?;
    }
    let text = state.read(ENCRYPTION_KEY)?.unwrap_or_default();
    text.parse()
        .with_context(|| format!("cannot use {}", state.path().join(ENCRYPTION_KEY).display()))
}

/// A client with the operator's key from the state directory. A missing or invalid key is replaced.
async fn operator(state: &StateDir, database: &Database, address: &Address) -> Result<Client> {
    let dialer = crate::security::own_server(address)?;
    if let Some(Ok(client)) =
        state.read(TOKEN)?.map(|token| Client::with_dialer(dialer.clone(), &token))
        && client.tenants().list_tenants(v1::ListTenantsRequest::default()).await.is_ok()
    {
        return Ok(client);
    }
    let request = v1::CreateKeyRequest {
        role: v1::Role::Operator.into(),
        description: "dev".into(),
        tenant: String::new(),
    };
    let created = leasehold_core::create_key_in_database(database, request).await?;
    state.write(TOKEN, &created.token)?;
    Ok(Client::with_dialer(dialer, &created.token)?)
}

async fn register(client: &Client, provider: &str, worker: &Address) -> Result<(), Error> {
    let exists = |error: &Error| error.reason() == Some(ErrorReason::AlreadyExists);
    let (name, endpoints) = (provider.to_owned(), vec![worker.to_string()]);
    let create = v1::CreateProviderRequest {
        name: name.clone(),
        endpoints: endpoints.clone(),
        ..Default::default()
    };
    match client.providers().create_provider(create).await.map_err(Error::from) {
        Err(error) if exists(&error) => {
            let update =
                v1::UpdateProviderRequest { name: name.clone(), endpoints, ..Default::default() };
            client.providers().update_provider(update).await?;
        }
        created => drop(created?),
    }
    let spec = v1::EnvironmentSpec { allowed_images: vec!["*".into()], ..Default::default() };
    let whole = Some(v1::EnvironmentSpec { provider: name, ..spec.clone() });
    let name = LOCAL.to_owned();
    let create =
        v1::CreateEnvironmentRequest { name: name.clone(), tenant: String::new(), spec: whole };
    match client.environments().create_environment(create).await.map_err(Error::from) {
        Err(error) if exists(&error) => {}
        created => return created.map(drop),
    }
    // One that an earlier release made, and that nobody has edited, allows no image yet.
    let get = v1::GetEnvironmentRequest { name, tenant: String::new() };
    let found = client.environments().get_environment(get).await?.into_inner().environment;
    if found.is_some_and(|it| {
        it.revision == 1 && it.spec.is_some_and(|it| it.allowed_images.is_empty())
    }) {
        update_environment(client, spec).await?;
    }
    Ok(())
}

/// Sets those fields of the environment `local` that are set in `spec`.
pub(crate) async fn update_environment(
    client: &Client,
    spec: v1::EnvironmentSpec,
) -> Result<(), Error> {
    let request =
        v1::UpdateEnvironmentRequest { name: LOCAL.into(), spec: Some(spec), ..Default::default() };
    Ok(client.environments().update_environment(request).await.map(drop)?)
}
