//! Members that are given as DNS names.

use crate::harness::{
    Dnsmasq, Doorman, TcpBackend, UdpBackend, eventually, eventually_eq, isolate, tcp, udp,
};

const FRONT: &str = "127.0.0.1:80";

const CONFIG: &str = "
    dns: {servers: ['127.0.0.1:5353']}
    nodePools:
    - name: web
      addresses: [app.test]
      balance: roundRobin
      tcpPorts: [{src: 80, dest: 8080}]
      udpPorts: [{src: 80, dest: 8080}]
    ";

#[test]
fn members_follow_a_name_as_its_answers_expire() {
    isolate();
    let _backends = [("a", "127.0.1.1:8080"), ("b", "127.0.1.2:8080"), ("c", "127.0.1.3:8080")]
        .map(|(name, at)| (TcpBackend::named(name, at), UdpBackend::named(name, at)));
    let dns = Dnsmasq::start("127.0.0.1", 5353, "127.0.1.1 app.test\n");
    let doorman = Doorman::start(CONFIG);
    doorman.wait_for_members("web", 1);
    let held = tcp::connect(FRONT);
    assert_eq!(tcp::ask(&held).unwrap(), "a");

    dns.set_hosts("127.0.1.2 app.test\n127.0.1.3 app.test\n");

    eventually_eq("backends over TCP", ["b", "c"], || tcp::reached(FRONT));
    eventually_eq("backends over UDP", ["b", "c"], || udp::reached(FRONT));
    assert_eq!(tcp::ask(&held).unwrap(), "a");
}

#[test]
fn a_name_with_only_an_ipv6_address_is_a_member() {
    isolate();
    let _backend = TcpBackend::named("six", "[::1]:8080");
    let _dns = Dnsmasq::start("127.0.0.1", 5353, "::1 app.test\n");
    let doorman = Doorman::start(CONFIG);

    doorman.wait_for_members("web", 1);

    assert_eq!(tcp::who(FRONT), "six");
}

#[test]
fn a_name_that_does_not_resolve_at_start_joins_when_it_does() {
    isolate();
    let _backend = TcpBackend::named("a", "127.0.1.1:8080");
    let dns = Dnsmasq::start("127.0.0.1", 5353, "127.0.1.9 other.test\n");
    let doorman = Doorman::start(CONFIG);
    eventually_eq("/readyz after the first answer", 200, || doorman.admin_status("/readyz"));
    assert_eq!(doorman.metric("doorman_pool_members", &[]), 0);

    dns.set_hosts("127.0.1.1 app.test\n");

    doorman.wait_for_members("web", 1);
    assert_eq!(tcp::who(FRONT), "a");
}

#[test]
fn a_name_keeps_its_last_answer_when_the_resolver_fails() {
    isolate();
    let _backends = [("a", "127.0.1.1:8080"), ("b", "127.0.1.2:8080")]
        .map(|(name, address)| TcpBackend::named(name, address));
    let doorman = Doorman::start(CONFIG);
    let dns = Dnsmasq::start("127.0.0.1", 5353, "127.0.1.1 app.test\n");
    doorman.wait_for_members("web", 1);
    dns.set_hosts("127.0.1.2 app.test\n");
    eventually_eq("backends", ["b"], || tcp::reached(FRONT));
    let errors = || doorman.metric("doorman_dns_errors_total", &[]);
    let before = errors();

    drop(dns);

    eventually("a lookup fails", || errors() > before);
    assert_eq!(tcp::who(FRONT), "b");
}
