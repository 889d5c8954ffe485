//! The rules of the verdict, on a node that has no peers.

use nodegate::datapath::monitor::Event;
use nodegate::health::catalogue::checks::{OK, PROBE_ERROR};
use nodegate::health::catalogue::datapath::*;
use nodegate::health::{Reason, State};

use crate::each;
use crate::model::Fault::{self, *};
use crate::model::{Fleet, INGRESS, LOCAL, OTHER, Setup, Verdict, WEB};

/// A port, a fault, and what the port's check then says.
const FINDINGS: &[(u16, &[Fault], State, Reason)] = &[
    (WEB, &[Dropped(WEB)], State::Fail, PACKET_DROPPED),
    (WEB, &[RulesFlushed], State::Fail, RULES_MISSING),
    (WEB, &[ForwardingOff], State::Fail, FORWARDING_OFF),
    (WEB, &[Deleted(WEB)], State::Fail, PORT_NOT_SERVED),
    (WEB, &[RoutesMissing], State::Warn, ROUTE_MISSING),
    (WEB, &[MasqueradeMissing], State::Warn, MASQUERADE_MISSING),
    (WEB, &[DroppedAtRandom(80)], State::Warn, PACKET_DROPPED),
    (WEB, &[Loss(60)], State::Warn, CONNECTIONS_FAILING),
    (WEB, &[Dead(WEB, 1)], State::Warn, BACKENDS_DOWN),
    (WEB, &[Dead(WEB, 0), Dead(WEB, 1), Dead(WEB, 2)], State::Warn, BACKENDS_DOWN),
    (WEB, &[Hung(WEB, 0), Hung(WEB, 1), Hung(WEB, 2)], State::Warn, BACKENDS_DOWN),
    (WEB, &[DataDropped], State::Warn, DATA_DROPPED),
    (WEB, &[MtuBlackHole], State::Warn, MTU_BLACK_HOLE),
    (WEB, &[NoDefaultRoute], State::Warn, NO_RETURN_PATH),
    (LOCAL, &[NoLocalPod], State::Fail, NO_LOCAL_ENDPOINTS),
    (LOCAL, &[Hung(LOCAL, 0)], State::Fail, SERVER_NOT_ANSWERING),
    (INGRESS, &[Dropped(INGRESS)], State::Fail, PACKET_DROPPED),
    (INGRESS, &[Deleted(INGRESS)], State::Fail, PORT_NOT_SERVED),
    (INGRESS, &[Crashed(INGRESS, 0)], State::Fail, SERVER_NOT_ANSWERING),
    (INGRESS, &[Dead(INGRESS, 0)], State::Fail, SERVER_NOT_ANSWERING),
    (INGRESS, &[Hung(INGRESS, 0)], State::Fail, SERVER_NOT_ANSWERING),
];

/// Each kills its port outright, and the kernel announces it.
const BLACK_HOLES: [(u16, Fault); 6] = [
    (WEB, Dropped(WEB)),
    (WEB, RulesFlushed),
    (WEB, ForwardingOff),
    (LOCAL, NoLocalPod),
    (INGRESS, Dropped(INGRESS)),
    (INGRESS, Deleted(INGRESS)),
];

/// Flap damping holds a node out for a minute at most.
const SETTLED: u64 = 75_000;

fn running(port: u16, seed: u64) -> Fleet {
    Setup::new(1, &[port]).running(seed)
}

#[track_caller]
fn assert_finding(fleet: &Fleet, state: State, reason: Reason) {
    let expected = Verdict { cause: (state == State::Fail).then_some(reason), checks: vec![(state, reason)] };
    assert!(*fleet.nodes[0].verdict() == expected, "expected {expected:?} of {}", fleet.story(0));
}

#[test]
fn each_fault_is_named_for_as_long_as_it_lasts() {
    each(FINDINGS, 2, |(port, faults, state, reason), seed| {
        let mut fleet = running(*port, seed);
        let since = fleet.now;
        fleet.inflict([0], faults);
        fleet.run(15_000);
        for _ in 0..30 {
            assert_finding(&fleet, *state, *reason);
            fleet.run(500);
        }
        fleet.repair([0], faults);
        fleet.becomes(&[], 7_000);
        fleet.run(20_000);
        assert_finding(&fleet, State::Pass, OK);
        fleet.assert_moves(since, |_| if *state == State::Fail { 2 } else { 0 });
    });
}

#[test]
fn the_cause_shown_is_the_present_one() {
    let failures = || FINDINGS.iter().filter(|row| row.2 == State::Fail);
    let pairs = failures().flat_map(|a| failures().filter(move |b| a.0 == b.0 && a.1 != b.1).map(move |b| (a, b)));
    each(pairs, 1, |((port, first, ..), (_, second, state, reason)), seed| {
        let mut fleet = running(*port, seed);
        fleet.inflict([0], first);
        fleet.becomes(&[0], 8_000);
        fleet.run(2_000);
        fleet.inflict([0], second);
        fleet.repair([0], first);
        fleet.run(12_000);
        assert_finding(&fleet, *state, *reason);
    });
}

#[test]
fn also_when_it_changes_in_the_middle_of_an_examination() {
    let (dead, rule) = (Dead(INGRESS, 0), Dropped(INGRESS));
    let changes = [(dead, rule, PACKET_DROPPED), (rule, Crashed(INGRESS, 0), SERVER_NOT_ANSWERING)];
    each(
        changes.into_iter().flat_map(|it| (50..500).step_by(50).map(move |pause| (it, pause))),
        1,
        |((first, second, reason), pause), seed| {
            let mut fleet = running(INGRESS, seed);
            fleet.inflict([0], &[*first, dead]);
            fleet.run(1);
            fleet.with(0, |node, now| node.start(false, now));
            fleet.run(*pause);
            fleet.repair([0], &[*first, dead]);
            fleet.inflict([0], &[*second]);
            fleet.run(8_000);
            assert_finding(&fleet, State::Fail, *reason);
        },
    );
}

#[test]
fn the_same_state_gives_the_same_verdict_whatever_came_before() {
    each([WEB, INGRESS], 20, |port, seed| {
        let mut fleet = running(*port, seed);
        let rows = Vec::from_iter(FINDINGS.iter().filter(|row| row.0 == *port));
        let mut faults = Vec::from_iter(rows.iter().flat_map(|row| row.1).copied());
        faults.extend([RulesUnreadable, CannotProbe]);
        for _ in 0..12 {
            let fault = faults[fleet.rng.usize(..faults.len())];
            match fleet.rng.u8(..10) {
                0..4 => fleet.inflict([0], &[fault]),
                4..6 => fleet.repair([0], &faults),
                6 => fleet.with(0, |node, now| node.start(false, now)),
                7 => fleet.with(0, |node, now| node.start(true, now)),
                8 => fleet.with(0, |node, _| node.inputs.forget += 1),
                _ => fleet.with(0, |node, now| node.reload(&[*port], now)),
            }
            let longest = [100, 1_000, 8_000][fleet.rng.usize(..3)];
            let pause = fleet.rng.u64(1..longest);
            fleet.run(pause);
        }
        fleet.repair([0], &faults);
        let sound = (*port, &[][..], State::Pass, OK);
        let (_, last, state, reason) = **rows.get(fleet.rng.usize(..rows.len() * 3 / 2)).unwrap_or(&&sound);
        // Silence is a failure only of a server that has been seen to close, and a new boot must be proven.
        if last.len() > 1 || matches!(last, [Hung(..) | DataDropped]) {
            fleet.run(20_000);
        }
        fleet.inflict([0], last);
        fleet.run(if state == State::Fail { 15_000 } else { SETTLED });
        assert_finding(&fleet, state, reason);
    });
}

#[test]
fn a_restart_or_forget_moves_no_node() {
    each(FINDINGS, 1, |(port, faults, state, reason), seed| {
        let mut fleet = running(*port, seed);
        fleet.with(0, |node, now| node.start(false, now));
        fleet.stays(3_000);
        fleet.inflict([0], faults);
        fleet.run(15_000);
        fleet.with(0, |node, now| node.start(false, now));
        fleet.stays(15_000);
        assert_finding(&fleet, *state, *reason);
        fleet.repair([0], faults);
        fleet.with(0, |node, _| node.inputs.forget += 1);
        fleet.becomes(&[], 7_000);
        fleet.stays(3_000);
    });
}

#[test]
fn a_glitch_changes_nothing() {
    each(FINDINGS, 2, |(port, faults, ..), seed| {
        let mut fleet = running(*port, seed);
        let changes = fleet.nodes[0].history.len();
        for _ in 0..3 {
            let (length, pause) = (fleet.rng.u64(100..400), fleet.rng.u64(2_000..4_000));
            fleet.inflict([0], faults);
            fleet.run(length);
            fleet.repair([0], faults);
            fleet.run(pause);
        }
        assert_eq!(fleet.nodes[0].history.len(), changes, "{}", fleet.story(0));
    });
}

#[test]
fn a_server_may_pause_for_three_seconds() {
    // With its accept queue full, it leaves even the SYN unanswered.
    let pauses = [INGRESS, LOCAL].into_iter().flat_map(|port| [(port, Hung(port, 0)), (port, Dead(port, 0))]);
    each(pauses, 4, |(port, fault), seed| {
        let mut fleet = running(*port, seed);
        for _ in 0..3 {
            fleet.inflict([0], &[*fault]);
            fleet.stays(3_000);
            fleet.repair([0], &[*fault]);
            let pause = fleet.rng.u64(2_000..6_000);
            fleet.stays(pause);
        }
    });
}

#[test]
fn a_black_hole_is_out_within_a_second() {
    each(BLACK_HOLES, 1, |(port, fault), round| {
        let time = |seed| {
            let mut fleet = running(*port, 9 * round + seed);
            fleet.inflict([0], &[*fault]);
            fleet.becomes(&[0], 2_500)
        };
        let mut times = Vec::from_iter((0..9).map(time));
        times.sort_unstable();
        assert!(times[4] <= 1_000, "{times:?}");
    });
}

#[test]
fn a_hung_local_server_is_out_within_eight_seconds() {
    each(
        [(INGRESS, Hung(INGRESS, 0)), (INGRESS, Dead(INGRESS, 0)), (LOCAL, Hung(LOCAL, 0))],
        5,
        |(port, fault), seed| {
            let mut fleet = running(*port, seed);
            fleet.inflict([0], &[*fault]);
            fleet.becomes(&[0], 8_000);
        },
    );
}

#[test]
fn a_finding_that_cannot_be_renewed_expires() {
    each([&[][..], &[Dropped(WEB)], &[Dead(WEB, 1)], &[MtuBlackHole]], 2, |faults, seed| {
        let mut fleet = running(WEB, seed);
        fleet.inflict([0], faults);
        fleet.run(12_000);
        let before = fleet.nodes[0].verdict().clone();
        fleet.inflict([0], &[CannotProbe]);
        fleet.run(20_000);
        assert_finding(&fleet, State::Unknown, PROBE_ERROR);
        fleet.repair([0], &[CannotProbe]);
        fleet.run(12_000);
        assert!(*fleet.nodes[0].verdict() == before, "{}", fleet.story(0));
    });
}

#[test]
fn rules_that_cannot_be_read_take_no_sound_node_out() {
    each([&[WEB][..], &[LOCAL], &[INGRESS], &[]], 2, |ports, seed| {
        let mut fleet = Setup::new(1, ports).running(seed);
        fleet.inflict([0], &[RulesUnreadable]);
        fleet.with(0, |node, now| node.tell(Event::RulesChanged, now));
        fleet.stays(20_000);
        fleet.repair([0], &[RulesUnreadable]);
        fleet.stays(5_000);
    });
}

#[test]
fn unproven_is_not_ready() {
    let all_dead = &[Dead(WEB, 0), Dead(WEB, 1), Dead(WEB, 2)][..];
    let dead = FINDINGS.iter().filter(|row| row.2 == State::Fail).map(|row| (row.0, row.1));
    each(dead.chain([(WEB, all_dead), (WEB, &[CannotProbe])]), 1, |(port, faults), seed| {
        let mut fleet = running(*port, seed);
        fleet.inflict([0], faults);
        fleet.run(1);
        fleet.with(0, |node, now| node.start(true, now));
        fleet.assert_out(&[0]);
        fleet.run(1);
        fleet.stays(30_000);
        fleet.repair([0], faults);
        fleet.becomes(&[], 7_000);
    });
}

#[test]
fn a_reload_admits_no_dead_node() {
    each([(&[WEB][..], &[][..]), (&[], &[WEB]), (&[WEB], &[OTHER])], 3, |(before, after), seed| {
        let mut fleet = Setup { ports: before.to_vec(), ..Setup::new(1, &[]) }.running(seed);
        fleet.inflict([0], &[ForwardingOff]);
        fleet.becomes(&[0], 3_000);
        let since = fleet.now;
        fleet.with(0, |node, now| node.reload(after, now));
        fleet.run(10_000);
        fleet.assert_moves(since, |_| 0);
    });
}

#[test]
fn without_ports_the_node_goes_by_what_it_finds() {
    let all_dropped = &[Dropped(WEB), Dropped(OTHER), Dropped(LOCAL), Dropped(INGRESS)][..];
    let out = [&[RulesFlushed][..], &[ForwardingOff], &[Dropped(INGRESS)], &[Hung(INGRESS, 0)], all_dropped];
    let kept = [&[Deleted(WEB)][..], &[Dropped(WEB)], &[NoLocalPod], &[Dead(OTHER, 0), Dead(OTHER, 1), Dead(OTHER, 2)]];
    each(out.map(|it| (it, &[0][..])).into_iter().chain(kept.map(|it| (it, &[][..]))), 2, |(faults, out), seed| {
        let mut fleet = Setup::new(1, &[]).running(seed);
        let since = fleet.now;
        fleet.inflict([0], faults);
        fleet.becomes(out, 8_000);
        fleet.stays(10_000);
        fleet.repair([0], faults);
        fleet.becomes(&[], 7_000);
        fleet.stays(3_000);
        fleet.assert_moves(since, |_| 2 * out.len());
    });
}
