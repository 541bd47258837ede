//! Doorman, a layer-4 load balancer for the edge of a Kubernetes cluster.
//!
//! `docs/architecture.md` is the map of these modules.

mod admin;
mod app;
mod cli;
mod cluster;
mod config;
mod discovery;
mod dns;
mod handover;
mod health;
mod nginx;
mod plan;
mod pool;
mod proxy;
#[allow(unsafe_code)]
mod sys;
mod telemetry;
mod tls;

use std::io::Write;
use std::process::ExitCode;

fn main() -> ExitCode {
    let outcome = cli::run();
    telemetry::log::flush();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(problem) => {
            let _ = writeln!(std::io::stderr(), "{problem}");
            ExitCode::FAILURE
        }
    }
}
