//! nginx's configuration language, lowered to a [`Plan`] with nginx's own defaults.

use std::path::PathBuf;
use std::sync::Arc;

use crate::plan::{Place, Plan, Problem, Source};

/// What nginx's flags say about the config.
#[derive(Clone, Debug)]
pub struct Options {
    /// Includes and certificates are relative to its directory.
    pub conf: PathBuf,
    /// Logs and the pid file are relative to this.
    pub prefix: PathBuf,
    /// `-g`.
    pub directives: Option<String>,
    /// `http` and `mail` blocks are left to nginx.
    pub stream_only: bool,
}

pub struct Config {
    /// Its `logs` are empty if the config has no `error_log`.
    pub plan: Plan,
    pub process: Process,
    /// Every file that was read, once each, in order.
    pub sources: Vec<Arc<Source>>,
    pub warnings: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub daemon: bool,
    pub pid: PathBuf,
    /// The user, and the group if one is named.
    pub user: Option<(String, Option<String>, Place)>,
    /// `None` for one on each core.
    pub workers: Option<usize>,
}

pub fn load(_options: &Options) -> Result<Config, Vec<Problem>> {
    Err(Vec::new())
}

/// Needs nothing of the config but its syntax, so no certificates.
pub fn pid_file(_options: &Options) -> Result<PathBuf, Vec<Problem>> {
    Err(Vec::new())
}
