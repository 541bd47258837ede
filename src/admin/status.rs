//! A snapshot of the running state, which everything shown to an operator is made from.

use std::sync::Arc;

use crate::plan::{Protocol, Role};
use crate::proxy::Stats;

pub struct Status {
    pub listeners: Vec<Arc<Stats>>,
    pub pools: Vec<PoolStatus>,
}

pub struct PoolStatus {
    pub name: Arc<str>,
    pub table_swaps: u64,
    pub members: Vec<MemberStatus>,
    pub left_out: Vec<LeftOut>,
    pub backends: Vec<BackendStatus>,
}

pub struct MemberStatus {
    pub name: Arc<str>,
    pub address: String,
    pub role: Role,
}

pub struct LeftOut {
    pub name: Arc<str>,
    pub reason: String,
}

pub struct BackendStatus {
    pub protocol: Protocol,
    pub address: String,
    pub node: Option<Arc<str>>,
    pub active: u32,
    pub total: u64,
}
