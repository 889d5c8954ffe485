//! All checks together: is the node ready, and if not, why.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use super::catalogue::checks::{FLAPPING, NOTHING_TO_CHECK, PROXY_UNPROVEN, SHARED_FAILURE, STALLED, STARTING};
use super::catalogue::datapath::{PORT_NOT_SERVED, PORT_UNPROVEN};
use super::compare::{Comparison, Failure, Ruling};
use super::{Concern, Observation, Outcome, PeerAnswers, Policy, Presence, Role, STALL, Share, State, Track, names};
use crate::time::{Uptime, human};

/// Peers are asked about this many checks that pass, to find those that run the same ones.
const MOST_SOUND_CHECKS: usize = 16;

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
    /// The thing itself works here, at least for some clients, and the node has not left for it.
    pub works: bool,
    /// How the peers do at this check, while it fails.
    pub peers: Option<&'a str>,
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
    pub port_works: bool,
    /// Checks that an operator has overruled, and until when.
    pub mutes: BTreeMap<String, Uptime>,
    /// The checks had no objection at the last comparison.
    was_ready: bool,
}

impl Health {
    /// Sets the checks. Those that stay keep their state, and new ones do not take a working node out to wait.
    pub fn configure(&mut self, policies: impl IntoIterator<Item = (String, Policy)>, now: Uptime) {
        let serving = self.judge(now).cause.is_none();
        let mut old = std::mem::take(&mut self.checks);
        for (name, policy) in policies {
            // Under other settings, a check that did not apply may have something to say.
            let kept = old
                .remove(&name)
                .filter(|(before, track)| serving || track.state != State::Absent || *before == policy);
            let track = kept.map_or_else(|| Track::new(now, serving), |(_, track)| track);
            self.checks.insert(name, (policy, track));
        }
    }

    pub fn tracks(&self) -> impl Iterator<Item = (&String, &Track)> {
        self.checks.iter().map(|(name, (_, track))| (name, track))
    }

    /// Takes over from an earlier process of this boot, which was `serving` or not.
    pub fn resume(&mut self, mut tracks: BTreeMap<String, Track>, serving: bool, now: Uptime) {
        self.was_ready = serving;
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
        let is_awaited = track.comparison.as_ref().is_some_and(|it| it.decisive_from.is_some());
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
        changed || was_stale || is_awaited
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

    /// What each check last measured, for peers.
    pub fn shares(&self) -> impl Iterator<Item = (&str, Share)> {
        let compared =
            self.checks.iter().filter(|(name, (policy, _))| policy.role != Role::Warn || *name == names::INGRESS);
        compared.filter_map(|(name, (_, track))| Some((name.as_str(), track.share?)))
    }

    pub fn concern(&self) -> Concern {
        let mut concern = Concern::default();
        for (name, track) in self.tracks() {
            let Some(comparison) = &track.comparison else { continue };
            concern.checks.push(name.clone());
            concern.failing_since = concern.failing_since.max(Some(comparison.opened));
            concern.decisive.extend(comparison.decisive_from.map(|from| (name.clone(), from)));
            // A node that is out whatever its peers say has no need to search.
            let is_open = self.port_works || !track.observation.proven;
            concern.sought.extend((is_open && track.observation.needs_one_peer()).then(|| name.clone()));
        }
        let sound = self.checks.iter().filter(|(_, (policy, track))| {
            policy.role == Role::Gate && track.share.is_some() && track.comparison.is_none()
        });
        concern.checks.extend(sound.map(|(name, _)| name.clone()).take(MOST_SOUND_CHECKS));
        concern
    }

    /// Holds every failure against the peers' answers. Without a call of this, each is judged as on a lone node.
    pub fn compare(&mut self, peers: &PeerAnswers<'_>, now: Uptime) {
        let mut updates = Vec::new();
        for (name, (policy, track)) in &self.checks {
            if track.recovering() || !(matches!(track.state, State::Fail | State::Warn) || track.comparison.is_some()) {
                continue;
            }
            let alone = self.standing_alone(name, policy, track, now);
            let is_measured = track.observation.share.is_some() && policy.role != Role::Warn && !alone.muted;
            let share = track.share.filter(|_| alone.blocking || is_measured);
            let comparison = share.map(|share| {
                let mut comparison = track.comparison.clone().unwrap_or_else(|| Comparison::open(!self.was_ready, now));
                let other_share = &|check: &str| self.checks.get(check)?.1.share;
                let is_new = track.latecomer && !self.learned.proven.contains(name);
                let failure = Failure {
                    check: name,
                    observation: &track.observation,
                    share,
                    other_share,
                    hold: track.hold(),
                    is_new,
                };
                comparison.update(&failure, peers, now);
                comparison
            });
            // With no measurement for a moment, the last ruling stands.
            if comparison != track.comparison && track.share.is_some() {
                updates.push((name.clone(), comparison));
            }
        }
        for (name, comparison) in updates {
            let Some((_, track)) = self.checks.get_mut(&name) else { continue };
            let leaves = |it: &Option<Comparison>| it.as_ref().is_some_and(|it| it.ruling == Ruling::Leave);
            match (leaves(&track.comparison), leaves(&comparison)) {
                (false, true) if track.state == State::Warn => track.count_fall(now),
                (true, false) => track.count_recovery(now),
                _ => {}
            }
            track.comparison = comparison;
        }
        self.was_ready = self.judge(now).cause.is_none();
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
        let (policy, track) = &self.checks[check.name];
        let speaks = check.role != Role::Warn && check.state != State::Absent && policy.admits;
        // A reload may have replaced every check of a working node.
        let is_awaited = track.latecomer && check.state == State::Pending;
        speaks && (check.muted || is_awaited || self.port_works || self.learned.proven.contains(check.name))
    }

    fn standing<'a>(&self, name: &'a str, policy: &Policy, track: &'a Track, now: Uptime) -> Standing<'a> {
        let mut standing = self.standing_alone(name, policy, track, now);
        let comparison = track.comparison.as_ref().filter(|_| !standing.muted && !is_stale(policy, track, now));
        let Some(comparison) = comparison else { return standing };
        // A node on which no port works serves nobody, so there is no pool to spare.
        let serves_nobody = track.observation.proven && !self.port_works;
        // After a boot, a failure that the peers have too is no proof that this node works.
        let is_proven = self.port_works || track.latecomer || self.learned.proven.contains(name);
        standing.blocking = match comparison.ruling {
            Ruling::Leave | Ruling::Pending { out: true } => true,
            Ruling::Alone => standing.blocking,
            Ruling::Pending { out: false } | Ruling::Stay { .. } => standing.blocking && (serves_nobody || !is_proven),
        };
        standing.peers = Some(comparison.summary.as_str()).filter(|summary| !summary.is_empty());
        if standing.blocking {
            standing.works &= comparison.ruling != Ruling::Leave;
            if comparison.ruling == Ruling::Leave {
                standing.state = State::Fail;
            }
        } else if comparison.ruling == (Ruling::Stay { shared: true }) {
            let Observation { reason, evidence, .. } = &track.observation;
            let shared = Observation::warn(SHARED_FAILURE, format!("{reason}: {evidence}"));
            (standing.state, standing.observation) = (State::Warn, Cow::Owned(shared));
        }
        standing
    }

    /// As on a node that has no peers.
    fn standing_alone<'a>(&self, name: &'a str, policy: &Policy, track: &'a Track, now: Uptime) -> Standing<'a> {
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
                let overdue = policy.grace.is_some_and(|limit| now.saturating_sub(track.since) >= limit);
                !proven || (overdue && !self.port_works)
            }
        };
        let (role, since, works) = (policy.role, track.since, observation.works());
        Standing { name, role, state, since, observation, blocking, muted, folded: false, works, peers: None }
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
