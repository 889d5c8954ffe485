//! Makes changes of the verdict and of the checks known: in the log, the events, the counts and to systemd.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::boot::State;
use crate::boot::events::{Event, Kind};
use crate::boot::history::READY;
use crate::health::catalogue::checks::{OK, STARTING};
use crate::health::{Cause, Observation, Reason, Standing, State as CheckState, Verdict, names};
use crate::status::Counts;
use crate::systemd::notify;
use crate::time::Uptime;

/// What was last made known.
pub struct Published {
    /// Why the node is out, a drain included, and since when it has been in or out.
    pub cause: Option<Cause>,
    pub since: Uptime,
    /// The checks have no objection.
    pub healthy: bool,
    pub drained: Option<(Reason, Timestamp)>,
    pub counts: Counts,
    /// By check: its state and reason, and whether it is blocking, muted and working.
    checks: BTreeMap<String, (CheckState, Reason, bool, bool, bool)>,
    at: Uptime,
}

impl Published {
    pub fn new(now: Uptime) -> Self {
        let cause = Some(Cause { check: None, observation: Observation::unknown(STARTING, "no result yet") });
        Self {
            cause,
            since: now,
            healthy: false,
            drained: None,
            counts: Counts::default(),
            checks: BTreeMap::new(),
            at: now,
        }
    }

    pub fn keep_checks(&mut self, keep: impl Fn(&str) -> bool) {
        self.checks.retain(|name, _| keep(name));
    }

    /// Returns whether any answer has changed.
    pub fn update(
        &mut self,
        verdict: &Verdict<'_>,
        drain: Option<Observation>,
        state: &mut State,
        now: Uptime,
    ) -> bool {
        let mut changed = false;
        for check in &verdict.checks {
            let shown = (check.state, check.observation.reason, check.blocking, check.muted, check.works);
            let before = self.checks.get(check.name).copied();
            if before != Some(shown) {
                self.checks.insert(check.name.into(), shown);
                changed = true;
                if before.is_none_or(|before| (before.0, before.1) != (shown.0, shown.1)) {
                    log_check(check, before.is_some_and(|before| before.0 != CheckState::Pending));
                    record_check(state, check, before.map(|before| before.0), now);
                }
            }
            let boot = state.history.current_mut();
            match check.name {
                _ if check.state != CheckState::Pass => {}
                names::RUNTIME | names::KUBELET | names::INGRESS => boot.reach(check.name, now),
                names::SERVICE_PROXY => boot.reach("rules-synced", now),
                _ => {}
            }
        }
        if verdict.cause.is_none() {
            state.history.current_mut().reach(READY, now);
        }
        self.healthy = verdict.cause.is_none();

        let drain_reason = drain.as_ref().map(|drain| drain.reason);
        self.drained =
            drain_reason.map(|reason| (reason, self.drained.map_or_else(Timestamp::now, |(_, since)| since)));
        let cause = drain.map(|observation| Cause { check: None, observation }).or_else(|| verdict.cause.clone());
        let reason = |cause: &Option<Cause>| cause.as_ref().map(|cause| cause.observation.reason);
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.at, now));
        if let Some(reason) = reason(&self.cause) {
            *self.counts.out_seconds.entry(reason.code.into()).or_default() += elapsed.as_secs_f64();
        }
        record_verdict(state, cause.as_ref(), now);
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
    let Observation { reason, evidence, .. } = &*check.observation;
    let is_news = match state.events.latest_of_check(&state.history.current().id, check.name) {
        Some(last) => last.reason != reason.code || last.state != Some(check.state),
        None => {
            matches!(check.state, CheckState::Warn | CheckState::Fail)
                || matches!(before, Some(CheckState::Pass | CheckState::Warn | CheckState::Fail))
        }
    };
    if is_news && check.state != CheckState::Pending {
        let (reason, evidence) = (reason.code.into(), evidence.clone());
        let event = Event { kind: Kind::Check, check: Some(check.name.into()), reason, evidence, ..Event::default() };
        state.record(at, Event { state: Some(check.state), ..event });
    }
}

fn log_check(check: &Standing<'_>, had_a_result: bool) {
    let (name, Observation { reason, evidence, .. }) = (check.name, &*check.observation);
    let line = check.state.sentence(name, reason.code, evidence);
    match check.state {
        CheckState::Pending => {}
        // A check that does not apply to this node is no news.
        CheckState::Absent if !had_a_result => {}
        CheckState::Pass if name == names::NODEGATE && !had_a_result => {}
        CheckState::Warn | CheckState::Fail => tracing::warn!(check = %name, %reason, "{line}"),
        _ => tracing::info!(check = %name, %reason, "{line}"),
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
