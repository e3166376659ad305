//! What a sandbox uses now. Nothing keeps a history.

use std::time::{Duration, Instant, SystemTime};

use http::StatusCode;
use leasehold_client::v1::{GetSandboxRequest, Lease, SandboxStats};
use prost_types::Timestamp;
use serde::Deserialize;
use serde_json::json;

use super::failure::{Failure, Result};
use super::json;
use super::{Control, call, views};
use crate::body::Response;

/// The load is what the CPU time grows by in this long.
const SAMPLE_TIME: Duration = Duration::from_millis(200);

/// In seconds since 1970.
#[derive(Deserialize)]
pub(super) struct Period {
    start: Option<i64>,
    end: Option<i64>,
}

impl Control {
    pub(super) async fn metrics(
        &self,
        id: &str,
        Period { start, end }: Period,
    ) -> Result<Response> {
        let ((share, lease), now) = (self.get(id).await?, Timestamp::from(SystemTime::now()));
        // An `end` of now has been rounded down, and has travelled.
        let is_asked =
            start.is_none_or(|it| it <= now.seconds) && end.is_none_or(|it| it >= now.seconds - 1);
        if views::is_paused(&share) || !is_asked {
            return Ok(json::respond(StatusCode::OK, &json!([])));
        }
        let (before, began) = (self.stats(&lease).await?, Instant::now());
        tokio::time::sleep(SAMPLE_TIME).await;
        let stats = self.stats(&lease).await?;
        let [earlier, later] = [&before, &stats]
            .map(|it| Duration::try_from(it.cpu_time.unwrap_or_default()).unwrap_or_default());
        let (load, cores) =
            (later.saturating_sub(earlier).div_duration_f64(began.elapsed()), views::cores(&lease));
        let sample = json!({
            "timestamp": views::time(Some(now)),
            "timestampUnix": now.seconds,
            "cpuCount": cores.ceil() as u64,
            "cpuUsedPct": (100.0 * load / if cores > 0.0 { cores } else { 1.0 }).min(100.0),
            "memUsed": stats.memory_bytes,
            "memTotal": views::bytes(&lease, "memory"),
            "memCache": 0,
            "diskUsed": stats.disk_bytes,
            "diskTotal": views::bytes(&lease, "disk"),
        });
        Ok(json::respond(StatusCode::OK, &json!([sample])))
    }

    async fn stats(&self, lease: &Lease) -> Result<SandboxStats> {
        let request = GetSandboxRequest { sandbox_id: lease.sandbox_id.clone(), with_stats: true };
        let stats = call!(self.client, sandboxes.get_sandbox(request))?.stats;
        stats.ok_or_else(|| {
            Failure::not_served(
                "metrics of this sandbox",
                "its provider has none, or its worker is away",
            )
        })
    }
}
