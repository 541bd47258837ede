//! Small UDP echoes: lasting sessions with a few datagrams in flight, or DNS-style queries that
//! each come from a new port.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Context, Result};
use tokio::net::UdpSocket;

use super::Sample;
use super::clients::{Client, efficiency};
use super::message::{Message, REPLY_BUFFER, verify};
use crate::backend::loopback;
use crate::proxy::Proxy;

const CLIENTS: usize = 32;
const IN_FLIGHT: usize = 4;

pub async fn round_trips(proxy: &Proxy) -> Result<Sample> {
    let title = "UDP round trips per CPU second";
    Ok(vec![efficiency(proxy, sessions(proxy).await?, title, "/s").await?])
}

pub async fn sessions(proxy: &Proxy) -> Result<Vec<Session>> {
    let mut clients = Vec::new();
    for _ in 0..CLIENTS {
        clients.push(Session(connect(proxy.ports.udp).await?));
    }
    Ok(clients)
}

pub async fn queries(proxy: &Proxy) -> Result<Sample> {
    let port = proxy.ports.dns;
    let clients = (0..CLIENTS).map(|_| Resolver { port }).collect();
    let title = "DNS-style queries per CPU second";
    Ok(vec![efficiency(proxy, clients, title, "/s").await?])
}

pub struct Session(UdpSocket);

impl Client for Session {
    async fn work(&mut self, end: Instant) -> Result<u64> {
        let mut in_flight = VecDeque::new();
        let mut round_trips = 0;
        loop {
            while in_flight.len() < IN_FLIGHT && Instant::now() < end {
                in_flight.push_back(send(&self.0).await?);
            }
            let Some(oldest) = in_flight.pop_front() else {
                return Ok(round_trips);
            };
            let reply = receive(&self.0, &oldest).await;
            reply.context("a datagram was lost, reordered or damaged")?;
            round_trips += 1;
        }
    }
}

struct Resolver {
    port: u16,
}

impl Client for Resolver {
    async fn work(&mut self, end: Instant) -> Result<u64> {
        let mut queries = 0;
        while Instant::now() < end {
            echo(&connect(self.port).await?).await?;
            queries += 1;
        }
        Ok(queries)
    }
}

pub async fn echo(socket: &UdpSocket) -> Result<()> {
    receive(socket, &send(socket).await?).await
}

pub async fn connect(port: u16) -> Result<UdpSocket> {
    let socket = UdpSocket::bind(loopback(0)).await?;
    socket.connect(loopback(port)).await?;
    Ok(socket)
}

async fn send(socket: &UdpSocket) -> Result<Message> {
    let message = Message::random();
    socket.send(message.bytes()).await.context("cannot send")?;
    Ok(message)
}

async fn receive(socket: &UdpSocket, sent: &Message) -> Result<()> {
    let mut reply = [0; REPLY_BUFFER];
    let length = socket.recv(&mut reply).await;
    let length = length.context("cannot read the reply")?;
    verify(sent.bytes(), &reply[..length])
}
