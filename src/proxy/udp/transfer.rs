//! Writes sessions down, and takes them up again.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::Sessions;
use super::session::{Key, Session};
use crate::pool::{Backend, Claim};
use crate::proxy::limits::Ticket;
use crate::proxy::listener::Local;
use crate::proxy::poller::Poller;
use crate::proxy::transfer::{Flow, Parcel, Record, Shipment, Sink, mismatch};
use crate::proxy::worker::Manned;
use crate::sys::mmsg::Path;

impl Sessions {
    pub fn export(&self, now: Instant, posts: &Slab<Manned>, sink: &dyn Sink) -> io::Result<()> {
        let mut shipment = Shipment::default();
        for (_, session) in &self.slab {
            let Session { key, requests, replies, .. } = *session;
            let (socket, Path { peer, local }) = (posts[key.post].socket.as_raw_fd(), key.path);
            let flow = Flow::Udp {
                socket,
                peer,
                local,
                per_datagram: key.backend.is_some(),
                requests,
                replies,
            };
            let times = [now - session.opened, now - session.active];
            shipment.records.push(Record::new(
                &session.listener,
                session.route(),
                &session.claim,
                times,
                flow,
            ));
            shipment.sockets.push(session.socket.as_fd());
            shipment.send_if_full(sink)?;
        }
        sink.send(shipment)
    }

    pub fn adopt(
        &mut self,
        poller: &mut Poller,
        post: usize,
        listener: &Rc<Local>,
        backend: &Arc<Backend>,
        mut parcel: Parcel,
    ) -> io::Result<()> {
        let (&Flow::Udp { peer, local, per_datagram, requests, replies, .. }, Some(socket)) =
            (&parcel.record.flow, parcel.sockets.pop())
        else {
            return Err(mismatch());
        };
        let key =
            Key { post, path: Path { peer, local }, backend: per_datagram.then_some(backend.id) };
        let ticket = Ticket::honour(listener, Some(peer.ip().to_canonical()));
        let (opened, active) = parcel.record.times(poller.now);
        let session = Session::new(key, ticket, socket.into(), Claim::new(backend), opened);
        let answered = (replies > 0).then_some(active);
        self.insert(poller, Session { active, answered, requests, replies, ..session }).map(drop)
    }
}
