//! Puts drains over the verdict, and makes its changes known: in the answers, the log and the events.

use jiff::Timestamp;

use super::node::Node;
use crate::boot::State;
use crate::boot::events::{Event, Kind};
use crate::boot::history::READY;
use crate::checks::Context;
use crate::health::catalogue::checks::{OK, STARTING};
use crate::health::catalogue::node::{DRAINED, NODE_INELIGIBLE, SHUTTING_DOWN};
use crate::health::{Cause, Observation, Standing, State as CheckState, names};
use crate::serve::{ResponseCache, ResponseTable};
use crate::systemd::notify;
use crate::time::Uptime;

impl Node {
    pub(super) fn drain(&self, context: &Context, now: Uptime) -> Option<Observation> {
        if let Some(drain) = self.state.drains.longest() {
            let (since, end) = (drain.since.strftime("%F %T UTC"), self.state.drains.describe(now));
            return Some(Observation::fail(DRAINED, format!("the node was drained at {since}, and stays out {end}")));
        }
        if self.shutting_down {
            return Some(Observation::fail(SHUTTING_DOWN, "logind has announced a shutdown"));
        }
        let heeded = |check: &str| self.config.checks.contains_key(check) && !self.health.mutes.contains_key(check);
        if let Some(orders) = self.state.node_orders.as_ref().filter(|_| heeded(names::NODE_WATCH))
            && let Some(why) = orders.why_drained()
        {
            let reason = if orders.drain.is_some() { DRAINED } else { NODE_INELIGIBLE };
            return Some(Observation::fail(reason, format!("the Node {} {why}", orders.node)));
        }
        (heeded(names::SERVICE_PROXY) && context.ineligible.get()).then(|| {
            Observation::fail(
                NODE_INELIGIBLE,
                "kube-proxy reports that the Node is being deleted or scaled down (nodeEligible is false)",
            )
        })
    }

    /// Returns whether any answer has changed.
    pub(super) fn publish(&mut self, drain: Option<Observation>, cache: &ResponseCache, now: Uptime) -> bool {
        let verdict = self.health.judge(now);
        let mut changed = std::mem::take(&mut self.republish);
        for (check, stats) in verdict.checks.iter().zip(self.stats.values_mut()) {
            let shown = (check.state, check.observation.reason, check.blocking, check.muted, check.works);
            let before = stats.shown.replace(shown);
            if before != Some(shown) {
                changed = true;
                if before.is_none_or(|before| (before.0, before.1) != (shown.0, shown.1)) {
                    log_check(check, before.is_some_and(|before| before.0 != CheckState::Pending));
                    record_check(&mut self.state, check, before.map(|before| before.0), now);
                }
            }
            let boot = self.state.history.current_mut();
            match check.name {
                _ if check.state != CheckState::Pass => {}
                names::RUNTIME | names::KUBELET | names::INGRESS => boot.reach(check.name, now),
                names::SERVICE_PROXY => boot.reach("rules-synced", now),
                _ => {}
            }
        }
        if verdict.cause.is_none() {
            self.state.history.current_mut().reach(READY, now);
        }
        self.healthy = verdict.cause.is_none();

        let drain_reason = drain.as_ref().map(|drain| drain.reason);
        self.drained =
            drain_reason.map(|reason| (reason, self.drained.map_or_else(Timestamp::now, |(_, since)| since)));
        let cause = drain.map(|observation| Cause { check: None, observation }).or_else(|| verdict.cause.clone());
        let reason = |cause: &Option<Cause>| cause.as_ref().map(|cause| cause.observation.reason);
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.published_at, now));
        if let Some(reason) = reason(&self.cause) {
            *self.counts.out_seconds.entry(reason.code.into()).or_default() += elapsed.as_secs_f64();
        }
        record_verdict(&mut self.state, cause.as_ref(), now);
        if reason(&cause) != reason(&self.cause) {
            changed = true;
            if cause.is_none() != self.cause.is_none() {
                self.since = now;
                *if cause.is_none() { &mut self.counts.to_ready } else { &mut self.counts.to_not_ready } += 1;
            }
            if reason(&cause) != Some(STARTING) {
                announce(cause.as_ref());
            }
        }
        self.cause = cause;
        if changed {
            let has_been_ready = self.state.history.current().has_been_ready();
            cache.answers.replace(ResponseTable::new(&verdict, drain_reason, &self.config.aliases, has_been_ready));
        }
        changed
    }
}

/// It is compared with the last event, so a verdict that goes on over a restart stays one event.
pub(super) fn record_verdict(state: &mut State, cause: Option<&Cause>, at: Uptime) {
    let (reason, check) = cause.map_or((OK, &None), |cause| (cause.observation.reason, &cause.check));
    let last = state.events.verdicts(&state.history.current().id).next_back();
    if last.is_none_or(|last| last.reason != reason.code || last.check != *check) {
        let evidence = cause.map(|cause| cause.observation.evidence.clone()).unwrap_or_default();
        let (ready, check, reason) = (cause.is_none(), check.clone(), reason.code.into());
        state.record(at, Event { ready, check, reason, evidence, ..Event::default() });
    }
}

/// A first result that is no trouble is no news, and neither is one that an earlier process has recorded.
fn record_check(state: &mut State, check: &Standing<'_>, before: Option<CheckState>, at: Uptime) {
    let (Observation { reason, evidence, .. }, entered) = (&*check.observation, <&str>::from(check.state));
    let is_news = match state.events.latest_of_check(&state.history.current().id, check.name) {
        Some(last) => last.reason != reason.code || last.state.as_deref() != Some(entered),
        None => {
            matches!(check.state, CheckState::Warn | CheckState::Fail)
                || matches!(before, Some(CheckState::Pass | CheckState::Warn | CheckState::Fail))
        }
    };
    if is_news && check.state != CheckState::Pending {
        let (check, reason, evidence) = (Some(check.name.into()), reason.code.into(), evidence.clone());
        let event = Event { kind: Kind::Check, check, reason, evidence, ..Event::default() };
        state.record(at, Event { state: Some(entered.into()), ..event });
    }
}

fn log_check(check: &Standing<'_>, had_a_result: bool) {
    let (name, Observation { reason, evidence, .. }) = (check.name, &*check.observation);
    match check.state {
        CheckState::Pending => {}
        // A check that does not apply to this node is no news.
        CheckState::Absent if !had_a_result => {}
        CheckState::Pass if name == names::NODEGATE && !had_a_result => {}
        CheckState::Pass => tracing::info!(check = %name, %reason, "{name} passes: {evidence}"),
        CheckState::Absent => tracing::info!(check = %name, %reason, "{name} no longer applies: {evidence}"),
        CheckState::Unknown => tracing::info!(check = %name, %reason, "{name} is unknown ({reason}): {evidence}"),
        CheckState::Warn => tracing::warn!(check = %name, %reason, "{name} warns ({reason}): {evidence}"),
        CheckState::Fail => tracing::warn!(check = %name, %reason, "{name} fails ({reason}): {evidence}"),
    }
}

fn announce(cause: Option<&Cause>) {
    match cause {
        None => {
            tracing::info!(reason = %"ok", "ready");
            notify::status("ready");
        }
        Some(Cause { check, observation }) => {
            let line = format!(
                "not ready: {}{}",
                check.as_ref().map(|name| format!("{name}: ")).unwrap_or_default(),
                observation.reason
            );
            let check = check.as_deref().unwrap_or_default();
            tracing::warn!(%check, reason = %observation.reason, "{line}: {}", observation.evidence);
            notify::status(&line);
        }
    }
}
