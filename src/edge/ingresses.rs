//! Plans an Ingress, as TLS passed through by server name.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::planner::{Planner, edge_id, holds, listener};
use super::verdict::{Reason, Verdict};
use crate::cluster::objects::{Entrance, Ingress, PortStatus, Rule};
use crate::plan::{Pattern, Preread, Protocol, Route};

const PORT: u16 = 443;
const PREREAD: Preread = Preread { timeout: Duration::from_secs(10), max_bytes: 64 << 10 };
/// The reservations must fit one ConfigMap, whatever one namespace does.
const MAX_HOSTS_PER_NAMESPACE: usize = 1000;

/// All Ingresses hold their port together. No Service's key can be this.
static INGRESSES: LazyLock<Arc<str>> = LazyLock::new(|| "ingresses".into());

/// A ConfigMap's key cannot hold `*`, and a host cannot hold `_`.
fn ledger_key(host: &str) -> String {
    host.replacen('*', "_", 1)
}

/// Whether some server name would match both.
fn overlap(a: &str, b: &str) -> bool {
    let covers = |wide: &str, other: &str| {
        wide.strip_prefix('_').is_some_and(|suffix| other.ends_with(suffix))
    };
    a == b || covers(a, b) || covers(b, a)
}

impl Planner<'_> {
    fn kept_address(&self, ingress: &Ingress, asked: &[IpAddr]) -> Option<IpAddr> {
        let is_kept = |it: &&Entrance| {
            self.book.offers(it.ip)
                && holds(it, "TCP", PORT)
                && asked.first().is_none_or(|&ip| ip == it.ip)
        };
        ingress.status.iter().find(is_kept).map(|entrance| entrance.ip)
    }

    pub fn hold_for_ingress(&mut self, ingress: &Ingress, verdict: &mut Verdict) {
        if let Some(ip) =
            self.asked_addresses(None, verdict).and_then(|asked| self.kept_address(ingress, &asked))
        {
            let _ = self.book.take((ip, Protocol::Tcp, PORT), &INGRESSES);
        }
    }

    pub fn serve_ingress(&mut self, ingress: &Ingress, verdict: &mut Verdict) {
        let hosts: BTreeSet<_> = ingress.rules.iter().map(|rule| rule.host.as_str()).collect();
        verdict.edge_id =
            Some(edge_id(&[&[ingress.meta.uid.as_str()][..], &Vec::from_iter(hosts)].concat()));
        if ingress.names_a_secret {
            verdict.note(Reason::TlsPassthrough, "tls.secretName is not used: TLS is passed through, so the backend must speak it itself");
        }
        let Some(asked) = self.asked_addresses(None, verdict) else { return };
        let routes: Vec<_> =
            ingress.rules.iter().filter_map(|rule| self.route(ingress, rule, verdict)).collect();
        let spot = |ip| (ip, Protocol::Tcp, PORT);
        let is_free = |&ip: &IpAddr| self.book.objection(spot(ip), &INGRESSES).is_none();
        let shared = self
            .listeners
            .iter()
            .find(|(spot, _)| self.book.holder(**spot) == Some(&INGRESSES))
            .map(|(spot, _)| spot.0);
        let chosen = asked
            .first()
            .copied()
            .or(self.kept_address(ingress, &asked).filter(is_free))
            .or(shared);
        let chosen = chosen
            .or_else(|| self.book.addresses().find(is_free))
            .or_else(|| self.book.addresses().next());
        let Some(ip) = chosen.filter(|_| !routes.is_empty()) else { return };

        let (serve, error) = self.take(spot(ip), &INGRESSES, verdict);
        for route in routes.into_iter().filter(|_| serve) {
            match self.listeners.get_mut(&spot(ip)) {
                Some(shared) => shared.routes.push(route),
                None => {
                    self.listeners
                        .entry(spot(ip))
                        .or_insert(listener(spot(ip), route))
                        .intake
                        .preread = Some(PREREAD)
                }
            }
        }
        let ports = vec![PortStatus { port: PORT, protocol: "TCP".into(), error }];
        verdict.status.push(Entrance { ip, ip_mode: None, ports });
    }

    fn route(&mut self, ingress: &Ingress, rule: &Rule, verdict: &mut Verdict) -> Option<Route> {
        let (host, namespace) = (&rule.host, &ingress.meta.namespace);
        let Some(server_names) = Pattern::of_host(host).ok().filter(|_| !host.is_empty()) else {
            verdict.note(
                Reason::NeedsHttp,
                "a rule without a host cannot be routed by TLS server name",
            );
            return None;
        };
        // Passing the host through for its `/` would send its other paths to the wrong backend.
        if let Some(other) = ingress.rules.iter().find(|it| it.host == *host && it.path != "/") {
            verdict.note(Reason::NeedsHttp, format!("{host} is not served: its path {:.200} takes HTTP, and only TLS is passed through", other.path));
            return None;
        }
        if !self.reserve(host, namespace, verdict) {
            return None;
        }
        let service =
            self.inputs.objects.services.get(format!("{namespace}/{}", rule.service).as_str());
        let port = service.and_then(|service| {
            service.ports.iter().find(|it| {
                it.protocol == "TCP" && (it.name == rule.port || it.port.to_string() == rule.port)
            })
        });
        let Some((service, port)) = service.zip(port) else {
            verdict.note(
                Reason::NoBackend,
                format!(
                    "{host} leads to no TCP port `{}` of a Service `{}`",
                    rule.port, rule.service
                ),
            );
            return None;
        };
        if let Some(first) = self.routed.get(host) {
            verdict.note(Reason::HostReserved, format!("{host} is routed already, by {first}"));
            return None;
        }
        self.routed.insert(host.clone(), ingress.meta.key());
        let route = self.targets.route(service, port, Protocol::Tcp, verdict);
        Some(Route { server_names, name: host.clone(), is_default: false, ..route })
    }

    /// Says whether the host is this namespace's. One that is free is claimed, and served once that is written.
    fn reserve(&mut self, host: &str, namespace: &str, verdict: &mut Verdict) -> bool {
        let (key, ledger) = (ledger_key(host), self.inputs.objects.hosts.values().next());
        if ledger.and_then(|ledger| ledger.0.get(&key)).is_some_and(|owner| owner == namespace) {
            return true;
        }
        let reserved = || ledger.iter().flat_map(|ledger| &ledger.0).chain(&self.claims);
        if reserved().any(|(other, owner)| owner != namespace && overlap(other, &key)) {
            verdict.note(Reason::HostReserved, format!("{host} is reserved for another namespace"));
        } else if reserved().filter(|(_, owner)| *owner == namespace).count()
            >= MAX_HOSTS_PER_NAMESPACE
        {
            verdict.note(
                Reason::HostReserved,
                format!("{host} is past this namespace's {MAX_HOSTS_PER_NAMESPACE} hosts"),
            );
        } else {
            self.claims.insert(key, namespace.into());
        }
        false
    }
}
