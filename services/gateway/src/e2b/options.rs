//! What a new sandbox is asked to be. An option that we cannot honour is refused, never ignored.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use leasehold_client::v1::{AcquireLeaseRequest, ShareOptions};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::failure::{Failure, Result};

const DEFAULT_TIMEOUT_SECONDS: u32 = 300;
pub(super) const EVERYWHERE: &str = "0.0.0.0/0";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct NewSandbox {
    #[serde(rename = "templateID")]
    pub(super) template: String,
    timeout: Option<u32>,
    cpu_count: Option<NonZeroU32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<NonZeroU32>,
    pub(super) auto_pause: Option<bool>,
    pub(super) auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    /// Commands and files always need the sandbox's token.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Network {
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    mask_request_host: Option<String>,
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

pub(super) fn ttl(seconds: Option<u32>) -> prost_types::Duration {
    prost_types::Duration { seconds: seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into(), nanos: 0 }
}

/// Refuses the first option that asks for anything.
pub(super) fn refuse(options: &Map<String, Value>) -> Result<()> {
    let is_empty = |value: &Value| match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        other => matches!(other, Value::Null | Value::Bool(false)),
    };
    options
        .iter()
        .find(|(_, value)| !is_empty(value))
        .map_or(Ok(()), |(name, _)| Err(unserved(name)))
}

fn unserved(option: &str) -> Failure {
    Failure::not_served(&format!("the option {option}"), "leave it out")
}

impl NewSandbox {
    pub(super) fn share(&self) -> ShareOptions {
        ShareOptions {
            public_ports: self
                .network
                .as_ref()
                .and_then(|it| it.allow_public_traffic)
                .unwrap_or(true),
            resume_on_use: self.auto_resume.as_ref().is_some_and(|it| it.enabled),
        }
    }

    /// All of the acquire but where its sandbox is from, and how that is kept.
    pub(super) fn acquire(&self) -> Result<AcquireLeaseRequest> {
        refuse(&self.others)?;
        let is_closed = self.allow_internet_access == Some(false);
        Ok(AcquireLeaseRequest {
            ttl: Some(ttl(self.timeout)),
            holder: "e2b".into(),
            share: Some(self.share()),
            labels: self.metadata.clone().unwrap_or_default(),
            env: self.env_vars.clone().unwrap_or_default(),
            cpu: self.cpu_count.map_or(0.0, |it| it.get().into()),
            memory: self.memory_mb.map(|it| format!("{it}MiB")).unwrap_or_default(),
            egress: self.network.as_ref().unwrap_or(&Network::default()).egress(is_closed)?,
            ..Default::default()
        })
    }
}

impl Network {
    /// In E2B, all is allowed that is not denied, and an allow wins over a deny.
    fn egress(&self, is_closed: bool) -> Result<Vec<String>> {
        refuse(&self.others)?;
        if self.expose_localhost_ports == Some(false) {
            return Err(unserved("exposeLocalhostPorts"));
        } else if self.mask_request_host.as_ref().is_some_and(|it| it != "localhost:${PORT}") {
            return Err(unserved("maskRequestHost"));
        }
        let [allowed, denied] =
            [&self.allow_out, &self.deny_out].map(|it| it.as_deref().unwrap_or_default());
        let has_everywhere = |list: &[String]| list.iter().any(|it| it == EVERYWHERE);
        match (allowed, is_closed || has_everywhere(denied)) {
            _ if has_everywhere(allowed) => Ok(Vec::new()),
            ([], true) => Ok(vec!["none".into()]),
            (_, true) => Ok(allowed.into()),
            _ if denied.is_empty() => Ok(Vec::new()),
            _ => Err(Failure::not_served(
                "a denyOut of only some addresses",
                "deny 0.0.0.0/0, and list what to allow",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_network_is_never_wider_than_was_asked() {
        for (mut options, expected) in [
            (json!({"mcp": null, "secure": true}), Some("")),
            (json!({"allow_internet_access": false}), Some("none")),
            (
                json!({"allow_internet_access": false, "network": {"allowOut": ["a.test"]}}),
                Some("a.test"),
            ),
            (
                json!({"network": {"denyOut": ["10.0.0.1", EVERYWHERE], "allowOut": ["1.1.1.1", "*.b.test"]}}),
                Some("1.1.1.1,*.b.test"),
            ),
            (json!({"network": {"denyOut": [EVERYWHERE], "rules": {}}}), Some("none")),
            (json!({"network": {"denyOut": ["8.8.8.8"]}}), None),
            (json!({"network": {"egressProxy": {"address": "a.test:1"}}}), None),
            (json!({"network": {"exposeLocalhostPorts": false}}), None),
            (json!({"volumeMounts": [{}]}), None),
        ] {
            options["templateID"] = "base".into();
            let acquire = NewSandbox::deserialize(&options).unwrap().acquire();
            assert_eq!(
                acquire.ok().map(|it| it.egress.join(",")).as_deref(),
                expected,
                "{options}"
            );
        }
    }
}
