//! What an operator can ask of the running process.

use tokio::sync::oneshot;

use super::upgrade::Upgrade;
use super::{App, Dialect, assign_clusters};
use crate::admin::control::Command;
use crate::cluster::HOME;
use crate::handover::{Occasion, Successor};
use crate::plan::Problem;
use crate::proxy::Growth;
use crate::telemetry::output;

pub type Reply = oneshot::Sender<Result<String, Problem>>;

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
}

pub(super) fn count(occasion: Occasion, result: &'static str) {
    let name = match occasion {
        Occasion::Reload => "doorman_reloads_total",
        Occasion::Upgrade => "doorman_upgrades_total",
    };
    metrics::counter!(name, "result" => result).increment(1);
}
