//! Finds each pool's members once, binding nothing.

use super::loops::OwnListeners;
use super::pools::Pools;
use super::status;
use crate::admin::status::PoolStatus;
use crate::cluster::Assignment;
use crate::discovery::Discovery;
use crate::plan::{Plan, Problem};

pub async fn survey(plan: &Plan, assignment: Assignment) -> Result<Vec<PoolStatus>, Problem> {
    if let Some(Err(problem)) = assignment.values().find(|cluster| cluster.is_err()) {
        return Err(problem.clone());
    }
    let (mut discovery, mut pools, mut own) =
        (Discovery::new(), Pools::default(), OwnListeners::default());
    discovery.follow(plan, assignment);
    pools.replan(&plan.pools);
    own.set(&plan.listeners);
    loop {
        pools.refresh(&discovery, &own);
        if pools.iter().all(|pool| pool.answered) {
            return Ok(pools.iter().map(|pool| status::of_pool(pool, &discovery)).collect());
        }
        for watch in discovery.watches() {
            let view = watch.view();
            if let Some(trouble) =
                view.trouble.as_ref().filter(|_| view.failures >= watch.link.cluster.contexts.len())
            {
                return Err(Problem::new(trouble)
                    .hint("see whether `kubectl get nodes` works with that kubeconfig"));
            }
        }
        discovery.changed.notified().await;
    }
}
