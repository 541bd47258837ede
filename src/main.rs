//! Doorman, a layer-4 load balancer for the edge of a Kubernetes cluster.
//!
//! `docs/architecture.md` is the map of these modules.

mod admin;
mod app;
mod backoff;
mod cli;
mod cluster;
mod config;
mod discovery;
mod dns;
mod edge;
mod handover;
mod health;
mod hooks;
mod http;
mod nginx;
mod plan;
mod pool;
mod proxy;
#[allow(unsafe_code)]
mod sys;
mod telemetry;
mod tls;

use std::process::ExitCode;

fn main() -> ExitCode {
    let code = cli::run();
    telemetry::output::flush();
    code
}
