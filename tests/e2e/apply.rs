//! `leasehold apply`.

use serde_json::{Value, json};

use crate::harness::{Deployment, Local, Outcome};

impl Deployment {
    async fn apply(&self, text: &str, flags: &str) -> Outcome {
        let file = self.path("leasehold.yaml");
        std::fs::write(&file, text).unwrap();
        self.cli(&format!("apply {} {flags}", file.display())).await
    }

    /// All that `apply` can change.
    async fn applied(&self) -> [Value; 3] {
        [
            self.json("provider list").await,
            self.json("env list").await,
            self.json("tenant list").await,
        ]
    }
}

#[tokio::test]
async fn it_shows_what_differs_and_sets_that_and_no_more() {
    let deployment = Deployment::start().await;
    std::fs::write(deployment.path("worker.token"), "a-token-of-the-worker\n").unwrap();
    let local =
        Local::with(&["--token-file", deployment.path("worker.token").to_str().unwrap()]).await;
    let text = format!(
        "providers:
  here: {{endpoints: ['{}'], token_file: worker.token}}
quotas: {{search: 7}}
environments:
  small: {{provider: here, memory: 256M, default_ttl: 10m, egress: none, env: {{RETRIES: 3}}}}
  search/builds: {{provider: here, allowed_images: ['python:*']}}
",
        local.worker.address
    );
    let before = deployment.applied().await;
    let plan = deployment.apply(&text, "--dry-run").await.ok();
    for part in ["+ provider here", "max_sandboxes: 0 -> 7", "? environment search/builds"] {
        assert!(plan.contains(part), "no {part} in {plan}");
    }
    assert_eq!(deployment.applied().await, before);

    let done = deployment.apply(&text, "").await.ok();
    assert!(done.contains("+ environment default/small") && !done.contains("a-token"), "{done}");
    assert_eq!(deployment.ok("run --env small -- printenv RETRIES").await, "3");
    let lease = deployment.ok("lease acquire small").await;
    let template = deployment.ok(&format!("template capture {lease}")).await;
    deployment.ok(&format!("env update small --template {template}")).await;
    let before = deployment.applied().await;
    assert!(deployment.apply(&text, "").await.ok().ends_with("Nothing differs."));
    assert_eq!(deployment.applied().await, before);

    let edited = text.replace("memory: 256M, default_ttl: 10m", "memory: 128M");
    let plan: Value =
        serde_json::from_str(&deployment.apply(&edited, "--dry-run --json").await.ok()).unwrap();
    let expected = json!([{"field": "default_ttl", "from": "10m", "to": "15m"}, {"field": "memory", "from": "256MiB", "to": "128MiB"}]);
    assert_eq!(plan["changes"][1]["fields"], expected);
    assert_eq!(deployment.applied().await, before);
    deployment.apply(&edited, "").await.ok();
    let spec = &deployment.json("env get small").await["environment"]["spec"];
    assert_eq!(
        [&spec["memory"], &spec["defaultTtl"], &spec["templateId"]],
        ["128MiB", "900s", &template]
    );
}

#[tokio::test]
async fn it_deletes_only_with_consent_and_never_what_holds_work() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    deployment.ok("env create theirs --provider sim --tenant other").await;
    let (lease, text) = (deployment.acquire("sim").await, "environments: {new: {provider: sim}}");
    assert!(deployment.apply(text, "").await.ok().contains("default/sim is not in the file"));
    assert!(
        deployment
            .apply(text, "--prune --dry-run")
            .await
            .ok()
            .contains("- environment default/sim")
    );
    deployment
        .apply(text, "--prune")
        .await
        .fails_with(&["stopped at the environment default/sim", "lease"]);
    deployment.ok(&format!("lease release {} --wait", lease.id)).await;

    // An admin's key is enough for its own tenant.
    let token = deployment.ok("key create --tenant default --role admin").await;
    let mut as_admin = deployment.command("apply - --prune");
    as_admin.env("LEASEHOLD_TOKEN", token);
    assert_eq!(Outcome::of(as_admin, text.as_bytes()).await.ok(), "- environment default/sim");
    let names = deployment.ok("env list").await;
    assert!(
        names.contains("theirs") && names.contains("new") && !names.contains("\nsim"),
        "{names}"
    );
}

#[tokio::test]
async fn a_fault_anywhere_in_the_file_is_named_and_changes_nothing() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let before = deployment.applied().await;
    for (rest, said) in [
        ("enviroments: {}", "`environments`"),
        ("providers: {a: {endpoint: b}}", "providers.a.endpoint"),
        ("providers: {a: {endpoints: [b], token_file: missing}}", "missing"),
        ("environments: {a: {provider: sim, memroy: 1G}}", "no key \"memroy\""),
        ("environments: {a: {provider: sim, max_ttl: 15}}", "like 90s or 15m"),
        ("environments: {a: {provider: sim, env: {PYTHON: 3.10}}}", "PYTHON in quotes"),
        ("environments: {a: {provider: sim, warm_pool_size: many}}", "warm_pool_size"),
        ("environments: {a: {provider: sim, cpu: 2}}", "CPU_LIMIT"),
        ("environments: {/a: {provider: sim}}", "no tenant"),
        ("environments: {a: {provider: sim, egress: []}}", "write `none`"),
        ("environments: {a: {provider: sim, secret_env: {X: unset}}}", "no secret unset"),
        ("environments: {a: {provider: nowhere}}", "nowhere"),
        ("environments: {a: {provider: sim}, default/a: {provider: sim}}", "twice"),
    ] {
        deployment.apply(&format!("quotas: {{default: 5}}\n{rest}"), "").await.fails_with(&[said]);
    }
    deployment.apply("# nothing yet", "--prune").await.fails_with(&["is empty"]);
    assert_eq!(deployment.applied().await, before);
}
