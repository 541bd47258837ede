//! The series of pools and their backends.

use std::sync::Arc;

use strum::VariantArray;

use crate::plan::Protocol;
use crate::pool::Totals;
use crate::proxy::Side;
use crate::telemetry::{Exposition, Kind};

pub struct PoolReading {
    pub name: Arc<str>,
    pub members: u64,
    pub backups: u64,
    pub healthy: u64,
    pub table_swaps: u64,
    /// Of every backend that it has had.
    pub totals: Totals,
    pub backends: Vec<BackendReading>,
}

pub struct BackendReading {
    pub protocol: Protocol,
    pub address: String,
    pub node: Option<Arc<str>>,
    pub up: bool,
    pub active: u32,
    pub totals: Totals,
}

pub fn render(out: &mut Exposition, pools: &[PoolReading]) {
    let backends = pools.iter().flat_map(|pool| {
        pool.backends.iter().map(|backend| {
            let labels = Exposition::labels(&[
                ("pool", &pool.name),
                ("protocol", &backend.protocol.to_string()),
                ("backend", &backend.address),
                ("node", backend.node.as_deref().unwrap_or("")),
            ]);
            (labels, backend)
        })
    });
    let backends: Vec<_> = backends.collect();
    let pools: Vec<_> =
        pools.iter().map(|pool| (Exposition::labels(&[("pool", &pool.name)]), pool)).collect();

    out.family("doorman_pool_members", Kind::Gauge, "Members, not counting backups.");
    each(out, &pools, |pool| pool.members);
    out.family("doorman_pool_backups", Kind::Gauge, "Backup members.");
    each(out, &pools, |pool| pool.backups);
    out.family(
        "doorman_pool_healthy",
        Kind::Gauge,
        "Members and backups that are healthy at every port.",
    );
    each(out, &pools, |pool| pool.healthy);
    out.family("doorman_pool_table_swaps_total", Kind::Counter, "Tables published to the workers.");
    each(out, &pools, |pool| pool.table_swaps);
    let names = [
        "doorman_pool_connections_total",
        "doorman_pool_failures_total",
        "doorman_pool_health_changes_total",
        "doorman_pool_bytes_total",
    ];
    totals(out, names, &pools, |pool| &pool.totals);

    out.family("doorman_backend_up", Kind::Gauge, "1 if the backend is healthy.");
    each(out, &backends, |backend| backend.up.into());
    out.family(
        "doorman_backend_connections_active",
        Kind::Gauge,
        "Connections or sessions open now.",
    );
    each(out, &backends, |backend| backend.active.into());
    let names = [
        "doorman_backend_connections_total",
        "doorman_backend_failures_total",
        "doorman_backend_health_changes_total",
        "doorman_backend_bytes_total",
    ];
    totals(out, names, &backends, |backend| &backend.totals);
}

fn each<T>(out: &mut Exposition, all: &[(String, &T)], value: impl Fn(&T) -> u64) {
    all.iter().for_each(|(labels, it)| out.sample(labels, value(it)));
}

fn totals<T>(
    out: &mut Exposition,
    [connections, failures, health_changes, bytes]: [&'static str; 4],
    all: &[(String, &T)],
    totals: fn(&T) -> &Totals,
) {
    out.family(connections, Kind::Counter, "Connections or sessions tried.");
    each(out, all, |it| totals(it).connections);
    out.family(failures, Kind::Counter, "Failed attempts to reach a backend for a client.");
    each(out, all, |it| totals(it).failures);
    out.family(health_changes, Kind::Counter, "Times that a backend went down or came back.");
    each(out, all, |it| totals(it).health_changes);
    out.family(bytes, Kind::Counter, "Bytes to and from backends, by the side that sent them.");
    for (labels, it) in all {
        for (side, count) in Side::VARIANTS.iter().zip(totals(it).bytes) {
            out.sample(format_args!("{labels},from=\"{}\"", <&str>::from(side)), count);
        }
    }
}
