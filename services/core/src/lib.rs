//! Leasehold's lease service.
//!
//! Calls come in through `api` and timers through `reconcilers`. Both use `operations`, which use
//! `store` for all SQL and `workers` for all provider calls. A replica keeps nothing that matters in
//! memory, so any number of them can share one database.

mod api;
mod backoff;
mod budget;
mod cache;
mod caller;
mod database;
mod error;
mod ids;
mod keyring;
mod metrics;
mod operations;
mod reconcilers;
mod settings;
mod states;
mod store;
mod timestamps;
mod watcher;
mod workers;

use std::sync::Arc;
use std::time::Duration;

use leasehold_proto::v1;
use leasehold_transport::Listener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::budget::Budget;
use crate::cache::{Cache, if_ok};
pub use crate::database::Database;
pub use crate::keyring::{InvalidKeyring, Keyring};
pub use crate::settings::Settings;
use crate::store::Store;

/// How long the calls that a drain cuts off are given to hear why.
const FAREWELL: Duration = Duration::from_secs(1);
/// Keys that this replica has not seen lately, and is looking up.
const MAX_KEY_LOOKUPS: u32 = 256;

/// Why a replica cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The URL is not shown, since it may hold a password.
    #[error("the database URL is malformed; write it like postgres://USER:PASSWORD@HOST/DATABASE")]
    DatabaseUrl,
    /// The URL would let the connection leave this machine unencrypted.
    #[error(
        "the database is on another machine, and its URL does not insist on TLS; add \
         ?sslmode=verify-full, or pass --allow-plaintext-database"
    )]
    PlaintextDatabase,
    /// The URL asks for a protection that cannot be given.
    #[error("the database URL cannot be used safely: {0}")]
    DatabaseSecurity(String),
    /// Postgres cannot be reached, or refused us.
    #[error("cannot use Postgres ({0}); check that it runs, and the database URL")]
    Database(String),
    /// A later release has migrated the database.
    #[error(
        "the database has migration {0}, which this build does not know; run a newer Leasehold"
    )]
    SchemaTooNew(i64),
    /// A migration failed, and was rolled back.
    #[error(
        "cannot migrate the database ({0}); Leasehold needs a database of its own, and must own it"
    )]
    Migration(String),
    /// Something stored is encrypted under a key that was not given.
    #[error(
        "the database holds secrets encrypted under the key with the fingerprint {0}, which was not \
         given; add that key to --encryption-key-file or LEASEHOLD_ENCRYPTION_KEY"
    )]
    WrongKey(String),
}

/// What every call and reconciler of a replica shares.
pub(crate) struct Core {
    settings: Settings,
    store: Store,
    keyring: Keyring,
    workers: workers::Workers,
    watcher: watcher::Watcher,
    lanes: reconcilers::lanes::Lanes,
    claims: reconcilers::claims::Claims,
    callers: Cache<store::keys::TokenHash, error::Result<caller::Caller>>,
    /// By tenant and name. Only a guess: whoever uses one must find out whether it is current.
    environments: Cache<(String, String), error::Result<Arc<store::environments::Environment>>>,
    key_lookups: Budget,
    /// For a tenant at a provider, and for the provider.
    acquires: [Budget; 2],
    metrics: metrics::Metrics,
    reaches_database: watch::Sender<bool>,
    /// Cancelled when the replica stops taking work.
    draining: CancellationToken,
    /// Cancelled when the time for what was under way is up.
    drained: CancellationToken,
    /// Cancelled when it stops doing any work.
    stopped: CancellationToken,
}

/// One replica of the core, connected and ready to serve.
pub struct Replica(Arc<Core>);

impl Replica {
    /// Connects to Postgres, applies any new migrations, and checks the encryption keys.
    pub async fn open(
        database: &Database,
        keyring: Keyring,
        settings: Settings,
    ) -> Result<Self, StartError> {
        let store = Store::open(database, settings.database_connections).await?;
        let in_use = store.key_fingerprints_in_use().await;
        let in_use = in_use.map_err(|error| StartError::Database(error.message))?;
        if let Some(missing) = in_use.iter().find(|fingerprint| !keyring.has(fingerprint)) {
            return Err(StartError::WrongKey(hex::encode(missing)));
        }
        Ok(Self(Arc::new(Core {
            workers: workers::Workers::new(store.clone(), keyring.clone(), settings.clone()),
            key_lookups: Budget::new("key-lookups", "calls with unknown keys", MAX_KEY_LOOKUPS),
            acquires: [
                Budget::new(
                    "tenant-acquires",
                    "acquires under way for this tenant at this provider",
                    settings.max_provider_acquires.div_ceil(2),
                ),
                Budget::new(
                    "--max-provider-acquires",
                    "acquires under way at this provider",
                    settings.max_provider_acquires,
                ),
            ],
            metrics: metrics::Metrics::new(),
            settings,
            store,
            keyring,
            watcher: Default::default(),
            lanes: Default::default(),
            claims: Default::default(),
            callers: Cache::new(if_ok::<_, _, 1_000>),
            environments: Cache::new(if_ok::<_, _, 10_000>),
            reaches_database: watch::Sender::new(true),
            draining: CancellationToken::new(),
            drained: CancellationToken::new(),
            stopped: CancellationToken::new(),
        })))
    }

    /// Serves the API and runs the reconcilers until `shutdown` completes. It then stops taking
    /// work, gives what is under way its drain timeout, and hands back its claims.
    pub async fn serve(
        self,
        listener: Listener,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), tonic::transport::Error> {
        let Self(core) = self;
        reconcilers::start(&core);
        let timeout = core.settings.drain_timeout;
        let serving = async {
            let drain = async {
                shutdown.await;
                core.draining.cancel();
            };
            let served = listener.serve(api::routes(&core), drain, timeout + FAREWELL).await;
            core.draining.cancel();
            core.finish_steps().await;
            served
        };
        let timer = async {
            core.draining.cancelled().await;
            tokio::time::sleep(timeout).await;
            core.drained.cancel();
            std::future::pending().await
        };
        tokio::select! { served = serving => served, never = timer => never }
    }
}

/// Why a key could not be made in the database.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CreateKeyError {
    /// The database cannot be used.
    #[error(transparent)]
    Start(#[from] StartError),
    /// The request is at fault, or the write failed.
    #[error("{0}")]
    Refused(String),
}

/// Creates a key straight in the database, which is migrated first. That is how the first is made.
pub async fn create_key_in_database(
    database: &Database,
    request: v1::CreateKeyRequest,
) -> Result<v1::CreateKeyResponse, CreateKeyError> {
    let store = Store::open(database, 2).await?;
    let created = api::keys::create(&store, "database", request).await;
    created.map_err(|error| CreateKeyError::Refused(error.message))
}
