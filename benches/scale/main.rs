//! Times one more Service in a large cluster, and weighs Doorman: `cargo bench --bench scale`.
//! `NODES` and `SERVICES` size the cluster. Its API server is real, and is the one that
//! `tests/run` finds or installs.

#![forbid(unsafe_code)]

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/it/harness/mod.rs"]
mod harness;

use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};

use harness::{
    Api, Checked, Cluster, Doorman, Node, Object, PATIENCE, Setup, TcpBackend, add_address,
    holds_within, isolate, node_port, tcp,
};

const ADDRESS: &str = "192.0.2.1";
const FIRST_PORT: u16 = 10000;
const ROUNDS: u16 = 21;
/// Each Service takes a node port, of which there are 2,768.
const MOST_SERVICES: u16 = 2700;
/// Set once the process has the programs and the privileges that it needs.
const PREPARED: &str = "SCALE_PREPARED";

fn main() -> Result<()> {
    if cfg!(debug_assertions) && env::var_os("SERVICES").is_none() {
        // `cargo test --all-targets` runs this binary too.
        eprintln!("skipping the large cluster in a debug build; run `cargo bench --bench scale`");
        return Ok(());
    }
    // Any other argument names a load of the race.
    if env::args().skip(1).any(|arg| arg != "--bench") {
        return Ok(());
    }
    if env::var_os(PREPARED).is_none() {
        return restart_prepared();
    }
    let (nodes, services) = (size("NODES", 500)?, size("SERVICES", 1000)?);
    ensure!(services <= MOST_SERVICES, "SERVICES is {services}; the most is {MOST_SERVICES}");
    // The harness isolates a thread, and not the main one.
    thread::spawn(move || run(nodes, services)).join().map_err(|_| anyhow!("the run failed"))
}

/// Does for this process what `tests/run` does for the tests.
fn restart_prepared() -> Result<()> {
    let var = |name| env::var(name).unwrap_or_default();
    let tools = format!("{}/.cache/doorman/tools/bin", var("HOME"));
    let mut path = vec![var("KUBEBUILDER_ASSETS"), var("PATH"), "/usr/sbin:/sbin".into(), tools];
    path.retain(|part| !part.is_empty());
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("-Ur");
    }
    let error =
        command.arg(env::current_exe()?).env("PATH", path.join(":")).env(PREPARED, "1").exec();
    Err(error).context("cannot run `unshare`")
}

fn size(name: &str, default: u16) -> Result<u16> {
    let Ok(text) = env::var(name) else {
        return Ok(default);
    };
    let size = text.parse().ok().filter(|&size| size > 0);
    size.with_context(|| format!("{name} is `{text}`; set it to a number above 0"))
}

fn run(nodes: u16, services: u16) {
    isolate();
    add_address(ADDRESS);
    let cluster = Cluster::start().with_services_rbac();
    let api = cluster.api();
    // Every node is an address of loopback, so one server answers for them all.
    let _kube_proxy = Checked::http("0.0.0.0:10256");
    eprintln!("making {nodes} nodes and {services} Services");
    create_all(&api, nodes, node);
    create_all(&api, services, service);

    let start = Instant::now();
    let config = format!("services: {{addresses: [{ADDRESS}]}}");
    let doorman = Setup::new().cluster(&cluster).config(&config).start();
    for n in 0..services {
        let written = holds_within(10 * PATIENCE, || !api.addresses(&service(n)).is_empty());
        assert!(written, "Service {n} never got an address");
    }
    let adopted = start.elapsed();
    doorman.wait_for_healthy("nodes/IPv4/leastConn", nodes.into());

    let (traffic, status) = (services..services + ROUNDS).map(|n| one_more(&api, n)).unzip();
    println!("{nodes} nodes, {services} Services, {ROUNDS} more one at a time");
    println!("start to every status written   {adopted:.1?}");
    println!("create to carrying traffic      {}", spread(traffic));
    println!("create to status written        {}", spread(status));
    let (now, peak) = (megabytes(&doorman, "VmRSS:"), megabytes(&doorman, "VmHWM:"));
    println!("resident memory                 {now:.0} MB, at most {peak:.0} MB");
}

fn node(n: u16) -> Object {
    let address = Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 1).to_bits() + u32::from(n));
    Node::new(&format!("node-{n}"), &address.to_string()).into()
}

fn service(n: u16) -> Object {
    Object::service(&format!("service-{n}")).tcp(FIRST_PORT + n)
}

fn create_all(api: &Api, count: u16, object: fn(u16) -> Object) {
    const WRITERS: u16 = 4;
    thread::scope(|scope| {
        for first in 0..WRITERS {
            scope.spawn(move || {
                for n in (first..count).step_by(WRITERS.into()) {
                    api.create(object(n));
                }
            });
        }
    });
}

/// How long after its creation is asked for Service `n` carries traffic, and has its address.
fn one_more(api: &Api, n: u16) -> (Duration, Duration) {
    let port = FIRST_PORT + n;
    let _backend = TcpBackend::named("node", &format!("0.0.0.0:{}", node_port(port)));
    let front = format!("{ADDRESS}:{port}");
    let start = Instant::now();
    let service = api.create(service(n));
    // The harness polls too seldom to time this.
    while tcp::try_connect(&front).and_then(|stream| tcp::ask(&stream)).is_err() {
        assert!(start.elapsed() < PATIENCE, "Service {n} never carried traffic");
        thread::sleep(Duration::from_millis(1));
    }
    let traffic = start.elapsed();
    api.wait_for_addresses(&service, &[ADDRESS]);
    (traffic, start.elapsed())
}

fn spread(mut times: Vec<Duration>) -> String {
    times.sort_unstable();
    format!("median {:.0?}, worst {:.0?}", times[times.len() / 2], times[times.len() - 1])
}

fn megabytes(doorman: &Doorman, field: &str) -> f64 {
    let status = doorman.proc("status");
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0 / 1e6
}
