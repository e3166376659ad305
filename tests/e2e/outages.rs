//! Times in which no replica can take a renewal. They must cost no holder its sandbox.

use std::time::{Duration, SystemTime};

use leasehold_client::command;
use leasehold_client::v1::*;
use rustix::process::Signal;

use crate::harness::{Deployment, time, until};

#[tokio::test]
async fn nothing_expires_while_the_only_replica_drains() {
    let (mut deployment, _local) =
        Deployment::with_local("--outage-threshold 1s --drain-timeout 8s").await;
    let busy = deployment.acquire("local").await;
    let _holds_up_the_drain =
        deployment.client.exec(&busy.id, command(["sleep", "300"]), None).await.unwrap();
    let lease = deployment.acquire("local --ttl 4s").await;
    let _renewal = deployment.client.keep_renewed(&lease);

    deployment.cores[0].signal(Signal::TERM);
    assert!(deployment.cores[0].exit().await.success());
    assert!(SystemTime::now() > time(lease.expire_time));
    deployment.revive_core(0).await;
    deployment.ok(&format!("lease renew {}", lease.id)).await;
}

/// Moves the deployment's past back, as if it had been away for an hour.
const AN_HOUR_PASSES: &str = "
    UPDATE leases SET created_at = created_at - interval '1 hour', expires_at = expires_at - interval '1 hour';
    UPDATE outages SET began_at = began_at - interval '1 hour', ended_at = ended_at - interval '1 hour';
    UPDATE deployment SET heartbeat_at = heartbeat_at - interval '1 hour'";

#[tokio::test]
async fn an_outage_touches_no_lease_before_it_is_due_and_spares_only_those_that_were_live() {
    let (mut deployment, _sim) = Deployment::with_sim("--outage-threshold 30m").await;
    let [lapsed, live, far] = [
        deployment.acquire("sim --ttl 10m").await,
        deployment.acquire("sim --ttl 10m").await,
        deployment.acquire("sim --ttl 5h").await,
    ];
    deployment.cores[0].kill();
    let mut database = deployment.database().await;
    let lapse = sqlx::query(
        "UPDATE leases SET expires_at = now() - interval '1 minute' WHERE id = $1::uuid",
    );
    lapse.bind(&lapsed.id).execute(&mut database).await.unwrap();
    sqlx::raw_sql(AN_HOUR_PASSES).execute(&mut database).await.unwrap();
    deployment.revive_core(0).await;

    assert_eq!(deployment.until_ended(&lapsed).await.end_reason(), EndReason::Expired);
    let live = deployment.lease(&live.id).await;
    assert!(live.state() == LeaseState::Active && time(live.expire_time) > SystemTime::now());
    let hour = Duration::from_secs(3600);
    assert_eq!(time(deployment.lease(&far.id).await.expire_time), time(far.expire_time) - hour);

    // Its grace is still to come, and a statement that does not know of that cannot end it.
    let expire = "UPDATE leases SET state = 'ended', end_reason = 'expired', ended_at = now() WHERE id = $1::uuid";
    assert_eq!(
        sqlx::query(expire).bind(&far.id).execute(&mut database).await.unwrap().rows_affected(),
        0
    );
    assert_eq!(deployment.events("outage_ended").await.len(), 1);
}

#[tokio::test]
async fn a_backlog_of_leases_after_an_outage_is_not_a_second_outage() {
    let count =
        std::env::var("LEASEHOLD_TEST_LEASES").map_or(5_000, |it| it.parse::<i32>().unwrap());
    let (mut deployment, _sim) = Deployment::with_sim("--outage-threshold 20s").await;
    let model = deployment.acquire("sim --ttl 10m").await;
    deployment.cores[0].kill();
    let mut database = deployment.database().await;
    let multiply = "WITH r AS (
            INSERT INTO resources SELECT (jsonb_populate_record(r, jsonb_build_object('id', id, 'lease_id', id))).*
            FROM (SELECT r, gen_random_uuid() AS id FROM resources r, generate_series(1, $1)) copies RETURNING id
        )
        INSERT INTO leases SELECT copy.* FROM leases l, r,
            jsonb_populate_record(l, jsonb_build_object('id', r.id, 'sandbox_id', r.id)) copy";
    sqlx::query(multiply).bind(count).execute(&mut database).await.unwrap();
    sqlx::raw_sql(AN_HOUR_PASSES).execute(&mut database).await.unwrap();
    deployment.revive_core(0).await;

    let brief = deployment.acquire("sim --ttl 1s").await;
    deployment.ok(&format!("lease renew {}", model.id)).await;
    deployment.until_ended(&brief).await;
    let graced = "SELECT count(*)::int FROM leases WHERE state = 'active' AND expires_at > now()";
    until("all have their fresh TTL", async || {
        sqlx::query_scalar::<_, i32>(graced).fetch_one(&mut database).await.unwrap() == count + 1
    })
    .await;
    assert_eq!(deployment.events("outage_ended").await.len(), 1);
}
