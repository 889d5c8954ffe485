//! The `port/N` and `nodeports` checks: the data path's finding and, given a path, a whole HTTP exchange.

use std::cell::RefCell;
use std::time::Duration;

use super::Context;
use super::http::Client;
use super::runner::Emit;
use crate::config::CheckConfig;
use crate::datapath::{Path, PortState, Server};
use crate::health::catalogue::checks::{BAD_BODY, BAD_STATUS};
use crate::health::{Observation, Outcome, Share};
use crate::time::{Uptime, ticks, uptime};

/// One lost packet must not change the answer.
const FAILED_EXCHANGES: u32 = 2;
/// Where each exchange may meet another pod, a few failures in a row are chance.
const FAILED_SHARED_EXCHANGES: u32 = 5;
/// A peer counts as better only if none of its exchanges has failed for this long.
const STEADY_AFTER: Duration = Duration::from_secs(20);

/// Calls `each` with the check's finding in the latest report and in every later one.
async fn follow(name: &str, context: &Context, each: impl Fn(&PortState)) {
    let mut reports = context.reports.clone();
    reports.mark_changed();
    while reports.changed().await.is_ok() {
        let latest = reports.borrow_and_update().clone();
        latest.as_ref().and_then(|report| report.checks.get(name)).inspect(|state| each(state));
    }
}

/// A request can be made to the port, and a failure of that says something new.
fn is_reachable(state: &PortState) -> bool {
    state.observation.works() && state.path != Path::Nowhere
}

/// The recent HTTP exchanges with one port.
#[derive(Default)]
struct Exchanges {
    /// The result that stands, and how long it took.
    confirmed: Option<(Observation, Duration)>,
    /// How many have failed in a row, and when the first of those began.
    streak: Option<(u32, Uptime)>,
    failed_at: Option<Uptime>,
}

impl Exchanges {
    fn add(&mut self, seen: Observation, port: &PortState, started: Uptime) {
        let took = uptime() - started;
        if seen.passed() {
            (self.confirmed, self.streak) = (Some((seen, took)), None);
            return;
        }
        let (failures, onset) = self.streak.map_or((1, started), |(failures, onset)| (failures + 1, onset));
        (self.streak, self.failed_at) = (Some((failures, onset)), Some(started));
        let is_shared = seen.outcome == Outcome::Warn && (port.server.is_balanced() || seen.reason == BAD_STATUS);
        if failures >= if is_shared && self.confirmed.is_some() { FAILED_SHARED_EXCHANGES } else { FAILED_EXCHANGES } {
            let (share, pods) = (Share { onset, ..Share::exactly(0, started) }, port.server.backends().len());
            self.confirmed = Some((seen.with_share(if port.is_pinned { share.of_one_pod(pods) } else { share }), took));
        }
    }

    /// The check's result. None while that hangs on the first exchange.
    fn result(&self, port: &PortState) -> Option<(Observation, Duration)> {
        let is_steady = self.failed_at.is_none_or(|at| uptime() >= at + STEADY_AFTER);
        let share = port.observation.share.map(|share| Share { steady: share.steady && is_steady, ..share });
        let probed = (Observation { share, ..port.observation.clone() }, port.latency.unwrap_or_default());
        match &self.confirmed {
            _ if !is_reachable(port) => Some(probed),
            Some((seen, _)) if !seen.passed() => self.confirmed.clone(),
            _ if !port.observation.passed() => Some(probed),
            confirmed => confirmed.clone().map(|(seen, took)| (Observation { share, ..seen }, took)),
        }
    }
}

pub async fn run(name: &str, client: Option<Client>, check: &CheckConfig, context: &Context, emit: Emit<'_>) {
    let Some(mut client) = client else {
        return follow(name, context, |state| emit(state.observation.clone(), state.latency.unwrap_or_default())).await;
    };
    let exchanges = RefCell::new(Exchanges::default());
    let report =
        |port: &PortState| exchanges.borrow().result(port).into_iter().for_each(|(seen, took)| emit(seen, took));
    // Apart from the reports, so that a hung exchange does not delay them.
    let ask = async {
        let mut ticks = ticks(check.interval, Duration::ZERO);
        loop {
            let (latest, started) = (context.report().await, uptime());
            if let Some(port) = latest.checks.get(name).filter(|port| is_reachable(port)) {
                client.go_by(port.path);
                let seen = exchange(&client, &port.server, check.timeout, context).await;
                // While the probes lose some connections, only an answer of the server's is news.
                if seen.passed() || port.observation.passed() || [BAD_STATUS, BAD_BODY].contains(&seen.reason) {
                    exchanges.borrow_mut().add(seen, port, started);
                }
                context.report().await.checks.get(name).inspect(|port| report(port));
            } else {
                exchanges.replace_with(|old| Exchanges { failed_at: old.failed_at, ..Exchanges::default() });
            }
            ticks.tick().await;
        }
    };
    tokio::join!(follow(name, context, report), ask);
}

async fn exchange(client: &Client, server: &Server, timeout: Duration, context: &Context) -> Observation {
    let reply = client.get(timeout, context).await;
    // An ingress that says 404 for a host it does not know is working.
    let mut seen = reply.as_ref().map_or_else(Clone::clone, |reply| client.judge(reply, 200..500));
    let behind_the_ingress = seen.reason == BAD_STATUS
        && client.target.expect.status.is_empty()
        && reply.is_ok_and(|reply| matches!(reply.status, 502..=504));
    // Every node shares those pods, so only peers that do better show that the fault is this node's.
    if seen.outcome == Outcome::Fail && (behind_the_ingress || matches!(server, Server::Service { local: false, .. })) {
        seen.outcome = Outcome::Warn;
        return seen.with_guess("the fault is in pods that every node shares");
    }
    seen
}
