//! Ends a call from outside its handler, with a proper status, whether or not it has begun to answer.

use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http_body::Frame;
use tonic::Status;

use crate::error::Error;

/// Answers as `handler` does until `cause` resolves, and then with that. `cause`, with all that it
/// holds, lives exactly as long as the call.
pub(super) async fn cut_off(
    handler: impl Future<Output = Response>,
    cause: impl Future<Output = Error> + Send + 'static,
) -> Response {
    let mut cause = cause.boxed();
    tokio::select! {
        biased;
        response = handler => response.map(|body| Body::new(Until(Some((body, cause))))),
        error = &mut cause => Status::from(error).into_http(),
    }
}

struct Until(Option<(Body, BoxFuture<'static, Error>)>);

impl http_body::Body for Until {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Some((body, cause)) = &mut self.0 else { return Poll::Ready(None) };
        // tonic puts only whole messages in a frame, so trailers can follow any.
        let Poll::Ready(error) = cause.poll_unpin(context) else {
            return Pin::new(body).poll_frame(context);
        };
        self.0 = None;
        let mut trailers = http::HeaderMap::new();
        let written = Status::from(error).add_header(&mut trailers).map_err(axum::Error::new);
        Poll::Ready(Some(written.map(|()| Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }
}
