//! Takes what the Node object orders into the state, where it outlasts a dead API server and a restart.

use std::time::Duration;

use super::Engine;
use crate::boot::NodeOrders;
use crate::boot::events::Kind;
use crate::config::NodeWatch;
use crate::health::Observation;
use crate::kubernetes;

pub async fn watch(engine: &Engine, settings: &NodeWatch, interval: Duration, emit: impl Fn(Observation)) {
    let take = |orders| take(engine, &settings.node, orders);
    kubernetes::watch(settings, interval, &engine.context, take, || unknown_mutes(engine), emit).await
}

fn take(engine: &Engine, name: &str, orders: Option<NodeOrders>) {
    let mut node = engine.node.borrow_mut();
    let old = node.state.node_orders.clone();
    // A Node that was never there has not been deleted: its name may be mistyped, or the kubelet not yet up.
    let deleted = || Some(NodeOrders { leaving: Some("has been deleted".into()), ..old.clone()? });
    let Some(new) = orders.or_else(deleted) else { return };
    let old = old.unwrap_or_default();
    let mut note = |kind, what: String| {
        tracing::info!("the Node {name} {what}");
        node.state.note(kind, "node", &format!("the Node {name} {what}"));
    };
    if new.why_drained() != old.why_drained() {
        note(Kind::Drain, new.why_drained().unwrap_or("no longer orders a drain".into()));
    }
    if new.mutes != old.mutes {
        let names = Vec::from_iter(new.mutes.iter().map(String::as_str)).join(", ");
        note(Kind::Command, if names.is_empty() { "no longer mutes a check".into() } else { format!("mutes {names}") });
    }
    node.state.node_orders = Some(new);
    drop(node);
    engine.evaluate();
}

fn unknown_mutes(engine: &Engine) -> Vec<String> {
    let node = engine.node.borrow();
    let mutes = node.state.node_orders.iter().flat_map(|orders| &orders.mutes);
    mutes.filter(|name| !node.config.checks.contains_key(*name)).cloned().collect()
}
