//! Recognises backends that are Doorman's own listeners, which would make traffic go round.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::plan::{Address, Bind, Listener, PortRange, Protocol};

#[derive(Default)]
pub struct OwnListeners {
    listeners: Vec<(Protocol, Bind)>,
    host_addresses: HashSet<IpAddr>,
}

impl OwnListeners {
    pub fn set(&mut self, listeners: &[Listener]) {
        self.listeners = listeners.iter().map(|it| (it.protocol, it.bind.clone())).collect();
        self.notice_addresses();
    }

    /// Says whether the host's addresses have changed, as they do when keepalived moves one.
    pub fn notice_addresses(&mut self) -> bool {
        let Ok(interfaces) = if_addrs::get_if_addrs() else { return false };
        let addresses = interfaces.iter().map(if_addrs::Interface::ip).collect();
        std::mem::replace(&mut self.host_addresses, addresses) != self.host_addresses
    }

    /// The listener that traffic to `address`, at any of `ports`, would arrive at.
    pub fn catching(
        &self,
        protocol: Protocol,
        address: &Address,
        ports: Option<PortRange>,
    ) -> Option<&Bind> {
        let target = match address {
            Address::Unix(path) => Bind::Unix(path.clone()),
            Address::Inet(address) => {
                let ip = match address.ip() {
                    IpAddr::V4(ip) if ip.is_unspecified() => Ipv4Addr::LOCALHOST.into(),
                    IpAddr::V6(ip) if ip.is_unspecified() => Ipv6Addr::LOCALHOST.into(),
                    ip if ip.is_loopback() || self.host_addresses.contains(&ip) => ip,
                    _ => return None,
                };
                Bind::Inet {
                    ip: Some(ip),
                    ports: ports.unwrap_or(PortRange::single(address.port())),
                }
            }
        };
        let mut binds =
            self.listeners.iter().filter(|(ours, _)| *ours == protocol).map(|(_, bind)| bind);
        binds.find(|bind| bind.overlaps(&target))
    }
}
