//! Daytona's API, of the platform that it calls v0: routes, bodies, statuses and rate limits.
//!
//! Nothing here knows what Leasehold keeps in a name or a label, or draws a conclusion from an
//! answer. No body is logged or quoted, as bodies carry variables and tokens in clear.

mod api;
mod failure;
mod http;
mod model;
mod pace;
mod sockets;
mod toolbox;

pub(crate) use self::api::Api;
pub(crate) use self::failure::{Answer, Failure, Kind, printable};
pub(crate) use self::http::{Key, client};
pub(crate) use self::model::{
    Identity, Labels, NewSandbox, Phase, Right, Sandbox, Snapshot, SnapshotPhase, Source,
};
pub(crate) use self::pace::{Limits, Pacer};
pub(crate) use self::sockets::{Keyboard, Log, Screen, Stream};
pub(crate) use self::toolbox::{SessionCommand, Toolbox};
