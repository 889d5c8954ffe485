//! All checks together: is the node ready, and if not, why.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use super::catalogue::checks::{FLAPPING, NOTHING_TO_CHECK, PROXY_UNPROVEN, STALLED, STARTING};
use super::catalogue::datapath::{PORT_NOT_SERVED, PORT_UNPROVEN};
use super::{Observation, Outcome, Policy, Presence, Role, STALL, State, Track, names};
use crate::time::{Uptime, human};

/// What the checks have taught us, which outlives the process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Learned {
    /// Components that have passed on this machine, in any boot.
    pub seen: BTreeSet<String>,
    /// Checks that have passed in this boot.
    pub proven: BTreeSet<String>,
}

/// One check's part in a verdict.
#[derive(Clone, Debug)]
pub struct Standing<'a> {
    pub name: &'a str,
    pub role: Role,
    pub state: State,
    pub since: Uptime,
    pub observation: Cow<'a, Observation>,
    /// It keeps the node out.
    pub blocking: bool,
    pub muted: bool,
    /// It only echoes the verdict's cause.
    pub folded: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cause {
    /// None where the cause is not a check's: a drain, or having nothing to check.
    pub check: Option<String>,
    pub observation: Observation,
}

#[derive(Clone, Debug)]
pub struct Verdict<'a> {
    /// None means ready.
    pub cause: Option<Cause>,
    pub checks: Vec<Standing<'a>>,
}

#[derive(Clone, Debug, Default)]
pub struct Health {
    checks: BTreeMap<String, (Policy, Track)>,
    pub learned: Learned,
    /// A port probe shows that client traffic works.
    pub vouched: bool,
    /// Checks that an operator has overruled, and until when.
    pub mutes: BTreeMap<String, Uptime>,
}

impl Health {
    /// Sets the checks. Those that stay keep their state, and new ones do not take a working node out to wait.
    pub fn configure(&mut self, policies: impl IntoIterator<Item = (String, Policy)>, now: Uptime) {
        let serving = self.judge(now).cause.is_none();
        let mut old = std::mem::take(&mut self.checks);
        for (name, policy) in policies {
            let track = old.remove(&name).map_or_else(|| Track::new(now, serving), |(_, track)| track);
            self.checks.insert(name, (policy, track));
        }
    }

    pub fn tracks(&self) -> impl Iterator<Item = (&String, &Track)> {
        self.checks.iter().map(|(name, (_, track))| (name, track))
    }

    /// Takes over from an earlier process of this boot, which was `serving` or not.
    pub fn resume(&mut self, mut tracks: BTreeMap<String, Track>, serving: bool, now: Uptime) {
        for (name, (_, track)) in &mut self.checks {
            *track = tracks.remove(name).unwrap_or_else(|| Track::new(now, serving));
            if track.state == State::Pass {
                self.learned.proven.insert(name.clone());
            }
        }
    }

    pub fn set_role(&mut self, name: &str, role: Role) {
        if let Some((policy, _)) = self.checks.get_mut(name) {
            policy.role = role;
        }
    }

    /// Returns whether the verdict may have changed.
    pub fn observe(&mut self, name: &str, mut seen: Observation, now: Uptime) -> bool {
        let appears = |(_, track): &(Policy, Track)| track.state == State::Absent && seen.outcome != Outcome::Absent;
        let joins_late = self.checks.get(name).is_some_and(appears) && self.judge(now).cause.is_none();
        let Some((policy, track)) = self.checks.get_mut(name) else { return false };
        track.latecomer |= joins_late;
        if seen.outcome == Outcome::Absent {
            match policy.presence {
                Presence::Required(reason) => seen = Observation::fail(reason, seen.evidence),
                Presence::Remembered(reason) if self.learned.seen.contains(name) => {
                    let evidence = format!(
                        "{}. It was here before, so it is expected until `nodegate forget {name}`",
                        seen.evidence
                    );
                    seen = Observation::fail(reason, evidence);
                }
                _ => {}
            }
        }
        let was_stale = is_stale(policy, track, now);
        let changed = track.observe(seen, policy, now);
        // A gate that warns has shown that the fault is elsewhere, which proves this node as well as a pass does.
        let proves = track.state == State::Pass || (track.state, policy.role) == (State::Warn, Role::Gate);
        if proves && !self.learned.proven.contains(name) {
            self.learned.proven.insert(name.into());
        }
        let remembered = matches!(policy.presence, Presence::Remembered(_));
        if remembered && track.state == State::Pass && !self.learned.seen.contains(name) {
            self.learned.seen.insert(name.into());
        }
        changed || was_stale
    }

    /// Stops expecting a component. Returns whether it was expected.
    pub fn forget(&mut self, name: &str, now: Uptime) -> bool {
        let was_seen = self.learned.seen.remove(name);
        if let Some((Policy { presence: Presence::Remembered(_), .. }, track)) = self.checks.get_mut(name)
            && was_seen
            && track.state == State::Fail
        {
            *track = Track::new(now, false);
            track.enter(Observation::absent("forgotten"), now);
        }
        was_seen
    }

    pub fn judge(&self, now: Uptime) -> Verdict<'_> {
        let mut checks: Vec<Standing<'_>> =
            self.checks.iter().map(|(name, (policy, track))| self.standing(name, policy, track, now)).collect();
        let root = checks.iter().filter(|check| check.blocking).min_by_key(|check| depth(check)).cloned();
        let cause = match root {
            Some(root) => {
                for check in checks.iter_mut().filter(|check| check.blocking && check.name != root.name) {
                    check.folded = echoes(check, &root);
                }
                Some(Cause { check: Some(root.name.into()), observation: root.observation.into_owned() })
            }
            None if checks.iter().any(|check| self.admits(check)) => None,
            None => Some(Cause {
                check: None,
                observation: Observation::fail(
                    NOTHING_TO_CHECK,
                    "found no kubelet, service proxy or ingress, and no configured port or check has passed",
                ),
            }),
        };
        Verdict { cause, checks }
    }

    fn admits(&self, check: &Standing<'_>) -> bool {
        let speaks = check.role != Role::Warn && check.state != State::Absent && self.checks[check.name].0.admits;
        speaks && (check.muted || self.learned.proven.contains(check.name))
    }

    fn standing<'a>(&self, name: &'a str, policy: &Policy, track: &'a Track, now: Uptime) -> Standing<'a> {
        let proven = self.learned.proven.contains(name);
        let muted = self.mutes.get(name).is_some_and(|until| now < *until);
        let (mut state, mut observation) = (track.state, Cow::Borrowed(&track.observation));
        let mut overrule = |seen: Observation| (state, observation) = (seen.outcome.into(), Cow::Owned(seen));

        if is_stale(policy, track, now) {
            let evidence = format!("no result for {}", human(now.saturating_sub(track.heard_at)));
            let outcome = if policy.role == Role::Gate { Outcome::Fail } else { Outcome::Unknown };
            // A boot check that never passed stays in the way, however long it is silent.
            overrule(Observation::new(if proven { outcome } else { Outcome::Fail }, STALLED, evidence));
        } else if track.state == State::Absent && policy.needed_with_kubelet && !proven && self.has_early_kubelet() {
            overrule(Observation::fail(PROXY_UNPROVEN, &track.observation.evidence));
        } else if track.recovering() && !track.hold().is_zero() {
            let (hold, last) = (human(track.hold()), &track.observation);
            let evidence = format!("must stay good for {hold}; last failed with {}: {}", last.reason, last.evidence);
            overrule(Observation::fail(FLAPPING, evidence));
        }

        // A component that is rolled out to a working fleet must not empty the pool while it starts.
        let newcomer = track.latecomer
            && matches!(policy.presence, Presence::Remembered(_))
            && !proven
            && !self.learned.seen.contains(name);
        // Ports that have just appeared on a node that is not yet in, as after kube-proxy's first sync.
        let awaited = observation.reason == PORT_UNPROVEN && !track.latecomer && !proven && !muted;
        let blocking = match (policy.role, state) {
            (Role::Gate, State::Unknown) => awaited,
            (Role::Warn, _) | (_, State::Pass | State::Unknown | State::Absent) | (Role::Gate, State::Warn) => false,
            _ if muted || newcomer => false,
            (role, State::Pending) => !track.latecomer && (role == Role::Gate || !proven),
            (Role::Gate, State::Fail) => true,
            (Role::Boot, State::Warn) => !proven,
            (Role::Boot, State::Fail) => {
                let overdue = policy.backstop.is_some_and(|limit| now.saturating_sub(track.since) >= limit);
                !proven || (overdue && !self.vouched)
            }
        };
        Standing { name, role: policy.role, state, since: track.since, observation, blocking, muted, folded: false }
    }

    fn has_early_kubelet(&self) -> bool {
        let present = |track: &Track| matches!(track.state, State::Pass | State::Fail) && !track.latecomer;
        self.checks.get(names::KUBELET).is_some_and(|(_, track)| present(track))
    }
}

fn is_stale(policy: &Policy, track: &Track, now: Uptime) -> bool {
    now.saturating_sub(track.heard_at) > policy.period + STALL
}

/// Lower is nearer the root cause: each layer needs the ones before it.
fn depth(check: &Standing<'_>) -> (u8, usize) {
    let reason = check.observation.reason;
    let layer = match check.name {
        _ if reason == STARTING => 8,
        names::RUNTIME => 0,
        names::KUBELET => 1,
        _ if reason == PROXY_UNPROVEN => 4,
        names::SERVICE_PROXY => 2,
        names::INGRESS => 5,
        _ if reason == PORT_NOT_SERVED => 6,
        name if name == names::NODEPORTS || name.starts_with(names::PORT_PREFIX) => 3,
        _ => 7,
    };
    (layer, reason.rank())
}

fn echoes(check: &Standing<'_>, root: &Standing<'_>) -> bool {
    let (own, cause) = (&check.observation, &root.observation);
    let needs_root = match root.name {
        names::RUNTIME | names::KUBELET => matches!(check.name, names::KUBELET | names::SERVICE_PROXY | names::INGRESS),
        _ => false,
    };
    let unserved = own.reason == PORT_NOT_SERVED && !matches!(depth(root).0, 3 | 6);
    needs_root || unserved || own.reason == STARTING || (own.reason, &own.evidence) == (cause.reason, &cause.evidence)
}
