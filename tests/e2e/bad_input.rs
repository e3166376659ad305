//! What is wrong with a request gets the right code, and a message with the cause and the remedy.

use leasehold_client::v1::*;
use tonic::{Code, Status};

use crate::harness::{Deployment, Outcome, leasehold, request, scratch};

const NOBODY: &str = "00000000-0000-7000-8000-000000000000";

fn seconds(seconds: i64) -> Option<prost_types::Duration> {
    Some(prost_types::Duration { seconds, nanos: 0 })
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Status>, code: Code, words: &str) {
    let status = outcome.unwrap_err();
    assert!(status.code() == code && status.message().contains(words), "{status:?}");
    assert!(leasehold_client::Error::from(status).reason().is_some());
}

#[tokio::test]
async fn a_bad_acquire_is_refused_and_leaves_nothing() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let (sim, invalid) = (|| request("sim"), Code::InvalidArgument);
    let many = (0..65).map(|n| (n.to_string(), String::new())).collect();
    let table = [
        (request("nope"), Code::NotFound, "no environment nope; `leasehold env list`"),
        (request(""), invalid, "environment is required"),
        (request("Sim'; --"), invalid, "a-z, 0-9"),
        (
            AcquireLeaseRequest { ttl: seconds(0), ..sim() },
            invalid,
            "ttl must be at least 1ms; leave it unset",
        ),
        (AcquireLeaseRequest { ttl: seconds(i64::MIN), ..sim() }, invalid, "ttl must be at least"),
        (
            AcquireLeaseRequest { ttl: seconds(86_401), ..sim() },
            invalid,
            "limit of 1day; ask for less",
        ),
        (AcquireLeaseRequest { ttl: seconds(i64::MAX), ..sim() }, invalid, "limit of 1day"),
        (AcquireLeaseRequest { min_lifetime: seconds(i64::MAX), ..sim() }, invalid, "min_lifetime"),
        (
            AcquireLeaseRequest { holder: "a\0b".into(), ..sim() },
            invalid,
            "holder must not contain a NUL",
        ),
        (AcquireLeaseRequest { request_id: "x".repeat(257), ..sim() }, invalid, "the most is 256"),
        (AcquireLeaseRequest { labels: many, ..sim() }, invalid, "the most is 64"),
        (AcquireLeaseRequest { on_expiry: 1, ..sim() }, invalid, "needs a reuse_key"),
        (AcquireLeaseRequest { on_expiry: 99, ..sim() }, invalid, "does not know"),
    ];
    for (request, code, words) in table {
        assert_refused(deployment.client.leases().acquire_lease(request).await, code, words);
    }
    assert_eq!(deployment.events("sandbox_creating").await, []);
}

#[tokio::test]
async fn bad_ids_pages_and_commands_are_refused() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let (mut leases, invalid) = (deployment.client.leases(), Code::InvalidArgument);
    for (id, code, words) in [
        ("", invalid, "required"),
        ("42", invalid, "must be a UUID"),
        (NOBODY, Code::NotFound, "no lease"),
    ] {
        let lease_id = || id.to_owned();
        assert_refused(
            leases.get_lease(GetLeaseRequest { lease_id: lease_id() }).await,
            code,
            words,
        );
        assert_refused(
            leases.renew_lease(RenewLeaseRequest { lease_id: lease_id(), ttl: None }).await,
            code,
            words,
        );
        assert_refused(
            leases
                .release_lease(ReleaseLeaseRequest { lease_id: lease_id(), ..Default::default() })
                .await,
            code,
            words,
        );
    }
    assert_refused(
        leases.list_leases(ListLeasesRequest { page_size: -1, ..Default::default() }).await,
        invalid,
        "page_size",
    );
    assert_refused(
        leases
            .list_leases(ListLeasesRequest { page_token: "x".into(), ..Default::default() })
            .await,
        invalid,
        "page_token",
    );

    let lease = deployment.acquire("sim").await;
    assert_refused(
        leases
            .renew_lease(RenewLeaseRequest { lease_id: lease.id.clone(), ttl: seconds(86_401) })
            .await,
        invalid,
        "limit",
    );
    let run = async |command| {
        deployment
            .client
            .execs()
            .run(RunRequest { lease_id: lease.id.clone(), command, ..Default::default() })
            .await
    };
    let valid = || leasehold_client::command(["true"]);
    assert_refused(run(None).await, invalid, "command is required");
    assert_refused(
        run(Some(Command::default())).await,
        invalid,
        "argv must begin with the program",
    );
    assert_refused(run(Some(leasehold_client::command(["a\0"]))).await, invalid, "NUL");
    assert_refused(
        run(Some(Command { env: [("A=B".into(), String::new())].into(), ..valid() })).await,
        invalid,
        "variable",
    );
    assert_refused(
        run(Some(Command { timeout: seconds(-1), ..valid() })).await,
        invalid,
        "timeout",
    );
    run(Some(Command { timeout: seconds(i64::MAX), ..valid() })).await.unwrap();

    let no_start = futures::stream::iter([ExecRequest {
        input: Some(exec_request::Input::Stdin("x".into())),
    }]);
    assert_refused(
        deployment.client.execs().exec(no_start).await,
        invalid,
        "start must be the first",
    );
    deployment.fails(&format!("exec {} -t -- true", lease.id), &["capability EXEC_PTY"]).await;
    deployment.release(&lease).await;
    assert_refused(
        run(Some(valid())).await,
        Code::FailedPrecondition,
        "has ended (RELEASED); acquire a new one",
    );
}

#[tokio::test]
async fn a_bad_environment_is_refused_and_an_edit_changes_only_what_it_names() {
    let (deployment, mut local) = Deployment::with_local("").await;
    let deep = format!("{}1{}", "{\"a\":".repeat(20), "}".repeat(20));
    for (name, text) in [
        ("typo.yaml", "\u{feff}imgae: x\r\n"),
        ("broken.json", "{"),
        ("deep.json", &deep),
        ("nul.json", r#"{"a":"\u0000"}"#),
    ] {
        std::fs::write(deployment.path(name), text).unwrap();
    }
    let table: [(&str, &[&str]); 9] = [
        ("new --provider local --config typo.yaml", &["imgae", "INVALID_CONFIG"]),
        ("new --provider local --config broken.json", &["broken.json", "not valid JSON", "line 1"]),
        ("new --provider local --config deep.json", &["nested more than 16"]),
        ("new --provider local --config nul.json", &["NUL"]),
        ("new --provider local --config missing.toml", &["missing.toml", "No such file"]),
        ("new --provider nope", &["no provider nope"]),
        ("new --provider local --secret-env A=nope", &["no secret nope"]),
        ("new --provider local --default-ttl 2h --max-ttl 1h", &["longer than max_ttl"]),
        ("local --provider local", &["exists", "ALREADY_EXISTS"]),
    ];
    for (arguments, parts) in table {
        deployment.fails(&format!("env create {arguments}"), parts).await;
    }
    deployment.fails("env update local --reset colour", &["colour", "the fields are"]).await;
    deployment.fails("provider add other --endpoint nowhere", &["HOST:PORT"]).await;
    assert!(deployment.ok("env probe local").await.contains("EXEC"));

    // Only what the worker must check needs the worker.
    local.worker.process.kill();
    deployment.ok("env update local --default-ttl 1m --max-sandboxes 3").await;
    let edited = deployment.json("env update local --max-sandboxes 0").await["environment"].take();
    assert_eq!((&edited["revision"], &edited["spec"]["defaultTtl"]), (&3.into(), &"60s".into()));
    assert!(edited["spec"]["maxSandboxes"].is_null());
    assert_eq!(deployment.cli("env probe local").await.code, Some(1));
    deployment.fails("env update local --provider local", &["provider local"]).await;
}

#[tokio::test]
async fn a_server_that_cannot_start_or_be_reached_says_why() {
    let home = scratch();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, nowhere) =
        (taken.local_addr().unwrap(), home.path().join("nowhere").display().to_string());
    let no_postgres = format!("postgres://user:hunter2@localhost/db?host={nowhere}");
    let postgres = leasehold_postgres::Postgres::throwaway().await.unwrap();
    let table: [(String, &[&str]); 6] = [
        ("serve".into(), &["--database-url"]),
        (
            "serve --listen 127.0.0.1:0 --database-url mysql://user:hunter2@x".into(),
            &["malformed", "postgres://"],
        ),
        (
            format!("serve --listen 127.0.0.1:0 --database-url {no_postgres}"),
            &["cannot use Postgres", "check that it runs"],
        ),
        (
            format!("serve --listen {address} --database-url {}", postgres.url()),
            &["in use", "--listen"],
        ),
        (format!("serve --claim-ttl 0s --database-url {no_postgres}"), &["--claim-ttl", "1ms"]),
        (
            format!("lease list --addr unix://{nowhere}"),
            &["connection to Leasehold failed", &nowhere],
        ),
    ];
    for (line, parts) in table {
        let mut command = leasehold(home.path());
        command.args(line.split(' ')).env("LEASEHOLD_TOKEN", "lh_x");
        let outcome = Outcome::of(command, b"").await;
        assert!(!outcome.stderr.contains("hunter2"));
        outcome.fails_with(parts);
    }
}

#[tokio::test]
async fn an_empty_file_does_not_wipe_a_config() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let config =
        async || deployment.json("env get sim").await["environment"]["spec"]["config"].to_string();
    std::fs::write(deployment.path("config.toml"), "size = 2").unwrap();
    deployment.ok("env update sim --config config.toml").await;
    for text in ["", "\u{feff}\r\n", "# size = 2\n"] {
        std::fs::write(deployment.path("config.toml"), text).unwrap();
        deployment.fails("env update sim --config config.toml", &["empty", "--reset config"]).await;
    }
    assert_eq!(config().await, r#"{"size":2}"#);
    deployment.ok("env update sim --reset config").await;
    assert_eq!(config().await, "{}");
}
