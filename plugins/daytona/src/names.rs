//! The names, labels and handles by which Leasehold finds its sandboxes and snapshots again.

use leasehold_sdk::{Error, Result};
use uuid::Uuid;

use crate::wire::Sandbox;

/// The start of the name of every sandbox and snapshot.
pub(crate) const NAME_PREFIX: &str = "leasehold-";

pub(crate) mod label {
    pub(crate) const DEPLOYMENT: &str = "leasehold/deployment";
    pub(crate) const SANDBOX: &str = "leasehold/sandbox";
    pub(crate) const WORK_DIR: &str = "leasehold/work-dir";
    /// The template that it was last asked to capture.
    pub(crate) const CAPTURE: &str = "leasehold/capture";
    /// It had failed before it was deleted. In a listing, that looks the same as a failed delete.
    pub(crate) const WRITTEN_OFF: &str = "leasehold/written-off";
}

pub(crate) fn name(id: Uuid) -> String {
    format!("{NAME_PREFIX}{id}")
}

pub(crate) fn handle(sandbox: &Sandbox) -> String {
    format!("{}/{}", sandbox.organization_id, sandbox.id)
}

/// The organization, and Daytona's id.
pub(crate) fn parse_handle(handle: &str) -> Result<(&str, &str)> {
    let parts = handle.split_once('/').filter(|(_, id)| !id.trim_matches('.').is_empty());
    parts.ok_or_else(|| Error::invalid_request(format!("{handle:?} is no handle of this worker's")))
}
