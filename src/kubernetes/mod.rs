//! The `node-watch` check: follows this node's own Node object, read-only, and passes on what it orders.

mod api;
mod node;

use std::cell::RefCell;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

use crate::boot::NodeOrders;
use crate::checks::Context;
use crate::config::NodeWatch;
use crate::health::Observation;
use crate::health::catalogue::node::{ANNOTATION_INVALID, NODE_UNREADABLE};
use api::Api;
use node::{MUTE, Node};

const LONGEST_WATCH: Duration = Duration::from_secs(600);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// Well below the 30 s of notice that a spot machine may get.
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

/// Between half of `longest` and all of it, so that a fleet does not come back at one moment.
fn jitter(longest: Duration) -> Duration {
    longest / 2 + longest * (crate::random::number() % 1000) as u32 / 2000
}

/// Never ends. Whatever goes wrong only warns, and the last orders stand.
///
/// `take` gets each state of the Node that is read, or None if there is no such Node. `unknown_mutes` gives the names
/// in its annotation that are no checks.
pub async fn watch(
    settings: &NodeWatch,
    interval: Duration,
    context: &Context,
    take: impl Fn(Option<NodeOrders>),
    unknown_mutes: impl Fn() -> Vec<String>,
    emit: impl Fn(Observation),
) {
    let (name, latest) = (&settings.node, RefCell::new(None));
    let report = || {
        let unknown = unknown_mutes();
        match latest.borrow().clone() {
            Some(Err(why)) => emit(Observation::warn(NODE_UNREADABLE, format!("cannot watch the Node {name}: {why}"))),
            Some(Ok(())) if !unknown.is_empty() => {
                let evidence = format!("{MUTE} names checks that this node lacks: {}", crate::text::some_of(&unknown));
                emit(Observation::warn(ANNOTATION_INVALID, evidence));
            }
            Some(Ok(())) => {
                emit(Observation::pass(format!("the Node {name} is watched at {}", settings.server.address)))
            }
            None => {}
        }
    };
    let changed = |node: Option<Node>| {
        latest.replace(Some(node.as_ref().map(drop).ok_or("the API server has no such Node".to_owned())));
        take(node.map(|node| node.orders()));
        report();
    };
    let follow = async {
        let mut pause = FIRST_PAUSE;
        loop {
            let began = Instant::now();
            if let Err(error) = Box::pin(list_and_watch(settings, context, changed)).await {
                latest.replace(Some(Err(format!("{error:#}"))));
                report();
            }
            // Only a watch that held counts as a success, so that a server that hangs up at once is not hammered.
            if began.elapsed() > LONGEST_PAUSE {
                pause = FIRST_PAUSE;
            }
            sleep(jitter(pause)).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    };
    let repeat = async {
        loop {
            sleep(interval).await;
            report();
        }
    };
    tokio::join!(follow, repeat);
}

async fn list_and_watch(settings: &NodeWatch, context: &Context, changed: impl Fn(Option<Node>)) -> Result<()> {
    let owned = settings.clone();
    let api = tokio::task::spawn_blocking(move || Api::new(&owned)).await??;
    let (node, version) = api.list(&settings.node, context).await?;
    changed(node);
    api.watch(&settings.node, &version, jitter(LONGEST_WATCH), context, changed).await
}
