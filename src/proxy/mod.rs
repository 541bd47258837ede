//! The data plane: worker threads that relay TCP and UDP, and the handle that directs them.

pub mod header;
pub mod hello;
mod limits;
mod listener;
mod poller;
mod sockets;
mod stats;
mod tcp;
pub mod transfer;
mod udp;
mod worker;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

pub use listener::Listener;
pub use sockets::{Growth, Sockets};
pub use stats::{Cause, ConnectError, Side, Stats, Tally};

use self::limits::Budget;
use self::transfer::{Arrival, Flow, Parcel, Record, Sink};
use self::worker::{Command, Post, Remote};
use crate::plan::{self, Bind, Destination, Plan, Protocol, Route, Target};
use crate::pool::{Backend, Balancer};

pub struct Proxy {
    pub workers: Workers,
    pub descriptors: u64,
    budget: Arc<Budget>,
    doubts: Arc<AtomicBool>,
    listeners: Vec<Arc<Listener>>,
    /// By listener name, for as long as the listener or one of its connections exists.
    stats: BTreeMap<String, Arc<Stats>>,
    /// Which worker serves each listening socket.
    posts: HashMap<RawFd, usize>,
}

impl Proxy {
    /// The workers take commands at once, but do no I/O before [`Workers::resume`].
    pub fn start(threads: usize) -> io::Result<Self> {
        let descriptors = limits::raise_descriptor_limit();
        let (budget, doubts) = (Arc::<Budget>::default(), Arc::<AtomicBool>::default());
        let workers =
            (0..threads).map(|index| worker::spawn(index, budget.clone(), doubts.clone()));
        let workers = Workers(workers.collect::<io::Result<_>>()?);
        Ok(Self {
            workers,
            descriptors,
            budget,
            doubts,
            listeners: Vec::new(),
            stats: BTreeMap::new(),
            posts: HashMap::new(),
        })
    }

    pub fn threads(&self) -> usize {
        self.workers.0.len()
    }

    pub fn listeners(&self) -> &[Arc<Listener>] {
        &self.listeners
    }

    /// Includes listeners that are gone but still have connections.
    pub fn stats(&self) -> impl Iterator<Item = &Arc<Stats>> {
        self.stats.values()
    }

    /// `doubts` says that some backend with connections is not simply to keep them.
    pub fn set_doubts(&self, doubts: bool) {
        self.doubts.store(doubts, Relaxed);
    }

    /// Forgets the counts of listeners that are gone, along with their connections.
    pub fn sweep(&mut self) {
        self.stats.retain(|_, stats| Arc::strong_count(stats) > 1);
    }

    /// Makes the workers serve exactly the plan's listeners.
    pub fn serve(
        &mut self,
        plan: &Plan,
        sockets: &Sockets,
        balancer: impl Fn(&Target) -> Arc<Balancer>,
    ) {
        self.budget.set(plan, self.descriptors, sockets.iter().count() as u64);
        self.listeners.clear();
        self.posts.clear();
        let mut posts: Vec<Vec<Post>> = self.workers.0.iter().map(|_| Vec::new()).collect();
        for plan in &plan.listeners {
            let balancers = plan.routes.iter().map(|route| balancer(route.targets()[0])).collect();
            let stats = self.stats_of(&plan.name(), plan.protocol);
            let listener = Arc::new(Listener { plan: plan.clone(), stats, balancers });
            for (offset, bind) in plan.bind.split().into_iter().enumerate() {
                // By port and not by offset, so that a socket keeps its worker, and its sessions,
                // when its range changes.
                let port = bind.ports().map_or(0, |ports| usize::from(ports.first()));
                for (index, socket) in sockets.at(plan.protocol, bind).iter().enumerate() {
                    let worker = (port + index) % posts.len();
                    self.posts.insert(socket.as_raw_fd(), worker);
                    posts[worker].push(Post {
                        socket: socket.clone(),
                        offset: offset as u16,
                        listener: listener.clone(),
                    });
                }
            }
            self.listeners.push(listener);
        }
        for (worker, posts) in self.workers.0.iter().zip(posts) {
            worker.send(Command::Serve(posts));
        }
    }

    /// Takes on an earlier process's connections, and its sessions whose ports are still served.
    /// `sockets` gives this process's descriptor for each of that one's listening sockets.
    pub fn adopt(
        &mut self,
        parcels: Vec<Parcel>,
        sockets: &HashMap<RawFd, RawFd>,
        mut backend: impl FnMut(&Record) -> Arc<Backend>,
    ) -> io::Result<()> {
        let mut arrivals: Vec<Vec<Arrival>> = self.workers.0.iter().map(|_| Vec::new()).collect();
        let mut routes = HashMap::new();
        for (turn, parcel) in parcels.into_iter().enumerate() {
            let record = &parcel.record;
            let (worker, post) = match &record.flow {
                Flow::Tcp { .. } => (turn % arrivals.len(), None),
                Flow::Udp { socket, .. } => {
                    match sockets.get(socket).and_then(|ours| Some((*ours, self.posts.get(ours)?)))
                    {
                        Some((ours, worker)) => (*worker, Some(ours)),
                        None => continue,
                    }
                }
            };
            let listener = routes.entry((record.listener.clone(), record.pool.clone()));
            let listener = listener.or_insert_with(|| self.listener_for(record)).clone();
            arrivals[worker].push(Arrival { listener, backend: backend(record), post, parcel });
        }
        let (reply, replies) = mpsc::channel();
        for (worker, arrivals) in self.workers.0.iter().zip(arrivals) {
            worker.send(Command::Adopt(arrivals, reply.clone()));
        }
        drop(reply);
        replies.into_iter().collect()
    }

    /// The listener that a record came from or, if the config has dropped it, a stand-in.
    fn listener_for(&mut self, record: &Record) -> Arc<Listener> {
        let same = |it: &&Arc<Listener>| {
            it.stats.name == record.listener && it.plan.routes[0].targets()[0].pool == record.pool
        };
        if let Some(listener) = self.listeners.iter().find(same) {
            return listener.clone();
        }
        let protocol = record.protocol();
        let route = Route {
            idle_timeout: record.idle_timeout_ms.map(Duration::from_millis),
            half_close_timeout: Some(Duration::from_millis(record.half_close_timeout_ms)),
            ..Route::new(plan::Action::Pool(Target {
                pool: record.pool.clone(),
                destination: Destination { protocol, ports: None },
                key: None,
            }))
        };
        Arc::new(Listener {
            plan: plan::Listener::new(protocol, Bind::port(None, 0), route),
            stats: self.stats_of(&record.listener, protocol),
            balancers: vec![Arc::default()],
        })
    }

    fn stats_of(&mut self, name: &str, protocol: Protocol) -> Arc<Stats> {
        let threads = self.threads();
        self.stats
            .entry(name.into())
            .or_insert_with(|| Arc::new(Stats::new(name.into(), protocol, threads)))
            .clone()
    }
}

/// Pauses and resumes the workers, from any thread.
#[derive(Clone)]
pub struct Workers(Vec<Remote>);

impl Workers {
    /// Pauses each worker in turn, and has it send all that it holds to `sink`. Blocks.
    pub fn export(&self, sink: &Arc<dyn Sink>) -> io::Result<()> {
        self.0.iter().try_for_each(|worker| {
            let (reply, replied) = mpsc::channel();
            worker.send(Command::Export(sink.clone(), reply));
            replied.recv().map_err(io::Error::other)?
        })
    }

    pub fn resume(&self) {
        self.0.iter().for_each(|worker| worker.send(Command::Resume));
    }
}
