//! Builds a replica from its parts, runs it, and shuts it down.

use std::sync::Arc;
use std::time::Duration;

use leasehold_transport::Listener;
use tokio::sync::watch;

use crate::api::{self, Api};
use crate::database::Database;
use crate::error::Error;
use crate::keyring::Keyring;
use crate::metrics::Metrics;
use crate::operations::acquire::{self, Acquires};
use crate::operations::agents::Agents;
use crate::operations::audit::Audit;
use crate::operations::budgets::Budgets;
use crate::operations::cleanups::Cleanups;
use crate::operations::deletion::Deletions;
use crate::operations::detached::DetachedCommands;
use crate::operations::environments::Environments;
use crate::operations::exec::Commands;
use crate::operations::files::Files;
use crate::operations::forks::Forks;
use crate::operations::inventory::Inventory;
use crate::operations::keys::Keys;
use crate::operations::leases::Leases;
use crate::operations::ports::Ports;
use crate::operations::queue::Queue;
use crate::operations::resources::Resources;
use crate::operations::sandbox_calls::SandboxCalls;
use crate::operations::shares::Shares;
use crate::operations::templates::{self, Templates};
use crate::operations::waking::Waking;
use crate::refusals::ensure_confirmed;
use crate::scheduler::Scheduler;
use crate::settings::Settings;
use crate::shutdown::Shutdown;
use crate::start_error::StartError;
use crate::steps::Context;
use crate::store::Store;
use crate::tasks::Tasks;
use crate::watcher::Watcher;
use crate::workers::Workers;

/// How long the calls that a drain cuts off are given to receive their error.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// One replica of the core, connected and ready to serve.
pub struct Replica {
    api: Api,
    tasks: Tasks,
}

impl Replica {
    /// Connects to Postgres, applies any new migrations, and checks the encryption keys.
    pub async fn open(
        database: &Database,
        keyring: Keyring,
        settings: Settings,
    ) -> Result<Self, StartError> {
        let store = Store::open(database, settings.database_connections).await?;
        let in_use = store.key_fingerprints_in_use().await;
        let in_use = in_use.map_err(|error| StartError::Database(Error::from(error).message))?;
        if let Some(missing) = in_use.iter().find(|fingerprint| !keyring.has(fingerprint)) {
            return Err(StartError::WrongKey(hex::encode(missing)));
        }
        if let Err(error) = ensure_confirmed(&store) {
            tracing::error!("{error}");
        }
        Ok(Self::build(store, keyring, Arc::new(settings)))
    }

    /// Each part is built from those before it, so none can depend on another in a circle.
    fn build(store: Store, keyring: Keyring, settings: Arc<Settings>) -> Self {
        /// A struct of clones of the variables that have its fields' names.
        macro_rules! part {
            ($name:ident { $($field:ident),* $(; $other:ident: $value:expr)? }) => {
                $name { $($field: $field.clone(),)* $($other: $value)? }
            };
        }
        let Settings { poll_interval, claim_ttl, max_provider_acquires, .. } = *settings;
        let (shutdown, metrics) = (Shutdown::default(), Arc::new(Metrics::new()));
        let watcher = Arc::new(Watcher::default());
        let workers = Arc::new(Workers::new(store.clone(), keyring.clone(), settings.clone()));
        let context = part!(Context { settings, store, workers, watcher, metrics });
        let scheduler = Arc::new(Scheduler::new(context, shutdown.clone()));

        let keys = Arc::new(Keys::new(store.clone(), keyring.clone()));
        let budgets = Arc::new(part!(Budgets { settings, store }));
        let environments = Arc::new(part!(Environments { store, workers }));
        let inventory = Arc::new(part!(Inventory { store, workers, scheduler }));
        let cleanups =
            Arc::new(part!(Cleanups { store, workers, watcher, scheduler, poll_interval }));
        let deletions = Arc::new(part!(Deletions { store, cleanups }));
        let leases =
            Arc::new(part!(Leases { store, workers, watcher, scheduler, cleanups, poll_interval }));
        let queue = Arc::new(Queue::new(settings.clone(), store.clone()));
        let acquires = Arc::new(part!(Acquires {
            settings, store, workers, watcher, metrics, scheduler, environments, leases, cleanups, queue;
            state: acquire::State::new(max_provider_acquires)
        }));
        let resources = Arc::new(part!(Resources { store, scheduler, leases }));
        let waking = Arc::new(Waking::new(settings.clone(), store.clone(), workers.clone()));
        let calls = Arc::new(part!(SandboxCalls { store, workers, leases, waking }));
        let agents = Arc::new(Agents::new(settings.clone(), calls.clone()));
        let under_way = Arc::new(templates::limit_under_way());
        let templates = Arc::new(part!(Templates {
            store, workers, watcher, scheduler, environments, leases, resources, calls, agents, under_way;
            claim_ttl: claim_ttl
        }));
        let forks =
            Arc::new(part!(Forks { settings, store, leases, acquires, templates, calls, agents }));
        let shares = Arc::new(part!(Shares { store, keyring, leases, acquires }));
        let ports = Arc::new(part!(Ports { settings, calls, agents }));
        let audit = Arc::new(Audit::new(store.clone()));
        let commands =
            Arc::new(part!(Commands { settings, store, workers, leases, calls, agents }));
        let detached = Arc::new(part!(DetachedCommands { calls, agents, audit }));
        let files = Arc::new(part!(Files { workers, calls, agents, commands }));

        let tasks = part!(Tasks {
            settings, store, workers, watcher, metrics, scheduler, inventory, environments, queue, audit, budgets, calls, agents, shutdown;
            database_is_up: watch::Sender::new(true)
        });
        let api = part!(Api {
            settings, shutdown, store, keyring, workers, acquires, agents, audit, budgets, cleanups, commands, deletions,
            detached, environments, files, forks, inventory, keys, leases, ports, resources, shares, templates;
            sandbox_calls: calls
        });
        Self { api, tasks }
    }

    /// Serves the API and runs the tasks until `signal` completes. It then stops taking work, gives
    /// what is under way its drain timeout, and hands back its claims.
    pub async fn serve(
        self,
        listener: Listener,
        signal: impl Future<Output = ()>,
    ) -> Result<(), tonic::transport::Error> {
        let tasks = Arc::new(self.tasks);
        let routes = api::routes(self.api, tasks.database_is_up.subscribe());
        tasks.clone().start();
        let (shutdown, timeout) = (&tasks.shutdown, tasks.settings.drain_timeout);
        let serving = async {
            let drain = async {
                signal.await;
                shutdown.draining.cancel();
            };
            let served = listener.serve(routes, drain, timeout + CLOSE_TIMEOUT).await;
            shutdown.draining.cancel();
            tasks.scheduler.finish().await;
            _ = tokio::time::timeout(CLOSE_TIMEOUT, tasks.audit.flush()).await;
            served
        };
        let timer = async {
            shutdown.draining.cancelled().await;
            tokio::time::sleep(timeout).await;
            shutdown.drained.cancel();
            std::future::pending().await
        };
        tokio::select! { served = serving => served, never = timer => never }
    }
}
