//! The worker's entry point: its flags, its checks at start, and the sweep for overdue sandboxes.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use leasehold_sdk::{NotAfter, ServeArgs, ServeError};
use leasehold_transport::Address;
use uuid::Uuid;

use crate::error::Context;
use crate::policy::{Confinement, Policy};
use crate::provider::Local;
use crate::store::{Entry, Kind, Store};
use crate::{sandbox, template};

/// How soon an overdue sandbox's files are removed. Its keeper has ended its processes on time.
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
/// How long the self-test's sandbox may live, and how long a destroy here waits for a lock.
const TIMEOUT: Duration = Duration::from_secs(60);
/// The deployment of the self-test's sandbox, which no ledger knows of.
const SELF_TEST: Uuid = Uuid::nil();

/// The flags of the local worker.
#[derive(Debug, clap::Args)]
#[group(id = "local")]
pub struct Args {
    #[command(flatten)]
    serve: ServeArgs,

    /// Where sandboxes and templates are kept; made if it is missing
    #[arg(long, env = "LEASEHOLD_WORKER_STATE_DIR", value_name = "DIR")]
    state_dir: PathBuf,

    /// Let sandboxes read this path as well as the system's directories; repeat it, or separate with `:`
    #[arg(long, env = "LEASEHOLD_ALLOW_READ", value_name = "PATH", value_delimiter = ':')]
    allow_read: Vec<PathBuf>,

    /// Keep this path from sandboxes even if it lies in a readable one; repeat it, or separate with `:`
    #[arg(long, env = "LEASEHOLD_HIDE", value_name = "PATH")]
    hide: Vec<PathBuf>,

    /// Do not confine sandboxes: their commands can do all that the worker's user can
    #[arg(long, env = "LEASEHOLD_UNCONFINED", value_parser = clap::builder::BoolishValueParser::new())]
    unconfined: bool,
}

/// Why the local worker could not run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The state directory cannot be used.
    #[error("cannot use the state directory {0}: {1}; choose another with --state-dir")]
    StateDir(PathBuf, io::Error),
    /// A path cannot be made readable.
    #[error("cannot let sandboxes read {0}: {1}")]
    AllowRead(PathBuf, String),
    /// Sandboxes would see the worker's socket or token.
    #[error("sandboxes could reach {0}; move it, or pass its directory to --hide")]
    Exposed(PathBuf),
    /// This system does not let the worker confine a sandbox.
    #[error(
        "sandboxes cannot be confined here: {0}. Confinement needs Linux namespaces, which Docker \
         and Ubuntu's AppArmor restrict; docs/providers/local.md says how to allow them. To run \
         commands with all the rights of your user instead, pass --unconfined or set \
         LEASEHOLD_UNCONFINED=1"
    )]
    CannotConfine(String),
    /// The server failed.
    #[error(transparent)]
    Serve(#[from] ServeError),
}

/// Runs the worker until SIGTERM or SIGINT. Its sandboxes go on without it.
///
/// The binary's `main` must have called [`run_helper_if_asked`](crate::run_helper_if_asked).
pub async fn run(args: Args) -> Result<(), StartError> {
    let store = Store::open(&args.state_dir)
        .map_err(|cause| StartError::StateDir(args.state_dir.clone(), cause))?;
    let policy = if args.unconfined {
        tracing::warn!("sandboxes are not confined: their commands can do all that this user can");
        Policy::new(None)
    } else {
        let policy = Policy::new(Some(confinement(&args, &store)?));
        self_test(&store, &policy)?;
        policy
    };
    let local =
        Local { store: Arc::new(store), policy: Arc::new(policy), files: Default::default() };
    let sweeper = tokio::spawn(sweep_forever(local.store.clone()));
    let served = leasehold_sdk::serve(local, &args.serve).await;
    sweeper.abort();
    Ok(served?)
}

fn confinement(args: &Args, store: &Store) -> Result<Confinement, StartError> {
    if !cfg!(target_os = "linux") {
        return Err(StartError::CannotConfine("this system is not Linux".into()));
    }
    // A `:` may also be part of a name, so hide both the whole value and its parts.
    let parts =
        args.hide.iter().flat_map(std::env::split_paths).filter(|it| !it.as_os_str().is_empty());
    let mut hidden: Vec<_> = parts.chain(args.hide.clone()).chain([store.root.clone()]).collect();
    hidden.sort();
    hidden.dedup();
    let confinement = Confinement::new(&args.allow_read, hidden)
        .map_err(|(path, why)| StartError::AllowRead(path, why))?;
    // Hiding the file alone would not do: it shows again whenever it is replaced.
    let socket = match &args.serve.listen {
        Address::Unix(path) => Some(path),
        _ => None,
    };
    for file in socket.into_iter().chain(&args.serve.token_file) {
        let file = file.canonicalize().unwrap_or_else(|_| file.clone());
        if file.parent().is_some_and(|dir| confinement.exposes(dir)) {
            return Err(StartError::Exposed(file));
        }
    }
    Ok(confinement)
}

/// Makes and destroys one real sandbox. After a crash, the sweep finishes that.
fn self_test(store: &Store, policy: &Policy) -> Result<(), StartError> {
    let unusable = |cause| StartError::StateDir(store.root.clone(), cause);
    let entry = store.entry(Kind::Sandbox, SELF_TEST, Uuid::new_v4());
    let lock = entry
        .create_and_lock(NotAfter::NEVER)
        .map_err(|error| unusable(io::Error::other(error)))?;
    let created = sandbox::create(&entry, &lock, policy, None, Some(SystemTime::now() + TIMEOUT));
    drop(lock);
    sandbox::destroy(&entry, TIMEOUT).map_err(unusable)?;
    created.map(drop).map_err(|error| StartError::CannotConfine(error.to_string()))
}

async fn sweep_forever(store: Arc<Store>) {
    loop {
        let store = store.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || sweep(&store)).await {
            tracing::warn!(%error, "cannot look for overdue sandboxes");
        }
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

fn sweep(store: &Store) -> io::Result<()> {
    // A self-test that is still going holds its lock. One that was killed may have no record.
    let is_due = |entry: &Entry| entry.deployment == SELF_TEST || sandbox::is_overdue(entry);
    for entry in store.all(Kind::Sandbox)?.into_iter().filter(is_due) {
        match sandbox::destroy(&entry, Duration::ZERO) {
            Ok(()) => tracing::info!(id = %entry.id, "destroyed an overdue sandbox"),
            Err(error) => {
                tracing::warn!(id = %entry.id, %error, "cannot destroy an overdue sandbox")
            }
        }
    }
    Ok(())
}

/// Destroys every sandbox and template in a worker's state directory, of every deployment.
///
/// It blocks, and needs no worker. It goes on past a failure, and returns the first. What it leaves
/// can be removed with [`std::fs::remove_dir_all`].
pub fn destroy_all(state_dir: &Path) -> io::Result<()> {
    let store = Store { root: state_dir.to_owned() };
    let mut outcome = Ok(());
    for kind in [Kind::Sandbox, Kind::Template] {
        for entry in store.all(kind)? {
            let destroyed = match kind {
                Kind::Sandbox => sandbox::destroy(&entry, TIMEOUT),
                Kind::Template => template::destroy(&entry, TIMEOUT),
            };
            outcome =
                outcome.and(destroyed.context(format_args!("destroy {}", entry.path.display())));
        }
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sweep_takes_a_killed_self_test_and_no_other_half_made_sandbox() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let entries = [SELF_TEST, SELF_TEST, Uuid::new_v4()]
            .map(|deployment| store.entry(Kind::Sandbox, deployment, Uuid::new_v4()));
        let [killed, _running, callers] =
            entries.each_ref().map(|it| it.create_and_lock(NotAfter::NEVER).unwrap());
        drop((killed, callers));
        sweep(&store).unwrap();
        assert_eq!(entries.map(|it| it.path.exists()), [false, true, true]);
    }
}
