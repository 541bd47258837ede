//! The data plane: worker threads that relay TCP and UDP, and the handle that directs them.

mod limits;
mod listener;
mod poller;
mod sockets;
mod stats;
mod tcp;
mod udp;
mod worker;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

pub use limits::raise_descriptor_limit;
pub use listener::Listener;
pub use sockets::Sockets;
pub use stats::{Cause, ConnectError, Side, Stats, Tally};

use self::limits::Budget;
use self::worker::{Command, Post, Remote};
use crate::plan::{self, Target};
use crate::pool::Balancer;

pub struct Proxy {
    workers: Vec<Remote>,
    listeners: Vec<Arc<Listener>>,
}

impl Proxy {
    pub fn start(threads: usize, descriptors: u64) -> io::Result<Self> {
        let budget = Arc::new(Budget::new(descriptors));
        let workers = (0..threads).map(|index| worker::spawn(index, budget.clone()));
        Ok(Self { workers: workers.collect::<io::Result<_>>()?, listeners: Vec::new() })
    }

    pub fn listeners(&self) -> &[Arc<Listener>] {
        &self.listeners
    }

    /// Makes the workers serve exactly `listeners`.
    pub fn serve(
        &mut self,
        listeners: &[plan::Listener],
        sockets: &Sockets,
        balancer: impl Fn(&Target) -> Arc<Balancer>,
    ) {
        let threads = self.workers.len();
        let mut stats: HashMap<_, _> =
            self.listeners.drain(..).map(|it| (it.stats.name.clone(), it.stats.clone())).collect();
        let mut posts: Vec<Vec<Post>> = self.workers.iter().map(|_| Vec::new()).collect();
        for plan in listeners {
            let stats = stats.remove(&plan.name());
            let listener = Arc::new(Listener {
                stats: stats
                    .unwrap_or_else(|| Arc::new(Stats::new(plan.name(), plan.protocol, threads))),
                balancers: plan.routes.iter().map(|route| balancer(&route.target)).collect(),
                plan: plan.clone(),
            });
            for (offset, bind) in plan.bind.split().into_iter().enumerate() {
                for (index, socket) in sockets.at(plan.protocol, bind).iter().enumerate() {
                    let post = Post {
                        socket: socket.clone(),
                        offset: offset as u16,
                        listener: listener.clone(),
                    };
                    posts[(offset + index) % threads].push(post);
                }
            }
            self.listeners.push(listener);
        }
        for (worker, posts) in self.workers.iter().zip(posts) {
            worker.send(Command::Serve(posts));
        }
    }
}
