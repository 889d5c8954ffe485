//! Whether a failure takes the node out, given how its peers are doing.
//!
//! Peers only choose between in and out for a failure that this node has seen itself.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Observation, Share};
use crate::time::Uptime;

/// A change reaches all nodes within this time, so a peer's older evidence does not show that it was spared.
const SPREAD: Duration = Duration::from_millis(1500);
/// A pod that says it is leaving gives the load balancer only a few seconds.
const SPREAD_WHEN_ANNOUNCED: Duration = Duration::from_millis(750);
/// In percentage points, between the bounds. A smaller difference is not worth a node.
const MARGIN: u8 = 15;
/// A node that has left returns only after its peers have been no better for this long.
const RETURN_AFTER: Duration = Duration::from_secs(2);
/// A peer's answer counts for this long.
pub const ANSWER_LIFETIME: Duration = Duration::from_secs(10);

/// What one peer has measured, by check.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PeerState {
    /// Its `/healthz` says 200.
    pub ready: bool,
    pub shares: BTreeMap<String, Share>,
}

#[derive(Clone, Debug, Default)]
pub struct PeerAnswers<'a> {
    pub states: Vec<&'a PeerState>,
    /// Every peer has been asked since then, and has answered or been given up on.
    pub complete_as_of: Uptime,
}

/// What this node wants to know of its peers.
#[derive(Clone, Debug, Default)]
pub struct Concern {
    /// The checks that can take it out, the failing ones first.
    pub checks: Vec<String>,
    /// When the latest failure was found.
    pub failing_since: Option<Uptime>,
    /// Checks whose ruling waits for evidence from this time on.
    pub decisive: BTreeMap<String, Uptime>,
    /// Failing checks for which any one node that serves is worth a search.
    pub sought: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ruling {
    /// The peers have not been heard yet, so the node stays where it was.
    Pending {
        out: bool,
    },
    /// No peer that runs the check answers.
    Alone,
    Leave,
    /// No peer is better. With `shared`, at least half of them have the failure too.
    Stay {
        shared: bool,
    },
}

/// One failure of one check, for as long as it lasts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Comparison {
    pub ruling: Ruling,
    pub opened: Uptime,
    /// The peers look better. Evidence from this time on decides whether they are.
    pub decisive_from: Option<Uptime>,
    /// After leaving: since when the peers have been no better.
    level_since: Option<Uptime>,
    /// How the peers are doing, for people.
    pub summary: String,
}

/// This node's side of a comparison.
pub struct Failure<'a> {
    pub check: &'a str,
    pub observation: &'a Observation,
    pub share: Share,
    /// This node's share for any check.
    pub other_share: &'a dyn Fn(&str) -> Option<Share>,
    /// How long flap damping keeps the node out.
    pub hold: Duration,
    /// The check has never passed, so it may have come with a config that the peers are about to get too.
    pub is_new: bool,
}

impl Failure<'_> {
    fn is_beaten_by(&self, peer: Share, is_out: bool) -> bool {
        match self.observation.needs_one_peer() {
            // The bounds move with every probe, and must not carry a node in and out.
            true if is_out => peer.estimate > 0,
            // A pod that is leaving cannot wait until a peer's new pod has stood the test of time.
            true if self.observation.certain => peer.estimate > 0,
            true => peer.low > 0,
            false if is_out => peer.estimate >= self.share.estimate.saturating_add(MARGIN),
            false => peer.steady && is_clearly_better(peer, self.share),
        }
    }

    /// A peer that is as much worse at something else may itself be leaving for this node. A smaller loss of the peer's
    /// does not count: it may be this node's fault, whose pods the peer cannot reach.
    fn can_take_over(&self, peer: &PeerState, its_share: Share) -> bool {
        let gain = its_share.estimate.saturating_sub(self.share.estimate);
        let outweighs = |(check, theirs): (&String, &Share)| {
            let ours = (self.other_share)(check).filter(|ours| is_clearly_better(*ours, *theirs));
            ours.is_some_and(|ours| ours.estimate.saturating_sub(theirs.estimate) + MARGIN > gain)
        };
        peer.ready && !peer.shares.iter().any(outweighs)
    }
}

fn is_clearly_better(one: Share, other: Share) -> bool {
    one.low >= other.high.saturating_add(MARGIN)
}

impl Comparison {
    pub fn open(out: bool, now: Uptime) -> Self {
        Self {
            ruling: Ruling::Pending { out },
            opened: now,
            decisive_from: None,
            level_since: None,
            summary: String::new(),
        }
    }

    pub fn update(&mut self, failure: &Failure<'_>, peers: &PeerAnswers<'_>, now: Uptime) {
        let counted =
            Vec::from_iter(peers.states.iter().filter_map(|peer| Some((*peer, *peer.shares.get(failure.check)?))));
        let all_heard = peers.complete_as_of >= self.opened.max(now.saturating_sub(ANSWER_LIFETIME));
        if counted.is_empty() {
            let may_follow = failure.is_new && !peers.states.is_empty() && peers.complete_as_of < self.opened + SPREAD;
            if all_heard && !may_follow {
                *self = Self { ruling: Ruling::Alone, ..Self::open(false, self.opened) };
            }
            return;
        }
        // Peers that are out count too: what is compared is measurements, or nodes would chase each other.
        let has_left = self.ruling == Ruling::Leave;
        let is_out = has_left || self.ruling == Ruling::Pending { out: true };
        let are_better = |from: Uptime| {
            let is_better = |(_, share): &&(_, Share)| share.as_of >= from && failure.is_beaten_by(*share, is_out);
            let better = Vec::from_iter(counted.iter().filter(is_better));
            (failure.observation.needs_one_peer() || 2 * better.len() >= counted.len())
                && better.iter().any(|(peer, share)| failure.can_take_over(peer, *share))
        };
        self.summary = summarise(failure, &counted);

        if are_better(Uptime::ZERO) {
            self.level_since = None;
            let spread = if failure.observation.certain { SPREAD_WHEN_ANNOUNCED } else { SPREAD };
            // Peers that have only now become better may be the first to get a repair that is on its way here.
            let were_level = matches!(self.ruling, Ruling::Stay { .. });
            let start = if were_level { now + spread } else { self.opened.max(failure.share.onset + spread) };
            let from = *self.decisive_from.get_or_insert(start);
            if has_left || (are_better(from) && (!were_level || failure.share.as_of >= from)) {
                (self.ruling, self.decisive_from) = (Ruling::Leave, None);
            }
        } else if all_heard {
            self.decisive_from = None;
            if !has_left || now >= *self.level_since.get_or_insert(now) + RETURN_AFTER.max(failure.hold) {
                let failing = counted.iter().filter(|(_, share)| share.estimate < 100).count();
                (self.ruling, self.level_since) = (Ruling::Stay { shared: 2 * failing >= counted.len() }, None);
            }
        }
    }
}

/// This node beside the best of its peers.
fn summarise(failure: &Failure<'_>, peers: &[(&PeerState, Share)]) -> String {
    let Some(&(_, best)) = peers.iter().max_by_key(|(_, share)| share.estimate) else { return String::new() };
    let alike = Vec::from_iter(peers.iter().filter(|(_, share)| share.estimate == best.estimate));
    let all = if peers.len() == 1 { "1 peer".into() } else { format!("{} peers", peers.len()) };
    let some = if alike.len() == peers.len() { all } else { format!("{} of {all}", alike.len()) };
    // A pod that says it is leaving still serves, so its share is no measurement.
    let text = match (failure.observation.share.filter(|_| !failure.observation.certain), best.estimate) {
        (Some(share), 100) => format!("{} here; none fail on {some}", share.describe()),
        (Some(share), _) => format!("{} here; {} on {some}", share.describe(), best.describe()),
        (None, 100) => format!("it fails here, and passes on {some}"),
        (None, _) => format!("it fails here, and on {some}"),
    };
    let is_no_help = |(peer, share): &&(&PeerState, Share)| !failure.can_take_over(peer, *share);
    match is_clearly_better(best, failure.share) && alike.iter().all(is_no_help) {
        true => text + ". None can take over, as each is out of service or fails another check",
        false => text,
    }
}
