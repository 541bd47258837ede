//! A session: one client's datagrams to one backend, through a socket of its own.

use std::time::Instant;

use socket2::Socket;

use crate::plan;
use crate::pool::{BackendId, Claim};
use crate::proxy::limits::Ticket;
use crate::proxy::poller::{Timer, Token};
use crate::sys::mmsg::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub post: usize,
    pub path: Path,
    /// Set where datagrams are balanced one by one, and a client has a session for each backend.
    pub backend: Option<BackendId>,
}

pub struct Session {
    pub key: Key,
    pub token: Token,
    pub listener: Ticket,
    pub socket: Socket,
    pub claim: Claim,
    pub timer: Timer,
    pub opened: Instant,
    pub active: Instant,
    pub requests: u64,
    pub replies: u64,
}

impl Session {
    pub fn route(&self) -> &plan::Route {
        &self.listener.plan.routes[0]
    }

    pub fn expiry(&self) -> Option<Instant> {
        self.route().idle_timeout.map(|timeout| self.active + timeout)
    }

    /// Whether every datagram has had the replies that its route expects.
    pub fn is_answered(&self) -> bool {
        let expected = |each: u32| self.requests.saturating_mul(each.into());
        self.route().responses.is_some_and(|each| self.replies >= expected(each))
    }
}
