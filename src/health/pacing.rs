//! Keeps all checks together within a rate, by slowing those of the largest pools.

const MAX_CHECKS_PER_SECOND: f64 = 500.0;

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
    fn a_small_pool_keeps_its_pace_beside_large_ones() {
        assert_eq!(allowance(vec![1.5, 400.0]), f64::INFINITY);
        assert_eq!(allowance(vec![5000.0, 2.0, 2500.0]), 249.0);
    }
}
