//! The unit, as systemd-analyze judges it.

use std::fs;

use super::{BINARY, shipped};
use crate::harness::{Process, Scratch, command, isolate};

#[test]
fn the_unit_is_valid_and_well_sandboxed() {
    isolate();
    let files = Scratch::new();
    // The programs that a unit names must exist.
    let text = fs::read_to_string(shipped("systemd/doorman.service")).unwrap();
    let unit = files.write("doorman.service", text.replace("/usr/bin/doorman", BINARY));
    let analyze =
        |args: &[&str]| Process::spawn(command("systemd-analyze").args(args).arg(&unit)).wait();

    let verdict = analyze(&["verify", "--man=no"]);
    // A key that is not understood is only a warning.
    assert!(!verdict.stderr.contains("doorman.service"), "{}", verdict.stderr);
    verdict.success();

    let report = analyze(&["security", "--offline=yes", "--threshold=25"]).success();
    println!("{}", report.lines().last().unwrap());
}
