//! A small HTTP server that slow or numerous clients cannot tie up.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::Socket;
use tokio::net::{TcpListener, UnixListener};
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::{sleep, timeout};
use tokio_util::either::Either;

const MAX_CONNECTIONS: usize = 64;
const MAX_HEADER_BYTES: usize = 16 << 10;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECTION_LIFETIME: Duration = Duration::from_secs(60);

pub type Response = hyper::Response<Full<Bytes>>;

pub fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    for (name, value) in [
        (CONTENT_TYPE, content_type),
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

pub fn text(status: StatusCode, body: impl Into<Bytes>) -> Response {
    respond(status, "text/plain; charset=utf-8", body)
}

/// Answers one request on each connection, until dropped.
pub async fn serve(
    socket: Arc<Socket>,
    answer: impl AsyncFn(Request<Incoming>) -> Response + Clone + 'static,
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
        if open.len() >= MAX_CONNECTIONS {
            open.remove(0).abort();
        }
        let answer = answer.clone();
        let connection = async move {
            let service =
                service_fn(|request| async { Ok::<_, Infallible>(answer(request).await) });
            let mut server = http1::Builder::new();
            server
                .timer(TokioTimer::new())
                .header_read_timeout(HEADER_TIMEOUT)
                .max_buf_size(MAX_HEADER_BYTES);
            let connection = server
                .keep_alive(false)
                .half_close(true)
                .serve_connection(TokioIo::new(stream), service);
            let _ = timeout(CONNECTION_LIFETIME, connection).await;
        };
        open.push(spawn_local(connection).abort_handle());
        tokio::task::yield_now().await;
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
