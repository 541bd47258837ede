//! Describes the running state for the admin server and the command line.

use super::pools::{Placed, Pool};
use crate::admin::status::{BackendStatus, LeftOut, MemberStatus, PoolStatus};
use crate::discovery::Discovery;
use crate::plan::Protocol;

pub fn of_pool(pool: &Pool, discovery: &Discovery) -> PoolStatus {
    let unmatched = discovery
        .roster(&pool.plan)
        .left_out
        .into_iter()
        .map(|(name, reason)| (name, reason.to_string()));
    let members = pool.members.iter().map(|member| MemberStatus {
        name: member.name.clone(),
        address: member.address.to_string(),
        role: member.role,
    });
    PoolStatus {
        name: pool.plan.name.clone(),
        table_swaps: pool.swaps,
        members: members.collect(),
        left_out: pool
            .loops
            .iter()
            .cloned()
            .chain(unmatched)
            .map(|(name, reason)| LeftOut { name, reason })
            .collect(),
        backends: pool
            .backends
            .iter()
            .map(|((protocol, _), placed)| of_backend(*protocol, placed))
            .collect(),
    }
}

fn of_backend(protocol: Protocol, Placed { backend, member, .. }: &Placed) -> BackendStatus {
    BackendStatus {
        protocol,
        address: backend.address.to_string(),
        node: member.node.as_ref().map(|node| node.name.clone()),
        active: backend.active(),
        total: backend.total(),
    }
}
