//! How many probes and questions it all takes.

use std::net::SocketAddr;
use std::time::Duration;

use nodegate::datapath::monitor::Event;
use nodegate::health::{Concern, Share, names};
use nodegate::peers::{Answer, Panel, Query};

use crate::each;
use crate::model::Fault::*;
use crate::model::{Fleet, INGRESS, LOCAL, Setup, WEB, address_of};

/// What goes on around the node, five times a second.
#[derive(Clone, Copy, Debug)]
enum Unrest {
    None,
    /// Rules change, and peers ask for new evidence.
    Constant,
}

/// Probes a second, once the savings that allow a first burst have been spent.
fn rate(fleet: &mut Fleet, port: u16, unrest: Unrest) -> f64 {
    let query = Query { checks: vec![names::port(port)], urgent: vec![names::port(port)], max_age: Duration::ZERO };
    let mut probes_in = |seconds: u64| {
        for _ in 0..5 * seconds {
            if let Unrest::Constant = unrest {
                fleet.with(0, |node, now| node.tell(Event::RulesChanged, now));
                fleet.with(0, |node, now| node.answer(&query, now)).unwrap();
            }
            fleet.run(200);
        }
        fleet.nodes[0].driver.probes.take()[&port] as f64 / seconds as f64
    };
    probes_in(30);
    probes_in(90)
}

#[test]
fn a_sound_port_costs_two_probes_a_second_at_most() {
    let ports = [(WEB, false), (WEB, true), (LOCAL, false), (INGRESS, false)];
    each(
        ports.into_iter().flat_map(|it| [(it, Unrest::None), (it, Unrest::Constant)]),
        1,
        |((port, sticky), unrest), seed| {
            let mut fleet = Setup { sticky: *sticky, ..Setup::new(1, &[*port]) }.running(seed);
            let since = fleet.now;
            let rate = rate(&mut fleet, *port, *unrest);
            assert!((0.9..=2.0).contains(&rate), "{rate} probes a second");
            fleet.assert_moves(since, |_| 0);
        },
    );
}

#[test]
fn a_lasting_failure_costs_ten_probes_a_second_at_most() {
    let faults = [Dropped(WEB), Dead(WEB, 1), Hung(WEB, 1), Loss(15), Loss(90), MtuBlackHole, DataDropped];
    let beside_dead_pod = [MtuBlackHole, DataDropped, Loss(50)].map(|it| (WEB, vec![Dead(WEB, 1), it]));
    let on_ingress = [Dead(INGRESS, 0), Hung(INGRESS, 0)].map(|it| (INGRESS, vec![it]));
    let faults = faults.map(|it| (WEB, vec![it])).into_iter().chain(beside_dead_pod).chain(on_ingress);
    each(
        faults.flat_map(|it| [(it.clone(), Unrest::None), (it, Unrest::Constant)]),
        1,
        |((port, faults), unrest), seed| {
            let mut fleet = Setup::new(1, &[*port]).running(seed);
            fleet.inflict([0], faults);
            let rate = rate(&mut fleet, *port, *unrest);
            assert!(rate <= 10.0, "{rate} probes a second");
        },
    );
}

/// Each trace makes a running `iptables-restore` start over.
#[test]
fn dead_pods_are_traced_about_once_a_minute() {
    let dead = |pods: usize| Vec::from_iter((0..pods).map(|pod| Dead(WEB, pod)));
    each([dead(1), dead(2), dead(3)], 3, |faults, seed| {
        let mut fleet = Setup::new(1, &[WEB]).running(seed);
        fleet.inflict([0], faults);
        fleet.run(30_000);
        fleet.nodes[0].driver.traces.take();
        fleet.run(300_000);
        let traces = fleet.nodes[0].driver.traces.get();
        assert!((1..=30).contains(&traces), "{traces} traces in five minutes");
    });
}

#[test]
fn any_number_of_ports_pass_within_fifteen_seconds_of_being_asked_for() {
    let ports = 30_001..32_001;
    let mut fleet = Setup { node_ports: ports.clone().collect(), ..Setup::new(1, &[WEB]) }.running(0);
    fleet.with(0, |node, _| node.inputs.asked = ports.clone().collect());
    fleet.stays(15_000);
    let discovered = &fleet.nodes[0].report.as_ref().unwrap().discovered;
    assert_eq!(ports.filter(|port| !discovered[port].observation.passed()).count(), 0);
}

#[test]
fn at_rest_a_node_asks_and_is_asked_less_than_once_a_second() {
    const SECONDS: u64 = 60;
    let concern = Concern { checks: vec![names::port(WEB)], ..Concern::default() };
    each([3, 10, 500], 1, |nodes, seed| assert_flat_cost(*nodes, seed, &concern, SECONDS));
}

#[test]
#[ignore = "sorts 25 million addresses"]
fn nor_does_it_among_five_thousand() {
    assert_flat_cost(5_000, 0, &Concern { checks: vec![names::port(WEB)], ..Concern::default() }, 60);
}

fn assert_flat_cost(nodes: usize, seed: u64, concern: &Concern, seconds: u64) {
    let addresses = Vec::from_iter((0..nodes).map(|node| SocketAddr::new(address_of(node), 10270)));
    let (mut asked, mut askers, mut rng) = (vec![0; nodes], vec![0; nodes], fastrand::Rng::with_seed(seed));
    for node in 0..nodes {
        let (mut panel, mut peers) = (Panel::new(rng.u64(..)), Vec::new());
        panel.set_candidates([&addresses[..node], &addresses[node + 1..]].concat());
        let (start, mut now) = (Duration::from_secs(100), Duration::from_secs(100));
        while now < start + Duration::from_secs(seconds) {
            let (to, query) = panel.questions(concern, now);
            for address in to {
                let peer = addresses.binary_search(&address).unwrap();
                let shares = concern.checks.iter().map(|check| (check.as_str(), Share::exactly(100, now)));
                panel.take(address, Ok(Answer::new(peer as u32, true, shares, &query, now)), concern);
                asked[peer] += 1;
                peers.push(peer);
            }
            now += panel.pause(concern);
        }
        assert!((1..seconds as usize).contains(&peers.len()), "node {node} asked {} times", peers.len());
        peers.sort_unstable();
        peers.dedup();
        peers.iter().for_each(|peer| askers[*peer] += 1);
    }
    // Each node picks its peers by chance, so a few are picked more often than the average, however many there are.
    let (busiest, most_askers) = (asked.iter().max().unwrap(), askers.iter().max().unwrap());
    assert!(asked.iter().sum::<u64>() < seconds * nodes as u64);
    assert!(*busiest < 3 * seconds && *most_askers <= 24, "one is asked {busiest} times, and one by {most_askers}");
}
