//! Decides when a process that was asked to finish may exit.

use std::time::{Duration, Instant};

use crate::plan::Protocol;
use crate::proxy::Proxy;

/// Sessions linger long after their last datagram, so they count only while there are some.
const UDP_QUIET: Duration = Duration::from_secs(1);

pub struct Shutdown {
    deadline: Instant,
    datagrams: u64,
    last_datagram: Instant,
}

impl Shutdown {
    pub fn begin(timeout: Duration, now: Instant) -> Self {
        Self { deadline: now + timeout, datagrams: 0, last_datagram: now }
    }

    pub fn is_over(&mut self, proxy: &Proxy, now: Instant) -> bool {
        let datagrams = proxy
            .stats()
            .map(|it| it.sum(|tally| &tally.datagrams[0]) + it.sum(|tally| &tally.datagrams[1]))
            .sum();
        if std::mem::replace(&mut self.datagrams, datagrams) != datagrams {
            self.last_datagram = now;
        }
        let udp_busy = now - self.last_datagram < UDP_QUIET;
        let busy = proxy
            .stats()
            .any(|stats| stats.open() > 0 && (stats.protocol == Protocol::Tcp || udp_busy));
        !busy || now >= self.deadline
    }
}
