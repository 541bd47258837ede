//! A session: one client's datagrams to one backend, through a socket of its own.

use std::time::{Duration, Instant};

use socket2::Socket;

use crate::plan;
use crate::pool::{BackendId, Claim, Hold};
use crate::proxy::limits::Ticket;
use crate::proxy::poller::{Kind, Timer, Token};
use crate::proxy::stats::Cause;
use crate::sys::mmsg::Path;

/// How long a backend may leave a client unanswered before the client is moved.
const SILENCE_WHEN_DOWN: Duration = Duration::from_secs(2);
const SILENCE_WHEN_LEAVING: Duration = Duration::from_secs(15);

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
    pub answered: Option<Instant>,
    pub requests: u64,
    pub replies: u64,
}

impl Session {
    pub fn new(key: Key, listener: Ticket, socket: Socket, claim: Claim, now: Instant) -> Self {
        let (token, timer) = (Token::new(Kind::Session, 0, 0), Timer::default());
        Self {
            key,
            token,
            listener,
            socket,
            claim,
            timer,
            opened: now,
            active: now,
            answered: None,
            requests: 0,
            replies: 0,
        }
    }

    /// Once a session ends, its client's next datagram starts one with another backend.
    pub fn cause_to_end(&self, now: Instant) -> Option<Cause> {
        let fell_silent = |span| self.answered.map(|at| now - at >= span && self.active > at);
        match self.claim.hold() {
            Hold::Cut => Some(Cause::Drained),
            Hold::Desert if fell_silent(SILENCE_WHEN_DOWN) != Some(false) => {
                Some(Cause::BackendDead)
            }
            Hold::Leaving if fell_silent(SILENCE_WHEN_LEAVING) == Some(true) => {
                Some(Cause::BackendDead)
            }
            _ => None,
        }
    }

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
