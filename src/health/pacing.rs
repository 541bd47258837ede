//! Keeps checks cheap: all within a rate, by slowing those of the largest pools, and in batches.

use std::time::Duration;

const MAX_CHECKS_PER_SECOND: f64 = 500.0;
const BEATS_PER_INTERVAL: u32 = 32;

/// Moves a check's time to the nearest beat, so that one waking serves all that are due about then.
pub fn on_beat(due: Duration, interval: Duration) -> Duration {
    let beat = interval / BEATS_PER_INTERVAL;
    let past = (due + beat / 2).as_nanos().checked_rem(beat.as_nanos()).unwrap_or(0);
    due + beat / 2 - Duration::from_nanos_u128(past)
}

/// The most checks a second that one pool may have, given what each of them wants.
pub fn allowance(mut wanted: Vec<f64>) -> f64 {
    wanted.sort_by(f64::total_cmp);
    let mut left = MAX_CHECKS_PER_SECOND;
    for (served, rate) in wanted.iter().enumerate() {
        let share = left / (wanted.len() - served) as f64;
        if *rate > share {
            return share;
        }
        left -= rate;
    }
    f64::INFINITY
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checks_that_are_due_at_about_one_time_share_it() {
        let at = |ms| on_beat(Duration::from_millis(ms), Duration::from_millis(3200)).as_millis();
        assert_eq!([951, 1000, 1049, 1051].map(at), [1000, 1000, 1000, 1100]);
    }

    #[test]
    fn a_small_pool_keeps_its_pace_beside_large_ones() {
        assert_eq!(allowance(vec![1.5, 400.0]), f64::INFINITY);
        assert_eq!(allowance(vec![5000.0, 2.0, 2500.0]), 249.0);
    }
}
