//! E2B's API: who may call each route, and then E2B's own SDKs, whose scenarios are in `tests/e2b`.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use http::Request;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Site, body, gateway, send};
use crate::dev::Home;
use crate::harness::{Behavior, Deployment, Op, until};

const SCENARIOS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2b");
const STREAMS: [&str; 4] = ["Start", "Connect", "StreamInput", "WatchDir"];

/// `line` is a method and a path. A stream's messages are returned as a list.
async fn call(address: &str, line: &str, headers: &[(&str, &str)], message: Value) -> (u16, Value) {
    let (method, path) = line.split_once(' ').unwrap();
    let (mut request, mut bytes) =
        (Request::builder().method(method).uri(path), message.to_string().into_bytes());
    let is_stream = STREAMS.iter().any(|it| path.ends_with(&format!("/{it}")));
    if is_stream {
        request = request.header("content-type", "application/connect+json");
        bytes = [&[0][..], &(bytes.len() as u32).to_be_bytes(), &bytes].concat();
    }
    let request =
        headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let response = send(address, request, bytes).await;
    let (status, bytes) = (response.status().as_u16(), body(response).await);
    let (mut rest, mut messages) = (&bytes[..], Vec::<Value>::new());
    while is_stream && !rest.is_empty() {
        let (message, more) =
            rest[5..].split_at(u32::from_be_bytes(rest[1..5].try_into().unwrap()) as usize);
        messages.push(serde_json::from_slice(message).unwrap());
        rest = more;
    }
    (
        status,
        if is_stream {
            messages.into()
        } else {
            serde_json::from_slice(&bytes).unwrap_or_default()
        },
    )
}

struct Sandbox {
    id: String,
    token: String,
    traffic_token: String,
}

impl Sandbox {
    async fn create(address: &str, key: &str, options: Value) -> Self {
        let (status, it) =
            call(address, "POST /v2/sandboxes", &[("x-api-key", key)], options).await;
        assert_eq!(status, 201, "{it}");
        let [id, token, traffic_token] = ["sandboxID", "envdAccessToken", "trafficAccessToken"]
            .map(|name| it[name].as_str().unwrap_or_default().into());
        Self { id, token, traffic_token }
    }

    async fn call(&self, address: &str, line: &str, message: Value) -> (u16, Value) {
        call(
            address,
            line,
            &[("e2b-sandbox-id", &self.id), ("x-access-token", &self.token)],
            message,
        )
        .await
    }

    async fn sh(&self, address: &str, script: &str) -> String {
        let start = json!({"process": {"cmd": "sh", "args": ["-c", script]}, "stdin": false});
        let (_, events) = self.call(address, "POST /process.Process/Start", start).await;
        let events = events.as_array().unwrap();
        assert_eq!(events[events.len() - 2]["event"]["end"]["exitCode"], 0, "{events:?}");
        let chunks = events.iter().filter_map(|it| it["event"]["data"]["stdout"].as_str());
        String::from_utf8(chunks.flat_map(|it| BASE64_STANDARD.decode(it).unwrap()).collect())
            .unwrap()
    }
}

#[tokio::test]
async fn every_route_refuses_no_key_another_tenant_and_another_sandboxs_token() {
    let site = Site::start("").await;
    let (address, deployment) = (&*site.address, &site.deployment);
    let key = deployment.ok("key create --role caller --e2b").await;
    let stranger = deployment.ok("key create --tenant other --role admin --e2b").await;
    let private = json!({"templateID": "local", "network": {"allowPublicTraffic": false}});
    let (own, other) = (
        Sandbox::create(address, &key, private.clone()).await,
        Sandbox::create(address, &key, private).await,
    );
    let id = &own.id;
    let (_, snapshot) = call(
        address,
        &format!("POST /sandboxes/{id}/snapshots"),
        &[("x-api-key", &key)],
        json!({}),
    )
    .await;
    let snapshot = snapshot["snapshotID"].as_str().unwrap();
    let before = deployment.ok("events --tenant default --json").await;

    let routes = "POST /sandboxes,POST /v2/sandboxes,GET /v2/sandboxes,GET /snapshots,DELETE /templates/SNAP,GET /sandboxes/ID,DELETE /sandboxes/ID,\
        POST /v2/sandboxes/ID/connect,POST /sandboxes/ID/connect,POST /sandboxes/ID/resume,POST /sandboxes/ID/timeout,\
        POST /sandboxes/ID/pause,POST /sandboxes/ID/fork,POST /sandboxes/ID/snapshots,GET /sandboxes/ID/metrics";
    for line in routes.replace("ID", id).replace("SNAP", snapshot).split(',') {
        let message = match line {
            _ if line.ends_with("/sandboxes") => json!({"templateID": snapshot}),
            _ if line.ends_with("/pause") => json!({}),
            _ => json!({"timeout": 9}),
        };
        let unknown = format!("e2b_{}", "0".repeat(64));
        for key in ["", &unknown, &own.token] {
            assert_eq!(
                call(address, line, &[("x-api-key", key)], message.clone()).await.0,
                401,
                "{line}"
            );
        }
        let answer = call(address, line, &[("x-api-key", &stranger)], message).await;
        assert!(answer.0 == 404 || answer == (200, json!([])), "{line}: {answer:?}");
    }

    let processes = [
        "Start",
        "Connect",
        "List",
        "SendInput",
        "StreamInput",
        "CloseStdin",
        "SendSignal",
        "Update",
    ];
    let files = [
        "Stat",
        "MakeDir",
        "Move",
        "ListDir",
        "Remove",
        "WatchDir",
        "CreateWatcher",
        "GetWatcherEvents",
        "RemoveWatcher",
    ];
    let lines = (processes.map(|it| format!("POST /process.Process/{it}")).into_iter())
        .chain(files.map(|it| format!("POST /filesystem.Filesystem/{it}")))
        .chain(["GET /health", "GET /files?path=a", "POST /files?path=a"].map(String::from));
    let (host, public) = (format!("49983-{id}.preview.test"), format!("lhs-{id}"));
    for line in lines {
        for token in ["", &other.token, &public, &deployment.token, &stranger] {
            for route in [("e2b-sandbox-id", &**id), ("host", &host)] {
                let (status, answer) =
                    call(address, &line, &[route, ("x-access-token", token)], json!({})).await;
                assert!(
                    status == 401 || answer[0]["error"]["code"] == "unauthenticated",
                    "{line}: {answer}"
                );
            }
        }
    }
    let as_traffic = [("e2b-sandbox-id", &**id), ("x-access-token", &own.traffic_token)];
    assert_eq!(call(address, "POST /files?path=a", &as_traffic, json!({})).await.0, 403);
    for (token, status) in [
        ("", 403),
        (&other.traffic_token, 403),
        (&deployment.token, 403),
        (&own.traffic_token, 502),
    ] {
        let headers =
            [("host", &*format!("3000-{id}.preview.test")), ("e2b-traffic-access-token", token)];
        assert_eq!(
            call(address, "GET /", &headers[..1 + usize::from(!token.is_empty())], json!({}))
                .await
                .0,
            status
        );
    }
    assert_eq!(deployment.ok("events --tenant default --json").await, before);
    for secret in [id, &own.token, &key] {
        assert!(!(site.gateway.log() + &deployment.cores[0].log() + &before).contains(secret));
    }
}

#[tokio::test]
async fn a_signature_opens_one_file_one_way_until_its_time() {
    let site = Site::start("").await;
    let options =
        json!({"templateID": "local", "autoPause": true, "autoResume": {"enabled": true}});
    let key = [("x-api-key", &*site.deployment.token)];
    let own = Sandbox::create(&site.address, &site.deployment.token, options.clone()).await;
    let other = Sandbox::create(&site.address, &site.deployment.token, options).await;
    let host = format!("49983-{}.preview.test", own.id);
    let (token, far) = (&own.token, "99999999999");
    for (line, signed, status) in [
        ("POST /files?path=a", format!("a:write::{token}"), 200),
        ("GET /files?path=a", format!("a:read::{token}"), 200),
        (
            &format!("GET /files?path=a&signature_expiration={far}"),
            format!("a:read::{token}:{far}"),
            200,
        ),
        ("GET /files?path=a", format!("a:read::{token}:{far}"), 401),
        ("GET /files?path=a&signature_expiration=1", format!("a:read::{token}:1"), 401),
        ("POST /files?path=a", format!("a:read::{token}"), 401),
        ("GET /files?path=b", format!("a:read::{token}"), 401),
        ("GET /files?path=a", format!("a:read::{}", other.token), 401),
        ("POST /files?path=/a&username=b:read:", format!("/a:write:b:read::{token}"), 401),
    ] {
        let signature = BASE64_STANDARD_NO_PAD.encode(Sha256::digest(signed)).replace('+', "%2B");
        let answer = call(
            &site.address,
            &format!("{line}&signature=v1_{signature}"),
            &[("host", &host)],
            json!(7),
        )
        .await;
        assert_eq!(answer.0, status, "{line}: {answer:?}");
    }
    assert_eq!(own.sh(&site.address, "ls; cat a").await, "a\n7");

    let id = &own.id;
    call(&site.address, &format!("POST /sandboxes/{id}/pause"), &key, json!({})).await;
    let signature = BASE64_STANDARD_NO_PAD.encode(Sha256::digest(format!("a:read::{token}:1")));
    let line = format!(
        "GET /files?path=a&signature_expiration=1&signature=v1_{}",
        signature.replace('+', "%2B")
    );
    assert_eq!(call(&site.address, &line, &[("host", &host)], json!({})).await.0, 401);
    assert_eq!(
        call(&site.address, &format!("GET /sandboxes/{id}"), &key, json!({})).await.1["state"],
        "paused"
    );
}

#[tokio::test]
async fn an_operators_key_lists_and_deletes_in_the_default_tenant_alone() {
    let site = Site::start("").await;
    let (address, deployment) = (&*site.address, &site.deployment);
    deployment.ok("env create local --provider local --tenant other").await;
    let theirs = deployment.ok("key create --tenant other --role caller").await;
    for key in [&theirs, &deployment.token] {
        let id = Sandbox::create(address, key, json!({"templateID": "local"})).await.id;
        let line = format!("POST /sandboxes/{id}/snapshots");
        assert_eq!(
            call(address, &line, &[("x-api-key", key)], json!({"name": "same"})).await.0,
            201
        );
    }
    let ask = async |line, key: &str| call(address, line, &[("x-api-key", key)], json!({})).await;
    assert_eq!(ask("DELETE /templates/same", &deployment.token).await.0, 204);
    for (line, key) in [("GET /snapshots", &theirs), ("GET /v2/sandboxes", &deployment.token)] {
        assert_eq!(ask(line, key).await.1.as_array().unwrap().len(), 1, "{line}");
    }
}

#[tokio::test]
async fn where_nothing_freezes_memory_is_refused_if_it_is_asked_for() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let (_gateway, address) = gateway(&deployment, "").await;
    let headers = [("x-api-key", &*deployment.token), ("package_version", "2.31.0")];
    for (memory, status) in [(json!(true), 501), (json!(false), 201), (Value::Null, 201)] {
        let options = json!({"templateID": "sim", "autoPause": true, "autoPauseMemory": memory});
        assert_eq!(call(&address, "POST /sandboxes", &headers, options).await.0, status);
    }
}

#[tokio::test]
async fn of_several_kills_or_pauses_at_once_exactly_one_succeeds() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let (_gateway, address) = gateway(&deployment, "").await;
    let headers = [("x-api-key", &*deployment.token)];
    let race = async |line: String, loser: u16| {
        let calls = (0..8).map(|_| call(&address, &line, &headers, json!({})));
        let mut statuses =
            Vec::from_iter(futures::future::join_all(calls).await.iter().map(|it| it.0));
        statuses.sort();
        assert_eq!(statuses, [&[204][..], &[loser; 7]].concat(), "{line}");
    };
    for is_paused in [false, true] {
        let Sandbox { id, .. } =
            Sandbox::create(&address, &deployment.token, json!({"templateID": "sim"})).await;
        if is_paused {
            race(format!("POST /sandboxes/{id}/pause"), 409).await;
        }
        race(format!("DELETE /sandboxes/{id}"), 404).await;
    }
}

#[tokio::test]
async fn a_gateway_that_dies_in_a_create_leaves_a_sandbox_that_can_be_listed_and_killed() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let (mut first, address) = gateway(&deployment, "").await;
    let headers = [("x-api-key", &*deployment.token)];
    let gate = sim.gate(Op::Create, Behavior::HoldBefore);
    let options = json!({"templateID": "sim"});
    tokio::select! {
        answer = call(&address, "POST /sandboxes", &headers, options) => panic!("{answer:?}"),
        () = sim.until_calls(Op::Create, 1) => first.kill(),
    }
    gate.open();

    let (_second, address) = gateway(&deployment, "").await;
    let list = async || call(&address, "GET /v2/sandboxes", &headers, Value::Null).await.1;
    until("it is listed", async || list().await != json!([])).await;
    let kill = format!("DELETE /sandboxes/{}", list().await[0]["sandboxID"].as_str().unwrap());
    assert_eq!(call(&address, &kill, &headers, Value::Null).await.0, 204);
    until("it is gone", async || deployment.sandboxes(&[]).await.is_empty()).await;
}

#[tokio::test]
async fn any_replica_serves_any_call_and_a_restart_loses_nothing() {
    let mut site = Site::start("").await;
    let (first, key) = (site.address.clone(), site.deployment.token.clone());
    let (options, headers) =
        (json!({"templateID": "local"}), [("x-api-key", &*key), ("idempotency-key", "once")]);
    let (_, created) = call(&first, "POST /sandboxes", &headers, options.clone()).await;
    let own = Sandbox {
        id: created["sandboxID"].as_str().unwrap().into(),
        token: created["envdAccessToken"].as_str().unwrap().into(),
        traffic_token: String::new(),
    };
    let (_, watcher) =
        own.call(&first, "POST /filesystem.Filesystem/CreateWatcher", json!({})).await;
    let start = json!({"process": {"cmd": "sh", "args": ["-c", "read name; mkdir $name"]}});
    let listed = async |address: &str| {
        own.call(address, "POST /process.Process/List", json!({})).await.1["processes"][0].clone()
    };
    tokio::select! {
        ended = own.call(&first, "POST /process.Process/Start", start.clone()) => panic!("{ended:?}"),
        () = until("it runs", async || !listed(&first).await.is_null()) => {}
    }
    site.gateway.kill();
    site.deployment.crash_core().await;

    let (_gateway, second) = gateway(&site.deployment, "").await;
    assert_eq!(call(&second, "POST /sandboxes", &headers, options).await.1, created);
    let process = listed(&second).await;
    assert_eq!(process["config"]["args"], start["process"]["args"]);
    let input = json!({"process": {"pid": process["pid"]}, "input": {"stdin": BASE64_STANDARD.encode("made\n")}});
    assert_eq!(own.call(&second, "POST /process.Process/SendInput", input).await.0, 200);
    until("it has ended", async || listed(&second).await.is_null()).await;
    let (_, events) =
        own.call(&second, "POST /filesystem.Filesystem/GetWatcherEvents", watcher).await;
    assert_eq!(events["events"], json!([{"name": "made", "type": "EVENT_TYPE_CREATE"}]));
    assert!(site.deployment.ok("lease list").await.contains("e2b"));
}

#[tokio::test]
async fn an_upload_that_is_cut_changes_nothing_and_none_rests_in_the_gateway() {
    let site = Site::start("").await;
    let own =
        Sandbox::create(&site.address, &site.deployment.token, json!({"templateID": "local"}))
            .await;
    let upload = async |parts: &[&[u8]]| {
        let request = Request::post("/files")
            .header("e2b-sandbox-id", &own.id)
            .header("x-access-token", &own.token);
        send(
            &site.address,
            request.header("content-type", "multipart/form-data; boundary=b"),
            parts.concat(),
        )
        .await
        .status()
    };
    let head = b"--b\r\ncontent-disposition: form-data; name=\"file\"; filename=\"a\"\r\n\r\n";
    let before = site.gateway.peak_memory();
    assert_eq!(upload(&[head, &vec![b'x'; 100 << 20], b"\r\n--b--\r\n"]).await, 200);
    assert!(site.gateway.peak_memory() < before + 50);
    assert_eq!(upload(&[head, b"cut"]).await, 400);
    assert_eq!(upload(&[&vec![b'x'; 1100 << 10], b"\r\n", head, b"late\r\n--b--\r\n"]).await, 400);
    assert_eq!(own.sh(&site.address, "ls -A; wc -c <a").await, format!("a\n{}\n", 100 << 20));
}

#[tokio::test]
async fn dev_has_the_template_and_the_user_that_programs_assume() {
    let home = Home::new();
    let mut dev = home.dev("--http-listen 127.0.0.1:0").await;
    let address = dev.word_after("E2B's SDKs can use").await.replace("http://", "");
    let key = home.cli("key create --role caller --e2b").await.ok();
    let own =
        Sandbox::create(&address, &key, json!({"templateID": "base", "timeout": 86_000})).await;
    assert_eq!(
        own.sh(&address, "whoami; pwd; echo ~; touch /workspace/a").await,
        "user\n/home/user\n/home/user\n"
    );
    home.cli("lease release --holder e2b --wait").await.ok();
}

/// `image` is a Debian, and the deployment's provider `local` can run it.
pub(crate) async fn users_have_their_homes_and_rights(deployment: &Deployment, image: &str) {
    std::fs::write(deployment.path("user.yaml"), "user: user").unwrap();
    deployment
        .ok(&format!("env create e2b --provider local --config user.yaml --image {image}"))
        .await;
    let (_gateway, address) = gateway(deployment, "").await;
    let own = Sandbox::create(&address, &deployment.token, json!({"templateID": "e2b"})).await;
    assert_eq!(own.sh(&address, "whoami; pwd; echo ~").await, "root\n/home/user\n/home/user\n");
    own.sh(&address, "useradd -m other").await;
    for (path, status) in [("mine", 200), ("/etc/theirs", 403)] {
        assert_eq!(
            own.call(&address, &format!("POST /files?path={path}&username=other"), json!(1))
                .await
                .0,
            status
        );
    }
    let basic = format!("Basic {}", BASE64_STANDARD.encode("other:"));
    let headers =
        [("e2b-sandbox-id", &*own.id), ("x-access-token", &own.token), ("authorization", &basic)];
    call(
        &address,
        "POST /process.Process/Start",
        &headers,
        json!({"process": {"cmd": "touch", "args": ["too"]}}),
    )
    .await;
    assert_eq!(
        own.sh(&address, "stat -c %U /home/other/mine /home/other/too").await,
        "other\nother\n"
    );
    deployment.ok("lease release --holder e2b --wait").await;
}

pub(crate) fn pytest(python: String, files: &str) -> Command {
    let mut pytest = Command::new(python);
    pytest
        .args(["-B", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"])
        .args(files.split(' '))
        .current_dir(SCENARIOS);
    pytest
}

/// Runs a program that has been told of no host but two gateways on loopback.
pub(crate) async fn passes(deployment: &Deployment, mut program: Command) {
    crate::tls::issue(deployment.dir.path(), "e2b");
    let (_plain, plain) = gateway(deployment, "--send-timeout 2s").await;
    let (_secure, secure) = gateway(deployment, "--tls-cert e2b.pem --tls-key e2b.key").await;
    let url = format!("http://{plain}");
    program
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .env("HOME", deployment.dir.path());
    program.envs([
        ("E2B_API_URL", &url),
        ("E2B_SANDBOX_URL", &url),
        ("LEASEHOLD_TEST_TLS_GATEWAY", &secure),
    ]);
    program.envs([
        ("E2B_DOMAIN", "preview.test"),
        ("OPENAI_AGENTS_DISABLE_TRACING", "1"),
        ("LANGSMITH_TRACING", "false"),
    ]);
    program
        .env("E2B_API_KEY", deployment.ok("key create --role caller --e2b").await)
        .env("SSL_CERT_FILE", deployment.path("e2b-ca.pem"));
    assert!(tokio::process::Command::from(program).status().await.unwrap().success());
    until("no sandbox is left", async || deployment.sandboxes(&[]).await.is_empty()).await;
}

async fn passes_locally(program: impl FnOnce(String) -> Command) {
    let (deployment, _local) = Deployment::with_local("").await;
    std::fs::write(deployment.path("base.yaml"), "user: user").unwrap();
    deployment.ok("env create base --provider local --config base.yaml --max-sandboxes 12").await;
    passes(
        &deployment,
        program(std::env::var("LEASEHOLD_TEST_E2B").expect("set LEASEHOLD_TEST_E2B")),
    )
    .await;
}

const SDK_SCENARIOS: &str = "test_sandboxes.py test_commands.py test_files.py test_hosts.py";

#[tokio::test]
#[ignore = "needs the packages that .ci/e2b installs"]
async fn by_the_newest_python_sdk_and_langchain() {
    passes_locally(|dir| {
        pytest(format!("{dir}/newest/bin/python"), &format!("{SDK_SCENARIOS} test_langchain.py"))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the packages that .ci/e2b installs"]
async fn by_python_2_31_and_openais_agents() {
    passes_locally(|dir| {
        pytest(format!("{dir}/old/bin/python"), &format!("{SDK_SCENARIOS} test_openai_agents.py"))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the packages that .ci/e2b installs"]
async fn by_the_javascript_sdk() {
    passes_locally(|dir| {
        let mut node = Command::new(format!("{dir}/node/bin/node"));
        node.args(["--test-reporter=spec", &format!("{dir}/app/scenarios.test.mjs")]);
        node
    })
    .await;
}
