//! Logs, and the parts that metrics are made of.

mod exposition;
mod files;
mod instruments;
pub mod log;
pub mod output;
mod queue;
pub mod recent;
pub mod redact;
mod syslog;

use std::sync::LazyLock;

pub use exposition::{Exposition, Kind};
pub use instruments::{Counter, Histogram};

/// As logs and `$hostname` give it.
pub static HOSTNAME: LazyLock<String> =
    LazyLock::new(|| rustix::system::uname().nodename().to_string_lossy().to_lowercase());
