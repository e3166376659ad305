//! What conformance cannot see: limits, late creates, a deadline with no worker, and a hostile sandbox.

use std::fs;
use std::time::{Duration, SystemTime};

use leasehold_proto::provider::v1::worker_service_client::WorkerServiceClient;
use leasehold_proto::provider::v1::*;
use tar::EntryType::Regular;
use tonic_types::StatusExt;

use super::Engine;
use crate::harness::plugin::{by_id, new_id};
use crate::harness::{dial, until};
use crate::machine::network::{CURL, refused};
use crate::machine::oci::{Image, digest, layer};

#[tokio::test]
#[ignore = "needs root, and what .ci/machine installs"]
async fn limits_hold_and_a_sandbox_cannot_widen_its_way_out() {
    let engine = Engine::start("docker").await;
    let (mut stack, machine) =
        (engine.stack("--max-processes 64 --allow-host-port 80").await, &engine.machine);
    let lease = stack.lease("--memory 64MiB --cpu 0.5 --reuse-key k").await;
    let id = stack.deployment.lease(&lease).await.sandbox_id;
    for (script, said) in [
        ("exec dd if=/dev/zero of=/dev/null bs=200M count=1", "ran out of memory"),
        (
            "perl -e 'for (1..100) { $p = fork; unless ($p) { sleep 1; exit !defined $p } }'",
            "ran out of processes",
        ),
        ("sleep 1.5; echo >/.leasehold/agent", "Read-only"),
    ] {
        stack.try_sh(&lease, script).await.fails_with(&[said]);
    }
    assert_eq!(stack.sh(&lease, "cat /sys/fs/cgroup/cpu/cpu.cfs_quota_us").await, "50000");
    assert_eq!(
        stack
            .sh(
                &lease,
                &format!(
                    "kill -STOP 1; kill 1; {CURL} localhost/hello https://web.example.test/hello"
                )
            )
            .await,
        "hellohello"
    );
    let found = engine.curl(&format!("containers/leasehold-{id}/json")).await.ok();
    assert!(
        found.contains(r#""leasehold.environment":"local""#)
            && found.contains(r#""leasehold.owner":"default""#),
        "{found}"
    );

    // It shares these files with its sidecar.
    let mislead = "echo nameserver 198.51.100.3 >/etc/resolv.conf; echo 198.51.100.3 web.example.test >>/etc/hosts";
    stack.sh(&lease, &format!("{mislead}; echo work >file")).await;
    // As an engine that shuts down does.
    for (container, how) in [(id.clone(), "kill"), (format!("{id}-egress"), "stop?t=10")] {
        engine.curl(&format!("containers/leasehold-{container}/{how} -X POST")).await.ok();
    }
    stack.deployment.ok(&format!("lease release {lease} --keep=running --wait")).await;
    let lease = stack.lease("--reuse-key k").await;
    assert!(stack.deployment.lease(&lease).await.recover_time.is_some());
    assert_eq!(
        stack.sh(&lease, "cat file; getent hosts web.example.test | cut -d' ' -f1").await,
        "work\n198.51.100.2"
    );
    refused(machine, &stack, &lease, &[("10.9.0.2/hello", "refused 10.9.0.2:80")]).await;

    let talk = "exec 3<>/dev/tcp/web.example.test/7; echo open >state; until [ -e go ]; do sleep 0.05; done
        echo still >&3; head -n 1 <&3";
    stack.deployment.ok(&format!("exec {lease} --detach --id talk -- bash -ec '{talk}'")).await;
    stack.sh(&lease, "until [ -s state ]; do sleep 0.05; done").await;
    stack.local.process.kill();
    stack.local.revive().await;
    until("the core reaches it", async || stack.try_sh(&lease, "touch go").await.code == Some(0))
        .await;
    assert_eq!(stack.deployment.ok(&format!("attach {lease} talk")).await, "still");
}

#[tokio::test]
#[ignore = "needs root, and what .ci/machine installs"]
async fn podman_keeps_its_proxy_to_itself_and_no_disk_limit_is_pretended() {
    let engine = Engine::start("podman").await;
    let stack = engine.stack("").await;
    stack.deployment.fails("lease acquire local --disk 1GiB", &["DISK_LIMIT"]).await;
    let lease = stack.lease("").await;
    assert!(!stack.sh(&lease, "env").await.contains("never-in-a-sandbox"));
    refused(&engine.machine, &stack, &lease, &[("10.9.0.2/hello", "refused 10.9.0.2:80")]).await;
    engine
        .stack("--max-disk 1GiB")
        .await
        .deployment
        .fails("lease acquire local", &["INVALID_CONFIG", "--max-disk"])
        .await;
}

#[tokio::test]
#[ignore = "needs root, and what .ci/machine installs"]
async fn an_image_comes_only_from_a_registry_that_grants_it() {
    let engine = Engine::start("docker").await;
    let (stack, machine) = (engine.stack("").await, &engine.machine);
    let acquire = |image: &str| format!("lease acquire local --image {image}");
    let (secret, image) = (layer(&[("secret", Regular, "private")]), "127.0.0.1:5000/a");
    let own = Image::new(std::slice::from_ref(&secret));
    stack.lease(&format!("--image {}", own.push(machine, "127.0.0.1:5000", "a").await)).await;
    let forged = own.publish(machine, "forged");
    fs::write(machine.path("www/oci").join(digest(&secret)), "anything").unwrap();
    stack.deployment.fails(&acquire(&forged), &["does not match its digest"]).await;

    let held = stack
        .deployment
        .sandboxes(&[leasehold_client::v1::ResourceState::Leased])
        .await
        .remove(0)
        .id;
    engine.curl(&format!("commit?container=leasehold-{held}\\&repo={image}-local -X POST -H Content-Type:application/json -d {{}}")).await.ok();
    stack.deployment.fails(&acquire(&format!("{image}-local")), &["has no image"]).await;
    Image::new(&[]).publish(machine, "latest");
    stack
        .deployment
        .fails(&acquire("registry.example.test/private-blobs"), &["may not pull from"])
        .await;
}

#[tokio::test]
#[ignore = "needs root, and what .ci/machine installs"]
async fn a_late_create_makes_nothing_and_a_deadline_needs_no_worker() {
    let engine = Engine::start("docker").await;
    let mut worker = engine.worker("").await;
    let mut client = WorkerServiceClient::new(dial(&worker.address));
    let scope = Some(Scope { deployment_id: new_id(), ..Default::default() });
    let request =
        || CreateRequest { scope: scope.clone(), sandbox_id: new_id(), ..Default::default() };
    let after = |seconds| SystemTime::now() + Duration::from_secs(seconds);

    let image = Image::new(&[layer(&[("slow", Regular, "x")])]).publish(&engine.machine, "slow");
    let hold = engine.machine.path("hold-blobs");
    fs::write(&hold, "").unwrap();
    let (not_after, settings) = (after(3), Some(Settings { image, ..Default::default() }));
    let late = CreateRequest { not_after: Some(not_after.into()), settings, ..request() };
    let go_on = async {
        until("it is too late", async || not_after.elapsed().is_ok()).await;
        fs::remove_file(&hold).unwrap();
    };
    let refusal = tokio::join!(client.create(late), go_on).0.unwrap_err();
    assert_eq!(refusal.get_details_error_info().unwrap().reason, "TOO_LATE", "{refusal}");
    assert_eq!(engine.leftovers().await, [""; 0]);

    // As if the engine had died while it removed the second container.
    let half = client.create(request()).await.unwrap().into_inner().sandbox.unwrap().id;
    for name in [half.clone(), format!("{half}-egress")] {
        engine.curl(&format!("containers/leasehold-{name}?force=1 -X DELETE")).await.ok();
    }
    client.destroy(DestroyRequest { scope: scope.clone(), sandbox: by_id(&half) }).await.unwrap();
    assert_eq!(engine.leftovers().await, [""; 0]);

    let first = client.create(request()).await.unwrap().into_inner().sandbox.unwrap();
    client
        .destroy(DestroyRequest { scope: scope.clone(), sandbox: by_id(&first.id) })
        .await
        .unwrap();
    let mortal = CreateRequest { hard_deadline: Some(after(20).into()), ..request() };
    let sandbox = by_id(&client.create(mortal).await.unwrap().into_inner().sandbox.unwrap().id);
    client.stop(StopRequest { scope, sandbox, freeze: true, not_after: None }).await.unwrap();
    worker.process.kill();
    until("both containers have ended", async || engine.curl("containers/json").await.ok() == "[]")
        .await;
    worker.revive().await;
    engine.until_empty().await;
}

#[tokio::test]
#[ignore = "needs root, and what .ci/machine installs"]
async fn an_image_without_a_tag_goes_after_the_settle_window() {
    for kind in ["docker", "podman"] {
        let engine = Engine::start(kind).await;
        let worker = engine.worker("").await;
        let mut client = WorkerServiceClient::new(dial(&worker.address));
        let (scope, id) = (Some(Scope { deployment_id: new_id(), ..Default::default() }), new_id());
        let request =
            CreateRequest { scope: scope.clone(), sandbox_id: id.clone(), ..Default::default() };
        client.create(request).await.unwrap();
        engine.curl(&format!("'commit?container=leasehold-{id}&pause=0' --json {{}}")).await.ok();
        client.destroy(DestroyRequest { scope, sandbox: by_id(&id) }).await.unwrap();
        assert_eq!(engine.leftovers().await.len(), 1);

        let _sweeper = engine.worker("--settle-window 1s").await;
        engine.until_empty().await;
    }
}

#[tokio::test]
#[ignore = "needs root, and what .ci/machine installs"]
async fn workers_that_share_a_podman_lose_no_tag() {
    let engine = Engine::start("podman").await;
    let stacks = [engine.stack("").await, engine.stack("").await, engine.stack("").await];
    stacks[0].lease("--holder all").await;
    futures::future::join_all(stacks.iter().cycle().take(9).map(|it| it.lease("--holder all")))
        .await;
    let images: serde_json::Value =
        serde_json::from_str(&engine.curl("images/json").await.ok()).unwrap();
    let tags = images.as_array().unwrap().iter().flat_map(|it| it["RepoTags"].as_array()).flatten();
    let own = tags.filter_map(|it| it.as_str()?.strip_prefix("localhost/leasehold-sandbox:"));
    assert_eq!(std::collections::HashSet::<_>::from_iter(own).len(), 10);
    for stack in &stacks {
        stack.deployment.ok("lease release --holder all").await;
    }
    engine.until_empty().await;
}
