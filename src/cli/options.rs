//! The flags that every command takes, and the plan that they lead to.

use std::num::NonZero;
use std::path::PathBuf;

use clap::Args;

use crate::config;
use crate::plan::{AdminListener, AdminScope, Bind, Place, Plan, Problem, Source};

#[derive(Args, Clone)]
pub struct Options {
    /// The config file [default: /etc/doorman/doorman.yaml, then /etc/nginx/doorman.yaml, then none]
    #[arg(long, global = true, env = "DOORMAN_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// A kubeconfig; repeat for several [default: $KUBECONFIG, ~/.kube/config, then in-cluster]
    #[arg(
        long,
        global = true,
        env = "DOORMAN_KUBECONFIG",
        value_name = "FILE",
        value_delimiter = ':'
    )]
    pub kubeconfig: Vec<PathBuf>,

    /// A context; repeat for several [default: each kubeconfig's current one]
    #[arg(
        long,
        global = true,
        env = "DOORMAN_CONTEXT",
        value_name = "NAME",
        value_delimiter = ','
    )]
    pub context: Vec<String>,

    /// Where the admin server listens [default: 127.0.0.1:9190]
    #[arg(long, global = true, env = "DOORMAN_ADMIN", value_name = "ADDR")]
    pub admin: Option<Bind>,

    /// How many threads relay traffic [default: one for each core]
    #[arg(long, global = true, env = "DOORMAN_THREADS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
}

impl Options {
    pub fn threads(&self) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
        self.threads.map_or_else(cores, usize::from)
    }

    pub fn load(&self) -> Result<Plan, Problem> {
        let source = match self.config.clone().or_else(config::find) {
            Some(path) => Source::read(&path)?,
            None => config::defaults(),
        };
        self.overrule(config::parse(&source)?)
    }

    /// Puts the flags in the place of what the file says, and checks the result.
    pub fn overrule(&self, mut plan: Plan) -> Result<Plan, Problem> {
        if !self.kubeconfig.is_empty() {
            plan.kubernetes.kubeconfigs =
                self.kubeconfig.iter().map(|file| (file.clone(), Place::default())).collect();
        }
        if !self.context.is_empty() {
            plan.kubernetes.contexts =
                self.context.iter().map(|name| (name.clone(), Place::default())).collect();
        }
        if let Some(bind) = self.admin.clone() {
            plan.admin.retain(|listener| listener.scope != AdminScope::Everything);
            plan.admin.insert(
                0,
                AdminListener { bind, scope: AdminScope::Everything, place: Place::default() },
            );
        }
        plan.validate()?;
        Ok(plan)
    }
}
