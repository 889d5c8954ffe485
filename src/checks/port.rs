//! The `port/N` and `nodeports` checks: the data path's finding and, given a path, a whole HTTP exchange.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use super::Context;
use super::http::Client;
use super::runner::Emit;
use crate::config::CheckConfig;
use crate::datapath::{Path, PortState, Report, Server};
use crate::health::catalogue::checks::BAD_STATUS;
use crate::health::{Observation, Outcome, Share};
use crate::time::{Uptime, ticks, uptime};

/// One lost packet must not change the answer.
const FAILED_EXCHANGES: u32 = 2;
/// Where each exchange may meet another pod, a few failures in a row are chance.
const FAILED_SHARED_EXCHANGES: u32 = 5;
/// A peer counts as better only if none of its exchanges has failed for this long.
const STEADY_AFTER: Duration = Duration::from_secs(20);

/// Calls `each` with the check's finding in the latest report and in every later one.
pub async fn follow(name: &str, context: &Context, each: impl Fn(&PortState)) {
    let mut reports = context.reports.clone();
    reports.mark_changed();
    while reports.changed().await.is_ok() {
        let latest = reports.borrow_and_update().clone();
        latest.as_ref().and_then(|report| report.checks.get(name)).inspect(|state| each(state));
    }
}

/// The state of a port that a request could be made to.
fn reachable<'a>(name: &str, report: &'a Report) -> Option<&'a PortState> {
    report.checks.get(name).filter(|state| state.observation.passed() && state.path != Path::Nowhere)
}

pub async fn run(name: &str, client: Option<Client>, check: &CheckConfig, context: &Context, emit: Emit<'_>) {
    let Some(mut client) = client else {
        return follow(name, context, |state| emit(state.observation.clone(), state.latency.unwrap_or_default())).await;
    };
    let (exchanged, failed_at) = (RefCell::new(None::<(Observation, Duration)>), Cell::new(None::<Uptime>));
    let combine = |state: &PortState| match &*exchanged.borrow() {
        _ if !state.observation.passed() || state.path == Path::Nowhere => {
            emit(state.observation.clone(), state.latency.unwrap_or_default())
        }
        Some((seen, took)) if seen.passed() => {
            let is_steady = failed_at.get().is_none_or(|at| uptime() >= at + STEADY_AFTER);
            let share = state.observation.share.map(|share| Share { steady: share.steady && is_steady, ..share });
            emit(Observation { share, ..seen.clone() }, *took)
        }
        Some((seen, took)) => emit(seen.clone(), *took),
        None => {}
    };
    // Apart from the reports, so that a hung exchange does not delay them.
    let exchanges = async {
        let (mut ticks, mut failures, mut onset) = (ticks(check.interval, Duration::ZERO), 0, Uptime::ZERO);
        loop {
            let (report, started) = (context.report().await, uptime());
            if let Some(state) = reachable(name, &report) {
                client.go_by(state.path);
                let mut seen = exchange(&client, &state.server, check.timeout, context).await;
                (failures, onset) = if seen.passed() {
                    (0, onset)
                } else {
                    (failures + 1, if failures == 0 { started } else { onset })
                };
                if failures > 0 {
                    failed_at.set(Some(started));
                    let (share, pods) = (Share { onset, ..Share::exactly(0, started) }, state.server.backends().len());
                    seen = seen.with_share(if state.is_pinned { share.of_one_pod(pods) } else { share });
                }
                let is_new = exchanged.borrow().is_none() && failures >= FAILED_EXCHANGES;
                let meets_other_pods = state.server.is_balanced() || seen.reason == BAD_STATUS;
                let needed = if seen.outcome == Outcome::Warn && meets_other_pods {
                    FAILED_SHARED_EXCHANGES
                } else {
                    FAILED_EXCHANGES
                };
                if failures == 0 || failures >= needed || is_new {
                    exchanged.replace(Some((seen, uptime() - started)));
                    context.report().await.checks.get(name).inspect(|state| combine(state));
                }
            } else {
                (failures, _) = (0, exchanged.take());
            }
            ticks.tick().await;
        }
    };
    tokio::join!(follow(name, context, combine), exchanges);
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
