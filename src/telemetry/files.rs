//! Log files.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path};

use flate2::Compression;
use flate2::write::GzEncoder;
use rustix::fs::{OFlags, fcntl_setfl};

const MAX_OPEN_BY_NAME: usize = 32;

pub fn open(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    // Or a named pipe with no reader would hang the caller.
    options.append(true).create(true).mode(0o644).custom_flags(libc::O_NONBLOCK);
    let file = options.open(path)?;
    fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file)
}

/// One write, so that another process's lines never land among these. Compressed, they are a gzip
/// member of their own, and the file can be read at any time.
pub fn append(mut file: &File, lines: &[u8], gzip: bool) -> io::Result<()> {
    if !gzip {
        return file.write_all(lines);
    }
    let mut member = GzEncoder::new(Vec::new(), Compression::fast());
    member.write_all(lines)?;
    file.write_all(&member.finish()?)
}

/// The files that one batch of lines names. The next opens them afresh, so they need no reopening.
#[derive(Default)]
pub struct ByName<'a>(HashMap<&'a Path, File>);

impl<'a> ByName<'a> {
    pub fn append(&mut self, path: &'a Path, line: &[u8]) -> io::Result<()> {
        if self.0.len() >= MAX_OPEN_BY_NAME {
            self.0.clear();
        }
        let failed = |why: &dyn ToString| {
            io::Error::other(format!("{}: {}", path.display(), why.to_string()))
        };
        // Part of the path may be a client's to choose, as a server name is.
        if path.components().any(|part| part == Component::ParentDir) {
            return Err(failed(&"a path with variables may not hold `..`"));
        }
        let file = match self.0.entry(path) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(open(path).map_err(|error| failed(&error))?),
        };
        append(file, &[line, b"\n"].concat(), false).map_err(|error| failed(&error))
    }
}
