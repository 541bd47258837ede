//! What an operator can ask of the running process.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::briefing::Briefing;
use super::memory::Memory;
use super::shutdown::Shutdown;
use super::{App, CONTROL_SOCKET, Dialect, STATE_LOCK, assign_clusters};
use crate::admin::control::Command;
use crate::cluster::HOME;
use crate::handover::{self, Bequest, Occasion, Successor};
use crate::plan::{Plan, Problem};
use crate::proxy::Growth;
use crate::telemetry::output;

const AS_GOOD_AS_NEVER: Duration = Duration::from_hours(365 * 24);

pub type Reply = oneshot::Sender<Result<String, Problem>>;

/// An upgrade under way, or a reload that takes a new process.
pub struct Upgrade {
    pub occasion: Occasion,
    pub handover: JoinHandle<handover::Outcome>,
    pub reply: Option<Reply>,
}

impl App {
    /// A signal has nobody to `reply` to.
    pub(super) async fn obey(&mut self, command: Command, mut reply: Option<Reply>) {
        let outcome = match command {
            Command::Status => serde_json::to_string(&self.status()).map_err(Problem::new),
            // What the new process was told would be out of date.
            _ if self.upgrade.is_some() => {
                Err(Problem::new("an upgrade is under way").hint("try again in a moment"))
            }
            // It would open the listeners again.
            Command::Reload if self.dialect == Dialect::Nginx && self.shutdown.is_some() => {
                Err(Problem::new("Doorman is shutting down"))
            }
            Command::Reload if matches!(self.successor, Successor::At(_)) => self.reload(),
            Command::Reload | Command::Upgrade => {
                let occasion = match command {
                    Command::Reload => Occasion::Reload,
                    _ => Occasion::Upgrade,
                };
                match self.begin_upgrade(occasion) {
                    Ok(handover) => {
                        let reply = reply.take();
                        return self.upgrade = Some(Upgrade { occasion, handover, reply });
                    }
                    Err(problem) => Err(self.failed(occasion, problem)),
                }
            }
            Command::Drain { backend, pool } => {
                let outcome = self.drains.add(&backend, pool, &self.pools);
                self.drains_changed(outcome).await
            }
            Command::Undrain { backend, pool } => {
                let outcome = self.drains.remove(&backend, pool);
                self.drains_changed(outcome).await
            }
        };
        if let Some(reply) = reply {
            let _ = reply.send(outcome);
        }
    }

    pub(super) fn reload(&mut self) -> Result<String, Problem> {
        self.notify_reloading();
        self.config_watch.reset(self.origin.file().as_deref());
        let outcome = self.origin.load(true).and_then(|plan| {
            let has_members = |name: &str| {
                self.pools.iter().any(|pool| *pool.plan.name == *name && !pool.members.is_empty())
                    || (name == HOME && self.home.link.is_some())
            };
            let assignment = assign_clusters(&mut self.chooser, &plan, has_members)?;
            self.apply(plan, assignment, Growth::Now)
        });
        self.reload_failure = None;
        let outcome = outcome.map_err(|problem| self.failed(Occasion::Reload, problem));
        self.notify_ready();
        outcome?;
        count(Occasion::Reload, "ok");
        output::reopen();
        let report = format!(
            "reloaded; listeners: {}, pools: {}",
            self.plan.listeners.len(),
            self.plan.pools.len()
        );
        tracing::info!("{report}");
        Ok(report)
    }

    pub(super) fn failed(&mut self, occasion: Occasion, problem: Problem) -> Problem {
        count(occasion, "failed");
        match occasion {
            Occasion::Reload => {
                self.reload_failure = Some(problem.located());
                tracing::error!("reload failed, and nothing has changed: {}", problem.in_one_line())
            }
            Occasion::Upgrade => {
                tracing::error!("upgrade failed, and this process carries on: {}", problem.message)
            }
        }
        problem
    }

    async fn drains_changed(
        &mut self,
        outcome: Result<String, Problem>,
    ) -> Result<String, Problem> {
        let report = outcome?;
        self.rank();
        self.memory_is_stale = true;
        Ok(if self.save().await {
            report
        } else {
            report + " (not saved, so only until a restart)"
        })
    }

    fn begin_upgrade(
        &mut self,
        occasion: Occasion,
    ) -> Result<JoinHandle<handover::Outcome>, Problem> {
        if std::process::id() == 1 {
            return Err(Problem::new(
                "Doorman is PID 1, so its container would end with the old process",
            )
            .hint("replace the container instead; TERM lets its connections finish"));
        }
        if self.shutdown.is_some() {
            return Err(Problem::new("Doorman is shutting down"));
        }
        self.remember();
        let mut briefing = Briefing::default();
        (briefing.memory, briefing.current_contexts) =
            (Memory::clone(&self.memory), self.chooser.remembered());
        briefing.commands_done = self.hooks.settled.get();
        briefing.note_backends(&self.pools);
        let lock = self.state_dir.as_ref().map(|dir| (STATE_LOCK, dir.lock.as_fd()));
        let control = self.control.as_ref().map(|control| (CONTROL_SOCKET, control.socket.as_fd()));
        let files = lock
            .into_iter()
            .chain(control)
            .map(|(name, file)| Ok((name.to_owned(), file.try_clone_to_owned()?)));
        let bequest = Bequest {
            memory: serde_json::to_vec(&briefing).map_err(Problem::new)?,
            files: files.collect::<std::io::Result<_>>().map_err(Problem::new)?,
            sockets: self.sockets.clone(),
            workers: self.proxy.workers.clone(),
        };
        let successor = self.successor.clone();
        Ok(tokio::task::spawn_blocking(move || handover::give(&successor, occasion, &bequest)))
    }

    /// The id of the process that has replaced this one, if one has.
    pub(super) fn end_upgrade(&mut self, outcome: handover::Outcome) -> Option<u32> {
        let Upgrade { occasion, reply, .. } = self.upgrade.take()?;
        let successor = outcome.as_ref().ok().map(|(pid, _)| *pid);
        let outcome =
            outcome.map_err(|why| self.failed(occasion, Problem::new(why))).map(|(pid, pause)| {
                let done = if occasion == Occasion::Reload { "reloaded as" } else { "upgraded to" };
                let report =
                    format!("{done} process {pid}; traffic paused for {} ms", pause.as_millis());
                tracing::info!("{report}");
                report
            });
        if let Some(pid) = successor {
            // The successor writes it too, but systemd reads it as soon as this process has gone.
            let _ = self.traces.as_ref().map(|traces| traces.write_pid(pid));
            self.admin.stop_accepting();
            self.control.iter_mut().for_each(|control| control.stop_accepting());
        }
        if let Some(reply) = reply {
            let _ = reply.send(outcome);
        }
        successor
    }

    pub(super) fn quit(&mut self) {
        if self.shutdown.is_some() {
            return;
        }
        let plan = Plan { listeners: Vec::new(), ..self.plan.clone() };
        // With nothing to bind, this cannot fail.
        if let Ok(sockets) = self.sockets.for_plan(&plan, self.proxy.threads(), Growth::Later) {
            self.proxy.serve(&plan, &sockets, |target| self.pools.balancer(target));
            self.sockets = sockets;
        }
        self.begin_shutdown();
    }

    pub(super) fn begin_shutdown(&mut self) {
        let timeout = self.plan.shutdown_timeout;
        if timeout < AS_GOOD_AS_NEVER {
            tracing::info!("stopping once idle, or in {}", humantime::format_duration(timeout));
        } else {
            tracing::info!("stopping once idle");
        }
        self.shutdown = Some(Shutdown::begin(timeout, Instant::now()));
        self.admin.set_ready(false);
        self.notify_stopping();
    }
}

pub(super) fn count(occasion: Occasion, result: &'static str) {
    let name = match occasion {
        Occasion::Reload => "doorman_reloads_total",
        Occasion::Upgrade => "doorman_upgrades_total",
    };
    metrics::counter!(name, "result" => result).increment(1);
}
