//! Keeps one organization's requests inside Daytona's rate limits, however many calls are open.
//!
//! Each kind of request waits for a turn in its lane. Polls pass through a narrower lane first, so
//! with more sandboxes each is polled less often, and other work still finds room.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::sleep;

const MINUTE: Duration = Duration::from_secs(60);
/// How many seconds' worth of requests may go at once, so a minute holds a fifth more at most.
const BURST: Duration = Duration::from_secs(12);
const POLL_BURST: Duration = Duration::from_secs(1);
/// A longer wait is left to the core, which holds no call open meanwhile.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(20);

/// The defaults, with their bursts, fit Daytona's lowest tier.
#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Limits {
    /// How many sandboxes to create a minute in one organization; a burst may add a fifth. Divide
    /// it among the workers that share the organization
    #[arg(
        long,
        env = "LEASEHOLD_DAYTONA_CREATES_PER_MINUTE",
        default_value = "240",
        value_name = "N"
    )]
    creates_per_minute: NonZeroU32,

    /// The same for starts, stops and deletes together, and again for all other requests to the API
    #[arg(
        long,
        env = "LEASEHOLD_DAYTONA_REQUESTS_PER_MINUTE",
        default_value = "8000",
        value_name = "N"
    )]
    requests_per_minute: NonZeroU32,
}

/// What Daytona counts apart.
#[derive(Clone, Copy)]
pub(super) enum Bucket {
    Create,
    Lifecycle,
    General,
}

pub(crate) struct Pacer {
    buckets: [Lane; 3],
    polls: Lane,
}

impl Pacer {
    pub(crate) fn new(limits: Limits) -> Self {
        let [create, other] =
            [limits.creates_per_minute, limits.requests_per_minute].map(|it| MINUTE / it.get());
        Self {
            buckets: [create, other, other].map(|gap| Lane::new(gap, BURST)),
            polls: Lane::new(other * 4 / 3, POLL_BURST),
        }
    }

    pub(super) fn lane(&self, bucket: Bucket) -> &Lane {
        &self.buckets[bucket as usize]
    }

    pub(super) async fn await_poll(&self) {
        while let Err(wait) = self.polls.await_turn().await {
            sleep(wait).await;
        }
    }
}

pub(super) struct Lane {
    gap: Duration,
    burst: Duration,
    times: Mutex<Times>,
}

struct Times {
    /// When the next request would go if there were no bursts.
    next: Instant,
    closed_until: Instant,
}

impl Lane {
    fn new(gap: Duration, burst: Duration) -> Self {
        let now = Instant::now();
        Self { gap, burst, times: Mutex::new(Times { next: now, closed_until: now }) }
    }

    /// Waits until a request may go, or says how long that would take if it is too long.
    pub(super) async fn await_turn(&self) -> Result<(), Duration> {
        loop {
            let wait = self.book(Instant::now())?;
            if !wait.is_zero() {
                sleep(wait).await;
            }
            if self.times.lock().closed_until <= Instant::now() {
                return Ok(());
            }
        }
    }

    /// Holds every request back, as Daytona has asked.
    pub(super) fn close_for(&self, wait: Duration) {
        let mut times = self.times.lock();
        times.closed_until = times.closed_until.max(Instant::now() + wait);
    }

    fn book(&self, now: Instant) -> Result<Duration, Duration> {
        let mut times = self.times.lock();
        let next = times.next.max(times.closed_until).max(now);
        let wait = (next - now).saturating_sub(self.burst).max(times.closed_until - now);
        if wait > LONGEST_WAIT {
            return Err(wait);
        }
        times.next = next + self.gap;
        Ok(wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_minute_holds_more_creates_than_the_lowest_tier_allows() {
        let (lane, start) = (Lane::new(MINUTE / 240, BURST), Instant::now());
        let mut sent = Vec::new();
        for second in 0..300 {
            let asked = Duration::from_secs(second);
            let waits = (0..500).filter_map(|_| lane.book(start + asked).ok());
            sent.extend(waits.map(|wait| asked + wait));
        }
        let in_a_minute =
            |from: Duration| sent.iter().filter(|at| (from..from + MINUTE).contains(*at)).count();
        let busiest = sent.iter().copied().map(in_a_minute).max().unwrap();
        assert!((280..=300).contains(&busiest), "{busiest}");
    }

    #[test]
    fn a_closed_lane_lets_no_burst_through() {
        let lane = Lane::new(MINUTE / 240, BURST);
        lane.close_for(Duration::from_secs(10));
        assert!(lane.book(Instant::now()).unwrap() > Duration::from_secs(5));
        lane.close_for(MINUTE);
        assert!(lane.book(Instant::now()).unwrap_err() > LONGEST_WAIT);
    }
}
