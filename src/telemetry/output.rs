//! Where log lines go. Each sink has a queue, and a thread that does the waiting.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fmt, iter};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::files::{self, ByName};
use super::queue::Queue;
use super::syslog::Sender;
pub use super::syslog::Syslog;

/// Between batches. A gzip member of a line or two would be larger than they are.
const PAUSE: Duration = Duration::from_millis(2);
const GZIP_PAUSE: Duration = Duration::from_millis(200);
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

/// A queue outlasts its output until its last lines are written.
static OPEN: Mutex<Vec<(Weak<Output>, Weak<Queue>)>> = Mutex::new(Vec::new());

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

impl fmt::Display for Sink {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Stdout => f.write_str("stdout"),
            Self::Stderr => f.write_str("stderr"),
            Self::File { path, .. } => path.display().fmt(f),
            Self::ByName => f.write_str("a file named by variables"),
            Self::Syslog(syslog) => write!(f, "syslog at {}", syslog.server),
        }
    }
}

/// An open sink. Writing to it never blocks.
pub struct Output {
    sink: Sink,
    queue: Arc<Queue>,
    file: Option<Arc<ArcSwap<File>>>,
}

type Writer = Box<dyn FnMut(&[u8], &mut Losses) + Send>;

impl Output {
    /// Sinks that are equal share one output.
    pub fn open(sink: &Sink) -> io::Result<Arc<Self>> {
        let mut open = OPEN.lock();
        open.retain(|(_, queue)| queue.strong_count() > 0);
        let mut outputs = open.iter().filter_map(|(output, _)| output.upgrade());
        if let Some(output) = outputs.find(|output| output.sink == *sink) {
            return Ok(output);
        }
        let output = Arc::new(Self::start(sink)?);
        open.push((Arc::downgrade(&output), Arc::downgrade(&output.queue)));
        Ok(output)
    }

    fn start(sink: &Sink) -> io::Result<Self> {
        let (mut file, mut pause) = (None, PAUSE);
        let mut write = match *sink {
            Sink::Stdout => in_bulk(|lines| io::stdout().write_all(lines)),
            Sink::Stderr => in_bulk(|lines| io::stderr().write_all(lines)),
            Sink::File { ref path, gzip } => {
                let file = file.insert(Arc::new(ArcSwap::from_pointee(files::open(path)?))).clone();
                pause = if gzip { GZIP_PAUSE } else { PAUSE };
                in_bulk(move |lines| files::append(&file.load_full(), lines, gzip))
            }
            Sink::ByName => Box::new(|batch: &[u8], losses: &mut Losses| {
                let mut files = ByName::default();
                for (path, line) in labelled(batch) {
                    losses.note(files.append(Path::new(OsStr::from_bytes(path)), line), || 1);
                }
            }),
            Sink::Syslog(ref settings) => {
                let mut sender = Sender::new(settings.clone());
                Box::new(move |batch: &[u8], losses: &mut Losses| {
                    for (severity, line) in labelled(batch) {
                        losses.note(sender.send(severity[0], line), || 1);
                    }
                })
            }
        };
        let mut losses = Losses { sink: sink.clone(), reported: None };
        let queue = Queue::start(pause, move |batch| write(batch, &mut losses))?;
        Ok(Self { sink: sink.clone(), queue, file })
    }

    /// Takes a line without its newline, and the file's path if the sink is [`Sink::ByName`].
    pub fn write(&self, line: &[u8], path: Option<&Path>) {
        self.push(line, path, None);
    }

    /// The same, with a severity for syslog in the place of the sink's.
    pub(super) fn push(&self, line: &[u8], path: Option<&Path>, severity: Option<u8>) {
        let with_label = |label: &[u8]| {
            let lengths = [label.len(), line.len()].map(usize::to_ne_bytes);
            self.queue.push(&[lengths.as_flattened(), label, line])
        };
        let queued = match &self.sink {
            Sink::ByName => path.is_some_and(|path| with_label(path.as_os_str().as_bytes())),
            Sink::Syslog(syslog) => with_label(&[severity.unwrap_or(syslog.severity)]),
            _ => self.queue.push(&[line, b"\n"]),
        };
        if !queued {
            count_dropped(1);
        }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.queue.close();
    }
}

/// Opens every file again by its path. One that cannot be opened goes on as it was.
pub fn reopen() {
    let outputs: Vec<_> = OPEN.lock().iter().filter_map(|(output, _)| output.upgrade()).collect();
    for output in outputs {
        if let (Sink::File { path, .. }, Some(file)) = (&output.sink, &output.file) {
            match files::open(path) {
                Ok(fresh) => file.store(Arc::new(fresh)),
                Err(error) => tracing::error!(
                    "cannot reopen {}, so its lines still go to the old file: {error}",
                    path.display()
                ),
            }
        }
    }
}

/// Gives queued lines a moment to get out, as before the process ends.
pub fn flush() {
    let queues: Vec<_> = OPEN.lock().iter().filter_map(|(_, queue)| queue.upgrade()).collect();
    let deadline = Instant::now() + FLUSH_PATIENCE;
    queues.iter().for_each(|queue| queue.flush(deadline));
}

pub(super) fn count_dropped(lines: usize) {
    metrics::counter!("doorman_log_lines_dropped_total").increment(lines as u64);
}

fn in_bulk(write: impl Fn(&[u8]) -> io::Result<()> + Send + 'static) -> Writer {
    Box::new(move |lines, losses| {
        losses.note(write(lines), || lines.iter().filter(|&&byte| byte == b'\n').count())
    })
}

/// The labels and lines of a batch, as [`Output::push`] wrote them.
fn labelled(mut batch: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    iter::from_fn(move || {
        let (label, rest) = batch.split_first_chunk()?;
        let (line, rest) = rest.split_first_chunk()?;
        batch = rest;
        let [label, line] = [*label, *line].map(usize::from_ne_bytes);
        Some((batch.split_off(..label)?, batch.split_off(..line)?))
    })
}

struct Losses {
    sink: Sink,
    reported: Option<Instant>,
}

impl Losses {
    /// The report may itself be a line for the failing sink.
    const REPORT_GAP: Duration = Duration::from_secs(60);

    fn note(&mut self, outcome: io::Result<()>, lines: impl FnOnce() -> usize) {
        let Err(error) = outcome else { return };
        count_dropped(lines());
        if self.reported.is_none_or(|reported| reported.elapsed() >= Self::REPORT_GAP) {
            self.reported = Some(Instant::now());
            tracing::error!("cannot log to {}, so lines are being lost: {error}", self.sink);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Read;

    use super::*;

    #[test]
    fn a_renamed_file_gets_lines_until_it_is_reopened() {
        let folder = tempfile::tempdir().unwrap();
        let (path, old) = (folder.path().join("log"), folder.path().join("log.1"));
        let sink = Sink::File { path: path.clone(), gzip: false };
        let output = Output::open(&sink).unwrap();
        assert!(Arc::ptr_eq(&output, &Output::open(&sink).unwrap()));
        fs::rename(&path, &old).unwrap();
        output.write(b"before", None);
        flush();
        reopen();
        output.write(b"after", None);
        drop(output);
        flush();
        assert_eq!([old, path].map(|it| fs::read_to_string(it).unwrap()), ["before\n", "after\n"]);
    }

    #[test]
    fn batches_make_one_gzip_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let output = Output::open(&Sink::File { path: file.path().into(), gzip: true }).unwrap();
        for line in [b"one", b"two"] {
            output.write(line, None);
            flush();
        }
        let mut text = String::new();
        flate2::read::MultiGzDecoder::new(file).read_to_string(&mut text).unwrap();
        assert_eq!(text, "one\ntwo\n");
    }

    #[test]
    fn lines_name_any_number_of_files_but_cannot_climb() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("logs")).unwrap();
        let output = Output::open(&Sink::ByName).unwrap();
        for name in (0..200).map(|n| (n % 100).to_string()).chain(["../above".into()]) {
            output.write(name.as_bytes(), Some(&folder.path().join("logs").join(&name)));
        }
        flush();
        assert_eq!(fs::read_to_string(folder.path().join("logs/99")).unwrap(), "99\n99\n");
        assert!(!folder.path().join("above").exists());
    }
}
