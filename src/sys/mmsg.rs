//! Datagrams in batches: `recvmmsg`, and `sendmmsg` with segmentation offload.

use std::mem::zeroed;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::{io, ptr};

use libc::{c_int, in_pktinfo, in6_pktinfo, iovec, mmsghdr, msghdr, sockaddr_in, sockaddr_in6};
use socket2::Socket;

use super::checked;

pub const SLOTS: usize = 64;
/// Holds any datagram. The odd size keeps the slots from all falling into one cache set.
const SLOT_BYTES: usize = 65_536 + 192;
/// The kernel segments only what fits the route's MTU; this fits Ethernet under IPv6.
const MAX_SEGMENT_BYTES: usize = 1452;
/// Keeps a run under the 64 KiB of one UDP packet.
const MAX_SEGMENTS: usize = 44;

/// The two ends of a datagram on an unconnected socket, in that socket's own address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Path {
    pub peer: SocketAddr,
    /// Known only on a socket that was asked to report it.
    pub local: Option<IpAddr>,
}

/// A datagram to send: one slot of the batch, and its path unless the socket is connected.
#[derive(Clone, Copy)]
pub struct Outgoing {
    pub slot: usize,
    pub path: Option<Path>,
}

/// Room for a socket address of either family, and for the control messages used here.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Envelope {
    control: [u8; 96],
    name: sockaddr_in6,
}

/// Slots that datagrams are received into and then sent from, with no copy between.
pub struct Batch {
    bytes: Box<[u8]>,
    received: Vec<(usize, Option<Path>)>,
    headers: Box<[mmsghdr; SLOTS]>,
    vectors: Box<[iovec; SLOTS]>,
    envelopes: Box<[Envelope; SLOTS]>,
}

impl Batch {
    pub fn new() -> Self {
        // SAFETY: these are C structs of integers and raw pointers, for which zero is valid.
        let (headers, vectors, envelopes) = unsafe { (zeroed(), zeroed(), zeroed()) };
        Self {
            bytes: vec![0; SLOTS * SLOT_BYTES].into(),
            received: Vec::with_capacity(SLOTS),
            headers: Box::new(headers),
            vectors: Box::new(vectors),
            envelopes: Box::new(envelopes),
        }
    }

    pub fn clear(&mut self) {
        self.received.clear();
    }

    pub fn free(&self) -> usize {
        SLOTS - self.received.len()
    }

    pub fn bytes(&self, slot: usize) -> &[u8] {
        &self.bytes[slot * SLOT_BYTES..][..self.received[slot].0]
    }

    pub fn path(&self, slot: usize) -> Option<Path> {
        self.received[slot].1
    }

    /// Adds a datagram that was received earlier, to a batch with a free slot.
    pub fn push(&mut self, bytes: &[u8], path: Path) -> usize {
        self.received.push((0, Some(path)));
        self.replace_start(self.received.len() - 1, 0, bytes);
        self.received.len() - 1
    }

    /// Puts `start` in the place of a datagram's first `length` bytes. What would not fit the
    /// slot is too long to send in any case.
    pub fn replace_start(&mut self, slot: usize, length: usize, start: &[u8]) {
        let (room, size) =
            (&mut self.bytes[slot * SLOT_BYTES..][..SLOT_BYTES], &mut self.received[slot].0);
        let start = &start[..start.len().min(SLOT_BYTES - (*size - length))];
        room.copy_within(length..*size, start.len());
        room[..start.len()].copy_from_slice(start);
        *size = *size - length + start.len();
    }

    /// Fills up to `most` free slots without blocking, and says which.
    pub fn receive(&mut self, socket: &Socket, most: usize) -> io::Result<Range<usize>> {
        let first = self.received.len();
        let wanted = most.min(self.free());
        let slots = self.bytes.chunks_exact_mut(SLOT_BYTES).skip(first).take(wanted);
        let parts =
            self.headers.iter_mut().zip(self.vectors.iter_mut()).zip(self.envelopes.iter_mut());
        for (slot, ((header, vector), envelope)) in slots.zip(parts) {
            *vector = iovec { iov_base: slot.as_mut_ptr().cast(), iov_len: slot.len() };
            let header = &mut header.msg_hdr;
            (header.msg_iov, header.msg_iovlen) = (vector, 1);
            header.msg_name = (&raw mut envelope.name).cast();
            header.msg_namelen = size_of::<sockaddr_in6>() as _;
            header.msg_control = envelope.control.as_mut_ptr().cast();
            header.msg_controllen = envelope.control.len() as _;
        }
        let (fd, headers) = (socket.as_raw_fd(), self.headers.as_mut_ptr());
        // SAFETY: the first `wanted` headers point into `self`, at buffers of the sizes they state.
        let returned = unsafe {
            libc::recvmmsg(fd, headers, wanted as _, libc::MSG_DONTWAIT as _, ptr::null_mut())
        };
        let count = checked(returned)?;
        for (header, envelope) in self.headers.iter().zip(self.envelopes.iter()).take(count) {
            let path = read_peer(&envelope.name)
                .map(|peer| Path { peer, local: read_local(&header.msg_hdr) });
            self.received.push((header.msg_len as usize, path));
        }
        Ok(first..first + count)
    }

    /// Sends datagrams in order and says how many went; an error is about the first of them.
    pub fn send(&mut self, socket: &Socket, datagrams: &[Outgoing]) -> io::Result<usize> {
        self.send_runs(socket, datagrams, MAX_SEGMENTS).or_else(|error| {
            match error.raw_os_error() {
                // The route has a small MTU, or its device cannot checksum segments.
                Some(libc::EINVAL | libc::EIO | libc::EMSGSIZE) => {
                    self.send_runs(socket, datagrams, 1)
                }
                _ => Err(error),
            }
        })
    }

    /// A run of equal datagrams on one path crosses the network stack as one packet.
    fn send_runs(
        &mut self,
        socket: &Socket,
        datagrams: &[Outgoing],
        longest: usize,
    ) -> io::Result<usize> {
        let datagrams = &datagrams[..datagrams.len().min(SLOTS)];
        let size = |datagram: &Outgoing| self.received[datagram.slot].0;
        for (vector, datagram) in self.vectors.iter_mut().zip(datagrams) {
            let start = self.bytes[datagram.slot * SLOT_BYTES..].as_ptr();
            *vector = iovec { iov_base: start.cast_mut().cast(), iov_len: size(datagram) };
        }
        let alike = |a: &Outgoing, b: &Outgoing| {
            a.path == b.path && size(a) == size(b) && (1..=MAX_SEGMENT_BYTES).contains(&size(a))
        };
        let runs = datagrams.chunk_by(alike).flat_map(|run| run.chunks(longest));
        let (mut messages, mut vectors) = (0, self.vectors.as_mut_ptr());
        for ((run, header), envelope) in
            runs.zip(self.headers.iter_mut()).zip(self.envelopes.iter_mut())
        {
            let header = &mut header.msg_hdr;
            (header.msg_iov, header.msg_iovlen) = (vectors, run.len() as _);
            let segment = (run.len() > 1).then(|| size(&run[0]) as u16);
            envelope.address(header, run[0].path, segment);
            vectors = vectors.wrapping_add(run.len());
            messages += 1;
        }
        let (fd, headers) = (socket.as_raw_fd(), self.headers.as_mut_ptr());
        // SAFETY: the first `messages` headers point into `self`, at bytes that were received or
        // written above, and the kernel only reads them.
        let sent =
            checked(unsafe { libc::sendmmsg(fd, headers, messages, libc::MSG_DONTWAIT as _) })?;
        #[allow(clippy::unnecessary_cast, reason = "musl's is an int")]
        Ok(self.headers[..sent].iter().map(|header| header.msg_hdr.msg_iovlen as usize).sum())
    }
}

impl Envelope {
    /// Points `header` at this envelope, filled in for `path`.
    fn address(&mut self, header: &mut msghdr, path: Option<Path>, segment: Option<u16>) {
        let mut used = 0;
        if let Some(size) = segment {
            self.push(&mut used, libc::SOL_UDP, libc::UDP_SEGMENT, size);
        }
        match path.and_then(|path| path.local) {
            Some(IpAddr::V4(ip)) => {
                let ipi_addr = in_addr(Ipv4Addr::UNSPECIFIED);
                let info = in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: in_addr(ip), ipi_addr };
                self.push(&mut used, libc::IPPROTO_IP, libc::IP_PKTINFO, info);
            }
            Some(IpAddr::V6(ip)) if !ip.is_multicast() => {
                let info = in6_pktinfo {
                    ipi6_addr: libc::in6_addr { s6_addr: ip.octets() },
                    ipi6_ifindex: 0,
                };
                self.push(&mut used, libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, info);
            }
            _ => {}
        }
        header.msg_namelen = path.map_or(0, |path| write_peer(&mut self.name, path.peer) as _);
        header.msg_name =
            if path.is_some() { (&raw mut self.name).cast() } else { ptr::null_mut() };
        (header.msg_control, header.msg_controllen) = (self.control.as_mut_ptr().cast(), used as _);
    }

    fn push<T>(&mut self, used: &mut usize, level: c_int, kind: c_int, value: T) {
        // SAFETY: the slice checks that the message fits; the buffer is aligned for `cmsghdr`,
        // and CMSG_SPACE keeps each message so.
        unsafe {
            let space = libc::CMSG_SPACE(size_of::<T>() as _) as usize;
            let room = &mut self.control[*used..*used + space];
            room.fill(0);
            let message = room.as_mut_ptr().cast::<libc::cmsghdr>();
            (*message).cmsg_level = level;
            (*message).cmsg_type = kind;
            (*message).cmsg_len = libc::CMSG_LEN(size_of::<T>() as _) as _;
            libc::CMSG_DATA(message).cast::<T>().write_unaligned(value);
            *used += space;
        }
    }
}

fn in_addr(ip: Ipv4Addr) -> libc::in_addr {
    libc::in_addr { s_addr: ip.to_bits().to_be() }
}

fn write_peer(name: &mut sockaddr_in6, peer: SocketAddr) -> usize {
    match peer {
        SocketAddr::V4(peer) => {
            let (sin_port, sin_addr) = (peer.port().to_be(), in_addr(*peer.ip()));
            let address = sockaddr_in {
                sin_family: libc::AF_INET as _,
                sin_port,
                sin_addr,
                sin_zero: [0; 8],
            };
            // SAFETY: `sockaddr_in` is smaller than `sockaddr_in6`, and aligned alike.
            unsafe { ptr::from_mut(name).cast::<sockaddr_in>().write(address) };
            size_of::<sockaddr_in>()
        }
        SocketAddr::V6(peer) => {
            *name = sockaddr_in6 {
                sin6_family: libc::AF_INET6 as _,
                sin6_port: peer.port().to_be(),
                sin6_flowinfo: 0,
                sin6_addr: libc::in6_addr { s6_addr: peer.ip().octets() },
                sin6_scope_id: peer.scope_id(),
            };
            size_of::<sockaddr_in6>()
        }
    }
}

fn read_peer(name: &sockaddr_in6) -> Option<SocketAddr> {
    let port = u16::from_be(name.sin6_port);
    match c_int::from(name.sin6_family) {
        // The two layouts share the family and the port; an IPv4 address lies where the flow label does.
        libc::AF_INET => Some((Ipv4Addr::from_bits(u32::from_be(name.sin6_flowinfo)), port).into()),
        libc::AF_INET6 => Some(
            SocketAddrV6::new(name.sin6_addr.s6_addr.into(), port, 0, name.sin6_scope_id).into(),
        ),
        _ => None,
    }
}

/// Reads a header that `recvmmsg` has just filled.
fn read_local(header: &msghdr) -> Option<IpAddr> {
    let mut local = None;
    // SAFETY: the kernel left well-formed messages within the length that it set, and each
    // holds the struct that its level and type name.
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(header);
        while let Some(message) = next.as_ref() {
            match (message.cmsg_level, message.cmsg_type) {
                (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                    let info = libc::CMSG_DATA(next).cast::<in_pktinfo>().read_unaligned();
                    return Some(
                        Ipv4Addr::from_bits(u32::from_be(info.ipi_spec_dst.s_addr)).into(),
                    );
                }
                (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                    let info = libc::CMSG_DATA(next).cast::<in6_pktinfo>().read_unaligned();
                    local = Some(Ipv6Addr::from(info.ipi6_addr.s6_addr).to_canonical());
                }
                _ => {}
            }
            next = libc::CMSG_NXTHDR(header, next);
        }
    }
    local
}
