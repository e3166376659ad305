//! The counts of sandboxes that quotas and `status` read.

use sqlx::PgConnection;

use crate::cleanup::{LONG_COOLDOWN, failed_cleanup};
use crate::harness::{Deployment, until};

/// Each count that is not the number of its rows.
pub(crate) async fn miscounted(database: &mut PgConnection) -> Vec<String> {
    let query = "SELECT format('%s %s %s is miscounted by %s', tenant, kind, state, sum(count)) FROM (
            TABLE counted_resources
            UNION ALL SELECT coalesce(tenant, ''), coalesce(environment_id, '00000000-0000-0000-0000-000000000000'),
                provider, kind, state, -1 FROM resources WHERE state <> 'destroyed'
        ) both_ways GROUP BY tenant, environment_id, provider, kind, state HAVING sum(count) <> 0";
    sqlx::query_scalar(query).fetch_all(database).await.unwrap()
}

#[tokio::test]
async fn counts_follow_every_kind_of_change_and_can_be_made_right_again() {
    let (deployment, sim) = Deployment::with_sim(LONG_COOLDOWN).await;
    let mut database = deployment.database().await;
    let kept = deployment.acquire("sim --reuse-key k").await;
    deployment.ok(&format!("template capture {}", kept.id)).await;
    deployment.ok(&format!("lease release {} --keep=stopped --wait", kept.id)).await;
    let pending = failed_cleanup(&deployment, &sim, "sim").await;
    deployment.ok(&format!("cleanup abandon {} --reason why", pending.sandbox_id)).await;
    deployment.ok("env update sim --warm-pool 2").await;
    deployment.acquire("sim").await;
    assert_eq!(miscounted(&mut database).await, [""; 0]);

    let is_added_up = "SELECT NOT EXISTS (TABLE new_counts)";
    until("they are added up", async || {
        sqlx::query_scalar(is_added_up).fetch_one(&mut database).await.unwrap()
    })
    .await;
    assert_eq!(miscounted(&mut database).await, [""; 0]);

    let damage = "UPDATE resource_counts SET count = 7 WHERE state = 'abandoned'";
    sqlx::raw_sql(damage).execute(&mut database).await.unwrap();
    assert_eq!(miscounted(&mut database).await, ["default sandbox abandoned is miscounted by 6"]);
    sqlx::raw_sql("SELECT recount_resources()").execute(&mut database).await.unwrap();
    assert_eq!(deployment.json("status").await["providers"][0]["abandoned"], "1");
}
