//! What sandboxes have used and cost. The crash test checks the totals against a backend's own record.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use leasehold_client::v1::*;
use leasehold_gateway::usage_amounts;
use leasehold_proto::provider::v1::Capability;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::cleanup::{LONG_COOLDOWN, failed_cleanup};
use crate::harness::{Deployment, time, until};

/// Seconds, CPU-seconds, GiB-seconds and cost: in all, and of leased, idle and owed time.
type Amounts = [[f64; 4]; 4];

pub(crate) async fn report(deployment: &Deployment, request: GetUsageRequest) -> GetUsageResponse {
    deployment.client.usage().get_usage(request).await.unwrap().into_inner()
}

async fn total(
    deployment: &Deployment,
    start: Option<SystemTime>,
    end: Option<SystemTime>,
) -> Amounts {
    let request = GetUsageRequest {
        start_time: start.map(Into::into),
        end_time: end.map(Into::into),
        ..Default::default()
    };
    usage_amounts(report(deployment, request).await.total)
}

async fn by(deployment: &Deployment, group_by: &str) -> GetUsageResponse {
    report(deployment, GetUsageRequest { group_by: group_by.into(), ..Default::default() }).await
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64]) {
    let is_close = |(a, b): (&f64, &f64)| (a - b).abs() < 2e-5 + 1e-12 * b.abs();
    assert!(
        found.len() == expected.len() && found.iter().zip(expected).all(is_close),
        "{found:?} is not {expected:?}"
    );
}

/// The seconds between a sandbox's changes of state, by the event log.
async fn stretches(deployment: &Deployment, sandbox: &str) -> Vec<f64> {
    let filter = Some(EventFilter { resource_id: sandbox.into(), ..Default::default() });
    let listed = deployment
        .client
        .events()
        .list_events(ListEventsRequest { filter, ..Default::default() })
        .await;
    let mut events = listed.unwrap().into_inner().events;
    events.retain(|it| it.r#type.starts_with("sandbox_"));
    let between = |pair: &[Event]| {
        time(pair[0].create_time).duration_since(time(pair[1].create_time)).unwrap().as_secs_f64()
    };
    events.windows(2).map(between).rev().collect()
}

async fn until_added_up(deployment: &Deployment) {
    let mut database = deployment.database().await;
    let is_empty = "SELECT NOT EXISTS (SELECT FROM new_usage)";
    until("the spans are added up", async || {
        sqlx::query_scalar(is_empty).fetch_one(&mut database).await.unwrap()
    })
    .await;
}

#[tokio::test]
async fn a_sandbox_counts_from_its_create_to_its_confirmed_end_and_its_totals_outlive_the_retention()
 {
    let mut deployment = Deployment::start().await;
    let limits = [Capability::CpuLimit, Capability::MemoryLimit];
    let _sim = deployment.simulated_with("sim", |world| world.capabilities.extend(limits)).await;
    deployment.ok("env update sim --cpu 1 --memory 1GiB --price-per-hour 3600 --price-per-cpu-hour 7200 --price-per-gib-hour 14400").await;
    let lease = deployment
        .acquire("sim --cpu 0.5 --memory 256MiB --reuse-key k --holder h --label team=a")
        .await;
    deployment.ok(&format!("lease release {} --keep=stopped --wait", lease.id)).await;
    deployment.ok(&format!("sandbox destroy {} --wait", lease.sandbox_id)).await;

    let [creating, leased, parking, stopped, owed] =
        stretches(&deployment, &lease.sandbox_id).await[..]
    else {
        panic!()
    };
    let running = |seconds: f64| [seconds, seconds / 2.0, seconds / 4.0, seconds * 3.0];
    let idle = [parking + stopped, parking / 2.0, parking / 4.0, parking * 3.0 + stopped];
    let expected = [running(creating + leased), idle, running(owed)];
    let check = async |deployment: &Deployment| {
        for (group_by, name) in
            [("tenant", ""), ("environment", "sim"), ("holder", "h"), ("label:team", "a")]
        {
            let GetUsageResponse { rows, rest, total, .. } = by(deployment, group_by).await;
            assert_eq!(
                (rows.len(), &*rows[0].tenant, &*rows[0].name, rest),
                (1, "default", name, None)
            );
            for usage in [rows[0].usage, total] {
                assert_close(usage_amounts(usage)[1..].as_flattened(), expected.as_flattened());
            }
        }
    };
    check(&deployment).await;

    deployment.cores[0].command.args(["--retention", "1ms"]);
    deployment.crash_core().await;
    let mut database = deployment.database().await;
    let is_pruned = "SELECT NOT EXISTS (SELECT FROM resources UNION ALL SELECT FROM usage_spans UNION ALL SELECT FROM new_usage)";
    until("all is pruned", async || {
        sqlx::query_scalar(is_pruned).fetch_one(&mut database).await.unwrap()
    })
    .await;
    check(&deployment).await;
    let since =
        deployment.cli(&format!("usage --by holder --since {}", lease.create_time.unwrap())).await;
    assert!(
        since.stderr.contains("only totals are kept") && since.stdout.contains("\nh "),
        "{since:?}"
    );
    let by_minute = deployment.cli("usage --by minute --since 1h").await;
    assert!(by_minute.stderr.contains("only totals are kept"), "{by_minute:?}");
}

#[tokio::test]
async fn what_runs_now_is_included_and_a_new_price_holds_only_from_its_change() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    deployment.ok("env update sim --price-per-hour 3600").await;
    let lease = deployment.acquire("sim").await;
    let before = SystemTime::now();
    let past = total(&deployment, None, Some(before)).await;
    let seconds = before.duration_since(time(lease.create_time)).unwrap().as_secs_f64();
    assert_close(&past[1], &[seconds, 0.0, 0.0, seconds]);

    deployment.ok("env update sim --price-per-hour 36000").await;
    let after = SystemTime::now();
    for is_released in [false, true] {
        if is_released {
            deployment.ok(&format!("lease release {} --wait", lease.id)).await;
            until_added_up(&deployment).await;
        }
        assert_close(
            total(&deployment, None, Some(before)).await.as_flattened(),
            past.as_flattened(),
        );
        let [seconds, _, _, cost] = total(&deployment, Some(after), None).await[0];
        assert!(seconds > 0.0);
        assert_close(&[cost], &[seconds * 10.0]);
    }
}

#[tokio::test]
async fn a_pool_is_idle_and_a_stuck_cleanup_is_owed_until_it_is_abandoned() {
    let (deployment, sim) = Deployment::with_sim(LONG_COOLDOWN).await;
    let stuck = failed_cleanup(&deployment, &sim, "sim").await;
    deployment.ok("env update sim --warm-pool 1").await;
    until("the pool is full", async || {
        !deployment.sandboxes(&[ResourceState::Idle]).await.is_empty()
    })
    .await;
    let counts = async || {
        let start = SystemTime::now() - Duration::from_nanos(1);
        let report = report(
            &deployment,
            GetUsageRequest { start_time: Some(start.into()), ..Default::default() },
        )
        .await;
        let length = time(report.end_time).duration_since(start).unwrap().as_secs_f64();
        usage_amounts(report.total).map(|[seconds, ..]| (seconds / length).round())
    };
    assert_eq!(counts().await, [2.0, 0.0, 1.0, 1.0]);
    deployment.ok(&format!("cleanup abandon {} --reason why", stuck.sandbox_id)).await;
    assert_eq!(counts().await, [1.0, 0.0, 1.0, 0.0]);
}

#[tokio::test]
async fn a_sandbox_that_was_thought_gone_was_owed_all_along() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let lease = deployment.acquire("sim").await;
    let survivor = sim.resource(&lease.sandbox_id).unwrap();
    deployment.ok(&format!("lease release {} --wait", lease.id)).await;
    sim.world().add(survivor);
    deployment.ok("sandbox reconcile").await;
    sim.until_empty().await;
    deployment.until_row(&lease.sandbox_id, ResourceState::Destroyed).await;
    let all = stretches(&deployment, &lease.sandbox_id).await;
    assert_eq!(all.len(), 5);
    assert_close(&[total(&deployment, None, None).await[3][0]], &[all[2..].iter().sum()]);
}

struct Span {
    tenant: &'static str,
    holder: Option<String>,
    team: Option<String>,
    phase: usize,
    cpu: f64,
    /// Seconds since 1970.
    during: (i64, i64),
}

#[tokio::test]
async fn any_period_and_grouping_gives_what_the_spans_add_up_to() {
    let (deployment, _sim) = Deployment::with_sim("--retention 3650days").await;
    deployment.ok("key create --tenant other --role caller").await;
    let (mut random, mut database) = (StdRng::seed_from_u64(1), deployment.database().await);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    let (first, change) = (now - 4 * 86_400, now - 2 * 86_400 + 17);
    let prices = "WITH old AS (UPDATE prices SET until = to_timestamp($1), per_hour = 3600 RETURNING environment_id)
        INSERT INTO prices SELECT environment_id, to_timestamp($1), 'infinity', 0, 7200 FROM old";
    sqlx::query(prices).bind(change).execute(&mut database).await.unwrap();

    let mut spans = Vec::new();
    let mut add = async |random: &mut StdRng, spans: &mut Vec<Span>| {
        let (began, longest) =
            (random.random_range(first..now), [60, 7200, 200_000][random.random_range(0..3)]);
        let mut name = || random.random_bool(0.8).then(|| random.random_range(0..4).to_string());
        let (holder, team, tenant) = (name(), name(), name().map_or("other", |_| "default"));
        let during = (began, now.min(began + random.random_range(1..longest)));
        let it = Span {
            tenant,
            holder,
            team,
            phase: random.random_range(0..3),
            cpu: random.random_range(0..3).into(),
            during,
        };
        let insert = "INSERT INTO new_usage (sandbox_id, tenant, environment, environment_id, holder, labels, phase, cpu, gib, began_at, ended_at)
            SELECT gen_random_uuid(), $1, 'sim', id, $2, jsonb_strip_nulls(jsonb_build_object('team', $3::text)),
                (enum_range(NULL::usage_phase))[$4 + 1], $5, 1, to_timestamp($6), to_timestamp($7) FROM environments";
        let query = sqlx::query(insert)
            .bind(it.tenant)
            .bind(&it.holder)
            .bind(&it.team)
            .bind(it.phase as i32);
        query.bind(it.cpu).bind(during.0).bind(during.1).execute(&mut database).await.unwrap();
        spans.push(it);
    };
    for _ in 0..200 {
        add(&mut random, &mut spans).await;
    }
    until_added_up(&deployment).await;
    // These stay new, as they would just after their end.
    let mut lock = deployment.database().await;
    sqlx::query("SELECT pg_advisory_lock(hashtextextended('usage', 0))")
        .execute(&mut lock)
        .await
        .unwrap();
    for _ in 0..100 {
        add(&mut random, &mut spans).await;
    }

    for round in 0..120 {
        let group_by = ["tenant", "holder", "label:team", "day", "hour", "minute"][round % 6];
        let step = [0, 0, 0, 86_400, 3600, 60][round % 6];
        let (start, longest) = (
            random.random_range(first..now),
            if step == 60 || round % 5 == 0 { 5000 } else { 300_000 },
        );
        let (end, tenant) =
            (start + random.random_range(1..longest), ["", "other"][usize::from(round % 7 == 0)]);
        let (mut groups, mut all) = (BTreeMap::<_, Amounts>::new(), Amounts::default());
        for span in spans.iter().filter(|it| ["", it.tenant].contains(&tenant)) {
            let (mut from, to) = (span.during.0.max(start), span.during.1.min(end));
            while from < to {
                let until =
                    to.min(from / 60 * 60 + 60).min(if from < change { change } else { to });
                let key = match group_by {
                    "tenant" => Some((span.tenant.to_owned(), String::new(), 0)),
                    "holder" => span.holder.clone().map(|it| (span.tenant.into(), it, 0)),
                    "label:team" => span.team.clone().map(|it| (span.tenant.into(), it, 0)),
                    _ => Some((String::new(), String::new(), from / step * step)),
                };
                let weights =
                    [1.0, span.cpu, 1.0, if from < change { 1.0 } else { 2.0 * span.cpu }];
                for amounts in
                    key.map(|it| groups.entry(it).or_default()).into_iter().chain([&mut all])
                {
                    for (row, column) in [0, 1 + span.phase]
                        .into_iter()
                        .flat_map(|row| (0..4).map(move |it| (row, it)))
                    {
                        amounts[row][column] += weights[column] * (until - from) as f64;
                    }
                }
                from = until;
            }
        }
        let [start_time, end_time] =
            [start, end].map(|seconds| Some(prost_types::Timestamp { seconds, nanos: 0 }));
        let request = GetUsageRequest {
            tenant: tenant.into(),
            start_time,
            end_time,
            group_by: group_by.into(),
            ..Default::default()
        };
        eprintln!("{request:?}");
        let report = report(&deployment, request).await;
        let key = |it: &UsageRow| {
            (it.tenant.clone(), it.name.clone(), it.start_time.map_or(0, |it| it.seconds))
        };
        let found =
            BTreeMap::from_iter(report.rows.iter().map(|it| (key(it), usage_amounts(it.usage))));
        assert_eq!(Vec::from_iter(found.keys()), Vec::from_iter(groups.keys()));
        found
            .values()
            .zip(groups.values())
            .for_each(|(a, b)| assert_close(a.as_flattened(), b.as_flattened()));
        assert_close(usage_amounts(report.total).as_flattened(), all.as_flattened());
        let grouped: f64 = groups.values().map(|it| it[0][0]).sum();
        assert_close(&[usage_amounts(report.rest)[0][0]], &[all[0][0] - grouped]);
    }
}

#[tokio::test]
async fn the_table_and_the_csv_keep_users_text_as_text_and_add_up_to_the_total() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    for flags in [r#"--holder '=HYPERLINK("x"),1'"#, "--holder 'a\nb\x1b[2J'", ""] {
        let lease = deployment.acquire(&format!("sim {flags}")).await;
        deployment.ok(&format!("lease release {} --wait", lease.id)).await;
    }
    let table = deployment.ok("usage --by holder --since 1h").await;
    assert!(
        table.contains(r"a\nb\u{1b}[2J")
            && table.contains("(the rest)")
            && table.lines().count() == 5,
        "{table}"
    );

    let text = deployment.ok("usage --by holder --csv").await;
    let rows = Vec::from_iter(
        csv::Reader::from_reader(text.as_bytes()).into_records().map(Result::unwrap),
    );
    let mut names = Vec::from_iter(rows.iter().map(|it| &it[1]));
    names.sort_unstable();
    assert_eq!(names, ["", "'=HYPERLINK(\"x\"),1", "a\nb\x1b[2J"]);
    let seconds: f64 = rows.iter().map(|it| it[2].parse::<f64>().unwrap()).sum();
    assert_close(&[seconds], &[total(&deployment, None, None).await[0][0]]);

    let cut = deployment.cli("usage --by holder --limit 1 --json").await;
    assert!(
        cut.stderr.contains("more groups") && cut.stdout.contains("\"truncated\": true"),
        "{cut:?}"
    );
    let labels = String::from_iter((0..64).map(|it| format!(" --label {it}=a")));
    let full = deployment.acquire(&format!("sim{labels}")).await;
    deployment.fails(&format!("fork {} --label more=a", full.id), &["more than 64"]).await;
    for (flags, problem) in [
        ("--by label:", "label:KEY"),
        ("--by minute", "at most a day"),
        ("--since 1h --until 2h", "before start_time"),
        ("--since soon", "2030-01-31"),
        ("--env typo", "no environment typo"),
    ] {
        deployment.fails(&format!("usage {flags}"), &[problem]).await;
    }
    deployment.ok("usage --since 2020-01-31 --until 2020-02-01T09:00:00+01:00").await;
    deployment.ok("usage --by env --since 2020-01 --until 2020-02-01T09:00").await;
    for price in ["-1", "NaN", "inf", "1e-300"] {
        deployment
            .fails(&format!("env update sim --price-per-hour={price}"), &["price_per_hour must be"])
            .await;
    }
}
