//! Where log lines go.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Sink {
    Stdout,
    Stderr,
    File {
        path: PathBuf,
        gzip: bool,
    },
    /// Each line names its file.
    ByName,
    Syslog(Syslog),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Syslog {
    /// `HOST:PORT`, or `unix:PATH`.
    pub server: String,
    pub facility: u8,
    /// For access logs; other lines have their own.
    pub severity: u8,
    pub tag: String,
    pub hostname: bool,
}

/// An open sink. Writing to it never blocks.
pub struct Output;

impl Output {
    /// Sinks that are equal share one output.
    pub fn open(_sink: &Sink) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self))
    }

    /// Takes a line without its newline, and the file's path if the sink is [`Sink::ByName`].
    pub fn write(&self, _line: &[u8], _path: Option<&Path>) {}
}
