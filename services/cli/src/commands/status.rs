//! `leasehold status`.

use std::process::ExitCode;

use anyhow::Result;
use leasehold_client::v1::{GetStatusRequest, GetStatusResponse, ProviderStatus};

use crate::output::{escape, table, when};
use crate::session::{Action, Session};

#[derive(clap::Args)]
pub(crate) struct Status {}

impl Action for Status {
    async fn run(self, session: &Session) -> Result<ExitCode> {
        let request = session.request(GetStatusRequest { tenant: session.tenant() });
        session.report(session.client.status().get_status(request).await?.get_ref(), show)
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
    let counts = table(header, status.providers.iter().map(row));
    let findings: Vec<_> = status.providers.iter().flat_map(findings).collect();
    let verdict =
        if findings.is_empty() { "Nothing is leaking.".into() } else { findings.join("\n") };
    format!("{counts}\n\n{verdict}")
}

fn row(it: &ProviderStatus) -> [String; 10] {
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
    [it.provider.clone(), if it.ready { "ready" } else { "DOWN" }.into(), a, b, c, d, e, f, g, h]
}

/// What is wrong at a provider, each with the command that shows more.
fn findings(it: &ProviderStatus) -> impl Iterator<Item = String> {
    let name = &it.provider;
    let oldest = when(it.oldest_owed_time);
    let cause = if it.cleanup_error.is_empty() { "none has failed" } else { &it.cleanup_error };
    let table = [
        (!it.ready, it.problem.clone()),
        (
            it.pending_cleanup > 0,
            format!(
                "teardowns are owed, the oldest from {oldest}; see `leasehold cleanup list --provider {name}` ({cause})"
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
        .map(move |(_, finding)| escape(&format!("{name}: {finding}")))
}
