//! A Postgres that is not the plain one: a standby, a copy, one behind a pooler, or one with other defaults.

use std::time::Duration;

use leasehold_client::Client;
use leasehold_client::v1::*;
use leasehold_postgres::Postgres;

use crate::harness::{
    Deployment, Link, Op, Outcome, Process, dial, reason, request, socket_of, until,
};

/// Starts one more replica, on another database.
async fn replica_on(deployment: &Deployment, number: usize, url: &str) -> (Process, Client) {
    let mut serve = deployment.serve(number);
    serve.env("DATABASE_URL", url);
    let core = Process::spawn(serve, deployment.path(&format!("core-{number}.log")));
    until("it answers", async || deployment.answers(number).await).await;
    (core, Client::new(deployment.core_address(number), &deployment.token).unwrap())
}

/// Restores a dump of the deployment's database at `url`.
async fn restore(deployment: &Deployment, url: &str) {
    let tool = |name: &str| std::process::Command::new(deployment.postgres.bin_dir().join(name));
    let (mut dump, mut restore) = (tool("pg_dump"), tool("pg_restore"));
    dump.args(["--format=custom", deployment.postgres.url()]);
    restore.args(["--no-owner", "--exit-on-error", "--dbname", url]);
    Outcome::of(restore, &Outcome::of(dump, b"").await.bytes).await.ok();
}

/// The URL of a new database that holds a dump of the deployment's.
async fn copy_of(deployment: &Deployment) -> String {
    sqlx::raw_sql("CREATE DATABASE copy").execute(&mut deployment.database().await).await.unwrap();
    let url = format!("{}&dbname=copy", deployment.postgres.url());
    restore(deployment, &url).await;
    url
}

#[tokio::test]
async fn writes_work_again_once_the_address_leads_from_a_standby_to_the_primary() {
    let (mut deployment, _sim) = Deployment::with_sim("").await;
    let (primary, standby) =
        (socket_of(&deployment.postgres), Postgres::throwaway().await.unwrap());
    restore(&deployment, standby.url()).await;
    standby.stop().await.unwrap();
    std::fs::write(standby.private_dirs()[0].join("cluster/data/standby.signal"), "").unwrap();
    standby.restart().await.unwrap();

    let link = Link::new(
        &deployment.dir.path().join(primary.file_name().unwrap()),
        primary.clone(),
        Duration::MAX,
    );
    let url = format!("{}&host={}", deployment.postgres.url(), deployment.dir.path().display());
    deployment.cores[0].command.env("DATABASE_URL", url);
    deployment.crash_core().await;
    let lease = deployment.acquire("sim").await;

    link.redirect(socket_of(&standby));
    link.cut();
    let renew = format!("lease renew {}", lease.id);
    for line in [&renew, "lease acquire sim"] {
        until("it meets the standby", async || {
            deployment.cli(line).await.stderr.contains("read-only")
        })
        .await;
    }
    link.redirect(primary);
    for line in [&renew, "lease acquire sim"] {
        until("it works in a row", async || {
            futures::future::join_all((0..5).map(|_| deployment.cli(line)))
                .await
                .iter()
                .all(|it| it.code == Some(0))
        })
        .await;
    }
}

#[tokio::test]
async fn renewals_expiry_and_cleanups_go_on_after_every_connection_has_gone_silent_for_good() {
    let (mut deployment, sim) = Deployment::with_sim("--database-connections 4").await;
    let far = socket_of(&deployment.postgres);
    let link = Link::new(&deployment.dir.path().join(far.file_name().unwrap()), far, Duration::MAX);
    let url = format!("{}&host={}", deployment.postgres.url(), deployment.dir.path().display());
    deployment.cores[0].command.env("DATABASE_URL", url);
    deployment.crash_core().await;
    let renew = format!("lease renew {} --ttl 1ms", deployment.acquire("sim").await.id);

    link.silence();
    until("a renewal works", async || deployment.cli(&renew).await.code == Some(0)).await;
    sim.until_empty().await;
}

#[tokio::test]
async fn a_quota_holds_whatever_isolation_the_database_defaults_to() {
    let mut deployment = Deployment::start().await;
    let mut database = deployment.database().await;
    let default = "ALTER DATABASE postgres SET default_transaction_isolation = 'repeatable read'";
    sqlx::raw_sql(default).execute(&mut database).await.unwrap();
    deployment.crash_core().await;
    let _sim = deployment.simulated("sim").await;
    deployment.ok("env update sim --max-sandboxes 1").await;
    let replicas = [deployment.client.clone(), deployment.add_core().await];

    // Both take their snapshots, and then wait for their turn under the quota.
    sqlx::raw_sql("BEGIN; SELECT FROM tenants FOR UPDATE").execute(&mut database).await.unwrap();
    let acquires = replicas.iter().map(async |it| it.leases().acquire_lease(request("sim")).await);
    let let_go = async {
        let (waiting, mut observer) = (
            "SELECT count(*) = 2 FROM pg_stat_activity WHERE wait_event_type = 'Lock'",
            deployment.database().await,
        );
        until("both wait", async || {
            sqlx::query_scalar(waiting).fetch_one(&mut observer).await.unwrap()
        })
        .await;
        sqlx::raw_sql("COMMIT").execute(&mut database).await.unwrap();
    };
    let (mut outcomes, ()) = tokio::join!(futures::future::join_all(acquires), let_go);
    outcomes.sort_by_key(Result::is_ok);
    outcomes.pop().unwrap().unwrap();
    assert_eq!(reason(outcomes.pop().unwrap()), ErrorReason::QuotaExceeded);
}

#[tokio::test]
async fn a_copy_touches_nothing_and_once_declared_is_a_deployment_of_its_own() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let lease = deployment.acquire("sim").await;
    let template = deployment.ok(&format!("template capture {}", lease.id)).await;
    deployment.ok(&format!("template use {template}")).await;
    deployment.ok("env update sim --warm-pool 1").await;
    until("the pool is full", async || {
        deployment.sandboxes(&[ResourceState::Idle]).await.len() == 1
    })
    .await;
    deployment.fails("sandbox declare-copy", &["WRONG_STATE"]).await;

    let (copy, originals) = (copy_of(&deployment).await, sim.ids());
    let overdue = "UPDATE leases SET expires_at = now() - interval '1 day'; UPDATE resources SET expires_at = now() WHERE state = 'idle'";
    sqlx::raw_sql(overdue).execute(&sqlx::PgPool::connect(&copy).await.unwrap()).await.unwrap();
    let ((_first, _), (_second, other)) =
        (replica_on(&deployment, 1, &copy).await, replica_on(&deployment, 2, &copy).await);
    let staging = async |line: &str| {
        deployment.cli(&format!("{line} --addr {}", deployment.core_address(1))).await
    };
    let status = staging("status").await.ok();
    assert!(status.starts_with("This database is a restored backup or a copy"), "{status}");
    assert!(status.contains("not asked") && !status.contains("DOWN"), "{status}");
    assert!(staging("lease list").await.ok().contains("ACTIVE"));
    for line in
        ["lease acquire sim", "sandbox reconcile", &format!("lease release {} --wait", lease.id)]
    {
        staging(line).await.fails_with(&["--after-restore", "declare-copy"]);
    }

    staging("sandbox declare-copy").await.ok();
    assert_eq!(staging("sandbox list --json").await.ok(), "{}");
    let mut own = String::new();
    until("the other replica knows", async || {
        let acquired = other.leases().acquire_lease(request("sim")).await;
        acquired.map(|it| own = it.into_inner().lease.unwrap().sandbox_id).is_ok()
    })
    .await;
    staging("sandbox reconcile").await.ok();
    assert_eq!(staging("sandbox orphans --json").await.ok(), "{}");
    assert_eq!((sim.ids(), sim.calls(Op::Destroy)), ([originals, vec![own.clone()]].concat(), 0));
    assert_ne!(
        sim.resource(&own).unwrap().deployment,
        sim.resource(&lease.sandbox_id).unwrap().deployment
    );
}

#[tokio::test]
async fn a_restore_into_a_new_database_carries_on_at_an_operators_word() {
    let (mut deployment, sim) = Deployment::with_sim("").await;
    let (kept, released) = (deployment.acquire("sim").await, deployment.acquire("sim").await);
    let restored = copy_of(&deployment).await;
    deployment.cores[0].command.env("DATABASE_URL", restored);
    deployment.crash_core().await;
    deployment.release(&released).await;
    assert_eq!(deployment.row(&released.sandbox_id).await.attempts, 0);

    deployment.ok("sandbox reconcile --after-restore").await;
    until("the cleanup goes ahead", async || sim.ids() == [&*kept.sandbox_id]).await;
    deployment.fails("sandbox declare-copy", &["WRONG_STATE"]).await;
}

#[tokio::test]
async fn one_tenants_lists_take_few_connections_and_hold_up_no_other_tenant() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let noisy = deployment.client_of("noisy", "admin").await;
    let mut database = deployment.database().await;
    sqlx::raw_sql("BEGIN; LOCK TABLE secrets").execute(&mut database).await.unwrap();
    let lists =
        (0..50).map(async |_| noisy.secrets().list_secrets(ListSecretsRequest::default()).await);
    let meanwhile = async {
        deployment.until_blocked(Some("secrets")).await;
        deployment.ok("lease list").await;
        let blocked = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'";
        let blocked: i64 =
            sqlx::query_scalar(blocked).fetch_one(&mut deployment.database().await).await.unwrap();
        assert!(blocked <= 2, "{blocked} connections are held");
        sqlx::raw_sql("COMMIT").execute(&mut database).await.unwrap();
    };
    let (listed, ()) = tokio::join!(futures::future::join_all(lists), meanwhile);
    assert!(listed.iter().all(Result::is_ok));
}

#[tokio::test]
#[ignore = "needs PgBouncer 1.21 or later"]
async fn with_pgbouncer_in_transaction_mode_replicas_migrate_keep_a_quota_and_clean_up() {
    let mut deployment = Deployment::start().await;
    let manual = include_str!("../../docs/operations.md");
    let for_the_role = manual.lines().filter(|line| line.starts_with("ALTER ROLE"));
    let mut database = deployment.database().await;
    for statement in for_the_role.chain(["CREATE DATABASE pooled"]) {
        sqlx::raw_sql(statement).execute(&mut database).await.unwrap();
    }
    let (open, _link) = Link::for_any_user(&deployment.postgres);
    let (url, dir) = (deployment.postgres.url().to_owned(), open.path().display());
    let password = url.split([':', '@']).nth(2).unwrap();
    let user = if rustix::process::geteuid().is_root() { "user = nobody" } else { "" };
    // Fewer than the replicas open, so that every session is shared.
    let settings = format!(
        "[databases]\npooled = host={dir} user=leasehold password={password}\n[pgbouncer]\n{user}\n\
         unix_socket_dir = {dir}\nlisten_port = 6432\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 5\n\
         max_prepared_statements = 200\nignore_startup_parameters = extra_float_digits\n"
    );
    std::fs::write(open.path().join("pgbouncer.ini"), settings).unwrap();
    let mut pooler = std::process::Command::new("pgbouncer");
    pooler.arg(open.path().join("pgbouncer.ini"));
    let mut pooler = Process::spawn(pooler, deployment.path("pgbouncer.log"));
    pooler.word_after("process up").await;

    let url = format!("{url}&host={dir}&port=6432&dbname=pooled");
    deployment.token =
        deployment.ok(&format!("key create --role operator --database-url '{url}'")).await;
    deployment.client = Client::new(deployment.core_address(0), &deployment.token).unwrap();
    deployment.cores[0].command.env("DATABASE_URL", &url);
    deployment.crash_core().await;
    let (_core, second) = replica_on(&deployment, 1, &url).await;
    let sim = deployment.simulated("sim").await;
    deployment.ok("env update sim --max-sandboxes 30").await;

    let replicas = [&deployment.client, &second];
    let acquires =
        (0..60).map(async |n| replicas[n % 2].leases().acquire_lease(request("sim")).await);
    let (granted, refused): (Vec<_>, Vec<_>) =
        futures::future::join_all(acquires).await.into_iter().partition(Result::is_ok);
    assert!(refused.into_iter().all(|it| reason(it) == ErrorReason::QuotaExceeded));
    assert_eq!((granted.len(), sim.ids().len()), (30, 30));
    for (n, answer) in granted.into_iter().enumerate() {
        let lease = answer.unwrap().into_inner().lease.unwrap();
        let end = if n % 2 == 0 { "release" } else { "renew --ttl 1ms" };
        deployment.ok(&format!("lease {end} {}", lease.id)).await;
    }
    sim.until_empty().await;
    assert_eq!(deployment.events("lease_ended").await.len(), 30);
}

#[tokio::test]
async fn lists_whose_requests_never_end_take_no_turn() {
    let deployment = Deployment::start().await;
    let stall = async |_| {
        let mut grpc = tonic::client::Grpc::new(dial(&deployment.core_address(0)));
        grpc.ready().await.unwrap();
        let mut request = tonic::Request::new(tokio_stream::pending::<()>());
        let bearer = format!("Bearer {}", deployment.token).parse().unwrap();
        request.metadata_mut().insert("authorization", bearer);
        let path = "/leasehold.v1.LeaseService/ListLeases".parse().unwrap();
        grpc.streaming(request, path, tonic_prost::ProstCodec::<(), ()>::default()).await.err()
    };
    let lists = async {
        for _ in 0..5 {
            deployment.ok("lease list").await;
        }
    };
    tokio::select! {
        ended = futures::future::join_all((0..4).map(stall)) => panic!("they went first: {ended:?}"),
        () = lists => {}
    }
}

#[tokio::test]
async fn a_role_that_may_not_ask_for_the_clusters_identifier_still_tells_a_copy() {
    let deployment = Deployment::start().await;
    let mut database = deployment.database().await;
    let demote = "CREATE ROLE tenant; REVOKE EXECUTE ON FUNCTION pg_control_system FROM PUBLIC;
        GRANT SELECT ON deployment TO tenant; GRANT ALL ON identity_stamp TO tenant; SET ROLE tenant";
    sqlx::raw_sql(demote).execute(&mut database).await.unwrap();
    let verdicts = r#"SELECT is_another_database(identity),
        is_another_database(identity || '{"cluster": "another", "table": "1"}') FROM deployment"#;
    let verdicts: (bool, bool) = sqlx::query_as(verdicts).fetch_one(&mut database).await.unwrap();
    assert_eq!(verdicts, (false, true));

    // A restore that draws the same OIDs still writes every row anew.
    let restore = "DELETE FROM identity_stamp; INSERT INTO identity_stamp DEFAULT VALUES";
    sqlx::raw_sql(restore).execute(&mut database).await.unwrap();
    let verdict =
        sqlx::query_scalar::<_, bool>("SELECT is_another_database(identity) FROM deployment");
    assert!(verdict.fetch_one(&mut database).await.unwrap());
}
