//! Previews, through the real gateway to a server in a local sandbox.

mod browser;
mod console;
pub(crate) mod e2b;

use std::process::Command;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use leasehold_client::Client;
use leasehold_client::v1::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{Deployment, Local, Outcome, Process, reason, until};

const PREVIEW_URL: &str = "--preview-url http://*.preview.test";

pub(crate) struct Site {
    gateway: Process,
    address: String,
    pub(crate) deployment: Deployment,
    _local: Local,
}

/// A gateway of the deployment, and its address.
pub(crate) async fn gateway(deployment: &Deployment, flags: &str) -> (Process, String) {
    let mut command = deployment
        .command(&format!("gateway --listen 127.0.0.1:0 {PREVIEW_URL} --log debug {flags}"));
    command.env_remove("LEASEHOLD_TOKEN");
    let mut gateway = Process::spawn(
        command,
        deployment.path(&format!("gateway-{:08x}.log", rand::random::<u32>())),
    );
    let address = gateway.word_after("listens on").await;
    (gateway, address)
}

async fn send(address: &str, request: http::request::Builder, body: Vec<u8>) -> Response<Incoming> {
    let stream = TokioIo::new(TcpStream::connect(address).await.unwrap());
    let (mut sender, driver) = hyper::client::conn::http1::handshake(stream).await.unwrap();
    tokio::spawn(driver.with_upgrades());
    sender.send_request(request.body(Full::<Bytes>::from(body)).unwrap()).await.unwrap()
}

impl Site {
    pub(crate) async fn start(flags: &str) -> Self {
        let (deployment, _local) =
            Deployment::with_local(&format!("{PREVIEW_URL} --log debug")).await;
        crate::tls::issue(deployment.dir.path(), "server");
        let (gateway, address) = gateway(&deployment, flags).await;
        Self { gateway, address, deployment, _local }
    }

    /// A lease whose server runs in the background, and its preview's host name.
    pub(crate) async fn serve(&self, flags: &str) -> (Lease, String) {
        let lease = self.deployment.acquire(&format!("local {flags}")).await;
        let start = leasehold_client::command([
            "sh",
            "-c",
            r#"python3 -c "$0" >/dev/null 2>&1 &"#,
            include_str!("server.py"),
        ]);
        self.deployment.client.run(&lease.id, start).await.unwrap();
        self.deployment.ok(&format!("ports {} --wait 3000", lease.id)).await;
        let host = self.host(&lease, 3000).await;
        (lease, host)
    }

    async fn host(&self, lease: &Lease, port: u16) -> String {
        let url = self.deployment.ok(&format!("url {} {port}", lease.id)).await;
        url.strip_prefix("http://").unwrap().strip_suffix('/').unwrap().into()
    }

    async fn send(
        &self,
        host: &str,
        request: http::request::Builder,
        body: Vec<u8>,
    ) -> Response<Incoming> {
        send(&self.address, request.header("host", host), body).await
    }

    async fn get(&self, host: &str, path: &str) -> Response<Incoming> {
        self.send(host, Request::get(path), Vec::new()).await
    }

    pub(crate) async fn status(&self, host: &str, path: &str) -> u16 {
        self.get(host, path).await.status().as_u16()
    }

    async fn socket(&self, host: &str) -> TokioIo<hyper::upgrade::Upgraded> {
        let request =
            Request::get("/socket").header("connection", "upgrade").header("upgrade", "websocket");
        TokioIo::new(hyper::upgrade::on(self.send(host, request, Vec::new()).await).await.unwrap())
    }
}

async fn body(response: Response<Incoming>) -> Bytes {
    response.collect().await.unwrap().to_bytes()
}

#[tokio::test]
#[ignore = "needs python3"]
async fn with_python_a_preview_carries_requests_events_and_websockets_and_its_host_is_never_logged()
{
    let mut site = Site::start("--metrics-listen 127.0.0.1:0").await;
    let (lease, host) = site.serve("--egress none").await;
    let request = Request::get("/a%20b?c=1")
        .header("origin", format!("http://{host}"))
        .header("authorization", format!("Bearer {}", site.deployment.token));
    let response = site.send(&host, request, Vec::new()).await;
    assert_eq!(response.headers()["set-cookie"], "session=1");
    let seen: serde_json::Value = serde_json::from_slice(&body(response).await).unwrap();
    assert_eq!(
        seen,
        serde_json::json!({"path": "/a%20b?c=1", "host": "localhost:3000", "origin": "http://localhost:3000"})
    );

    let redirect = site.get(&host, "/redirect").await;
    assert_eq!(
        Vec::from_iter(redirect.headers().get_all("location")),
        [&format!("http://{host}/there")]
    );
    let peer = async || body(site.get(&host, "/peer").await).await;
    until("a connection is used again", async || peer().await == peer().await).await;
    assert_eq!(site.send(&host, Request::post("/hang-up"), Vec::new()).await.status(), 502);
    assert_eq!(site.deployment.ok(&format!("exec {} -- cat posts", lease.id)).await, "x");

    let large = Vec::from_iter((0..5_000_000_u32).map(|it| (it % 251) as u8));
    assert!(body(site.send(&host, Request::post("/"), large.clone()).await).await == large);
    let many = futures::future::join_all((0..200).map(|_| site.status(&host, "/"))).await;
    assert_eq!(many, [200; 200]);

    let mut events = site.get(&host, "/events").await.into_body();
    assert_eq!(events.frame().await.unwrap().unwrap().into_data().unwrap(), "data: first\n\n");
    site.deployment.ok(&format!("exec {} -- touch go", lease.id)).await;
    assert_eq!(events.collect().await.unwrap().to_bytes(), "data: second\n\n");
    let (mut socket, mut answer) = (site.socket(&host).await, [0; 5]);
    socket.write_all(b"ping\n").await.unwrap();
    socket.read_exact(&mut answer).await.unwrap();
    assert_eq!(&answer, b"PING\n");

    assert_eq!(site.status(&host, "/nonsense").await, 502);
    assert_eq!(site.status(&site.host(&lease, 3001).await, "/").await, 502);
    for other in [
        "lhp-0.preview.test",
        "preview.test",
        &format!("a.{host}"),
        &host.replace("preview", "other"),
    ] {
        assert_eq!(site.status(other, "/").await, 404, "{other}");
    }

    let url = site.gateway.word_after("metrics are at").await;
    site.address = url.trim_start_matches("http://").trim_end_matches("/metrics").into();
    let metrics =
        String::from_utf8(body(site.get("localhost", "/metrics").await).await.into()).unwrap();
    assert!(
        metrics.contains(
            r#"leasehold_gateway_request_duration_seconds_count{route="preview",status="502"} 3"#
        ),
        "{metrics}"
    );
    let (token, events) =
        (host.split('.').next().unwrap(), site.deployment.ok("events --json").await);
    assert!(
        events.contains("preview_created") && site.gateway.log().contains("the response began")
    );
    for text in [metrics, events, site.gateway.log(), site.deployment.cores[0].log()] {
        assert!(!text.contains(token));
    }
}

#[tokio::test]
#[ignore = "needs python3"]
async fn with_python_a_preview_opens_one_port_until_it_is_revoked_or_its_key_or_its_lease_ends() {
    let mut site = Site::start("").await;
    let (lease, host) = site.serve("--reuse-key k").await;
    let other_replica = site.deployment.add_core().await;
    let (deployment, id) = (&site.deployment, &lease.id);
    let token = host.split('.').next().unwrap();
    let visitor = Client::new(deployment.core_address(0), token).unwrap();
    assert_eq!(
        reason(visitor.run(id, leasehold_client::command(["true"])).await),
        ErrorReason::PermissionDenied
    );
    assert_eq!(reason(visitor.connect_port(id, 3001).await), ErrorReason::InvalidArgument);

    let (kept, mut socket) = (site.host(&lease, 3000).await, site.socket(&host).await);
    let mut elsewhere = other_replica.connect_preview(token).await.unwrap();
    deployment.fails(&format!("url {id} --revoke="), &["--revoke"]).await;
    let listed = deployment.json(&format!("url {id} --list")).await;
    assert_eq!(site.status(&host, "/").await, 200);
    deployment
        .ok(&format!("url {id} --revoke={}", listed["previews"][1]["id"].as_str().unwrap()))
        .await;
    assert!(!matches!(socket.read(&mut [0]).await, Ok(1..)));
    elsewhere.read(&mut [0]).await.unwrap_err();
    assert_eq!((site.status(&host, "/").await, site.status(&kept, "/").await), (404, 200));

    let key = deployment.json("key create --role caller").await;
    let mut url = deployment.command(&format!("url {id} 3000"));
    url.env("LEASEHOLD_TOKEN", key["token"].as_str().unwrap());
    let theirs = Outcome::of(url, b"").await.ok().replace("http://", "").replace('/', "");
    assert_eq!(site.status(&theirs, "/").await, 200);
    deployment.ok(&format!("key revoke {}", key["key"]["id"].as_str().unwrap())).await;
    until("it ends with its key", async || site.status(&theirs, "/").await == 404).await;

    // The server runs on, under the next lease.
    deployment.ok(&format!("lease release {id} --keep=running")).await;
    let next = deployment.acquire("local --reuse-key k").await;
    assert_eq!(site.status(&kept, "/").await, 404);
    assert_eq!(site.status(&site.host(&next, 3000).await, "/").await, 200);
    deployment.fails(&format!("url {id} 3000"), &["LEASE_ENDED"]).await;
}

#[tokio::test]
#[ignore = "needs python3"]
async fn with_python_the_gateway_bounds_its_requests_shows_its_health_and_outlives_the_core() {
    let mut site = Site::start("--max-requests 2 --response-timeout 2s").await;
    let (_, host) = site.serve("").await;
    assert_eq!(site.status(&host, "/silent").await, 504);
    let held = [site.socket(&host).await, site.socket(&host).await];
    assert_eq!((site.status(&host, "/").await, site.status("any", "/healthz").await), (503, 200));
    drop(held);
    until("there is room again", async || site.status(&host, "/").await == 200).await;

    assert_eq!(site.status("gateway.preview.test", "/healthz").await, 200);

    site.deployment.cores[0].kill();
    assert_eq!((site.status(&host, "/").await, site.status("any", "/healthz").await), (503, 503));
    site.deployment.revive_core(0).await;
    until("it serves again", async || site.status(&host, "/").await == 200).await;
    site.gateway.signal(rustix::process::Signal::TERM);
    assert!(site.gateway.exit().await.success());
}

#[tokio::test]
#[ignore = "needs python3"]
async fn with_python_neither_a_silent_server_nor_a_browser_that_stops_reading_keeps_others_out() {
    let site = Site::start("--max-requests 33 --send-timeout 1s").await;
    let ((lease, silent), (_, host)) = (site.serve("").await, site.serve("").await);
    let crowd = futures::future::join_all((0..40).map(|_| site.status(&silent, "/silent")));
    let other = async {
        let threads = format!("exec {} -- sh -c 'grep -h ^Threads /proc/*/status'", lease.id);
        site.deployment.until_prints(&threads, "33").await;
        assert_eq!(site.status(&host, "/").await, 200);
        let upgrade =
            Request::get("/endless").header("connection", "upgrade").header("upgrade", "websocket");
        for request in [Request::get("/endless"), upgrade] {
            let mut unread = site.send(&host, request, Vec::new()).await;
            assert_ne!(unread.status(), 503);
            let _socket = hyper::upgrade::on(&mut unread).await;
            until("it is given up", async || site.status(&host, "/").await == 200).await;
        }
    };
    tokio::select! { statuses = crowd => panic!("{statuses:?}"), () = other => {} }
}

#[tokio::test]
async fn a_lease_has_only_so_many_previews_and_none_without_a_gateway() {
    let (deployment, _sim) = Deployment::with_sim(PREVIEW_URL).await;
    let request = CreatePreviewRequest { lease_id: deployment.acquire("sim").await.id, port: 80 };
    let create = async || deployment.client.ports().create_preview(request.clone()).await;
    let made = futures::future::join_all((0..105).map(|_| create())).await;
    assert_eq!(made.iter().flatten().count(), 100);
    assert_eq!(reason(create().await), ErrorReason::QuotaExceeded);

    let (deployment, _sim) = Deployment::with_sim("").await;
    deployment
        .fails(&format!("url {} 80", deployment.acquire("sim").await.id), &["--preview-url"])
        .await;
    deployment.fails("gateway --listen 0.0.0.0:0", &["without TLS"]).await;
    deployment.fails("gateway --preview-url https://preview.test", &["https://*."]).await;
}

#[tokio::test]
#[ignore = "needs curl"]
async fn with_curl_it_speaks_both_versions_of_http_over_tls() {
    let site = Site::start("--tls-cert server.pem --tls-key server.key").await;
    let (_, host) = site.serve("").await;
    for version in ["1.1", "2"] {
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--noproxy", "*", "--cacert"]).arg(site.deployment.path("server-ca.pem"));
        curl.args([
            &format!("--http{version}"),
            "-H",
            &format!("Host: {host}"),
            "-w",
            " %{http_version}",
            &site.address,
        ]);
        let output = Outcome::of(curl, b"").await.ok();
        assert!(output.contains("localhost:3000") && output.ends_with(version), "{output}");
    }
}
