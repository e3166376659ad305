//! Passes a response's body on, and gives up on a browser that stops reading it.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::{BoxBody, UnsyncBoxBody};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;

pub(crate) type Error = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Body = BoxBody<Bytes, Error>;
/// One of the gateway's own, before it is [`watched`].
pub(crate) type Response = http::Response<UnsyncBoxBody<Bytes, Error>>;

pub(crate) fn fixed(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(Error::from).boxed()
}

pub(crate) fn plain(body: Incoming) -> Body {
    body.map_err(Error::from).boxed()
}

/// The same body. It keeps `guard` until it has been read, or has been left unread for `patience`.
///
/// That takes a task, since nothing polls a body while its browser has no room for more.
pub(crate) fn watched<B>(mut body: B, patience: Duration, guard: impl Send + 'static) -> Body
where
    B: hyper::body::Body<Data = Bytes, Error: Into<Error> + Send> + Unpin + Send + 'static,
{
    if body.is_end_stream() {
        return fixed("");
    }
    let (sender, passed) = mpsc::channel(2);
    tokio::spawn(async move {
        let (_guard, Ok(for_error)) = (guard, sender.reserve().await) else { return };
        let pass = async {
            while let Some(frame) = body.frame().await.transpose().map_err(Into::into)? {
                timeout(patience, sender.reserve()).await??.send(Ok(frame));
            }
            Ok(())
        };
        tokio::select! {
            outcome = pass => outcome.unwrap_or_else(|error| for_error.send(Err(error))),
            () = sender.closed() => {}
        }
    });
    StreamBody::new(ReceiverStream::new(passed)).boxed()
}
