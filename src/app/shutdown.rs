//! Decides when a process that was asked to finish may exit.

use std::time::{Duration, Instant};

use crate::plan::Protocol;
use crate::proxy::{Proxy, Stats};

/// Short connections leave gaps with none open, and sessions linger long after their last
/// datagram, so what counts is that nothing new has come for this long.
const QUIET: Duration = Duration::from_secs(1);

pub struct Shutdown {
    deadline: Instant,
    arrivals: u64,
    last_arrival: Instant,
}

impl Shutdown {
    pub fn begin(timeout: Duration, now: Instant) -> Self {
        Self { deadline: now + timeout, arrivals: 0, last_arrival: now }
    }

    pub fn is_over(&mut self, proxy: &Proxy, now: Instant) -> bool {
        let arrivals = |it: &Stats| {
            it.sum(|tally| &tally.opened)
                + it.sum(|tally| &tally.datagrams[0])
                + it.sum(|tally| &tally.datagrams[1])
        };
        let arrivals = proxy.stats().map(|stats| arrivals(stats)).sum();
        if std::mem::replace(&mut self.arrivals, arrivals) != arrivals {
            self.last_arrival = now;
        }
        let connected =
            proxy.stats().any(|stats| stats.protocol == Protocol::Tcp && stats.open() > 0);
        let expects_more = !proxy.listeners().is_empty() && now - self.last_arrival < QUIET;
        !(connected || expects_more) || now >= self.deadline
    }
}
