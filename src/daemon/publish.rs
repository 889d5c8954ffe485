//! Puts drains over the verdict, and makes its changes known: in the answers, the log and the history.

use jiff::Timestamp;

use super::node::Node;
use crate::boot::history::READY;
use crate::checks::Context;
use crate::health::catalogue::checks::STARTING;
use crate::health::catalogue::node::{DRAINED, NODE_INELIGIBLE, SHUTTING_DOWN};
use crate::health::{Cause, Observation, Standing, State as CheckState, names};
use crate::serve::{ResponseCache, ResponseTable};
use crate::systemd::notify;
use crate::time::Uptime;

impl Node {
    pub(super) fn drain(&self, context: &Context, now: Uptime) -> Option<Observation> {
        if let Some(drain) = self.state.drains.longest() {
            let (since, end) = (drain.since.strftime("%F %T UTC"), self.state.drains.describe(now));
            return Some(Observation::fail(DRAINED, format!("drained at {since}; it stays out {end}")));
        }
        if self.shutting_down {
            return Some(Observation::fail(SHUTTING_DOWN, "logind has announced a shutdown"));
        }
        let heeded = self.config.checks.contains_key(names::SERVICE_PROXY)
            && !self.state.mutes.contains_key(names::SERVICE_PROXY);
        (heeded && context.ineligible.get())
            .then(|| Observation::fail(NODE_INELIGIBLE, "kube-proxy's /healthz says nodeEligible: false"))
    }

    /// Returns whether any answer has changed.
    pub(super) fn publish(&mut self, drain: Option<Observation>, cache: &ResponseCache, now: Uptime) -> bool {
        let verdict = self.health.judge(now);
        let boot = self.state.history.current_mut();
        let mut changed = std::mem::take(&mut self.republish);
        for (check, stats) in verdict.checks.iter().zip(self.stats.values_mut()) {
            let shown = (check.state, check.observation.reason, check.blocking, check.muted);
            let before = stats.shown.replace(shown);
            if before != Some(shown) {
                changed = true;
                if before.is_none_or(|before| (before.0, before.1) != (shown.0, shown.1)) {
                    log_check(check, before.is_some_and(|before| before.0 != CheckState::Pending));
                }
            }
            match check.name {
                _ if check.state != CheckState::Pass => {}
                names::RUNTIME | names::KUBELET | names::INGRESS => boot.reach(check.name, now),
                names::SERVICE_PROXY => boot.reach("rules-synced", now),
                _ => {}
            }
        }
        if verdict.cause.is_none() {
            boot.reach(READY, now);
        } else if self.healthy {
            self.ejections.extend(verdict.cause.iter().filter_map(|cause| Some((now, cause.check.clone()?))));
        }
        self.healthy = verdict.cause.is_none();

        let drain_reason = drain.as_ref().map(|drain| drain.reason);
        self.drained =
            drain_reason.map(|reason| (reason, self.drained.map_or_else(Timestamp::now, |(_, since)| since)));
        let cause = drain.map(|observation| Cause { check: None, observation }).or_else(|| verdict.cause.clone());
        let reason = |cause: &Option<Cause>| cause.as_ref().map(|cause| cause.observation.reason);
        if reason(&cause) != reason(&self.cause) {
            changed = true;
            if cause.is_none() != self.cause.is_none() {
                self.since = now;
                *if cause.is_none() { &mut self.counts.to_ready } else { &mut self.counts.to_not_ready } += 1;
            }
            if reason(&cause) != Some(STARTING) {
                boot.record(cause.as_ref(), now, Timestamp::now());
                announce(cause.as_ref());
            }
        }
        self.cause = cause;
        if changed {
            cache.answers.replace(ResponseTable::new(
                &verdict,
                drain_reason,
                &self.config.aliases,
                boot.has_been_ready(),
            ));
        }
        changed
    }
}

fn log_check(check: &Standing<'_>, had_a_result: bool) {
    let (name, Observation { reason, evidence, .. }) = (check.name, &*check.observation);
    match check.state {
        CheckState::Pending => {}
        CheckState::Pass if name == names::NODEGATE && !had_a_result => {}
        CheckState::Pass => tracing::info!("{name} passes: {evidence}"),
        CheckState::Absent => tracing::info!("{name} not found: {evidence}"),
        CheckState::Unknown => tracing::info!("{name} is unknown ({reason}): {evidence}"),
        CheckState::Warn => tracing::warn!("{name} warns ({reason}): {evidence}"),
        CheckState::Fail => tracing::warn!("{name} fails ({reason}): {evidence}"),
    }
}

fn announce(cause: Option<&Cause>) {
    match cause {
        None => {
            tracing::info!("ready");
            notify::status("ready");
        }
        Some(Cause { check, observation }) => {
            let line = format!(
                "not ready: {}{}",
                check.as_ref().map(|name| format!("{name}: ")).unwrap_or_default(),
                observation.reason
            );
            tracing::warn!("{line}: {}", observation.evidence);
            notify::status(&line);
        }
    }
}
