//! Follows DNS names by their TTL. A name that stops resolving keeps its last answer.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, Semaphore};
use tokio_util::task::AbortOnDropHandle;

use crate::dns;
use crate::plan::AddressFamily;

const MIN_REFRESH: Duration = Duration::from_secs(1);
const MAX_REFRESH: Duration = Duration::from_secs(300);
const MAX_RETRY: Duration = Duration::from_secs(5);
const MAX_LOOKUPS_AT_ONCE: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub enum Resolution {
    Pending,
    Found(Vec<IpAddr>),
    Failed(String),
}

type Query = (Arc<str>, Option<AddressFamily>);

pub struct Names {
    shared: Rc<Shared>,
    followers: RefCell<HashMap<Query, Follower>>,
}

struct Shared {
    servers: RefCell<Vec<SocketAddr>>,
    lookups: Semaphore,
    changed: Rc<Notify>,
}

struct Follower {
    resolution: Rc<RefCell<Resolution>>,
    wanted: bool,
    _task: AbortOnDropHandle<()>,
}

impl Names {
    pub fn new(changed: Rc<Notify>) -> Self {
        let shared = Shared {
            servers: RefCell::default(),
            lookups: Semaphore::new(MAX_LOOKUPS_AT_ONCE),
            changed,
        };
        Self { shared: Rc::new(shared), followers: RefCell::default() }
    }

    pub fn use_servers(&self, servers: &[SocketAddr]) {
        self.shared.servers.replace(servers.to_vec());
    }

    /// What is known of a name, which is followed from now on.
    pub fn get(&self, name: &Arc<str>, family: Option<AddressFamily>) -> Resolution {
        let mut followers = self.followers.borrow_mut();
        let follower = followers.entry((name.clone(), family)).or_insert_with_key(|query| {
            let resolution = Rc::new(RefCell::new(Resolution::Pending));
            let task = tokio::task::spawn_local(follow(
                self.shared.clone(),
                query.clone(),
                resolution.clone(),
            ));
            Follower { resolution, wanted: true, _task: AbortOnDropHandle::new(task) }
        });
        follower.wanted = true;
        follower.resolution.borrow().clone()
    }

    /// Stops following the names that nobody has asked for since the last sweep.
    pub fn sweep(&self) {
        self.followers.borrow_mut().retain(|_, follower| std::mem::take(&mut follower.wanted));
    }
}

async fn follow(shared: Rc<Shared>, (name, family): Query, resolution: Rc<RefCell<Resolution>>) {
    let mut failures = 0;
    loop {
        let turn = shared.lookups.acquire().await;
        let servers = shared.servers.borrow().clone();
        let outcome = dns::resolve(&servers, &name, family).await;
        drop(turn);
        let known = resolution.borrow().clone();
        let (next, wait) = match outcome {
            Ok(answer) => {
                failures = 0;
                (Resolution::Found(answer.ips), answer.ttl.clamp(MIN_REFRESH, MAX_REFRESH))
            }
            Err(error) => {
                failures += 1;
                metrics::counter!("doorman_dns_errors_total").increment(1);
                if failures == 1 {
                    tracing::warn!("cannot resolve {name}, and will keep trying: {error}");
                }
                let kept =
                    Some(known.clone()).filter(|known| matches!(known, Resolution::Found(_)));
                (kept.unwrap_or(Resolution::Failed(error)), MAX_RETRY.min(MIN_REFRESH * failures))
            }
        };
        if next != known {
            resolution.replace(next);
            shared.changed.notify_one();
        }
        tokio::time::sleep(wait).await;
    }
}
