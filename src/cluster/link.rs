//! A client for one cluster, which moves on to the next context when it fails.

use std::cell::{Cell, RefCell};
use std::error::Error;
use std::time::Duration;

use kube::Client;
use tokio::time::timeout;

use super::{Cluster, Context};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Building a client runs the context's credential plugin, if it has one.
const BUILD_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Link {
    pub cluster: Cluster,
    /// How many clients have failed, which also picks the context.
    failures: Cell<usize>,
    client: RefCell<Option<Client>>,
}

/// One client of a link, to be named when reporting that it failed.
#[derive(Clone, Copy)]
pub struct Attempt(usize);

impl Link {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, failures: Cell::new(0), client: RefCell::new(None) }
    }

    pub fn attempt(&self) -> Attempt {
        Attempt(self.failures.get())
    }

    pub fn context(&self, attempt: Attempt) -> &Context {
        &self.cluster.contexts[attempt.0 % self.cluster.contexts.len()]
    }

    pub async fn client(&self) -> Result<Client, String> {
        if let Some(client) = self.client.borrow().clone() {
            return Ok(client);
        }
        let attempt = self.attempt();
        let context = self.context(attempt).clone();
        let build = tokio::task::spawn_blocking(move || {
            let mut settings = context.settings()?;
            settings.connect_timeout = Some(CONNECT_TIMEOUT);
            // Callers back off and change context themselves.
            settings.default_retry = false;
            Client::try_from(settings).map_err(|error| describe(&error))
        });
        let built = timeout(BUILD_TIMEOUT, build)
            .await
            .map_err(|_| "the credential plugin did not finish")?;
        let client = built.map_err(|error| error.to_string())??;
        if attempt.0 == self.failures.get() {
            self.client.replace(Some(client.clone()));
        }
        Ok(client)
    }

    /// The next client has fresh credentials, fresh connections and the next context.
    pub fn give_up(&self, attempt: Attempt) {
        if attempt.0 == self.failures.get() {
            self.failures.set(attempt.0 + 1);
            self.client.replace(None);
        }
    }
}

/// An API error in a few words, with what to do about the common ones.
pub fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) if status.code == 401 => {
            "the API server rejects the credentials".into()
        }
        kube::Error::Api(status) if status.code == 403 => {
            format!("{}; grant it as config/rbac.yaml does", status.message)
        }
        kube::Error::Api(status) => {
            format!("the API server answers {}: {}", status.code, status.message)
        }
        _ => {
            let causes = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
            causes.last().unwrap_or(error).to_string()
        }
    }
}
