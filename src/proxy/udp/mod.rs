//! A worker's UDP sessions, and the batches of datagrams that pass through them.

mod session;
mod transfer;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::mem;

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use slab::Slab;

use self::session::{Key, Session};
use super::limits::Ticket;
use super::poller::{Kind, Poller, Token};
use super::sockets;
use super::stats::{Cause, Side};
use super::worker::Manned;
use crate::plan::Protocol;
use crate::pool::{BackendId, Entry, Miss, Request};
use crate::sys::mmsg::{Batch, Outgoing, Path, SLOTS};

/// The most replies read from one session in a turn, so that several share a batch.
const REPLIES_PER_TURN: usize = 16;

pub struct Sessions {
    slab: Slab<Session>,
    index: HashMap<Key, usize, foldhash::fast::RandomState>,
    batch: Batch,
    /// Replies in the batch, all for clients of `replies_post`, to be sent in one call.
    replies: Vec<Outgoing>,
    replies_post: usize,
    /// Requests in the batch, as (session, slot).
    requests: Vec<(usize, usize)>,
    outgoing: Vec<Outgoing>,
    /// For each post that balances datagrams one by one, whose turn it is.
    turns: Vec<usize>,
}

impl Sessions {
    pub fn new() -> Self {
        Self {
            slab: Slab::new(),
            index: HashMap::default(),
            batch: Batch::new(),
            replies: Vec::new(),
            replies_post: 0,
            requests: Vec::new(),
            outgoing: Vec::new(),
            turns: Vec::new(),
        }
    }

    /// Relays a batch of datagrams from clients.
    pub fn on_requests(&mut self, poller: &mut Poller, posts: &Slab<Manned>, index: usize) {
        self.flush_replies(posts);
        let post = &posts[index];
        let Ok(slots) = self.batch.receive(&post.socket, SLOTS) else { return };
        let mut requests = mem::take(&mut self.requests);
        for slot in slots {
            post.listener.tally.datagrams[Side::Client as usize].add(1);
            post.listener.tally.bytes[Side::Client as usize]
                .add(self.batch.bytes(slot).len() as u64);
            let Some(path) = self.batch.path(slot) else { continue };
            match self.session_for(poller, post, index, path) {
                Ok(session) => requests.push((session, slot)),
                Err(cause) => post.listener.tally.dropped[cause as usize].add(1),
            }
        }
        // Each session's datagrams together, and still in their order.
        requests.sort_unstable();
        for group in requests.chunk_by(|a, b| a.0 == b.0) {
            self.forward(poller, group);
        }
        requests.clear();
        self.requests = requests;
        self.batch.clear();
    }

    fn session_for(
        &mut self,
        poller: &mut Poller,
        post: &Manned,
        index: usize,
        path: Path,
    ) -> Result<usize, Cause> {
        let mut key = Key { post: index, path, backend: None };
        if !post.listener.plan.routes[0].per_datagram {
            return self
                .index
                .get(&key)
                .copied()
                .map_or_else(|| self.open(poller, post, key, None), Ok);
        }
        self.turns.resize(self.turns.len().max(index + 1), 0);
        self.turns[index] = self.turns[index].wrapping_add(1);
        let found = post.listener.balancers[0].in_turn(self.turns[index], |entry| {
            key.backend = Some(entry.backend.id);
            self.index
                .get(&key)
                .copied()
                .map_or_else(|| self.open(poller, post, key, Some(entry)), Ok)
        });
        found.unwrap_or(Err(Cause::NoBackend))
    }

    fn open(
        &mut self,
        poller: &mut Poller,
        post: &Manned,
        key: Key,
        mut chosen: Option<&Entry>,
    ) -> Result<usize, Cause> {
        let client = Some(key.path.peer.ip().to_canonical());
        let listener = Ticket::issue(&post.listener, client)?;
        let route = &post.listener.plan.routes[0];
        let port = route.targets()[0].port_at(post.offset);
        let (mut tried, mut cause) = (Vec::<BackendId>::new(), Cause::NoBackend);
        while tried.len() < route.connect_tries as usize {
            let pick = match chosen.take() {
                Some(entry) => entry.claim(port).ok_or(Miss::AllFull),
                None => {
                    listener.balancers[0].pick(&Request { client, key: &[], port, tried: &tried })
                }
            };
            let (claim, address) = pick.map_err(|miss| Cause::of_miss(miss, cause))?;
            match sockets::connect(Protocol::Udp, &address) {
                Ok(socket) => {
                    let session = Session::new(key, listener, socket, claim, poller.now);
                    return self.insert(poller, session).map_err(|_| Cause::Resources);
                }
                Err(error) => {
                    cause = listener.note_failure(&claim, &error);
                    tried.push(claim.id);
                }
            }
        }
        Err(cause)
    }

    fn insert(&mut self, poller: &mut Poller, mut session: Session) -> io::Result<usize> {
        session.token = Token::new(Kind::Session, self.slab.vacant_key(), poller.next_serial());
        poller.watch(&session.socket, session.token)?;
        let expiry = session.expiry();
        poller.set_timer(&mut session.timer, session.token, expiry);
        session.listener.tally.opened.add(1);
        self.index.insert(session.key, session.token.index());
        Ok(self.slab.insert(session))
    }

    /// Sends one session's share of the batch to its backend.
    fn forward(&mut self, poller: &mut Poller, group: &[(usize, usize)]) {
        let index = group[0].0;
        let session = &mut self.slab[index];
        session.active = poller.now;
        session.requests += group.len() as u64;
        self.outgoing.clear();
        self.outgoing.extend(group.iter().map(|&(_, slot)| Outgoing { slot, path: None }));
        let mut unsent = &self.outgoing[..];
        while !unsent.is_empty() {
            match self.batch.send(&session.socket, unsent) {
                Ok(sent) => unsent = &unsent[sent..],
                Err(error) if is_passing(&error) => {
                    session.listener.tally.dropped[Cause::SendFailed as usize].add(1);
                    unsent = &unsent[1..];
                }
                Err(error) => {
                    let cause = session.listener.note_failure(&session.claim, &error);
                    session.listener.tally.dropped[cause as usize].add(unsent.len() as u64);
                    return self.close(poller, index, cause);
                }
            }
        }
        if session.is_answered() {
            self.close(poller, index, Cause::Done);
        }
    }

    /// Reads a backend's replies into the batch.
    pub fn on_replies(&mut self, poller: &mut Poller, posts: &Slab<Manned>, token: Token) {
        let Some(key) =
            self.slab.get(token.index()).filter(|it| it.token == token).map(|it| it.key)
        else {
            return;
        };
        if self.batch.free() < REPLIES_PER_TURN || self.replies_post != key.post {
            self.flush_replies(posts);
            self.replies_post = key.post;
        }
        let session = &mut self.slab[token.index()];
        match self.batch.receive(&session.socket, REPLIES_PER_TURN) {
            Ok(slots) => {
                let bytes: usize = slots.clone().map(|slot| self.batch.bytes(slot).len()).sum();
                session.listener.tally.bytes[Side::Backend as usize].add(bytes as u64);
                session.listener.tally.datagrams[Side::Backend as usize].add(slots.len() as u64);
                session.active = poller.now;
                session.answered = Some(poller.now);
                session.claim.gate.note_success();
                session.replies += slots.len() as u64;
                self.replies.extend(slots.map(|slot| Outgoing { slot, path: Some(key.path) }));
                if session.is_answered() {
                    self.close(poller, token.index(), Cause::Done);
                }
            }
            // A queued report, as of a smaller MTU, would wake us until it is read.
            Err(error) if is_passing(&error) => {
                _ = recv(&session.socket, &mut [0; 0], RecvFlags::ERRQUEUE)
            }
            Err(error) => {
                let cause = session.listener.note_failure(&session.claim, &error);
                self.close(poller, token.index(), cause);
            }
        }
    }

    pub fn flush_replies(&mut self, posts: &Slab<Manned>) {
        let mut unsent = &self.replies[..];
        while !unsent.is_empty() {
            let post = &posts[self.replies_post];
            let sent = self.batch.send(&post.socket, unsent).unwrap_or_else(|_| {
                post.listener.tally.dropped[Cause::SendFailed as usize].add(1);
                1
            });
            unsent = &unsent[sent..];
        }
        self.replies.clear();
        self.batch.clear();
    }

    pub fn on_timer(&mut self, poller: &mut Poller, token: Token) {
        let session = &mut self.slab[token.index()];
        match session.expiry() {
            Some(expiry) if expiry <= poller.now => {
                self.close(poller, token.index(), Cause::IdleTimeout)
            }
            expiry => poller.set_timer(&mut session.timer, token, expiry),
        }
    }

    /// Replies leave through the listening socket, so its sessions cannot outlive it.
    pub fn close_post(&mut self, poller: &mut Poller, post: usize) {
        self.close_each(poller, |session| {
            (session.key.post == post).then_some(Cause::ListenerClosed)
        });
    }

    /// Acts on what the control plane thinks of each session's backend.
    pub fn review(&mut self, poller: &mut Poller) {
        let now = poller.now;
        self.close_each(poller, |session| session.cause_to_end(now));
    }

    fn close_each(&mut self, poller: &mut Poller, cause: impl Fn(&Session) -> Option<Cause>) {
        let ending = self.slab.iter().filter_map(|(index, session)| Some((index, cause(session)?)));
        for (index, cause) in ending.collect::<Vec<_>>() {
            self.close(poller, index, cause);
        }
    }

    fn close(&mut self, poller: &mut Poller, index: usize, cause: Cause) {
        let mut session = self.slab.remove(index);
        self.index.remove(&session.key);
        poller.set_timer(&mut session.timer, session.token, None);
        session.listener.tally.closed[cause as usize].add(1);
        session.listener.tally.duration.lock().record(poller.now - session.opened);
    }
}

/// An error that costs one datagram, and says nothing about the backend.
fn is_passing(error: &io::Error) -> bool {
    error.kind() == ErrorKind::WouldBlock
        || matches!(
            Errno::from_io_error(error),
            Some(Errno::MSGSIZE | Errno::NOBUFS | Errno::NOMEM | Errno::PERM)
        )
}
