//! `leasehold status`: says whether anything is leaking, and why.

use std::process::ExitCode;

use anyhow::Result;
use leasehold_client::v1::{GetStatusRequest, GetStatusResponse, ProviderStatus};

use crate::output::{escape, table, when};
use crate::session::{Action, Session, call};

#[derive(clap::Args)]
pub(crate) struct Status {}

impl Action for Status {
    async fn run(self, session: &Session) -> Result<ExitCode> {
        let request = GetStatusRequest { tenant: session.tenant() };
        session.report(&call!(session, status.get_status(request)), show)
    }
}

fn show(status: &GetStatusResponse) -> String {
    let header = [
        "PROVIDER",
        "WORKER",
        "CREATING",
        "LEASED",
        "IDLE",
        "OWED",
        "STUCK",
        "UNCONFIRMED",
        "ABANDONED",
        "ORPHANS",
    ];
    let counts = table(header, status.providers.iter().map(|it| row(status, it)));
    let problems: Vec<_> = status.providers.iter().flat_map(problems).collect();
    let leaking = status.providers.iter().filter(|it| may_leak(it)).map(|it| &*it.provider);
    let verdict = match leaking.collect::<Vec<_>>().join(", ") {
        _ if status.database_unconfirmed => {
            "This database is a restored backup or a copy, and nothing is being cleaned up.".into()
        }
        names if names.is_empty() => "Nothing is leaking.".into(),
        names => format!("Sandboxes may be leaking at: {}.", escape(&names)),
    };
    [verdict, counts, problems.join("\n")].join("\n\n").trim_end().to_owned()
}

/// A pending cleanup counts as a possible leak only if something blocks it.
fn is_cleanup_blocked(it: &ProviderStatus) -> bool {
    it.pending_cleanup > 0 && (!it.ready || it.stuck > 0 || !it.cleanup_error.is_empty())
}

fn may_leak(it: &ProviderStatus) -> bool {
    is_cleanup_blocked(it) || it.abandoned > 0 || it.orphans > 0
}

fn row(status: &GetStatusResponse, it: &ProviderStatus) -> [String; 10] {
    let worker = match it.ready {
        _ if status.database_unconfirmed => "not asked",
        true => "ready",
        false => "DOWN",
    };
    let counts = [
        it.creating,
        it.leased,
        it.idle,
        it.pending_cleanup,
        it.stuck,
        it.unconfirmed,
        it.abandoned,
        it.orphans,
    ];
    let [a, b, c, d, e, f, g, h] = counts.map(|count| count.to_string());
    [it.provider.clone(), worker.into(), a, b, c, d, e, f, g, h]
}

/// What is wrong at a provider, each with the command that shows more.
fn problems(it: &ProviderStatus) -> impl Iterator<Item = String> {
    let name = &it.provider;
    let oldest = when(it.oldest_owed_time);
    let cause = if it.cleanup_error.is_empty() { "none has failed" } else { &it.cleanup_error };
    let table = [
        (!it.ready, it.problem.clone()),
        (
            is_cleanup_blocked(it),
            format!(
                "cleanups are pending, and the oldest fell due {oldest}; see `leasehold cleanup list --provider {name}` ({cause})"
            ),
        ),
        (
            it.abandoned > 0,
            "abandoned sandboxes may still exist; see `leasehold sandbox list --state abandoned`"
                .into(),
        ),
        (
            it.orphans > 0,
            "it has things that the ledger does not know; see `leasehold sandbox orphans`".into(),
        ),
        (!it.inventory_error.is_empty(), format!("the inventory fails: {}", it.inventory_error)),
    ];
    table
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(move |(_, problem)| escape(&format!("{name}: {problem}")))
}
