//! The admin server: read-only HTTP routes for probes, Prometheus and people.

mod accept;
pub mod control;
pub mod http;
mod metrics;
pub mod status;

use std::cell::Cell;
use std::rc::Rc;

use hyper::header::{ALLOW, HeaderValue};
use hyper::{Method, StatusCode};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use self::http::{Response, respond, text};
use self::status::Status;
use crate::plan::{AdminListener, AdminScope, Problem, Protocol};
use crate::proxy::Sockets;

/// What the admin server asks of the control plane.
pub enum Request {
    Status(oneshot::Sender<Status>),
    Command(control::Command, oneshot::Sender<Result<String, Problem>>),
}

pub struct Admin {
    routes: Rc<Routes>,
    servers: Vec<AbortOnDropHandle<()>>,
}

struct Routes {
    ready: Cell<bool>,
    registry: PrometheusHandle,
    requests: mpsc::Sender<Request>,
}

impl Admin {
    pub fn new(requests: mpsc::Sender<Request>) -> Self {
        let routes =
            Rc::new(Routes { ready: Cell::new(false), registry: metrics::registry(), requests });
        Self { routes, servers: Vec::new() }
    }

    pub fn stop_accepting(&mut self) {
        self.servers.clear();
    }

    /// Whether requests are under way, once it has stopped accepting.
    pub fn is_busy(&self) -> bool {
        Rc::strong_count(&self.routes) > 1
    }

    pub fn is_ready(&self) -> bool {
        self.routes.ready.get()
    }

    pub fn set_ready(&self, ready: bool) {
        self.routes.ready.set(ready);
    }

    /// Serves on exactly these listeners. Requests under way are finished.
    pub fn serve(&mut self, listeners: &[AdminListener], sockets: &Sockets) {
        self.servers.clear();
        for AdminListener { bind, scope, .. } in listeners {
            for socket in sockets.at(Protocol::Tcp, bind.clone()) {
                let (routes, scope) = (self.routes.clone(), *scope);
                let answer = async move |request: hyper::Request<_>| {
                    routes.answer(scope, request.method(), request.uri().path()).await
                };
                self.servers.push(AbortOnDropHandle::new(tokio::task::spawn_local(http::serve(
                    socket.clone(),
                    answer,
                ))));
            }
        }
    }
}

impl Routes {
    async fn answer(&self, scope: AdminScope, method: &Method, path: &str) -> Response {
        if ![Method::GET, Method::HEAD].contains(method) {
            let mut response =
                text(StatusCode::METHOD_NOT_ALLOWED, "the admin server is read-only\n");
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return response;
        }
        let (health, metrics) = (scope != AdminScope::Metrics, scope != AdminScope::Health);
        match path {
            "/healthz" if health => text(StatusCode::OK, "ok\n"),
            "/readyz" if health && self.ready.get() => text(StatusCode::OK, "ok\n"),
            "/readyz" if health => text(StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
            "/metrics" if metrics => {
                let render = |status: &Status| metrics::render(&self.registry, status);
                self.render_status("text/plain; version=0.0.4; charset=utf-8", render).await
            }
            "/api/status" if scope == AdminScope::Everything => {
                self.render_status("application/json", |status| {
                    serde_json::to_string(status).unwrap_or_default()
                })
                .await
            }
            _ => text(StatusCode::NOT_FOUND, "not found; try /healthz, /readyz or /metrics\n"),
        }
    }

    async fn render_status(
        &self,
        content_type: &'static str,
        render: impl FnOnce(&Status) -> String,
    ) -> Response {
        let (reply, status) = oneshot::channel();
        let _ = self.requests.send(Request::Status(reply)).await;
        match status.await {
            Ok(status) => respond(StatusCode::OK, content_type, render(&status)),
            Err(_) => text(StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
        }
    }
}
