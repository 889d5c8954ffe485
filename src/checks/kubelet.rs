//! The `kubelet` check: its health port or, where that is off, its API port or its unit.

use std::time::Duration;

use super::http::Client;
use super::{Context, unit};
use crate::health::catalogue::checks::{KUBELET_DOWN, REFUSED, SELF_LOOP, UNREACHABLE};
use crate::health::{Observation, Outcome};
use crate::well_known::{KUBELET_API_PORT as API_PORT, KUBELET_HEALTH_PORT as HEALTH_PORT};

pub enum Kubelet {
    Url(Box<Client>),
    Unit(String),
    Discovered,
}

impl Kubelet {
    pub async fn observe(&self, timeout: Duration, context: &Context) -> Observation {
        match self {
            Self::Url(client) => blame(client.observe(timeout, context).await),
            Self::Unit(name) => unit::named(name, KUBELET_DOWN, &context.bus).await,
            Self::Discovered => discover(timeout, context).await,
        }
    }
}

fn blame(seen: Observation) -> Observation {
    if seen.outcome == Outcome::Fail && seen.reason != SELF_LOOP {
        Observation { reason: KUBELET_DOWN, ..seen }
    } else {
        seen
    }
}

async fn discover(timeout: Duration, context: &Context) -> Observation {
    let health = Client::loopback(HEALTH_PORT, "/healthz").observe(timeout, context).await;
    if ![REFUSED, UNREACHABLE].contains(&health.reason) {
        return blame(health);
    }
    // A connection to this port would put a TLS error in the kubelet's log each time.
    if context.has_listener(API_PORT).await {
        return Observation::pass(format!("port {API_PORT} is open, and the health port is off"));
    }
    let mut seen = unit::discover(unit::KUBELET_UNITS, KUBELET_DOWN, true, &context.bus).await;
    let closed = format!("nothing listens on port {HEALTH_PORT} or {API_PORT}");
    match seen.outcome {
        Outcome::Pass => {}
        // Two closed ports are evidence enough that a kubelet is not running here.
        Outcome::Unknown => seen = Observation::absent(closed),
        _ if context.bus.expected() => seen.evidence = format!("{closed}; {}", seen.evidence),
        _ => seen.evidence = closed,
    }
    seen
}
