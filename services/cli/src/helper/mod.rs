//! `leasehold helper`: the child process of the Python and TypeScript packages.
//!
//! It finds the server, holds leases, retries, reattaches and merges, so each language needs none of
//! that. Being a process, it renews while its parent is stuck, and releases when its parent dies.
//!
//! It prints one line of JSON, with its `socket` and `tenant` or with an `error` and its `reason`. It ends when its
//! input has a byte or ends.

mod commands;
mod files;
mod leases;
mod passthrough;
mod service;
mod workspace;

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use leasehold_client::Error;
use leasehold_client::v1::ListEnvironmentsRequest;
use leasehold_gateway::{Gateway, Limits};
use leasehold_local::SandboxFlags;
use leasehold_proto::helper::v1::helper_service_server::HelperServiceServer;
use leasehold_transport::Address;
use serde_json::json;
use tonic::service::Routes;

use self::leases::Leases;
use self::service::Service;
use crate::interrupts::Interrupts;
use crate::output;
use crate::session::{Options, Session};
use crate::stack::throwaway::Throwaway;

/// How long a call waits for a server that has gone.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long the last releases may hold up a program's exit.
const CLOSING_TIME: Duration = Duration::from_secs(20);
const MAX_MESSAGE_BYTES: usize = 1 << 30;

#[derive(clap::Args)]
pub(crate) struct Helper {
    /// Start a stack of its own
    #[arg(long)]
    local: bool,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    sandbox_flags: SandboxFlags,
}

impl Helper {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        self.start().await.or_else(|error| {
            let reason = error
                .downcast_ref()
                .and_then(Error::reason)
                .map_or("UNAVAILABLE", |it| it.short_name());
            output::print(&json!({"error": format!("{error:#}"), "reason": reason}).to_string())
                // Once it has started, its parent no longer reads.
                .map_err(|_| error)?;
            Ok(ExitCode::FAILURE)
        })
    }

    async fn start(self) -> Result<ExitCode> {
        let mut interrupts = Interrupts::catch()?;
        if !self.local {
            let session = self.options.connect()?;
            // Now, since from here on a missing server is waited for.
            let any = ListEnvironmentsRequest { page_size: 1, ..Default::default() };
            let check = || async {
                session.client.environments().list_environments(session.request(any.clone())).await
            };
            session.client.retry(check).await.map_err(|error| session.explain(error.into()))?;
            serve(&session, String::new(), &mut interrupts).await?;
            return Ok(ExitCode::SUCCESS);
        }

        let previews = "127.0.0.1:0".parse::<Address>()?.bind().await?;
        let url = crate::stack::preview_url(&previews)?;
        let stack = Throwaway::start(&self.sandbox_flags, true, Some(url.clone())).await?;
        let session = self.options.session(stack.client());
        let gateway = Gateway::new(
            crate::security::own_server(session.client.address())?,
            url,
            None,
            Limits::DEFAULT,
        )?;
        let restart = stack.how_to_restart();
        let has_work = tokio::select! {
            has_work = serve(&session, restart.clone(), &mut interrupts) => has_work?,
            () = gateway.serve(previews, std::future::pending()) => true,
        };
        drop(session);
        match has_work {
            true => stack.keep().await.map(|()| output::note(restart))?,
            false => stack.stop().await,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Returns whether a sandbox was kept for its work. `advice` is for whoever wants that.
async fn serve(session: &Session, advice: String, interrupts: &mut Interrupts) -> Result<bool> {
    crate::commands::serve::raise_open_file_limit();
    // Whoever can connect has the key. TMPDIR may be too deep for a socket.
    let mut builder = tempfile::Builder::new();
    let dir = builder
        .prefix("leasehold-")
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir_in("/tmp");
    let dir = dir.context("cannot make a directory in /tmp")?;
    let socket = dir.path().join("helper.sock");
    let listener = Address::Unix(socket.clone()).bind().await?;

    let client = session.client.clone().with_patience(PATIENCE);
    let leases = Arc::new(Leases::new(session.tenant(), advice));
    let service =
        HelperServiceServer::new(Service { client: client.clone(), leases: leases.clone() });
    let routes =
        Routes::new(service.max_decoding_message_size(MAX_MESSAGE_BYTES)).into_axum_router();
    let routes = routes.fallback(passthrough::pass).layer(axum::Extension(client.clone()));
    output::print(&json!({"socket": socket, "tenant": session.tenant()}).to_string())?;

    // It goes on to the end, so that calls which are open get their answers.
    let serving =
        tokio::spawn(listener.serve(routes.into(), std::future::pending(), Duration::ZERO));
    tokio::select! {
        served = serving => served??,
        () = parent_is_done() => {}
        _ = interrupts.next() => {}
    }
    if tokio::time::timeout(CLOSING_TIME, leases.close(&client)).await.is_err() {
        output::note("some leases could not be released, and will expire");
    }
    Ok(leases.has_kept_work())
}

async fn parent_is_done() {
    let (said, mut heard) = tokio::sync::oneshot::channel();
    // A plain thread, since nothing can interrupt its read.
    std::thread::spawn(move || said.send(std::io::stdin().read(&mut [0])));
    // A process that the parent has forked keeps the input open.
    let parent = rustix::process::getppid();
    while parent == rustix::process::getppid()
        && tokio::time::timeout(Duration::from_secs(1), &mut heard).await.is_err()
    {}
}
