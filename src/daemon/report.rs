//! The engine's state as a `Status`.

use std::time::Duration;

use super::Engine;
use super::node::Node;
use crate::boot::events::Outage;
use crate::boot::facts;
use crate::clients::{ClientTable, Sender};
use crate::datapath::{PortState, Report};
use crate::health::catalogue::checks::{OK, SHARED_FAILURE, STARTING};
use crate::health::{Observation, Outcome};
use crate::status::{Boot, Cause, Check, Checker, Counts, Drain, LastCheck, Peers, Port, Status};
use crate::time::{Uptime, uptime, wall_clock};

const RECENT: Duration = Duration::from_secs(24 * 3600);
const FACTS_PATIENCE: Duration = Duration::from_secs(2);

fn seconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e6
}

/// Without the ports and the changes.
pub fn status(engine: &Engine) -> Status {
    engine.evaluate();
    let (node, clients, now) = (engine.node.borrow(), engine.cache.clients.borrow(), uptime());
    let (history, ago) = (&node.state.history, |at: Uptime| seconds(now.saturating_sub(at)));
    let (boot, report) = (history.current(), engine.context.latest_report());
    let (known, asked, answering) = node.panel.counts();
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        ready: node.published.cause.is_none(),
        reason: node.published.cause.as_ref().map_or(OK, |cause| cause.observation.reason),
        since: wall_clock(node.published.since),
        for_seconds: ago(node.published.since),
        cause: node.published.cause.clone().map(|crate::health::Cause { check, observation }| Cause {
            check,
            code: observation.reason,
            meaning: observation.reason.meaning.into(),
            evidence: observation.evidence,
            guess: observation.guess,
            advice: observation.reason.advice.into(),
        }),
        checks: checks(&node, report.as_deref(), now),
        ports: Vec::new(),
        outside_probe: report.map(|report| report.outside_probe.clone()),
        peers: Peers { enabled: node.config.peers.is_some(), known, asked, answering },
        last_check: clients.last_check.map(|(who, at)| LastCheck {
            from: who.from,
            at: wall_clock(at),
            seconds_ago: ago(at),
        }),
        checkers: checkers(&clients, node.config.lb_fall, now),
        lb_problems: node.own.lb_problems.clone(),
        drain: drain(&node, now),
        outages: recent_outages(&node),
        changes: Vec::new(),
        last_good: node.state.last_good.as_ref().map(|good| good.since),
        config_error: node.own.config_error.clone(),
        state_problem: node.own.state_problem(),
        boot: Boot {
            id: boot.id.clone(),
            started_at: wall_clock(boot.origin),
            milestones: boot.milestones.clone(),
            overdue: !boot.has_been_ready() && boot.age(now) > node.config.recovery_deadline,
            looping: history.is_looping(now),
            unclean: history.unclean_boots,
        },
        counts: Counts { lb_passed: clients.passed, lb_refused: clients.refused, ..node.published.counts.clone() },
    }
}

pub async fn full_status(engine: &Engine) -> Status {
    let compare = {
        let node = engine.node.borrow();
        !node.published.healthy && node.state.last_good.is_some()
    };
    let present = if compare { tokio::time::timeout(FACTS_PATIENCE, engine.facts()).await.ok() } else { None };
    let mut status = status(engine);
    if let (Some(present), Some(good)) = (present, &engine.node.borrow().state.last_good) {
        let suspects = status.checks.iter().filter(|check| check.blocking && !check.folded);
        let suspicion: String = suspects.map(|check| format!("{} {} ", check.name, check.evidence)).collect();
        status.changes = facts::compare(&good.facts, &present, &suspicion);
    }
    if let Some(report) = engine.context.latest_report() {
        let port = |port: u16, address, configured: bool, state: &PortState| Port {
            port,
            address,
            configured,
            server: state.server.to_string(),
            state: state.observation.outcome.into(),
            reason: state.observation.reason,
            evidence: state.observation.evidence.clone(),
            success_ratio: success_ratio(&state.observation),
            latency_seconds: state.latency.map(seconds),
        };
        let others =
            report.discovered.iter().filter(|(number, _)| report.configured.keys().all(|spec| spec.port != **number));
        status.ports.extend(report.configured.iter().map(|(spec, state)| port(spec.port, spec.address, true, state)));
        status.ports.extend(others.map(|(number, state)| port(*number, None, false, state)));
    }
    status
}

/// The full status after a refresh. A check shows its new result at once, unless it keeps the node out.
pub async fn fresh_status(engine: &Engine) -> Status {
    engine.refresh().await;
    let mut status = full_status(engine).await;
    for (check, stats) in status.checks.iter_mut().zip(engine.node.borrow().stats.values()) {
        if let Some(seen) = stats.latest.clone()
            && matches!(seen.outcome, Outcome::Pass | Outcome::Warn | Outcome::Fail)
            && !check.blocking
            && (seen.passed() || check.reason != SHARED_FAILURE)
        {
            (check.state, check.reason) = (seen.outcome.into(), seen.reason);
            (check.evidence, check.guess) = (seen.evidence, seen.guess);
        }
    }
    status
}

fn success_ratio(seen: &Observation) -> Option<f64> {
    seen.share.filter(|_| !seen.certain).map(|share| f64::from(share.estimate) / 100.0)
}

fn checks(node: &Node, report: Option<&Report>, now: Uptime) -> Vec<Check> {
    let port = |name: &str| report?.checks.get(name);
    let standings = node.health.judge(now).checks.into_iter().zip(node.stats.values());
    standings
        .map(|(check, stats)| Check {
            name: check.name.into(),
            role: check.role,
            state: check.state,
            reason: check.observation.reason,
            evidence: check.observation.evidence.clone(),
            guess: check.observation.guess.clone(),
            peers: check.peers.map(Into::into),
            success_ratio: port(check.name).and(stats.latest.as_ref()).and_then(success_ratio),
            latency_seconds: port(check.name).and_then(|state| state.latency).map(seconds),
            for_seconds: seconds(now.saturating_sub(check.since)),
            blocking: check.blocking,
            folded: check.folded,
            muted: check.muted,
            muted_seconds: node.state.mutes.get(check.name).map(|expiry| seconds(expiry.remaining(now))),
            failures: stats.failures,
            duration_seconds: seconds(stats.took),
            last_run: stats.last_run.map(wall_clock),
        })
        .collect()
}

fn recent_outages(node: &Node) -> Vec<Outage> {
    // While a reload or a restart waits for its first results, checks are held and not refused.
    let mut outages = node.state.events.outages(STARTING.code);
    let now = jiff::Timestamp::now();
    outages.retain(|it| now.duration_since(it.at).as_secs_f64() - it.seconds < RECENT.as_secs_f64());
    outages
}

/// Those that a drain waits for.
fn checkers(clients: &ClientTable, fall: u32, now: Uptime) -> Vec<Checker> {
    let checker = |Sender { client, interval, refusals, turned_away }| Checker {
        from: client.who.from,
        to: client.who.to,
        asks: client.ask.to_string(),
        last_seconds_ago: seconds(now.saturating_sub(client.last)),
        interval_seconds: interval.map(seconds),
        refusals,
        turned_away,
    };
    clients.senders(fall, now).into_iter().map(checker).collect()
}

fn drain(node: &Node, now: Uptime) -> Option<Drain> {
    let (ordered, (code, noticed)) = (node.state.drains.longest(), node.published.drained?);
    let annotated = || node.state.node_orders.as_ref()?.drain.clone();
    Some(Drain {
        code,
        reason: ordered.map_or_else(annotated, |drain| drain.reason.clone()),
        since: ordered.map_or(noticed, |drain| drain.since),
        remaining_seconds: ordered.and_then(|drain| drain.expiry).map(|expiry| seconds(expiry.remaining(now))),
        until_reboot: ordered.is_some_and(|drain| drain.until_reboot),
        refusals_needed: node.config.lb_fall,
        timeout_seconds: seconds(node.config.drain_timeout),
    })
}
