//! Writes connections down, and takes them up again.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use rustix::io::Errno;

use super::Connections;
use super::connection::{Connection, Leg, Stage};
use super::relay::{End, Nagle};
use crate::pool::{Backend, Claim};
use crate::proxy::limits::Ticket;
use crate::proxy::listener::Local;
use crate::proxy::poller::{Kind, Poller, Token};
use crate::proxy::transfer::{EndRecord, Flow, Parcel, Record, Shipment, Sink, mismatch};

impl Connections {
    /// Leaves every connection able to go on here, should the handover fail.
    pub fn export(&mut self, now: Instant, sink: &dyn Sink) -> io::Result<()> {
        for (_, connection) in &mut self.slab {
            connection.client.empty_pipe()?;
            connection.backend.iter_mut().try_for_each(|leg| leg.end.empty_pipe())?;
        }
        let mut shipment = Shipment::default();
        for (_, connection) in &self.slab {
            let Some(leg) = &connection.backend else { continue };
            let ends = [&connection.client, &leg.end];
            let flow = Flow::Tcp {
                peer: connection.peer.clone(),
                offset: connection.offset,
                connected: !matches!(connection.stage, Stage::Connecting { .. }),
                ends: ends.map(describe),
            };
            let times = [now - connection.opened, now - connection.active];
            shipment.records.push(Record::new(
                &connection.listener,
                connection.route(),
                &leg.claim,
                times,
                flow,
            ));
            shipment.sockets.extend(ends.map(|end| end.socket.as_fd()));
            shipment.bytes.extend(ends.map(|end| end.held().0));
            shipment.send_if_full(sink)?;
        }
        sink.send(shipment)
    }

    /// Reads and writes nothing: until the handover is complete, the sockets are not ours.
    pub fn adopt(
        &mut self,
        poller: &mut Poller,
        listener: &Rc<Local>,
        backend: &Arc<Backend>,
        parcel: Parcel,
    ) -> io::Result<()> {
        let Parcel { record, sockets, mut bytes } = parcel;
        let (Flow::Tcp { peer, offset, connected, ends }, Ok([client, server])) =
            (&record.flow, <[OwnedFd; 2]>::try_from(sockets))
        else {
            return Err(mismatch());
        };
        let for_server = bytes.split_off(ends[0].held.min(bytes.len()));
        let (client, server) =
            (rebuild(client, &ends[0], bytes), rebuild(server, &ends[1], for_server));

        let (index, serial) = (self.slab.vacant_key(), poller.next_serial());
        let token = Token::new(Kind::Client, index, serial);
        poller.watch_edges(&client.socket, token)?;
        poller.watch_edges(&server.socket, Token::new(Kind::Backend, index, serial))?;
        let ticket = Ticket::honour(listener, peer.ip());
        let mut connection =
            Connection::new(ticket, token, client, peer.clone(), *offset, poller.now);
        connection.backend = Some(Leg::new(server, Claim::new(backend), serial));
        (connection.opened, connection.active) = record.times(poller.now);
        if *connected {
            connection.stage = Stage::Relaying;
        }
        connection.arm(poller);
        listener.tally.opened.add(1);
        self.slab.insert(connection);
        self.watched.push(token);
        Ok(())
    }
}

fn describe(end: &End) -> EndRecord {
    let (held, urgent) = end.held();
    let errno = end.failed.map(Errno::raw_os_error);
    EndRecord {
        received: end.received,
        eof: end.eof,
        shut: end.shut,
        errno,
        held: held.len(),
        urgent,
    }
}

fn rebuild(socket: OwnedFd, record: &EndRecord, held: Vec<u8>) -> End {
    let mut end = End::new(socket.into(), Nagle::On);
    (end.received, end.eof, end.shut) = (record.received, record.eof, record.shut);
    end.resume_holding(held, record.urgent);
    if let Some(errno) = record.errno {
        end.fail(Errno::from_raw_os_error(errno.clamp(1, 4095)));
    }
    end
}
