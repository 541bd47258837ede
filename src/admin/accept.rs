//! An accept loop that slow or numerous clients cannot tie up.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use socket2::Socket;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::task::{AbortHandle, spawn_local, yield_now};
use tokio::time::{sleep, timeout};
use tokio_util::either::Either;

pub const FEW_CONNECTIONS: usize = 64;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(60);

pub type Stream = Either<TcpStream, UnixStream>;

/// Runs until dropped. Connections that it has accepted are finished even then.
pub async fn accept<F: Future + 'static>(
    socket: Arc<Socket>,
    most: usize,
    serve: impl Fn(Stream) -> F,
) {
    // A copy has its own registration, which the task that this one replaces cannot take along.
    let mut listener = loop {
        match socket.try_clone().and_then(register) {
            Ok(listener) => break listener,
            Err(error) => wait_out(error).await,
        }
    };
    let mut open: Vec<AbortHandle> = Vec::new();
    loop {
        let stream = match listener.accept().await {
            Ok(Either::Left((stream, _))) => Either::Left(stream),
            Ok(Either::Right((stream, _))) => Either::Right(stream),
            Err(error) => {
                wait_out(error).await;
                continue;
            }
        };
        // The oldest makes way, so that idle connections cannot keep a probe out.
        open.retain(|task| !task.is_finished());
        if open.len() >= most {
            open.remove(0).abort();
        }
        open.push(spawn_local(timeout(CONNECTION_LIFETIME, serve(stream))).abort_handle());
        yield_now().await;
    }
}

fn register(socket: Socket) -> io::Result<Either<TcpListener, UnixListener>> {
    if socket.local_addr()?.is_unix() {
        UnixListener::from_std(socket.into()).map(Either::Right)
    } else {
        TcpListener::from_std(socket.into()).map(Either::Left)
    }
}

async fn wait_out(error: io::Error) {
    tracing::warn!("the admin server cannot accept: {error}");
    sleep(Duration::from_millis(100)).await;
}
