//! A worker's TCP connections.

mod connection;
mod pipes;
mod pulse;
mod relay;
mod transfer;

use std::mem;

use rustix::event::epoll::EventFlags;
use slab::Slab;
use socket2::Socket;

use self::connection::{Connection, Step};
use self::relay::{End, Nagle, Scratch};
use super::limits::Ticket;
use super::poller::{Kind, Poller, Token};
use super::worker::Manned;
use crate::plan::Address;

pub struct Connections {
    slab: Slab<Connection>,
    scratch: Scratch,
    /// Those whose turn ended with bytes left to move.
    unfinished: Vec<Token>,
    /// Those to review at the next tick: the new ones, and those whose backend is in doubt.
    watched: Vec<Token>,
}

impl Connections {
    pub fn new() -> Self {
        Self {
            slab: Slab::new(),
            scratch: Scratch::new(),
            unfinished: Vec::new(),
            watched: Vec::new(),
        }
    }

    pub fn open(&mut self, poller: &mut Poller, post: &Manned, socket: Socket, peer: Address) {
        post.listener.tally.opened.add(1);
        let ticket = match Ticket::issue(&post.listener, peer.ip()) {
            Ok(ticket) => ticket,
            Err(cause) => return post.listener.tally.closed[cause as usize].add(1),
        };
        let slot = self.slab.vacant_entry();
        let token = Token::new(Kind::Client, slot.key(), poller.next_serial());
        let started = slot
            .insert(Connection::new(
                ticket,
                token,
                End::new(socket, Nagle::Off),
                peer,
                post.offset,
                poller.now,
            ))
            .start(poller);
        self.watched.push(token);
        self.conclude(poller, token, started);
    }

    pub fn on_event(&mut self, poller: &mut Poller, token: Token, flags: EventFlags) {
        match self
            .slab
            .get_mut(token.index())
            .map(|connection| connection.on_event(poller, token, flags))
        {
            Some(Ok(true)) => self.take_turn(poller, token.index()),
            Some(step) => self.conclude(poller, token, step.map(drop)),
            None => {}
        }
    }

    pub fn on_timer(&mut self, poller: &mut Poller, token: Token) {
        if let Some(connection) = self.slab.get_mut(token.index()) {
            let step = connection.on_timer(poller);
            self.conclude(poller, token, step);
        }
    }

    pub fn has_unfinished_turns(&self) -> bool {
        !self.unfinished.is_empty()
    }

    pub fn finish_turns(&mut self, poller: &mut Poller) {
        let mut waiting = mem::take(&mut self.unfinished);
        waiting.sort_unstable();
        waiting.dedup();
        for token in waiting {
            if self.get(token).is_some() {
                self.take_turn(poller, token.index());
            }
        }
    }

    /// `doubts` says that some backend with connections is not simply to keep them.
    pub fn tick(&mut self, poller: &mut Poller, doubts: bool) {
        self.scratch.pipes.tick();
        let mut due = mem::take(&mut self.watched);
        if doubts {
            due = self.slab.iter().map(|(_, connection)| connection.token).collect();
        }
        for token in due {
            match self.get(token).map(Connection::review) {
                Some(Ok(true)) => self.watched.push(token),
                Some(step) => self.conclude(poller, token, step.map(drop)),
                None => {}
            }
        }
    }

    fn get(&mut self, token: Token) -> Option<&mut Connection> {
        self.slab.get_mut(token.index()).filter(|connection| connection.token == token)
    }

    fn take_turn(&mut self, poller: &mut Poller, index: usize) {
        let connection = &mut self.slab[index];
        let token = connection.token;
        match connection.relay(poller, &mut self.scratch) {
            Ok(true) => self.unfinished.push(token),
            step => self.conclude(poller, token, step.map(drop)),
        }
    }

    fn conclude(&mut self, poller: &mut Poller, token: Token, step: Step) {
        if let Err(cause) = step {
            self.slab.remove(token.index()).close(poller, cause);
        }
    }
}
