//! A span and a measurement for each gRPC call that a server takes, from its headers to its trailers.

use std::collections::HashSet;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures::future::BoxFuture;
use http::{HeaderMap, Request, Response};
use http_body::{Body, Frame};
use opentelemetry::KeyValue;
use opentelemetry::metrics::Histogram;
use opentelemetry::trace::Status;
use prost::Message;
use tonic::Code;
use tower::{Layer, Service};
use tracing::{Instrument, Span, field};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::TraceParent;

/// gRPC's names for its codes, by number.
const CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

/// Traces and times each call. A handler may record `tenant` and `id` in its call's span.
///
/// It observes only known methods, so that callers cannot create arbitrary metric labels.
#[derive(Clone)]
pub struct ObserveCalls {
    methods: Arc<HashSet<Arc<str>>>,
    durations: Histogram<f64>,
}

impl ObserveCalls {
    /// Observes every method of an encoded `FileDescriptorSet`.
    pub fn new(descriptors: &[u8]) -> Result<Self, prost::DecodeError> {
        let mut methods = HashSet::new();
        for file in prost_types::FileDescriptorSet::decode(descriptors)?.file {
            for service in &file.service {
                let name = format!("{}.{}", file.package(), service.name());
                methods
                    .extend(service.method.iter().map(|it| format!("{name}/{}", it.name()).into()));
            }
        }
        let description = "How long gRPC calls took, by method and status code.";
        let durations = crate::durations("leasehold.call.duration", description);
        Ok(Self { methods: Arc::new(methods), durations })
    }

    fn begin<B>(&self, request: &Request<B>) -> Option<Call> {
        let method = self.methods.get(request.uri().path().strip_prefix('/')?)?.clone();
        let span = tracing::info_span!(
            parent: None,
            "call",
            otel.name = &*method,
            otel.kind = "server",
            rpc.method = &*method,
            tenant = field::Empty,
            id = field::Empty,
        );
        if let Some(parent) = TraceParent::from_headers(request.headers()) {
            parent.adopt(&span);
        }
        let durations = self.durations.clone();
        Some(Call { span, method, began: Instant::now(), code: Code::Cancelled, durations })
    }
}

impl<S> Layer<S> for ObserveCalls {
    type Service = Observed<S>;

    fn layer(&self, inner: S) -> Observed<S> {
        Observed { layer: self.clone(), inner }
    }
}

/// A service under [`ObserveCalls`].
#[derive(Clone)]
pub struct Observed<S> {
    layer: ObserveCalls,
    inner: S,
}

impl<S, In, Out> Service<Request<In>> for Observed<S>
where
    S: Service<Request<In>, Response = Response<Out>>,
    S::Future: Send + 'static,
{
    type Response = Response<ObservedBody<Out>>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Self::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let mut call = self.layer.begin(&request);
        let span = call.as_ref().map_or_else(Span::none, |call| call.span.clone());
        let answer = self.inner.call(request).instrument(span);
        Box::pin(async move {
            let response = answer.await?;
            if let Some(call) = &mut call {
                call.record_status(response.headers());
            }
            Ok(response.map(|inner| ObservedBody { inner, call }))
        })
    }
}

pin_project_lite::pin_project! {
    /// The body of an [`Observed`] response. The call ends when this is dropped.
    pub struct ObservedBody<B> {
        #[pin]
        inner: B,
        call: Option<Call>,
    }
}

impl<B: Body> Body for ObservedBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let this = self.project();
        let Some(call) = this.call else { return this.inner.poll_frame(context) };
        let frame = ready!(call.span.in_scope(|| this.inner.poll_frame(context)));
        if let Some(trailers) = frame.as_ref().and_then(|it| it.as_ref().ok()?.trailers_ref()) {
            call.record_status(trailers);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }
}

/// A call under way. If it is dropped before it has a status, its caller went away.
struct Call {
    span: Span,
    method: Arc<str>,
    began: Instant,
    code: Code,
    durations: Histogram<f64>,
}

impl Call {
    fn record_status(&mut self, headers: &HeaderMap) {
        if let Some(status) = headers.get("grpc-status") {
            self.code = Code::from_bytes(status.as_bytes());
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        use Code::*;
        let (code, seconds) = (CODES[self.code as usize], self.began.elapsed().as_secs_f64());
        let labels = [KeyValue::new("method", self.method.clone()), KeyValue::new("code", code)];
        self.durations.record(seconds, &labels);
        self.span.set_attribute("rpc.system.name", "grpc");
        self.span.set_attribute("rpc.response.status_code", code);
        // The other codes are the caller's fault, not the server's.
        if matches!(self.code, Unknown | DeadlineExceeded | Internal | Unavailable | DataLoss) {
            self.span.set_status(Status::error(code));
        }
        self.span.in_scope(|| tracing::debug!(code, seconds, "the call ended"));
    }
}
