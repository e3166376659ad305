//! The console: who may call it, and then its pages in Chromium, whose scenarios are in `tests/console`.

use std::process::Command;
use std::time::{Duration, Instant};

use futures::future::join_all;
use http::Request;
use leasehold_client::v1::{CreateSignInRequest, ErrorReason, ListLeasesRequest, ResourceState};
use leasehold_proto::provider::v1::{Capability, ErrorReason as Refusal};
use serde_json::{Value, json};

use super::{body, gateway, send};
use crate::cleanup::LONG_COOLDOWN;
use crate::harness::{Behavior, Deployment, Op, Process, reason, until};

const CONSOLE_URL: &str = "--console-url https://console.test";
const ORIGIN: (&str, &str) = ("origin", "https://console.test");

async fn post(
    address: &str,
    path: &str,
    headers: &[(&str, &str)],
    message: Value,
) -> (u16, String, Value) {
    let request = Request::post(format!("/console/api/{path}")).header("host", "console.test");
    let request =
        headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let response = send(address, request, message.to_string().into()).await;
    let cookie = response.headers().get("set-cookie").map(|it| it.to_str().unwrap().to_owned());
    (
        response.status().as_u16(),
        cookie.unwrap_or_default(),
        serde_json::from_slice(&body(response).await).unwrap_or_default(),
    )
}

async fn link_token(deployment: &Deployment, key: &str) -> String {
    let link = deployment
        .client
        .with_key(key)
        .unwrap()
        .sessions()
        .create_sign_in(CreateSignInRequest {})
        .await;
    link.unwrap().into_inner().url.strip_prefix("https://console.test/console/#").unwrap().into()
}

struct Browser {
    address: String,
    cookie: String,
    proof: String,
}

impl Browser {
    async fn sign_in(address: &str, deployment: &Deployment, key: &str) -> Self {
        let token = link_token(deployment, key).await;
        let (_, cookie, answer) =
            post(address, "sign-in", &[ORIGIN], json!({"token": token})).await;
        let (cookie, attributes) = cookie.split_once("; ").unwrap();
        assert!(
            cookie.starts_with("__Host-")
                && ["HttpOnly", "Secure", "SameSite=Strict"]
                    .iter()
                    .all(|it| attributes.contains(it))
        );
        Self {
            address: address.into(),
            cookie: cookie.into(),
            proof: answer["proof"].as_str().unwrap().into(),
        }
    }

    async fn call(&self, path: &str, message: Value) -> (u16, Value) {
        let headers = [ORIGIN, ("cookie", &self.cookie), ("leasehold-proof", &self.proof)];
        let (status, _, answer) = post(&self.address, path, &headers, message).await;
        (status, answer)
    }

    async fn until_signed_out(&self) {
        until("it is signed out", async || {
            self.call("LeaseService/ListLeases", json!({})).await.0 == 401
        })
        .await;
    }
}

#[tokio::test]
async fn a_link_signs_in_once_and_a_session_ends_with_its_key_its_time_or_a_sign_out() {
    let mut deployment = Deployment::with(&format!("{CONSOLE_URL} --log debug")).await;
    let (first, address) = gateway(&deployment, CONSOLE_URL).await;
    let key = deployment.json("key create --role admin").await;
    let (key, key_id) = (key["token"].as_str().unwrap(), key["key"]["id"].as_str().unwrap());

    let token = link_token(&deployment, key).await;
    let as_link = deployment.client.with_key(&token).unwrap();
    assert_eq!(
        reason(as_link.leases().list_leases(ListLeasesRequest::default()).await),
        ErrorReason::PermissionDenied
    );
    let sign_in =
        async |token: &str| post(&address, "sign-in", &[ORIGIN], json!({"token": token})).await.0;
    let mut statuses = join_all([&token; 4].map(|it| sign_in(it))).await;
    statuses.sort_unstable();
    assert_eq!((statuses, sign_in(key).await), (vec![200, 401, 401, 401], 400));

    let (_second, other_address) = gateway(&deployment, CONSOLE_URL).await;
    let browser =
        Browser { address: other_address, ..Browser::sign_in(&address, &deployment, key).await };
    deployment.crash_core().await;
    until("the gateway reaches the core", async || {
        browser.call("SessionService/GetSession", json!({})).await.1["key_id"] == key_id
    })
    .await;
    let whole = format!("{}{}", browser.cookie.split_once('=').unwrap().1, browser.proof);
    let again = deployment
        .client
        .with_key(&whole)
        .unwrap()
        .sessions()
        .create_sign_in(CreateSignInRequest {})
        .await;
    assert_eq!(reason(again), ErrorReason::PermissionDenied);
    assert_eq!(browser.call("sign-out", json!({})).await.0, 200);
    browser.until_signed_out().await;

    let (browser, unused) =
        (Browser::sign_in(&address, &deployment, key).await, link_token(&deployment, key).await);
    sqlx::query("UPDATE sessions SET expires_at = now()")
        .execute(&mut deployment.database().await)
        .await
        .unwrap();
    browser.until_signed_out().await;
    assert_eq!(sign_in(&unused).await, 401);

    let browser = Browser::sign_in(&address, &deployment, key).await;
    deployment.ok(&format!("key revoke {key_id}")).await;
    browser.until_signed_out().await;
    let written =
        [first.log(), deployment.cores[0].log(), deployment.ok("events --json").await].concat();
    assert!(
        written.contains("session_ended") && !written.contains("lhc-") && !written.contains("lhi-")
    );
}

#[tokio::test]
async fn a_request_needs_the_consoles_origin_and_both_halves_of_its_token() {
    let deployment = Deployment::with(CONSOLE_URL).await;
    let (_gateway, address) = gateway(&deployment, CONSOLE_URL).await;
    let browser = Browser::sign_in(&address, &deployment, &deployment.token).await;
    let (cookie, proof) = (("cookie", &*browser.cookie), ("leasehold-proof", &*browser.proof));
    let (wrong, bearer) = ("0".repeat(32), format!("Bearer {}", deployment.token));
    for (headers, status) in [
        (&[cookie, proof][..], 403),
        (&[cookie, proof, ("origin", "null")], 403),
        (&[cookie, proof, ("origin", "http://console.test")], 403),
        (&[cookie, proof, ("origin", "https://console.test:3000")], 403),
        (&[cookie, proof, ("origin", "https://lhp-1.preview.test")], 403),
        (&[ORIGIN, cookie], 401),
        (&[ORIGIN, proof], 401),
        (&[ORIGIN, cookie, ("leasehold-proof", &wrong)], 401),
        (&[ORIGIN, ("authorization", &bearer)], 401),
        (&[ORIGIN, cookie, proof], 200),
    ] {
        assert_eq!(
            post(&address, "KeyService/ListKeys", headers, json!({})).await.0,
            status,
            "{headers:?}"
        );
    }
    assert_eq!(browser.call("ExecService/Run", json!({})).await.0, 404);
    assert_eq!(browser.call("LeaseService/ListLeases", json!({"no_such_field": 1})).await.0, 400);

    let get = async |host| {
        send(&address, Request::get("/console/leases").header("host", host), Vec::new()).await
    };
    let policy =
        get("console.test").await.headers()["content-security-policy"].to_str().unwrap().to_owned();
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"), "{policy}");
    assert_eq!(get("api.preview.test").await.status(), 404);
    let among =
        "gateway --preview-url https://*.preview.test --console-url https://console.preview.test";
    deployment.fails(among, &["--console-url is in the domain"]).await;
}

#[tokio::test]
async fn pages_share_a_read_only_with_those_of_the_same_role_and_tenant() {
    let (deployment, _sim) =
        Deployment::with_sim(&format!("{CONSOLE_URL} --log info,leasehold_telemetry=debug")).await;
    let (_gateway, address) = gateway(&deployment, CONSOLE_URL).await;
    deployment.acquire("sim").await;
    let with = async |flags: &str| {
        Browser::sign_in(
            &address,
            &deployment,
            &deployment.ok(&format!("key create {flags}")).await,
        )
        .await
    };
    let admins = [with("--role admin").await, with("--role admin").await];
    let (caller, stranger) =
        (with("--role caller").await, with("--role admin --tenant other").await);

    let began = Instant::now();
    let pages =
        admins.iter().cycle().take(100).map(|it| it.call("LeaseService/ListLeases", json!({})));
    assert!(
        join_all(pages).await.iter().all(|(_, it)| it["leases"].as_array().unwrap().len() == 1)
    );
    let calls = || deployment.cores[0].log().matches("ListLeases").count() as u64;
    until("the call is logged", async || calls() > 0).await;
    assert!(calls() <= 1 + began.elapsed().as_secs(), "{} calls", calls());

    assert_eq!(stranger.call("LeaseService/ListLeases", json!({})).await.1["leases"], json!([]));
    assert_eq!(admins[0].call("StatusService/GetStatus", json!({})).await.0, 200);
    assert_eq!(caller.call("StatusService/GetStatus", json!({})).await.0, 403);
    assert_eq!(
        admins[0].call("KeyService/CreateKey", json!({"role": "ROLE_OPERATOR"})).await.0,
        403
    );
}

/// The scenarios cause faults by making files: `core-is-down`, `destroys-fail` and `add-an-orphan`.
#[tokio::test]
#[ignore = "needs Chromium, Playwright and pytest: run .ci/browser"]
async fn in_a_browser() {
    let urls = "--console-url http://localhost";
    let (mut deployment, _local) =
        Deployment::with_local(&format!("{urls} {} {LONG_COOLDOWN}", super::PREVIEW_URL)).await;
    let cloud =
        deployment.simulated_with("cloud", |world| world.disable(Capability::Templates)).await;
    let (_gateway, address) = gateway(&deployment, urls).await;
    // Only for its schema. It has no key, and its API is a socket of this test that nobody answers.
    let (api, socket) =
        (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), deployment.path("daytona"));
    let worker = format!(
        "worker daytona --listen unix://{} --allow-http --api-url http://{}/api",
        socket.display(),
        api.local_addr().unwrap()
    );
    let mut daytona = Process::spawn(deployment.command(&worker), deployment.path("daytona.log"));
    daytona.word_after("listens on").await;
    deployment.ok(&format!("provider add daytona --endpoint unix://{}", socket.display())).await;
    let model = deployment.acquire("cloud").await;
    let orphan = cloud.resource(&model.sandbox_id).unwrap();
    deployment.release(&model).await;
    deployment.until_row(&model.sandbox_id, ResourceState::Destroyed).await;

    let mut pytest =
        Command::new(std::env::var("LEASEHOLD_TEST_PYTHON").expect("LEASEHOLD_TEST_PYTHON"));
    pytest.args([
        "-B",
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/console"),
    ]);
    pytest
        .env("LEASEHOLD_BINARY", env!("CARGO_BIN_EXE_leasehold"))
        .env("GATEWAY", address)
        .current_dir(deployment.dir.path());
    pytest
        .env("LEASEHOLD_ADDR", deployment.core_address(0).to_string())
        .env("LEASEHOLD_TOKEN", &deployment.token);
    let (faults, mut pytest) =
        (deployment.path("faults"), Process::spawn(pytest, deployment.path("pytest.log")));
    std::fs::create_dir_all(&faults).unwrap();
    let deadline = Instant::now() + Duration::from_mins(15);
    while pytest.is_running() && Instant::now() < deadline {
        let asked = Vec::from_iter(faults.read_dir().unwrap().map(|it| it.unwrap().file_name()));
        let has = |name: &str| asked.iter().any(|it| it == name);
        cloud.always(
            Op::Destroy,
            if has("destroys-fail") {
                Behavior::Fail(Refusal::Credentials)
            } else {
                Behavior::Normal
            },
        );
        match has("core-is-down") {
            true => deployment.cores[0].kill(),
            false => deployment.cores[0].start(),
        }
        if has("add-an-orphan") {
            cloud.world().add(crate::harness::backend::Resource {
                id: uuid::Uuid::new_v4().to_string(),
                ..orphan.clone()
            });
            std::fs::remove_file(faults.join("add-an-orphan")).unwrap();
        }
        // Says that all which was asked for before now has been done.
        if has("sync") {
            std::fs::remove_file(faults.join("sync")).unwrap();
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    assert!(!pytest.is_running() && pytest.exit().await.success(), "{}", pytest.log());
}
