//! The round-trip time of small echoes on one connection, alone or beside a bulk stream.

use std::time::Instant;

use anyhow::Result;
use hdrhistogram::Histogram;
use tokio::net::TcpStream;
use tokio::try_join;

use super::clients::{Client, MEASURED, WARM_UP, drive};
use super::message::Message;
use super::{Better, Figure, Sample, bulk, tcp};
use crate::backend::Backend;
use crate::proxy::Proxy;

pub async fn alone(proxy: &Proxy) -> Result<Sample> {
    let probe = vec![Probe::open(proxy).await?];
    let (probe, _) = drive(probe, WARM_UP).await?;
    let (probe, echoes) = drive(probe, MEASURED).await?;
    let throughput = (echoes as f64 / MEASURED.as_secs_f64(), "/s");
    Ok(vec![
        probe[0].figure("Latency p50, µs", 0.5, throughput),
        probe[0].figure("Latency p99, µs", 0.99, throughput),
    ])
}

/// The throughput shown is the bulk stream's, since starving it is one way to a low latency.
pub async fn beside_bulk(proxy: &Proxy, backend: &mut Backend) -> Result<Sample> {
    let probe = vec![Probe::open(proxy).await?];
    let stream = vec![bulk::Stream::open(proxy, backend).await?];
    let ((probe, _), (stream, _)) = try_join!(drive(probe, WARM_UP), drive(stream, WARM_UP))?;
    let start = Instant::now();
    let ((probe, _), (_, bytes)) = try_join!(drive(probe, MEASURED), drive(stream, MEASURED))?;
    let throughput = (bytes as f64 / start.elapsed().as_secs_f64(), "B/s");
    Ok(vec![
        probe[0].figure("Latency beside bulk p50, µs", 0.5, throughput),
        probe[0].figure("Latency beside bulk p99, µs", 0.99, throughput),
    ])
}

struct Probe {
    stream: TcpStream,
    /// The round trips of the latest spell of work, which leaves the warm-up out.
    nanoseconds: Histogram<u64>,
}

impl Probe {
    async fn open(proxy: &Proxy) -> Result<Self> {
        Ok(Self { stream: tcp::connect(proxy.ports.echo).await?, nanoseconds: Histogram::new(3)? })
    }

    fn figure(&self, title: &'static str, quantile: f64, rate: (f64, &'static str)) -> Figure {
        Figure {
            title,
            better: Better::Lower,
            value: self.nanoseconds.value_at_quantile(quantile) as f64 / 1e3,
            throughput: Some(rate),
        }
    }
}

impl Client for Probe {
    async fn work(&mut self, end: Instant) -> Result<u64> {
        self.nanoseconds.reset();
        while Instant::now() < end {
            let message = Message::random();
            let start = Instant::now();
            tcp::echo(&mut self.stream, message.bytes()).await?;
            let elapsed = start.elapsed().as_nanos();
            self.nanoseconds.record(elapsed.try_into()?)?;
        }
        Ok(self.nanoseconds.len())
    }
}
