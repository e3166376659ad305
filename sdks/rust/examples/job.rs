//! Runs a command on a repository in a leased sandbox, and brings back its commits and files.
//!
//! ```sh
//! cargo run -p leasehold-client --example job -- ENVIRONMENT REPOSITORY VARIABLE=SECRET COMMAND...
//! ```

use std::env;
use std::error::Error;
use std::io::{Write, stderr, stdout};
use std::path::Path;
use std::process::ExitCode;

use leasehold_client::transport::{Address, ClientSecurity};
use leasehold_client::v1::{AcquireLeaseRequest, AttachExecRequest, Command, StartExecRequest};
use leasehold_client::workspace::{Push, SyncOptions, forget_baseline};
use leasehold_client::{Client, Output};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "usage: job ENVIRONMENT REPOSITORY VARIABLE=SECRET COMMAND...";
const EXEC_ID: &str = "job";

#[tokio::main]
async fn main() -> ExitCode {
    job().await.unwrap_or_else(|error| {
        eprintln!("{error}");
        ExitCode::FAILURE
    })
}

async fn job() -> Result<ExitCode> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [environment, repository, secret, argv @ ..] = &arguments[..] else {
        return Err(USAGE.into());
    };
    let (variable, secret) = secret.split_once('=').ok_or(USAGE)?;
    let mut command = leasehold_client::command(argv);
    command.secret_env.insert(variable.into(), secret.into());
    let (repository, options) = (Path::new(repository), SyncOptions::default());

    let client = connect()?;
    // The guard renews the lease for as long as it lives.
    let request = AcquireLeaseRequest { environment: environment.clone(), ..Default::default() };
    let lease = client.acquire(request).await?;

    let started = async {
        let pushed = client.push(&lease.id, Push::new(repository), &options).await?;
        command.cwd = pushed.workspace.map(|staged| staged.directory).unwrap_or_default();
        lease.leave_time_to_pull(&mut command);
        start(&client, &lease.id, command).await
    };
    if let Err(error) = started.await {
        // A dropped guard can only start the release, and this process is about to end.
        lease.release().await.ok();
        return Err(error);
    }
    // From here on the sandbox may hold work, so the pull follows however the command ends.
    let code = tokio::select! {
        code = follow(&client, &lease.id) => code,
        _ = tokio::signal::ctrl_c() => Err("interrupted".into()),
    };

    let pulled = match client.pull(&lease.id, repository, &options).await {
        Ok(pulled) if pulled.is_complete() => pulled,
        // A release would destroy the only copy.
        failed => {
            let how = lease.rescue().await.instructions(&[&repository.to_string_lossy()]);
            return Err(format!("not all the work came back: {failed:?}\n{how}").into());
        }
    };
    let ended = lease.release().await?;
    forget_baseline(&ended.sandbox_id, repository, &options)?;

    pulled.commits?.refs.iter().for_each(|name| eprintln!("the commits are at {name}"));
    for conflict in &pulled.changes.conflicts {
        eprintln!("{} was {}", conflict.path, conflict.kind);
    }
    if pulled.changes.conflicts.is_empty() { code } else { Err("there were conflicts".into()) }
}

fn connect() -> Result<Client> {
    let address = env::var("LEASEHOLD_ADDR").unwrap_or("127.0.0.1:7420".into());
    let key = env::var("LEASEHOLD_TOKEN").map_err(|_| "set LEASEHOLD_TOKEN to an API key")?;
    let mut security = ClientSecurity::default();
    security.ca_cert = env::var_os("LEASEHOLD_CA_CERT").map(std::fs::read_to_string).transpose()?;
    Ok(Client::with_dialer(address.parse::<Address>()?.dialer(&security)?, &key)?)
}

async fn start(client: &Client, lease_id: &str, command: Command) -> Result<()> {
    let (lease_id, exec_id) = (lease_id.to_owned(), EXEC_ID.to_owned());
    let start =
        StartExecRequest { lease_id, exec_id, command: Some(command), ..Default::default() };
    client.execs().start_exec(start).await.map_err(leasehold_client::Error::from)?;
    Ok(())
}

/// Prints each byte of the detached command's output once, through any cut.
async fn follow(client: &Client, lease_id: &str) -> Result<ExitCode> {
    let (lease_id, exec_id) = (lease_id.to_owned(), EXEC_ID.to_owned());
    let mut output =
        client.attach(AttachExecRequest { lease_id, exec_id, ..Default::default() }).await?;
    loop {
        match output.next().await? {
            Output::Stdout(bytes) => stdout().write_all(&bytes).and_then(|()| stdout().flush())?,
            Output::Stderr(bytes) => stderr().write_all(&bytes)?,
            Output::Result(result) => return Ok(u8::try_from(result.exit_code())?.into()),
            _ => eprintln!("some output is no longer kept"),
        }
    }
}
