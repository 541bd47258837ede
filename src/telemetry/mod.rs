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

pub use exposition::{Exposition, Kind};
pub use instruments::{Counter, Histogram};
