//! The settings of a sandbox, as the core resolves them: ceilings, pools, kept sandboxes and templates.

use leasehold_client::v1::ResourceState;
use leasehold_proto::provider::v1::Capability;

use crate::harness::{Deployment, Op, until};

impl Deployment {
    /// A field of a lease's sandbox's settings.
    async fn setting(&self, lease: &str, name: &str) -> String {
        let sandbox =
            self.json(&format!("sandbox get {}", self.lease(lease).await.sandbox_id)).await;
        sandbox["sandbox"]["settings"][name].as_str().unwrap_or_default().into()
    }

    async fn pooled(&self, count: usize) -> Vec<String> {
        let idle = async || self.sandboxes(&[ResourceState::Idle]).await;
        until("the pool is full", async || idle().await.len() == count).await;
        idle().await.into_iter().map(|it| it.id).collect()
    }
}

#[tokio::test]
async fn what_a_provider_does_not_enforce_is_refused_before_any_work() {
    let (deployment, sim) = Deployment::with_sim("").await;
    for (flag, capability) in [
        ("--image debian", "IMAGE"),
        ("--cpu 1", "CPU_LIMIT"),
        ("--memory 1GiB", "MEMORY_LIMIT"),
        ("--disk 1GiB", "DISK_LIMIT"),
        ("--egress none", "EGRESS"),
    ] {
        for command in ["lease acquire sim", "env update sim", "env create other --provider sim"] {
            deployment
                .fails(&format!("{command} {flag}"), &["CAPABILITY_UNSUPPORTED", capability])
                .await;
        }
    }
    for (flag, complaint) in [
        ("--memory 512", "at least 16MiB"),
        ("--disk lots", "such as 512MiB"),
        ("--cpu 1e9", "number of cores"),
        ("--egress https://pypi.org", "without a scheme"),
        ("--egress none,pypi.org", "`none`, `public`"),
        ("--egress ''", "`none`, `public`"),
        ("--image Debian", "such as debian:12"),
        ("-e 1A=b", "variable's name"),
    ] {
        deployment
            .fails(&format!("lease acquire sim {flag}"), &["INVALID_ARGUMENT", complaint])
            .await;
    }
    assert_eq!(sim.calls(Op::Create), 0);
}

#[tokio::test]
async fn a_worker_that_does_not_answer_with_a_setting_fails_the_acquire() {
    let deployment = Deployment::start().await;
    let sim =
        deployment.simulated_with("sim", |world| world.capabilities.push(Capability::Egress)).await;
    deployment.fails("lease acquire sim --egress none", &["did not enforce `egress`"]).await;
    assert_eq!(sim.calls(Op::Create), 1);
    until("its sandbox is destroyed", async || sim.world().resources.is_empty()).await;
}

#[tokio::test]
async fn an_acquire_may_ask_for_less_than_its_environment_and_never_for_more() {
    let (deployment, _local) = Deployment::with_local("").await;
    deployment.fails("lease acquire local --disk 11GiB", &["10GiB", "env update --disk"]).await;
    deployment
        .ok("env update local --memory 256M --egress *.a.org,b.org:443 --allow-image x.io/a:*")
        .await;
    for (flag, complaint) in [
        ("--memory 257MiB", "256MiB"),
        ("--egress public", "b.org:443,*.a.org"),
        ("--egress b.org", "goes beyond"),
        ("--image x.io/b", "not allowed here"),
    ] {
        deployment.fails(&format!("lease acquire local {flag}"), &[complaint]).await;
    }
    let lease = deployment.ok("lease acquire local --egress x.a.org:22").await;
    for (name, value) in [("egress", "x.a.org:22"), ("memory", "256MiB"), ("disk", "10GiB")] {
        assert_eq!(deployment.setting(&lease, name).await, value);
    }
    let probe = deployment.json("env probe local").await;
    assert_eq!(probe["settings"]["memory"], "256MiB");
    assert!(
        probe["enforcement"]["processes"].as_str().unwrap().starts_with("2048, by "),
        "{probe}"
    );
    deployment.ok("env update local --reset egress").await;
    deployment.ok("lease acquire local --egress public").await;
}

#[tokio::test]
async fn variables_of_the_command_win_over_the_leases_and_those_over_the_environments() {
    let (deployment, _local) = Deployment::with_local("").await;
    deployment.ok("env update local -e A=env -e B=env -e 'C=it is $HOME' -e D=env").await;
    let lease = deployment.ok("lease acquire local -e A=lease -e B=lease").await;
    deployment.ok("env update local -e A=env -e B=env -e 'C=it is $HOME' -e D=edited").await;
    let printed = deployment.ok(&format!("exec {lease} -e A=own -- printenv A B C D")).await;
    assert_eq!(printed, "own\nlease\nit is $HOME\nedited");
}

#[tokio::test]
async fn a_pool_serves_only_what_matches_and_gives_way_at_the_quota() {
    let (deployment, _local) = Deployment::with_local("").await;
    deployment.ok("env update local --warm-pool 2 --max-sandboxes 2 --memory 256MiB").await;
    let first = deployment.pooled(2).await;
    deployment.ok("env update local --memory 200MiB").await;
    for id in &first {
        deployment.until_row(id, ResourceState::Destroyed).await;
    }
    let pooled = deployment.pooled(2).await;

    let other = deployment.ok("lease acquire local --egress none").await;
    assert!(!pooled.contains(&deployment.lease(&other).await.sandbox_id));
    assert_eq!(deployment.setting(&other, "egress").await, "none");
    let same = deployment.ok("lease acquire local --memory 200M --egress public -e A=b").await;
    assert!(pooled.contains(&deployment.lease(&same).await.sandbox_id));
    deployment.fails("lease acquire local --egress none", &["QUOTA_EXCEEDED"]).await;
}

#[tokio::test]
async fn a_pool_of_a_workers_earlier_defaults_makes_way_at_the_quota() {
    let (deployment, mut local) = Deployment::with_local("").await;
    deployment.ok("env update local --warm-pool 1 --max-sandboxes 1").await;
    deployment.pooled(1).await;
    local.worker.process.kill();
    local.worker.process.command.arg("--max-disk=1GiB");
    local.worker.revive().await;
    let disk = async || deployment.cli("env probe local").await.stdout.contains(" 1GiB");
    until("the core knows the new default", disk).await;
    assert_eq!(
        deployment.setting(&deployment.ok("lease acquire local").await, "disk").await,
        "1GiB"
    );
}

#[tokio::test]
async fn another_environments_pool_gives_way_at_the_tenants_quota() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    deployment.ok("env create other --provider sim --warm-pool 2").await;
    deployment.pooled(2).await;
    deployment.ok("tenant quota default 2").await;
    deployment.ok("lease acquire sim").await;
    assert_eq!(deployment.sandboxes(&[ResourceState::Idle]).await.len(), 1);
}

#[tokio::test]
async fn a_kept_sandbox_is_neither_given_for_other_settings_nor_lost_to_them() {
    let (deployment, local) = Deployment::with_local("").await;
    let acquire = "lease acquire local --reuse-key k";
    let lease = deployment.ok(&format!("{acquire} --memory 128MiB")).await;
    deployment.ok(&format!("exec {lease} -- touch work")).await;
    deployment.ok(&format!("lease release {lease} --keep --wait")).await;
    deployment.fails(&format!("{acquire} --memory 64MiB"), &["WRONG_STATE", "memory 128MiB"]).await;
    deployment.ok("env update local --memory 100MiB").await;
    deployment.fails(acquire, &["WRONG_STATE", "than the environment's 100MiB"]).await;
    deployment.ok("env update local --reset memory").await;
    let lease = deployment.ok(acquire).await;
    deployment.ok(&format!("exec {lease} -- rm work")).await;
    deployment.ok(&format!("lease release {lease} --keep --wait")).await;

    // What takes a dead one's place is made as the acquire asked.
    std::fs::remove_dir(
        local.dir.sandbox(&deployment.lease(&lease).await.sandbox_id).join("workspace"),
    )
    .unwrap();
    let replaced = deployment.ok(&format!("{acquire} --egress a.org")).await;
    assert_ne!(deployment.lease(&replaced).await.replace_reason, "");
    assert_eq!(deployment.setting(&replaced, "egress").await, "a.org");
}

#[tokio::test]
async fn a_template_serves_the_environments_that_allow_it_and_stays_while_one_starts_from_it() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let _elsewhere = deployment.simulated("elsewhere").await;
    let source = deployment.ok("lease acquire sim").await;
    let template = deployment.ok(&format!("template capture {source}")).await;
    let from = |environment| format!("lease acquire {environment} --template {template}");
    assert_eq!(deployment.lease(&deployment.ok(&from("sim")).await).await.template_id, template);

    deployment.ok("env create other --provider sim").await;
    deployment.fails(&from("other"), &["NOT_FOUND"]).await;
    deployment.ok("env update elsewhere --allow-templates-of sim").await;
    deployment.fails(&from("elsewhere"), &["another provider or account"]).await;
    deployment
        .ok(&format!("env update other --allow-templates-of sim --template {template}"))
        .await;
    assert_eq!(
        deployment.lease(&deployment.ok("lease acquire other").await).await.template_id,
        template
    );

    deployment.fails(&format!("template delete {template}"), &["IN_USE", "other"]).await;
    let delete = "env delete sim --revoke-leases --destroy-sandboxes --destroy-templates";
    deployment.fails(delete, &["IN_USE", "nothing was touched"]).await;
    deployment.ok("env update other --reset template_id").await;
    deployment.ok(delete).await;
    deployment.fails(&from("other"), &["only one that is READY"]).await;
}
