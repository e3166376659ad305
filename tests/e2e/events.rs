//! The event log, and the pruning of what is finished.

use leasehold_client::v1::*;
use sqlx::Executor;

use crate::cleanup::{LONG_COOLDOWN, failed_cleanup};
use crate::harness::{Deployment, Process, until};

#[tokio::test]
async fn a_leases_life_is_on_record_with_who_and_why() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let (lease, _other) = (deployment.acquire("sim").await, deployment.acquire("sim").await);
    deployment.ok(&format!("lease release {} --wait", lease.id)).await;

    let log = deployment.json(&format!("events --lease {}", lease.id)).await;
    let story = log["events"].as_array().unwrap().iter().rev();
    let story: Vec<_> =
        story.map(|it| (it["type"].as_str().unwrap(), it["actor"] != "system")).collect();
    let expected = [
        ("sandbox_creating", true),
        ("lease_acquiring", true),
        ("sandbox_leased", false),
        ("lease_active", false),
        ("lease_ended", true),
        ("sandbox_pending_cleanup", true),
        ("sandbox_destroyed", false),
    ];
    assert_eq!(story, expected);
    assert_eq!(
        deployment
            .ok("events --env sim --type lease_ended --type environment_created --since 1h")
            .await
            .lines()
            .count(),
        2
    );
    assert_eq!(deployment.ok("events --tenant other").await, "");
}

#[tokio::test]
async fn a_follower_gets_an_event_that_commits_after_a_later_one() {
    let mut deployment = Deployment::start().await;
    let replica = deployment.add_core().await;
    let mut follower =
        replica.events().follow_events(FollowEventsRequest::default()).await.unwrap().into_inner();
    let mut next = async || follower.message().await.unwrap().unwrap().event.unwrap();

    let mut slow = deployment.database().await;
    slow.execute("BEGIN; INSERT INTO new_events (type, actor) VALUES ('written_first', 'test')")
        .await
        .unwrap();
    deployment.set_secret("written-second", "x").await;
    let second = next().await;
    assert_eq!(second.subject, "written-second");
    slow.execute("COMMIT").await.unwrap();
    assert_eq!(next().await.r#type, "written_first");

    // So does one who comes back with the cursor.
    let resumed = Process::spawn(
        deployment.command(&format!("events --follow --after {}", second.cursor)),
        deployment.path("follow.log"),
    );
    until("it is printed", async || resumed.log().contains("written_first")).await;
    assert_eq!(resumed.log().lines().count(), 1);
    deployment.fails("events --follow --after 999999", &["after_cursor", "restored"]).await;
}

#[tokio::test]
async fn followers_on_two_replicas_get_every_event_once_and_in_one_order() {
    let mut deployment = Deployment::start().await;
    let clients = [deployment.client.clone(), deployment.add_core().await];
    let mut followers = Vec::new();
    for client in &clients {
        followers.push(
            client
                .events()
                .follow_events(FollowEventsRequest::default())
                .await
                .unwrap()
                .into_inner(),
        );
    }
    let write = futures::future::join_all((0..300).map(async |n| {
        let request =
            SetSecretRequest { name: format!("s{n}"), value: "x".into(), ..Default::default() };
        clients[n % 2].secrets().set_secret(request).await.unwrap();
    }));
    let read = futures::future::join_all(followers.iter_mut().map(async |follower| {
        let mut subjects = Vec::new();
        while subjects.len() < 300 {
            subjects.push(follower.message().await.unwrap().unwrap().event.unwrap().subject);
        }
        subjects
    }));
    let (_, seen) =
        tokio::time::timeout(crate::harness::WAIT_TIMEOUT, async { tokio::join!(write, read) })
            .await
            .unwrap();
    assert_eq!(seen[0], seen[1]);
    assert_eq!(seen[0].iter().collect::<std::collections::HashSet<_>>().len(), 300);
}

#[tokio::test]
async fn what_is_finished_is_pruned_and_nothing_else() {
    let (mut deployment, sim) = Deployment::with_sim(LONG_COOLDOWN).await;
    let live = deployment.acquire("sim").await;
    let pending = failed_cleanup(&deployment, &sim, "sim").await;
    let abandoned = failed_cleanup(&deployment, &sim, "sim").await;
    deployment.ok(&format!("cleanup abandon {} --reason gone", abandoned.sandbox_id)).await;
    deployment.ok("env create brief --provider sim").await;
    let (remembered, finished) =
        (deployment.acquire("sim --request-id r1").await, deployment.acquire("brief").await);
    deployment.ok(&format!("lease release {} --wait", remembered.id)).await;
    deployment.ok("env delete brief --revoke-leases").await;
    deployment.ok("env update sim --warm-pool 0").await;
    // More than one batch.
    let mut database = deployment.database().await;
    database.execute("INSERT INTO new_events (type, actor) SELECT 'filler', 'test' FROM generate_series(1, 1200)").await.unwrap();

    deployment.cores[0].command.env("LEASEHOLD_RETENTION", "100ms");
    deployment.crash_core().await;
    until("the log and the deleted environment are gone", async || {
        let left = "SELECT (SELECT count(*) FROM new_events) + (SELECT count(*) FROM events) + (SELECT count(*) FROM environments)";
        sqlx::query_scalar::<_, i64>(left).fetch_one(&mut database).await.unwrap() == 1
    })
    .await;
    deployment.fails(&format!("lease get {}", finished.id), &["NOT_FOUND"]).await;
    deployment.fails(&format!("sandbox get {}", finished.sandbox_id), &["NOT_FOUND"]).await;
    let left: Vec<_> = deployment.sandboxes(&[]).await.into_iter().map(|it| it.id).collect();
    assert_eq!(left, [abandoned.sandbox_id, pending.sandbox_id, live.sandbox_id]);
    deployment.fails("lease acquire sim --request-id r1", &["LEASE_ENDED"]).await;
}
