//! Screens a worker's responses for what tonic would take on trust.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use http::{HeaderMap, Response};
use http_body_util::{BodyExt, Limited};
use tonic::body::Body;
use tonic::transport::Channel;
use tower::util::MapResponse;

const DETAILS: &str = "grpc-status-details-bin";
const MAX_ANSWER_BYTES: usize = 4 << 20;

pub(crate) type Connection = MapResponse<Channel, fn(Response<Body>) -> Response<Body>>;

/// tonic bounds each message of a unary call, but would read on through any number of them.
pub(super) fn for_calls(channel: Channel) -> Connection {
    MapResponse::new(channel, |response| {
        screen(response).map(|body| Body::new(Limited::new(body, MAX_ANSWER_BYTES)))
    })
}

pub(super) fn for_stream(channel: Channel) -> Connection {
    MapResponse::new(channel, screen)
}

fn screen(mut response: Response<Body>) -> Response<Body> {
    screen_details(response.headers_mut());
    response.map(|body| {
        Body::new(body.map_frame(|mut frame| {
            frame.trailers_mut().map(screen_details);
            frame
        }))
    })
}

/// tonic panics on an error's details that are not base64. Without them the error is untyped, and
/// so proves nothing.
fn screen_details(headers: &mut HeaderMap) {
    let Some(text) = headers.remove(DETAILS) else { return };
    let unpadded = text.to_str().unwrap_or("!").trim_end_matches('=');
    if let (Ok(_), Ok(value)) = (BASE64_STANDARD_NO_PAD.decode(unpadded), unpadded.parse()) {
        headers.insert(DETAILS, value);
    }
}
