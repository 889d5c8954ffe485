//! Rule sets too large for one datagram, or for one buffer, are read whole.

use nodegate::rules::Family;

use super::{Reader, address};
use crate::rig::{Mode, Plan, Service};

in_each_mode!(a_large_rule_set_is_read_whole, the_peers_of_a_large_fleet_are_a_spread_and_steady_sample);

/// Over 1,000 endpoints, kube-proxy writes its rules another way; the legacy table is then some megabytes.
fn a_large_rule_set_is_read_whole(mode: Mode) {
    let pod = |service: u16, index: u16| format!("10.245.{service}.{index}");
    let services = (0..60).map(|n| {
        let endpoints = 1..if n == 0 { 100 } else { 50 };
        endpoints.fold(Service::new(&format!("s{n}"), 31000 + n), |service, index| service.endpoint(&pod(n, index), 2))
    });
    let lab = lab!(Plan { services: services.collect(), ..mode.into() });
    let reader = Reader::new(&lab);
    let ports = reader.snapshot(Family::V4).ports;
    assert!(ports.node_ports.keys().copied().eq(31000..31060));
    let backends =
        |n: u16| reader.with(|rules| rules.backends(Family::V4, &ports.node_ports[&(31000 + n)]).unwrap()).addresses;
    assert_eq!(backends(0).len(), 64);
    for n in 1..60 {
        assert_eq!(backends(n), Vec::from_iter((1..50).map(|index| address(&format!("{}:80", pod(n, index))))));
    }
}

fn the_peers_of_a_large_fleet_are_a_spread_and_steady_sample(mode: Mode) {
    let add = |service: Service, n: u16| service.endpoint(&format!("10.81.{}.{}", n / 100, 100 + n % 100), 2);
    let peers = (0..400).fold(Service::cluster_ip("nodegate-peers").target(10270), add);
    let lab = lab!(Plan { services: vec![peers, Service::cluster_ip("nodegate-peers-2").on(&[1])], ..mode.into() });
    let read = || {
        let reader = Reader::new(&lab);
        let (_, service) = reader.snapshot(Family::V4).ports.peers.clone().expect("the Service is found");
        reader.with(|rules| rules.backends(Family::V4, &service).unwrap()).addresses
    };
    let sample = read();
    assert_eq!((sample.len(), &sample), (64, &read()));
    for hundred in 0..4 {
        assert!(sample.iter().any(|peer| peer.to_string().starts_with(&format!("10.81.{hundred}."))), "{sample:?}");
    }
}
