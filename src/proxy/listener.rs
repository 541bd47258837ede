//! A listener as the workers see it: its plan, joined to balancers and counters.

use std::io;
use std::ops::Deref;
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
    /// Counts a failure to reach a backend, and says what it means for the client.
    pub fn note_failure(&self, backend: &Backend, error: &io::Error) -> Cause {
        let kind = ConnectError::from(error);
        self.tally.connect_errors[kind as usize].add(1);
        tracing::warn!("{}: cannot reach {}: {error}", self.stats.name, backend.address);
        if kind == ConnectError::Resources { Cause::Resources } else { Cause::ConnectFailed }
    }
}

impl Deref for Local {
    type Target = Listener;

    fn deref(&self) -> &Listener {
        &self.listener
    }
}
