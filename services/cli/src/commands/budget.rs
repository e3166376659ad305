//! `leasehold budget`: sets, lists and removes budgets.

use std::process::ExitCode;

use anyhow::Result;
use leasehold_client::v1::*;

use crate::flags::{Paging, all_pages};
use crate::output::{money, name, note, table, when};
use crate::session::{Action, Session, call};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Refuse new leases once a day or a month has cost this much
    Set {
        /// The most, in the unit of the environments' prices
        amount: f64,
        #[command(flatten)]
        which: Which,
    },
    /// List budgets, with what has been spent
    #[command(visible_alias = "ls")]
    List(Paging),
    /// Remove a budget
    #[command(visible_alias = "rm")]
    Delete(Which),
}

#[derive(clap::Args)]
pub(crate) struct Which {
    /// Its period, in UTC
    #[arg(long)]
    per: Period,
    /// Its environment [default: the whole tenant, which needs an operator's key]
    #[arg(long, value_name = "NAME")]
    env: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Period {
    Day,
    Month,
}

impl Which {
    fn split(self) -> (String, i32) {
        let period = match self.per {
            Period::Day => BudgetPeriod::Day,
            Period::Month => BudgetPeriod::Month,
        };
        (self.env.unwrap_or_default(), period.into())
    }
}

impl Action for Command {
    async fn run(self, session: &Session) -> Result<ExitCode> {
        let tenant = session.tenant();
        match self {
            Self::Set { amount, which } => {
                let (environment, period) = which.split();
                let response = call!(
                    session,
                    usage.set_budget(SetBudgetRequest { tenant, environment, period, amount })
                );
                note_if_free(session, &response.budget.clone().unwrap_or_default()).await?;
                session.report(&response, |it| show(&it.budget))
            }
            Self::List(paging) => {
                let request = ListBudgetsRequest { tenant, ..Default::default() };
                session.report(
                    &all_pages!(session, paging, usage.list_budgets(request).budgets),
                    |it| show(&it.budgets),
                )
            }
            Self::Delete(which) => {
                let (environment, period) = which.split();
                let response = call!(
                    session,
                    usage.delete_budget(DeleteBudgetRequest { tenant, environment, period })
                );
                session.report(&response, |_| String::new())
            }
        }
    }
}

async fn note_if_free(session: &Session, budget: &Budget) -> Result<()> {
    let request = ListEnvironmentsRequest { tenant: budget.tenant.clone(), ..Default::default() };
    for it in
        all_pages!(session, Paging::all(), environments.list_environments(request).environments)
            .environments
    {
        let is_free = it.spec.is_some_and(|it| {
            it.price_per_hour + it.price_per_cpu_hour + it.price_per_gib_hour == 0.0
        });
        if is_free && ["", &it.name].contains(&&*budget.environment) {
            note(format_args!(
                "note that the environment {} has no price, so it adds nothing to this budget",
                it.name
            ));
        }
    }
    Ok(())
}

fn show<'a>(budgets: impl IntoIterator<Item = &'a Budget>) -> String {
    let row = |it: &Budget| {
        let (period, state) = (
            name(it.period(), BudgetPeriod::as_str_name),
            name(it.state(), BudgetState::as_str_name),
        );
        [
            it.tenant.clone(),
            it.environment.clone(),
            period,
            money(it.amount),
            money(it.spent),
            state,
            when(it.reset_time),
        ]
    };
    table(
        ["TENANT", "ENVIRONMENT", "PER", "AMOUNT", "SPENT", "STATE", "RESETS"],
        budgets.into_iter().map(row),
    )
}
