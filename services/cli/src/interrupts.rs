//! The signals with which a person or a supervisor asks this process to stop.

use std::io;

use leasehold_client::v1::Signal;
use tokio::signal::unix::{self, SignalKind};

/// Once this exists, SIGINT, SIGTERM and SIGHUP no longer kill the process; they queue here.
pub(crate) struct Interrupts([unix::Signal; 3]);

impl Interrupts {
    pub(crate) fn catch() -> io::Result<Self> {
        let [int, term, hup] =
            [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()]
                .map(unix::signal);
        Ok(Self([int?, term?, hup?]))
    }

    pub(crate) async fn next(&mut self) -> Signal {
        let [int, term, hup] = &mut self.0;
        tokio::select! {
            _ = int.recv() => Signal::Int,
            _ = term.recv() => Signal::Term,
            _ = hup.recv() => Signal::Hup,
        }
    }
}
