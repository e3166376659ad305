//! What Prometheus and an operator see of a deployment in trouble, and the alerts and the dashboard on it.

use std::collections::BTreeSet;
use std::process::Command;

use leasehold_client::v1::*;
use leasehold_proto::provider::v1::ErrorReason as Refusal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{Behavior, Deployment, Op, Outcome, Process, Simulated, dial, until};

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/prometheus/alerts.yaml");

struct Unhealthy {
    deployment: Deployment,
    url: String,
    _workers: [Simulated; 2],
}

impl Unhealthy {
    /// The provider `sim` has a lease from its pool, a spent budget, a stuck cleanup and an orphan. `away` is down.
    async fn start() -> Self {
        let flags = "--metrics-listen 127.0.0.1:0 --gauge-interval 50ms --attempt-cap 2 --max-tenant-streams 3";
        let mut deployment = Deployment::with(flags).await;
        let url = deployment.cores[0].word_after("metrics are at").await;
        let (sim, mut away) =
            (deployment.simulated("sim").await, deployment.simulated("away").await);
        assert!(deployment.ok("status").await.starts_with("Nothing is leaking."));
        away.worker.process.kill();

        deployment.ok("env create pooled --provider sim --warm-pool 1").await;
        until("the pool is full", async || {
            !deployment.sandboxes(&[ResourceState::Idle]).await.is_empty()
        })
        .await;
        deployment.acquire("pooled").await;
        deployment.ok("env update pooled --price-per-hour 3600").await;
        deployment.ok("budget set 0.001 --per day --env pooled").await;
        let pending = deployment.acquire("sim").await;
        let mut orphan = sim.resource(&pending.sandbox_id).unwrap();
        orphan.id = uuid::Uuid::new_v4().to_string();
        sim.world().add(orphan);
        deployment.ok("sandbox reconcile --provider sim").await;
        sim.always(Op::Destroy, Behavior::Fail(Refusal::Credentials));
        deployment.release(&pending).await;

        let admin = deployment.client_of("crowd", "admin").await;
        let follow =
            |_| async { admin.events().follow_events(FollowEventsRequest::default()).await };
        futures::future::join_all((0..4).map(follow)).await;

        let unhealthy = Self { deployment, url, _workers: [sim, away] };
        unhealthy.until_line(r#"leasehold_teardown_stuck{provider="sim"} 1"#).await;
        unhealthy
    }

    async fn get(&self, path: &str) -> String {
        let address = self.url.split('/').nth(2).unwrap();
        let (mut socket, mut answer) =
            (tokio::net::TcpStream::connect(address).await.unwrap(), String::new());
        socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        socket.read_to_string(&mut answer).await.unwrap();
        assert!(answer.starts_with("HTTP/1.0 200"), "{answer}");
        answer.split_once("\r\n\r\n").unwrap().1.into()
    }

    async fn until_line(&self, line: &str) {
        until(line, async || self.get("/metrics").await.lines().any(|it| it == line)).await;
    }
}

#[tokio::test]
async fn the_metrics_show_what_is_wrong_and_no_caller_can_add_a_label() {
    let unhealthy = Unhealthy::start().await;
    for line in [
        r#"leasehold_sandboxes{provider="sim",state="leased"} 1"#,
        r#"leasehold_sandboxes{provider="sim",state="pending_cleanup"} 1"#,
        r#"leasehold_orphans{provider="sim"} 1"#,
        r#"leasehold_worker_ready{provider="sim"} 1"#,
        r#"leasehold_worker_ready{provider="away"} 0"#,
        r#"leasehold_teardown_oldest_age_seconds{provider="away"} 0"#,
        r#"leasehold_acquire_duration_seconds_count{origin="pool",provider="sim"} 1"#,
        r#"leasehold_acquire_duration_seconds_count{origin="created",provider="sim"} 1"#,
        r#"leasehold_call_duration_seconds_count{code="OK",method="leasehold.v1.LeaseService/AcquireLease"} 2"#,
        r#"leasehold_calls_shed_total{limit="--max-tenant-streams"} 1"#,
        r#"leasehold_budgets{state="reached"} 1"#,
        r#"leasehold_budgets{state="near"} 0"#,
        "leasehold_database_up 1",
    ] {
        unhealthy.until_line(line).await;
    }
    let age = r#"leasehold_teardown_oldest_age_seconds{provider="sim"} "#;
    until("the cleanup has an age", async || {
        unhealthy
            .get("/metrics")
            .await
            .lines()
            .any(|it| it.strip_prefix(age).is_some_and(|it| it != "0"))
    })
    .await;

    let mut grpc = tonic::client::Grpc::new(dial(&unhealthy.deployment.core_address(0)));
    grpc.ready().await.unwrap();
    let path = "/leasehold.v1.LeaseService/MadeUp".parse().unwrap();
    grpc.unary::<(), (), _>(tonic::Request::new(()), path, tonic_prost::ProstCodec::default())
        .await
        .unwrap_err();
    let scrape = unhealthy.get("/metrics").await;
    assert!(["MadeUp", "crowd", "pooled"].iter().all(|word| !scrape.contains(word)), "{scrape}");

    unhealthy.deployment.postgres.stop().await.unwrap();
    unhealthy.until_line("leasehold_database_up 0").await;
    assert!(!unhealthy.get("/metrics").await.contains("leasehold_teardown_stuck"));
    assert_eq!(unhealthy.get("/livez").await, "alive\n");
}

#[tokio::test]
async fn status_says_on_one_screen_what_leaks_and_why() {
    let unhealthy = Unhealthy::start().await;
    let status = unhealthy.deployment.ok("status").await;
    assert!(status.starts_with("Sandboxes may be leaking at: sim."), "{status}");
    for words in [
        "PROVIDER_CREDENTIALS",
        "cleanup list --provider sim",
        "sandbox orphans",
        "away: no worker",
    ] {
        assert!(status.contains(words), "{status}");
    }
    assert!(status.lines().map(|line| line.len() / 100 + 1).sum::<usize>() <= 24, "{status}");
}

#[tokio::test]
async fn the_alerts_and_the_docs_name_real_metrics_and_the_alerts_point_into_the_runbook() {
    let scrape = Unhealthy::start().await.get("/metrics").await;
    let read = |path: &str| {
        std::fs::read_to_string(std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path))
            .unwrap()
    };
    let names = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter(|it| it.starts_with("leasehold_")).map(Into::into).collect()
    };
    let (rules, runbook) = (read(RULES), read("docs/recovery.md").to_lowercase());
    assert!(names(&rules).is_subset(&names(&scrape)), "{:?}", names(&rules));
    for name in
        scrape.lines().filter_map(|it| it.strip_prefix("# TYPE leasehold_")?.split(' ').next())
    {
        assert!(
            read("docs/telemetry.md").contains(&format!("`leasehold_{name}`")),
            "{name} is not documented"
        );
    }

    let anchors: Vec<_> =
        rules.lines().filter_map(|it| it.split_once("runbook: docs/recovery.md#")).collect();
    assert_eq!(anchors.len(), rules.matches("- alert:").count());
    for (_, anchor) in anchors {
        let heading = format!("## {}", anchor.replace('-', " "));
        assert!(runbook.lines().any(|it| it.replace(',', "") == heading), "no section {anchor}");
    }
}

#[tokio::test]
#[ignore = "needs promtool on PATH"]
async fn the_scrape_and_the_alerts_pass_with_promtool() {
    let promtool = async |arguments: &[&str], input: &str| {
        let mut command = Command::new("promtool");
        command.args(arguments);
        Outcome::of(command, input.as_bytes()).await.ok()
    };
    promtool(&["check", "metrics"], &Unhealthy::start().await.get("/metrics").await).await;
    promtool(&["check", "rules", RULES], "").await;
    promtool(&["test", "rules", &RULES.replace(".yaml", ".test.yaml")], "").await;
}

#[tokio::test]
#[ignore = "needs prometheus and promtool on PATH"]
async fn every_query_of_the_dashboard_finds_series_in_a_real_prometheus_with_promtool() {
    let Unhealthy { deployment, url, .. } = &Unhealthy::start().await;
    let (mut gateway, address) =
        crate::gateway::gateway(deployment, "--metrics-listen 127.0.0.1:0").await;
    let mut visitor = tokio::net::TcpStream::connect(address).await.unwrap();
    visitor.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").await.unwrap();
    let gateway_url = gateway.word_after("metrics are at").await;
    let targets = [url, &gateway_url].map(|it| it.split('/').nth(2).unwrap());
    let config = serde_json::json!({"scrape_configs": [{"job_name": "all", "scrape_interval": "200ms", "static_configs": [{"targets": targets}]}]});
    std::fs::write(deployment.path("prometheus.yml"), config.to_string()).unwrap();
    let mut command = Command::new("prometheus");
    command.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=series",
        "--web.listen-address=127.0.0.1:0",
    ]);
    command.current_dir(deployment.dir.path());
    let mut prometheus = Process::spawn(command, deployment.path("prometheus.log"));
    let server = format!("http://{}", prometheus.word_after("\"Listening on\" address=").await);

    let dashboard: serde_json::Value =
        include_str!("../../../deploy/grafana/dashboard.json").parse().unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|it| it["targets"].as_array().unwrap());
    let mut queries = Vec::from_iter(targets.map(|it| it["expr"].as_str().unwrap().to_owned()));
    let variable = dashboard["templating"]["list"][1]["query"].as_str().unwrap();
    let (metric, label) = variable
        .strip_prefix("label_values(")
        .and_then(|it| it.strip_suffix(')')?.split_once(", "))
        .unwrap();
    queries.push(format!("{metric}{{{label}!=\"\"}}"));
    let ask = async |query: &str| {
        let mut promtool = Command::new("promtool");
        promtool.args([
            "query",
            "instant",
            &server,
            &query.replace("$__rate_interval", "1m").replace("$provider", ".*"),
        ]);
        Outcome::of(promtool, b"").await.stdout
    };
    for query in &queries {
        until(&format!("{query} has a series"), async || ask(query).await.contains("=>")).await;
    }
    // The first row says what is wrong here: a cleanup, its age, an orphan, a worker, not Postgres, and a budget.
    for (query, figure) in queries.iter().zip(["1 @", "", "1 @", "1 @", "0 @", "1 @"]) {
        until(&format!("{query} is {figure}"), async || {
            ask(query).await.contains(&format!("=> {figure}"))
        })
        .await;
    }
}
