//! The `port/N` check: the data path's finding and, given a path, a whole HTTP exchange.

use std::cell::RefCell;
use std::time::Duration;

use super::Context;
use super::http::Client;
use super::runner::{Emit, ticks};
use crate::config::CheckConfig;
use crate::datapath::{PortState, Report, Server};
use crate::health::catalogue::checks::BAD_STATUS;
use crate::health::catalogue::datapath::PORT_UNPROVEN;
use crate::health::{Observation, Outcome};

/// One lost packet must not change the answer.
const FAILED_EXCHANGES: u32 = 2;

/// The worst of the entries of `ports` that have this number.
fn worst(report: &Report, port: u16) -> Option<&PortState> {
    let order = [Outcome::Fail, Outcome::Warn, Outcome::Unknown, Outcome::Absent, Outcome::Pass];
    let states = report.configured.iter().filter(|(spec, _)| spec.port == port).map(|(_, state)| state);
    let worst = states.min_by_key(|state| order.iter().position(|outcome| *outcome == state.observation.outcome));
    worst.filter(|state| state.observation.reason != PORT_UNPROVEN)
}

/// Calls `each` for the latest report and every later one.
pub async fn follow(context: &Context, each: impl Fn(&Report)) {
    let mut reports = context.reports.clone();
    reports.mark_changed();
    while reports.changed().await.is_ok() {
        let latest = reports.borrow_and_update().clone();
        latest.inspect(|report| each(report));
    }
}

pub async fn run(port: u16, client: Option<Client>, check: &CheckConfig, context: &Context, emit: Emit<'_>) {
    let has_exchange = client.is_some();
    let exchanged: RefCell<Option<Observation>> = RefCell::new(None);
    let combine = |report: &Report| {
        let Some(PortState { observation: path, exchange_at, .. }) = worst(report, port) else { return };
        match &*exchanged.borrow() {
            _ if !has_exchange || !path.passed() || exchange_at.is_none() => emit(path.clone(), report.took),
            Some(exchange) => emit(exchange.clone(), report.took),
            None => {}
        }
    };
    // Apart from the reports, so that a hung exchange does not delay them.
    let exchanges = async {
        let Some(mut client) = client else { return };
        let (mut ticks, mut failures) = (ticks(check.interval, Duration::ZERO), 0);
        loop {
            let report = context.report().await;
            match worst(&report, port)
                .filter(|state| state.observation.passed())
                .and_then(|it| Some((it, it.exchange_at?)))
            {
                Some((state, address)) => {
                    client.target.address = address.into();
                    let seen = exchange(&client, &state.server, check.timeout, context).await;
                    failures = if seen.passed() { 0 } else { failures + 1 };
                    if failures == 0 || failures >= FAILED_EXCHANGES {
                        exchanged.replace(Some(seen));
                        combine(&*context.report().await);
                    }
                }
                None => drop(exchanged.take()),
            }
            ticks.tick().await;
        }
    };
    tokio::join!(follow(context, combine), exchanges);
}

async fn exchange(client: &Client, server: &Server, timeout: Duration, context: &Context) -> Observation {
    let reply = client.get(timeout, context).await;
    // An ingress that says 404 for a host it does not know is working.
    let mut seen = reply.as_ref().map_or_else(Clone::clone, |reply| client.judge(reply, 200..500));
    let behind_the_ingress = seen.reason == BAD_STATUS
        && client.target.expect.status.is_empty()
        && reply.is_ok_and(|reply| matches!(reply.status, 502..=504));
    // Every node shares those pods, so every node would leave the pool together.
    if seen.outcome == Outcome::Fail && (behind_the_ingress || matches!(server, Server::Service { local: false, .. })) {
        seen.outcome = Outcome::Warn;
        return seen.with_guess("the fault is in pods that every node shares");
    }
    seen
}
