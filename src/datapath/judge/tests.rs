use std::net::SocketAddr;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;
use crate::health::catalogue::checks::OK;
use crate::health::{Outcome, Reason};
use crate::kernel::net::Answer::*;
use crate::rules::{self, Backends, Endpoints, Hook, Owner, Path, Stop, Wiring};

fn pod(node: u8, reach: Reach, answer: Answer) -> Backend {
    Backend { address: SocketAddr::from(([10, 244, node, 2], 80)), reach, answer }
}

fn remote(node: u8, answer: Answer) -> Backend {
    pod(node, Reach::Peer([10, 80, 0, node].into()), answer)
}

fn stop() -> Stop {
    Stop {
        backend: "nftables",
        family: "inet",
        table: "site".into(),
        chain: "guard".into(),
        hook: Hook::Forward,
        rule: Some("drop".into()),
        verdict: rules::Verdict::Drop,
        certain: true,
        owner: Owner::Host,
        random: false,
        of_reply: false,
        sender_matters: false,
        reverse_path: false,
        interface_matters: false,
        source_matters: false,
        sources: Vec::new(),
    }
}

/// A Service on a sound, proven node, whose outside probe has passed before and now times out.
fn service(inside: Answer, backends: Vec<Backend>) -> Evidence {
    let addresses = backends.iter().map(|backend| backend.address).collect();
    let (name, endpoints) = ("default/web".into(), Endpoints::Some);
    Evidence {
        target: SocketAddr::from(([10, 80, 0, 1], 30080)),
        serving: Serving::Service { name, endpoints, backends: Backends { addresses, ..Backends::default() } },
        outside: Some(Silent),
        as_uplink: true,
        inside,
        proxy: Some(Wiring::Intact),
        backends,
        history: History { passed_outside: true, proven: true, ..History::default() },
        ..Evidence::default()
    }
}

fn stopped(stop: Stop) -> Evidence {
    Evidence { path: Path { stop: Some(stop), ..Path::default() }, ..service(Accepted, vec![remote(2, Accepted)]) }
}

#[track_caller]
fn is(evidence: &Evidence, outcome: Outcome, reason: Reason) {
    let observation = judge(evidence).observation;
    assert_eq!((observation.outcome, observation.reason), (outcome, reason), "{}", observation.evidence);
}

#[track_caller]
fn inside_decides(evidence: &Evidence) {
    is(evidence, Outcome::Pass, OK);
    assert!(judge(evidence).doubt.is_some());
}

#[test]
fn a_rule_ejects_unless_it_may_stop_our_probe_alone() {
    is(&stopped(stop()), Outcome::Fail, PACKET_DROPPED);
    is(&stopped(Stop { interface_matters: true, ..stop() }), Outcome::Fail, PACKET_DROPPED);
    inside_decides(&Evidence { as_uplink: false, ..stopped(Stop { interface_matters: true, ..stop() }) });
    inside_decides(&stopped(Stop { interface_matters: true, of_reply: true, ..stop() }));
    inside_decides(&stopped(Stop { sender_matters: true, ..stop() }));
    inside_decides(&stopped(Stop { owner: Owner::NetworkPolicy("Calico"), ..stop() }));
    inside_decides(&stopped(Stop { owner: Owner::SourceRanges, ..stop() }));
    inside_decides(&stopped(Stop { random: true, ..stop() }));
    inside_decides(&stopped(Stop { reverse_path: true, ..stop() }));
}

#[test]
fn a_firewall_that_stops_both_probes_but_not_the_uplink_only_warns() {
    let evidence = Evidence { as_uplink: false, inside: Silent, ..stopped(Stop { interface_matters: true, ..stop() }) };
    is(&evidence, Outcome::Warn, OUTSIDE_PROBE_INCONCLUSIVE);
    let dead = pod(1, Reach::Here, Refused);
    is(
        &Evidence { serving: Serving::HostPort(dead.address), backends: vec![dead], ..evidence },
        Outcome::Fail,
        SERVER_NOT_ANSWERING,
    );
}

#[test]
fn a_rule_that_was_only_guessed_stays_out_of_the_evidence() {
    let observation = judge(&stopped(Stop { certain: false, ..stop() })).observation;
    assert_eq!(observation.reason, OUTSIDE_UNREACHABLE);
    assert!(!observation.evidence.contains("guard") && observation.guess.unwrap().contains("guard"));
}

#[test]
fn an_unexplained_failure_counts_only_where_the_probe_has_passed() {
    let evidence = service(Accepted, vec![remote(2, Accepted)]);
    is(&evidence, Outcome::Fail, OUTSIDE_UNREACHABLE);
    inside_decides(&Evidence { history: History::default(), ..evidence.clone() });
    inside_decides(&Evidence { ebpf: true, ..evidence });
    inside_decides(&service(Accepted, vec![remote(2, Accepted), remote(3, Silent)]));
}

#[test]
fn dead_pods_eject_only_for_a_local_cause() {
    let dead = service(Silent, vec![remote(2, Silent), remote(3, Silent)]);
    is(&dead, Outcome::Warn, BACKENDS_DOWN);
    is(&Evidence { proxy_dead: true, ..dead.clone() }, Outcome::Fail, RULES_STALE);
    is(&Evidence { history: History::default(), ..dead.clone() }, Outcome::Fail, NODE_UNPROVEN);
    let beside = |other| Evidence { others: vec![vec![other]], ..dead.clone() };
    is(&beside(remote(4, Silent)), Outcome::Fail, NODE_ISOLATED);
    is(&beside(remote(4, Refused)), Outcome::Warn, BACKENDS_DOWN);
    is(&beside(remote(2, Silent)), Outcome::Warn, BACKENDS_DOWN);
    is(&service(Refused, vec![remote(2, Accepted)]), Outcome::Fail, RULES_BROKEN);
}

#[test]
fn the_default_route_is_a_fault_only_where_pods_need_routes() {
    let by_default = |lost| service(Silent, vec![pod(2, Reach::Default(lost), Silent)]);
    is(&by_default(Lost::Nothing), Outcome::Warn, BACKENDS_DOWN);
    is(&by_default(Lost::RouteVia([10, 80, 0, 2].into())), Outcome::Fail, ROUTE_MISSING);
    let mut bare = by_default(Lost::AllPeerRoutes);
    is(&bare, Outcome::Fail, ROUTE_MISSING);
    let answering = pod(3, Reach::Default(Lost::AllPeerRoutes), Accepted);
    is(&Evidence { others: vec![vec![answering]], ..bare.clone() }, Outcome::Warn, BACKENDS_DOWN);
    bare.history.pods_by_default_route = true;
    is(&bare, Outcome::Warn, BACKENDS_DOWN);
}

#[test]
fn an_unserved_port_blames_the_rules_that_served_it() {
    let flushed = || Some(Wiring::Flushed("empty".into()));
    let after = |served_by, proxy: Option<Wiring>| Evidence {
        serving: Serving::Nothing,
        portmap: proxy.clone(),
        proxy,
        history: History { served_by, ..History::default() },
        ..service(Refused, Vec::new())
    };
    is(&after(None, flushed()), Outcome::Fail, RULES_MISSING);
    is(&after(Some(ServerKind::HostPort), flushed()), Outcome::Fail, HOSTPORT_RULES_MISSING);
    is(&after(Some(ServerKind::HostListener), flushed()), Outcome::Fail, PORT_NOT_SERVED);
    is(&after(Some(ServerKind::Service), Some(Wiring::Intact)), Outcome::Fail, PORT_NOT_SERVED);
}

#[test]
fn nodeports_is_out_only_when_no_sampled_port_works() {
    let (pass, dropped) = (Observation::pass(""), Observation::fail(PACKET_DROPPED, ""));
    let (down, away) = (Observation::warn(BACKENDS_DOWN, ""), Observation::fail(NO_LOCAL_ENDPOINTS, ""));
    let outcome = |ingress: &[&Observation], sample: &[Option<&Observation>], wiring| {
        let ingress = ingress.iter().map(|seen| Sampled { ingress: true, observation: Some(seen) });
        let sample = sample.iter().map(|observation| Sampled { ingress: false, observation: *observation });
        nodeports(&ingress.chain(sample).collect::<Vec<_>>(), wiring).map(|verdict| verdict.outcome)
    };
    assert_eq!(outcome(&[], &[Some(&dropped), Some(&pass), None], None), Some(Outcome::Pass));
    assert_eq!(outcome(&[], &[Some(&dropped), None], None), None);
    assert_eq!(outcome(&[], &[Some(&dropped), Some(&down)], None), Some(Outcome::Fail));
    assert_eq!(outcome(&[], &[Some(&away), Some(&down)], None), Some(Outcome::Warn));
    assert_eq!(outcome(&[&dropped], &[Some(&pass)], None), Some(Outcome::Fail));
    assert_eq!(outcome(&[&pass], &[Some(&dropped)], None), Some(Outcome::Warn));
    assert_eq!(outcome(&[], &[], None), Some(Outcome::Absent));
    assert_eq!(outcome(&[], &[], Some(&Wiring::Flushed("empty".into()))), Some(Outcome::Fail));
}

#[test]
fn a_failure_at_one_address_counts_only_if_the_port_worked_there() {
    let (pass, fail) = (Observation::pass(""), Observation::fail(PACKET_DROPPED, ""));
    assert_eq!(across_addresses([(&fail, false), (&pass, true)].into_iter()), Some(1));
    assert_eq!(across_addresses([(&pass, true), (&fail, true)].into_iter()), Some(1));
}

fn answers() -> impl Strategy<Value = Answer> {
    select(&[Silent, Unreachable, Refused, Accepted][..])
}

fn stops() -> impl Strategy<Value = Stop> {
    let owners = [Owner::Host, Owner::NetworkPolicy("Calico"), Owner::SourceRanges, Owner::NoEndpoints];
    (select(owners.to_vec()), any::<[bool; 4]>()).prop_map(|(owner, [certain, random, interface_matters, of_reply])| {
        Stop { owner, certain, random, interface_matters, of_reply, ..stop() }
    })
}

prop_compose! {
    /// Any answers from a Service's pods, with nothing wrong on this node.
    fn sound()(
        outside in proptest::option::of(answers()),
        inside in answers(),
        pods in proptest::collection::vec((2..5u8, answers()), 1..4),
        [as_uplink, passed_outside, ebpf] in any::<[bool; 3]>(),
    ) -> Evidence {
        let mut evidence = service(inside, pods.into_iter().map(|(node, answer)| remote(node, answer)).collect());
        evidence.history.passed_outside = passed_outside;
        Evidence { outside, as_uplink, ebpf, ..evidence }
    }
}

prop_compose! {
    fn anything()(
        sound in sound(),
        serving in select(vec![None, None, Some(Serving::Hidden), Some(Serving::Nothing), Some(Serving::Listener)]),
        stop in proptest::option::of(stops()),
        proxy in select(vec![None, Some(Wiring::Intact), Some(Wiring::JumpMissing("no jump".into()))]),
        [clients, no_forwarding, proxy_dead, proven] in any::<[bool; 4]>(),
    ) -> Evidence {
        Evidence {
            backends: if serving.is_none() { sound.backends.clone() } else { Vec::new() },
            serving: serving.unwrap_or(sound.serving.clone()),
            path: Path { stop, ..Path::default() },
            forwarding_off: no_forwarding.then(|| "net.ipv4.ip_forward".into()),
            history: History { proven, ..sound.history.clone() },
            proxy, clients, proxy_dead,
            ..sound
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_pass_takes_an_answer_and_an_answer_from_outside_is_one(evidence in anything()) {
        let from_outside = evidence.outside == Some(Accepted) || evidence.clients;
        let observation = judge(&evidence).observation;
        prop_assert!(!observation.evidence.is_empty());
        if observation.passed() {
            prop_assert!(from_outside || evidence.inside == Accepted);
        } else {
            prop_assert!(!from_outside && observation.reason != OK);
        }
    }

    #[test]
    fn our_own_listener_never_passes(evidence in anything()) {
        is(&Evidence { serving: Serving::Ourselves, ..evidence }, Outcome::Fail, PORT_NOT_SERVED);
    }

    #[test]
    fn dead_pods_never_eject_a_sound_node(evidence in sound()) {
        let some_dead = evidence.backends.iter().any(|backend| backend.answer != Accepted);
        prop_assert!(!some_dead || judge(&evidence).observation.outcome != Outcome::Fail);
    }

    #[test]
    fn a_network_policy_never_ejects(evidence in sound()) {
        let path = stopped(Stop { owner: Owner::NetworkPolicy("Calico"), ..stop() }).path;
        let verdict = judge(&Evidence { path, ..evidence });
        prop_assert_ne!(verdict.observation.outcome, Outcome::Fail);
    }

    #[test]
    fn a_dead_service_never_admits_an_unproven_node(mut evidence in sound()) {
        (evidence.outside, evidence.inside, evidence.history.proven) = (Some(Silent), Silent, false);
        prop_assert_eq!(judge(&evidence).observation.outcome, Outcome::Fail);
    }

    #[test]
    fn a_shared_cause_reads_the_same_on_every_port(a in sound(), b in sound(), port: u16, forwarding: bool) {
        let fault = |evidence| Evidence {
            outside: Some(Silent),
            forwarding_off: forwarding.then(|| "net.ipv4.ip_forward".into()),
            path: stopped(stop()).path,
            ..evidence
        };
        let (a, mut b) = (fault(a), fault(b));
        b.target.set_port(port);
        prop_assert_eq!(judge(&a).observation.outcome, Outcome::Fail);
        prop_assert_eq!(judge(&a), judge(&b));
    }
}
