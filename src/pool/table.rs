//! A table: backends in tiers, and the balancing methods that pick among them.

use std::net::IpAddr;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::{Backend, Claim, Request, order};
use crate::plan::{Address, Balance};

/// Up to this many backends, `leastConn` looks at all of them.
const EXACT_LEAST_CONN: usize = 32;
/// How far along an order to look for a usable backend before going through the entries.
const PROBES: usize = 16;

#[derive(Clone, Debug)]
pub struct Entry {
    pub backend: Arc<Backend>,
    /// The member named its port, so a route's destination does not move it.
    pub own_port: bool,
    pub weight: u32,
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        (self.backend.id, self.own_port, self.weight)
            == (other.backend.id, other.own_port, other.weight)
    }
}

impl Entry {
    /// Counts a connection or session, and says where it goes for a route that asks for `port`.
    pub fn claim(&self, port: Option<u16>) -> (Claim, Address) {
        let address = match port {
            Some(port) if !self.own_port => self.backend.address.with_port(port),
            _ => self.backend.address.clone(),
        };
        (Claim::new(&self.backend), address)
    }

    fn is_lighter_than(&self, other: &Self) -> bool {
        let load = |entry: &Self, scale: &Self| {
            u64::from(entry.backend.active()) * u64::from(scale.weight)
        };
        load(self, other) < load(other, self)
    }

    /// Leaves out a route's port, so that a client reaches one node on all of a pool's ports.
    fn hash_name(&self) -> String {
        match self.backend.address.ip() {
            Some(ip) if !self.own_port => ip.to_string(),
            _ => self.backend.address.to_string(),
        }
    }
}

/// A pick takes the first tier that has a backend left to try.
#[derive(Default)]
pub struct Table {
    balance: Balance,
    tiers: Vec<Tier>,
}

/// Never empty.
struct Tier {
    entries: Vec<Entry>,
    order: Box<[u32]>,
}

impl Table {
    pub fn new(balance: Balance, tiers: Vec<Vec<Entry>>) -> Self {
        let tiers = tiers.into_iter().filter(|entries| !entries.is_empty()).enumerate();
        let tiers = tiers.map(|(rank, entries)| {
            let weights: Vec<_> = entries.iter().map(|entry| entry.weight).collect();
            let mut order = order::schedule(&weights);
            // Lower tiers see only retries, which need not be worth a 256 KiB table each.
            if balance == Balance::SourceHash && rank == 0 {
                order = order::maglev(
                    &entries.iter().map(Entry::hash_name).collect::<Vec<_>>(),
                    &order,
                );
            }
            Tier { entries, order }
        });
        Self { balance, tiers: tiers.collect() }
    }

    /// Whether [`Table::new`] would build this very table.
    pub fn is(&self, balance: Balance, tiers: &[Vec<Entry>]) -> bool {
        let theirs = tiers.iter().filter(|entries| !entries.is_empty());
        self.balance == balance && self.tiers.iter().map(|tier| &tier.entries).eq(theirs)
    }

    pub(super) fn pick(
        &self,
        request: &Request,
        next_turn: impl FnOnce() -> usize,
    ) -> Option<&Entry> {
        let usable = |entry: &&Entry| !request.tried.contains(&entry.backend.id);
        let start = match self.balance {
            Balance::SourceHash => request.client.map_or(0, hash),
            // A retry must not use up a turn, or the backend after a dead one would lose its share.
            Balance::RoundRobin | Balance::LeastConn if request.tried.is_empty() => next_turn(),
            _ => fastrand::usize(..),
        };
        self.tiers.iter().find_map(|tier| match self.balance {
            Balance::RoundRobin | Balance::SourceHash => tier.from(start, usable),
            Balance::LeastConn if tier.entries.len() <= EXACT_LEAST_CONN => {
                tier.lightest(start, usable)
            }
            Balance::LeastConn | Balance::TwoChoices => tier.better_of_two(start, usable),
        })
    }

    pub(super) fn in_turn(&self, turn: usize) -> Option<&Entry> {
        self.tiers.iter().find_map(|tier| tier.from(turn, |_| true))
    }
}

fn hash(client: IpAddr) -> usize {
    match client {
        IpAddr::V4(ip) => xxh3_64(&ip.octets()) as usize,
        IpAddr::V6(ip) => xxh3_64(&ip.octets()) as usize,
    }
}

impl Tier {
    fn index_at(&self, position: usize) -> usize {
        self.order[position % self.order.len()] as usize
    }

    /// Every entry once, beginning with the one at `position` of the order.
    fn all_from(&self, position: usize) -> impl Iterator<Item = &Entry> {
        let (before, after) = self.entries.split_at(self.index_at(position));
        after.iter().chain(before)
    }

    fn from(&self, start: usize, usable: impl Fn(&&Entry) -> bool) -> Option<&Entry> {
        let probes = (0..PROBES).map(|step| &self.entries[self.index_at(start.wrapping_add(step))]);
        probes.chain(std::iter::once(start).flat_map(|start| self.all_from(start))).find(usable)
    }

    /// Ties go to whoever's turn it is, so that an idle pool is still balanced by weight.
    fn lightest(&self, start: usize, usable: impl Fn(&&Entry) -> bool) -> Option<&Entry> {
        let entries = self.all_from(start).filter(usable);
        entries.reduce(|best, entry| if entry.is_lighter_than(best) { entry } else { best })
    }

    fn better_of_two(&self, start: usize, usable: impl Fn(&&Entry) -> bool) -> Option<&Entry> {
        let first = self.from(start, &usable)?;
        let second = self.from(fastrand::usize(..), |entry| usable(entry) && *entry != first);
        Some(second.filter(|second| second.is_lighter_than(first)).unwrap_or(first))
    }
}
