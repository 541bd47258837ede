//! A listener as the workers see it: its plan, joined to balancers and counters.

use std::io;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use super::limits::Budget;
use super::stats::{Cause, ConnectError, Stats, Tally};
use crate::plan;
use crate::pool::{Backend, Balancer};

pub struct Listener {
    pub plan: plan::Listener,
    pub stats: Arc<Stats>,
    /// One for each of the plan's routes.
    pub(super) balancers: Vec<Arc<Balancer>>,
}

/// One worker's handle on a listener, which its connections share without atomic counting.
pub struct Local {
    pub listener: Arc<Listener>,
    pub tally: Arc<Tally>,
    pub budget: Arc<Budget>,
}

impl Local {
    pub fn new(listener: Arc<Listener>, worker: usize, budget: &Arc<Budget>) -> Rc<Self> {
        Rc::new(Self {
            tally: listener.stats.tallies[worker].clone(),
            listener,
            budget: budget.clone(),
        })
    }

    /// Counts a failure to reach a backend, and says what it means for the client.
    pub fn note_failure(&self, backend: &Backend, error: &io::Error) -> Cause {
        let kind = ConnectError::from(error);
        self.tally.connect_errors[kind as usize].add(1);
        let (name, address) = (&self.stats.name, &backend.address);
        if kind == ConnectError::Resources {
            tracing::warn!(
                "{name}: this host has no descriptor or source port left to reach {address}: {error}"
            );
            return Cause::Resources;
        }
        tracing::warn!("{name}: cannot reach {address}: {error}");
        backend.gate.note_failure(error);
        Cause::ConnectFailed
    }
}

impl Deref for Local {
    type Target = Listener;

    fn deref(&self) -> &Listener {
        &self.listener
    }
}
