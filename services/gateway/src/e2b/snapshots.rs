//! Snapshots, and what a template's name stands for.

use http::StatusCode;
use leasehold_client::v1::*;
use serde::Deserialize;
use serde_json::{Value, json};

use super::failure::{Failure, Kind, Result, unless};
use super::json;
use super::sandboxes::MAX_PAGES;
use super::{Control, call, in_own_tenant};
use crate::body::Response;

/// The label of a snapshot that has no name.
const UNNAMED: &str = "unnamed";
/// That of one which lasts only while a fork is made.
const OF_FORK: &str = "fork";
const MAX_NAME_LEN: usize = 40;

#[derive(Deserialize)]
pub(super) struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

/// A name of E2B's as an environment's or a label. We have no tags but the default one.
fn ours(name: &str) -> String {
    name.strip_suffix(":default").unwrap_or(name).to_ascii_lowercase().replace('_', "-")
}

fn is_called(snapshot: &Template, name: &str) -> bool {
    let name = ours(name);
    snapshot.id == name || snapshot.label == name && name != UNNAMED
}

/// As in E2B, the id of one that has a name stands for the latest of that name.
fn view(snapshot: &Template) -> Value {
    let name = Some(&snapshot.label).filter(|it| *it != UNNAMED);
    json!({"snapshotID": name.unwrap_or(&snapshot.id), "names": Vec::from_iter(name)})
}

impl Control {
    /// An environment's name, and the id of one of its snapshots or nothing.
    pub(super) async fn find_template(&self, name: &str) -> Result<(String, String)> {
        if let Some(environment) = self.environment(name).await? {
            return Ok((environment.name, String::new()));
        }
        let snapshot = self.snapshots().await?.into_iter().find(|it| is_called(it, name));
        snapshot.map(|it| (it.environment, it.id)).ok_or_else(|| {
            if name.starts_with("code-interpreter") {
                return Failure::not_served(
                    "E2B's code interpreter",
                    "run code with `commands.run`",
                );
            }
            let remedy = "`leasehold env list` and `leasehold template list` show the names";
            Failure::new(
                Kind::NotFound,
                format!("the template {name:?} is no environment and no snapshot; {remedy}"),
            )
        })
    }

    async fn environment(&self, name: &str) -> Result<Option<Environment>> {
        let name = name.strip_suffix(":default").unwrap_or(name).into();
        let request = GetEnvironmentRequest { name, tenant: String::new() };
        match call!(self.client, environments.get_environment(request)).map_err(Failure::from) {
            Err(failure) if matches!(failure.kind, Kind::NotFound | Kind::Invalid) => Ok(None),
            found => Ok(found?.environment),
        }
    }

    /// Those that can be used, the newest first.
    async fn snapshots(&self) -> Result<Vec<Template>> {
        in_own_tenant(|tenant| self.snapshots_in(tenant)).await
    }

    async fn snapshots_in(&self, tenant: &str) -> Result<Vec<Template>> {
        let (mut request, mut found) = (
            ListTemplatesRequest { tenant: tenant.into(), page_size: 1000, ..Default::default() },
            Vec::new(),
        );
        for _ in 0..MAX_PAGES {
            let page = call!(self.client, templates.list_templates(request.clone()))?;
            let is_usable = |it: &Template| {
                it.snapshot && it.state() == ResourceState::Ready && it.label != OF_FORK
            };
            found.extend(page.templates.into_iter().filter(is_usable));
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                break;
            }
        }
        Ok(found)
    }

    pub(super) async fn create_snapshot(
        &self,
        id: &str,
        NewSnapshot { name, memory }: NewSnapshot,
    ) -> Result<Response> {
        let (_, lease) = self.running(id).await?;
        if memory == Some(true) {
            return Err(Failure::not_served(
                "a snapshot with memory",
                "ask for the filesystem alone",
            ));
        }
        let label = match name {
            Some(name) => self.check_name(&name).await?,
            None => UNNAMED.into(),
        };
        // E2B's never expire, so ours last as long as they may.
        let spec = self.environment(&lease.environment).await?.and_then(|it| it.spec);
        let ttl = spec.ok_or_else(Failure::gone)?.max_snapshot_ttl;
        let request = CaptureTemplateRequest { lease_id: lease.id, label, ttl, timeout: None };
        let captured = self.client.templates().capture_template(request).await?.into_inner();
        let new = captured.template.unwrap_or_default();
        // Ids are in the order of time, so of two that are made at once the later one stays.
        self.delete_where(|it| is_called(it, &new.label) && it.id < new.id).await?;
        Ok(json::respond(StatusCode::CREATED, &view(&new)))
    }

    /// Returns it as a label, by which a create will find the snapshot.
    async fn check_name(&self, name: &str) -> Result<String> {
        let label = ours(name);
        let is_word =
            |word: &str| !word.is_empty() && word.bytes().all(|it| it.is_ascii_alphanumeric());
        if label.len() > MAX_NAME_LEN || !label.split('-').all(is_word) {
            Err(Failure::invalid(
                "a snapshot's name must be up to 40 letters and digits, with single - or _ between them",
            ))
        } else if [UNNAMED, OF_FORK].contains(&&*label) || self.environment(name).await?.is_some() {
            Err(Failure::invalid(format!(
                "the name {name:?} is reserved, or is an environment's; choose another"
            )))
        } else {
            Ok(label)
        }
    }

    pub(super) async fn list_snapshots(
        &self,
        Filter { sandbox, name, limit, next_token }: Filter,
    ) -> Result<Response> {
        let mut snapshots = self.snapshots().await?;
        snapshots.retain(|it| name.as_ref().is_none_or(|name| is_called(it, name)));
        if let Some(id) = sandbox {
            // The id of one that has ended leads nowhere, and an empty list would be a lie.
            let (_, lease) = self.get(&id).await?;
            snapshots.retain(|it| it.sandbox_id == lease.sandbox_id);
        }
        Ok(json::page(
            snapshots.iter().map(|it| (it.id.clone(), view(it))).collect(),
            limit,
            next_token,
            false,
        ))
    }

    pub(super) async fn delete_snapshot(&self, name: &str) -> Result<Response> {
        match self.delete_where(|it| is_called(it, name)).await? {
            0 => Err(Failure::new(Kind::NotFound, format!("there is no snapshot {name:?}"))),
            _ => Ok(json::empty(StatusCode::NO_CONTENT)),
        }
    }

    /// Returns how many there were.
    async fn delete_where(&self, is_chosen: impl Fn(&Template) -> bool) -> Result<usize> {
        let mut snapshots = self.snapshots().await?;
        snapshots.retain(is_chosen);
        for Template { id, .. } in &snapshots {
            let request = DeleteTemplateRequest { template_id: id.clone(), wait: false };
            unless(Kind::NotFound, call!(self.client, templates.delete_template(request)))?;
        }
        Ok(snapshots.len())
    }
}
