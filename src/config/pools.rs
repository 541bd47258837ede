//! Lowers an entry of `nodePools` to a pool and its listeners.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::de::At;
use super::values::{ListenIp, Parsed, Span};
use super::{beside, file, selectors};
use crate::plan::{
    Bind, ClusterChoice, Destination, FixedMember, Listener, Nodes, Place, Plan, Pool, PortRange,
    Problem, Protocol, Role, Route, Source, Target,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECT_TRIES: u32 = 3;
const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(3600);
const UDP_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_SESSIONS: u32 = 65_536;

pub fn lower(source: &Arc<Source>, entry: At<file::Pool>, plan: &mut Plan) -> Result<(), Problem> {
    let At { offset, value: mut entry } = entry;
    let place = source.place(offset);
    let mut pool = Pool {
        name: entry.name.0.0.as_str().into(),
        nodes: nodes(source, &mut entry, &place)?,
        fixed: fixed(source, std::mem::take(&mut entry.addresses))?,
        family: entry.address_family,
        destinations: Vec::new(),
        balance: entry.balance.unwrap_or_default(),
        place,
    };
    let incomplete = |lack, hint| {
        Problem::new(format!("pool `{}` has no {lack}", pool.name)).at(&pool.place).hint(hint)
    };
    if pool.nodes.is_none() && pool.fixed.is_empty() {
        return Err(incomplete(
            "members",
            "add `nodeSelectors` (`[{}]` is every node) or `addresses`",
        ));
    }
    if entry.tcp_ports.is_empty() && entry.udp_ports.is_empty() {
        return Err(incomplete("ports", "add `tcpPorts` or `udpPorts`, such as `tcpPorts: [80]`"));
    }

    let listener = |protocol,
                    offset,
                    src: PortRange,
                    dest: &Option<Parsed<PortRange>>,
                    ip: &Option<Parsed<ListenIp>>| {
        let place = source.place(offset);
        let dest = dest.as_ref().map_or(src, |dest| dest.0);
        if dest.count() != 1 && dest.count() != src.count() {
            return Err(Problem::new(format!("src {src} and dest {dest} differ in length"))
                .at(&place)
                .hint("make `dest` one port, or a range as long as `src`"));
        }
        let destination = Destination { protocol, ports: Some(dest) };
        let route = Route {
            target: Target { pool: pool.name.clone(), destination },
            connect_timeout: span(&entry.connect_timeout).unwrap_or(CONNECT_TIMEOUT),
            connect_tries: entry.connect_tries.as_ref().map_or(CONNECT_TRIES, |tries| tries.0.0),
            idle_timeout: span(&entry.idle_timeout),
            half_close_timeout: span(&entry.half_close_timeout).unwrap_or(HALF_CLOSE_TIMEOUT),
            responses: None,
            per_datagram: false,
        };
        let bind = Bind::Inet { ip: ip.as_ref().and_then(|ip| ip.0.0), ports: src };
        Ok(Listener { protocol, bind, max_open: None, routes: vec![route], place })
    };
    let mut listeners = Vec::new();
    for At { offset, value: port } in &entry.tcp_ports {
        listeners.push(listener(Protocol::Tcp, *offset, port.src.0, &port.dest, &port.address)?);
    }
    for At { offset, value: port } in &entry.udp_ports {
        let mut listener = listener(Protocol::Udp, *offset, port.src.0, &port.dest, &port.address)?;
        listener.max_open = Some(port.max_sessions.as_ref().map_or(MAX_SESSIONS, |max| max.0.0));
        let route = &mut listener.routes[0];
        route.idle_timeout = Some(span(&port.idle_timeout).unwrap_or(UDP_IDLE_TIMEOUT));
        route.responses = port.responses;
        route.per_datagram = port.per_datagram.unwrap_or(false);
        listeners.push(listener);
    }

    pool.destinations = listeners.iter().map(|it| it.routes[0].target.destination).collect();
    pool.destinations.sort();
    pool.destinations.dedup();
    plan.listeners.append(&mut listeners);
    plan.pools.push(pool);
    Ok(())
}

fn span(setting: &Option<Parsed<Span>>) -> Option<Duration> {
    setting.as_ref().map(|span| span.0.0)
}

fn nodes(
    source: &Arc<Source>,
    entry: &mut file::Pool,
    pool: &Place,
) -> Result<Option<Nodes>, Problem> {
    let lower = |selectors: &mut Vec<file::Selector>| {
        let lowered = selectors.drain(..).map(|selector| selectors::lower(source, selector));
        lowered.collect::<Result<Vec<_>, _>>()
    };
    let members = lower(&mut entry.node_selectors)?;
    let backups = lower(&mut entry.backup_selectors)?;
    if members.is_empty() && backups.is_empty() {
        return Ok(None);
    }
    let cluster = match entry.cluster.take() {
        Some(At { offset, value }) => ClusterChoice {
            context: value.context,
            kubeconfig: value.kubeconfig.map(|path| beside(source, &path)),
            place: source.place(offset),
        },
        None => ClusterChoice { place: pool.clone(), ..ClusterChoice::default() },
    };
    let address_type = entry.address_type.unwrap_or_default();
    Ok(Some(Nodes { cluster, members, backups, address_type }))
}

fn fixed(
    source: &Arc<Source>,
    entries: Vec<At<file::FixedMember>>,
) -> Result<Vec<FixedMember>, Problem> {
    let mut seen = HashSet::new();
    let lower = |At { offset, value: entry }: At<file::FixedMember>| {
        let address = entry.address.0;
        if !seen.insert(address.clone()) {
            return Err(Problem::new(format!("{address} is listed twice"))
                .at(&source.place(offset))
                .hint("list it once, with a `weight` if it should get more traffic"));
        }
        Ok(FixedMember {
            address,
            weight: entry.weight.unwrap_or_default().0,
            role: if entry.backup == Some(true) { Role::Backup } else { Role::Member },
        })
    };
    entries.into_iter().map(lower).collect()
}
