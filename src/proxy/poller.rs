//! What a worker waits on: epoll and timers, both addressed by tokens.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Kind {
    Commands,
    Post,
    Client,
    Backend,
    Session,
}

/// A kind, a slab index, and a serial number that tells the slot's present owner from a past one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Token(u64);

impl Token {
    pub fn new(kind: Kind, index: usize, serial: u16) -> Self {
        Self((kind as u64) << 48 | u64::from(serial) << 32 | index as u64)
    }

    pub fn of(event: &Event) -> Self {
        Self({ event.data }.u64())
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

pub struct Poller {
    epoll: OwnedFd,
    timers: BTreeSet<(Instant, Token)>,
    serial: u16,
    /// The time of the last wake, which serves for everything done in that turn.
    pub now: Instant,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            timers: BTreeSet::new(),
            serial: 0,
            now: Instant::now(),
        })
    }

    /// Wraps around, but a stale token lasts no longer than one turn.
    pub fn next_serial(&mut self) -> u16 {
        self.serial = self.serial.wrapping_add(1);
        self.serial
    }

    /// Reports a socket for as long as it has something to read.
    pub fn watch(&self, socket: impl AsFd, token: Token) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, socket, EventData::new_u64(token.0), EventFlags::IN)?)
    }

    /// Reports each change in a stream's readiness, once.
    pub fn watch_edges(&self, socket: impl AsFd, token: Token) -> io::Result<()> {
        let flags =
            EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::PRI | EventFlags::ET;
        Ok(epoll::add(&self.epoll, socket, EventData::new_u64(token.0), flags)?)
    }

    /// Needed only for a socket that stays open, here or in another process.
    pub fn unwatch(&self, socket: impl AsFd) {
        let _ = epoll::delete(&self.epoll, socket);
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

    /// Waits for events, the next timer or `latest`, whichever comes first.
    pub fn wait(&mut self, events: &mut Vec<Event>, latest: Instant) {
        let until = self.timers.first().map_or(latest, |(due, _)| latest.min(*due));
        let timeout = Timespec::try_from(
            until.saturating_duration_since(self.now).min(Duration::from_secs(60)),
        );
        events.clear();
        // It fails only when a signal interrupts it, and the caller comes round again.
        let _ = epoll::wait(&self.epoll, spare_capacity(events), timeout.ok().as_ref());
        self.now = Instant::now();
    }
}
