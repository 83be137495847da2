//! The one retry schedule: from about 20 ms, doubling, to at most 2 s.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

const LONGEST: Duration = Duration::from_secs(2);

pub fn schedule() -> ExponentialBuilder {
    // Jitter adds up to as much again.
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(15))
        .with_max_delay(LONGEST / 2)
        .with_jitter()
        .without_max_times()
}

/// How long to wait after `failures` failed attempts.
pub fn after(failures: usize) -> Duration {
    schedule().build().take(failures.clamp(1, 10)).last().unwrap_or(LONGEST)
}
