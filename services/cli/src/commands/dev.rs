//! `leasehold dev`: runs a whole deployment on this machine, until it is interrupted.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use leasehold_client::v1::{
    CreateEnvironmentRequest, CreateSignInRequest, EnvironmentSpec, ErrorReason,
    GetEnvironmentRequest,
};
use leasehold_client::{Client, Error};
use leasehold_core::Settings;
use leasehold_gateway::{Gateway, Limits};
use leasehold_local::SandboxFlags;
use leasehold_postgres::Postgres;
use leasehold_transport::json::to_struct;
use leasehold_transport::{Address, ConsoleUrl, Listener, PreviewUrl, ServerSecurity};

use crate::interrupts::Interrupts;
use crate::output;
use crate::stack::state_dir::{StateDir, TOKEN};
use crate::stack::{LOCAL, Stack, StackConfig};

#[derive(clap::Args)]
pub(crate) struct Dev {
    /// Where the database, the keys and the sandboxes are kept [default: ~/.local/state/leasehold]
    #[arg(long, env = "LEASEHOLD_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Where to listen: HOST:PORT or unix:///PATH
    #[arg(long, env = "LEASEHOLD_LISTEN", value_name = "ADDR", default_value = super::serve::DEFAULT_ADDRESS)]
    listen: Address,
    /// Where the gateway listens [default: 127.0.0.1:7421, or another port if that is taken]
    #[arg(long, value_name = "HOST:PORT")]
    http_listen: Option<SocketAddr>,
    /// Listen beyond this machine although there is no TLS. For TLS, use `leasehold serve`
    #[arg(long, env = "LEASEHOLD_ALLOW_PLAINTEXT")]
    allow_plaintext: bool,
    #[command(flatten)]
    sandbox_flags: SandboxFlags,
    #[command(flatten)]
    settings: Settings,
}

impl Dev {
    pub(crate) async fn run(self) -> Result<()> {
        let mut interrupts = Interrupts::catch()?;
        let (stack, http_listener, preview_url, console_url) = tokio::select! {
            started = self.start() => started?,
            _ = interrupts.next() => return Ok(()),
        };
        stack.state.advertise(stack.client.address())?;
        let link =
            stack.client.sessions().create_sign_in(CreateSignInRequest {}).await?.into_inner().url;
        output::print(&welcome(&stack, http_listener.address(), &link)).ok();
        // Only now, so that sandboxes do not inherit it.
        super::serve::raise_open_file_limit();
        let core = crate::security::own_server(stack.client.address())?;
        let gateway = Gateway::new(core, preview_url, Some(console_url), Limits::DEFAULT)?;

        let outcome = tokio::select! {
            failure = stack.failure() => Err(failure),
            _ = interrupts.next() => Ok(()),
            () = gateway.serve(http_listener, std::future::pending()) => Ok(()),
        };
        tracing::info!("stopping; sandboxes and leases are kept for the next start");
        outcome.and(stack.stop().await)
    }

    async fn start(&self) -> Result<(Stack, Listener, PreviewUrl, ConsoleUrl)> {
        let path = self.state_dir.clone().or_else(StateDir::default_path);
        let state =
            StateDir::open(&path.context("there is no home directory; pass --state-dir")?).await?;
        let mut security = ServerSecurity::default();
        security.allow_plaintext = self.allow_plaintext;
        let listener = self.listen.bind_with(&security).await?;
        let http_listener = self.bind_gateway(&security).await?;
        let (mut settings, sandbox_flags) = (self.settings.clone(), &self.sandbox_flags);
        let own = crate::stack::preview_url(&http_listener)?;
        let preview_url = settings.preview_url.get_or_insert(own).clone();
        let own = format!("http://localhost:{}", crate::stack::port(&http_listener));
        let console_url =
            settings.console_url.get_or_insert(own.parse().map_err(anyhow::Error::msg)?).clone();
        let postgres = Postgres::start(state.path().join(crate::stack::POSTGRES)).await?;
        let stack = Stack::start(StackConfig {
            state,
            postgres,
            listener,
            settings,
            sandbox_flags,
            is_quiet: false,
        });
        let stack = stack.await?;
        create_base(&stack.client).await.context("cannot set up the environment `base`")?;
        Ok((stack, http_listener, preview_url, console_url))
    }

    async fn bind_gateway(&self, security: &ServerSecurity) -> Result<Listener> {
        let bind = async |address: &str| {
            anyhow::Ok(address.parse::<Address>()?.bind_with(security).await?)
        };
        match self.http_listen {
            Some(address) => bind(&address.to_string()).await.map_err(|error| {
                anyhow::anyhow!(error.to_string().replace("--listen", "--http-listen"))
            }),
            None if let Ok(listener) = bind(super::gateway::DEFAULT_ADDRESS).await => Ok(listener),
            None => bind("127.0.0.1:0").await,
        }
    }
}

/// The environment that E2B's SDKs ask for by default, with the user that their programs assume.
async fn create_base(client: &Client) -> Result<(), Error> {
    let local = GetEnvironmentRequest { name: LOCAL.into(), tenant: String::new() };
    let local = client.environments().get_environment(local).await?.into_inner().environment;
    let days = |count: i64| Some(prost_types::Duration { seconds: count * 24 * 60 * 60, nanos: 0 });
    let provider = local.and_then(|it| it.spec).unwrap_or_default().provider;
    let plain = EnvironmentSpec {
        provider,
        max_ttl: days(1),
        keep_duration: days(7),
        ..Default::default()
    };
    let config = Some(to_struct([("user".into(), "user".into())].into_iter().collect()));
    // Docker's sandboxes, and unconfined ones, cannot name their user.
    for spec in [EnvironmentSpec { config, ..plain.clone() }, plain] {
        let request = CreateEnvironmentRequest {
            name: "base".into(),
            tenant: String::new(),
            spec: Some(spec),
        };
        match client.environments().create_environment(request).await.map_err(Error::from) {
            Err(error) if error.reason() == Some(ErrorReason::InvalidConfig) => {}
            Err(error) if error.reason() != Some(ErrorReason::AlreadyExists) => return Err(error),
            _ => break,
        }
    }
    Ok(())
}

fn welcome(stack: &Stack, gateway: &Address, link: &str) -> String {
    let address = stack.client.address();
    let token_file = stack.state.path().join(TOKEN).display().to_string();
    format!(
        "Leasehold is ready at {address}, with the environment `local`.\n\
         The console is at {link}\n\
         That link signs in once; `leasehold console` prints another.\n\
         E2B's SDKs can use http://{gateway} with the template `base`.\n\
         The operator's key is in {token_file}. Ctrl-C stops it. Try, in another terminal:\n\n  \
         leasehold run -- uname -a\n  \
         grpcurl -plaintext -H \"authorization: Bearer $(cat {})\" -d '{{\"environment\": \"local\"}}' {} \
         leasehold.v1.LeaseService/AcquireLease\n",
        output::quote(&token_file),
        output::quote(address),
    )
}
