//! What the tests are made of. A test begins with [`isolate`], and whatever it starts
//! stops when the value that stands for it is dropped.

mod backend;
mod cluster;
mod dnsmasq;
mod doorman;
mod kubeconfig;
mod metrics;
mod network;
mod nginx;
mod node;
mod pki;
mod process;
mod report;
mod scratch;
mod wait;

pub mod http;
pub mod tcp;
pub mod udp;

pub use backend::{TcpBackend, UdpBackend};
pub use cluster::Cluster;
pub use dnsmasq::Dnsmasq;
pub use doorman::{Doorman, Setup, pool};
pub use kubeconfig::Kubeconfig;
pub use network::{Host, add_address, drop_packets, isolate, sysctl};
pub use nginx::{Nginx, Program};
pub use node::Node;
pub use process::{Outcome, Process, command, run};
pub use report::Report;
pub use rustix::process::Signal;
pub use scratch::Scratch;
pub use wait::{PATIENCE, eventually, eventually_eq};
