//! Faults of the same kinds as the table's. Each is compared with a real client, and must be named.

use crate::outside::{firewall, no_firewall, port_shows, serve_two_ports};
use crate::rig::{Family, Gate, Lab, Mode, Plan, Service, until};
use crate::scenes::faults;

/// How to cause it on worker 1, how to repair it, a port that it kills, the reason, and a word of the evidence.
type Fault = (&'static str, &'static str, u16, &'static str, &'static str);

const NO_SITE: &str = "nft delete table inet site";

/// Each arises under a daemon that has just started, so that no flap damping builds up, and is then met by a new one.
fn each_is_named(lab: &Lab, config: &str, address: &str, faults: &[Fault]) {
    let says = |code| until("the verdict follows", || lab.get("lb", &format!("{address}:10270/healthz")).code == code);
    let gate = lab.gate(1).configure(config).start();
    for (cause, repair, port, reason, word) in faults {
        eprintln!("=== {cause}");
        says(200);
        lab.sh("n1", cause);
        assert!(!lab.client(&format!("{address}:{port}")), "the fault did not take");
        for first_start in [false, true] {
            if first_start {
                gate.stop().wipe().start();
            }
            says(503);
            port_shows(gate, *port, "fail", reason, &[word]);
        }
        lab.sh("n1", repair);
        until("a client gets through again", || lab.client(&format!("{address}:{port}")));
    }
    says(200);
}

#[test]
fn of_a_host_listener_and_a_host_port() {
    let lab = lab!();
    let faults = [
        ("iptables -A INPUT -p tcp --dport 8000 -j DROP", "iptables -F INPUT", 8000, "packet-dropped", "INPUT"),
        ("iptables -A OUTPUT -p tcp --sport 8000 -j DROP", "iptables -F OUTPUT", 8000, "packet-dropped", "OUTPUT"),
        (
            "iptables -A OUTPUT -o eth0 -p tcp --sport 8000 -j DROP",
            "iptables -F OUTPUT",
            8000,
            "packet-dropped",
            "-o eth0",
        ),
        ("iptables -t raw -A PREROUTING -p tcp --dport 80 -j DROP", "iptables -t raw -F", 80, "packet-dropped", "raw"),
        (
            "iptables -N log; iptables -A log -j LOG; iptables -A FORWARD -m limit -j log; iptables -A FORWARD -j DROP",
            "iptables -F FORWARD",
            80,
            "packet-dropped",
            "FORWARD",
        ),
        ("iptables -t mangle -A FORWARD -i cni0 -j DROP", "iptables -t mangle -F", 80, "packet-dropped", "mangle"),
        (
            "nft 'table netdev edge { chain in { type filter hook ingress device eth0 priority 0; tcp dport 80 drop; }; }'",
            "nft delete table netdev edge",
            80,
            "packet-dropped",
            "edge",
        ),
        (
            "sysctl net.ipv4.conf.eth0.forwarding=0",
            "sysctl net.ipv4.conf.eth0.forwarding=1",
            80,
            "forwarding-off",
            "eth0",
        ),
        (
            "sysctl net.ipv4.conf.cni0.forwarding=0",
            "sysctl net.ipv4.conf.cni0.forwarding=1",
            80,
            "forwarding-off",
            "cni0",
        ),
        ("ip route add blackhole 10.244.1.2", "ip route del 10.244.1.2", 80, "route-missing", "blackhole"),
        ("ip rule add iif eth0 to 10.244.1.2 prohibit", "ip rule del iif eth0", 80, "route-missing", "ip rule"),
        ("ip link set veth0 down", "ip link set veth0 up", 80, "server-not-answering", "10.244.1.2"),
    ];
    each_is_named(&lab, serve_two_ports(&lab), "10.80.0.11", &faults);
}

in_each_mode!(of_rules_ahead_of_the_proxys, of_replies_and_of_routes_to_pods);

fn of_rules_ahead_of_the_proxys(mode: Mode) {
    let lab = lab!(faults::plan(mode));
    let in_iptables = [
        (
            "iptables -t nat -I PREROUTING -i eth0 -j RETURN",
            "iptables -t nat -D PREROUTING 1",
            30080,
            "packet-dropped",
            "-i eth0 -j RETURN",
        ),
        (
            "iptables -t nat -I PREROUTING -p tcp --dport 30080 -j REDIRECT --to-ports 9",
            "iptables -t nat -D PREROUTING 1",
            30080,
            "packet-dropped",
            "--dport 30080 -j REDIRECT",
        ),
    ];
    let [untracked, redirected] = [
        (
            "iptables -t raw -A PREROUTING -p tcp --dport 30080 -j CT --notrack",
            "iptables -t raw -F",
            30080,
            "packet-dropped",
            // Under its unit, nodegate may be unable to tell that there is a legacy raw table.
            if mode == Mode::IptablesLegacy { "PREROUTING" } else { "-j NOTRACK" },
        ),
        (
            "nft 'table inet site { chain early { type nat hook prerouting priority -110; tcp dport 30079-30080 redirect to 9; }; }'",
            NO_SITE,
            30080,
            "packet-dropped",
            "dport 30079-30080 redirect",
        ),
    ];
    let own_kind = if mode == Mode::Nftables { &[redirected][..] } else { &in_iptables };
    each_is_named(&lab, faults::CONFIG, "10.80.0.11", &[&[untracked], own_kind].concat());
}

fn of_replies_and_of_routes_to_pods(mode: Mode) {
    let lab = lab!(faults::plan(mode));
    let faults = [
        (
            "iptables -I FORWARD -i cni0 -o eth0 -j DROP",
            "iptables -D FORWARD -i cni0 -o eth0 -j DROP",
            30080,
            "packet-dropped",
            "-i cni0 -o eth0 -j DROP (stops the reply)",
        ),
        (
            "nft 'table inet site { chain out { type filter hook postrouting priority 0; oifname eth0 tcp sport 80 drop; }; }'",
            NO_SITE,
            30080,
            "packet-dropped",
            "site",
        ),
        (
            "nft 'table bridge site { chain out { type filter hook output priority 0; ether type ip drop; }; }'",
            "nft delete table bridge site",
            30080,
            "packet-dropped",
            "bridge site",
        ),
        ("ip addr flush dev cni0", "ip addr add 10.244.1.1/24 dev cni0", 30081, "route-missing", "10.244.1.2"),
    ];
    each_is_named(&lab, "ports = [30080, 30081]", "10.80.0.11", &faults);
}

/// Alone, a node cannot tell a wrong route from a pod that is down for everybody.
#[test]
fn a_route_that_has_changed_for_the_worse() {
    let lab = lab!(Plan { proxies: &[1, 2], ..Mode::Nftables.into() });
    let gate = lab.nodegate(1, "ports = [30080, 30082]").becomes(200);
    lab.sh("n1", "ip route replace 10.244.2.0/24 via 10.80.0.99");
    assert!(!lab.client("10.80.0.11:30082"));
    leaves_only_for_a_peer(&lab, gate, 30082, "backends-down");
    lab.sh("n1", "ip link del cni0");
    port_shows(gate, 30080, "warn", "route-missing", &["10.244.1.2"]);
    port_shows(gate, 30081, "fail", "route-missing", &["10.244.1.2"]);
}

/// Worker 1 warns while it is alone, and leaves once worker 2 shows that the port can work.
#[track_caller]
fn leaves_only_for_a_peer(lab: &Lab, gate: Gate, port: u16, reason: &str) {
    warns(gate, port, reason);
    lab.nodegate(2, &format!("ports = [{port}]")).becomes(200);
    gate.shows(&format!("[-]port/{port} failed: {reason}"));
}

#[test]
fn over_ipv6() {
    let services =
        [(1, 30080), (2, 30082)].map(|(n, port)| Service::new(&format!("s{n}"), port).on(&[n]).family(Family::Dual));
    let lab = lab!(Plan { dual_stack: true, services: services.into(), ..faults::plan(Mode::IptablesNft) });
    let faults = [
        (
            "sysctl net.ipv6.conf.all.forwarding=0",
            "sysctl net.ipv6.conf.all.forwarding=1",
            30080,
            "forwarding-off",
            "ipv6",
        ),
        ("ip6tables -I FORWARD -j REJECT", "ip6tables -D FORWARD 1", 30080, "packet-dropped", "ip6"),
        (
            "ip route del fd00:244:2::/64",
            "ip route add fd00:244:2::/64 via fd00:80::12",
            30082,
            "route-missing",
            "fd00:244:2",
        ),
        (
            "ip link set cni0 down",
            "ip link set cni0 up; ip addr add fd00:244:1::1/64 dev cni0 nodad",
            30080,
            "link-down",
            "cni0",
        ),
        ("ip6tables-save >rules; ip6tables -t nat -F", "ip6tables-restore <rules", 30080, "rules-missing", "nat"),
    ];
    each_is_named(&lab, "ports = [30080, 30082]", "[fd00:80::11]", &faults);
}

#[test]
fn of_the_proxys_rules() {
    let lab = lab!(faults::plan(Mode::IptablesLegacy));
    lab.sh("n1", "iptables-save >rules");
    let restore = "iptables-restore <rules";
    let faults = [
        ("iptables -t nat -F KUBE-POSTROUTING", restore, 30082, "masquerade-missing", "POSTROUTING"),
        (
            "for c in $(grep -o '^:KUBE-SEP[^ ]*' rules); do iptables -t nat -F ${c#:}; done",
            restore,
            30080,
            "rules-missing",
            "KUBE-SEP",
        ),
        (
            "nft 'table inet site { chain in { type filter hook prerouting priority -150; \
             iifname eth0 tcp dport 30080 ip saddr != 10.80.0.99 drop; }; }'",
            NO_SITE,
            30080,
            "packet-dropped",
            "10.80.0.99",
        ),
    ];
    each_is_named(&lab, faults::CONFIG, "10.80.0.11", &faults);
}

in_each_mode!(a_flushed_list_of_node_ports_is_no_deleted_service);

fn a_flushed_list_of_node_ports_is_no_deleted_service(mode: Mode) {
    let lab = lab!(faults::plan(mode));
    let gate = lab.nodegate(1, "").becomes(200);
    let nftables = mode == Mode::Nftables;
    lab.sh(
        "n1",
        if nftables { "nft flush map ip kube-proxy service-nodeports" } else { "iptables -t nat -F KUBE-NODEPORTS" },
    );
    assert_eq!(faults::dead_ports(&lab), faults::PORTS);
    gate.shows("[-]nodeports failed: rules-missing");
}

/// The probe cannot arrive on the uplink here, and passes. The rules and the sysctl are read instead.
#[test]
fn of_the_uplink_alone_under_strict_rp_filter() {
    let lab = lab!();
    lab.sh("n1", "sysctl net.ipv4.conf.all.rp_filter=1");
    let faults = [
        ("iptables -A FORWARD -i eth0 -j DROP", "iptables -F FORWARD", 80, "packet-dropped", "FORWARD"),
        (
            "sysctl net.ipv4.conf.eth0.forwarding=0",
            "sysctl net.ipv4.conf.eth0.forwarding=1",
            80,
            "forwarding-off",
            "eth0",
        ),
    ];
    each_is_named(&lab, serve_two_ports(&lab), "10.80.0.11", &faults);
}

#[test]
fn flushed_host_port_rules_need_a_new_pod() {
    let lab = lab!();
    let gate = lab.nodegate(1, serve_two_ports(&lab)).becomes(200);
    lab.sh("n1", "iptables -t nat -F");
    gate.becomes(503);
    port_shows(gate, 80, "fail", "hostport-rules-missing", &["nat"]);
    assert!(gate.status()["cause"]["advice"].as_str().unwrap().contains("new pod"));
    lab.hostport(1, 80, 80);
    gate.becomes(200);
}

#[test]
fn a_failure_that_no_rule_explains_counts_only_if_a_peer_is_spared() {
    let lab = lab!();
    let gate = lab.nodegate(1, serve_two_ports(&lab)).becomes(200);
    lab.hostport(2, 80, 80);
    lab.sh("p1", "ip route del default; ip route add 10.80.0.11 via 10.244.1.1");
    assert!(!lab.client("10.80.0.11:80"));
    leaves_only_for_a_peer(&lab, gate, 80, "outside-unreachable");
    // The same state gives the same verdict to a daemon that never saw the port work.
    gate.stop().wipe().start().shows("[-]port/80 failed: outside-unreachable");
}

#[test]
fn a_port_that_nothing_serves() {
    let lab = lab!(Mode::Nftables);
    let gate = lab.nodegate(1, "ports = [80, '10.80.0.11:10270']").becomes(503);
    port_shows(gate, 80, "fail", "port-not-served", &["never seen port 80 served here", "30080, 30081, 30082"]);
    port_shows(gate, 10270, "fail", "port-not-served", &["nodegate itself"]);
    lab.web("web", "n1", &["80"]);
    port_shows(gate, 80, "pass", "ok", &[]);
    lab.stop("web");
    port_shows(gate, 80, "fail", "port-not-served", &["a host listener served it before"]);
}

#[test]
fn policy_local_without_a_working_pod_here() {
    let local = |workers| Service::new("local", 30081).on(workers).local();
    let lab = lab!(Plan { services: vec![local(&[1, 2])], ..Mode::Nftables.into() });
    let gate = lab.nodegate(1, "ports = [30081]").becomes(200);
    lab.stop("pod1");
    gate.becomes(503);
    port_shows(gate, 30081, "fail", "server-not-answering", &["10.244.1.2"]);
    lab.apply(&local(&[2]));
    port_shows(gate, 30081, "fail", "no-local-endpoints", &["default/local"]);
}

#[test]
fn a_node_that_reaches_no_other_nodes_pods() {
    let lab = lab!(Plan { proxies: &[1, 2], ..Mode::IptablesNft.into() });
    let gate = lab.nodegate(1, "ports = [30082]").becomes(200);
    lab.sh("n2", "iptables -t raw -A PREROUTING -i eth0 -d 10.244.0.0/16 -j DROP");
    leaves_only_for_a_peer(&lab, gate, 30082, "backends-down");
}

#[test]
fn a_dead_service_admits_no_unproven_node() {
    let lab = lab!(Plan { services: vec![Service::new("there", 30082).on(&[2])], ..Mode::IptablesNft.into() });
    lab.stop("pod2");
    firewall(&lab, "output", "ct original ip daddr 10.96.0.0/16 drop");
    let gate = lab.nodegate(1, "ports = [30082]");
    port_shows(gate, 30082, "fail", "node-unproven", &[]);
    no_firewall(&lab);
    lab.apply(&Service::new("here", 30080).on(&[1]));
    gate.becomes(200);
    warns(gate, 30082, "backends-down");
}

#[test]
fn a_dead_proxys_rules_lead_to_dead_pods() {
    let lab = lab!(Mode::Nftables);
    let gate = lab.nodegate(1, "ports = [30082]").becomes(200);
    lab.stop("proxy1");
    lab.stop("pod2");
    warns(gate, 30082, "backends-down");
    until("kube-proxy is the suspect", || gate.check("port/30082")["guess"].to_string().contains("kube-proxy"));
}

#[track_caller]
fn warns(gate: Gate, port: u16, reason: &str) {
    port_shows(gate, port, "warn", reason, &[]);
    assert_eq!(gate.code(), 200);
}
