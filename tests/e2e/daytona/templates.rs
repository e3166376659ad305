//! Captures that fail in silence, are not supported, or lose their caller.

use leasehold_proto::provider::v1::ErrorReason::{NotFound, Quota, Unsupported};
use leasehold_proto::provider::v1::*;
use serde_json::json;
use tonic::Status;

use super::fake::{Capture, Effect, Fake, ORGANIZATION};
use super::rig::{Rig, fails, named};
use crate::harness::plugin::{by_id, new_id};
use crate::harness::{Deployment, until};

impl Rig {
    async fn capture(&self, sandbox: &Sandbox, id: &str) -> Result<Template, Status> {
        let (scope, sandbox, template_id) = (self.scope(), named(sandbox), id.into());
        let request = CaptureTemplateRequest { scope, sandbox, template_id, ..Default::default() };
        Ok(self.client().capture_template(request).await?.into_inner().template.unwrap())
    }

    async fn template(&self, id: &str) -> Result<TemplateState, Status> {
        let request = GetTemplateRequest { scope: self.scope(), template: by_id(id) };
        Ok(self.client().get_template(request).await?.into_inner().template.unwrap().state())
    }

    async fn offers_capture(&mut self, config: serde_json::Value) -> bool {
        let verdict = self.configure(config).await.unwrap();
        verdict.withheld_capabilities().all(|it| it != Capability::Templates)
    }
}

#[tokio::test]
async fn a_capture_that_fails_in_silence_is_a_failure() {
    let rig = Rig::before(Fake::start().await, "--capture-grace 1s").await;
    let (sandbox, id) = (rig.create().await, new_id());
    rig.fake.world().capture = Capture::FailsSilently;
    let template = rig.capture(&sandbox, &id).await.unwrap();
    assert_eq!(template.state(), TemplateState::Failed);
    assert!(template.reason.contains("no snapshot"), "{}", template.reason);
    fails(rig.template(&id).await, NotFound, "");
    assert_eq!(rig.get(&sandbox).await.unwrap().state(), SandboxState::Running);
}

#[tokio::test]
async fn a_capture_whose_worker_dies_is_seen_before_its_snapshot_is() {
    let mut rig = Rig::start().await;
    let (sandbox, id) = (rig.create().await, new_id());
    rig.fake.world().is_held = true;
    tokio::select! {
        answer = rig.capture(&sandbox, &id) => panic!("{answer:?}"),
        () = until("it has begun", async || rig.fake.world().sandbox(&sandbox.id).state == "snapshotting") => {}
    }
    rig.restart().await;
    assert_eq!(rig.template(&id).await.unwrap(), TemplateState::Capturing);
    let request = DestroyTemplateRequest { scope: rig.scope(), template: by_id(&id) };
    let destroyed = rig.client().destroy_template(request).await.unwrap().into_inner();
    assert_eq!(destroyed.outcome(), DestroyOutcome::InProgress);

    rig.fake.world().is_held = false;
    until("it is ready", async || rig.template(&id).await.ok() == Some(TemplateState::Ready)).await;
    // Its name is now taken, and Daytona would not say so.
    fails(rig.capture(&sandbox, &id).await, ErrorReason::InvalidRequest, "exists already");
}

#[tokio::test]
async fn a_template_that_has_gone_inactive_is_activated_for_a_create() {
    let rig = Rig::start().await;
    let (source, id) = (rig.create().await, new_id());
    rig.sh(&source, "echo captured > file").await;
    assert_eq!(rig.capture(&source, &id).await.unwrap().state(), TemplateState::Ready);
    rig.fake.world().snapshots[0].state = "inactive";
    let create = || rig.create_with(CreateRequest { template: by_id(&id), ..rig.create_request() });
    let refuse = |times, text| {
        rig.fake.on("POST /api/snapshots/*/activate", times, Effect::Refuse(400, text))
    };
    refuse(1, "Snapshot quota exceeded. Maximum allowed: 30");
    fails(create().await, Quota, "Snapshot quota");
    refuse(2, "Snapshot deactivation is still in progress. Please try again in a few minutes.");
    assert_eq!(rig.sh(&create().await.unwrap(), "cat file").await, "captured\n");
}

#[tokio::test]
async fn capture_is_not_offered_where_it_cannot_work_or_be_undone() {
    let mut rig = Rig::start().await;
    let sandbox = rig.create().await;
    rig.fake.world().capture = Capture::NoRoute;
    fails(rig.capture(&sandbox, &new_id()).await, Unsupported, "Cannot POST");
    rig.restart().await;
    assert!(!rig.offers_capture(json!({})).await);

    // No probe can tell this, so it is remembered, and for that recipe alone.
    rig.fake.world().capture = Capture::NoRegistry;
    assert!(rig.offers_capture(json!({})).await);
    fails(rig.capture(&sandbox, &new_id()).await, Unsupported, "No internal registry");
    assert!(!rig.offers_capture(json!({})).await);
    assert!(rig.offers_capture(json!({"target": "eu"})).await);

    rig.fake.world().add_key(
        "dtn_no_snapshots",
        ORGANIZATION,
        &["write:sandboxes", "delete:sandboxes"],
    );
    rig.use_key("dtn_no_snapshots");
    assert!(!rig.offers_capture(json!({"target": "eu"})).await);
}

#[tokio::test]
async fn an_unsupported_capture_leaves_the_lease_alive_and_is_not_offered_again() {
    let (rig, deployment) = tokio::join!(Rig::start(), Deployment::start());
    deployment.register("daytona", &rig.worker.address).await;
    let lease = deployment.ok("template setup daytona --no-shell").await;
    rig.fake.world().capture = Capture::NoRegistry;
    let capture = format!("template capture {lease}");
    deployment.fails(&capture, &["No internal registry", "CAPABILITY_UNSUPPORTED"]).await;
    assert_eq!(deployment.ok(&format!("exec {lease} -- echo alive")).await, "alive");
    for line in [&capture, "template setup daytona --no-shell"] {
        deployment.fails(line, &["lacks the capability TEMPLATES"]).await;
    }
}
