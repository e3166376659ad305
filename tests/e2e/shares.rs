//! Shares, and the resume that they follow. `access::every_rpc` has what their tokens may call.

use leasehold_client::v1::*;
use leasehold_client::{Client, command};
use leasehold_proto::provider::v1::{ErrorReason as Refusal, SandboxState};

use crate::harness::backend::State;
use crate::harness::{Behavior, Deployment, Op, reason, request, until};

pub(crate) async fn share(client: &Client, lease: &Lease, is_open: bool) -> (Share, ShareTokens) {
    let request = CreateShareRequest {
        lease_id: lease.id.clone(),
        public_ports: is_open,
        resume_on_use: is_open,
    };
    let created = client.shares().create_share(request).await.unwrap().into_inner();
    (created.share.unwrap(), created.tokens.unwrap())
}

async fn open(client: &Client, share: &Share, token: &str) -> Result<String, tonic::Status> {
    let request = OpenShareRequest { name: share.name.clone(), resume: true };
    Ok(client.with_key(token).unwrap().shares().open_share(request).await?.into_inner().lease_id)
}

#[tokio::test]
async fn a_frozen_sandbox_is_resumed_as_it_was_with_its_processes_and_its_share() {
    let (mut deployment, _local) = Deployment::with_local("").await;
    let first =
        deployment.acquire("local --reuse-key k --holder h --label a=1 -e A=2 --egress none").await;
    let (share, tokens) = share(&deployment.client, &first, true).await;
    deployment.ok(&format!("exec {} --detach -i --id cat -- cat", first.id)).await;
    deployment.fails(&format!("lease resume {}", first.id), &["REUSE_KEY_BUSY"]).await;
    deployment.ok(&format!("lease release {} --keep=frozen --wait", first.id)).await;
    deployment.crash_core().await;

    let (one, other) = (deployment.client.clone(), deployment.add_core().await);
    let (id, same) =
        tokio::join!(open(&one, &share, &tokens.token), open(&other, &share, &tokens.port_token));
    let second = deployment.lease(&id.unwrap()).await;
    assert_eq!(
        [same.unwrap(), deployment.ok(&format!("lease resume {}", first.id)).await],
        [&*second.id; 2]
    );
    assert_eq!(
        (&second.holder, &second.labels, &second.settings),
        (&first.holder, &first.labels, &first.settings)
    );
    let guest = one.with_key(&tokens.token).unwrap();
    assert_eq!(guest.run(&second.id, command(["printenv", "A"])).await.unwrap().stdout, "2\n");
    assert!(deployment.ok(&format!("execs {}", second.id)).await.contains("RUNNING"));
    deployment.set_secret("theirs", "x").await;
    let with_secret =
        Command { secret_env: [("S".into(), "theirs".into())].into(), ..command(["true"]) };
    assert_eq!(
        guest.run(&second.id, with_secret).await.unwrap_err().reason(),
        Some(ErrorReason::PermissionDenied)
    );

    // Whoever takes it by its key is not its sharer.
    deployment.ok(&format!("lease release {} --keep=stopped", second.id)).await;
    deployment.acquire("local --reuse-key k").await;
    assert_eq!(reason(open(&one, &share, &tokens.token).await), ErrorReason::NotFound);
    assert!(!deployment.ok("events --json").await.contains(&share.name));
}

#[tokio::test]
async fn a_lease_from_the_pool_and_a_forks_child_can_be_shared_from_the_start() {
    let (deployment, _local) = Deployment::with_local("").await;
    deployment.ok("env update local --warm-pool 1").await;
    until("the pool is full", async || {
        !deployment.sandboxes(&[ResourceState::Idle]).await.is_empty()
    })
    .await;
    let (client, share) =
        (&deployment.client, Some(ShareOptions { public_ports: true, resume_on_use: false }));
    let acquired =
        client.leases().acquire_lease(AcquireLeaseRequest { share, ..request("local") }).await;
    let source = acquired.unwrap().into_inner().lease.unwrap();
    for share in [share, None] {
        let fork = ForkLeaseRequest { lease_id: source.id.clone(), share, ..Default::default() };
        client.leases().fork_lease(fork).await.unwrap();
    }
    let list = async || {
        client.shares().list_shares(ListSharesRequest::default()).await.unwrap().into_inner().shares
    };
    assert_eq!(list().await.len(), 2);
    for it in list().await {
        assert_eq!(
            open(client, &it, &format!("lhs-{}", it.name)).await.unwrap(),
            it.lease.unwrap().id
        );
    }
    deployment.release(&source).await;
    assert_eq!(list().await.len(), 1);
}

#[tokio::test]
async fn a_resume_never_makes_a_new_sandbox() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let plain = deployment.acquire("sim").await;
    let (destroyed, dead) = (
        deployment.acquire("sim --reuse-key a").await,
        deployment.acquire("sim --reuse-key b").await,
    );
    deployment
        .fails(&format!("lease release {} --keep=frozen", dead.id), &["CAPABILITY_UNSUPPORTED"])
        .await;
    deployment.ok(&format!("lease release {} {}", plain.id, destroyed.id)).await;
    deployment.ok(&format!("lease release {} --keep=stopped --wait", dead.id)).await;
    sim.set_state(&dead.sandbox_id, SandboxState::Unrecoverable, "its disk is lost");
    for (lease, why) in
        [(plain, "is not kept"), (destroyed, "is not kept"), (dead, "SANDBOX_UNRECOVERABLE")]
    {
        deployment.fails(&format!("lease resume {}", lease.id), &[why]).await;
    }
    sim.until_empty().await;
}

#[tokio::test]
async fn a_resume_outlasts_failures_and_the_pruning_of_leases() {
    let (mut deployment, sim) = Deployment::with_sim("--acquire-attempts 1").await;
    let (kept, plain) =
        (deployment.acquire("sim --reuse-key k").await, deployment.acquire("sim").await);
    deployment.ok(&format!("lease release {} --keep=stopped --wait", kept.id)).await;
    deployment.ok(&format!("lease release {}", plain.id)).await;
    deployment.cores[0].command.env("LEASEHOLD_RETENTION", "100ms");
    deployment.crash_core().await;
    let get = format!("lease get {}", plain.id);
    until("leases are pruned", async || deployment.cli(&get).await.code != Some(0)).await;

    sim.always(Op::Start, Behavior::Fail(Refusal::Transient));
    for _ in 0..2 {
        deployment.fails(&format!("lease resume {}", kept.id), &["scripted failure"]).await;
    }
    sim.always(Op::Start, Behavior::Normal);
    let resumed = deployment.ok(&format!("lease resume {}", kept.id)).await;
    assert_eq!(deployment.lease(&resumed).await.sandbox_id, kept.sandbox_id);
}

#[tokio::test]
async fn a_freeze_that_could_not_be_checked_and_cannot_be_done_becomes_a_stop() {
    let (mut deployment, mut sim) = Deployment::with_sim("").await;
    let lease = deployment.acquire("sim --reuse-key k").await;
    sim.worker.process.kill();
    deployment.crash_core().await;
    deployment.ok(&format!("lease release {} --keep=frozen", lease.id)).await;
    sim.worker.revive().await;
    deployment.until_row(&lease.sandbox_id, ResourceState::Idle).await;
    let state = sim.resource(&lease.sandbox_id).unwrap().state;
    assert_eq!(state, State::Sandbox(SandboxState::Stopped));
}

#[tokio::test]
async fn a_share_ends_with_its_sandbox_and_its_tokens_with_their_key() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let (client, key) = (&deployment.client, deployment.json("key create --role caller").await);
    let revoked = client.with_key(key["token"].as_str().unwrap()).unwrap();
    let mut shared = Vec::new();
    for flags in ["", "--reuse-key a", "--reuse-key b", ""] {
        let lease = deployment.acquire(&format!("sim {flags}")).await;
        shared.push((share(client, &lease, false).await, lease));
    }
    let ((private, tokens), lease) = &shared[0];
    let (again, theirs) = share(&revoked, lease, true).await;
    assert_eq!(
        (&again, open(client, private, &theirs.token).await.unwrap()),
        (private, lease.id.clone())
    );
    deployment.ok(&format!("key revoke {}", key["key"]["id"].as_str().unwrap())).await;
    for token in [theirs.token, format!("lhs-{}", private.name), format!("{}0", tokens.token)] {
        assert_eq!(reason(open(client, private, &token).await), ErrorReason::Unauthenticated);
    }
    open(client, private, &tokens.token).await.unwrap();

    deployment.ok(&format!("lease release {} {}", shared[0].1.id, shared[1].1.id)).await;
    deployment.ok(&format!("share delete {}", shared[3].0.0.name)).await;
    let ((kept, tokens), lease) = &shared[2];
    deployment.ok(&format!("lease release {} --keep=stopped", lease.id)).await;
    assert_eq!(reason(open(client, kept, &tokens.token).await), ErrorReason::LeaseEnded);
    assert_eq!(deployment.json("share list").await["shares"].as_array().unwrap().len(), 1);
    deployment.ok(&format!("sandbox destroy {}", lease.sandbox_id)).await;
    until("none is left", async || !deployment.ok("share list").await.contains(&kept.name)).await;
}
