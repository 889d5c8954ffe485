//! One check over time: thresholds and flap damping.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::catalogue::checks::STARTING;
use super::compare::{Comparison, Ruling};
use super::{Observation, Outcome, Policy, Share};
use crate::time::Uptime;

/// A check that stays out of failure for this long has its earlier failures forgiven.
const CALM: Duration = Duration::from_secs(120);
const LONGEST_HOLD: Duration = Duration::from_secs(60);
/// Losing sight of a failing component for a moment is no recovery.
const BLIND_HOLD: Duration = Duration::from_secs(10);
/// A check is steady after this long without a failure.
pub const STEADY_AFTER: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantArray)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum State {
    Pending,
    Pass,
    Warn,
    Fail,
    Unknown,
    Absent,
}

impl State {
    /// "port/80 fails (link-down): link eth0 is down", for the log and the events.
    pub fn sentence(self, check: &str, reason: &str, evidence: &str) -> String {
        match self {
            Self::Pass => format!("{check} passes: {evidence}"),
            Self::Absent => format!("{check} no longer applies: {evidence}"),
            Self::Pending | Self::Unknown => format!("{check} is unknown ({reason}): {evidence}"),
            Self::Warn => format!("{check} warns ({reason}): {evidence}"),
            Self::Fail => format!("{check} fails ({reason}): {evidence}"),
        }
    }
}

impl From<Outcome> for State {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Pass => Self::Pass,
            Outcome::Warn => Self::Warn,
            Outcome::Fail => Self::Fail,
            Outcome::Unknown => Self::Unknown,
            Outcome::Absent => Self::Absent,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Track {
    pub state: State,
    pub since: Uptime,
    /// The latest observation that agrees with `state`.
    pub observation: Observation,
    pub heard_at: Uptime,
    /// The node was already taking traffic before this check had anything to say.
    pub(super) latecomer: bool,
    fails: u32,
    troubles: u32,
    passes: u32,
    /// While failing: when the observations stopped being failures, and how many there have been since.
    recovery: Option<(Uptime, u32)>,
    /// Falls from a working state, with no calm spell between them.
    flips: u32,
    recovered_at: Option<Uptime>,
    /// What the latest observation measured, whether or not it has changed `state`.
    pub share: Option<Share>,
    troubled_at: Option<Uptime>,
    /// While it fails: what comes of that, given the peers.
    pub(super) comparison: Option<Comparison>,
}

impl Track {
    pub(super) fn new(now: Uptime, latecomer: bool) -> Self {
        Self {
            state: State::Pending,
            since: now,
            observation: Observation::unknown(STARTING, "no result yet"),
            heard_at: now,
            latecomer,
            fails: 0,
            troubles: 0,
            passes: 0,
            recovery: None,
            flips: 0,
            recovered_at: None,
            share: None,
            troubled_at: None,
            comparison: None,
        }
    }

    /// How long a failing check must stay good: nothing the first time, then 1 s, doubling up to a minute.
    pub fn hold(&self) -> Duration {
        match self.flips {
            0 | 1 => Duration::ZERO,
            flips => LONGEST_HOLD.min(Duration::from_secs(1 << (flips - 2).min(6))),
        }
    }

    /// Failing, although its latest observations are not.
    pub fn recovering(&self) -> bool {
        self.recovery.is_some()
    }

    /// Returns whether the state or its reason changed.
    pub(super) fn observe(&mut self, seen: Observation, policy: &Policy, now: Uptime) -> bool {
        let next = State::from(seen.outcome);
        let streak = |count: u32, goes_on: bool| if goes_on { count.saturating_add(1) } else { 0 };
        self.heard_at = now;
        self.fails = streak(self.fails, next == State::Fail);
        self.troubles = streak(self.troubles, matches!(next, State::Fail | State::Warn));
        self.passes = streak(self.passes, next == State::Pass);
        self.measure(&seen, now);
        self.recovery = (self.has_fallen() && next != State::Fail && next != self.state)
            .then(|| self.recovery.map_or((now, 1), |(since, count)| (since, count.saturating_add(1))));

        if next == self.state || self.accepts(&seen, policy, now) {
            let changed = next != self.state || seen.reason != self.observation.reason;
            self.enter(seen, now);
            return changed;
        }
        false
    }

    /// It fails, or the node has left for its warning.
    fn has_fallen(&self) -> bool {
        self.state == State::Fail || self.comparison.as_ref().is_some_and(|it| it.ruling == Ruling::Leave)
    }

    fn measure(&mut self, seen: &Observation, now: Uptime) {
        if self.troubles > 0 && seen.share.is_none() {
            self.troubled_at = Some(now);
        }
        let steady = self.troubled_at.is_none_or(|at| now.saturating_sub(at) >= STEADY_AFTER);
        let onset = self.share.filter(|_| self.troubles > 1).map_or(now, |before| before.onset);
        let percent = [(self.passes, 100), (self.troubles, 0)].into_iter().find(|(streak, _)| *streak > 0);
        self.share = seen.share.or(percent.map(|(_, percent)| Share { steady, onset, ..Share::exactly(percent, now) }));
    }

    pub(super) fn count_fall(&mut self, now: Uptime) {
        let calm = self.recovered_at.is_none_or(|at| now.saturating_sub(at) >= CALM);
        self.flips = if calm { 1 } else { self.flips.saturating_add(1) };
    }

    pub(super) fn count_recovery(&mut self, now: Uptime) {
        self.recovered_at = Some(now);
    }

    fn accepts(&self, seen: &Observation, policy: &Policy, now: Uptime) -> bool {
        if let Some((since, count)) = self.recovery {
            let hold = if seen.outcome == Outcome::Unknown { self.hold().max(BLIND_HOLD) } else { self.hold() };
            return count >= policy.rise && now.saturating_sub(since) >= hold;
        }
        match (self.state, seen.outcome) {
            // With no history, there is no good record to give the benefit of the doubt to.
            (State::Pending, _) if !self.latecomer => true,
            (_, Outcome::Fail) => seen.certain || self.fails >= policy.fall,
            (State::Pass, Outcome::Warn) => seen.certain || self.troubles >= policy.fall,
            (State::Warn, Outcome::Pass) => self.passes >= policy.rise,
            _ => true,
        }
    }

    pub(super) fn enter(&mut self, seen: Observation, now: Uptime) {
        let next = State::from(seen.outcome);
        if next != self.state {
            if next == State::Fail && !matches!(self.state, State::Pending | State::Absent) {
                self.count_fall(now);
            } else if self.has_fallen() {
                self.count_recovery(now);
            }
            self.comparison.take_if(|_| !matches!(next, State::Fail | State::Warn));
            (self.state, self.since, self.recovery) = (next, now, None);
        }
        self.observation = seen;
    }
}
