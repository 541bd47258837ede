//! The control plane: applies plans, and keeps the tables in step with the cluster.
//!
//! It is one task on one thread, so nothing here needs a lock.

mod loops;
mod pools;
mod status;
mod survey;

use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval};

pub use survey::survey;

use self::loops::OwnListeners;
use self::pools::Pools;
use crate::admin::status::Status;
use crate::admin::{self, Admin};
use crate::cluster::{Assignment, Chooser};
use crate::discovery::Discovery;
use crate::plan::{Plan, Problem};
use crate::proxy::{self, Proxy, Sockets};

const TICK: Duration = Duration::from_secs(1);

/// Runs `work` on the control plane's runtime.
pub fn block_on<T>(work: impl Future<Output = Result<T, Problem>>) -> Result<T, Problem> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(8).build();
    let runtime = runtime.map_err(|error| Problem::new(format!("cannot start: {error}")))?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, work);
    // A credential plugin that hangs must not keep the process alive.
    runtime.shutdown_background();
    outcome
}

/// Gives each pool its cluster. A kubeconfig that is not there yet is waited for, provided that
/// some pool that needs it has fixed addresses to serve meanwhile.
pub fn assign_clusters(chooser: &mut Chooser, plan: &Plan) -> Result<Assignment, Problem> {
    let assignment = chooser.assign(plan)?;
    let waiting = plan
        .pools
        .iter()
        .filter_map(|pool| Some((pool, assignment.get(&pool.name)?.as_ref().err()?)));
    match waiting.clone().next() {
        Some((_, problem)) if waiting.clone().all(|(pool, _)| pool.fixed.is_empty()) => {
            Err(problem.clone())
        }
        Some((_, problem)) => {
            tracing::warn!("{}; serving fixed addresses until there is one", problem.message);
            Ok(assignment)
        }
        None => Ok(assignment),
    }
}

pub struct App {
    plan: Plan,
    threads: usize,
    chooser: Chooser,
    discovery: Discovery,
    pools: Pools,
    own: OwnListeners,
    sockets: Sockets,
    proxy: Proxy,
    admin: Admin,
    requests: mpsc::Receiver<admin::Request>,
}

impl App {
    /// Returns once every listener is bound.
    pub fn start(plan: Plan, threads: usize) -> Result<Self, Problem> {
        let descriptors = proxy::raise_descriptor_limit();
        let (admin, requests) = Admin::new();
        let mut app = Self {
            plan: Plan::default(),
            threads,
            chooser: Chooser::default(),
            discovery: Discovery::new(),
            pools: Pools::default(),
            own: OwnListeners::default(),
            sockets: Sockets::default(),
            proxy: Proxy::start(threads, descriptors)
                .map_err(|error| Problem::new(format!("cannot start workers: {error}")))?,
            admin,
            requests,
        };
        app.apply(plan)?;
        app.plan.pools.iter().for_each(|pool| tracing::info!("pool {pool}"));
        app.plan.listeners.iter().for_each(|listener| tracing::info!("listening on {listener}"));
        app.plan
            .admin
            .iter()
            .for_each(|admin| tracing::info!("admin server on http://{}", admin.bind));
        let version = env!("CARGO_PKG_VERSION");
        tracing::info!(
            "Doorman {version} is ready; threads: {threads}, descriptor limit: {descriptors}"
        );
        Ok(app)
    }

    pub async fn run(mut self) -> Result<(), Problem> {
        let listen = |kind| {
            signal(kind).map_err(|error| Problem::new(format!("cannot handle signals: {error}")))
        };
        let (mut interrupt, mut terminate) =
            (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
        let changed = self.discovery.changed.clone();
        let mut tick = interval(TICK);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                () = changed.notified() => self.refresh(),
                Some(request) = self.requests.recv() => self.answer(request),
                _ = tick.tick() => self.tick(),
                _ = interrupt.recv() => return Ok(()),
                _ = terminate.recv() => return Ok(()),
            }
        }
    }

    /// All or nothing: whatever can fail comes before the first change.
    fn apply(&mut self, plan: Plan) -> Result<(), Problem> {
        let assignment = assign_clusters(&mut self.chooser, &plan)?;
        self.sockets = self.sockets.for_plan(&plan, self.threads)?;

        self.discovery.follow(&plan, assignment);
        self.own.set(&plan.listeners);
        self.pools.replan(&plan.pools);
        self.refresh();
        self.proxy.serve(&plan.listeners, &self.sockets, |target| self.pools.balancer(target));
        self.admin.serve(&plan.admin, &self.sockets);
        self.plan = plan;
        Ok(())
    }

    fn refresh(&mut self) {
        self.pools.refresh(&self.discovery, &self.own);
        self.admin.set_ready(self.pools.can_serve());
    }

    fn tick(&mut self) {
        self.pools.sweep();
        if self.own.notice_addresses() {
            self.refresh();
        }
        if self.discovery.lacks_a_kubeconfig()
            && let Ok(assignment) = self.chooser.assign(&self.plan)
        {
            self.discovery.follow(&self.plan, assignment);
        }
    }

    fn answer(&mut self, request: admin::Request) {
        match request {
            admin::Request::Status(reply) => {
                drop(
                    reply.send(Status {
                        listeners: self
                            .proxy
                            .listeners()
                            .iter()
                            .map(|listener| listener.stats.clone())
                            .collect(),
                        pools: self
                            .pools
                            .iter()
                            .map(|pool| status::of_pool(pool, &self.discovery))
                            .collect(),
                    }),
                )
            }
        }
    }
}
