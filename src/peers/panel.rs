//! The few peers that this node asks, and when.

use std::net::SocketAddr;
use std::time::Duration;

use super::{Answer, Query};
use crate::health::{ANSWER_LIFETIME, Concern, PeerAnswers, PeerState};
use crate::rate::TokenBucket;
use crate::time::Uptime;

/// Enough for "half of them" to mean something, whatever the size of the fleet.
const SEATS: usize = 6;
/// At rest, one question leaves in this time.
const AT_REST: Duration = Duration::from_millis(1500);
/// While a check fails, each member is asked this often, and this often while a decision hangs on it.
const IN_TROUBLE: Duration = Duration::from_secs(2);
const IN_SUSPENSE: Duration = Duration::from_millis(200);
/// A peer that used to answer is given up on only after this many questions, so that one lost packet decides nothing.
const TRIES: u8 = 4;
/// Whatever answers like no peer is spared the questions. nodegate 0.1.0 would take them for a load balancer's.
const STRANGERS_REST: Duration = Duration::from_secs(300);
/// The search for a node that serves a port goes this wide at once, and then on at one node a second.
const WIDEST_SEARCH: usize = 512;
const SEARCHES_AT_ONCE: usize = 16;

/// Why a question got no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Silence {
    Unreachable,
    /// Something answered that is no peer: an older nodegate, or another program.
    Stranger,
    /// It is another address of a peer, or of this process itself.
    Alias,
}

struct Peer {
    address: SocketAddr,
    asked_at: Option<Uptime>,
    awaited: bool,
    /// When the last question was sent that has been answered or given up on.
    settled_as_of: Uptime,
    failures: u8,
    /// Why it gave no answer to the last question.
    silence: Option<Silence>,
    /// Its id and state, and when it was asked for them.
    answer: Option<(u32, PeerState, Uptime)>,
}

impl Peer {
    fn new(address: SocketAddr) -> Self {
        Self {
            address,
            asked_at: None,
            awaited: false,
            settled_as_of: Uptime::ZERO,
            failures: 0,
            silence: None,
            answer: None,
        }
    }

    fn is_stranger(&self) -> bool {
        matches!(self.silence, Some(Silence::Stranger | Silence::Alias))
    }

    fn is_due(&self, pause: Duration, now: Uptime) -> bool {
        let pause = if self.is_stranger() { STRANGERS_REST } else { pause };
        !self.awaited && self.asked_at.is_none_or(|at| now >= at + pause)
    }

    fn state(&self) -> Option<&PeerState> {
        self.answer.as_ref().map(|(_, state, _)| state)
    }

    /// Higher is more use: it serves what fails here, it runs this node's checks, it answers at all.
    fn merit(&self, concern: &Concern) -> Option<(usize, usize)> {
        let state = self.state()?;
        let serves = |check: &&String| state.ready && state.shares.get(*check).is_some_and(|share| share.low > 0);
        let shared_checks = concern.checks.iter().filter(|check| state.shares.contains_key(*check)).count();
        Some((concern.sought.iter().filter(serves).count(), shared_checks))
    }

    fn take(&mut self, answer: Result<Answer, Silence>) {
        let asked_at = self.asked_at.unwrap_or_default();
        (self.awaited, self.silence) = (false, answer.as_ref().err().copied());
        self.failures = if answer.is_ok() { 0 } else { self.failures.saturating_add(1) };
        match (answer, &mut self.answer) {
            (Ok(answer), last) => *last = Some((answer.id, answer.into_state(asked_at), asked_at)),
            (Err(_), Some((_, state, _))) if self.failures < TRIES => {
                // Its measurements still count, but no node should leave for it.
                state.ready = false;
                return;
            }
            (Err(_), last) => *last = None,
        }
        self.settled_as_of = asked_at;
    }
}

pub struct Panel {
    /// Makes this node's order of the others its own, so that no node is everybody's peer.
    seed: u64,
    /// None until the data path has looked for other nodes.
    candidates: Option<Vec<SocketAddr>>,
    members: Vec<Peer>,
    /// Candidates that have been asked, and get a seat if they prove of more use than a member.
    trials: Vec<Peer>,
    next_candidate: usize,
    searches: TokenBucket,
    rested_at: Uptime,
    turn: usize,
}

impl Panel {
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            candidates: None,
            members: Vec::new(),
            trials: Vec::new(),
            next_candidate: 0,
            searches: TokenBucket::new(1.0, 0.0),
            rested_at: Uptime::ZERO,
            turn: 0,
        }
    }

    pub fn set_candidates(&mut self, mut candidates: Vec<SocketAddr>) {
        candidates.sort_by_cached_key(|address| crate::random::hash((self.seed, address)));
        candidates.dedup();
        let widest = candidates.len().min(WIDEST_SEARCH);
        if self.candidates.as_ref().is_none_or(|old| old.len().min(WIDEST_SEARCH) != widest) {
            self.searches = TokenBucket::new(1.0, widest as f64);
        }
        self.members.retain(|peer| candidates.contains(&peer.address));
        for address in &candidates {
            if self.members.len() < SEATS && self.members.iter().all(|peer| peer.address != *address) {
                self.members.push(Peer::new(*address));
            }
        }
        let is_seated = |trial: &Peer| self.members.iter().any(|peer| peer.address == trial.address);
        self.trials.retain(|trial| candidates.contains(&trial.address) && !is_seated(trial));
        self.candidates = Some(candidates);
    }

    /// How many other nodes are known, how many of those are asked, and how many answer.
    pub fn counts(&self) -> (usize, usize, usize) {
        let known = self.candidates.as_ref().map_or(0, Vec::len);
        let answering = self.members.iter().filter(|peer| peer.answer.is_some()).count();
        let is_alias = |peer: &&Peer| peer.silence == Some(Silence::Alias) && peer.answer.is_none();
        let aliases = self.members.iter().filter(is_alias).count();
        (known - aliases, self.members.len() - aliases, answering)
    }

    pub fn answers(&self, now: Uptime) -> PeerAnswers<'_> {
        let answers = self.members.iter().filter_map(|peer| peer.answer.as_ref());
        let settled = self.members.iter().filter(|peer| !peer.is_stranger()).map(|peer| peer.settled_as_of).min();
        PeerAnswers {
            states: answers.filter(|(.., at)| now < *at + ANSWER_LIFETIME).map(|(_, state, _)| state).collect(),
            complete_as_of: settled.unwrap_or(if self.candidates.is_some() { Uptime::MAX } else { Uptime::ZERO }),
        }
    }

    /// Whom to ask now, and what. Each must be followed by a call of `take`.
    pub fn questions(&mut self, concern: &Concern, now: Uptime) -> (Vec<SocketAddr>, Query) {
        let decisive = Vec::from_iter(concern.decisive.iter().filter(|(_, from)| **from <= now));
        let newest = decisive.iter().map(|(_, from)| **from).max();
        let urgent = decisive.into_iter().map(|(check, _)| check.clone()).collect();
        let query = Query { checks: concern.checks.clone(), urgent, max_age: now - newest.unwrap_or(now) };

        let is_due = |peer: &Peer| match concern.failing_since {
            None => peer.asked_at.is_none(),
            Some(since) if peer.settled_as_of < since => peer.is_due(IN_SUSPENSE, now),
            Some(_) if peer.answer.is_some() && (newest.is_some() || peer.failures > 0) => {
                peer.is_due(IN_SUSPENSE, now)
            }
            Some(_) => peer.is_due(IN_TROUBLE, now),
        };
        let mut due = Vec::from_iter((0..self.members.len()).filter(|seat| is_due(&self.members[*seat])));
        let is_unserved = |check: &String| {
            let mut states = self.members.iter().filter_map(Peer::state);
            !states.any(|state| state.ready && state.shares.get(check).is_some_and(|share| share.low > 0))
        };
        let mut trials = 0;
        if concern.sought.iter().any(is_unserved) && self.searches.available(now) >= 1.0 {
            trials = SEARCHES_AT_ONCE.saturating_sub(self.trials.len()).min(self.searches.available(now) as usize);
            self.searches.charge(trials as f64, now);
        }
        if now >= self.rested_at + AT_REST {
            (self.rested_at, self.turn) = (now, self.turn + 1);
            let could_improve =
                |peer: &Peer| peer.merit(concern).is_none_or(|(_, shared)| shared < concern.checks.len());
            let (known, asked, _) = self.counts();
            if self.turn.is_multiple_of(2) && known > asked && self.members.iter().any(could_improve) {
                trials = trials.max(1);
            } else if due.is_empty() {
                let rested = (0..self.members.len()).filter(|seat| self.members[*seat].is_due(AT_REST, now));
                due.extend(rested.min_by_key(|seat| self.members[*seat].asked_at));
            }
        }
        let mut addresses = self.start_trials(trials, now);
        for seat in due {
            let peer = &mut self.members[seat];
            (peer.asked_at, peer.awaited) = (Some(now), true);
            addresses.push(peer.address);
        }
        (addresses, query)
    }

    /// When `questions` should be called again at the latest.
    pub fn pause(&self, concern: &Concern) -> Duration {
        if concern.failing_since.is_some() { IN_SUSPENSE } else { AT_REST }
    }

    fn start_trials(&mut self, count: usize, now: Uptime) -> Vec<SocketAddr> {
        let candidates = self.candidates.as_deref().unwrap_or_default();
        let mut addresses = Vec::new();
        for _ in 0..count.min(candidates.len()) {
            let address = candidates[self.next_candidate % candidates.len()];
            self.next_candidate += 1;
            if self.members.iter().chain(&self.trials).all(|peer| peer.address != address) {
                self.trials.push(Peer { asked_at: Some(now), awaited: true, ..Peer::new(address) });
                addresses.push(address);
            }
        }
        addresses
    }

    pub fn take(&mut self, address: SocketAddr, mut answer: Result<Answer, Silence>, concern: &Concern) {
        let is_twin =
            |peer: &Peer, id: u32| peer.address != address && peer.answer.as_ref().is_some_and(|it| it.0 == id);
        if answer.as_ref().is_ok_and(|answer| self.members.iter().any(|peer| is_twin(peer, answer.id))) {
            answer = Err(Silence::Alias);
        }
        if let Some(member) = self.members.iter_mut().find(|peer| peer.address == address && peer.awaited) {
            return member.take(answer);
        }
        let Some(place) = self.trials.iter().position(|trial| trial.address == address) else { return };
        let mut trial = self.trials.swap_remove(place);
        trial.take(answer);
        if let Some(weakest) = self.members.iter_mut().min_by_key(|peer| peer.merit(concern))
            && trial.merit(concern) > weakest.merit(concern)
        {
            *weakest = trial;
        }
    }
}
