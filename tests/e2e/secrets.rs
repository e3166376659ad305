//! Secrets: where they go, where they never go, and which version a cleanup uses.

use std::process::Command;

use leasehold_client::v1::*;
use leasehold_core::Keyring;

use crate::cleanup::LONG_COOLDOWN;
use crate::harness::{Deployment, Op, Outcome, Process, Simulated, until};

/// A provider that knows the keys `a1` and `a2` of one account and `b1` of another, and an
/// environment `keyed` that was made with `a1`.
async fn keyed(deployment: &Deployment, knows_account: bool) -> Simulated {
    let keys = [("a1", "A"), ("a2", "A"), ("b1", "B")]
        .map(|(key, account)| (format!("key-{key}"), account.into()));
    let sim = deployment
        .simulated_with("sim", |world| {
            (world.keys, world.knows_account) = (keys.into(), knows_account)
        })
        .await;
    deployment.set_secret("cloud", "key-a1").await;
    deployment.ok("env create keyed --provider sim --secret key=cloud").await;
    sim
}

/// Releases a lease, and returns the keys with which its destroy was tried.
async fn keys_tried(deployment: &Deployment, sim: &Simulated, lease: &Lease) -> Vec<String> {
    sim.world().calls.clear();
    deployment.cli(&format!("lease release {} --wait", lease.id)).await;
    sim.world()
        .calls
        .iter()
        .filter(|call| call.op == Op::Destroy)
        .map(|call| call.secrets["key"].clone())
        .collect()
}

#[tokio::test]
async fn a_cleanup_uses_the_newest_value_and_then_the_one_that_made_the_sandbox() {
    let deployment = Deployment::with(LONG_COOLDOWN).await;
    let sim = keyed(&deployment, true).await;
    let first = deployment.acquire("keyed").await;
    deployment.set_secret("cloud", "key-a2").await;
    sim.world().keys.remove("key-a1");
    let (second, third) = (deployment.acquire("keyed").await, deployment.acquire("keyed").await);
    assert_eq!(keys_tried(&deployment, &sim, &first).await, ["key-a2"]);

    deployment.set_secret("cloud", "key-b1").await;
    assert!(deployment.cli("env probe keyed").await.stdout.contains("ACCOUNT_MISMATCH"));
    assert_eq!(keys_tried(&deployment, &sim, &second).await, ["key-b1", "key-a2"]);
    assert_eq!(sim.ids(), [&*third.sandbox_id]);

    // With no key left that reaches the account, the other account's "not found" is not believed.
    sim.world().keys.remove("key-a2");
    assert_eq!(keys_tried(&deployment, &sim, &third).await, ["key-b1", "key-a2", "key-a1"]);
    assert_eq!(deployment.row(&third.sandbox_id).await.state(), ResourceState::PendingCleanup);
}

#[tokio::test]
async fn if_the_worker_cannot_know_its_account_only_the_pinned_keys_not_found_counts() {
    let deployment = Deployment::with(LONG_COOLDOWN).await;
    let sim = keyed(&deployment, false).await;
    let (first, second) = (deployment.acquire("keyed").await, deployment.acquire("keyed").await);
    deployment.set_secret("cloud", "key-b1").await;
    assert_eq!(keys_tried(&deployment, &sim, &first).await, ["key-b1", "key-a1"]);
    assert_eq!(sim.ids(), [&*second.sandbox_id]);

    sim.world().keys.remove("key-a1");
    keys_tried(&deployment, &sim, &second).await;
    assert_eq!(deployment.row(&second.sandbox_id).await.state(), ResourceState::PendingCleanup);
}

#[tokio::test]
async fn a_cleanup_reaches_its_sandbox_whatever_became_of_the_environment() {
    let deployment = Deployment::start().await;
    let (sim, elsewhere) =
        (keyed(&deployment, true).await, deployment.simulated("elsewhere").await);
    let old = deployment.acquire("keyed").await;
    deployment.fails("secret delete cloud", &["the environment keyed", "IN_USE"]).await;
    deployment.ok("env update keyed --provider elsewhere --reset secrets").await;
    deployment.ok("env delete sim").await;
    let new = deployment.acquire("keyed").await;

    for removal in ["secret delete cloud", "provider remove sim"] {
        deployment.fails(removal, &[&old.sandbox_id, "IN_USE"]).await;
    }
    assert_eq!(keys_tried(&deployment, &sim, &old).await, ["key-a1"]);
    assert_eq!((sim.ids(), elsewhere.ids()), (vec![], vec![new.sandbox_id]));
    deployment.fails("secret delete cloud", &["the inventory", "IN_USE"]).await;
}

#[tokio::test]
async fn secret_env_is_resolved_for_each_command_and_never_reaches_a_create_or_a_template() {
    let (deployment, local) = Deployment::with_local("").await;
    let lease = deployment.acquire("local").await.id;
    for (name, value) in [("one", "first-value\n"), ("two", "second value")] {
        deployment.set_secret(name, value).await;
    }
    deployment.ok("env update local --secret-env A=one --secret-env B=one").await;
    let echo = async |flags: &str| {
        deployment.ok(&format!("exec {lease} {flags} -- sh -c 'echo $A/$B'")).await
    };
    assert_eq!(echo("").await, "first-value/first-value");
    assert_eq!(echo("--secret-env A=two -e B=plain").await, "second value/plain");
    deployment.set_secret("one", "rotated-value").await;
    assert_eq!(echo("").await, "rotated-value/rotated-value");
    deployment
        .fails(&format!("exec {lease} --secret-env A=three -- true"), &["no secret three"])
        .await;

    deployment.ok(&format!("exec {lease} --detach -- sleep 300")).await;
    deployment.ok(&format!("template capture {lease}")).await;
    let mut grep = Command::new("grep");
    grep.args(["-r", "-D", "skip", "-e", "-value"]).arg(local.dir.path());
    assert_eq!(Outcome::of(grep, b"").await.code, Some(1), "a value is in the worker's files");

    let sim = deployment.simulated("sim").await;
    deployment.ok("env update sim --secret-env A=one").await;
    deployment.acquire("sim").await;
    assert!(sim.world().calls.iter().all(|call| call.secrets.is_empty()));
}

#[tokio::test]
async fn a_secret_is_in_no_log_event_error_argument_list_or_row() {
    let mut deployment = Deployment::with(LONG_COOLDOWN).await;
    deployment.cores[0].command.env("LEASEHOLD_LOG", "trace");
    deployment.crash_core().await;
    let (sim, local) = (keyed(&deployment, true).await, deployment.local().await);
    let mut shown = String::new();

    // The backend repeats a key that it refuses.
    let lease = deployment.acquire("keyed").await;
    sim.world().keys.clear();
    for line in [
        &format!("lease release {} --wait", lease.id),
        "lease acquire keyed",
        "env update keyed --provider sim",
    ] {
        let outcome = deployment.cli(line).await;
        assert!(outcome.stderr.contains("the key [redacted] is not valid"), "{outcome:?}");
        shown += &outcome.stderr;
    }
    Outcome::of(
        deployment.command("provider update sim --worker-token-file -"),
        b"key-of-the-worker",
    )
    .await
    .ok();
    deployment
        .fails("env update local --secret-env A=key-OF_Mistake", &["must be the name of a secret"])
        .await;

    let lease = deployment.acquire("local").await.id;
    let mut callers = Vec::new();
    for mode in ["", "--detach"] {
        let mut exec = deployment
            .command(&format!("exec {lease} {mode} --secret-env A=cloud -e B -- sleep 300"));
        exec.env("B", "key-in-the-clear");
        callers.push(Process::spawn(exec, deployment.path("caller.log")));
    }
    until("both run", async || crate::exec::sleepers(&deployment, &lease).await == 2).await;
    for process in std::fs::read_dir("/proc").unwrap().flatten() {
        shown += &std::fs::read_to_string(process.path().join("cmdline")).unwrap_or_default();
    }

    for line in [
        "events",
        "cleanup list",
        "status",
        "env probe keyed",
        "env list",
        "secret list",
        "provider list",
        "sandbox reconcile",
        &format!("execs {lease}"),
    ] {
        shown += &deployment.cli(&format!("{line} --json")).await.stdout;
    }
    let mut dump = Command::new(deployment.postgres.bin_dir().join("pg_dump"));
    dump.arg(deployment.postgres.url());
    shown += &(Outcome::of(dump, b"").await.ok()
        + &deployment.cores[0].log()
        + &local.worker.process.log());

    assert!(
        shown.contains("cleanup_attempts")
            && shown.contains("TRACE")
            && shown.contains("sleep\x00300")
    );
    for secret in [
        "key-a1",
        "key-in-the-clear",
        "key-of-the-worker",
        "key-OF_Mistake",
        &deployment.token,
        &deployment.encryption_key,
    ] {
        let in_hex: String = secret.bytes().map(|byte| format!("{byte:02x}")).collect();
        // Other tests pass these names on command lines of their own, but never these values.
        let leak = shown.lines().find(|line| line.contains(secret) || line.contains(&in_hex));
        assert_eq!(leak, None, "{secret}");
    }
}

#[tokio::test]
async fn the_encryption_key_can_be_rotated_and_a_wrong_one_stops_the_start() {
    let mut deployment = Deployment::start().await;
    let sim = keyed(&deployment, true).await;
    Outcome::of(deployment.command("provider update sim --worker-token-file -"), b"token")
        .await
        .ok();
    let lease = deployment.acquire("keyed").await;
    let (old, new) =
        (deployment.encryption_key.clone(), deployment.ok("secret generate-key").await);
    let start_with = async |deployment: &Deployment, keys: Option<&str>| {
        let mut serve = deployment.serve(1);
        match keys {
            Some(keys) => serve.env("LEASEHOLD_ENCRYPTION_KEY", keys),
            None => serve.env_remove("LEASEHOLD_ENCRYPTION_KEY"),
        };
        Outcome::of(serve, b"").await
    };
    for keys in [Some(&*new), None] {
        start_with(&deployment, keys).await.fails_with(&["fingerprint", "--encryption-key-file"]);
    }
    start_with(&deployment, Some("short")).await.fails_with(&["not 32 bytes", "generate-key"]);

    let file = deployment.path("keys");
    std::fs::write(&file, format!("{new}\r\n{old}\r\n")).unwrap();
    deployment.cores[0].command.env("LEASEHOLD_ENCRYPTION_KEY_FILE", &file);
    deployment.crash_core().await;
    assert_eq!(deployment.json("secret reencrypt").await["reencrypted"], "2");
    std::fs::write(&file, &new).unwrap();
    deployment.crash_core().await;
    assert_eq!(keys_tried(&deployment, &sim, &lease).await, ["key-a1"]);
    start_with(&deployment, Some(&format!("{old},{}", Keyring::generate_key())))
        .await
        .fails_with(&["fingerprint"]);
}

#[tokio::test]
async fn a_callers_key_can_use_neither_a_providers_credential_nor_a_closed_secret() {
    let deployment = Deployment::start().await;
    let _sim = deployment
        .simulated_with("sim", |world| world.keys = [("v".into(), "main".into())].into())
        .await;
    let _local = deployment.local().await;
    for name in ["cloud", "shut", "born-shut --close", "open"] {
        deployment.set_secret(name, "v").await;
    }
    deployment.ok("env update sim --secret key=cloud").await;
    deployment.ok("env update sim --reset secrets").await;
    deployment.ok("secret close shut").await;
    deployment.ok("secret open cloud").await;
    deployment.set_secret("shut", "v").await;
    deployment.ok("env update local --secret-env GIVEN=shut").await;

    let key = deployment.ok("key create --tenant default --role caller").await;
    let as_caller = async |secret: &str| {
        let mut run =
            deployment.command(&format!("run --secret-env K={secret} -- printenv K GIVEN"));
        run.env("LEASEHOLD_TOKEN", &key);
        crate::harness::Outcome::of(run, b"").await
    };
    as_caller("cloud").await.fails_with(&["PERMISSION_DENIED", "credential"]);
    for secret in ["shut", "born-shut"] {
        as_caller(secret).await.fails_with(&["PERMISSION_DENIED", "closed"]);
    }
    assert_eq!(as_caller("open").await.ok(), "v\nv");
    assert_eq!(deployment.ok("run --secret-env K=cloud -- printenv K").await, "v");
    deployment.ok("secret open shut").await;
    as_caller("shut").await.ok();
}
