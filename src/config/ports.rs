//! Lowers a pool's `tcpPorts` and `udpPorts` to listeners.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use super::de::At;
use super::file;
use super::values::{ListenIp, Parsed, count, span};
use crate::plan::{
    Access, Action, Bind, Destination, Listener, Network, PortRange, Problem, Protocol, Route,
    Source, Target,
};

const UDP_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_SESSIONS: u32 = 65_536;

/// The keys that TCP and UDP ports share.
struct Common<'a> {
    src: &'a Parsed<PortRange>,
    dest: &'a Option<Parsed<PortRange>>,
    address: &'a Option<Parsed<ListenIp>>,
    allow: &'a Option<Vec<Parsed<Network>>>,
    deny: &'a [Parsed<Network>],
}

pub fn lower(
    source: &Arc<Source>,
    name: &Arc<str>,
    pool: &file::Pool,
) -> Result<Vec<Listener>, Problem> {
    let mut listeners = Vec::new();
    let listener = |protocol, offset, common| {
        let place = source.place(offset);
        let listener =
            listener(name, pool, protocol, common).map_err(|problem| problem.at(&place))?;
        Ok(Listener { place, ..listener })
    };
    for At { offset, value: port } in &pool.tcp_ports {
        let file::TcpPort { src, dest, address, allow, deny, .. } = port;
        let mut listener =
            listener(Protocol::Tcp, *offset, Common { src, dest, address, allow, deny })?;
        listener.max_open = count(&port.max_connections);
        listener.max_per_client = count(&port.max_connections_per_client);
        listeners.push(listener);
    }
    for At { offset, value: port } in &pool.udp_ports {
        let file::UdpPort { src, dest, address, allow, deny, .. } = port;
        let mut listener =
            listener(Protocol::Udp, *offset, Common { src, dest, address, allow, deny })?;
        listener.max_open = count(&port.max_sessions).or(Some(MAX_SESSIONS));
        listener.max_per_client = count(&port.max_sessions_per_client);
        let route = &mut listener.routes[0];
        route.idle_timeout = span(&port.idle_timeout).or(Some(UDP_IDLE_TIMEOUT));
        route.responses = port.responses;
        route.per_datagram = port.per_datagram.unwrap_or(false);
        listeners.push(listener);
    }
    Ok(listeners)
}

fn listener(
    name: &Arc<str>,
    pool: &file::Pool,
    protocol: Protocol,
    port: Common,
) -> Result<Listener, Problem> {
    let src = port.src.0;
    let dest = port.dest.as_ref().map_or(src, |dest| dest.0);
    if dest.count() != 1 && dest.count() != src.count() {
        return Err(Problem::new(format!("src {src} and dest {dest} differ in length"))
            .hint("make `dest` one port, or a range as long as `src`"));
    }
    let usual = Route::new(Action::Pool(Target {
        pool: name.clone(),
        destination: Destination { protocol, ports: Some(dest) },
        key: None,
    }));
    let route = Route {
        connect_timeout: span(&pool.connect_timeout).unwrap_or(usual.connect_timeout),
        connect_tries: count(&pool.connect_tries).unwrap_or(usual.connect_tries),
        idle_timeout: span(&pool.idle_timeout),
        half_close_timeout: span(&pool.half_close_timeout).or(usual.half_close_timeout),
        ..usual
    };
    let bind = Bind::Inet { ip: port.address.as_ref().and_then(|ip| ip.0.0), ports: src };
    Ok(Listener {
        access: access(port.allow.as_deref(), port.deny)?,
        ..Listener::new(protocol, bind, route)
    })
}

/// The most specific network decides, and `deny` wins a tie.
fn access(
    allow: Option<&[Parsed<Network>]>,
    deny: &[Parsed<Network>],
) -> Result<Option<Arc<Access>>, Problem> {
    if allow.is_some_and(<[_]>::is_empty) {
        return Err(Problem::new("an empty `allow` could mean everyone or no one")
            .hint("leave it out to let everyone in, or list who may come"));
    }
    let allowed = allow.into_iter().flatten().map(|network| (network.0, true));
    let mut rules: Vec<_> = deny.iter().map(|network| (network.0, false)).chain(allowed).collect();
    rules.sort_by_key(|(network, _)| Reverse(network.0.prefix_len()));
    Ok((!rules.is_empty()).then(|| Arc::new(Access::new(rules, allow.is_none()))))
}
