//! Emptying the pool is the worst fault: trouble that is not this node's, or that no client notices, leaves it at 200.

use std::time::Duration;

use crate::outside::{firewall, no_firewall, port_shows, serve_two_ports};
use crate::rig::{Gate, Lab, Mode, Plan, Service, Signal, meanwhile, until};
use crate::scenes::faults::{self, CONFIG};

/// Longer than nodegate may take to eject a node.
pub const WATCH: u64 = 4;

in_each_mode!(a_service_that_is_down_everywhere);

/// Asks without pause while `work` runs, and checks that the node never went out in between either.
pub fn stays_in_during(gate: Gate, work: impl FnOnce()) {
    let ejections = || gate.metrics().metric("nodegate_transitions_total{to=\"not-ready\"}").unwrap();
    let ask = || {
        let reply = gate.get("/healthz");
        assert_ne!(reply.code, 503, "{}", reply.body);
    };
    let before = ejections();
    meanwhile(1, Duration::from_millis(50), ask, work);
    assert_eq!((gate.code(), ejections()), (200, before));
}

pub fn stays_in(gate: Gate) {
    stays_in_during(gate, || std::thread::sleep(Duration::from_secs(WATCH)));
}

#[track_caller]
pub fn client_reaches(lab: &Lab, ports: &[u16]) {
    ports.iter().for_each(|port| _ = until("a client gets through", || lab.client(&format!("10.80.0.11:{port}"))));
}

#[test]
fn five_percent_packet_loss() {
    let lab = lab!(Mode::Nftables);
    let gate = lab.nodegate(1, CONFIG).becomes(200);
    stays_in_during(gate, || {
        firewall(&lab, "prerouting", "tcp dport != 10270 numgen random mod 100 < 5 drop");
        // Each change makes nodegate probe again, so this meets many losses.
        lab.sh("n1", "for i in {1..20}; do ip route add 192.0.2.$i dev eth0; sleep 0.3; done");
        client_reaches(&lab, &faults::PORTS);
    });
}

#[test]
fn firewall_reloads() {
    let lab = lab!(faults::plan(Mode::IptablesNft));
    lab.sh("n1", "iptables-save >rules");
    // Two processes that are already running, so that a slow fork does not stretch the gap.
    let reload =
        "{ printf '*nat\\nCOMMIT\\n*filter\\n:FORWARD DROP\\nCOMMIT\\n'; sleep 0.1; cat rules; } | iptables-restore";
    for config in [CONFIG, ""] {
        let gate = lab.nodegate(1, config).becomes(200);
        stays_in_during(gate, || _ = lab.sh("n1", &format!("for i in 1 2 3; do {reload}; sleep 1.1; done")));
        client_reaches(&lab, &faults::PORTS);
        gate.stop();
    }
}

#[test]
fn services_and_pod_links_come_and_go() {
    let lab = lab!(Mode::IptablesNft);
    for config in [CONFIG, ""] {
        let gate = lab.nodegate(1, config).becomes(200);
        stays_in_during(gate, || {
            for round in 0..4 {
                let service = Service::new("passing", 30100 + round).on(&[2]);
                lab.apply(&service);
                lab.sh(
                    "n1",
                    "for i in 1 2 3; do ip link add veth9 master cni0 up type veth; sleep 0.1; ip link del veth9; done",
                );
                client_reaches(&lab, &[30100 + round, 30080]);
                lab.delete(&service);
            }
        });
        gate.stop();
    }
}

fn a_service_that_is_down_everywhere(mode: Mode) {
    let there = Service::new("there", 30082);
    let lab = lab!(Plan { services: vec![there.clone().on(&[2])], ..mode.into() });
    let gate = lab.nodegate(1, "ports = [30082]").becomes(200);
    let down = |reason, words| {
        port_shows(gate, 30082, "warn", reason, words);
        assert!(!lab.client("10.80.0.11:30082"));
        assert_eq!(gate.get("/healthz/port/30082").code, 503);
    };
    stays_in_during(gate, || {
        lab.stop("pod2");
        down("backends-down", &["refuse"]);
        lab.sh("p2", "ip link set eth0 down");
        down("backends-down", &["not answer"]);
    });
    // The node was proven in this boot, and a restart does not forget it.
    gate.stop().start().becomes(200);
    stays_in_during(gate, || {
        lab.apply(&there);
        down("no-endpoints", &["default/there"]);
    });
}

#[test]
fn every_discovered_service_is_down_or_deleted() {
    let services = [Service::new("here", 30080).on(&[1]), Service::new("there", 30082).on(&[2])];
    let lab = lab!(Plan { services: services.to_vec(), ..Mode::Nftables.into() });
    let gate = lab.nodegate(1, "").becomes(200);
    stays_in_during(gate, || {
        lab.sh("p1", "ip link set eth0 down");
        lab.stop("pod2");
        gate.shows("[!]nodeports warning: backends-down");
        services.iter().for_each(|service| lab.delete(service));
        until("the Services are gone", || gate.check("nodeports")["state"] == "absent");
    });
}

/// BGP withdraws a dead node's routes on every other node, long before its pods leave their Services.
#[test]
fn the_route_to_a_dead_peer_is_withdrawn() {
    let lab = lab!(Mode::Nftables);
    let gate = lab.nodegate(1, CONFIG).becomes(200);
    stays_in_during(gate, || {
        lab.sh("n2", "ip link set eth0 down");
        lab.sh("n1", "ip route del 10.244.2.0/24");
        port_shows(gate, 30082, "warn", "backends-down", &[]);
        std::thread::sleep(Duration::from_secs(2));
    });
}

#[test]
fn pods_that_the_cloud_routes_die() {
    let lab = lab!(Mode::Nftables);
    lab.sh("lb", "sysctl net.ipv4.ip_forward=1 net.ipv4.conf.{all,br0}.send_redirects=0; ip route add 10.244.2.0/24 via 10.80.0.12");
    lab.sh("n1", "ip route del 10.244.2.0/24");
    client_reaches(&lab, &[30082]);
    let gate = lab.nodegate(1, CONFIG).becomes(200);
    stays_in_during(gate, || {
        lab.sh("p2", "ip link set eth0 down");
        port_shows(gate, 30082, "warn", "backends-down", &[]);
    });
}

#[test]
fn dns_is_down_and_a_local_service_has_no_pod_here() {
    let services = vec![Service::new("here", 30080).on(&[1]), Service::new("away", 30081).on(&[2]).local()];
    let lab = lab!(Plan { services, ..Mode::IptablesLegacy.into() });
    crate::rules::publish_dns(&lab, &[("10.244.2.53", 2)]);
    let gate = lab.nodegate(1, "").becomes(200);
    stays_in_during(gate, || _ = gate.shows("[!]dns"));
    stays_in(gate);
    client_reaches(&lab, &[30080]);
    assert!(!lab.client("10.80.0.11:30081"));
    assert_eq!([30080, 30081].map(|port| gate.get(&format!("/healthz/port/{port}")).code), [200, 503]);
}

#[test]
fn one_of_two_backends_is_unreachable() {
    let lab = lab!(Plan { services: vec![Service::new("both", 30080).on(&[1, 2])], ..Mode::IptablesNft.into() });
    let gate = lab.nodegate(1, "ports = [30080]").becomes(200);
    stays_in_during(gate, || {
        for fault in ["ip route del 10.244.2.0/24", "iptables -I FORWARD -d 10.244.2.2 -j REJECT"] {
            lab.sh(
                "n1",
                &format!("{fault}; for i in {{1..10}}; do ip route replace 192.0.2.$i dev eth0; sleep 0.3; done"),
            );
            assert_eq!(gate.get("/healthz/port/30080").code, 200);
        }
    });
    client_reaches(&lab, &[30080]);
}

#[test]
fn one_ingress_is_replaced_by_another() {
    let lab = lab!();
    lab.hostport(1, 80, 80);
    let gate = lab.nodegate(1, "ports = [80]").becomes(200);
    stays_in_during(gate, || {
        lab.web("web", "n1", &["80"]);
        lab.remove_hostport(1, 80, 80);
        until("the new server shows", || crate::outside::port(gate, 80)["server"] == "host listener");
        client_reaches(&lab, &[80]);
        std::thread::sleep(Duration::from_secs(WATCH));
    });
}

#[test]
fn a_strangers_web_server_is_firewalled() {
    let lab = lab!(Mode::Nftables);
    lab.web("web", "n1", &["80"]);
    let gate = lab.nodegate(1, "").becomes(200);
    port_shows(gate, 80, "pass", "ok", &[]);
    stays_in_during(gate, || {
        firewall(&lab, "input", "tcp dport 80 drop");
        port_shows(gate, 80, "fail", "packet-dropped", &[]);
    });
}

#[test]
fn the_firewall_admits_one_of_many_node_ports() {
    let services = (0..60).map(|n| Service::new(&format!("s{n}"), 30100 + n).on(&[1])).collect();
    let lab = lab!(Plan { services, ..Mode::Nftables.into() });
    let gate = lab.nodegate(1, "").becomes(200);
    stays_in_during(gate, || {
        firewall(&lab, "prerouting", "iifname eth0 tcp dport 30000-32767 tcp dport != 30142 drop");
        port_shows(gate, 30142, "pass", "ok", &[]);
        std::thread::sleep(Duration::from_secs(WATCH));
    });
    no_firewall(&lab);
    firewall(&lab, "forward", "drop");
    gate.becomes(503);
}

#[test]
fn nodegate_is_paused_again_and_again() {
    let lab = lab!();
    let gate = lab.nodegate(1, serve_two_ports(&lab)).becomes(200);
    // Losses keep probes in flight, so that the pauses fall in the middle of them.
    firewall(&lab, "prerouting", "tcp dport { 80, 8000 } numgen random mod 100 < 15 drop");
    stays_in_during(gate, || {
        for pause in [300, 700, 1500, 300, 2000] {
            lab.sh("n1", &format!("ip route add 192.0.2.1 dev eth0 metric {pause} || ip route flush 192.0.2.1"));
            std::thread::sleep(Duration::from_millis(20));
            gate.signal(Signal::STOP);
            std::thread::sleep(Duration::from_millis(pause));
            gate.signal(Signal::CONT);
            std::thread::sleep(Duration::from_millis(300));
        }
    });
}
