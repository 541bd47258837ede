//! The resolver. It gives TTLs, and works in a static binary, which libc's does not.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig, ResolverOpts};
use hickory_resolver::net::runtime::TokioRuntimeProvider;

use crate::plan::AddressFamily;

const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Answer {
    /// Sorted, and never empty.
    pub ips: Vec<IpAddr>,
    pub ttl: Duration,
}

/// Asks `servers` or, with none, those of `/etc/resolv.conf`. Prefers IPv4 unless told a family.
///
/// It starts afresh each time, so it follows changes to that file and to `/etc/hosts`.
pub async fn resolve(
    servers: &[SocketAddr],
    name: &str,
    family: Option<AddressFamily>,
) -> Result<Answer, String> {
    let (config, mut options) = match servers {
        // A host with no resolv.conf may still have the name in /etc/hosts.
        [] => hickory_resolver::system_conf::read_system_conf().unwrap_or_else(|_| settings(&[])),
        _ => settings(servers),
    };
    options.timeout = QUERY_TIMEOUT;
    options.cache_size = 0;
    options.ip_strategy = match family {
        Some(AddressFamily::IPv4) => LookupIpStrategy::Ipv4Only,
        Some(AddressFamily::IPv6) => LookupIpStrategy::Ipv6Only,
        None => LookupIpStrategy::Ipv4thenIpv6,
    };
    let resolver = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
    let resolver = resolver.with_options(options).build().map_err(|error| error.to_string())?;
    let lookup = resolver.lookup_ip(name).await.map_err(|error| {
        if error.is_no_records_found() { "no such name".into() } else { error.to_string() }
    })?;
    let mut ips: Vec<_> = lookup.iter().map(|ip| ip.to_canonical()).collect();
    ips.sort();
    ips.dedup();
    if ips.is_empty() {
        return Err("no such name".into());
    }
    Ok(Answer { ips, ttl: lookup.valid_until().saturating_duration_since(Instant::now()) })
}

fn settings(servers: &[SocketAddr]) -> (ResolverConfig, ResolverOpts) {
    let server = |address: &SocketAddr| {
        let mut server = NameServerConfig::udp_and_tcp(address.ip());
        server.connections.iter_mut().for_each(|connection| connection.port = address.port());
        server
    };
    (
        ResolverConfig::from_name_servers(servers.iter().map(server).collect()),
        ResolverOpts::default(),
    )
}

/// Asks a resolver of the config's own. With no such name, the answer has no addresses.
pub async fn ask(resolver: &crate::plan::Resolver, name: &str) -> Result<Answer, String> {
    resolve(&resolver.servers, name, resolver.family).await
}
