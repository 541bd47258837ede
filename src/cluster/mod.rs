//! The way to the Kubernetes API: kubeconfigs, clients, and watches that outlast trouble.

mod choice;
mod keepsake;
mod kubeconfig;
mod link;
mod node;
mod watch;

pub use choice::{Assignment, Chooser};
pub use kubeconfig::Context;
pub use link::Link;
pub use node::Node;
pub use watch::Watch;

/// A cluster, and the contexts that lead to it in order of preference.
#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    /// The same for every context of one cluster, and from one run to the next.
    pub id: String,
    pub contexts: Vec<Context>,
}

impl Cluster {
    pub fn name(&self) -> &str {
        &self.contexts[0].name
    }
}
