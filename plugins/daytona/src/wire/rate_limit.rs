//! Keeps one organization's requests inside Daytona's rate limits, however many calls are open.
//!
//! Each class of request has a token bucket. Polls first pass through a slower bucket, so with more
//! sandboxes each is polled less often, and other requests are not starved.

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

/// The requests that Daytona limits separately.
#[derive(Clone, Copy)]
pub(super) enum RequestClass {
    Create,
    Lifecycle,
    General,
}

pub(crate) struct RateLimiter {
    buckets: [TokenBucket; 3],
    polls: TokenBucket,
}

impl RateLimiter {
    pub(crate) fn new(limits: Limits) -> Self {
        let [create, other] =
            [limits.creates_per_minute, limits.requests_per_minute].map(|it| MINUTE / it.get());
        Self {
            buckets: [create, other, other].map(|interval| TokenBucket::new(interval, BURST)),
            polls: TokenBucket::new(other * 4 / 3, POLL_BURST),
        }
    }

    pub(super) fn bucket(&self, class: RequestClass) -> &TokenBucket {
        &self.buckets[class as usize]
    }

    pub(super) async fn await_poll(&self) {
        while let Err(wait) = self.polls.acquire().await {
            sleep(wait).await;
        }
    }
}

pub(super) struct TokenBucket {
    interval: Duration,
    burst: Duration,
    times: Mutex<Times>,
}

struct Times {
    /// When the next request would go if there were no bursts.
    next: Instant,
    paused_until: Instant,
}

impl TokenBucket {
    fn new(interval: Duration, burst: Duration) -> Self {
        let now = Instant::now();
        Self { interval, burst, times: Mutex::new(Times { next: now, paused_until: now }) }
    }

    /// Waits until a request may go, or says how long that would take if it is too long.
    pub(super) async fn acquire(&self) -> Result<(), Duration> {
        loop {
            let wait = self.reserve(Instant::now())?;
            if !wait.is_zero() {
                sleep(wait).await;
            }
            if self.times.lock().paused_until <= Instant::now() {
                return Ok(());
            }
        }
    }

    /// Holds every request back, as Daytona has asked.
    pub(super) fn pause_for(&self, wait: Duration) {
        let mut times = self.times.lock();
        times.paused_until = times.paused_until.max(Instant::now() + wait);
    }

    fn reserve(&self, now: Instant) -> Result<Duration, Duration> {
        let mut times = self.times.lock();
        let next = times.next.max(times.paused_until).max(now);
        let wait = (next - now).saturating_sub(self.burst).max(times.paused_until - now);
        if wait > LONGEST_WAIT {
            return Err(wait);
        }
        times.next = next + self.interval;
        Ok(wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_minute_holds_more_creates_than_the_lowest_tier_allows() {
        let (bucket, start) = (TokenBucket::new(MINUTE / 240, BURST), Instant::now());
        let mut sent = Vec::new();
        for second in 0..300 {
            let asked = Duration::from_secs(second);
            let waits = (0..500).filter_map(|_| bucket.reserve(start + asked).ok());
            sent.extend(waits.map(|wait| asked + wait));
        }
        let in_a_minute =
            |from: Duration| sent.iter().filter(|at| (from..from + MINUTE).contains(*at)).count();
        let busiest = sent.iter().copied().map(in_a_minute).max().unwrap();
        assert!((280..=300).contains(&busiest), "{busiest}");
    }

    #[test]
    fn a_paused_bucket_lets_no_burst_through() {
        let bucket = TokenBucket::new(MINUTE / 240, BURST);
        bucket.pause_for(Duration::from_secs(10));
        assert!(bucket.reserve(Instant::now()).unwrap() > Duration::from_secs(5));
        bucket.pause_for(MINUTE);
        assert!(bucket.reserve(Instant::now()).unwrap_err() > LONGEST_WAIT);
    }
}
