//! Who is let in: access lists, caps, and the descriptor budget.

use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::listener::Local;
use super::stats::Cause;
use crate::plan::{Plan, Protocol};

/// The kernel's default `fs.nr_open`, for when the hard limit is "unlimited".
const MOST_DESCRIPTORS: u64 = 1 << 20;
/// A listener may hold this many times what is still free, so a flood never takes it all.
const GREED: u64 = 8;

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
#[derive(Default)]
pub struct Budget {
    capacity: AtomicU64,
    /// There is more than one listener to keep room for.
    shared: AtomicBool,
    used: AtomicU64,
    max_sessions: AtomicU64,
    sessions: AtomicU64,
}

impl Budget {
    /// `listening` sockets are open out of a limit of `descriptors`.
    pub fn set(&self, plan: &Plan, descriptors: u64, listening: u64) {
        // For checks, watches, the admin server and the workers' pipes.
        let reserve = (descriptors / 16).max((descriptors / 4).min(1024));
        let spare = descriptors.saturating_sub(reserve + listening);
        let wanted = plan.max_connections.map_or(spare, |most| 2 * u64::from(most));
        if wanted > spare {
            tracing::warn!(
                "the descriptor limit of {descriptors} leaves room for only {} connections",
                spare / 2
            );
        }
        self.capacity.store(wanted.min(spare), Relaxed);
        // Sessions cost a client nothing and linger, so they are kept from taking all of the
        // descriptors that TCP needs, or of the source ports that the host's other programs do.
        let serves_tcp = plan.listeners.iter().any(|listener| listener.protocol == Protocol::Tcp);
        let share = if serves_tcp { wanted.min(spare) / 2 } else { u64::MAX };
        self.max_sessions.store(share.min(source_ports().unwrap_or(28_232) * 3 / 4), Relaxed);
        self.shared.store(plan.listeners.len() > 1, Relaxed);
    }

    /// Whether a listener that holds `held` descriptors may have made it `used` in all.
    fn allows(&self, used: u64, held: u64, cost: u64) -> bool {
        let Some(free) = self.capacity.load(Relaxed).checked_sub(used) else { return false };
        !self.shared.load(Relaxed) || held < GREED * (free + cost)
    }
}

fn source_ports() -> Option<u64> {
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let (first, last) = range.trim().split_once(char::is_whitespace)?;
    last.parse::<u64>().ok()?.checked_sub(first.parse().ok()?)
}

/// A place among a listener's open connections or sessions, given back when dropped.
pub struct Ticket {
    listener: Rc<Local>,
    /// The client, if it has been counted against a cap of its own.
    counted: Option<IpAddr>,
}

impl Ticket {
    pub fn issue(listener: &Rc<Local>, client: Option<IpAddr>) -> Result<Self, Cause> {
        if listener.plan.access.as_ref().is_some_and(|access| !access.admits(client)) {
            return Err(Cause::Denied);
        }
        let (ticket, excess) = Self::count(listener, client);
        match excess {
            Some(cause) => {
                tracing::warn!(
                    "{} turns a client away: {}",
                    listener.stats.name,
                    <&str>::from(cause)
                );
                Err(cause)
            }
            None => Ok(ticket),
        }
    }

    /// For a client that an earlier process let in.
    pub fn honour(listener: &Rc<Local>, client: Option<IpAddr>) -> Self {
        Self::count(listener, client).0
    }

    fn count(listener: &Rc<Local>, client: Option<IpAddr>) -> (Self, Option<Cause>) {
        let (plan, cost) = (&listener.plan, cost(listener.plan.protocol));
        let others = listener.stats.open.fetch_add(1, Relaxed);
        let used = listener.budget.used.fetch_add(cost, Relaxed) + cost;
        let budget = &listener.budget;
        let crowded = plan.protocol == Protocol::Udp
            && budget.sessions.fetch_add(1, Relaxed) >= budget.max_sessions.load(Relaxed);
        let counted = client.filter(|_| plan.max_per_client.is_some());
        let of_client = counted.map(|client| {
            *listener.stats.clients.lock().entry(client).and_modify(|open| *open += 1).or_insert(1)
        });
        let excess = if of_client > plan.max_per_client {
            Some(Cause::ClientLimit)
        } else if plan.max_open.is_some_and(|most| others >= u64::from(most)) {
            Some(Cause::ListenerLimit)
        } else {
            (crowded || !budget.allows(used, others * cost, cost)).then_some(Cause::OverallLimit)
        };
        (Self { listener: listener.clone(), counted }, excess)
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
        &self.listener
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.stats.open.fetch_sub(1, Relaxed);
        self.budget.used.fetch_sub(cost(self.plan.protocol), Relaxed);
        if self.plan.protocol == Protocol::Udp {
            self.budget.sessions.fetch_sub(1, Relaxed);
        }
        if let Some(client) = self.counted
            && let Entry::Occupied(mut open) = self.stats.clients.lock().entry(client)
        {
            *open.get_mut() -= 1;
            if *open.get() == 0 {
                open.remove();
            }
        }
    }
}
