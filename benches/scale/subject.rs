//! The Doorman that is measured, and its gauges.

use std::os::unix::fs::symlink;
use std::time::{Duration, Instant};
use std::{env, fs, path, thread};

use crate::harness::{Doorman, Setup, eventually};

/// Runs the binary that `DOORMAN` names, or else the one that Cargo built.
pub fn setup() -> Setup {
    let setup = Setup::new();
    if let Some(binary) = env::var_os("DOORMAN") {
        let link = setup.home.path("doorman");
        fs::remove_file(&link).unwrap();
        symlink(path::absolute(binary).unwrap(), link).unwrap();
    }
    setup
}

/// The most that has ever been resident.
pub fn peak_megabytes(doorman: &Doorman) -> f64 {
    let status = doorman.proc("status");
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0 / 1e6
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

/// The CPU time that Doorman spends while `action` runs.
pub fn cpu_milliseconds(doorman: &Doorman, action: impl FnOnce()) -> f64 {
    let before = doorman.cpu_time();
    action();
    milliseconds(doorman.cpu_time() - before)
}

/// The share of one core that Doorman takes when it has no traffic.
pub fn idle_percent(doorman: &Doorman, span: Duration) -> f64 {
    let start = Instant::now();
    100.0 * cpu_milliseconds(doorman, || thread::sleep(span)) / milliseconds(start.elapsed())
}

/// Waits until it has listed the nodes, and its first round of checks is over.
pub fn wait_until_quiet(doorman: &Doorman) {
    doorman.wait_for_line("watching nodes");
    eventually("Doorman is quiet", || idle_percent(doorman, Duration::from_millis(500)) < 15.0);
}
