//! `doorman demo`: the real balancer, over three small HTTP servers in the same process.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use hyper::StatusCode;

use super::Options;
use crate::admin::http;
use crate::app::{self, App, Conduct, Origin, Setup};
use crate::config;
use crate::plan::{Plan, Problem, Source};
use crate::telemetry::log::Style;

pub fn run(options: Options) -> Result<(), Problem> {
    super::start_log(Style::Doorman)?;
    app::block_on(async {
        let (config, port) = set_up()
            .map_err(|error| Problem::new(format!("cannot listen on loopback: {error}")))?;
        // Only a directory that was named, since the usual one may hold a real Doorman's state.
        let (threads, state_dir) = (options.threads(), options.named_state_dir());
        let plan = options.overrule(config::parse(&Source::new("<demo>", config))?)?;
        let (origin, conduct) = (Box::new(Fixed(plan)), Conduct::default());
        let app = App::start(Setup { origin, threads, state_dir, conduct }).await?;
        let admin = &app.plan().admin[0].bind;
        crate::telemetry::output::flush();
        super::print(&format!(
            "\nDoorman is balancing over three backends. Try this a few times, in another terminal:\n\n    \
             curl http://127.0.0.1:{port}/\n\nIts metrics are at http://{admin}/metrics. Ctrl-C stops it.\n\n"
        ));
        app.run().await
    })
}

struct Fixed(Plan);

impl Origin for Fixed {
    fn load(&mut self, running: bool) -> Result<Plan, Problem> {
        if running {
            Err(Problem::new("the demo has no config to read again"))
        } else {
            Ok(self.0.clone())
        }
    }

    fn file(&self) -> Option<PathBuf> {
        None
    }
}

/// Starts the backends, and returns a config for them and the port that it listens on.
fn set_up() -> io::Result<(String, u16)> {
    let backends = ["red", "green", "blue"]
        .map(|name| start_backend(name).map(|address| format!("'{address}'")));
    let backends = backends.into_iter().collect::<io::Result<Vec<_>>>()?.join(", ");
    let (port, admin) = (free_port(8080)?, free_port(9190)?);
    let config = format!(
        "admin: {{address: '127.0.0.1:{admin}'}}\n\
         nodePools: [{{name: demo, addresses: [{backends}], tcpPorts: [{{src: {port}, address: 127.0.0.1}}]}}]"
    );
    Ok((config, port))
}

fn start_backend(name: &'static str) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    let greet =
        async move |_| http::text(StatusCode::OK, format!("Hello from the {name} backend.\n"));
    tokio::task::spawn_local(http::serve(Arc::new(listener.into()), 64, greet));
    Ok(address)
}

fn free_port(preferred: u16) -> io::Result<u16> {
    let candidates = [preferred, 0].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    Ok(TcpListener::bind(&candidates[..])?.local_addr()?.port())
}
