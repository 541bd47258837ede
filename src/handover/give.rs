//! The old process's side.

use std::env;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sd_notify::NotifyState;

use super::channel::{Channel, MAX_DESCRIPTORS};
use super::{Give, Listening, MARK, Take, VERSION, out_of_turn};
use crate::proxy::transfer::{Shipment, Sink};
use crate::proxy::{Sockets, Workers};

/// Traffic flows while the new process starts, and waits during the later steps.
const START_PATIENCE: Duration = Duration::from_secs(10);
const STEP_PATIENCE: Duration = Duration::from_secs(2);

/// All that is handed over.
pub struct Bequest {
    pub memory: Vec<u8>,
    pub files: Vec<(String, OwnedFd)>,
    pub sockets: Sockets,
    pub workers: Workers,
}

/// The path at which the next binary is expected.
#[derive(Clone)]
pub struct Successor(PathBuf);

impl Successor {
    /// The path that this process was started by, links unresolved, so that an upgrade can be a
    /// link pointed elsewhere. To be called before the file can have been replaced.
    pub fn locate() -> Self {
        let running = env::current_exe().unwrap_or_default();
        let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
        let called = env::args_os().next().and_then(|name| which::which(name).ok());
        Self(
            called
                .filter(|called| identity(called) == identity(&running) || !running.exists())
                .unwrap_or(running),
        )
    }
}

/// The new process's id and how long traffic was paused, or why the upgrade failed.
pub type Outcome = Result<(u32, Duration), String>;

/// Blocks. On success the workers stay paused.
pub fn give(Successor(binary): &Successor, bequest: &Bequest) -> Outcome {
    let start = || {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(binary);
        // systemd's watchdog is addressed to one process id, and is about to be the new one's.
        command.args(env::args_os().skip(1)).env(MARK, "1").env_remove("WATCHDOG_PID");
        io::Result::Ok((Arc::new(Channel(ours)), command.stdin(OwnedFd::from(theirs)).spawn()?))
    };
    let (channel, mut child) =
        start().map_err(|error| format!("cannot start {}: {error}", binary.display()))?;
    let error = match hand_over(&channel, bequest, child.id()) {
        Ok(pause) => return Ok((child.id(), pause)),
        Err(error) => error,
    };
    // It must be past doing I/O before the workers touch the sockets again.
    let _ = child.kill();
    let _ = sd_notify::notify(&[NotifyState::MainPid(std::process::id())]);
    let status = child.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
    bequest.workers.resume();
    Err(match error.kind() {
        ErrorKind::WouldBlock => format!("{} stopped answering", binary.display()),
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
            format!("{} ended before it took over ({status})", binary.display())
        }
        _ => error.to_string(),
    })
}

fn hand_over(channel: &Arc<Channel>, bequest: &Bequest, successor: u32) -> io::Result<Duration> {
    let reply = || match channel.receive()?.message {
        Take::Failed(why) => Err(io::Error::other(why)),
        message => Ok(message),
    };
    channel.set_patience(START_PATIENCE)?;
    let Take::Hello { versions } = reply()? else { return Err(out_of_turn()) };
    if !versions.contains(&VERSION) {
        return Err(io::Error::other(format!(
            "the new binary cannot read version {VERSION} of the handover"
        )));
    }
    let (files, descriptors): (_, Vec<_>) =
        bequest.files.iter().map(|(name, file)| (name.clone(), file.as_fd())).unzip();
    channel.send(&Give::Offer { version: VERSION, files }, &descriptors, &[&bequest.memory])?;
    for sockets in bequest.sockets.iter().collect::<Vec<_>>().chunks(MAX_DESCRIPTORS) {
        let describe = sockets.iter().map(|&(protocol, bind, socket)| {
            (Listening { id: socket.as_raw_fd(), protocol, bind: bind.clone() }, socket.as_fd())
        });
        let (listeners, descriptors): (_, Vec<_>) = describe.unzip();
        channel.send(&Give::Listeners(listeners), &descriptors, &[])?;
    }
    channel.send(&Give::End, &[], &[])?;
    let Take::Ready = reply()? else { return Err(out_of_turn()) };

    channel.set_patience(STEP_PATIENCE)?;
    let paused = Instant::now();
    bequest.workers.export(&(channel.clone() as Arc<dyn Sink>))?;
    channel.send(&Give::End, &[], &[])?;
    let Take::Adopted = reply()? else { return Err(out_of_turn()) };
    let _ = sd_notify::notify(&[NotifyState::MainPid(successor)]);
    // If this fails, the new process has not read it, and so has not begun.
    channel.send(&Give::Commit, &[], &[])?;
    Ok(paused.elapsed())
}

impl Sink for Channel {
    fn send(&self, Shipment { records, sockets, bytes }: Shipment) -> io::Result<()> {
        Channel::send(self, &Give::Flows(records), &sockets, &bytes)
    }
}
