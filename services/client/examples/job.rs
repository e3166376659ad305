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
use leasehold_client::v1::exec_result::Status;
use leasehold_client::v1::{AcquireLeaseRequest, AttachExecRequest, Command, StartExecRequest};
use leasehold_client::workspace::{Push, SyncOptions, forget_baseline};
use leasehold_client::{Client, Output};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "usage: job ENVIRONMENT REPOSITORY VARIABLE=SECRET COMMAND...";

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

    let ran = async {
        client.push(&lease.id, Push::new(repository), &options).await?;
        run(&client, &lease.id, command).await
    };
    let code = match ran.await {
        Ok(code) => code,
        Err(error) => {
            // A dropped guard can only start the release, and this process is about to end.
            lease.release().await.ok();
            return Err(error);
        }
    };

    match client.pull(&lease.id, repository, &options).await {
        Ok(pulled) if pulled.is_complete() => {
            pulled.commits?.refs.iter().for_each(|name| eprintln!("the commits are at {name}"));
            for conflict in pulled.changes.conflicts {
                eprintln!("{} was {}", conflict.path, conflict.kind);
            }
        }
        // A release would destroy the only copy. `leasehold pull` can try again until it expires.
        failed => return Err(format!("work is left in {}: {failed:?}", lease.detach().id).into()),
    }
    let ended = lease.release().await?;
    forget_baseline(&ended.sandbox_id, repository, &options)?;
    Ok(code)
}

fn connect() -> Result<Client> {
    let address = env::var("LEASEHOLD_ADDR").unwrap_or("127.0.0.1:7420".into());
    let key = env::var("LEASEHOLD_TOKEN").map_err(|_| "set LEASEHOLD_TOKEN to an API key")?;
    let mut security = ClientSecurity::default();
    security.ca_cert = env::var_os("LEASEHOLD_CA_CERT").map(std::fs::read_to_string).transpose()?;
    Ok(Client::with_dialer(address.parse::<Address>()?.dialer(&security)?, &key)?)
}

/// Starts the command detached, and prints each byte of its output once, through any cut.
async fn run(client: &Client, lease_id: &str, command: Command) -> Result<ExitCode> {
    let (lease_id, exec_id) = (lease_id.to_owned(), "job".to_owned());
    let start = StartExecRequest {
        lease_id: lease_id.clone(),
        exec_id: exec_id.clone(),
        command: Some(command),
    };
    client.execs().start_exec(start).await.map_err(leasehold_client::Error::from)?;
    let mut output =
        client.attach(AttachExecRequest { lease_id, exec_id, ..Default::default() }).await?;
    loop {
        match output.next().await? {
            Output::Stdout(bytes) => stdout().write_all(&bytes).and_then(|()| stdout().flush())?,
            Output::Stderr(bytes) => stderr().write_all(&bytes)?,
            Output::Result(result) => {
                return Ok(match result.status.ok_or("the result has no status")? {
                    Status::ExitCode(code) => code as u8,
                    Status::Signal(signal) => (128 + signal) as u8,
                }
                .into());
            }
            _ => eprintln!("some output is no longer kept"),
        }
    }
}
