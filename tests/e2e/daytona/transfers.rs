//! Uploads and downloads that go wrong without an error.

use leasehold_proto::provider::v1::ErrorReason::Transient;
use leasehold_proto::provider::v1::*;
use sha2::Digest;
use tonic::Status;

use super::fake::Effect;
use super::rig::{Rig, fails, named};
use crate::harness::until;

fn place(rig: &Rig, sandbox: &Sandbox) -> Place {
    Place { scope: rig.scope(), sandbox: named(sandbox), ..Default::default() }
}

async fn pull(rig: &Rig, sandbox: &Sandbox) -> Result<Vec<u8>, Status> {
    let request = SyncOutRequest { place: Some(place(rig, sandbox)), paths: vec!["".into()] };
    let (mut parts, mut archive) = (rig.client().sync_out(request).await?.into_inner(), Vec::new());
    while let Some(sync_out_response::Part::Archive(bytes)) = parts.message().await?.unwrap().part {
        archive.extend(bytes);
    }
    Ok(archive)
}

async fn push(rig: &Rig, sandbox: &Sandbox, archive: &[u8]) -> Result<(), Status> {
    use sync_in_request::Part::*;
    let digest = sha2::Sha256::digest(archive).to_vec().into();
    let parts = [Start(place(rig, sandbox)), Archive(archive.to_vec().into()), Sha256(digest)];
    let requests = futures::stream::iter(parts.map(|part| SyncInRequest { part: Some(part) }));
    let mut answers = rig.client().sync_in(requests).await?.into_inner();
    while !matches!(
        answers.message().await?.unwrap().progress,
        Some(sync_in_response::Progress::Done(_))
    ) {}
    Ok(())
}

async fn await_tidy(rig: &Rig, sandbox: &Sandbox) {
    let tmp = rig.fake.world().sandbox(&sandbox.id).root.join("tmp");
    until("/tmp is empty", async || tmp.read_dir().unwrap().next().is_none()).await;
}

#[tokio::test]
async fn a_download_that_is_cut_short_or_refused_is_an_error() {
    let rig = Rig::start().await;
    let sandbox = rig.create().await;
    // Two names make tar write several archives, each of 10 KiB and whole by itself.
    rig.sh(&sandbox, "echo --DAYTONA-FILE-BOUNDARY-- > file; ln file twin").await;
    let whole = pull(&rig, &sandbox).await.unwrap();
    for cut in [0, 700, 10 << 10] {
        rig.fake.world().downloads_end_after = Some(cut);
        fails(pull(&rig, &sandbox).await, Transient, "size");
    }
    rig.fake.world().downloads_end_after = None;
    rig.fake.world().files_are_unreadable = true;
    fails(pull(&rig, &sandbox).await, ErrorReason::FileError, "403");
    rig.fake.world().files_are_unreadable = false;
    assert_eq!(pull(&rig, &sandbox).await.unwrap().len(), whole.len());
    await_tidy(&rig, &sandbox).await;
}

#[tokio::test]
async fn an_upload_that_did_not_arrive_changes_nothing() {
    let rig = Rig::start().await;
    let sandbox = rig.create().await;
    rig.sh(&sandbox, "echo pushed > file").await;
    let archive = pull(&rig, &sandbox).await.unwrap();
    rig.sh(&sandbox, "echo old > file").await;

    rig.fake.world().uploads_are_ignored = true;
    fails(push(&rig, &sandbox, &archive).await, Transient, "did not arrive whole");
    rig.fake.world().uploads_are_ignored = false;
    rig.fake.on("POST /toolbox/*/files/bulk-upload", 1, Effect::LoseReply);
    fails(push(&rig, &sandbox, &archive).await, Transient, "no answer");
    assert_eq!(rig.sh(&sandbox, "ls -A; cat file").await, "file\nold\n");
    push(&rig, &sandbox, &archive).await.unwrap();
    assert_eq!(rig.sh(&sandbox, "cat file").await, "pushed\n");
    await_tidy(&rig, &sandbox).await;
}
