//! Daytona's API, of the platform that it calls v0: routes, bodies, statuses and rate limits.
//!
//! Nothing here knows what Leasehold keeps in a name or a label, or draws a conclusion from an
//! answer. No body is logged or quoted, as bodies carry variables and tokens in clear.

mod api;
mod failure;
mod http;
mod model;
mod rate_limit;
mod sockets;
mod toolbox;

pub(crate) use self::api::Api;
pub(crate) use self::failure::{Failure, Kind, Result, printable, tolerate};
pub(crate) use self::http::{Key, client};
pub(crate) use self::model::{
    KeyInfo, Labels, NewSandbox, Phase, Sandbox, Snapshot, SnapshotPhase, Source,
};
pub(crate) use self::rate_limit::{Limits, RateLimiter};
pub(crate) use self::sockets::{Log, PtyReader, PtyWriter, Stream};
pub(crate) use self::toolbox::{SessionCommand, Toolbox};
