//! Who is let in: the descriptor budget, and each listener's cap.

use std::ops::Deref;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::listener::Local;
use super::stats::Cause;
use crate::plan::Protocol;

/// The kernel's default `fs.nr_open`, for when the hard limit is "unlimited".
const MOST_DESCRIPTORS: u64 = 1 << 20;

/// Raises the soft limit to the hard one, and says what it now is.
pub fn raise_descriptor_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit { current: maximum.or(Some(MOST_DESCRIPTORS)), maximum },
    );
    getrlimit(Resource::Nofile).current.unwrap_or(MOST_DESCRIPTORS)
}

/// The descriptors that connections (two each) and sessions (one each) may hold between them.
pub struct Budget {
    capacity: u64,
    used: AtomicU64,
}

impl Budget {
    pub fn new(descriptors: u64) -> Self {
        Self { capacity: descriptors - (descriptors / 8).min(2048), used: 0.into() }
    }
}

/// A place among a listener's open connections or sessions, given back when dropped.
pub struct Ticket(Rc<Local>);

impl Ticket {
    pub fn issue(listener: &Rc<Local>) -> Result<Self, Cause> {
        let cost = cost(listener.plan.protocol);
        let open = listener.stats.open.fetch_add(1, Relaxed) + 1;
        let used = listener.budget.used.fetch_add(cost, Relaxed) + cost;
        let ticket = Self(listener.clone());
        if listener.plan.max_open.is_some_and(|most| open > u64::from(most)) {
            Err(Cause::ListenerLimit)
        } else if used > listener.budget.capacity {
            Err(Cause::OverallLimit)
        } else {
            Ok(ticket)
        }
    }
}

fn cost(protocol: Protocol) -> u64 {
    match protocol {
        Protocol::Tcp => 2,
        Protocol::Udp => 1,
    }
}

impl Deref for Ticket {
    type Target = Local;

    fn deref(&self) -> &Local {
        &self.0
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.stats.open.fetch_sub(1, Relaxed);
        self.budget.used.fetch_sub(cost(self.plan.protocol), Relaxed);
    }
}
