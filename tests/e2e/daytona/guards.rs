//! Which key goes where, and which account a call reaches. Every address is a fake of the test's own.

use leasehold_proto::provider::v1::ErrorReason::*;
use serde_json::json;

use super::fake::{Effect, Fake, KEY, ORGANIZATION, RIGHTS};
use super::rig::{Rig, fails, worker_command};
use crate::harness::{Deployment, Outcome, scratch};

const OWN_KEY: &str = "dtn_the_key_of_a_tenant";

#[tokio::test]
async fn a_config_reaches_only_an_allowed_api_and_never_with_the_workers_key() {
    let (allowed, other) = (Fake::start().await, Fake::start().await);
    allowed.world().add_key(OWN_KEY, "tenant", RIGHTS);
    let flags = format!("--allow-api-url {}/", allowed.url());
    let mut rig = Rig::before(Fake::start().await, &flags).await;
    assert_eq!(rig.scope.account, format!("{}#{ORGANIZATION}", rig.fake.url()));

    fails(rig.configure(json!({"api_url": allowed.url()})).await, Credentials, "has no key for");
    rig.use_key(&format!("{OWN_KEY}\n"));
    let refused = rig.configure(json!({"api_url": other.url()})).await.unwrap().violations;
    assert!(refused[0].field == "api_url" && refused[0].description.contains("--allow-api-url"));
    // Nor does a config that was never validated.
    let config = json!({"api_url": other.url()}).as_object().unwrap().clone();
    rig.scope.config = Some(leasehold_transport::json::to_struct(config));
    fails(rig.create_with(rig.create_request()).await, BadConfig, "--allow-api-url");
    assert_eq!((allowed.world().traffic.len(), other.world().traffic.len()), (0, 0));

    rig.configure(json!({"api_url": allowed.url()})).await.unwrap();
    rig.create().await;
    assert_eq!((allowed.world().holds(), rig.fake.world().holds()), (1, 0));
    rig.scope.secrets = [("apikey".into(), OWN_KEY.into())].into();
    fails(rig.configure(json!({})).await, Credentials, "no secret \"apikey\"");
}

#[tokio::test]
async fn daytona_cannot_lead_the_key_elsewhere_or_flood_the_worker() {
    let (rig, other) = (Rig::start().await, Fake::start().await);
    let sandbox = rig.create().await;
    rig.fake.on("GET /api/sandbox/*", 3, Effect::Redirect(other.url()));
    fails(rig.get(&sandbox).await, Transient, "307");
    rig.fake.on("GET /api/sandbox/*", 1, Effect::Flood);
    fails(rig.get(&sandbox).await, Transient, "larger than");

    let elsewhere = format!("{}/toolbox", other.origin);
    rig.fake.world().toolbox_url.clone_from(&elsewhere);
    fails(rig.create_with(rig.create_request()).await, BadConfig, "--allow-toolbox");
    fails(rig.spawn(rig.script(&sandbox, ":"), vec![]).await, BadConfig, "--allow-toolbox");
    assert_eq!(other.world().traffic.len(), 0);

    let trusting =
        Rig::before(Fake::start().await, &format!("--allow-toolbox {}", other.origin)).await;
    trusting.fake.world().toolbox_url = elsewhere;
    // The other fake does not know the sandbox, but it was asked.
    fails(trusting.create_with(trusting.create_request()).await, Credentials, "401");
    assert_ne!(other.world().traffic.len(), 0);
}

#[tokio::test]
async fn a_key_of_another_organization_cannot_make_a_sandbox_look_gone() {
    for is_old in [false, true] {
        let fake = Fake::start().await;
        fake.world().is_old = is_old;
        fake.world().add_key(OWN_KEY, "other", RIGHTS);
        fake.world().add_key("dtn_rotated", ORGANIZATION, RIGHTS);
        fake.world().add("other", json!({}));
        let mut rig = Rig::before(fake, "").await;
        let sandbox = rig.create().await;
        // An old server names no organization, so the worker's own key stands for one.
        assert_eq!(rig.scope.account.contains("#key-"), is_old);
        if is_old {
            rig.use_key("dtn_rotated");
            fails(rig.destroy_once(&sandbox).await, AccountMismatch, "#key-");
            // As for an environment that brings its own key.
            rig.scope.account.clear();
        }

        rig.use_key(OWN_KEY);
        fails(rig.get(&sandbox).await, AccountMismatch, "other");
        fails(rig.destroy_once(&sandbox).await, AccountMismatch, "other");
        rig.use_key("dtn_revoked");
        let refusal = fails(rig.destroy_once(&sandbox).await, Credentials, "401");
        assert!(!refusal.message().contains("dtn_revoked"), "{}", refusal.message());
        rig.use_key("dtn_rotated");
        rig.destroy(&sandbox).await;
    }
}

#[tokio::test]
async fn a_key_that_cannot_delete_and_a_dangerous_config_make_no_environment() {
    let (rig, deployment) = tokio::join!(Rig::start(), Deployment::start());
    rig.fake.world().add_key(OWN_KEY, ORGANIZATION, &["write:sandboxes"]);
    deployment.register("daytona", &rig.worker.address).await;
    deployment.set_secret("mine", OWN_KEY).await;
    let create = "env create other --provider daytona";
    deployment.fails(&format!("{create} --secret api_key=mine"), &["delete:sandboxes"]).await;
    let with_config = deployment.command(&format!("{create} --config -"));
    Outcome::of(with_config, b"auto_delete_minutes: 0")
        .await
        .fails_with(&["auto_delete_minutes", "ephemeral"]);
    assert_eq!(rig.fake.count("POST /api/sandbox"), 0);
}

#[tokio::test]
async fn what_keeps_the_worker_from_starting_is_named() {
    let dir = scratch();
    std::fs::write(dir.path().join("two-words"), format!("Bearer {KEY}")).unwrap();
    for (flags, said) in [
        ("", "DAYTONA_API_URL"),
        ("--api-url daytona.invalid/api", "https://"),
        ("--api-url https://daytona.invalid", "end in /api"),
        ("--api-url http://daytona.invalid/api", "--allow-http"),
        ("--api-url https://me:hunter2@daytona.invalid/api", "cannot have a user"),
        (
            "--api-url https://daytona.invalid/api --allow-toolbox http://proxy.invalid",
            "--allow-toolbox",
        ),
        ("--api-url https://daytona.invalid/api --api-key-file missing", "cannot read"),
        ("--api-url https://daytona.invalid/api --api-key-file two-words", "one word"),
    ] {
        let mut worker = worker_command(dir.path());
        worker.arg(format!("--listen=unix://{}/socket", dir.path().display()));
        worker.args(flags.split_whitespace()).current_dir(dir.path());
        let outcome = Outcome::of(worker, b"").await;
        assert!(!outcome.stderr.contains("hunter2") && !outcome.stderr.contains(KEY));
        outcome.fails_with(&[said]);
    }
}
