//! Logs, and the parts that metrics are made of.

mod exposition;
mod instruments;
pub mod log;
pub mod output;
mod queue;

pub use exposition::{Exposition, Kind};
pub use instruments::{Counter, Histogram};
