//! Signals, by what they ask for.

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use futures::FutureExt;
use rustix::process::{self, Pid, kill_process};
use tokio::signal::unix::{Signal, SignalKind, signal};

#[derive(Clone, Copy)]
pub enum Wish {
    Reload,
    ReopenLogs,
    Upgrade,
    /// Stop once idle.
    Finish,
    Stop,
}

pub struct Signals(Vec<(Signal, SignalKind, Wish)>);

impl Signals {
    pub fn listen() -> io::Result<Self> {
        let meanings = [
            (SignalKind::hangup(), Wish::Reload),
            (SignalKind::user_defined1(), Wish::ReopenLogs),
            (SignalKind::user_defined2(), Wish::Upgrade),
            (SignalKind::terminate(), Wish::Finish),
            (SignalKind::interrupt(), Wish::Stop),
        ];
        meanings
            .into_iter()
            .map(|(kind, wish)| Ok((signal(kind)?, kind, wish)))
            .collect::<io::Result<_>>()
            .map(Self)
    }

    /// Sends the signals that have not been acted on to the process that has taken over.
    pub fn forward(&mut self, successor: u32) {
        for (signal, kind, _) in &mut self.0 {
            let number = process::Signal::from_named_raw(kind.as_raw_value());
            if let (Some(_), Some(pid), Some(number)) =
                (signal.recv().now_or_never(), Pid::from_raw(successor as i32), number)
            {
                let _ = kill_process(pid, number);
            }
        }
    }

    pub async fn next(&mut self) -> Wish {
        poll_fn(|context| {
            let ready = self.0.iter_mut().find_map(|(signal, _, wish)| {
                signal.poll_recv(context).is_ready().then_some(*wish)
            });
            ready.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
