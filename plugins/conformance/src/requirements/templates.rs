//! Templates: capturing them, creating from them, and destroying them.

use leasehold_proto::provider::v1::{
    self as pb, Capability, ErrorReason, SandboxState, TemplateState,
};

use super::scopes::await_listing;
use crate::assert::{Checked, Expect, ensure, ensure_eq};
use crate::sandbox::Sandbox;
use crate::worker::{Kind, Worker, a_minute_ago, by_id, new_id};

super::table::requirements! {
    "template.files" [Templates, Exec] OnWorker(files):
        "A sandbox made from a template has the files of the capture, as a copy of its own.";
    "template.independent" [Templates] OnWorker(independent):
        "A template outlives its sandbox, and sandboxes made from it outlive the template.";
    "template.missing" [Templates] OnWorker(missing):
        "A missing template is NOT_FOUND to get, GONE to destroy, and BAD_CONFIG to create from.";
    "template.not-after" [Templates] OnWorker(too_late):
        "After its not_after, a capture makes nothing and answers TOO_LATE.";
    "template.other-deployment" [Templates] OnWorker(other_deployment):
        "No call touches or lists a template of another deployment.";
    "template.paged" [Templates, List] OnWorker(paged):
        "The pages of ListTemplates hold each template once.";
}

/// Captures `sandbox`, and waits until the template is ready.
async fn capture(sandbox: &Sandbox) -> Checked<pb::Ref> {
    let worker = &sandbox.worker;
    let request = worker.capture_request(&sandbox.reference);
    let id = request.template_id.clone();
    let begun = worker.capture(request).await.succeeds("CaptureTemplate")?;
    ensure_eq("the template's id", &begun.id, &id)?;
    let has_settled = async || {
        let found = worker.get_template(&by_id(&id)).await.succeeds("GetTemplate")?;
        ensure(found.state() != TemplateState::Capturing, "the capture to end", &found)?;
        Ok(found)
    };
    let found = worker.eventually(has_settled).await?;
    ensure(found.state() == TemplateState::Ready, "a READY template", &found)?;
    Ok(pb::Ref { id, handle: found.handle })
}

fn from_template(worker: &Worker, template: &pb::Ref) -> pb::CreateRequest {
    pb::CreateRequest { template: Some(template.clone()), ..worker.create_request() }
}

/// A backend may stop a sandbox to capture it. The core then starts it again.
async fn start_again(sandbox: &Sandbox) -> Checked {
    if sandbox.worker.can(Capability::Start) {
        sandbox.worker.start(&sandbox.reference).await.succeeds("Start after a capture")?;
    }
    Ok(())
}

async fn files(worker: &Worker) -> Checked {
    let source = Sandbox::new(worker).await?;
    source
        .sh("mkdir bin; echo 'echo captured' > bin/tool; chmod +x bin/tool; ln -s bin/tool link")
        .await?;
    let template = capture(&source).await?;
    start_again(&source).await?;
    source.sh("echo 'echo changed in the source' > bin/tool").await?;
    for _ in 0..2 {
        let copy = Sandbox::from_request(worker, from_template(worker, &template)).await?;
        ensure_eq("a tool's output", copy.sh("sh -c ./link 2>&1 || true").await?, "captured\n")?;
        copy.sh("echo 'echo changed in a copy' > bin/tool").await?;
    }
    Ok(())
}

async fn independent(worker: &Worker) -> Checked {
    let source = Sandbox::new(worker).await?;
    let template = capture(&source).await?;
    worker.destroy(Kind::Sandbox, &source.reference).await?;
    let copy = Sandbox::from_request(worker, from_template(worker, &template)).await?;
    worker.destroy(Kind::Template, &by_id(&template.id)).await?;
    let found = worker.get_template(&template).await;
    found.fails_with("GetTemplate after GONE", ErrorReason::NotFound)?;
    worker.destroy(Kind::Template, &template).await?;
    copy.ensure_state("after its template has gone", SandboxState::Running).await
}

async fn missing(worker: &Worker) -> Checked {
    let unknown = by_id(&new_id());
    worker.ensure_absent(Kind::Template, &unknown.id, "of an unknown template").await?;
    worker.destroy(Kind::Template, &unknown).await?;
    worker
        .create(from_template(worker, &unknown))
        .await
        .fails_with("Create", ErrorReason::BadConfig)
}

async fn too_late(worker: &Worker) -> Checked {
    let mut request = worker.capture_request(&Sandbox::new(worker).await?.reference);
    request.not_after = Some(a_minute_ago().into());
    worker.capture(request.clone()).await.fails_with("CaptureTemplate", ErrorReason::TooLate)?;
    worker.ensure_absent(Kind::Template, &request.template_id, "after TOO_LATE").await
}

async fn other_deployment(worker: &Worker) -> Checked {
    let template = capture(&Sandbox::new(worker).await?).await?;
    let other = worker.as_another_deployment();
    let found = other.get_template(&template).await;
    found.fails_with("a stranger's GetTemplate", ErrorReason::NotFound)?;
    if worker.can(Capability::List) {
        let listed = other.list(Kind::Template, 0).await?;
        ensure(listed.is_empty(), "an empty listing for a new deployment", listed)?;
    }
    other.destroy(Kind::Template, &template).await?;
    let found =
        worker.get_template(&template).await.succeeds("GetTemplate after a stranger's destroy")?;
    ensure_eq("its state", found.state(), TemplateState::Ready)
}

async fn paged(worker: &Worker) -> Checked {
    let (source, mut ids) = (Sandbox::new(worker).await?, Vec::new());
    for _ in 0..2 {
        ids.push(capture(&source).await?.id);
        start_again(&source).await?;
    }
    ids.sort();
    await_listing(worker, Kind::Template, &ids).await?;
    ensure_eq("pages of 1", worker.list(Kind::Template, 1).await?, ids)
}
