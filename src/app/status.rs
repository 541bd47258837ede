//! Describes the running state for the admin server and the command line.

use std::collections::BTreeSet;

use super::App;
use super::placed::Placed;
use super::pool::Pool;
use crate::admin::status::{
    BackendStatus, ClusterStatus, EdgeStatus, HookStatus, LeftOut, ListenerStatus, MemberStatus,
    ObjectStatus, PoolStatus, Status,
};
use crate::discovery::Discovery;
use crate::hooks;
use crate::plan::Protocol;

impl App {
    fn edge_status(&self) -> EdgeStatus {
        let objects = self.edge.verdicts.iter().map(|verdict| ObjectStatus {
            kind: verdict.kind.to_string(),
            namespace: verdict.meta.namespace.clone(),
            name: verdict.meta.name.clone(),
            addresses: verdict.status.iter().map(|entrance| entrance.ip).collect(),
            problems: verdict.problems.iter().map(|(_, message)| message.clone()).collect(),
        });
        let objects: Vec<_> = objects.collect();
        let missing = objects
            .iter()
            .flat_map(|object| &object.addresses)
            .filter(|&&ip| !self.pools.own.holds(ip));
        let missing_addresses = missing.copied().collect::<BTreeSet<_>>().into_iter().collect();
        EdgeStatus {
            leader: self.home.leads(),
            trouble: self.home.trouble(),
            missing_addresses,
            objects,
        }
    }

    pub(super) fn status(&self) -> Status {
        let listeners = self.proxy.listeners().iter().map(|listener| ListenerStatus {
            name: listener.stats.name.clone(),
            pools: listener
                .plan
                .routes
                .iter()
                .map(|route| route.targets()[0].pool.clone())
                .collect(),
            active: listener.stats.open(),
            total: listener.stats.sum(|tally| &tally.opened),
        });
        let clusters = self.discovery.watches().map(|watch| {
            let (view, context) = (watch.view(), watch.link.context(watch.link.attempt()));
            ClusterStatus {
                name: watch.link.cluster.name().into(),
                context: context.name.clone(),
                server: context.server.clone(),
                watching: view.live,
                nodes: view.objects.len(),
                view_age_seconds: view.confirmed.unwrap_or(watch.started).elapsed().as_secs_f64(),
                trouble: view.trouble.clone(),
            }
        });
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            ready: self.admin.is_ready(),
            listeners: listeners.collect(),
            pools: self.pools.iter().map(|pool| of_pool(pool, &self.discovery)).collect(),
            clusters: clusters.collect(),
            edge: self.plan.needs_home().then(|| self.edge_status()),
            hooks: self.hooks.board.entries().into_iter().map(of_hook).collect(),
            drains: self.drains.describe(),
            stats: self.proxy.stats().cloned().collect(),
        }
    }
}

pub fn of_pool(pool: &Pool, discovery: &Discovery) -> PoolStatus {
    let unmatched = discovery
        .roster(&pool.plan, &[])
        .left_out
        .into_iter()
        .map(|(name, reason)| (name, reason.to_string()));
    let ailing = pool.ailing();
    let members = pool.members.iter().map(|member| MemberStatus {
        name: member.name.clone(),
        address: member.address.to_string(),
        role: member.role,
        healthy: !ailing.contains(&member.address),
    });
    let shown = pool
        .backends
        .iter()
        .filter(|(_, placed)| placed.departed.is_none() || placed.backend.active() > 0);
    PoolStatus {
        name: pool.plan.name.clone(),
        balance: pool.plan.balancing(),
        table_swaps: pool.swaps,
        members: members.collect(),
        left_out: pool
            .loops
            .iter()
            .cloned()
            .chain(unmatched)
            .map(|(name, reason)| LeftOut { name, reason })
            .collect(),
        backends: shown
            .map(|((protocol, _), placed)| of_backend(pool, *protocol, placed))
            .collect(),
    }
}

fn of_backend(pool: &Pool, protocol: Protocol, placed: &Placed) -> BackendStatus {
    let Placed { backend, member, .. } = placed;
    BackendStatus {
        protocol,
        address: backend.name(),
        name: member.name.clone(),
        node: member.node.as_ref().map(|node| node.name.clone()),
        role: member.role,
        weight: placed.weight(&pool.plan).get(),
        state: placed.state,
        state_age_seconds: placed.since.elapsed().as_secs(),
        reason: placed.reason(),
        active: backend.active(),
        total: backend.total(),
    }
}

fn of_hook(entry: hooks::Entry) -> HookStatus {
    HookStatus {
        kind: entry.kind.into(),
        name: entry.name,
        ok: entry.outcome.is_ok(),
        result: entry.outcome.unwrap_or_else(|why| why),
        age_seconds: entry.at.elapsed().as_secs(),
        successes: entry.runs[0],
        failures: entry.runs[1],
    }
}
