//! Small TCP echoes: many requests on lasting connections, or a connection for each.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use super::Sample;
use super::clients::{Client, efficiency};
use super::message::{Message, REPLY_BUFFER, verify};
use crate::backend::loopback;
use crate::proxy::Proxy;

const REQUESTERS: usize = 64;
const CONNECTORS: usize = 32;

pub async fn requests(proxy: &Proxy) -> Result<Sample> {
    let mut clients = Vec::new();
    for _ in 0..REQUESTERS {
        clients.push(Requester(connect(proxy.ports.echo).await?));
    }
    let title = "Requests per CPU second";
    Ok(vec![efficiency(proxy, clients, title, "/s").await?])
}

pub async fn connections(proxy: &Proxy) -> Result<Sample> {
    let port = proxy.ports.echo;
    let clients = (0..CONNECTORS).map(|_| Connector { port }).collect();
    let title = "Connections per CPU second";
    Ok(vec![efficiency(proxy, clients, title, "/s").await?])
}

struct Requester(TcpStream);

impl Client for Requester {
    async fn work(&mut self, end: Instant) -> Result<u64> {
        let mut requests = 0;
        while Instant::now() < end {
            echo(&mut self.0, Message::random().bytes()).await?;
            requests += 1;
        }
        Ok(requests)
    }
}

struct Connector {
    port: u16,
}

impl Client for Connector {
    async fn work(&mut self, end: Instant) -> Result<u64> {
        let mut connections = 0;
        while Instant::now() < end {
            let mut stream = connect(self.port).await?;
            echo(&mut stream, Message::random().bytes()).await?;
            connections += 1;
        }
        Ok(connections)
    }
}

/// Connects from a random loopback address; from a single one, TIME_WAIT would use up the ports.
pub async fn connect(port: u16) -> Result<TcpStream> {
    let source = Ipv4Addr::new(127, 1, fastrand::u8(..), fastrand::u8(1..255));
    let socket = TcpSocket::new_v4()?;
    socket.set_nodelay(true)?;
    socket.bind(SocketAddr::from((source, 0)))?;
    let stream = socket.connect(loopback(port)).await;
    stream.context("cannot connect to the proxy")
}

pub async fn echo(stream: &mut TcpStream, message: &[u8]) -> Result<()> {
    stream.write_all(message).await.context("cannot send")?;
    let mut reply = [0; REPLY_BUFFER];
    let mut filled = 0;
    while filled < message.len() {
        let length = stream.read(&mut reply[filled..]).await;
        let length = length.context("cannot read the reply")?;
        ensure!(length > 0, "the proxy closed before the reply was complete");
        filled += length;
    }
    verify(message, &reply[..filled])
}
