//! One running pool: turns its members into backends, and its backends into tables.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::drains::Drains;
use super::loops::OwnListeners;
use super::peers::Peers;
use super::placed::{Placed, RAMP_STEPS};
use crate::admin::status::State;
use crate::cluster::Link;
use crate::discovery::Member;
use crate::health::Checks;
use crate::plan::{self, Address, Destination, Protocol, Role};
use crate::pool::{Backend, Balancer, Entry, Layout, Table, Totals};

/// How many members a log line names before it only counts them.
const NAMED_IN_LOG: usize = 10;
/// A table's first backends count as healthy for this long while their checks come in, so that
/// the quickest to pass does not get every client.
const WARM_UP: Duration = Duration::from_millis(250);

pub struct Pool {
    pub plan: plan::Pool,
    pub members: Vec<Member>,
    /// Members that are left out at some port, and why.
    pub loops: BTreeSet<(Arc<str>, String)>,
    pub answered: bool,
    pub resolving: bool,
    pub swaps: u64,
    /// Of the backends that have gone, so that the pool's totals never fall.
    pub forgotten: Totals,
    pub backends: BTreeMap<(Protocol, Address), Placed>,
    lanes: HashMap<Destination, Lane>,
    peers: Peers,
}

/// The pool at one destination.
#[derive(Default)]
struct Lane {
    balancer: Arc<Balancer>,
    /// Each backend's address, and whether its member named the port.
    backends: Vec<(Address, bool)>,
    warm: Option<Instant>,
}

/// What a pool needs from around it to place its members.
pub struct Surroundings<'a> {
    pub own: &'a OwnListeners,
    pub checks: &'a mut Checks,
    pub alarm: &'a Arc<Notify>,
    pub link: Option<&'a Rc<Link>>,
    pub now: Instant,
}

impl Pool {
    pub fn new(plan: plan::Pool) -> Self {
        let (members, loops, backends, lanes, peers, forgotten) = Default::default();
        let (answered, resolving) = (false, false);
        Self {
            plan,
            members,
            loops,
            answered,
            resolving,
            swaps: 0,
            forgotten,
            backends,
            lanes,
            peers,
        }
    }

    pub fn replan(&mut self, plan: plan::Pool) {
        self.lanes = plan
            .destinations
            .iter()
            .map(|it| (*it, self.lanes.remove(it).unwrap_or_default()))
            .collect();
        self.peers.reset();
        self.plan = plan;
    }

    /// The members that are not healthy at every port.
    pub fn ailing(&self) -> HashSet<&plan::HostPort> {
        let present = self.backends.values().filter(|placed| placed.departed.is_none());
        present
            .filter(|placed| placed.state != State::Healthy)
            .map(|placed| &placed.member.address)
            .collect()
    }

    pub fn balancer(&self, destination: &Destination) -> Option<Arc<Balancer>> {
        self.lanes.get(destination).map(|lane| lane.balancer.clone())
    }

    pub fn take_members(&mut self, mut members: Vec<Member>, around: Surroundings) {
        let is_upstream = self.plan.method.is_some();
        // Of two with one address, as when a fixed member is also a node, the better role stands.
        members.sort_by_key(|member| member.role);
        let mut addresses = HashSet::new();
        members.retain(|member| is_upstream || addresses.insert(member.address.clone()));
        let peers = self.peers.enrol(&self.plan, &members);

        for placed in self.backends.values_mut() {
            placed.departed.get_or_insert(around.now);
            placed.peers.clear();
        }
        let (mut loops, mut serving) = (BTreeSet::new(), vec![false; members.len()]);
        for (&Destination { protocol, ports }, lane) in &mut self.lanes {
            if lane.backends.is_empty() {
                lane.warm = Some(around.now + WARM_UP);
            }
            lane.backends.clear();
            let mut listed = HashSet::new();
            for ((member, peer), serving) in members.iter().zip(&peers).zip(&mut serving) {
                let own_port = member.address.port.is_some();
                let ports = ports.filter(|_| !own_port);
                let Some(address) = member.address.address(ports.map_or(0, |ports| ports.first()))
                else {
                    continue;
                };
                // In nginx one listener often leads to another, and that is no loop.
                if (!is_upstream || member.node.is_some())
                    && let Some((bind, pools)) = around.own.catching(protocol, &address, ports)
                    && (!is_upstream || pools.contains(&self.plan.name))
                {
                    loops.insert((
                        member.name.clone(),
                        format!("{address} is Doorman's own listener {protocol}/{bind}"),
                    ));
                    continue;
                }
                *serving = true;
                let new = || {
                    Placed::new(
                        Backend::new(address.clone(), around.alarm.clone()),
                        member.clone(),
                        around.now,
                    )
                };
                let placed = self.backends.entry((protocol, address.clone())).or_insert_with(new);
                placed.add_peer(peer.as_ref());
                if listed.insert(placed.backend.id) {
                    (placed.member, placed.departed) = (member.clone(), None);
                    lane.backends.push((address, own_port));
                }
            }
        }
        // Those that have left are checked too, to tell when their connections are lost.
        self.sweep();
        for ((protocol, address), placed) in &mut self.backends {
            let checking = self.plan.checking.as_ref().filter(|_| !placed.is_marked_down());
            let wanted = checking.and_then(|it| {
                Some((it.probe(*protocol, address, self.plan.proxy_protocol)?, it.schedule))
            });
            placed.check = wanted.map(|(probe, schedule)| {
                around.checks.get(probe, schedule, around.link, placed.check.as_deref())
            });
        }

        let mut serving = serving.into_iter();
        members.retain(|_| serving.next() == Some(true));
        for (name, reason) in loops.difference(&self.loops) {
            tracing::warn!("pool {}: {name} is left out: {reason}", self.plan.name);
        }
        self.log_changes(&members);
        (self.members, self.loops) = (members, loops);
    }

    /// Forgets backends that have left and have no connections. A worker may have picked one from
    /// the last table a moment ago, so it is kept until no table or claim refers to it.
    pub fn sweep(&mut self) {
        self.backends.retain(|_, placed| {
            let stays = placed.departed.is_none() || Arc::strong_count(&placed.backend) > 1;
            if !stays {
                self.forgotten += placed.backend.totals();
            }
            stays
        });
    }

    /// Publishes the tables that health now calls for, and says when to do so next at the latest.
    pub fn rank(&mut self, drains: &Drains, now: Instant) -> Option<Instant> {
        let plan = &self.plan;
        let assess =
            |placed: &mut Placed| placed.assess(plan, drains.since(&plan.name, placed, now), now);
        let mut due = self.backends.values_mut().filter_map(assess).min();

        // The backends of the destinations that have nobody sound to move a client to.
        let mut stranded = HashSet::new();
        for (destination, lane) in &mut self.lanes {
            let find =
                |address: &Address| self.backends.get(&(destination.protocol, address.clone()));
            if let Some(method) = plan.method {
                let is_new = self.peers.publish(
                    method,
                    destination.protocol,
                    lane.placed(find),
                    &lane.balancer,
                );
                self.swaps += u64::from(is_new);
                continue;
            }
            lane.warm.take_if(|until| *until <= now);
            due = due.into_iter().chain(lane.warm).min();
            let layout = lane.layout(plan, find, now);
            if layout.sound.iter().all(Vec::is_empty) {
                stranded.extend(layout.last_resort.iter().flatten().map(|entry| entry.backend.id));
            }
            if !lane.balancer.table().has(&layout) {
                lane.balancer.publish(Table::new(&layout));
                self.swaps += 1;
            }
        }
        for placed in self.backends.values() {
            let has_alternative = plan.method.is_none() && !stranded.contains(&placed.backend.id);
            placed.backend.set_hold(placed.hold(plan, has_alternative, now));
        }
        due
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

impl Lane {
    /// Each backend, and whether its member named the port.
    fn placed<'a>(
        &self,
        find: impl Fn(&Address) -> Option<&'a Placed>,
    ) -> impl Iterator<Item = (&'a Placed, bool)> {
        self.backends
            .iter()
            .filter_map(move |(address, own_port)| Some((find(address)?, *own_port)))
    }

    /// The tiers: healthy members; healthy backups; healthy nodes that are not ready; and, failing
    /// open, the other members and then the other backups.
    fn layout<'a>(
        &self,
        plan: &plan::Pool,
        find: impl Fn(&Address) -> Option<&'a Placed>,
        now: Instant,
    ) -> Layout {
        let mut layout = Layout {
            balance: plan.balance,
            sound: vec![Vec::new(); 3],
            last_resort: vec![Vec::new(); 2],
        };
        for (placed, own_port) in self.placed(find) {
            let by_role = usize::from(placed.member.role == Role::Backup);
            let tier = match placed.state {
                State::Drained | State::Draining => continue,
                State::Down | State::Ejected => &mut layout.last_resort[by_role],
                State::Checking if self.warm.is_none() => &mut layout.last_resort[by_role],
                _ if placed.member.is_ready() => &mut layout.sound[by_role],
                _ => &mut layout.sound[2],
            };
            tier.push(Entry {
                backend: placed.backend.clone(),
                own_port,
                weight: placed.weight(plan).get() * placed.ramp(plan, now).unwrap_or(RAMP_STEPS),
                max_active: plan.max_per_backend.unwrap_or(u32::MAX),
            });
        }
        layout
    }
}
