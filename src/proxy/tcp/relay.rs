//! Moves bytes from one end of a connection to the other.
//!
//! Nothing is read for an end that has bytes waiting, which is all there is to back-pressure.

use std::io::{self, Read};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};
use rustix::pipe::{SpliceFlags, splice};
use socket2::Socket;

use super::pipes::{PIPE_BYTES, Pipe, Pipes};
use crate::sys;

const BUFFER_BYTES: usize = 64 << 10;
/// A stream is spliced while its reads are at least this large, and copied otherwise.
const BULK_BYTES: usize = 16 << 10;
/// A direction yields to other connections once it has moved this much.
const TURN_BYTES: usize = 256 << 10;
const SPLICE: SpliceFlags = SpliceFlags::MOVE.union(SpliceFlags::NONBLOCK);

/// What all of a worker's connections take turns with.
pub struct Scratch {
    buffer: Box<[u8]>,
    pub pipes: Pipes,
}

impl Scratch {
    pub fn new() -> Self {
        Self { buffer: vec![0; BUFFER_BYTES].into(), pipes: Pipes::default() }
    }
}

/// Bytes that an end had no room for.
enum Held {
    Bytes { bytes: Vec<u8>, sent: usize },
    Piped { pipe: Pipe, left: usize },
    Urgent(u8),
}

/// Whether Nagle's algorithm could delay the next write. It cannot delay the first, so a
/// connection with a single request never pays for turning it off.
#[derive(Clone, Copy, PartialEq)]
pub enum Nagle {
    Unwritten,
    On,
    Off,
}

pub struct End {
    pub socket: Socket,
    held: Option<Box<Held>>,
    /// Bytes read from this end.
    pub received: u64,
    readable: bool,
    writable: bool,
    /// Its FIN or reset is in the kernel, so a short read no longer means "wait for more".
    closing: bool,
    urgent: bool,
    bulk: bool,
    nagle: Nagle,
    /// Everything that it sent has been read.
    pub eof: bool,
    /// It has been told that nothing more will come.
    pub shut: bool,
    /// It takes no more bytes, though those that it sent can still be read.
    pub failed: Option<Errno>,
}

impl End {
    pub fn new(socket: Socket, nagle: Nagle) -> Self {
        Self {
            socket,
            held: None,
            received: 0,
            readable: false,
            writable: true,
            closing: false,
            urgent: false,
            bulk: false,
            nagle,
            eof: false,
            shut: false,
            failed: None,
        }
    }

    pub fn note(&mut self, flags: EventFlags) {
        self.closing |= flags.intersects(EventFlags::RDHUP | EventFlags::HUP);
        self.urgent |= flags.contains(EventFlags::PRI);
        self.readable |= flags.intersects(EventFlags::IN | EventFlags::PRI);
        self.writable |= flags.contains(EventFlags::OUT);
        if flags.contains(EventFlags::ERR)
            && let Ok(Err(error)) = rustix::net::sockopt::socket_error(&self.socket)
        {
            self.fail(error);
        }
    }

    /// Moves what is held in a pipe into memory.
    pub fn empty_pipe(&mut self) -> io::Result<()> {
        if let Some(Held::Piped { pipe, left }) = self.held.as_deref() {
            let mut bytes = vec![0; *left];
            (&pipe.read).read_exact(&mut bytes)?;
            self.hold(Held::Bytes { bytes, sent: 0 });
        }
        Ok(())
    }

    /// What is held in memory, and whether it is urgent.
    pub fn held(&self) -> (&[u8], bool) {
        match self.held.as_deref() {
            Some(Held::Bytes { bytes, sent }) => (&bytes[*sent..], false),
            Some(Held::Urgent(byte)) => (std::slice::from_ref(byte), true),
            _ => (&[], false),
        }
    }

    /// The reverse of [`End::held`].
    pub fn resume_holding(&mut self, bytes: Vec<u8>, urgent: bool) {
        match bytes[..] {
            [] => {}
            [byte] if urgent => self.hold(Held::Urgent(byte)),
            _ => self.hold(Held::Bytes { bytes, sent: 0 }),
        }
    }

    pub fn has_unread(&self) -> bool {
        self.readable && !self.eof
    }

    pub fn is_flushed(&self) -> bool {
        self.held.is_none()
    }

    pub fn shut_down(&mut self) {
        self.shut = true;
        // If this fails, the socket has an error that its next event reports.
        let _ = shutdown(&self.socket, Shutdown::Write);
    }

    pub fn fail(&mut self, error: Errno) {
        self.failed.get_or_insert(error);
        self.held = None;
        (self.closing, self.readable) = (true, true);
    }

    /// How much of a write of `wanted` bytes went through.
    fn write(
        &mut self,
        wanted: usize,
        call: impl FnOnce(&Socket) -> Result<usize, Errno>,
    ) -> usize {
        match self.nagle {
            Nagle::Unwritten => self.nagle = Nagle::On,
            Nagle::On => {
                let _ = self.socket.set_tcp_nodelay(true);
                self.nagle = Nagle::Off;
            }
            Nagle::Off => {}
        }
        let written = match call(&self.socket) {
            Ok(written) => written,
            Err(Errno::AGAIN) => 0,
            Err(error) => {
                self.fail(error);
                0
            }
        };
        self.writable = written == wanted;
        written
    }

    fn send(&mut self, bytes: &[u8], flags: SendFlags) -> usize {
        self.write(bytes.len(), |socket| send(socket, bytes, flags | SendFlags::NOSIGNAL))
    }

    fn splice_from(&mut self, pipe: &Pipe, length: usize) -> usize {
        self.write(length, |socket| splice(&pipe.read, None, socket, None, length, SPLICE))
    }

    fn hold(&mut self, held: Held) {
        if self.failed.is_none() {
            self.held = Some(Box::new(held));
        }
    }

    /// Writes what is held, and says whether the end can take more.
    fn flush(&mut self, pipes: &mut Pipes) -> bool {
        let writable = self.writable;
        if let Some(mut held) = self.held.take_if(|_| writable) {
            let emptied = match &mut *held {
                Held::Bytes { bytes, sent } => {
                    *sent += self.send(&bytes[*sent..], SendFlags::empty());
                    *sent == bytes.len()
                }
                Held::Piped { pipe, left } => {
                    *left -= self.splice_from(pipe, *left);
                    *left == 0
                }
                Held::Urgent(byte) => self.send(&[*byte], SendFlags::OOB) == 1,
            };
            if !emptied {
                self.held = self.failed.is_none().then_some(held);
            } else if let Held::Piped { pipe, .. } = *held {
                pipes.give_back_empty(pipe);
            }
        }
        self.held.is_none() && self.failed.is_none()
    }

    /// A read's count, which is 0 when there is nothing more for now or for good.
    fn count(&mut self, read: Result<usize, Errno>) -> usize {
        match read {
            Ok(count) => self.received += count as u64,
            Err(Errno::AGAIN) => self.readable = false,
            Err(error) => self.fail(error),
        }
        read.unwrap_or(0)
    }
}

/// Moves what it can, and says whether it stopped only because its turn was over.
pub fn pump(from: &mut End, to: &mut End, scratch: &mut Scratch) -> bool {
    let mut moved = 0;
    while to.flush(&mut scratch.pipes) && from.readable && !from.eof {
        if moved >= TURN_BYTES {
            return true;
        }
        if from.urgent && pass_urgent(from, to) {
            continue;
        }
        let pipe = if from.bulk && !from.urgent { scratch.pipes.take() } else { None };
        moved += match pipe {
            Some(pipe) => pass_spliced(from, to, pipe, &mut scratch.pipes),
            None => pass_copied(from, to, &mut scratch.buffer),
        };
    }
    false
}

fn pass_copied(from: &mut End, to: &mut End, buffer: &mut [u8]) -> usize {
    let read = recv(&from.socket, &mut *buffer, RecvFlags::empty()).map(|(count, _)| count);
    from.eof = read.is_ok_and(|count| count == 0) || read.is_err_and(|error| error != Errno::AGAIN);
    let count = from.count(read);
    if count == 0 {
        return 0;
    }
    from.bulk = count >= BULK_BYTES;
    // A short read has drained the socket, which saves the read that would say so.
    from.readable = count == buffer.len() || from.closing || from.urgent;
    let sent = to.send(&buffer[..count], SendFlags::empty());
    if sent < count {
        to.hold(Held::Bytes { bytes: buffer[sent..count].to_vec(), sent: 0 });
    }
    count
}

fn pass_spliced(from: &mut End, to: &mut End, pipe: Pipe, pipes: &mut Pipes) -> usize {
    // The pipe is empty, so EAGAIN is about the socket. A count of 0 may be the end or an urgent
    // byte, and leaves it to a copying read to find out which.
    let read = splice(&from.socket, None, &pipe.write, None, PIPE_BYTES, SPLICE);
    let count = from.count(read);
    from.bulk = count >= BULK_BYTES || read == Err(Errno::AGAIN);
    match if count == 0 { 0 } else { count - to.splice_from(&pipe, count) } {
        0 => pipes.give_back_empty(pipe),
        left => to.hold(Held::Piped { pipe, left }),
    }
    count
}

/// Passes on the urgent byte (telnet's interrupt, FTP's abort) once the stream has reached it.
fn pass_urgent(from: &mut End, to: &mut End) -> bool {
    if !sys::socket::at_urgent_mark(&from.socket).unwrap_or(true) {
        return false;
    }
    from.urgent = false;
    let mut byte = [0];
    if let Ok((1, _)) = recv(&from.socket, &mut byte, RecvFlags::OOB) {
        from.received += 1;
        to.writable = true;
        to.hold(Held::Urgent(byte[0]));
    }
    true
}
