//! What a worker says that a sandbox uses, bounded and fit to show.

use std::time::Duration;

use leasehold_proto::provider::v1::{self as pb, Capability};
use leasehold_proto::v1::{EgressRefusal, SandboxStats};

use super::credentials::Purpose;
use super::error::scrub;
use super::{Client, Workers};
use crate::store::locator::Locator;
use crate::timestamps::decode_duration;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ITEMS: usize = 100;

impl Workers {
    /// `None` if they cannot be had now, for whatever reason: the ledger's view is still of use.
    pub(crate) async fn stats(&self, sandbox: Locator<'_>) -> Option<SandboxStats> {
        let send = |mut client: Client, scope| async move {
            client.get(pb::GetRequest { scope, sandbox: sandbox.to_ref(), with_stats: true }).await
        };
        let ask = async {
            self.describe_for(sandbox.revision_id)
                .await
                .ok()
                .filter(|it| it.can(Capability::Stats))?;
            self.unary(sandbox, Purpose::Use, TIMEOUT, send).await.ok()?.into_inner().stats
        };
        let stats = tokio::time::timeout(TIMEOUT, ask).await.ok()??;

        let text = |text: &String| scrub(text, &[]);
        let duration = |it: Option<_>| decode_duration(it?)?.try_into().ok();
        let refusal = |it: &pb::Refusal| EgressRefusal {
            destination: text(&it.destination),
            reason: text(&it.reason),
            count: it.count,
            age: duration(it.age),
        };
        Some(SandboxStats {
            memory_bytes: stats.memory_bytes,
            cpu_time: duration(stats.cpu_time),
            processes: stats.processes,
            disk_bytes: stats.disk_bytes,
            limits_hit: stats.limits_hit.iter().take(MAX_ITEMS).map(text).collect(),
            refusals: stats.refusals.iter().take(MAX_ITEMS).map(refusal).collect(),
            progress: text(&stats.progress),
        })
    }
}
