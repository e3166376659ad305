//! Traces as a receiver gets them, and the log lines that point at them.

use serde_json::Value;

use super::receiver::{Receiver, attribute};
use crate::cleanup::{LONG_COOLDOWN, failed_cleanup};
use crate::harness::{Deployment, Outcome, until};

const TRACE: &str = "0af7651916cd43dd8448eb211c803100";
const SECRET: &str = "a-value-that-must-not-be-exported";
const CLI: &str = "leasehold-cli";
const CORE: &str = "leasehold-core";
const WORKER: &str = "renamed-worker";

fn trace_parent() -> String {
    format!("00-{TRACE}-00000000000000aa-01")
}

#[tokio::test(flavor = "multi_thread")]
async fn one_trace_runs_from_the_caller_to_the_worker_and_a_later_cleanup_links_back() {
    let (mut deployment, receiver) = (Deployment::start().await, Receiver::default());
    let (grpc, http) = (receiver.by_grpc().await, receiver.by_http().await);
    let mut local = deployment.local().await;
    local.worker.process.command.envs(http).env("OTEL_SERVICE_NAME", WORKER);
    local.worker.process.kill();
    local.worker.revive().await;
    deployment.cores[0].command.envs(grpc.clone());
    deployment.crash_core().await;
    let traced = async |deployment: &Deployment, line: &str, input: &str| {
        let mut command = deployment.command(line);
        command.envs(grpc.clone()).env("TRACEPARENT", trace_parent());
        Outcome::of(command, input.as_bytes()).await.ok()
    };

    let lease = traced(&deployment, "lease acquire local", "").await;
    let caller = receiver.span(CLI, "leasehold lease", |_| true).await;
    assert_eq!(caller.trace_id, u128::from_str_radix(TRACE, 16).unwrap().to_be_bytes());
    let acquire = receiver.child(&caller, CORE, "LeaseService/AcquireLease").await;
    assert_eq!(attribute(&acquire.attributes, "id").unwrap(), lease);
    assert_eq!(attribute(&acquire.attributes, "rpc.response.status_code").unwrap(), "OK");
    let create = receiver.child(&acquire, CORE, "create").await;
    receiver.child(&create, WORKER, "WorkerService/Create").await;

    traced(&deployment, "secret set word", SECRET).await;
    traced(
        &deployment,
        &format!("exec {lease} -e A={SECRET} --secret-env B=word -- echo {SECRET}"),
        "",
    )
    .await;
    let caller = receiver.span(CLI, "leasehold exec", |_| true).await;
    let exec = receiver.child(&caller, CORE, "ExecService/Exec").await;

    // Only the database can carry the link past a crash.
    deployment.crash_core().await;
    // The call that carried the command lasts for as long as the core keeps its connection.
    receiver.child(&exec, WORKER, "WorkerService/Exec").await;
    deployment.ok(&format!("lease release {lease} --wait")).await;
    let cleanup = receiver.span(CORE, "teardown", |_| true).await;
    assert_ne!(cleanup.trace_id, acquire.trace_id);
    assert_eq!(
        (&cleanup.links[0].trace_id, &cleanup.links[0].span_id),
        (&acquire.trace_id, &acquire.span_id)
    );
    receiver.child(&cleanup, WORKER, "WorkerService/Destroy").await;

    for (service, name) in [
        (CORE, "leasehold.sandboxes"),
        (CORE, "leasehold.teardown.attempts"),
        (WORKER, "leasehold.call.duration"),
    ] {
        let has_come = async || {
            receiver.metrics.lock().iter().any(|(from, it)| from == service && it.name == name)
        };
        until(&format!("{service} has sent {name}"), has_come).await;
    }
    assert!(!format!("{:?}{:?}", receiver.spans.lock(), receiver.metrics.lock()).contains(SECRET));
}

#[tokio::test]
async fn log_lines_carry_the_callers_trace_id_as_text_or_json_with_no_collector() {
    for format in ["json", "text"] {
        let flags =
            format!("{LONG_COOLDOWN} --log-format {format} --log warn,leasehold_telemetry=debug");
        let (deployment, sim) = Deployment::with_sim(&flags).await;
        let pending = failed_cleanup(&deployment, &sim, "sim").await;
        let mut status = deployment.command("status");
        status.env("TRACEPARENT", trace_parent());
        Outcome::of(status, b"").await.ok();
        until("the call is logged", async || deployment.cores[0].log().contains(TRACE)).await;

        let log = deployment.cores[0].log();
        let line = |words: &str| log.lines().find(|line| line.contains(words)).unwrap();
        let (call, failure) = (line(TRACE), line("cleanup failed"));
        if format == "text" {
            assert!(
                call.contains(&format!(" trace_id={TRACE}")) && call.contains("GetStatus"),
                "{call}"
            );
            assert!(failure.contains(&format!(" id={} ", pending.sandbox_id)), "{failure}");
            continue;
        }
        assert!(log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{log}");
        let [call, failure] =
            [call, failure].map(|line| serde_json::from_str::<Value>(line).unwrap());
        assert_eq!([&call["trace_id"], &call["code"]], [TRACE, "OK"]);
        assert_eq!(
            [&failure["level"], &failure["id"], &failure["provider"]],
            ["WARN", &pending.sandbox_id, "sim"]
        );
        assert_eq!(failure["trace_id"].as_str().unwrap().len(), 32);
    }
}

#[tokio::test]
async fn a_collector_that_hangs_or_a_variable_at_fault_stops_nothing() {
    let (mut deployment, _sim) = Deployment::with_sim("").await;
    let deaf = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint =
        ("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", deaf.local_addr().unwrap()));
    let faulty = ("OTEL_METRICS_EXPORTER", "zipkin".into());
    deployment.cores[0].command.envs([endpoint, faulty, ("OTEL_BSP_SCHEDULE_DELAY", "10".into())]);
    deployment.crash_core().await;
    deployment.ok("run --env sim -- true").await;
    assert!(deployment.cores[0].log().contains("OTEL_METRICS_EXPORTER must be"));
    deployment.cores[0].signal(rustix::process::Signal::TERM);
    assert!(deployment.cores[0].exit().await.success());
}
