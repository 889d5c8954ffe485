//! Does client traffic reach the ports, and if not, whose fault is it? `docs/data-path.md` tells how.
//!
//! `engine` decides what to probe when, `examine` gathers evidence about one port, and `judge` weighs it.

mod engine;
mod examine;
mod judge;
mod node;
mod probe;
mod report;

use std::sync::Arc;

pub use report::*;
use tokio::sync::{oneshot, watch};

use crate::rules::Rules;
use crate::worker::Worker;

/// Reports on the ports until the sender of `inputs` is dropped, then removes what it added to the node.
pub async fn run(
    inputs: watch::Receiver<Inputs>,
    memory: Memory,
    rules: Worker<Rules>,
    reports: watch::Sender<Option<Arc<Report>>>,
) {
    // Route netlink waits on a kernel-wide lock, and a probe crosses the whole rule set within `write`.
    // Neither may delay an answer to the load balancer, so this has a thread of its own.
    let (running, finished) = oneshot::channel::<()>();
    let spawned = std::thread::Builder::new().name("datapath".into()).spawn(move || {
        let _running = running;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build();
        let result = runtime.and_then(|runtime| {
            tokio::task::LocalSet::new().block_on(&runtime, engine::run(inputs, memory, rules, reports))
        });
        result.unwrap_or_else(|error| tracing::error!("cannot probe ports: {error}"));
    });
    match spawned {
        Ok(_) => drop(finished.await),
        Err(error) => tracing::error!("cannot start the thread that probes ports: {error}"),
    }
}
