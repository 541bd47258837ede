//! What a worker waits on: epoll and timers, both addressed by tokens.
//!
//! UDP sockets are in an epoll set of their own inside the main one, so that they can be left
//! alone for a moment while all else is served at once.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::plan::Protocol;

const EVENTS_PER_TURN: usize = 256;
const EDGES: EventFlags = EventFlags::IN
    .union(EventFlags::OUT)
    .union(EventFlags::RDHUP)
    .union(EventFlags::PRI)
    .union(EventFlags::ET);

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Kind {
    Commands,
    Post,
    Client,
    Backend,
    Session,
    /// The set of UDP sockets.
    Datagrams,
}

/// A kind, a slab index, and a serial number that tells the slot's present owner from a past one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Token(u64);

impl Token {
    pub fn new(kind: Kind, index: usize, serial: u16) -> Self {
        Self((kind as u64) << 48 | u64::from(serial) << 32 | index as u64)
    }

    fn of(event: &Event) -> Self {
        Self({ event.data }.u64())
    }

    fn data(self) -> EventData {
        EventData::new_u64(self.0)
    }

    pub fn kind(self) -> Kind {
        Kind::from_repr((self.0 >> 48) as u8).unwrap_or(Kind::Commands)
    }

    pub fn index(self) -> usize {
        self.0 as u32 as usize
    }

    pub fn serial(self) -> u16 {
        (self.0 >> 32) as u16
    }
}

/// When its owner is next woken. Poller and owner change it together.
#[derive(Default)]
pub struct Timer(Option<Instant>);

/// What one wait has found, in the main set and among the UDP sockets.
pub struct Events([Vec<Event>; 2]);

impl Events {
    pub fn new() -> Self {
        Self([(); 2].map(|()| Vec::with_capacity(EVENTS_PER_TURN)))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Token, EventFlags)> {
        self.0.iter().flatten().map(|event| (Token::of(event), event.flags))
    }
}

pub struct Poller {
    epoll: OwnedFd,
    datagrams: OwnedFd,
    /// While set, datagrams wake nobody, and are next looked for at this time.
    rest_ends: Option<Instant>,
    timers: BTreeSet<(Instant, Token)>,
    serial: u16,
    /// The time of the last wake, which serves for everything done in that turn.
    pub now: Instant,
    /// How many wakes there have been.
    pub turn: u64,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let poller = Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            datagrams: epoll::create(CreateFlags::CLOEXEC)?,
            rest_ends: None,
            timers: BTreeSet::new(),
            serial: 0,
            now: Instant::now(),
            turn: 0,
        };
        poller.watch(&poller.datagrams, Token::new(Kind::Datagrams, 0, 0))?;
        Ok(poller)
    }

    /// Wraps around, but a stale token lasts no longer than one turn.
    pub fn next_serial(&mut self) -> u16 {
        self.serial = self.serial.wrapping_add(1);
        self.serial
    }

    /// Reports a descriptor for as long as it has something to read.
    pub fn watch(&self, descriptor: impl AsFd, token: Token) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, descriptor, token.data(), EventFlags::IN)?)
    }

    /// The same for a UDP socket.
    pub fn watch_datagrams(&self, socket: impl AsFd, token: Token) -> io::Result<()> {
        Ok(epoll::add(&self.datagrams, socket, token.data(), EventFlags::IN)?)
    }

    /// Gives a UDP socket that is being watched to a new owner.
    pub fn reassign_datagrams(&self, socket: impl AsFd, token: Token) -> io::Result<()> {
        Ok(epoll::modify(&self.datagrams, socket, token.data(), EventFlags::IN)?)
    }

    /// Reports each change in a stream's readiness, once.
    pub fn watch_edges(&self, socket: impl AsFd, token: Token) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, socket, token.data(), EDGES)?)
    }

    /// Gives a stream that is being watched to a new owner.
    pub fn reassign_edges(&self, socket: impl AsFd, token: Token) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, socket, token.data(), EDGES)?)
    }

    /// Needed only for a socket that stays open, here or in another process.
    pub fn unwatch(&self, socket: impl AsFd, protocol: Protocol) {
        let set = if protocol == Protocol::Udp { &self.datagrams } else { &self.epoll };
        let _ = epoll::delete(set, socket);
    }

    pub fn set_timer(&mut self, timer: &mut Timer, token: Token, due: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut timer.0, due) {
            self.timers.remove(&(old, token));
        }
        if let Some(due) = due {
            self.timers.insert((due, token));
        }
    }

    pub fn pop_due_timer(&mut self) -> Option<Token> {
        self.timers.first().filter(|(due, _)| *due <= self.now)?;
        self.timers.pop_first().map(|(_, token)| token)
    }

    /// Whether the last wait left the UDP sockets alone.
    pub fn is_resting(&self) -> bool {
        self.rest_ends.is_some_and(|end| self.now < end)
    }

    /// Leaves the UDP sockets alone for so long or, with `None`, goes back to waking for them.
    pub fn rest(&mut self, span: Option<Duration>) {
        if self.rest_ends.is_some() != span.is_some() {
            let flags = if span.is_some() { EventFlags::empty() } else { EventFlags::IN };
            let token = Token::new(Kind::Datagrams, 0, 0);
            // It allocates nothing, and so cannot fail.
            let _ = epoll::modify(&self.epoll, &self.datagrams, token.data(), flags);
        }
        self.rest_ends = span.map(|span| Instant::now() + span);
    }

    /// Waits for events, the next timer or `latest`, whichever comes first.
    pub fn wait(&mut self, Events([main, datagrams]): &mut Events, latest: Instant) {
        let until = self.timers.first().map_or(latest, |(due, _)| latest.min(*due));
        main.clear();
        datagrams.clear();
        // These fail only when a signal interrupts them, and the caller comes round again.
        let take = |set: &OwnedFd, events: &mut Vec<Event>, timeout: Timespec| {
            let _ = epoll::wait(set, spare_capacity(events), Some(&timeout));
        };
        match self.rest_ends {
            None => take(&self.epoll, main, span(self.now, until)),
            Some(end) => {
                // Epoll's own timeout is in milliseconds.
                let timeout = span(Instant::now(), until.min(end));
                if poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], Some(&timeout)) == Ok(1) {
                    take(&self.epoll, main, Timespec::default());
                }
            }
        }
        (self.now, self.turn) = (Instant::now(), self.turn + 1);
        if self.rest_ends.is_some_and(|end| end <= self.now)
            || main.iter().any(|event| Token::of(event).kind() == Kind::Datagrams)
        {
            take(&self.datagrams, datagrams, Timespec::default());
        }
    }
}

fn span(from: Instant, to: Instant) -> Timespec {
    Timespec::try_from(to.saturating_duration_since(from)).unwrap_or_default()
}
