//! A backend: one member of one pool at one port, with counts that outlast tables and reloads.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::plan::Address;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BackendId(u64);

#[derive(Debug)]
pub struct Backend {
    pub id: BackendId,
    /// For a range of ports, the first.
    pub address: Address,
    active: AtomicU32,
    total: AtomicU64,
}

impl Backend {
    pub fn new(address: Address) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = BackendId(NEXT_ID.fetch_add(1, Relaxed));
        Arc::new(Self { id, address, active: 0.into(), total: 0.into() })
    }

    /// Connections or sessions open now, and attempts under way.
    pub fn active(&self) -> u32 {
        self.active.load(Relaxed)
    }

    pub fn total(&self) -> u64 {
        self.total.load(Relaxed)
    }
}

/// Counts as one of a backend's connections or sessions for as long as it lives.
#[derive(Debug)]
pub struct Claim(Arc<Backend>);

impl Claim {
    pub fn new(backend: &Arc<Backend>) -> Self {
        backend.active.fetch_add(1, Relaxed);
        backend.total.fetch_add(1, Relaxed);
        Self(backend.clone())
    }
}

impl Deref for Claim {
    type Target = Backend;

    fn deref(&self) -> &Backend {
        &self.0
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.active.fetch_sub(1, Relaxed);
    }
}
