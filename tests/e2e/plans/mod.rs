//! No statement reads more rows on a large database than its answer needs, whatever the planner
//! believes. A real core does all that it can do, and Postgres logs what each statement read.

mod log;

use std::collections::BTreeMap;

use leasehold_client::v1::*;
use leasehold_proto::provider::v1::Capability;
use sqlx::{AssertSqlSafe, PgConnection};

use self::log::Log;
use crate::cleanup::{LONG_COOLDOWN, failed_cleanup};
use crate::harness::{Behavior, Deployment, Op, Simulated, until};

/// A little over the largest batch, which is that of events.
const FEW_ROWS: u64 = 2100;

/// What the tables held when they were last analyzed.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Analyzed {
    Empty,
    NothingLive,
    AllLive,
    AsTheyAre,
}

async fn execute(database: &mut PgConnection, sql: impl Into<String>) {
    sqlx::raw_sql(AssertSqlSafe(sql.into())).execute(database).await.unwrap();
}

async fn check(analyzed: Analyzed, plans: &str, finished: u64, live: u64) {
    let mut deployment = Deployment::with(&format!(
        "{LONG_COOLDOWN} --poll-interval 200ms --orphan-grace 1h --preview-url http://*.test"
    ))
    .await;
    let simulated =
        async |name| deployment.simulated_with(name, |world| world.disable(Capability::Exec)).await;
    let (sim, other) = (simulated("sim").await, simulated("other").await);
    let model = deployment.acquire("sim --holder crowd --label team=crowd").await;
    deployment.ok(&format!("lease release {} --wait", model.id)).await;
    deployment.cores[0].kill();
    deployment
        .postgres
        .restart_with(&[&log::SETTINGS[..], &["autovacuum=off"]].concat())
        .await
        .unwrap();

    let mut database = deployment.database().await;
    execute(&mut database, include_str!("fill.sql")).await;
    let (add_finished, add_live) = (
        format!("SELECT pg_temp.add_finished({finished})"),
        format!("SELECT pg_temp.add_live({live})"),
    );
    let steps = match analyzed {
        Analyzed::Empty => ["ANALYZE", &add_finished, &add_live],
        Analyzed::NothingLive => [&add_finished, "VACUUM ANALYZE", &add_live],
        Analyzed::AllLive => [&add_live, "VACUUM ANALYZE", &add_finished],
        Analyzed::AsTheyAre => [&add_finished, &add_live, "VACUUM ANALYZE"],
    };
    for step in steps.into_iter().chain(["SELECT recount_resources()"]) {
        execute(&mut database, step).await;
    }
    execute(
        &mut database,
        format!("ALTER DATABASE postgres SET plan_cache_mode = force_{plans}_plan"),
    )
    .await;
    execute(&mut database, "ALTER DATABASE postgres SET auto_explain.log_min_duration = 0").await;
    // The lock keeps the core from analyzing them.
    let mut lock = deployment.database().await;
    execute(
        &mut lock,
        "BEGIN; LOCK leases, lease_labels, resources, events IN SHARE UPDATE EXCLUSIVE MODE",
    )
    .await;

    let mut log = Log::from_now(&deployment.postgres);
    deployment.cores[0].start();
    let backlog = "SELECT NOT EXISTS (SELECT FROM resources WHERE id IN (SELECT sandbox_id FROM leases WHERE expires_at < '2002-01-01')
        AND state <> 'destroyed') AND NOT EXISTS (SELECT FROM resources WHERE state_changed_at < '2002-01-01')";
    until("what was overdue is done", async || {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        sqlx::query_scalar(backlog).fetch_one(&mut database).await.unwrap()
    })
    .await;
    live_and_die(&deployment, &sim, &other).await;
    list_by_every_filter(&deployment, &model).await;
    let mut faults = log.over(FEW_ROWS);
    count(&deployment).await;
    // An index also has entries for rows that were live a moment ago.
    faults.append(&mut log.over(live * 3 / 2));
    report(&format!("analyzed {analyzed:?}, {plans} plans"), faults);

    // Those left out only keep a constraint.
    let named = "SELECT indexname::text FROM pg_indexes WHERE indexdef LIKE '%indexed_by%' AND indexname NOT LIKE 'one_lease%'
        AND tablename IN ('leases', 'resources', 'events')";
    let mut unused: Vec<String> = sqlx::query_scalar(named).fetch_all(&mut database).await.unwrap();
    assert!(!unused.is_empty());
    unused.retain(|index| !log.indexes.contains(index));
    assert!(unused.is_empty(), "nothing read {unused:?}");
}

fn report(case: &str, faults: BTreeMap<String, String>) {
    let lines = faults.iter().map(|(statement, scan)| format!("\n{scan} in:\n{statement:.1000}\n"));
    assert!(faults.is_empty(), "{case}:{}", lines.collect::<String>());
}

/// Every way into and out of the ledger, in the crowded environment and in a new one.
async fn live_and_die(deployment: &Deployment, sim: &Simulated, other: &Simulated) {
    let ok = async |line: String| deployment.ok(&line).await;
    deployment.set_secret("word", "x").await;
    deployment.ok("env create new --provider other --warm-pool 2 --max-sandboxes 50 --secret-env WORD=word").await;
    until("the pool is full", async || other.ids().len() == 2).await;
    for (environment, backend) in [("sim", sim), ("new", other)] {
        let acquire =
            async |flags: &str| deployment.acquire(&format!("{environment} {flags}")).await;
        let first =
            acquire(&format!("--reuse-key key --request-id {environment} --label a=b")).await;
        ok(format!("lease renew {}", first.id)).await;
        let template = ok(format!("template capture {}", first.id)).await;
        ok(format!("template delete {template}")).await;
        let child = ok(format!("fork {} --request-id {environment}", first.id)).await;
        ok(format!("url {child} 80")).await;
        ok(format!("url {child} --revoke")).await;
        ok(format!("lease release {child}")).await;
        ok(format!("lease release {} --keep=stopped", first.id)).await;
        let resumed = acquire("--reuse-key key").await;
        ok(format!("lease release {} --keep=running --reuse-key renamed", resumed.id)).await;
        ok(format!("sandbox destroy --env {environment} --reuse-key renamed")).await;
        acquire("--holder few").await;
        deployment.ok("lease release --holder few").await;
        deployment.until_ended(&acquire("--ttl 1s").await).await;

        let pending = failed_cleanup(deployment, backend, environment).await;
        ok(format!("cleanup get {}", pending.sandbox_id)).await;
        ok(format!("cleanup abandon {} --reason why", pending.sandbox_id)).await;
        ok(format!("cleanup retry {}", pending.sandbox_id)).await;
    }
    sim.always(Op::Create, Behavior::Fail(leasehold_proto::provider::v1::ErrorReason::BadConfig));
    deployment.fails("lease acquire sim", &["INVALID_CONFIG"]).await;

    let lost = deployment.acquire("new").await;
    other.world().resources.retain(|_, it| it.id != lost.sandbox_id);
    deployment.ok("sandbox reconcile --provider other --after-restore").await;
    assert_eq!(deployment.until_ended(&lost).await.end_reason(), EndReason::Lost);
    deployment.acquire("new").await;
    deployment.ok("env update new --warm-pool 1").await;
    deployment.ok("env delete new --revoke-leases --destroy-sandboxes").await;
    deployment.ok("env delete other").await;
    deployment.ok("sandbox reconcile --provider other").await;
    deployment.ok("secret delete word").await;
    for provider in ["sim", "other"] {
        deployment.fails(&format!("provider remove {provider}"), &["IN_USE"]).await;
    }
}

/// Each with a value that nearly all rows have, and one that few or none have.
async fn list_by_every_filter(deployment: &Deployment, model: &Lease) {
    for name in ["sim", "new"] {
        deployment.ok(&format!("env create {name} --provider sim --tenant small")).await;
    }
    let of_events = ["--type lease_ended", "--type cleanup_stuck", "--since 1ms", "--since 1h"]
        .map(String::from)
        .into_iter()
        .chain([format!("--lease {}", model.id), format!("--sandbox {}", model.sandbox_id)]);
    let of_events = Vec::from_iter(of_events);
    let of_leases = [
        "--holder crowd",
        "--holder few",
        "--label team=crowd",
        "--label a=b",
        "--label team=crowd --label z=z",
    ];
    let of_sandboxes = ["--provider sim", "--provider other", "--reuse-key renamed"];
    let lists: [(&str, &[&str]); 8] = [
        ("lease list", &of_leases),
        ("lease list --all", &of_leases),
        ("sandbox list", &of_sandboxes),
        ("sandbox list --state destroyed", &of_sandboxes),
        ("sandbox list --state abandoned", &of_sandboxes),
        ("cleanup list", &["--stuck", "--provider other"]),
        ("template list", &[]),
        ("events", &Vec::from_iter(of_events.iter().map(String::as_str))),
    ];
    for (list, filters) in lists {
        for filter in ["", "--env sim", "--env new"].iter().chain(filters) {
            for tenant in ["", "--tenant default", "--tenant small"] {
                deployment.ok(&format!("{list} {filter} {tenant} --limit 100")).await;
            }
        }
    }
}

/// What counts live rows must read them, and no others.
async fn count(deployment: &Deployment) {
    for line in [
        "status",
        "status --tenant default",
        "tenant list",
        "usage --since 1h --by label:team",
        "usage --tenant default",
        "env update sim --max-sandboxes 1",
        "cleanup retry --holder few",
        "cleanup retry --env new",
    ] {
        deployment.ok(line).await;
    }
    deployment.fails("lease acquire sim --queue 100ms", &["QUOTA_EXCEEDED"]).await;
    deployment.fails("env delete sim", &["ACTIVE_LEASES"]).await;
}

#[tokio::test]
async fn when_the_tables_were_empty_at_the_last_analysis() {
    check(Analyzed::Empty, "generic", 30_000, 15_000).await;
}

#[tokio::test]
async fn when_nothing_was_live_at_the_last_analysis() {
    check(Analyzed::NothingLive, "generic", 30_000, 15_000).await;
}

#[tokio::test]
async fn when_all_was_live_and_each_call_is_planned_anew() {
    check(Analyzed::AllLive, "custom", 30_000, 15_000).await;
}

#[tokio::test]
#[ignore = "takes many minutes"]
async fn at_full_size() {
    use Analyzed::*;
    for (analyzed, plans) in
        [(NothingLive, "generic"), (AllLive, "custom"), (Empty, "generic"), (AsTheyAre, "generic")]
    {
        check(analyzed, plans, 1_000_000, 200_000).await;
        println!("analyzed {analyzed:?}, {plans} plans: no scan is too long");
    }
}

#[tokio::test]
async fn a_table_that_has_doubled_is_analyzed_without_autovacuum() {
    let deployment = Deployment::start().await;
    deployment.postgres.restart_with(&["autovacuum=off"]).await.unwrap();
    let mut database = deployment.database().await;
    let grow = "INSERT INTO new_events (type, actor) SELECT 'filler', 'test' FROM generate_series(1, 5000)";
    execute(&mut database, grow).await;
    let is_analyzed = "SELECT EXISTS (SELECT FROM pg_stats WHERE tablename = 'events')";
    until("it is analyzed", async || {
        sqlx::query_scalar(is_analyzed).fetch_one(&mut database).await.unwrap()
    })
    .await;
}
