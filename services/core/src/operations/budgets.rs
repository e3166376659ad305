//! Budgets. One replica at a time counts each, and an acquire goes by the last count.

use std::sync::Arc;
use std::time::Instant;

use tonic_types::ErrorDetails;

use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::policy::usage::{period, start_of};
use crate::refusals::old_replicas_would;
use crate::settings::Settings;
use crate::states::BudgetState;
use crate::store::budgets::{Budget, BudgetKey};
use crate::store::environments::Environment;
use crate::store::usage::{Clock, Grouping, Query};
use crate::store::{Store, Written};
use crate::timestamps::{encode, whole_millis};

/// In one go. The rest wait for the next.
const MAX_COUNTS: usize = 100;
/// A count reads the tenant's unfinished sandboxes, so a budget rests for this many times as long as that took.
const REST: u32 = 20;

pub(crate) struct Budgets {
    pub(crate) settings: Arc<Settings>,
    pub(crate) store: Store,
}

impl Budgets {
    pub(crate) async fn set(&self, caller: &Caller, key: BudgetKey, amount: f64) -> Result<Budget> {
        check_role(caller, &key)?;
        if self.store.has_old_replicas().await? {
            return Err(old_replicas_would("ignore a budget"));
        }
        self.store.set_budget(&caller.actor(), &key, amount).await?;
        self.count(&key).await?;
        let mut all = self.store.budgets_over(&key.tenant, &key.environment).await?.into_iter();
        all.find(|it| (&it.environment, it.period) == (&key.environment, key.period))
            .ok_or_else(|| Error::conflict("the budget"))
    }

    pub(crate) async fn delete(&self, caller: &Caller, key: BudgetKey) -> Result<()> {
        check_role(caller, &key)?;
        match self.store.delete_budget(&caller.actor(), &key).await? {
            Written::Applied => Ok(()),
            Written::Stale => {
                Err(Error::not_found("budget", format!("for a {}", lower(key.period))))
            }
        }
    }

    pub(crate) async fn count_due(&self) -> Result<()> {
        for _ in 0..MAX_COUNTS {
            let Some(key) = self.store.claim_due_budget(self.settings.claim_ttl).await? else {
                break;
            };
            self.count(&key).await?;
        }
        Ok(())
    }

    async fn count(&self, key: &BudgetKey) -> Result<()> {
        let (began, environment) =
            (Instant::now(), Some(key.environment.clone()).filter(|it| !it.is_empty()));
        let query = Query {
            tenant: Some(key.tenant.clone()),
            environment,
            grouping: Grouping::None,
            limit: 1,
        };
        let so_far = |grouping: &_, clock: Clock| {
            period((Some(start_of(key.period, clock.now)), None), grouping, clock)
        };
        let report = self.store.usage(&query, so_far).await?;
        let due_in = whole_millis((self.settings.poll_interval * 2).max(began.elapsed() * REST));
        Ok(self.store.record_spent(key, (report.total.cost(), report.period.end), due_in).await?)
    }
}

fn check_role(caller: &Caller, key: &BudgetKey) -> Result<()> {
    if caller.is_operator() || !key.environment.is_empty() {
        return Ok(());
    }
    let message = "only an operator's key can change a whole tenant's budget; name an environment";
    Err(Error::new(Reason::PermissionDenied, message))
}

fn lower(value: impl ToString) -> String {
    value.to_string().to_lowercase()
}

/// Refuses while a budget of the environment, or of its tenant, is reached.
pub(super) async fn ensure_within_budget(store: &Store, environment: &Environment) -> Result<()> {
    if !environment.is_over_budget {
        return Ok(());
    }
    let budgets = store.budgets_over(&environment.revision.tenant, &environment.name).await?;
    let reached = budgets.into_iter().filter(|it| it.state == BudgetState::Reached);
    let Some(Budget { tenant, environment, period, amount, ends_at, .. }) =
        reached.max_by_key(|it| it.ends_at)
    else {
        return Err(Error::conflict("the budget"));
    };
    let (kind, name) =
        if environment.is_empty() { ("tenant", tenant) } else { ("environment", environment) };
    let message = format!(
        "the {kind} {name} has spent its budget of {amount} for this {}; wait until {}, or raise it with `leasehold budget set`",
        lower(period),
        encode(ends_at),
    );
    let wait = (ends_at - time::OffsetDateTime::now_utc()).try_into().ok();
    let refusal = Error::new(Reason::BudgetExceeded, message)
        .with("budget", kind)
        .with("period", lower(period));
    Err(refusal.with_details(|details: &mut ErrorDetails| _ = details.set_retry_info(wait)))
}
