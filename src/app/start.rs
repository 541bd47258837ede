//! Starts the control plane, from nothing or from the process that is upgrading to this one.

use std::collections::HashMap;
use std::io;
use std::time::Instant;

use sd_notify::NotifyState;
use tokio::sync::mpsc;

use super::memory::Briefing;
use super::pools::Pools;
use super::signals::Signals;
use super::state_dir::StateDir;
use super::{App, CONTROL_SOCKET, STATE_LOCK, Setup, assign_clusters};
use crate::admin::{Admin, control};
use crate::cluster::Chooser;
use crate::discovery::Discovery;
use crate::handover::{Inheritance, Predecessor, Successor};
use crate::plan::{Plan, Problem};
use crate::proxy::{Growth, Proxy};

fn failed(step: &str) -> impl Fn(io::Error) -> Problem {
    move |error| Problem::new(format!("cannot {step}: {error}"))
}

impl App {
    /// Returns once every listener is bound and served.
    pub fn start(setup: Setup) -> Result<Self, Problem> {
        let predecessor = Predecessor::find().map_err(failed("take over"))?;
        let app = Self::assemble(setup, predecessor.as_ref());
        if let (Err(problem), Some(predecessor)) = (&app, predecessor) {
            predecessor
                .report_failure(format!("the new binary refuses: {}", problem.in_one_line()));
        }
        let app = app?;
        app.plan.pools.iter().for_each(|pool| tracing::info!("pool {pool}"));
        app.plan.listeners.iter().for_each(|listener| tracing::info!("listening on {listener}"));
        app.plan
            .admin
            .iter()
            .for_each(|admin| tracing::info!("admin server on http://{}", admin.bind));
        let (version, threads, descriptors) =
            (env!("CARGO_PKG_VERSION"), app.proxy.threads(), app.proxy.descriptors);
        tracing::info!(
            "Doorman {version} is ready; threads: {threads}, descriptor limit: {descriptors}"
        );
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        Ok(app)
    }

    fn assemble(
        Setup { mut origin, threads, state_dir }: Setup,
        predecessor: Option<&Predecessor>,
    ) -> Result<Self, Problem> {
        let successor = Successor::locate();
        let signals = Signals::listen().map_err(failed("handle signals"))?;
        let proxy = Proxy::start(threads).map_err(failed("start the workers"))?;
        let inheritance =
            predecessor.map(Predecessor::inherit).transpose().map_err(failed("take over"))?;
        let Inheritance { memory, mut files, sockets, socket_ids } =
            inheritance.unwrap_or_default();
        let mut config_watch = super::ConfigWatch::default();
        config_watch.reset(origin.file().as_deref());
        let plan = origin.load(predecessor.is_some())?;

        let state_dir = state_dir
            .map(|path| StateDir::open(&path, files.remove(STATE_LOCK)))
            .transpose()?
            .flatten();
        let mut briefing = Briefing::default();
        if predecessor.is_some() {
            briefing = serde_json::from_slice(&memory)
                .map_err(io::Error::from)
                .map_err(failed("take over"))?;
        } else if let Some(state_dir) = &state_dir {
            briefing.memory = state_dir.recall();
        }
        let (requester, requests) = mpsc::channel(16);
        let control = state_dir.as_ref().and_then(|dir| {
            control::Server::start(&dir.path, files.remove(CONTROL_SOCKET), requester.clone())
        });
        let mut app = Self {
            origin,
            plan: Plan::default(),
            chooser: Chooser::remembering(briefing.current_contexts.clone()),
            discovery: Discovery::new(),
            pools: Pools::new(),
            drains: briefing.memory.drains.clone(),
            memory: briefing.memory.clone(),
            memory_is_stale: false,
            rank_due: None,
            ranked: Instant::now(),
            sockets,
            proxy,
            admin: Admin::new(requester),
            control,
            requests,
            signals,
            state_dir,
            config_watch,
            successor,
            upgrade: None,
            shutdown: None,
        };

        let assignment =
            assign_clusters(&mut app.chooser, &plan, |pool| app.memory.has_members_of(pool))?;
        app.memory.restore(&plan, &assignment, &mut app.pools);
        app.pools.checks.inherit(briefing.verdicts());
        app.apply(plan, assignment, Growth::Later)?;
        match predecessor {
            Some(predecessor) => {
                app.take_over(predecessor, &briefing, &socket_ids).map_err(failed("take over"))?
            }
            None => app.proxy.workers.resume(),
        }
        Ok(app)
    }

    fn take_over(
        &mut self,
        predecessor: &Predecessor,
        briefing: &Briefing,
        socket_ids: &HashMap<i32, i32>,
    ) -> io::Result<()> {
        briefing.restore_draining(&mut self.pools);
        self.proxy.adopt(predecessor.collect_flows()?, socket_ids, |record| {
            self.pools.inherited(&record.pool, record.protocol(), &record.backend).backend.clone()
        })?;
        predecessor.take_over();
        metrics::counter!("doorman_upgrades_total", "result" => "ok").increment(1);
        self.proxy.workers.resume();

        match self.sockets.for_plan(&self.plan, self.proxy.threads(), Growth::Now) {
            Ok(sockets) => self.sockets = sockets,
            Err(problem) => {
                tracing::warn!("some workers have no socket of their own: {}", problem.message)
            }
        }
        self.proxy.serve(&self.plan, &self.sockets, |target| self.pools.balancer(target));
        self.refresh();
        Ok(())
    }
}
