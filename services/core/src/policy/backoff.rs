//! How long to wait before trying again.

use std::time::Duration;

use crate::settings::Settings;
use crate::timestamps::whole_millis;

/// A wait that doubles from `first` up to `longest`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    first: Duration,
    longest: Duration,
}

impl Backoff {
    /// The wait after this many failures in a row, less up to a quarter, so that rows which failed
    /// together do not come back together.
    pub(crate) fn after(self, failures: i32) -> Duration {
        self.with_jitter(failures, rand::random())
    }

    fn with_jitter(self, failures: i32, jitter: f64) -> Duration {
        let doublings = u32::try_from(failures.saturating_sub(1)).unwrap_or(0);
        let wait = self.first.saturating_mul(2_u32.saturating_pow(doublings)).min(self.longest);
        whole_millis(wait.mul_f64(1.0 - jitter / 4.0))
    }
}

impl Settings {
    /// For work that nobody is waiting for.
    pub(crate) fn slow_backoff(&self) -> Backoff {
        Backoff { first: self.cooldown, longest: self.max_cooldown }
    }

    /// For work that a caller is waiting for.
    pub(crate) fn fast_backoff(&self) -> Backoff {
        Backoff { first: self.poll_interval / 2, longest: self.poll_interval * 16 }
    }

    pub(crate) fn is_past_cap(&self, failures: i32) -> bool {
        i64::from(failures) >= i64::from(self.attempt_cap)
    }

    pub(crate) fn cleanup_cooldown(&self, failures: i32) -> Duration {
        if self.is_past_cap(failures) {
            self.stuck_cooldown
        } else {
            self.slow_backoff().after(failures)
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const DEFAULT: Backoff =
        Backoff { first: Duration::from_secs(2), longest: Duration::from_secs(300) };

    #[test]
    fn the_wait_doubles_up_to_its_limit() {
        let waits: Vec<_> = (1..=10).map(|n| DEFAULT.with_jitter(n, 0.0).as_secs()).collect();
        assert_eq!(waits, [2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn jitter_takes_at_most_a_quarter(failures: i32, jitter in 0.0..1.0) {
            let (full, wait) = (DEFAULT.with_jitter(failures, 0.0), DEFAULT.with_jitter(failures, jitter));
            prop_assert!(full * 3 / 4 <= wait && wait <= full && full <= DEFAULT.longest);
            prop_assert_eq!(wait.subsec_nanos() % 1000, 0);
        }
    }
}
