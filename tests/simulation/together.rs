//! Fleets whose nodes compare notes.

use nodegate::health::State;
use nodegate::health::catalogue::datapath::{MASQUERADE_MISSING, PACKET_DROPPED};

use crate::each;
use crate::model::Fault::{self, *};
use crate::model::{Conduct, Fleet, INGRESS, OTHER, Setup, WEB};

/// Faults that leave a node on which `WEB` and `OTHER`, or `INGRESS` and `OTHER`, are configured serving somebody.
const SHARED: &[(u16, &[Fault])] = &[
    (WEB, &[Deleted(WEB)]),
    (WEB, &[Dropped(WEB)]),
    (WEB, &[Dead(WEB, 1)]),
    (WEB, &[Hung(WEB, 1)]),
    (WEB, &[Dead(WEB, 0), Dead(WEB, 1), Dead(WEB, 2)]),
    (WEB, &[Hung(WEB, 0), Hung(WEB, 1), Hung(WEB, 2)]),
    (WEB, &[DroppedAtRandom(50)]),
    (WEB, &[Loss(20)]),
    (WEB, &[MtuBlackHole]),
    (WEB, &[Dead(WEB, 1), MtuBlackHole]),
    (WEB, &[Dead(WEB, 1), DataDropped]),
    (WEB, &[Dead(WEB, 1), Hung(WEB, 2)]),
    (WEB, &[DataDropped]),
    (WEB, &[NoDefaultRoute]),
    (WEB, &[DatabaseDown]),
    (INGRESS, &[Deleted(INGRESS)]),
];

/// Faults of node 0, and the time in which it must leave.
const LONE: &[(u16, &[Fault], u64)] = &[
    (WEB, &[ForwardingOff], 2_000),
    (WEB, &[RulesFlushed], 2_000),
    (WEB, &[Dropped(WEB)], 8_000),
    (WEB, &[Deleted(WEB)], 8_000),
    (WEB, &[RoutesMissing], 8_000),
    (WEB, &[MasqueradeMissing], 8_000),
    (WEB, &[Dead(WEB, 0), Dead(WEB, 1), Dead(WEB, 2)], 8_000),
    (WEB, &[DroppedAtRandom(80)], 8_000),
    (WEB, &[NoDefaultRoute], 8_000),
    (WEB, &[DatabaseDown], 8_000),
    (WEB, &[DataDropped], 12_000),
    (WEB, &[MtuBlackHole], 15_000),
    (WEB, &[TunnelMtuBlackHole], 30_000),
    (INGRESS, &[Hung(INGRESS, 0)], 12_000),
    (INGRESS, &[Crashed(INGRESS, 0)], 8_000),
];

fn setup(nodes: usize, port: u16, faults: &[Fault]) -> Setup {
    Setup { has_database: faults.contains(&DatabaseDown), ..Setup::new(nodes, &[port, OTHER]) }
}

fn share(fleet: &mut Fleet, faults: &[Fault], lasts: u64, afterwards: u64) {
    fleet.inflict(fleet.all(), faults);
    fleet.stays(lasts);
    fleet.repair(fleet.all(), faults);
    fleet.stays(afterwards);
}

/// The nodes leave once and return once, and no other moves.
#[track_caller]
fn leave_and_return(fleet: &mut Fleet, nodes: &[usize], faults: &[Fault], within: u64) {
    let since = fleet.now;
    fleet.inflict(nodes.iter().copied(), faults);
    fleet.becomes(nodes, within);
    fleet.stays(12_000);
    fleet.repair(nodes.iter().copied(), faults);
    fleet.becomes(&[], 15_000);
    fleet.stays(3_000);
    fleet.assert_moves(since, |node| if nodes.contains(&node) { 2 } else { 0 });
}

#[test]
fn no_shared_failure_shrinks_the_pool_nor_does_its_repair() {
    each(SHARED.iter().flat_map(|row| [(3, row), (8, row)]), 1, |(nodes, (port, faults)), seed| {
        share(&mut setup(*nodes, *port, faults).running(seed), faults, 20_000, 15_000);
    });
}

#[test]
fn nor_does_a_dead_pod_under_session_affinity() {
    each([(3, Dead(WEB, 1)), (8, Dead(WEB, 1)), (8, Hung(WEB, 1))], 1, |(nodes, fault), seed| {
        let mut fleet = Setup { sticky: true, ..Setup::new(*nodes, &[WEB]) }.running(seed);
        share(&mut fleet, &[*fault], 30_000, 15_000);
    });
}

#[test]
fn nor_does_an_ingress_that_hangs_or_rolls_on_all_nodes_at_once() {
    each(
        [Hung as fn(u16, usize) -> Fault, Dead, Crashed].map(|it| [0, 1, 2].map(|node| it(INGRESS, node))),
        1,
        |faults, seed| {
            share(&mut setup(3, INGRESS, faults).running(seed), faults, 15_000, 15_000);
        },
    );
}

#[test]
fn nor_does_a_reload_that_adds_a_mistyped_port() {
    each([3], 2, |nodes, seed| {
        let mut fleet = Setup::new(*nodes, &[WEB]).running(seed);
        for node in fleet.all() {
            fleet.with(node, |node, now| node.reload(&[WEB, 8080], now));
            fleet.stays(2_000);
        }
        fleet.stays(10_000);
    });
}

#[test]
fn nor_does_one_that_mistypes_the_only_port() {
    each([3, 8], 2, |nodes, seed| {
        let mut fleet = Setup::new(*nodes, &[WEB]).running(seed);
        for node in fleet.all() {
            fleet.with(node, |node, now| node.reload(&[8080], now));
            fleet.stays(1_000 / *nodes as u64);
        }
        fleet.stays(15_000);
    });
}

#[test]
fn nodes_that_boot_with_such_a_typo_are_admitted() {
    each([3], 4, |nodes, seed| {
        let mut fleet = Setup::new(*nodes, &[WEB]).running(seed);
        for node in fleet.all() {
            fleet.with(node, |node, now| node.boot_with(&[8080], now));
        }
        fleet.run(5_000);
        fleet.becomes(&[], 1_000);
        fleet.stays(15_000);
    });
}

#[test]
fn a_lone_faulty_node_leaves_and_returns() {
    each(LONE, 2, |(port, faults, within), seed| {
        leave_and_return(&mut setup(3, *port, faults).running(seed), &[0], faults, *within);
    });
}

#[test]
fn it_stays_out_over_a_restart_and_a_boot() {
    each(LONE.iter().flat_map(|row| [(row, false), (row, true)]), 1, |((port, faults, within), is_new_boot), seed| {
        let mut fleet = setup(3, *port, faults).running(seed);
        fleet.inflict([0], faults);
        fleet.becomes(&[0], *within);
        fleet.run(3_000);
        fleet.with(0, |node, now| node.start(*is_new_boot, now));
        fleet.stays(15_000);
    });
}

#[test]
fn it_leaves_while_all_have_a_dead_pod_too() {
    each(LONE.iter().filter(|row| row.0 == WEB && row.1.len() == 1), 1, |(port, faults, _), seed| {
        let mut fleet = Setup { has_database: true, ..Setup::new(4, &[*port]) }.running(seed);
        fleet.inflict(fleet.all(), &[Dead(WEB, 1)]);
        fleet.stays(10_000);
        fleet.inflict([3], faults);
        fleet.becomes(&[3], 30_000);
        fleet.stays(20_000);
        fleet.repair([3], faults);
        fleet.becomes(&[], 30_000);
        fleet.stays(10_000);
    });
}

#[test]
fn a_tunnel_with_a_small_mtu_takes_out_its_node_and_not_those_that_send_to_it() {
    each([3, 8], 2, |nodes, seed| {
        let mut fleet = Setup::new(*nodes, &[WEB]).running(seed);
        fleet.inflict([0], &[TunnelMtuBlackHole]);
        fleet.inflict(1..*nodes, &[MtuBlackHoleTo(0)]);
        // Full-size probes are six seconds apart, and one in three meets the pod on this node.
        fleet.becomes(&[0], 60_000);
        fleet.stays(30_000);
    });
}

#[test]
fn full_size_packets_that_all_nodes_lose_by_chance_set_none_apart() {
    each([3, 8], 2, |nodes, seed| {
        let mut fleet = Setup::new(*nodes, &[WEB]).running(seed);
        fleet.inflict(fleet.all(), &[MtuBlackHoleAtRandom]);
        fleet.stays(60_000);
    });
}

#[test]
fn a_loss_on_top_of_a_dead_pod_is_followed_both_ways() {
    each([(DroppedAtRandom(80), 20_000), (Loss(80), 30_000)], 2, |(fault, within), seed| {
        let mut fleet = Setup::new(3, &[WEB]).running(seed);
        fleet.inflict(fleet.all(), &[Dead(WEB, 2)]);
        fleet.stays(30_000);
        leave_and_return(&mut fleet, &[0], &[*fault], *within);
    });
}

#[test]
fn a_dead_pod_does_not_hide_the_cause_of_a_second_fault() {
    each(
        [(DroppedAtRandom(80), PACKET_DROPPED), (MasqueradeMissing, MASQUERADE_MISSING)],
        2,
        |(fault, reason), seed| {
            let mut fleet = Setup::new(3, &[WEB]).running(seed);
            fleet.inflict(fleet.all(), &[Dead(WEB, 2)]);
            fleet.stays(10_000);
            fleet.inflict([0], &[*fault]);
            fleet.becomes(&[0], 45_000);
            fleet.stays(15_000);
            fleet.with(0, |node, _| assert_eq!(node.verdict().cause, Some(*reason)));
        },
    );
}

#[test]
fn it_leaves_while_all_have_a_hung_pod() {
    each([(NoDefaultRoute, 8_000), (DataDropped, 45_000)], 2, |(fault, within), seed| {
        let mut fleet = Setup::new(3, &[WEB]).running(seed);
        fleet.inflict(fleet.all(), &[Hung(WEB, 2)]);
        fleet.stays(60_000);
        fleet.inflict([0], &[*fault]);
        fleet.becomes(&[0], *within);
        fleet.stays(15_000);
    });
}

#[test]
fn pods_that_hang_one_after_another_move_nobody() {
    each([3, 8], 2, |nodes, seed| {
        let mut fleet = Setup::new(*nodes, &[WEB]).running(seed);
        for pod in 0..3 {
            fleet.inflict(fleet.all(), &[Hung(WEB, pod)]);
            fleet.stays(60_000);
        }
    });
}

#[test]
fn it_leaves_when_a_shared_mtu_is_mended_on_the_others() {
    each([3], 4, |nodes, seed| {
        let mut fleet = Setup::new(*nodes, &[WEB]).running(seed);
        fleet.inflict(fleet.all(), &[MtuBlackHole]);
        fleet.inflict(1..*nodes, &[MtuBlackHoleTo(0)]);
        fleet.stays(20_000);
        fleet.repair(1..*nodes, &[MtuBlackHole]);
        fleet.becomes(&[0], 20_000);
    });
}

#[test]
fn it_stays_out_while_a_pod_dies_for_all() {
    each([DataDropped, MtuBlackHole, NoDefaultRoute, DroppedAtRandom(80)], 2, |fault, seed| {
        let mut fleet = Setup::new(4, &[WEB]).running(seed);
        fleet.inflict([3], &[*fault]);
        fleet.becomes(&[3], 15_000);
        share(&mut fleet, &[Dead(WEB, 1)], 20_000, 15_000);
    });
}

#[test]
fn it_leaves_however_many_have_failed_before() {
    each([Dropped(WEB), DroppedAtRandom(80)], 1, |fault, seed| {
        let mut fleet = Setup::new(3, &[WEB, OTHER]).running(seed);
        for round in 0..12 {
            fleet.inflict([round % 2], &[*fault]);
            fleet.becomes(&[round % 2], 8_000);
            fleet.repair([round % 2], &[*fault]);
            fleet.becomes(&[], 40_000);
        }
    });
}

#[test]
fn without_ports_a_shared_failure_moves_nobody_and_a_lone_one_its_node() {
    let shared = [Deleted(INGRESS), Dropped(INGRESS), Deleted(WEB), Dead(WEB, 1), NoLocalPod, MtuBlackHole];
    each(shared, 1, |fault, seed| share(&mut Setup::new(4, &[]).running(seed), &[*fault], 15_000, 10_000));
    each([RulesFlushed, Dropped(INGRESS), Hung(INGRESS, 0), NoDefaultRoute], 1, |fault, seed| {
        leave_and_return(&mut Setup::new(3, &[]).running(seed), &[0], &[*fault], 12_000);
    });
}

#[test]
fn without_ports_a_fault_beyond_the_handshake_is_seen_on_the_node_ports() {
    each([DataDropped, MtuBlackHole], 2, |fault, seed| {
        let mut fleet = Setup { node_ports: [WEB, OTHER].into(), ..Setup::new(4, &[]) }.running(seed);
        fleet.inflict(fleet.all(), &[Deleted(INGRESS)]);
        share(&mut fleet, &[Hung(WEB, 0), Hung(WEB, 1), Hung(WEB, 2)], 20_000, 15_000);
        leave_and_return(&mut fleet, &[0], &[*fault], 25_000);
    });
}

#[test]
fn a_node_with_a_dead_port_stays_out_though_its_fault_costs_its_peers_a_pod() {
    each([3, 8], 2, |nodes, seed| {
        let mut fleet = Setup::new(*nodes, &[INGRESS, WEB]).running(seed);
        fleet.inflict([0], &[Dropped(INGRESS)]);
        fleet.inflict(1..*nodes, &[Dead(WEB, 0)]);
        fleet.becomes(&[0], 8_000);
        fleet.stays(30_000);
    });
}

#[test]
fn two_nodes_that_each_lack_a_port_do_not_leave_for_each_other() {
    each([2], 4, |nodes, seed| {
        let mut fleet = Setup::new(*nodes, &[WEB, OTHER]).running(seed);
        fleet.inflict([0], &[Dropped(WEB)]);
        fleet.inflict([1], &[Dropped(OTHER)]);
        fleet.stays(20_000);
    });
}

#[test]
fn a_shared_failure_that_comes_and_goes_moves_nobody() {
    each(SHARED, 1, |(port, faults), seed| {
        let mut fleet = setup(4, *port, faults).running(seed);
        for _ in 0..4 {
            // With a second's spread at each end, a shorter one may miss some nodes, and is then not shared.
            // Full-size probes are six seconds apart.
            let shortest = if faults.contains(&MtuBlackHole) { 7_000 } else { 2_000 };
            let (lasts, afterwards) = (fleet.rng.u64(shortest..9_000), fleet.rng.u64(1_000..9_000));
            share(&mut fleet, faults, lasts, afterwards);
        }
    });
}

#[test]
fn a_black_hole_is_out_within_a_second_with_peers_too() {
    each([ForwardingOff, RulesFlushed, Dropped(WEB)], 1, |fault, round| {
        let time = |seed| {
            let mut fleet = Setup::new(3, &[WEB]).running(5 * round + seed);
            fleet.inflict([0], &[*fault]);
            fleet.becomes(&[0], 2_500)
        };
        let mut times = Vec::from_iter((0..5).map(time));
        times.sort_unstable();
        assert!(times[2] <= 1_000, "{times:?}");
    });
}

#[test]
fn two_faulty_nodes_of_three_leave() {
    each([Dropped(WEB), RoutesMissing, NoDefaultRoute, DatabaseDown], 1, |fault, seed| {
        leave_and_return(&mut setup(3, WEB, &[*fault]).running(seed), &[0, 1], &[*fault], 12_000);
    });
}

#[test]
fn a_bad_change_that_rolls_through_never_empties_the_pool() {
    each([Dropped(WEB), DatabaseDown, DroppedAtRandom(80)], 1, |fault, seed| {
        let mut fleet = setup(5, WEB, &[*fault]).running(seed);
        let since = fleet.now;
        for node in fleet.all() {
            fleet.inflict([node], &[*fault]);
            for _ in 0..800 {
                fleet.run(10);
                assert!(fleet.out().count() < 5, "the pool is empty\n{}", fleet.story(node));
            }
        }
        fleet.becomes(&[], 10_000);
        fleet.stays(5_000);
        fleet.assert_moves(since, |_| 2);
    });
}

#[test]
fn a_node_that_boots_during_a_shared_failure_is_admitted() {
    each([Deleted(WEB), Dropped(WEB), Dead(WEB, 1), DatabaseDown], 1, |fault, seed| {
        let mut fleet = setup(4, WEB, &[*fault]).build(seed);
        fleet.boot(0..3);
        fleet.becomes(&[3], 4_000);
        fleet.inflict(fleet.all(), &[*fault]);
        fleet.stays(8_000);
        fleet.boot([3]);
        fleet.becomes(&[], 8_000);
        fleet.stays(8_000);
    });
}

#[test]
fn the_pool_keeps_a_node_when_the_link_between_two_is_cut() {
    each([2, 3], 2, |nodes, seed| {
        let mut fleet = Setup::new(*nodes, &[WEB]).running(seed);
        let since = fleet.now;
        fleet.inflict([0], &[CutFrom(1)]);
        fleet.inflict([1], &[CutFrom(0)]);
        fleet.run(40_000);
        let last = nodes - 1;
        fleet.assert_moves(since, |node| usize::from(node != last));
    });
}

#[test]
fn no_peer_takes_a_sound_node_out_or_keeps_a_dead_one_in() {
    each([Conduct::Silent, Conduct::Stranger, Conduct::Claims(100), Conduct::Claims(0)], 1, |conduct, seed| {
        let mut fleet = Setup::new(3, &[WEB, OTHER]).running(seed);
        fleet.nodes[1..].iter_mut().for_each(|node| node.conduct = *conduct);
        fleet.stays(10_000);
        fleet.with(0, |node, now| node.start(true, now));
        fleet.becomes(&[], 2_000);
        leave_and_return(&mut fleet, &[0], &[ForwardingOff], 2_000);
    });
}

#[test]
fn one_liar_does_not_turn_a_shared_loss_into_a_lone_one() {
    each([Dead(WEB, 1), DatabaseDown], 1, |fault, seed| {
        let mut fleet = setup(5, WEB, &[*fault]).running(seed);
        fleet.nodes[4].conduct = Conduct::Claims(100);
        share(&mut fleet, &[*fault], 15_000, 5_000);
    });
}

#[test]
fn peers_of_another_pool_count_for_nothing() {
    each([Dead(WEB, 1), Dropped(WEB)], 1, |fault, seed| {
        let mut fleet = Setup::new(12, &[WEB, OTHER]).running(seed);
        (3..12).for_each(|node| fleet.with(node, |node, now| node.reload(&[INGRESS], now)));
        fleet.stays(30_000);
        fleet.inflict(0..3, &[*fault]);
        fleet.stays(10_000);
    });
}

#[test]
fn among_five_hundred_a_shared_failure_moves_nobody_and_a_lone_one_its_node() {
    let mut fleet = Setup::new(500, &[WEB, OTHER]).running(0);
    let since = fleet.now;
    fleet.inflict(fleet.all(), &[Deleted(WEB)]);
    fleet.inflict([7], &[Dropped(OTHER)]);
    fleet.run(5_000);
    fleet.assert_out(&[7]);
    assert!(fleet.nodes[8].verdict().checks[0].0 == State::Warn, "{}", fleet.story(8));
    fleet.repair(fleet.all(), &[Deleted(WEB), Dropped(OTHER)]);
    fleet.run(4_000);
    fleet.assert_out(&[]);
    fleet.assert_moves(since, |node| if node == 7 { 2 } else { 0 });
}

#[test]
fn five_hundred_find_the_two_that_have_the_ingress() {
    let mut fleet = Setup::new(500, &[INGRESS, OTHER]).running(0);
    let (since, others) = (fleet.now, Vec::from_iter(2..500));
    fleet.inflict(others.clone(), &[Deleted(INGRESS)]);
    fleet.becomes(&others, 15_000);
    fleet.stays(5_000);
    fleet.assert_moves(since, |node| usize::from(node >= 2));
}

fn one_pod_of_three_is_dead(nodes: usize, seconds: u64) {
    let mut fleet = Setup::new(nodes, &[WEB]).running(0);
    fleet.inflict(fleet.all(), &[Dead(WEB, 1)]);
    fleet.stays(1_000 * seconds);
    assert!(fleet.nodes.iter().all(|node| node.verdict().checks[0].0 == State::Warn));
}

#[test]
fn none_of_five_hundred_leaves_while_one_pod_of_three_is_dead() {
    one_pod_of_three_is_dead(500, 60);
}

#[test]
#[ignore = "takes minutes"]
fn five_hundred_meet_every_shared_and_lone_failure() {
    each(SHARED, 1, |(port, faults), seed| share(&mut setup(500, *port, faults).running(seed), faults, 20_000, 15_000));
    each(LONE, 1, |(port, faults, within), seed| {
        leave_and_return(&mut setup(500, *port, faults).running(seed), &[0], faults, *within);
    });
}

#[test]
#[ignore = "takes minutes"]
fn none_of_five_hundred_leaves_in_an_hour_with_one_pod_of_three_dead() {
    one_pod_of_three_is_dead(500, 3_600);
}
