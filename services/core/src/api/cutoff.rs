//! Ends a call from outside its handler, with a proper status, whether or not it has begun to answer.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http_body::Frame;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use crate::error::Error;

/// Answers as `handler` does until `cause` resolves, and then with that. `cause`, with all that it
/// holds, lives no longer than the call.
pub(super) async fn cut_off(
    handler: impl Future<Output = Response>,
    cause: impl Future<Output = Error> + Send + 'static,
) -> Response {
    let mut cause = cause.boxed();
    tokio::select! {
        biased;
        response = handler => response.map(|body| Body::new(Until::new(body, cause))),
        error = &mut cause => Status::from(error).into_http(),
    }
}

struct Until {
    /// `None` once it has been cut.
    body: Arc<Mutex<Option<Body>>>,
    /// A task, since nothing polls the body of a call whose reader has stalled. `None` once its
    /// status has been sent.
    cutter: Option<AbortOnDropHandle<Error>>,
}

impl Until {
    fn new(body: Body, cause: BoxFuture<'static, Error>) -> Self {
        let body = Arc::new(Mutex::new(Some(body)));
        let shared = Arc::downgrade(&body);
        let cut =
            cause.inspect(move |_| drop(shared.upgrade().and_then(|body| body.lock().take())));
        Self { body, cutter: Some(AbortOnDropHandle::new(tokio::spawn(cut))) }
    }
}

impl http_body::Body for Until {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if let Some(body) = &mut *self.body.lock()
            && let Poll::Ready(frame) = Pin::new(body).poll_frame(context)
        {
            return Poll::Ready(frame);
        }
        let Some(cutter) = &mut self.cutter else { return Poll::Ready(None) };
        let error = ready!(cutter.poll_unpin(context)).unwrap_or_else(Error::internal);
        self.cutter = None;
        // tonic puts only whole messages in a frame, so trailers can follow any.
        let mut trailers = http::HeaderMap::new();
        let written = Status::from(error).add_header(&mut trailers).map_err(axum::Error::new);
        Poll::Ready(Some(written.map(|()| Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.lock().as_ref().map_or(self.cutter.is_none(), Body::is_end_stream)
    }
}
