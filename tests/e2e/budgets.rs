//! Budgets: their events and metric, and what they refuse.

use leasehold_client::v1::*;

use crate::harness::{Deployment, reason, request, until};

/// Adds to what the environment `sim` has cost today.
async fn spend(deployment: &Deployment, cost: f64) {
    let add = "INSERT INTO usage_totals VALUES ('', 'default', date_trunc('day', now(), 'UTC'), 'sim', '', 'leased', 1, 0, 0, $1)
        ON CONFLICT ON CONSTRAINT usage_totals_pkey DO UPDATE SET cost = usage_totals.cost + $1";
    sqlx::query(add).bind(cost).execute(&mut deployment.database().await).await.unwrap();
}

#[tokio::test]
async fn a_running_lease_spends_it_and_then_only_new_sandboxes_are_refused() {
    let (mut deployment, _sim) = Deployment::with_sim("").await;
    let other_replica = deployment.add_core().await;
    deployment.ok("env create free --provider sim").await;
    let kept = deployment.acquire("sim --reuse-key k").await;
    deployment.ok(&format!("lease release {} --keep=stopped --wait", kept.id)).await;
    let first = AcquireLeaseRequest { request_id: "first".into(), ..request("sim") };
    let lease = other_replica
        .leases()
        .acquire_lease(first.clone())
        .await
        .unwrap()
        .into_inner()
        .lease
        .unwrap();
    deployment.ok("budget set 0.5 --per month --env sim").await;
    deployment.ok("env update sim --price-per-hour 3600").await;
    deployment.until_prints("budget list", "REACHED").await;

    let refusal = leasehold_client::Error::from(
        other_replica.leases().acquire_lease(request("sim")).await.unwrap_err(),
    );
    assert_eq!(refusal.reason(), Some(ErrorReason::BudgetExceeded));
    assert_eq!(
        ["budget", "period"].map(|it| refusal.metadata(it).unwrap()),
        ["environment", "month"]
    );
    for line in [
        "lease acquire sim --queue 1h".into(),
        format!("fork {}", lease.id),
        format!("lease resume {}", kept.id),
    ] {
        deployment.fails(&line, &["BUDGET_EXCEEDED", "budget set"]).await;
    }
    assert_eq!(
        other_replica.leases().acquire_lease(first).await.unwrap().into_inner().lease.unwrap().id,
        lease.id
    );
    deployment.ok(&format!("lease renew {}", lease.id)).await;

    // Both pools are refilled in one go, so once the second is full, the first would have been.
    deployment.ok("env update sim --warm-pool 1").await;
    deployment.ok("env update free --warm-pool 1").await;
    until("the other pool is full", async || {
        deployment.sandboxes(&[ResourceState::Idle]).await.len() > 1
    })
    .await;
    assert_eq!(deployment.sandboxes(&[]).await.len(), 3);
    assert_eq!(deployment.lease(&lease.id).await.state(), LeaseState::Active);

    deployment.ok("budget set 1000000 --per month --env sim").await;
    until("the pool is refilled", async || {
        deployment.sandboxes(&[ResourceState::Idle]).await.len() == 3
    })
    .await;
    other_replica.leases().acquire_lease(request("sim")).await.unwrap();
}

#[tokio::test]
async fn each_threshold_writes_one_event_in_each_period() {
    let (mut deployment, _sim) = Deployment::with_sim("").await;
    deployment.add_core().await;
    let set = deployment.cli("budget set 10 --per day").await;
    assert!(set.stderr.contains("sim has no price") && set.stdout.contains("WITHIN"), "{set:?}");
    let events = async || {
        [
            deployment.events("budget_near").await.len(),
            deployment.events("budget_reached").await.len(),
        ]
    };
    for (cost, shown, expected) in [
        (7.0, "7.00", [0, 0]),
        (1.5, "NEAR", [1, 0]),
        (0.5, "9.00", [1, 0]),
        (1.0, "REACHED", [1, 1]),
    ] {
        spend(&deployment, cost).await;
        deployment.until_prints("budget list", shown).await;
        assert_eq!(events().await, expected, "{shown}");
    }
    deployment
        .fails("lease acquire sim", &["the tenant default has spent its budget of 10 for this day"])
        .await;

    let next_day =
        "UPDATE budgets SET counted_at = counted_at - interval '1 day', due_at = 'infinity';
        UPDATE usage_totals SET bucket = bucket - interval '24 hours'";
    deployment.cores.iter_mut().for_each(|it| it.kill());
    sqlx::raw_sql(next_day).execute(&mut deployment.database().await).await.unwrap();
    deployment.revive_core(0).await;
    deployment.acquire("sim").await;
    spend(&deployment, 10.0).await;
    deployment.ok("budget set 10 --per day").await;
    assert_eq!(deployment.events("budget_reached").await.len(), 2);
    deployment.ok("budget delete --per day").await;
    deployment.acquire("sim").await;
}

#[tokio::test]
async fn a_tenants_budget_is_the_operators_and_an_environments_goes_with_it() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    deployment.ok("budget set 5 --per day").await;
    let admin = deployment.client_of("default", "admin").await;
    let period = BudgetPeriod::Day.into();
    let own = SetBudgetRequest { period, amount: 9.0, ..Default::default() };
    assert_eq!(reason(admin.usage().set_budget(own.clone()).await), ErrorReason::PermissionDenied);
    let delete = DeleteBudgetRequest { period, ..Default::default() };
    assert_eq!(reason(admin.usage().delete_budget(delete).await), ErrorReason::PermissionDenied);
    admin.usage().set_budget(SetBudgetRequest { environment: "sim".into(), ..own }).await.unwrap();

    let first = deployment.json("budget list --limit 1").await;
    let rest = deployment.ok(&format!("budget list --page-token {}", first["nextPageToken"])).await;
    assert!(rest.contains("sim") && rest.lines().count() == 2, "{rest}");
    for (flags, problem) in [
        ("0 --per day", "more than zero"),
        ("NaN --per day", "amount must be"),
        ("1 --per day --env typo", "no environment"),
    ] {
        deployment.fails(&format!("budget set {flags}"), &[problem]).await;
    }
    deployment.fails("budget delete --per month", &["no budget for a month"]).await;
    deployment.ok("env delete sim").await;
    assert_eq!(deployment.json("budget list").await["budgets"].as_array().unwrap().len(), 1);
}
