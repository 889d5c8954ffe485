//! A peer's question and its answer. The check port may be public, so they hold check names and figures only.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::health::{PeerState, Share};
use crate::time::Uptime;

pub const PATH: &str = "/peer";
/// In bytes. An honest answer has a third of this at most.
const MAX_ANSWER: usize = 48 * 1024;
/// A question names this many checks at most, and an answer adds as many that fail.
const MOST_CHECKS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Query {
    pub checks: Vec<String>,
    /// Checks for which evidence is wanted that is at most `max_age` old. They are among `checks`.
    pub urgent: Vec<String>,
    pub max_age: Duration,
}

impl Query {
    /// Check names hold nothing that a query string must escape.
    pub fn to_path(&self) -> String {
        let list = |names: &[String]| names[..names.len().min(MOST_CHECKS)].join(",");
        format!(
            "{PATH}?checks={}&urgent={}&max_age_ms={}",
            list(&self.checks),
            list(&self.urgent),
            self.max_age.as_millis()
        )
    }

    /// What is not understood is passed over, so that a later release can add to it.
    pub fn parse(query: &str) -> Self {
        let value = |key: &str| query.split('&').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='));
        let list =
            |key| value(key).unwrap_or_default().split_terminator(',').take(MOST_CHECKS).map(Into::into).collect();
        let max_age = value("max_age_ms").and_then(|text| text.parse::<u32>().ok()).unwrap_or(u32::MAX);
        Self { checks: list("checks"), urgent: list("urgent"), max_age: Duration::from_millis(max_age.into()) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// Tells one process from another, so that a node with two addresses counts once.
    pub id: u32,
    ready: bool,
    checks: BTreeMap<String, Measurement>,
}

/// A `Share`, with an age for its time: the nodes' clocks need not agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Measurement {
    low: u8,
    estimate: u8,
    high: u8,
    steady: bool,
    age_ms: u32,
}

impl Answer {
    /// Tells of the checks that were asked about, and of those that fail.
    pub fn new<'a>(
        id: u32,
        ready: bool,
        shares: impl Iterator<Item = (&'a str, Share)>,
        query: &Query,
        now: Uptime,
    ) -> Self {
        let (mut checks, mut unasked) = (BTreeMap::new(), 0);
        for (name, Share { low, estimate, high, steady, as_of, .. }) in shares {
            let is_asked = query.checks.iter().any(|check| check == name);
            if is_asked || (estimate < 100 && unasked < MOST_CHECKS) {
                unasked += usize::from(!is_asked);
                let age_ms = now.saturating_sub(as_of).as_millis().try_into().unwrap_or(u32::MAX);
                checks.insert(name.into(), Measurement { low, estimate, high, steady, age_ms });
            }
        }
        Self { id, ready, checks }
    }

    /// None if it is not an answer that a nodegate could give.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let answer: Self = serde_json::from_slice(Some(body).filter(|body| body.len() <= MAX_ANSWER)?).ok()?;
        let is_possible = |it: &Measurement| it.low <= it.estimate && it.estimate <= it.high && it.high <= 100;
        (answer.checks.len() <= 2 * MOST_CHECKS && answer.checks.values().all(is_possible)).then_some(answer)
    }

    /// Ages count from when the question left, so a slow answer never makes evidence look newer than it is.
    pub fn into_state(self, asked_at: Uptime) -> PeerState {
        let share = |Measurement { low, estimate, high, steady, age_ms }| {
            let as_of = asked_at.saturating_sub(Duration::from_millis(age_ms.into()));
            Share { low, high, steady, ..Share::exactly(estimate, as_of) }
        };
        PeerState { ready: self.ready, shares: self.checks.into_iter().map(|(name, it)| (name, share(it))).collect() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const NOW: Uptime = Duration::from_secs(100);

    fn query() -> Query {
        let checks = vec!["port/80".into(), "port/shop/web:http".into()];
        Query { urgent: checks[..1].to_vec(), checks, max_age: Duration::from_millis(250) }
    }

    fn answer() -> Vec<u8> {
        let shares = [("port/80", 67), ("kubelet", 100), ("database", 0)];
        let shares = shares.map(|(name, percent)| (name, Share::exactly(percent, NOW - Duration::from_secs(1))));
        serde_json::to_vec(&Answer::new(7, true, shares.into_iter(), &query(), NOW)).unwrap()
    }

    #[test]
    fn a_question_and_its_answer_survive_the_wire() {
        assert_eq!(Query::parse(query().to_path().split_once('?').unwrap().1), query());
        let state = Answer::parse(&answer()).unwrap().into_state(Duration::from_secs(9));
        assert_eq!(Vec::from_iter(state.shares.keys()), ["database", "port/80"]);
        assert_eq!(state.shares["port/80"], Share::exactly(67, Duration::from_secs(8)));
    }

    #[test]
    fn an_answer_stays_within_the_limits_however_many_checks_fail() {
        let names = Vec::from_iter((0..2000).map(|number| format!("{number:0>200}")));
        let query = Query::parse(&format!("checks={}", names[1000..].join(",")));
        let shares = names.iter().map(|name| (name.as_str(), Share::exactly(0, NOW)));
        let body = serde_json::to_vec(&Answer::new(7, false, shares, &query, NOW)).unwrap();
        assert_eq!(Answer::parse(&body).unwrap().checks.len(), 2 * MOST_CHECKS);
    }

    #[test]
    fn what_no_nodegate_would_say_is_refused() {
        let honest = String::from_utf8(answer()).unwrap();
        let padded = honest.clone() + &" ".repeat(MAX_ANSWER);
        for body in ["ok", "", &"[".repeat(10_000), &honest.replace("\"high\":67", "\"high\":101"), &padded] {
            assert_eq!(Answer::parse(body.as_bytes()), None, "{body:.60}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2048, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_damaged_answer_is_refused_or_possible(place in 0..200_usize, cut in 0..4_usize, noise in "[-0-9e\"{}:,a]{0,24}") {
            let bytes = answer();
            let place = place.min(bytes.len());
            let damaged = [&bytes[..place], noise.as_bytes(), &bytes[bytes.len().min(place + cut)..]].concat();
            for share in Answer::parse(&damaged).into_iter().flat_map(|it| it.into_state(NOW).shares.into_values()) {
                prop_assert!(share.low <= share.high && share.high <= 100 && share.as_of <= NOW);
            }
        }

        #[test]
        fn any_question_is_bounded(text in "(checks=|urgent=|max_age_ms=|[&,=%é]|[0-9]{1,30}|[a-z/]{1,9}){0,120}") {
            let query = Query::parse(&text);
            prop_assert!(query.checks.len() <= MOST_CHECKS && query.urgent.len() <= MOST_CHECKS);
        }
    }
}
