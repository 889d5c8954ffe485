//! The design's rules, as examples and as properties of any history of observations.
//! The eighth, that nodegate leaves nothing behind in the kernel, is tested in the lab.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::catalogue::checks::*;
use super::catalogue::datapath::{FORWARDING_OFF, PORT_NOT_SERVED};
use super::names::*;
use super::*;
use crate::config::Config;
use Outcome::*;

const PORT: &str = "port/80";
const WITH_PORT: &str = "ports = [80]";

/// The real policies under a clock of our own. Each step is a second in which every check reports.
#[derive(Clone, Debug)]
struct Node {
    health: Health,
    config: Config,
    now: Duration,
    world: std::collections::BTreeMap<String, Observation>,
}

fn seen(outcome: Outcome) -> Observation {
    Observation::new(outcome, if outcome == Pass { OK } else { REFUSED }, "")
}

impl Node {
    fn new(config: &str) -> Self {
        let config = Config::from_text(config, "test").unwrap();
        let mut node =
            Self { health: Health::default(), config, now: Duration::from_secs(100), world: Default::default() };
        node.configure();
        node
    }

    fn configure(&mut self) {
        self.health
            .configure(self.config.checks.iter().map(|(name, check)| (name.clone(), check.policy.clone())), self.now);
    }

    fn working(config: &str) -> Self {
        let mut node = Self::new(config);
        node.set(&[KUBELET, SERVICE_PROXY, PORT], Pass).run(1);
        assert_eq!(node.reason(), OK);
        node
    }

    fn set(&mut self, names: &[&str], outcome: Outcome) -> &mut Self {
        self.world.extend(names.iter().map(|name| (name.to_string(), seen(outcome))));
        self
    }

    fn run(&mut self, seconds: u64) -> &mut Self {
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            for name in self.config.checks.keys() {
                self.health.observe(name, self.world.get(name).cloned().unwrap_or(seen(Absent)), self.now);
            }
        }
        self
    }

    fn reboot(&mut self) -> &mut Self {
        let seen = std::mem::take(&mut self.health).learned.seen;
        self.health.learned.seen = seen;
        self.configure();
        self
    }

    fn reason(&self) -> Reason {
        self.health.judge(self.now).cause.map_or(OK, |cause| cause.observation.reason)
    }

    fn ready(&self) -> bool {
        self.reason() == OK
    }

    fn seconds_until_ready(&mut self) -> u64 {
        (1..200).find(|_| self.run(1).ready()).expect("it latched")
    }
}

#[test]
fn a_runtime_or_a_warning_alone_makes_no_worker() {
    assert_eq!(Node::new("").set(&[RUNTIME, HOST, DNS], Pass).run(5).reason(), NOTHING_TO_CHECK);
}

#[test]
fn a_kubelet_with_no_ports_is_held_until_a_proxy_is_proven() {
    let mut node = Node::new("");
    assert_eq!(node.set(&[KUBELET], Pass).run(900).reason(), PROXY_UNPROVEN);
    assert!(node.set(&[SERVICE_PROXY], Pass).run(1).ready());
    assert!(Node::new(WITH_PORT).set(&[KUBELET, PORT], Pass).run(1).ready());
}

#[test]
fn a_dead_kubelet_ejects_only_after_its_grace_and_only_while_no_port_works() {
    let mut node = Node::working("");
    assert!(node.set(&[KUBELET], Absent).run(30).ready());
    assert_eq!(node.run(3).reason(), KUBELET_DOWN);
    node.health.port_works = true;
    assert!(node.run(3600).ready());
}

#[test]
fn what_was_here_is_expected_in_the_next_boot_until_it_is_forgotten() {
    let mut node = Node::working("");
    node.set(&[INGRESS], Pass).run(1).set(&[INGRESS], Absent).run(2);
    assert_eq!(node.reason(), INGRESS_DOWN);
    let cause = node.reboot().run(900).health.judge(Duration::from_secs(1004)).cause.unwrap();
    assert!(cause.observation.evidence.contains("nodegate forget ingress"), "{cause:?}");
    assert!(node.health.forget(INGRESS, node.now));
    assert!(node.ready() && node.run(60).ready());
}

#[test]
fn an_ingress_that_is_rolled_out_ejects_nobody_until_it_has_worked() {
    let mut node = Node::working("");
    node.world.insert(INGRESS.into(), Observation::fail(INGRESS_NOT_READY, "").certain());
    assert!(node.clone().run(600).ready());
    assert_eq!(node.clone().reboot().run(1).reason(), INGRESS_NOT_READY);
    let not_ready = node.world.clone();
    node.set(&[INGRESS], Pass).run(1).world = not_ready;
    assert_eq!(node.run(1).reason(), INGRESS_NOT_READY, "its own word counts at once");
}

#[test]
fn each_flip_needs_a_longer_good_spell_and_calm_forgives() {
    let mut node = Node::working(WITH_PORT);
    let flip = |node: &mut Node| node.set(&[PORT], Fail).run(1).set(&[PORT], Pass).seconds_until_ready() - 1;
    assert_eq!(Vec::from_iter((0..9).map(|_| flip(&mut node))), [0, 1, 2, 4, 8, 16, 32, 60, 60]);
    assert_eq!(flip(node.run(120)), 0);
}

#[test]
fn a_moment_of_blindness_is_no_recovery() {
    let mut node = Node::working(WITH_PORT);
    assert!(!node.set(&[PORT], Fail).run(1).set(&[PORT], Unknown).run(5).ready());
    assert!(node.run(6).ready());
}

#[test]
fn a_check_added_by_a_reload_ejects_only_once_it_has_failed() {
    let mut node = Node::working(WITH_PORT);
    node.config = Config::from_text("ports = [80, 443]", "test").unwrap();
    node.configure();
    assert!(node.ready());
    assert!(!node.set(&["port/443"], Fail).run(1).ready());
}

#[test]
fn a_mute_overrules_a_check_until_it_expires() {
    let mut node = Node::new(WITH_PORT);
    node.health.mutes.insert(PORT.into(), node.now + Duration::from_secs(10));
    assert!(node.set(&[PORT], Fail).run(9).ready());
    assert!(!node.run(1).ready());
}

#[test]
fn the_root_cause_is_shown_and_its_echoes_are_folded() {
    let mut node = Node::new("ports = [80, 443]");
    node.set(&[KUBELET, SERVICE_PROXY, INGRESS], Pass).run(1).set(&[KUBELET, SERVICE_PROXY, INGRESS], Absent);
    node.world.extend([PORT, "port/443"].map(|name| (name.into(), Observation::fail(PORT_NOT_SERVED, name))));
    let verdict = node.reboot().run(1).health.judge(Duration::from_secs(102));
    assert_eq!(verdict.cause.unwrap().observation.reason, KUBELET_DOWN);
    assert_eq!(verdict.checks.iter().filter(|check| check.folded).count(), 4);

    node.set(&[KUBELET, SERVICE_PROXY], Pass).world.insert(PORT.into(), Observation::fail(FORWARDING_OFF, ""));
    assert_eq!(node.run(1).reason(), FORWARDING_OFF);
}

#[test]
fn every_code_is_declared_once() {
    let codes: std::collections::BTreeSet<&str> = Reason::all().map(|reason| reason.code).collect();
    assert_eq!(codes.len(), Reason::all().count());
}

const FULL: &str = "ports = [80]\n[checks.own]\nkind = 'tcp'\naddress = '127.0.0.1:1'";
const DECIDING: [&str; 6] = [RUNTIME, KUBELET, SERVICE_PROXY, INGRESS, PORT, "own"];
const SHARED: [&str; 4] = [API_SERVER, DNS, HOST, LB];

type History = Vec<(&'static str, Outcome, u64)>;

fn history(names: &'static [&'static str], outcomes: &'static [Outcome]) -> impl Strategy<Value = History> {
    prop::collection::vec((prop::sample::select(names), prop::sample::select(outcomes), 0..40_u64), 0..25)
}

fn anything() -> impl Strategy<Value = History> {
    history(&DECIDING, &[Pass, Warn, Fail, Unknown, Absent])
}

fn after(history: &History) -> Node {
    let mut node = Node::new(FULL);
    for (name, outcome, seconds) in history {
        node.set(&[name], *outcome).run(*seconds);
    }
    node
}

fn recovered(history: &History) -> Node {
    let mut node = after(history);
    node.set(&DECIDING, Pass).run(62);
    node
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn rule_1_a_failing_gate_means_503_with_its_reason(history in anything(), gate in prop::sample::select(&[PORT, "own"][..])) {
        let mut node = recovered(&history);
        let now = node.set(&[gate], Fail).run(3).now;
        prop_assert_eq!(node.health.judge(now).cause.unwrap().check.unwrap(), gate);
    }

    #[test]
    fn rule_2_faults_elsewhere_eject_nobody(
        before in anything(), shared in history(&SHARED, &[Pass, Warn, Fail, Unknown]), elsewhere in history(&DECIDING, &[Pass, Warn]),
    ) {
        let mut node = recovered(&before);
        for (name, outcome, seconds) in shared.iter().chain(&elsewhere) {
            prop_assert!(node.set(&[name], *outcome).run(*seconds).ready());
        }
    }

    #[test]
    fn rule_3_no_timer_admits_an_unproven_node(before in anything(), unproven in history(&DECIDING, &[Fail, Unknown, Absent])) {
        let mut node = after(&before);
        prop_assert!(!node.reboot().set(&DECIDING, Unknown).ready());
        for (name, outcome, seconds) in &unproven {
            prop_assert!(!node.set(&[name], *outcome).run(*seconds).ready());
        }
    }

    #[test]
    fn rule_4_a_missing_component_holds_the_next_boot(history in anything(), gone in prop::sample::select(&DECIDING[..4])) {
        let mut node = recovered(&history);
        node.reboot().health.port_works = true;
        prop_assert!(!node.set(&[gone], Absent).run(300).ready());
        node.health.forget(gone, node.now);
        prop_assert!(node.run(1).ready());
    }

    #[test]
    fn rule_5_unknown_leaves_it_to_the_other_evidence(before in anything(), blind in history(&DECIDING, &[Pass, Unknown])) {
        let mut node = recovered(&before);
        for (name, outcome, seconds) in &blind {
            prop_assert!(node.set(&[name], *outcome).run(*seconds).ready());
        }
        prop_assert!(!node.set(&[PORT], Fail).run(1).ready());
    }

    #[test]
    fn rule_6_nothing_latches_and_one_lost_probe_changes_nothing(history in anything(), blip in prop::sample::select(&[KUBELET, INGRESS, "own"][..])) {
        let mut node = recovered(&history);
        prop_assert!(node.ready() && node.set(&[blip], Fail).run(1).ready() && node.set(&[blip], Pass).run(1).ready());
    }

    #[test]
    fn rule_6_a_reload_or_a_restart_changes_no_answer(history in anything()) {
        let mut node = after(&history);
        let reason = node.reason();
        node.configure();
        prop_assert_eq!(node.reason(), reason);

        let mut next = Node { now: node.now, ..Node::new(FULL) };
        let carried = serde_json::to_string(&std::collections::BTreeMap::from_iter(node.health.tracks())).unwrap();
        next.health.learned = node.health.learned.clone();
        next.health.resume(serde_json::from_str(&carried).unwrap(), node.ready(), node.now);
        prop_assert_eq!(next.reason(), reason);
    }

    #[test]
    fn rule_7_old_evidence_supports_no_200(history in anything(), silence in 15..100_000_u64) {
        let mut node = recovered(&history);
        node.now += Duration::from_secs(silence);
        prop_assert_eq!(node.reason(), STALLED);
        prop_assert!(node.run(1).ready(), "a stall is not held against the node");
    }
}
