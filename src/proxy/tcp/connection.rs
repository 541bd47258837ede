//! One connection's life: finding a backend, relaying, and ending for a cause.

use std::io;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::pulse::Pulse;
use super::relay::{End, Nagle, Scratch, pump};
use crate::plan::{self, Address, Protocol};
use crate::pool::{BackendId, Claim, Hold, Request};
use crate::proxy::limits::Ticket;
use crate::proxy::poller::{Kind, Poller, Timer, Token};
use crate::proxy::sockets;
use crate::proxy::stats::{Cause, Side};
use crate::sys;

/// After a reset, the other side gets as long to take what came before as after a half-close. But
/// if it is sending, it may be stuck in a write that only the reset will end.
const WRITER_PATIENCE: Duration = Duration::from_secs(30);
const RESET_POLL: Duration = Duration::from_millis(2);

/// `Err` ends the connection.
pub type Step<T = ()> = Result<T, Cause>;

pub struct Connection {
    pub listener: Ticket,
    /// The client's token, which also names the timer.
    pub token: Token,
    pub peer: Address,
    /// The place of the port that the client came to in the listener's range.
    pub offset: u16,
    pub client: End,
    pub backend: Option<Leg>,
    pub stage: Stage,
    timer: Timer,
    pub opened: Instant,
    pub active: Instant,
}

/// The backend's half of a connection.
pub struct Leg {
    pub end: End,
    pub claim: Claim,
    serial: u16,
    pulse: Pulse,
}

impl Leg {
    pub fn new(end: End, claim: Claim, serial: u16) -> Self {
        Self { end, claim, serial, pulse: Pulse::Unwatched }
    }
}

pub enum Stage {
    Connecting {
        tried: Vec<BackendId>,
    },
    Relaying,
    /// One side has reset. What it sent before is delivered, and then the other is reset too.
    Resetting {
        by: Side,
        unacknowledged: usize,
    },
}

impl Connection {
    pub fn new(
        listener: Ticket,
        token: Token,
        client: End,
        peer: Address,
        offset: u16,
        now: Instant,
    ) -> Self {
        Self {
            listener,
            token,
            peer,
            offset,
            client,
            backend: None,
            stage: Stage::Connecting { tried: Vec::new() },
            timer: Timer::default(),
            opened: now,
            active: now,
        }
    }

    pub fn start(&mut self, poller: &mut Poller) -> Step {
        poller.watch_edges(&self.client.socket, self.token).map_err(|_| Cause::Resources)?;
        self.connect(poller, Cause::NoBackend)
    }

    pub fn route(&self) -> &plan::Route {
        &self.listener.plan.routes[0]
    }

    /// Starts on the next backend, or gives up for `cause` if there is none.
    fn connect(&mut self, poller: &mut Poller, mut cause: Cause) -> Step {
        let (client, port) = (self.peer.ip(), self.route().targets()[0].port_at(self.offset));
        while let Stage::Connecting { tried } = &self.stage
            && tried.len() < self.route().connect_tries as usize
        {
            let pick = self.listener.balancers[0].pick(&Request { client, key: &[], port, tried });
            let (claim, address) = pick.map_err(|miss| Cause::of_miss(miss, cause))?;
            let serial = poller.next_serial();
            let socket = sockets::connect(Protocol::Tcp, &address).and_then(|socket| {
                poller
                    .watch_edges(&socket, Token::new(Kind::Backend, self.token.index(), serial))?;
                Ok(socket)
            });
            match socket {
                Ok(socket) => {
                    self.backend =
                        Some(Leg::new(End::new(socket, Nagle::Unwritten), claim, serial));
                    self.active = poller.now;
                    self.arm(poller);
                    return Ok(());
                }
                Err(error) => cause = self.note_failure(&claim, &error),
            }
        }
        Err(cause)
    }

    fn retry(&mut self, poller: &mut Poller, error: Errno) -> Step {
        let Some(Leg { claim, .. }) = self.backend.take() else { return Err(Cause::ConnectFailed) };
        let cause = self.note_failure(&claim, &error.into());
        drop(claim);
        self.connect(poller, cause)
    }

    fn note_failure(&mut self, backend: &Claim, error: &io::Error) -> Cause {
        if let Stage::Connecting { tried } = &mut self.stage {
            tried.push(backend.id);
        }
        self.listener.note_failure(backend, error)
    }

    /// Takes in an event, and says whether there may be bytes to move.
    pub fn on_event(&mut self, poller: &mut Poller, token: Token, flags: EventFlags) -> Step<bool> {
        if token == self.token {
            self.client.note(flags);
            return Ok(!matches!(self.stage, Stage::Connecting { .. }));
        }
        let ours = |leg: &&mut Leg| token.kind() == Kind::Backend && token.serial() == leg.serial;
        let Some(leg) = self.backend.as_mut().filter(ours) else { return Ok(false) };
        leg.end.note(flags);
        if let Stage::Connecting { .. } = self.stage {
            match leg.end.failed {
                // These two come only after a handshake, and the backend may have spoken first.
                None | Some(Errno::CONNRESET | Errno::PIPE) => {}
                Some(error) => return self.retry(poller, error).map(|()| false),
            }
            leg.claim.gate.note_success();
            self.listener.tally.connect_time.lock().record(poller.now - self.active);
            (self.stage, self.active) = (Stage::Relaying, poller.now);
            self.arm(poller);
        }
        Ok(true)
    }

    /// Takes a turn at moving bytes, and says whether it needs another.
    pub fn relay(&mut self, poller: &mut Poller, scratch: &mut Scratch) -> Step<bool> {
        let (client, Some(Leg { end: backend, .. })) = (&mut self.client, &mut self.backend) else {
            return Ok(false);
        };
        let before = (client.received, backend.received, client.shut || backend.shut);
        let had_failed = client.failed.is_some();
        let mut unfinished = pump(client, backend, scratch) | pump(backend, client, scratch);
        // A client that failed in the second half may have left bytes that the first did not see.
        unfinished |= !had_failed && client.failed.is_some();
        self.listener.tally.bytes[Side::Client as usize].add(client.received - before.0);
        self.listener.tally.bytes[Side::Backend as usize].add(backend.received - before.1);

        let delivered = |from: &End, to: &End| from.eof && to.is_flushed();
        let (asked, answered) = (delivered(client, backend), delivered(backend, client));
        let reset_by = [(Side::Client, client.failed), (Side::Backend, backend.failed)];
        let reset_by = reset_by.into_iter().find(|(_, failed)| failed.is_some());
        if asked && answered && reset_by.is_none() {
            return Err(Cause::Done);
        }
        // EPIPE is a reset that came after a FIN; any other must not pass for a clean end.
        let ended = |from: &End| matches!(from.failed, None | Some(Errno::PIPE));
        if asked && !backend.shut && ended(client) {
            backend.shut_down();
        }
        if answered && !client.shut && ended(backend) {
            client.shut_down();
        }
        let half_closed = client.shut || backend.shut;

        match (&self.stage, reset_by) {
            (Stage::Relaying, Some((by, _))) => {
                (self.stage, self.active) =
                    (Stage::Resetting { by, unacknowledged: 0 }, poller.now);
                self.pass_reset(poller)?;
            }
            (Stage::Relaying, None) => {
                self.active = poller.now;
                if half_closed != before.2 {
                    self.arm(poller);
                }
            }
            _ => self.pass_reset(poller)?,
        }
        Ok(unfinished)
    }

    /// A reset discards what a socket has yet to send, so it waits until that has gone.
    fn pass_reset(&mut self, poller: &mut Poller) -> Step {
        let patience = self.route().half_close_timeout.unwrap_or_default();
        let (Stage::Resetting { by, unacknowledged }, Some(leg)) = (&mut self.stage, &self.backend)
        else {
            return Ok(());
        };
        let (from, to, cause) = match by {
            Side::Client => (&self.client, &leg.end, Cause::ClientReset),
            Side::Backend => (&leg.end, &self.client, Cause::BackendReset),
        };
        let left = sys::socket::unacknowledged(&to.socket).unwrap_or(0);
        if left != std::mem::replace(unacknowledged, left) {
            self.active = poller.now;
        }
        let stalled = poller.now - self.active;
        // An unacknowledged FIN counts as one byte, and has been sent if all before it have.
        let delivered = from.eof && to.is_flushed() && left <= usize::from(to.shut);
        let patience = if to.has_unread() { patience.min(WRITER_PATIENCE) } else { patience };
        if delivered || to.failed.is_some() || stalled >= patience {
            return Err(cause);
        }
        poller.set_timer(
            &mut self.timer,
            self.token,
            Some(poller.now + RESET_POLL + (stalled / 2).min(Duration::from_secs(1))),
        );
        Ok(())
    }

    /// How long the connection may be silent at this stage, and the cause if it is for longer.
    fn patience(&self) -> Option<(Duration, Cause)> {
        let route = self.route();
        if let Stage::Connecting { .. } = self.stage {
            return Some((route.connect_timeout, Cause::ConnectFailed));
        }
        let half_closed = self.client.shut || self.backend.as_ref().is_some_and(|leg| leg.end.shut);
        let half_closed = half_closed
            .then_some((route.half_close_timeout.unwrap_or_default(), Cause::HalfCloseTimeout));
        let idle = route.idle_timeout.map(|timeout| (timeout, Cause::IdleTimeout));
        idle.into_iter().chain(half_closed).min_by_key(|(timeout, _)| *timeout)
    }

    /// Traffic does not move the timer: it fires, finds that there has been some, and is set again.
    pub fn arm(&mut self, poller: &mut Poller) {
        let due = self.patience().map(|(patience, _)| self.active + patience);
        poller.set_timer(&mut self.timer, self.token, due);
    }

    pub fn on_timer(&mut self, poller: &mut Poller) -> Step {
        match (&self.stage, self.patience()) {
            (Stage::Connecting { .. }, _) => self.retry(poller, Errno::TIMEDOUT),
            (Stage::Resetting { .. }, _) => self.pass_reset(poller),
            (_, Some((patience, cause))) if self.active + patience <= poller.now => Err(cause),
            _ => {
                self.arm(poller);
                Ok(())
            }
        }
    }

    /// Acts on what the control plane thinks of the backend, and says whether to ask again.
    pub fn review(&mut self) -> Step<bool> {
        let Some(leg) = &mut self.backend else { return Ok(true) };
        match (leg.claim.hold(), &self.stage) {
            (Hold::Cut, _) => Err(Cause::Drained),
            (_, Stage::Connecting { .. }) => Ok(true),
            (Hold::Keep | Hold::Leaving, _) => {
                leg.pulse.relax(&leg.end.socket);
                Ok(false)
            }
            _ if leg.pulse.has_stopped(&leg.end.socket) => Err(Cause::BackendDead),
            _ => Ok(true),
        }
    }

    pub fn close(mut self, poller: &mut Poller, cause: Cause) {
        poller.set_timer(&mut self.timer, self.token, None);
        self.listener.tally.closed[cause as usize].add(1);
        self.listener.tally.duration.lock().record(poller.now - self.opened);
        // A stream that was cut short must not look complete to either side.
        if let Some(leg) = self.backend.as_ref().filter(|_| cause != Cause::Done) {
            for end in [&self.client, &leg.end].into_iter().filter(|end| end.failed.is_none()) {
                let timed_out = matches!(cause, Cause::IdleTimeout | Cause::HalfCloseTimeout);
                let clean = end.shut || (timed_out && end.is_flushed());
                if !clean {
                    let _ = end.socket.set_linger(Some(Duration::ZERO));
                }
            }
        }
    }
}
