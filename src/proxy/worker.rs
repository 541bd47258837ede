//! A worker: one thread, one epoll set, and the connections and sessions that it accepted.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::net::{SocketFlags, acceptfrom_with};
use slab::Slab;
use socket2::Socket;

use super::Commons;
use super::heartbeat::Heartbeat;
use super::listener::{Listener, Local};
use super::poller::{Kind, Poller, Timer, Token};
use super::stats::Cause;
use super::transfer::{Arrival, Sink};
use super::{tcp, udp};
use crate::plan::{Address, Protocol};

const EVENTS_PER_TURN: usize = 256;
const TICK: Duration = Duration::from_secs(1);
/// Clients wait in the kernel's backlog for this long when there is no descriptor to accept them.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub enum Command {
    /// Listen at exactly these posts.
    Serve(Vec<Post>),
    /// Stop all I/O, and write down every connection and session.
    Export(Arc<dyn Sink>, mpsc::Sender<io::Result<()>>),
    /// Take these on from an earlier process.
    Adopt(Vec<Arrival>, mpsc::Sender<io::Result<()>>),
    /// Begin I/O, or go on with it after an export.
    Resume,
    /// What was exported is another process's now: go on with only the rest.
    Release(mpsc::Sender<io::Result<()>>),
    /// Close everything.
    Stop(mpsc::Sender<io::Result<()>>),
    /// A DNS lookup has ended.
    Answer,
}

/// One listening socket, as given to one worker.
pub struct Post {
    pub socket: Arc<Socket>,
    /// The place of the socket's port in the listener's range.
    pub offset: u16,
    pub listener: Arc<Listener>,
}

/// A post that a worker has taken up.
pub struct Manned {
    pub socket: Arc<Socket>,
    pub offset: u16,
    pub listener: Rc<Local>,
    pause: Timer,
}

/// The control plane's end of a worker.
#[derive(Clone)]
pub struct Remote {
    commands: mpsc::Sender<Command>,
    bell: Arc<OwnedFd>,
    pub heartbeat: Arc<Heartbeat>,
}

impl Remote {
    pub fn send(&self, command: Command) {
        // A worker lives as long as the process does.
        let _ = self.commands.send(command);
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

pub fn spawn(index: usize, commons: Arc<Commons>) -> io::Result<Remote> {
    let (sender, commands) = mpsc::channel();
    let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
    let heartbeat = Arc::<Heartbeat>::default();
    let remote = Remote { commands: sender, bell: bell.clone(), heartbeat: heartbeat.clone() };
    let poller = Poller::new()?;
    poller.watch(&bell, Token::new(Kind::Commands, 0, 0))?;
    std::thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
        let (posts, tcp, udp) = (Slab::new(), tcp::Connections::new(), udp::Sessions::new());
        Worker { index, commons, paused: true, commands, bell, heartbeat, poller, posts, tcp, udp }
            .run()
    })?;
    Ok(remote)
}

struct Worker {
    index: usize,
    commons: Arc<Commons>,
    paused: bool,
    commands: mpsc::Receiver<Command>,
    bell: Arc<OwnedFd>,
    heartbeat: Arc<Heartbeat>,
    poller: Poller,
    posts: Slab<Manned>,
    tcp: tcp::Connections,
    udp: udp::Sessions,
}

impl Worker {
    fn run(mut self) -> ! {
        let mut events = Vec::with_capacity(EVENTS_PER_TURN);
        self.obey();
        let mut next_tick = Instant::now() + TICK;
        loop {
            let latest = if self.tcp.has_unfinished_turns() { self.poller.now } else { next_tick };
            self.poller.wait(&mut events, latest);
            let mut commanded = false;
            for event in &events {
                let token = Token::of(event);
                match token.kind() {
                    Kind::Commands => commanded = true,
                    Kind::Post => self.attend(token.index()),
                    Kind::Client | Kind::Backend => {
                        self.tcp.on_event(&mut self.poller, token, event.flags)
                    }
                    Kind::Session => self.udp.on_replies(&mut self.poller, &self.posts, token),
                }
            }
            self.udp.flush_replies(&self.posts);
            self.tcp.finish_turns(&mut self.poller);
            while let Some(token) = self.poller.pop_due_timer() {
                match token.kind() {
                    Kind::Commands | Kind::Post => self.watch_post(token.index()),
                    Kind::Client | Kind::Backend => self.tcp.on_timer(&mut self.poller, token),
                    Kind::Session => self.udp.on_timer(&mut self.poller, token),
                }
            }
            if self.poller.now >= next_tick {
                next_tick = self.poller.now + TICK;
                self.heartbeat.beat(self.poller.now);
                let doubts = self.commons.doubts.load(Relaxed);
                self.tcp.tick(&mut self.poller, doubts);
                self.udp.report_bytes();
                if doubts {
                    self.udp.review(&mut self.poller);
                }
            }
            // Last, so that no event of this turn refers to a post that has gone.
            if commanded {
                self.obey();
            }
        }
    }

    /// While paused it returns only on being resumed: the sockets may be another process's by
    /// now. The channel cannot close, since [`Commons`] holds its other end.
    fn obey(&mut self) {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        while let Some(command) =
            if self.paused { self.commands.recv().ok() } else { self.commands.try_recv().ok() }
        {
            self.poller.now = Instant::now();
            match command {
                Command::Serve(posts) => self.serve(posts),
                Command::Export(sink, reply) => {
                    self.pause();
                    let exported = self.tcp.export(self.poller.now, &*sink);
                    let _ = reply.send(
                        exported
                            .and_then(|()| self.udp.export(self.poller.now, &self.posts, &*sink)),
                    );
                }
                Command::Adopt(arrivals, reply) => drop(reply.send(self.adopt(arrivals))),
                Command::Resume => {
                    self.resume();
                    // An answer may have come meanwhile.
                    self.take_answers();
                }
                Command::Answer if self.paused => {}
                Command::Answer => self.take_answers(),
                Command::Release(reply) => {
                    self.tcp.release(&mut self.poller);
                    self.udp.release(&mut self.poller);
                    self.leave_all_posts();
                    self.resume();
                    let _ = reply.send(Ok(()));
                }
                Command::Stop(reply) => {
                    self.tcp.close_all(&mut self.poller, Cause::Stopped);
                    self.udp.close_all(&mut self.poller, Cause::Stopped);
                    self.pause();
                    let _ = reply.send(Ok(()));
                }
            }
        }
    }

    fn pause(&mut self) {
        self.paused = true;
        self.heartbeat.pause();
    }

    fn resume(&mut self) {
        self.paused = false;
        self.heartbeat.beat(Instant::now());
    }

    fn take_answers(&mut self) {
        self.tcp.on_answer();
        self.udp.on_answer(&mut self.poller, &self.posts);
    }

    fn adopt(&mut self, arrivals: Vec<Arrival>) -> io::Result<()> {
        let posts: HashMap<_, _> =
            self.posts.iter().map(|(index, post)| (post.socket.as_raw_fd(), index)).collect();
        let mut locals = HashMap::new();
        for Arrival { parcel, listener, backend, post } in arrivals {
            let local = locals.entry(Arc::as_ptr(&listener));
            let local = local.or_insert_with(|| Local::new(listener, self.index, &self.commons));
            match post.and_then(|socket| posts.get(&socket)) {
                Some(&post) => self.udp.adopt(&mut self.poller, post, local, &backend, parcel)?,
                None => self.tcp.adopt(&mut self.poller, local, &backend, parcel)?,
            }
        }
        Ok(())
    }

    fn serve(&mut self, posts: Vec<Post>) {
        let held = self.posts.iter().map(|(index, post)| (post.socket.as_raw_fd(), index));
        let mut stale: HashMap<_, _> = held.collect();
        for Post { socket, offset, listener } in posts {
            let listener = Local::new(listener, self.index, &self.commons);
            match stale.remove(&socket.as_raw_fd()) {
                Some(index) => {
                    (self.posts[index].offset, self.posts[index].listener) = (offset, listener)
                }
                None => {
                    let index = self.posts.insert(Manned {
                        socket,
                        offset,
                        listener,
                        pause: Timer::default(),
                    });
                    self.watch_post(index);
                }
            }
        }
        for index in stale.into_values() {
            match self.posts[index].listener.plan.protocol {
                // Clients in the backlog are connected as far as they know.
                Protocol::Tcp => (0..u16::MAX).take_while(|_| self.accept(index)).for_each(drop),
                Protocol::Udp => self.udp.close_post(&mut self.poller, index),
            }
            self.leave_post(index);
        }
        self.udp.end_displaced(&mut self.poller, &self.posts);
    }

    fn leave_post(&mut self, index: usize) {
        let mut post = self.posts.remove(index);
        self.poller.set_timer(&mut post.pause, Token::new(Kind::Post, index, 0), None);
        self.poller.unwatch(&post.socket);
    }

    fn leave_all_posts(&mut self) {
        let posts: Vec<_> = self.posts.iter().map(|(index, _)| index).collect();
        posts.into_iter().for_each(|index| self.leave_post(index));
    }

    fn watch_post(&mut self, index: usize) {
        if self.poller.watch(&self.posts[index].socket, Token::new(Kind::Post, index, 0)).is_err() {
            self.pause_post(index);
        }
    }

    fn pause_post(&mut self, index: usize) {
        let (post, until) = (&mut self.posts[index], self.poller.now + ACCEPT_PAUSE);
        self.poller.unwatch(&post.socket);
        self.poller.set_timer(&mut post.pause, Token::new(Kind::Post, index, 0), Some(until));
    }

    fn attend(&mut self, index: usize) {
        match self.posts[index].listener.plan.protocol {
            // One a turn: an accept that finds nobody costs as much as one that does.
            Protocol::Tcp => drop(self.accept(index)),
            Protocol::Udp => self.udp.on_requests(&mut self.poller, &self.posts, index),
        }
    }

    /// Says whether there may be more to accept.
    fn accept(&mut self, index: usize) -> bool {
        let post = &self.posts[index];
        match acceptfrom_with(&post.socket, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC) {
            Ok((socket, peer)) => {
                let peer = peer.and_then(|peer| std::net::SocketAddr::try_from(peer).ok());
                let client = peer
                    .map_or_else(|| Address::Unix(std::path::Path::new("").into()), Address::from);
                self.tcp.open(&mut self.poller, post, socket.into(), client);
                true
            }
            Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => {
                tracing::warn!("{} cannot accept: {error}", post.listener.stats.name);
                metrics::counter!("doorman_accept_errors_total").increment(1);
                self.pause_post(index);
                false
            }
            Err(error) => error == Errno::CONNABORTED,
        }
    }
}
