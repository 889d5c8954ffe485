//! States in which the obvious cause is the wrong one, or one cause hides another.

use crate::outside::{firewall, no_firewall, passes_from_outside, port_shows};
use crate::rig::{FAR_CLIENT, Gate, Lab, Mode, Plan, Service, common, until};
use crate::stays_in::stays_in_during;
use crate::transfer::check_shows;

const TWO_PORTS: &str = "ports = [30081, 30083]";

/// Worker 1's own pod under policy Local on 30081, and the pods of workers 2 and 3 on 30082 and 30083.
fn a_pod_each(vxlan: bool) -> Plan {
    let services = vec![
        Service::new("first", 30081).on(&[1]).local(),
        Service::new("second", 30082).on(&[2]),
        Service::new("third", 30083).on(&[3]),
    ];
    Plan { workers: 3, vxlan, services, ..Mode::IptablesNft.into() }
}

/// As on a node where nodegate has never run.
fn first_start(gate: Gate) -> Gate {
    gate.stop().wipe().start()
}

#[test]
fn a_ban_of_the_load_balancer_is_named_and_counts_if_the_peers_have_none() {
    let ban = "iptables -N f2b-web; iptables -A f2b-web -s 10.80.0.1 -j REJECT
        iptables -I INPUT -p tcp --dport 8080 -j f2b-web";
    let lab = lab!();
    lab.workers().for_each(|n| lab.web(&format!("web{n}"), &format!("n{n}"), &["8080"]));
    let gate = lab.nodegate(1, "ports = [8080]").becomes(200).stays(200, 2);
    lab.sh("n1", ban);
    assert!(!lab.client("10.80.0.11:8080") && lab.far_client("10.80.0.11:8080"));
    check_shows(gate, "port/8080", "balancer-blocked", &["10.80.0.1 ", "f2b-web"]);
    gate.stays(200, 1);

    let peer = lab.nodegate(2, "ports = [8080]").becomes(200);
    gate.becomes(503).shows("balancer-blocked");
    stays_in_during(peer, || {
        lab.sh("n2", ban);
        gate.becomes(200);
        check_shows(gate, "port/8080", "shared-failure", &["balancer-blocked"]);
    });

    // They have asked each other many times by now.
    for status in [gate.status(), peer.status()] {
        let checkers = status["checkers"].as_array().unwrap();
        assert!(!checkers.is_empty() && checkers.iter().all(|it| it["from"] == "10.80.0.1"), "{checkers:?}");
    }
}

#[test]
fn a_pod_link_that_calico_has_not_programmed_is_no_policy() {
    let lab = lab!(Mode::IptablesNft);
    lab.sh(
        "n1",
        "ip link del cni0; ip link set veth0 down; ip link set veth0 name cali7 up
         sysctl -w net.ipv4.conf.cali7.proxy_arp=1 net.ipv4.neigh.cali7.proxy_delay=0
         ip route add blackhole 10.244.1.0/24; ip route add 10.244.1.2 dev cali7
         dispatch() {
           iptables -N $1; iptables -A $1 $2 cali7 -j ACCEPT
           iptables -A $1 -m comment --comment 'Unknown interface' -j DROP; iptables -I FORWARD $2 cali+ -j $1
         }
         dispatch cali-to-wl-dispatch -o; dispatch cali-from-wl-dispatch -i
         iptables -I INPUT -i cali+ -j cali-from-wl-dispatch",
    );
    lab.sh(
        "p1",
        "ip addr flush eth0; ip addr add 10.244.1.2/32 dev eth0; ip route add default via 169.254.1.1 dev eth0 onlink",
    );
    until("a client gets through", || lab.client("10.80.0.11:30081"));
    let gate = lab.nodegate(1, "ports = [30081]").becomes(200);

    lab.sh("n1", "iptables -D cali-to-wl-dispatch 1; iptables -D cali-from-wl-dispatch 1");
    assert!(!lab.client("10.80.0.11:30081"));
    check_shows(gate.becomes(503), "port/30081", "packet-dropped", &["cali-to-wl-dispatch"]);
    check_shows(first_start(gate).stays(503, 2), "port/30081", "packet-dropped", &["cali-to-wl-dispatch"]);
    lab.sh("n1", "iptables -I cali-to-wl-dispatch -j ACCEPT; iptables -I cali-from-wl-dispatch -j ACCEPT");
    gate.becomes(200);
}

#[test]
fn a_policy_that_stops_the_probe_does_not_hide_a_later_drop_of_everything() {
    let lab = lab!(Mode::IptablesNft);
    lab.sh(
        "n1",
        &format!(
            "ipset create KUBE-SRC-CLIENTS hash:net; ipset add KUBE-SRC-CLIENTS {FAR_CLIENT}/24
             pod='KUBE-POD-FW-WEB'; iptables -N $pod; iptables -I FORWARD -d 10.244.1.2 -j $pod
             iptables -A $pod -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
             iptables -A $pod -m set --match-set KUBE-SRC-CLIENTS src -j ACCEPT; iptables -A $pod -j REJECT"
        ),
    );
    let gate = lab.nodegate(1, "ports = [30081]").becomes(200).stays(200, 2);
    assert_eq!(gate.status()["outside_probe"]["reason"], "outside-probe-inconclusive");

    lab.sh("n1", "nft 'table inet site { chain late { type filter hook forward priority 10; policy drop; }; }'");
    assert!(!lab.far_client("10.80.0.11:30081"));
    check_shows(gate.becomes(503).stays(503, 2), "port/30081", "packet-dropped", &["site", "late"]);
    no_firewall(&lab);
    gate.becomes(200);
    assert!(lab.far_client("10.80.0.11:30081"));
}

#[test]
fn a_data_plane_in_tc_bpf_is_probed_from_outside() {
    let Some(()) = common::programs(&["clang"]) else { return };
    let lab = lab!();
    lab.write("node_port.c", include_str!("node_port.bpf.c"));
    lab.sh(
        "n1",
        "clang -O2 -target bpf -c node_port.c; tc qdisc add dev eth0 clsact
         ip link add cilium_host up type veth peer name cilium_net; ip link set cilium_net up",
    );
    lab.nginx("agent", "n1", "server { listen 127.0.0.1:9879; return 200 ''; }");
    let attach = "for way in ingress egress; do tc filter add dev eth0 $way bpf da obj node_port.o sec $way; done";
    let detach = "for way in ingress egress; do tc filter del dev eth0 $way; done";
    lab.sh("n1", attach);
    assert!(lab.client("10.80.0.11:30080"));
    let gate = lab.nodegate(1, "ports = [30080]\n[checks.'port/30080']\npath = '/'").becomes(200).stays(200, 2);
    passes_from_outside(gate, 30080, "10.80.0.11");

    // A socket load balancer goes on serving the node's own connections when the programs are gone.
    let socket_balancer = "nft 'table ip sockets { chain connect { type nat hook output priority -100; \
        ip daddr 10.80.0.11 tcp dport 30080 dnat to 10.244.1.2:80; }; }'";
    for setup in ["true", socket_balancer] {
        lab.sh("n1", setup);
        lab.sh("n1", detach);
        assert!(!lab.client("10.80.0.11:30080"));
        gate.becomes(503).stop().start().stays(503, 2);
        lab.sh("n1", attach);
        gate.becomes(200);
    }
    first_start(gate.configure("ports = [30080]")).becomes(200);
    lab.stop("pod1");
    gate.becomes(503);
    lab.start("pod1");
    gate.becomes(200);
    first_start(gate.configure("")).becomes(200);
}

#[test]
fn this_nodes_rule_on_the_tunnels_port_is_the_cause() {
    let plan = a_pod_each(true);
    let lab = lab!(Plan { services: vec![Service::new("remote", 30083).on(&[2, 3])], ..plan });
    let gate = lab.nodegate(1, "ports = [30083]").becomes(200);
    firewall(&lab, "input", "udp dport 8472 drop");
    assert!(!lab.client("10.80.0.11:30083"));
    let words = ["tunnel", "site", "input"];
    check_shows(gate.becomes(503), "port/30083", "packet-dropped", &words);
    lab.apply(&Service::new("second", 30082).on(&[2]));
    check_shows(first_start(gate).stays(503, 2), "port/30083", "packet-dropped", &words);
    no_firewall(&lab);
    gate.becomes(200);
}

/// The node is in, and says what is wrong with its other port, whatever it has seen before.
fn serves_its_own_pod(lab: &Lab, gate: Gate, reason: &str, enter: impl FnOnce()) {
    stays_in_during(gate, || {
        enter();
        port_shows(gate, 30083, "warn", reason, &["10.244.3.2"]);
        gate.stays(200, 6);
    });
    assert!(lab.client("10.80.0.11:30081") && !lab.client("10.80.0.11:30083"));
    first_start(gate).becomes(200).stays(200, 2);
    port_shows(gate, 30083, "warn", reason, &["10.244.3.2"]);
}

#[test]
fn other_nodes_policies_do_not_make_this_one_isolated() {
    let lab = lab!(a_pod_each(false));
    lab.sh("n2", "iptables -A FORWARD -d 10.244.2.2 -j DROP");
    let gate = lab.nodegate(1, TWO_PORTS).becomes(200);
    serves_its_own_pod(&lab, gate, "backends-down", || _ = lab.sh("lb", "ip link set to-n3 down"));
    lab.sh("n3", "iptables -A FORWARD -d 10.244.3.2 -j DROP");
    lab.sh("lb", "ip link set to-n3 up");
    first_start(gate).becomes(200).stays(200, 3);
}

#[test]
fn the_last_survivor_stays_in() {
    let lab = lab!(Plan { proxies: &[1, 2], ..a_pod_each(true) });
    lab.apply(&Service::new("first", 30081).on(&[1, 2]).local());
    let [gate, _] = [1, 2].map(|n| lab.nodegate(n, TWO_PORTS).becomes(200));
    until("the peer answers", || gate.status()["peers"]["answering"] == 1);
    serves_its_own_pod(&lab, gate, "backends-down", || {
        lab.sh("lb", "ip link set to-n2 down; ip link set to-n3 down");
    });
}

#[test]
fn a_route_that_a_peer_withdraws_counts_only_if_the_others_still_have_it() {
    let lab = lab!(Plan { proxies: &[1, 2], ..a_pod_each(false) });
    lab.apply(&Service::new("first", 30081).on(&[1, 2]).local());
    let withdraw = "ip route del 10.244.3.0/24";
    let gate = lab.nodegate(1, TWO_PORTS).becomes(200);
    serves_its_own_pod(&lab, gate, "route-missing", || _ = lab.sh("n1", withdraw));
    let advice = gate.cli("doctor").stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(advice.contains("on the node that has those pods"), "{advice}");

    let peer = lab.nodegate(2, TWO_PORTS).becomes(200);
    gate.becomes(503).shows("route-missing");
    gate.stop().start().stays(503, 2);
    stays_in_during(peer, || {
        lab.sh("n2", withdraw);
        check_shows(gate.becomes(200), "port/30083", "shared-failure", &["route-missing"]);
        first_start(gate).becomes(200).stays(200, 2);
    });
}

#[test]
fn a_port_that_goes_on_failing_shows_its_present_cause() {
    let lab = lab!(Mode::IptablesNft);
    let gate = lab.nodegate(1, "ports = [30081]").becomes(200);
    passes_from_outside(gate, 30082, "10.80.0.11");
    lab.sh("n1", "iptables-save >saved; nft flush ruleset");
    gate.becomes(503);
    port_shows(gate, 30082, "fail", "rules-missing", &[]);
    // As firewalld does when it is installed.
    lab.sh("n2", "iptables -A FORWARD -j REJECT --reject-with icmp-admin-prohibited");
    lab.sh("n1", "iptables-restore <saved");
    gate.becomes(200);
    port_shows(gate, 30082, "warn", "backends-down", &["10.244.2.2"]);
}
