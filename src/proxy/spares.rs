//! Sockets to backends that finished clients leave for new ones.
//!
//! For one question and its answer, opening, watching and closing a socket is a quarter of the
//! cost over UDP and a twentieth over TCP. A spare is disconnected, as connect(2) describes, and
//! has given up its port, so the kernel picks its next one as it would for a new socket.

use std::collections::VecDeque;
use std::io;

use rustix::io::Errno;
use rustix::net::{RecvFlags, connect_unspec, recv};
use socket2::Socket;

use super::outbound::{self, Source};
use crate::plan::{Address, Protocol};
use crate::sys;

/// Of each address family. They come out of the descriptors that are kept back from clients.
const MAX_SPARE: usize = 32;

/// Where a socket to a backend came from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    New,
    /// The poller has it already.
    Spare,
    /// It may be bound to a source address, so it cannot serve another client.
    Other,
}

pub struct Spares {
    protocol: Protocol,
    /// For IPv4 and IPv6, the longest unused first.
    sockets: [VecDeque<Socket>; 2],
}

impl Spares {
    pub fn new(protocol: Protocol) -> Self {
        Self { protocol, sockets: Default::default() }
    }

    pub fn connect(
        &mut self,
        backend: &Address,
        source: Option<Source>,
    ) -> io::Result<(Socket, Origin)> {
        let Some(spares) = self.for_reaching(backend).filter(|_| source.is_none()) else {
            return Ok((outbound::connect(self.protocol, backend, source)?, Origin::Other));
        };
        match spares.pop_front() {
            Some(socket) => Ok((outbound::connect_with(socket, backend)?, Origin::Spare)),
            None => Ok((outbound::connect(self.protocol, backend, None)?, Origin::New)),
        }
    }

    /// Takes a socket whose client is done: if a stream, one that has been shut down and read to
    /// its end. It is closed instead unless nothing at all is left of that client.
    pub fn keep(&mut self, socket: Socket, origin: Origin, backend: &Address) {
        let disconnect = match self.protocol {
            Protocol::Tcp => disconnect_stream,
            Protocol::Udp => disconnect_datagrams,
        };
        if let Some(spares) = self.for_reaching(backend)
            && origin != Origin::Other
            && spares.len() < MAX_SPARE
            && disconnect(&socket)
        {
            spares.push_back(socket);
        }
    }

    pub fn clear(&mut self) {
        self.sockets.iter_mut().for_each(VecDeque::clear);
    }

    fn for_reaching(&mut self, backend: &Address) -> Option<&mut VecDeque<Socket>> {
        Some(&mut self.sockets[usize::from(backend.inet()?.is_ipv6())])
    }
}

/// Disconnecting would reset a stream whose last bytes, or whose FIN, are still on their way.
fn disconnect_stream(socket: &Socket) -> bool {
    matches!(sys::socket::unacknowledged(socket), Ok(0)) && connect_unspec(socket).is_ok()
}

/// What is still queued, or is an error, would reach the next client.
fn disconnect_datagrams(socket: &Socket) -> bool {
    connect_unspec(socket).is_ok()
        && recv(socket, &mut [0; 0], RecvFlags::empty()).err() == Some(Errno::AGAIN)
}
