//! A *task* runs on a timer, and looks for something that is due. It is idempotent and never retries:
//! what fails is still due next time. Every replica runs all of them, and none is a leader.

mod expiry;
mod gauges;
mod housekeeping;
mod inventories;
mod pools;
mod sleep;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::error::Result;
use crate::metrics::Metrics;
use crate::operations::agents::Agents;
use crate::operations::audit::Audit;
use crate::operations::budgets::Budgets;
use crate::operations::environments::Environments;
use crate::operations::inventory::Inventory;
use crate::operations::queue::Queue;
use crate::operations::sandbox_calls::SandboxCalls;
use crate::scheduler::Scheduler;
use crate::settings::Settings;
use crate::shutdown::Shutdown;
use crate::store::Store;
use crate::watcher::Watcher;
use crate::workers::Workers;

/// A task that takes longer is stuck on a dead connection.
const TIMEOUT: Duration = Duration::from_secs(120);
/// But indexing a large table takes long.
const MIGRATION_TIMEOUT: Duration = Duration::from_hours(6);

/// What the tasks work with. Each is handed only the parts that it needs.
pub(crate) struct Tasks {
    pub(crate) settings: Arc<Settings>,
    pub(crate) store: Store,
    pub(crate) workers: Arc<Workers>,
    pub(crate) watcher: Arc<Watcher>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) inventory: Arc<Inventory>,
    pub(crate) environments: Arc<Environments>,
    pub(crate) queue: Arc<Queue>,
    pub(crate) audit: Arc<Audit>,
    pub(crate) budgets: Arc<Budgets>,
    pub(crate) calls: Arc<SandboxCalls>,
    pub(crate) agents: Arc<Agents>,
    pub(crate) database_is_up: watch::Sender<bool>,
    pub(crate) shutdown: Shutdown,
}

impl Tasks {
    /// Starts every task. They run until the replica has stopped.
    pub(crate) fn start(self: Arc<Self>) {
        let (settings, poll) = (&self.settings, self.settings.poll_interval);
        self.every("claims", settings.claim_ttl / 3, |it| async move {
            it.scheduler.renew_claims().await
        });
        self.every("queue", settings.claim_ttl / 3, |it| async move { it.queue.renew().await });
        self.every("audit", poll, |it| async move { it.audit.flush().await });
        self.every("sleep", poll * 2, sleep::start_due);
        self.every("watcher", poll / 2, |it| async move { it.watcher.poll(&it.store).await });
        self.every("lanes", poll, |it| async move { it.scheduler.wake_due_lanes().await });
        self.every("expiry", poll.min(settings.outage_threshold / 3), |it| async move {
            let Self { settings, store, scheduler, database_is_up, shutdown, .. } = &*it;
            expiry::expire(settings, store, scheduler, database_is_up, shutdown).await
        });
        self.every("pools", poll, |it| async move {
            pools::refill(&it.settings, &it.store, &it.workers, &it.scheduler).await
        });
        self.every("events", poll * 2, |it| async move { housekeeping::catch_up(&it.store).await });
        self.every("housekeeping", poll * 10, |it| async move {
            housekeeping::tidy(&it.settings, &it.store, &it.scheduler).await
        });
        self.every(
            "usage",
            poll * 10,
            |it| async move { housekeeping::add_up_usage(&it.store).await },
        );
        self.every("budgets", poll * 4, |it| async move { it.budgets.count_due().await });
        self.every("pruning", poll * 20, |it| async move {
            housekeeping::prune(&it.settings, &it.store).await
        });
        self.every("statistics", poll * 10, |it| async move {
            Ok(it.store.analyze_grown_tables().await?)
        });
        self.every_within("migration", poll * 60, MIGRATION_TIMEOUT, |it| async move {
            housekeeping::finish_migration(&it.store).await
        });
        self.every("inventory", poll * 4, |it| async move {
            inventories::start_due(&it.settings, &it.store, &it.inventory, &it.shutdown).await
        });
        if leasehold_telemetry::has_metrics() {
            self.every("gauges", settings.gauge_interval, |it| async move {
                gauges::update(&it.store, &it.workers, &it.metrics).await
            });
        }
    }

    fn every<F>(self: &Arc<Self>, name: &'static str, period: Duration, task: fn(Arc<Self>) -> F)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        self.every_within(name, period, TIMEOUT, task);
    }

    fn every_within<F>(
        self: &Arc<Self>,
        name: &'static str,
        period: Duration,
        timeout: Duration,
        task: fn(Arc<Self>) -> F,
    ) where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (tasks, stopped) = (self.clone(), self.shutdown.stopped.clone());
        tokio::spawn(stopped.run_until_cancelled_owned(async move {
            let mut was_failing = false;
            loop {
                let failure = match tokio::time::timeout(timeout, task(tasks.clone())).await {
                    Ok(outcome) => outcome.err().map(|error| error.message),
                    Err(_) => Some("it took too long".into()),
                };
                // An outage is two lines in the log, not two a second.
                match &failure {
                    Some(error) if !was_failing => {
                        tracing::warn!(task = name, error, "task failed")
                    }
                    None if was_failing => tracing::info!(task = name, "task works again"),
                    _ => {}
                }
                was_failing = failure.is_some();
                tokio::time::sleep(period).await;
            }
        }));
    }
}
