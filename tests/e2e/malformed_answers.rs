//! A worker that says it is healthy, and then answers with nonsense or without end.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::{StreamExt, stream};
use leasehold_client::v1::{Lease, ResourceState};
use leasehold_proto::provider::v1 as plugin;
use leasehold_transport::Address;
use parking_lot::Mutex;
use prost::Message;
use tonic::Status;
use tower::ServiceExt;

use crate::cleanup::LONG_COOLDOWN;
use crate::harness::{Deployment, Simulated, dial};

type Answer = fn() -> Response;

fn framed(message: &[u8]) -> Bytes {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}

fn grpc(frames: impl Iterator<Item = Bytes> + Send + 'static) -> Response {
    let frames = stream::iter(frames).then(async |frame| {
        tokio::task::yield_now().await;
        Ok::<_, Infallible>(frame)
    });
    ([("content-type", "application/grpc")], Body::from_stream(frames)).into_response()
}

/// Nothing here may be taken for a success, least of all for "gone".
const NONSENSE: [(&str, Answer); 7] = [
    ("a web page", || "<html>It works!</html>".into_response()),
    ("bytes that are no message", || grpc([framed(&[0xff; 9])].into_iter())),
    ("a message of 4 GiB", || {
        let header = Bytes::from_static(&[0, 0xff, 0xff, 0xff, 0xff]);
        grpc([header].into_iter().chain(std::iter::repeat(vec![0; 1 << 16].into())))
    }),
    ("messages without end", || grpc(std::iter::repeat(framed(&[]).repeat(1000).into()))),
    ("half a message", || grpc([framed(&[0; 100]).slice(..50)].into_iter())),
    ("silence", || {
        let never = Body::from_stream(stream::pending::<Result<Bytes, Infallible>>());
        ([("content-type", "application/grpc")], never).into_response()
    }),
    ("a malformed error", || {
        let headers =
            [("grpc-status", "5"), ("grpc-message", "%00%1b%ff"), ("grpc-status-details-bin", "!")];
        (headers, ()).into_response()
    }),
];

/// The provider `bad`, whose calls but for `Describe` get whatever `answer` then is.
struct MalformedWorker {
    sim: Simulated,
    answer: Arc<Mutex<Option<Answer>>>,
}

impl MalformedWorker {
    async fn start(deployment: &Deployment) -> Self {
        let (sim, answer) =
            (deployment.simulated("bad").await, Arc::new(Mutex::new(None::<Answer>)));
        let (upstream, chosen) = (dial(&sim.worker.address), answer.clone());
        let routes = axum::Router::new().fallback(async move |request: axum::extract::Request| {
            let is_spared =
                ["/Describe", "/Check"].iter().any(|it| request.uri().path().ends_with(it));
            let chosen = chosen.lock().filter(|_| !is_spared);
            match chosen {
                Some(answer) => answer(),
                None => match upstream.oneshot(request.map(tonic::body::Body::new)).await {
                    Ok(response) => response.into_response(),
                    Err(error) => Status::unavailable(error.to_string()).into_http(),
                },
            }
        });
        let address = Address::Unix(deployment.path("malformed"));
        let listener = address.bind().await.unwrap();
        tokio::spawn(listener.serve(routes.into(), std::future::pending(), Duration::ZERO));
        deployment.ok(&format!("provider update bad --endpoint {address}")).await;
        Self { sim, answer }
    }
}

async fn assert_unharmed(deployment: &mut Deployment) {
    let Lease { id, .. } = deployment.acquire("well").await;
    deployment.ok(&format!("lease release {id} --wait")).await;
    deployment.ok("status").await;
    let core = &mut deployment.cores[0];
    assert!(core.is_running() && !core.log().contains("panicked"), "{}", core.log());
    assert!(core.peak_memory() < 150, "{} MiB", core.peak_memory());
}

#[tokio::test(flavor = "multi_thread")]
async fn nonsense_fails_its_own_calls_ends_no_row_and_harms_no_other_provider() {
    let mut deployment = Deployment::with(&format!("{LONG_COOLDOWN} --call-timeout 2s")).await;
    let (bad, _well) =
        (MalformedWorker::start(&deployment).await, deployment.simulated("well").await);
    let (held, pending) = (deployment.acquire("bad").await, deployment.acquire("bad").await);
    for (what, answer) in NONSENSE {
        eprintln!("the worker answers with {what}");
        *bad.answer.lock() = Some(answer);
        deployment.release(&pending).await;
        let lines = [
            format!("exec {} -- true", held.id),
            format!("cleanup retry {}", pending.sandbox_id),
            "env probe bad".into(),
            "sandbox reconcile --provider bad".into(),
        ];
        let outcomes =
            futures::future::join_all(lines.iter().map(|line| deployment.cli(line))).await;
        for (line, outcome) in lines.iter().zip(outcomes) {
            assert!(!outcome.stderr.contains("INTERNAL"), "{what}: {line}: {outcome:?}");
            assert!(!line.starts_with("exec") || outcome.code != Some(0), "{what}");
        }
        assert_eq!(
            deployment.row(&pending.sandbox_id).await.state(),
            ResourceState::PendingCleanup,
            "{what}"
        );
        assert_eq!(deployment.row(&held.sandbox_id).await.state(), ResourceState::Leased, "{what}");
        assert_unharmed(&mut deployment).await;
    }

    *bad.answer.lock() = None;
    deployment.release(&held).await;
    crate::harness::until("all is cleaned up", async || {
        deployment.cli("cleanup retry --provider bad").await;
        bad.sim.ids().is_empty()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn output_without_end_is_cut_at_the_timeout_or_the_end_of_the_lease() {
    let mut deployment = Deployment::with("--call-timeout 2s").await;
    let (bad, _well) =
        (MalformedWorker::start(&deployment).await, deployment.simulated("well").await);
    let lease = deployment.acquire("bad").await;
    *bad.answer.lock() = Some(|| {
        use plugin::exec_response::Output::{Started, Stdout};
        let frame = |output| framed(&plugin::ExecResponse { output: Some(output) }.encode_to_vec());
        let flood = std::iter::repeat(frame(Stdout(vec![b'x'; 1 << 16].into())));
        grpc([frame(Started(Default::default()))].into_iter().chain(flood))
    });
    let client = deployment.client.clone();
    let mut command = leasehold_client::command(["true"]);
    let endless = client.run(&lease.id, command.clone());
    command.timeout = Duration::from_millis(100).try_into().ok();
    let meanwhile = async {
        let error = client.run(&lease.id, command).await.unwrap_err();
        assert!(error.to_string().contains("did not end the command at its timeout"), "{error}");
        assert_unharmed(&mut deployment).await;
        deployment.release(&lease).await;
    };
    let (endless, ()) = tokio::join!(endless, meanwhile);
    assert_eq!(crate::harness::reason(endless), leasehold_client::v1::ErrorReason::LeaseEnded);
}
