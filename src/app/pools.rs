//! The running pools: turns members into backends, and backends into tables.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::loops::OwnListeners;
use crate::discovery::{Discovery, Member};
use crate::plan::{self, Address, Destination, Protocol, Role, Target};
use crate::pool::{Backend, Balancer, Entry, Table};

/// How many members a log line names before it only counts them.
const NAMED_IN_LOG: usize = 10;

#[derive(Default)]
pub struct Pools {
    pools: Vec<Pool>,
    by_name: HashMap<Arc<str>, usize>,
}

pub struct Pool {
    pub plan: plan::Pool,
    pub members: Vec<Member>,
    /// Members that are left out at some port, and why.
    pub loops: BTreeSet<(Arc<str>, String)>,
    pub answered: bool,
    pub swaps: u64,
    pub backends: BTreeMap<(Protocol, Address), Placed>,
    balancers: HashMap<Destination, Arc<Balancer>>,
}

/// A backend, and the member that it stands for.
pub struct Placed {
    pub backend: Arc<Backend>,
    pub member: Member,
    /// No longer a member, but it still has connections.
    pub departed: bool,
}

impl Pools {
    /// Keeps the backends and balancers of every pool whose name stays.
    pub fn replan(&mut self, plans: &[plan::Pool]) {
        let mut old: HashMap<_, _> =
            self.pools.drain(..).map(|pool| (pool.plan.name.clone(), pool)).collect();
        for plan in plans {
            let mut pool = old.remove(&plan.name).unwrap_or_else(|| Pool::new(plan));
            let kept =
                |it: &Destination| (*it, pool.balancers.get(it).cloned().unwrap_or_default());
            pool.balancers = plan.destinations.iter().map(kept).collect();
            pool.plan = plan.clone();
            self.pools.push(pool);
        }
        self.by_name =
            plans.iter().enumerate().map(|(index, plan)| (plan.name.clone(), index)).collect();
    }

    pub fn refresh(&mut self, discovery: &Discovery, own: &OwnListeners) {
        for pool in &mut self.pools {
            let roster = discovery.roster(&pool.plan);
            pool.answered = discovery.has_answered(&pool.plan, &roster);
            let members = roster.members;
            pool.take_members(members, own);
        }
        discovery.forget_unused_names();
    }

    /// Forgets departed backends whose last connection has ended.
    pub fn sweep(&mut self) {
        for pool in &mut self.pools {
            pool.backends.retain(|_, placed| !placed.departed || placed.backend.active() > 0);
        }
    }

    pub fn balancer(&self, target: &Target) -> Arc<Balancer> {
        let pool = self.by_name.get(&target.pool).map(|&index| &self.pools[index]);
        pool.and_then(|pool| pool.balancers.get(&target.destination)).cloned().unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Pool> {
        self.pools.iter()
    }

    /// A cold cluster may be waiting for this very host, so one pool with a member is enough.
    pub fn can_serve(&self) -> bool {
        self.iter().any(|pool| !pool.members.is_empty()) || self.iter().all(|pool| pool.answered)
    }
}

impl Pool {
    fn new(plan: &plan::Pool) -> Self {
        Self {
            plan: plan.clone(),
            members: Vec::new(),
            loops: BTreeSet::new(),
            answered: false,
            swaps: 0,
            backends: BTreeMap::new(),
            balancers: HashMap::new(),
        }
    }

    fn take_members(&mut self, mut members: Vec<Member>, own: &OwnListeners) {
        // Of two with one address, as when a fixed member is also a node, the better role stands.
        members.sort_by_key(|member| member.role);
        let mut addresses = HashSet::new();
        members.retain(|member| addresses.insert(member.address.clone()));

        self.backends.values_mut().for_each(|placed| placed.departed = true);
        let (mut loops, mut serving) = (BTreeSet::new(), vec![false; members.len()]);
        for (destination, balancer) in &self.balancers {
            let mut tiers = vec![Vec::new(), Vec::new()];
            let mut listed = HashSet::new();
            for (member, serving) in members.iter().zip(&mut serving) {
                let own_port = member.address.port.is_some();
                let ports = destination.ports.filter(|_| !own_port);
                let Some(address) = member.address.address(ports.map_or(0, |ports| ports.first()))
                else {
                    continue;
                };
                if let Some(bind) = own.catching(destination.protocol, &address, ports) {
                    let reason = format!(
                        "{address} is Doorman's own listener {}/{bind}",
                        destination.protocol
                    );
                    loops.insert((member.name.clone(), reason));
                    continue;
                }
                *serving = true;
                let placed = self
                    .backends
                    .entry((destination.protocol, address.clone()))
                    .or_insert_with(|| Placed {
                        backend: Backend::new(address),
                        member: member.clone(),
                        departed: false,
                    });
                if listed.insert(placed.backend.id) {
                    (placed.member, placed.departed) = (member.clone(), false);
                    let entry = Entry {
                        backend: placed.backend.clone(),
                        own_port,
                        weight: member.weight.get(),
                    };
                    tiers[usize::from(member.role == Role::Backup)].push(entry);
                }
            }
            if !balancer.table().is(self.plan.balance, &tiers) {
                balancer.publish(Table::new(self.plan.balance, tiers));
                self.swaps += 1;
            }
        }
        let mut serving = serving.into_iter();
        members.retain(|_| serving.next() == Some(true));

        for (name, reason) in loops.difference(&self.loops) {
            tracing::warn!("pool {}: {name} is left out: {reason}", self.plan.name);
        }
        self.log_changes(&members);
        (self.members, self.loops) = (members, loops);
    }

    fn log_changes(&self, members: &[Member]) {
        let listing = |these: &[Member], but_not: &[Member]| {
            let known: HashSet<_> =
                but_not.iter().map(|it| (&it.name, &it.address, it.role)).collect();
            let news: Vec<_> = these
                .iter()
                .filter(|it| !known.contains(&(&it.name, &it.address, it.role)))
                .collect();
            let mut named: Vec<_> =
                news.iter().take(NAMED_IN_LOG).map(|member| member.to_string()).collect();
            if news.len() > NAMED_IN_LOG {
                named.push(format!("and {} more", news.len() - NAMED_IN_LOG));
            }
            named.join(", ")
        };
        let changes = [
            ("added", listing(members, &self.members)),
            ("removed", listing(&self.members, members)),
        ];
        let changes = changes
            .iter()
            .filter(|(_, who)| !who.is_empty())
            .map(|(verb, who)| format!("{verb} {who}; "));
        let changes: String = changes.collect();
        if !changes.is_empty() {
            let backups = members.iter().filter(|member| member.role == Role::Backup).count();
            tracing::info!(
                "pool {}: {changes}members: {}, backups: {backups}",
                self.plan.name,
                members.len() - backups
            );
        }
    }
}
