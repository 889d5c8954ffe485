//! The same state of the node gives the same verdict, whatever came before.

use std::net::TcpListener;
use std::time::Instant;

use crate::outside::{firewall, no_firewall, passes_from_outside, port_shows};
use crate::rig::{Mode, Plan, Service, stays, until, until_within};
use crate::transfer::check_shows;

#[test]
fn a_port_moves_from_a_host_port_to_a_load_balancers_address() {
    let lab = lab!(Mode::Nftables);
    lab.hostport(1, 80, 80);
    lab.sh("lb", "ip route add 203.0.113.1 via 10.80.0.11");
    let gate = lab.nodegate(1, "ports = [80]").becomes(200);
    passes_from_outside(gate, 80, "10.80.0.11:80");

    lab.remove_hostport(1, 80, 80);
    check_shows(gate.becomes(503), "port/80", "port-not-served", &["hostPort served it before"]);
    gate.stop().start().stays(503, 1);
    lab.apply(&Service::new("web", 30090).on(&[1]).load_balancer("203.0.113.1"));
    until("a client gets through", || lab.client("203.0.113.1:80"));
    passes_from_outside(gate.becomes(200), 80, "203.0.113.1:80");
    passes_from_outside(gate.stop().start().becomes(200), 80, "203.0.113.1:80");
    passes_from_outside(gate.kill().new_boot().start().becomes(200), 80, "203.0.113.1:80");
}

#[test]
fn forget_clears_what_was_learnt_of_a_port() {
    let lab = lab!();
    lab.web("web", "n1", &["8000"]);
    let gate = lab.nodegate(1, "ports = [8000]").becomes(200);
    lab.stop("web");
    check_shows(gate.becomes(503), "port/8000", "port-not-served", &["a host listener served it before"]);
    assert!(gate.cli("forget port/8000").ok());
    check_shows(gate, "port/8000", "port-not-served", &["never seen port 8000 served"]);
    // Forgetting does not make a dead port work.
    gate.stays(503, 1).stop().start().stays(503, 1);
    check_shows(gate, "port/8000", "port-not-served", &["never seen port 8000 served"]);
    lab.start("web");
    gate.becomes(200);
}

#[test]
fn forget_drops_a_peer_that_no_route_shows_though_it_still_answers() {
    let lab = lab!();
    lab.web("web", "n1", &["8000"]);
    lab.nodegate(2, "");
    let gate = lab.nodegate(1, "ports = [8000]").becomes(200);
    let answering = || gate.status()["peers"]["answering"].clone();
    until("the other worker is a peer", || answering() == 1);
    lab.sh("n1", "ip route del 10.244.2.0/24");
    stays("it is remembered", 3, || answering() == 1);
    assert!(gate.cli("forget peers").ok());
    until("it is forgotten", || gate.status()["peers"]["known"] == 0 && answering() == 0);
}

#[test]
fn forget_admits_a_successor_that_keeps_half_closed_connections_open() {
    let lab = lab!();
    lab.web("web", "n1", &["8080"]);
    let gate = lab.nodegate(1, "ports = [8080]").becomes(200).stays(200, 2);
    lab.stop("web");
    let _successor = lab.within("n1", || TcpListener::bind("0.0.0.0:8080").unwrap());
    gate.becomes(503).shows("server-not-answering");
    assert!(gate.cli("forget port/8080").ok());
    gate.becomes(200).stays(200, 6).stop().start().stays(200, 2);
}

#[test]
fn hundreds_of_node_ports_can_be_asked_for() {
    let numbers = 30100..30500;
    let services = numbers.clone().map(|number| Service::new(&format!("s{number}"), number).on(&[1, 2])).collect();
    let lab = lab!(Plan { services, ..Mode::Nftables.into() });
    lab.apply(&Service::new("dead", 30500).on(&[1]).target(81));
    let gate = lab.nodegate(1, "").becomes(200);
    let answers = |number: u16| gate.get(&format!("/healthz/port/{number}")).code;
    let (mut waiting, mut asked_at) = (Vec::from_iter(numbers.clone()), None);
    until_within("every port answers 200", 60, || {
        let is_last_round = asked_at.is_some_and(|at: Instant| at.elapsed().as_secs() >= 15);
        waiting.retain(|number| answers(*number) != 200);
        asked_at.get_or_insert_with(Instant::now);
        assert!(waiting.is_empty() || !is_last_round, "{} ports still fail: {waiting:?}", waiting.len());
        waiting.is_empty()
    });
    stays("they all go on passing", 12, || {
        numbers.clone().all(|number| answers(number) == 200) && answers(30500) == 503
    });
    assert_eq!(gate.code(), 200);
}

#[test]
fn a_reload_that_empties_ports_admits_no_dead_node() {
    let lab = lab!(Mode::IptablesNft);
    let gate = lab.nodegate(1, "ports = [30080]").becomes(200);
    let admissions = || gate.metrics().metric("nodegate_transitions_total{to=\"ready\"}").unwrap();
    firewall(&lab, "forward", "drop");
    gate.becomes(503);
    let before = admissions();
    for (config, check) in [("", "nodeports"), ("ports = [30082]", "port/30082"), ("ports = []", "nodeports")] {
        gate.reload(config);
        gate.stays(503, 3);
        check_shows(gate, check, "packet-dropped", &[]);
    }
    assert_eq!(admissions(), before);
    no_firewall(&lab);
    gate.becomes(200);
}

#[test]
fn a_failing_port_follows_its_cause_from_one_to_the_next() {
    let lab = lab!(Mode::IptablesNft);
    let gate = lab.nodegate(1, "ports = [30081]").becomes(200);
    let fails_for = |reason: &str, word: &str| {
        port_shows(gate, 30081, "fail", reason, &[word]);
        check_shows(gate, "port/30081", reason, &[word]);
        assert_eq!(gate.shows(reason).code(), 503);
    };
    firewall(&lab, "forward", "drop");
    fails_for("packet-dropped", "forward");
    // The reason stays, and the rule is another.
    firewall(&lab, "prerouting", "tcp dport 30081 drop");
    lab.sh("n1", "nft flush chain inet site forward");
    fails_for("packet-dropped", "prerouting");
    lab.sh("n1", "sysctl -w net.ipv4.ip_forward=0");
    no_firewall(&lab);
    fails_for("forwarding-off", "forward");
    lab.stop("pod1");
    lab.sh("n1", "sysctl -w net.ipv4.ip_forward=1");
    fails_for("server-not-answering", "10.244.1.2");
    assert_eq!(gate.metrics().metric("nodegate_transitions_total{to=\"ready\"}"), Some(1.0));
}

#[test]
fn a_boot_does_not_admit_a_node_by_an_address_that_the_load_balancer_does_not_use() {
    let services = vec![Service::new("web", 30080).on(&[1]).family(crate::rig::Family::Dual)];
    let lab = lab!(Plan { dual_stack: true, services, ..Mode::IptablesNft.into() });
    let gate = lab.nodegate(1, "ports = [30080]");
    let code = || lab.get("lb", "[fd00:80::11]:10270/healthz").code;
    until("checks come over IPv6", || {
        code() == 200 && gate.cli("status --json").stdout.contains("[fd00:80::11]:30080")
    });
    lab.sh("n1", "sysctl -w net.ipv6.conf.all.forwarding=0");
    until("the node is out", || code() == 503);
    gate.stop().new_boot();
    lab.start("nodegate1");
    stays("the node is not admitted", 4, || code() != 200);
    lab.sh("n1", "sysctl -w net.ipv6.conf.all.forwarding=1");
    until("the node is back", || code() == 200);

    lab.sh("n1", "ip -6 route del default");
    gate.stop().new_boot();
    lab.start("nodegate1");
    // No request over IPv6 tells it where checks arrive.
    until("it runs", || gate.cli("status").code < 2);
    check_shows(gate, "port/30080", "no-return-path", &["fd00:80::11"]);
}
