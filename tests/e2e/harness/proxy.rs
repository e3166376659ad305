//! A worker that keeps no state and passes each call on, as a real one does to its backend.
//!
//! It runs as a process of its own, so that it can be killed and frozen in the middle of a call.

use std::convert::Infallible;
use std::process::Command;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use leasehold_proto::provider::v1::worker_service_client::WorkerServiceClient;
use leasehold_proto::provider::v1::{Capability, DescribeRequest};
use leasehold_transport::Address;
use tonic::Status;
use tonic::body::Body;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::transport::Channel;
use tower::{Service, ServiceExt};

use super::dial;

const PLAN: &str = "TEST_PROXY_PLAN";

/// This test binary, told to run [`main`] alone.
pub(super) fn command(listen: &Address, upstream: &Address, withheld: &[Capability]) -> Command {
    let names = withheld.iter().map(|capability| capability.short_name().to_owned());
    let plan: Vec<_> =
        [listen.to_string(), upstream.to_string()].into_iter().chain(names).collect();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", "harness::proxy::main", "--ignored", "--nocapture"])
        .env(PLAN, plan.join("\n"));
    command
}

#[tokio::test]
#[ignore = "not a test: the harness starts it as a worker's process"]
async fn main() {
    let plan = std::env::var(PLAN).expect("only the harness starts this");
    let mut plan = plan.lines();
    let [listen, upstream] = [(); 2].map(|()| plan.next().unwrap().parse::<Address>().unwrap());
    let withheld = plan.map(|name| Capability::from_short_name(name).unwrap()).collect();
    let (_reporter, health) = tonic_health::server::health_reporter();
    let routes = Routes::new(health).add_service(Proxy { upstream: dial(&upstream), withheld });
    listen
        .bind()
        .await
        .unwrap()
        .serve(routes, std::future::pending(), Duration::ZERO)
        .await
        .unwrap();
}

#[derive(Clone)]
struct Proxy {
    upstream: Channel,
    withheld: Vec<Capability>,
}

impl NamedService for Proxy {
    const NAME: &str = "leasehold.provider.v1.WorkerService";
}

impl Proxy {
    async fn answer(self, request: http::Request<Body>) -> http::Response<Body> {
        let method = request.uri().path().rsplit('/').next().unwrap().to_ascii_uppercase();
        if self.withheld.iter().any(|capability| capability.short_name().replace('_', "") == method)
        {
            return Status::unimplemented("this capability is withheld").into_http();
        }
        if method != "DESCRIBE" {
            let passed_on = self.upstream.oneshot(request).await;
            return passed_on
                .unwrap_or_else(|error| Status::unavailable(error.to_string()).into_http());
        }
        let describe = tower::service_fn(|_: tonic::Request<DescribeRequest>| {
            let Self { upstream, withheld } = self.clone();
            async move {
                let mut answer =
                    WorkerServiceClient::new(upstream).describe(DescribeRequest {}).await?;
                answer
                    .get_mut()
                    .capabilities
                    .retain(|&it| withheld.iter().all(|&not| i32::from(not) != it));
                Ok(answer)
            }
        });
        tonic::server::Grpc::new(tonic_prost::ProstCodec::default()).unary(describe, request).await
    }
}

impl Service<http::Request<Body>> for Proxy {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let proxy = self.clone();
        Box::pin(async move { Ok(proxy.answer(request).await) })
    }
}
