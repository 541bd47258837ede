//! How long to wait before trying again.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(500);
const LONGEST: Duration = Duration::from_secs(60);

/// Doubles with each of the `failures` in a row that came before.
pub fn backoff(failures: u32) -> Duration {
    LONGEST.min(FIRST * 2u32.pow(failures.min(10)))
}
