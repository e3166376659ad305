//! Deleting an environment.

use leasehold_client::v1::*;
use leasehold_proto::provider::v1::ErrorReason as Refusal;
use sqlx::Executor;
use tonic_types::StatusExt;

use crate::cleanup::{LONG_COOLDOWN, failed_cleanup};
use crate::harness::{Behavior, Deployment, Op, until};

#[tokio::test]
async fn a_consented_delete_cuts_a_long_cooldown_short_and_touches_nothing_else() {
    let (deployment, sim) = Deployment::with_sim(LONG_COOLDOWN).await;
    deployment.ok("env create other --provider sim").await;
    let pending = failed_cleanup(&deployment, &sim, "sim").await.sandbox_id;
    let others = failed_cleanup(&deployment, &sim, "other").await.sandbox_id;
    let in_flight = deployment.acquire("sim").await;
    let gate = sim.gate(Op::Destroy, Behavior::HoldBefore);
    deployment.release(&in_flight).await;
    sim.until_calls(Op::Destroy, 4).await;

    deployment
        .fails("env delete sim", &["nothing was touched", "PENDING_SANDBOX_CLEANUP (2)"])
        .await;
    assert_eq!(sim.calls(Op::Destroy), 4);

    tokio::join!(deployment.ok("env delete sim --destroy-sandboxes --deadline 2m"), async {
        deployment.until_row(&pending, ResourceState::Destroyed).await;
        gate.open();
    });
    assert_eq!((sim.ids(), sim.calls(Op::Destroy)), (vec![others.clone()], 5));
    assert_eq!(deployment.row(&others).await.attempts, 1);
    let retried = deployment.events("cleanup_retried").await;
    assert_eq!(
        retried.iter().map(|it| (&*it.resource_id, &*it.reason)).collect::<Vec<_>>(),
        [(&*pending, "environment_deleted")]
    );
    deployment.fails("env get sim", &["NOT_FOUND"]).await;
    deployment.ok("env create sim --provider sim").await;
}

#[tokio::test]
async fn any_blocker_without_its_consent_refuses_the_delete_and_nothing_is_touched() {
    let (deployment, sim) = Deployment::with_sim(LONG_COOLDOWN).await;
    let pending = failed_cleanup(&deployment, &sim, "sim").await;
    let (leased, kept) =
        (deployment.acquire("sim").await, deployment.acquire("sim --reuse-key k").await);
    let template = deployment.ok(&format!("template capture {}", leased.id)).await;
    deployment.ok(&format!("lease release {} --keep --wait", kept.id)).await;
    deployment.ok("env update sim --protected --warm-pool 2").await;
    until("the pool is full", async || {
        deployment.sandboxes(&[ResourceState::Idle]).await.len() == 3
    })
    .await;

    let impact = deployment.json("env impact sim").await;
    let listed: Vec<_> = impact["blockers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["ids"][0].as_str().unwrap_or(""))
        .collect();
    assert_eq!(listed, ["", &leased.id, &kept.sandbox_id, &pending.sandbox_id, &template]);
    assert_eq!(impact["warmPoolSandboxes"], "2");

    let request = DeleteEnvironmentRequest { name: "sim".into(), ..Default::default() };
    let refusal = deployment.client.environments().delete_environment(request).await.unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::FailedPrecondition);
    assert_eq!(refusal.get_details_precondition_failure().unwrap().violations.len(), 5);

    let all = "--revoke-leases --destroy-sandboxes --destroy-templates";
    deployment.fails(&format!("env delete sim {all}"), &["[PROTECTED]"]).await;
    deployment.ok("env update sim --protected=false").await;
    let before = (deployment.ok("events --limit 1").await, sim.world().calls.len());
    for (missing, reason) in [
        ("--revoke-leases", "[ACTIVE_LEASES]"),
        ("--destroy-sandboxes", "[REUSABLE_SANDBOXES]"),
        ("--destroy-templates", "[TEMPLATES]"),
    ] {
        deployment.fails(&format!("env delete sim {}", all.replace(missing, "")), &[reason]).await;
    }
    assert_eq!((deployment.ok("events --limit 1").await, sim.world().calls.len()), before);

    deployment.ok(&format!("env delete sim {all}")).await;
    assert!(sim.ids().is_empty());
    assert_eq!(deployment.lease(&leased.id).await.end_reason(), EndReason::Revoked);
}

#[tokio::test]
async fn a_delete_that_cannot_finish_says_so_in_time_and_finishes_by_itself() {
    let (deployment, sim) = Deployment::with_sim("").await;
    deployment.acquire("sim").await;
    sim.always(Op::Destroy, Behavior::Fail(Refusal::Credentials));
    let delete = "env delete sim --revoke-leases --destroy-sandboxes --deadline 5s";
    deployment
        .fails(delete, &["is DELETING", "scripted failure", "[PENDING_SANDBOX_CLEANUP]"])
        .await;
    sim.always(Op::Destroy, Behavior::Stall);
    let again = deployment.cli("env delete sim --deadline 5s").await;
    again.fails_with(&["is DELETING", "[PENDING_SANDBOX_CLEANUP]"]);
    for refused in ["lease acquire sim", "env update sim --warm-pool 1"] {
        deployment.fails(refused, &["ENVIRONMENT_DELETING"]).await;
    }

    sim.always(Op::Destroy, Behavior::Normal);
    until("it goes by itself", async || deployment.events("environment_deleted").await.len() == 1)
        .await;
    assert!(sim.ids().is_empty());
}

#[tokio::test]
async fn an_acquire_cannot_commit_between_a_deletes_check_and_its_change() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let mut database = deployment.database().await;
    let (acquire, delete) = ("lease acquire sim", "env delete sim");
    for (first, second) in [(acquire, delete), (delete, acquire)] {
        // Each writes an event last, so with the log locked the first stops just short of its commit.
        database.execute("BEGIN; LOCK new_events IN SHARE MODE").await.unwrap();
        let (first_outcome, second_outcome, ()) = tokio::join!(
            deployment.cli(first),
            async {
                deployment.until_blocked(Some("revisions")).await;
                deployment.cli(second).await
            },
            async {
                deployment.until_blocked(None).await;
                database.execute("COMMIT").await.unwrap();
            },
        );
        let answer = first_outcome.ok();
        if first == acquire {
            second_outcome.fails_with(&["[ACTIVE_LEASES]"]);
            deployment.ok(&format!("lease release {answer} --wait")).await;
        } else {
            assert!(
                ["ENVIRONMENT_DELETING", "NOT_FOUND"]
                    .iter()
                    .any(|it| second_outcome.stderr.contains(it)),
                "{second_outcome:?}"
            );
        }
    }
    assert_eq!((sim.calls(Op::Create), sim.ids().len()), (1, 0));
}
