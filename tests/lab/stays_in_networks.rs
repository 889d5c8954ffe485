//! Networks in which clients get through although a naive probe from outside would not.

use crate::outside::{firewall, passes_from_outside, port_shows, serve_two_ports};
use crate::rig::{Gate, Lab, Mode, Plan, Service, until};
use crate::scenes::faults::{CONFIG, PORTS};
use crate::stays_in::{WATCH, client_reaches, stays_in, stays_in_during};

const ESTABLISHED: &str = "ct state established,related accept";

/// The node stays in when `change` comes, gets in when it was there first, and still goes out for a real fault.
fn copes_with<'a>(lab: &'a Lab, config: &str, ports: &[u16], change: impl FnOnce()) -> Gate<'a> {
    let gate = lab.nodegate(1, config).becomes(200);
    stays_in_during(gate, || {
        change();
        std::thread::sleep(std::time::Duration::from_secs(WATCH));
    });
    client_reaches(lab, ports);
    gate.stop().wipe().start().becomes(200).stays(200, 2);
    still_sees_a_fault(lab, gate)
}

fn still_sees_a_fault<'a>(lab: &Lab, gate: Gate<'a>) -> Gate<'a> {
    lab.sh("n1", "sysctl net.ipv4.ip_forward=0");
    gate.becomes(503);
    lab.sh("n1", "sysctl net.ipv4.ip_forward=1");
    gate.becomes(200)
}

/// Clients come from 203.0.113.9, while checks still come from the balancer's own address.
fn clients_from_afar(lab: &Lab) -> impl Fn(u16) -> bool {
    lab.sh("lb", "ip addr add 203.0.113.9/32 dev lo");
    |port| lab.try_sh("lb", &format!("curl -fsm1 --interface 203.0.113.9 10.80.0.11:{port}")).ok()
}

#[test]
fn strict_rp_filter_and_a_firewall_that_admits_only_the_uplink() {
    let lab = lab!(Mode::IptablesLegacy);
    let gate = copes_with(&lab, CONFIG, &PORTS, || {
        lab.sh("n1", "sysctl net.ipv4.conf.all.rp_filter=1");
        firewall(&lab, "prerouting", "policy drop; iifname { lo, eth0, cni0 } accept");
    });
    until("status owns up", || gate.status()["outside_probe"]["reason"] == "outside-probe-inconclusive");
}

#[test]
fn the_pods_are_dead_behind_a_firewall_that_admits_only_the_balancer() {
    let lab = lab!(Mode::IptablesNft);
    crate::scenes::faults::row("balancer_only").enter(&lab);
    lab.stop("pod2");
    let gate = lab.nodegate(1, CONFIG).becomes(200);
    stays_in(gate);
    port_shows(gate, 30082, "warn", "backends-down", &[]);
    client_reaches(&lab, &[30080, 30081]);
}

in_each_mode!(a_firewall_forwards_only_between_the_uplink_and_the_pods);

/// Replies to the probe leave by a link that the firewall has never heard of.
fn a_firewall_forwards_only_between_the_uplink_and_the_pods(mode: Mode) {
    let lab = lab!(mode);
    let gate = copes_with(&lab, CONFIG, &PORTS, || {
        lab.sh(
            "n1",
            "iptables -t mangle -A FORWARD -o eth0 -j ACCEPT; iptables -t mangle -A FORWARD -o cni0 -j ACCEPT
             iptables -t mangle -A FORWARD -j DROP",
        );
    });
    lab.sh("n1", "iptables -I FORWARD -j REJECT");
    gate.becomes(503);
}

#[test]
fn a_firewall_lets_a_listener_answer_only_by_the_uplink() {
    let lab = lab!();
    let gate = copes_with(&lab, serve_two_ports(&lab), &[80, 8000], || {
        firewall(&lab, "output", "policy drop; oifname { lo, eth0, cni0 } accept");
    });
    assert!(!gate.get("/healthz").body.contains("check-port-blocked"));
}

#[test]
fn a_firewall_asks_for_what_a_probe_cannot_imitate() {
    for rule in [
        "nft 'table inet site { chain c { type filter hook prerouting priority -150; iifname eth0 ether saddr != 02:00:0a:50:00:01 drop; }; }'",
        "nft 'table inet site { chain c { type filter hook prerouting priority -150; tcp flags syn / syn,ack tcp option sack-perm missing drop; }; }'",
        "iptables -t mangle -A PREROUTING -p tcp --syn -m tcpmss --mss 1300:65535 -j ACCEPT; iptables -t mangle -A PREROUTING -p tcp --syn -j DROP",
    ] {
        let lab = lab!();
        copes_with(&lab, serve_two_ports(&lab), &[80, 8000], || _ = lab.sh("n1", rule));
    }
}

#[test]
fn replies_get_out_by_a_mark_that_they_were_given_earlier() {
    let lab = lab!();
    copes_with(&lab, serve_two_ports(&lab), &[80, 8000], || {
        lab.sh(
            "n1",
            "iptables -t mangle -A PREROUTING -i cni0 -j MARK --set-mark 8
             iptables -A FORWARD -m mark --mark 8 -o eth0 -j ACCEPT; iptables -A FORWARD -o eth0 -j DROP",
        );
    });
}

#[test]
fn a_limit_for_each_address_is_not_charged_to_the_load_balancer() {
    let lab = lab!();
    let gate = lab.nodegate(1, serve_two_ports(&lab)).becomes(200);
    lab.sh(
        "n1",
        "iptables -t mangle -A PREROUTING -i eth0 -p tcp --syn --dport 80 -m hashlimit --hashlimit-name each \
           --hashlimit-mode srcip --hashlimit-above 1/minute --hashlimit-burst 2 -j DROP",
    );
    gate.stays(200, 2 * WATCH);
    client_reaches(&lab, &[80]);
}

#[test]
fn a_firewall_that_checks_the_reverse_path() {
    let lab = lab!();
    let gate = copes_with(&lab, serve_two_ports(&lab), &[80, 8000], || {
        firewall(&lab, "prerouting", "iifname != lo fib saddr . iif oif missing drop");
    });
    passes_from_outside(gate, 80, "10.80.0.11");
}

#[test]
fn a_network_policy_admits_only_the_clients_range() {
    let lab = lab!(Mode::IptablesNft);
    let client = clients_from_afar(&lab);
    // As Calico writes it, with the range out of sight in a set.
    let policy = "ipset create cali40s hash:net; ipset add cali40s 203.0.113.0/24
        iptables -N cali-tw-cali1; iptables -A cali-tw-cali1 -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
        iptables -A cali-tw-cali1 -m set --match-set cali40s src -j ACCEPT; iptables -A cali-tw-cali1 -j DROP
        iptables -I FORWARD -o cni0 -j cali-tw-cali1";
    let gate = copes_with(&lab, "ports = [30081]", &[], || _ = lab.sh("n1", policy));
    assert!(client(30081) && !lab.client("10.80.0.11:30081"));
    until("status names the policy", || {
        gate.status()["outside_probe"]["evidence"].to_string().contains("cali-tw-cali1")
    });
    lab.sh("n1", "iptables -I FORWARD -j DROP");
    gate.becomes(503);
}

#[test]
fn a_host_firewall_admits_only_the_clients_range() {
    let lab = lab!();
    let client = clients_from_afar(&lab);
    copes_with(&lab, serve_two_ports(&lab), &[], || {
        firewall(&lab, "prerouting", "iifname eth0 tcp dport { 80, 8000 } ip saddr != 203.0.113.0/24 drop");
    });
    assert!(client(80) && client(8000) && !lab.client("10.80.0.11:80"));
}

#[test]
fn only_the_nodes_own_subnet_is_led_past_the_ports_rules() {
    for rule in ["-t raw -A PREROUTING -j CT --notrack", "-t nat -I PREROUTING -j RETURN"] {
        let lab = lab!();
        let client = clients_from_afar(&lab);
        copes_with(&lab, serve_two_ports(&lab), &[], || {
            lab.sh("n1", &format!("iptables {rule} -s 10.80.0.0/24 -p tcp --dport 80"));
        });
        assert!(client(80) && !lab.client("10.80.0.11:80"));
    }
}

/// Nothing on the node shows this policy. Only conntrack tells that clients get through.
#[test]
fn real_clients_outrank_the_probe() {
    let lab = lab!();
    let client = clients_from_afar(&lab);
    let gate = lab.nodegate(1, serve_two_ports(&lab)).becomes(200);
    lab.spawn("clients", "lb", "bash -c 'while sleep 0.1; do curl -sm1 --interface 203.0.113.9 10.80.0.11; done'");
    stays_in_during(gate, || {
        lab.sh("p1", "iptables -A INPUT -s 10.80.0.0/24 -p tcp -j DROP");
        std::thread::sleep(std::time::Duration::from_secs(WATCH));
    });
    lab.stop("clients");
    stays_in(gate);
    assert!(client(80));
}

#[test]
fn traffic_goes_to_the_load_balancers_own_address() {
    let service = Service::new("web", 30080).on(&[2]).load_balancer("203.0.113.1");
    let lab = lab!(Plan { services: vec![service], ..Mode::Nftables.into() });
    lab.sh("lb", "ip route add 203.0.113.1 via 10.80.0.11");
    until("a client gets through", || lab.client("203.0.113.1:80"));
    assert!(!lab.client("10.80.0.11:80"));
    let gate = lab.nodegate(1, "ports = [80]").becomes(200);
    passes_from_outside(gate, 80, "203.0.113.1:80");
    stays_in_during(gate, || {
        // As GCP's guest agent does.
        lab.sh("n1", "ip route add local 203.0.113.1 dev eth0");
        crate::rig::stays("checks pass at that address", 3, || lab.client("203.0.113.1:10270/healthz"));
    });
    firewall(&lab, "prerouting", "ip daddr 203.0.113.1 tcp dport 80 drop");
    gate.becomes(503);
}

#[test]
fn the_uplink_is_a_slash_32() {
    let lab = lab!(Mode::Nftables);
    lab.sh(
        "n1",
        "ip addr flush dev eth0; ip addr add 10.80.0.11/32 dev eth0; ip route add 10.80.0.1 dev eth0
         ip route add 10.80.0.2 dev eth0; ip route add default via 10.80.0.1
         ip route add 10.80.0.12 dev eth0; ip route add 10.244.2.0/24 via 10.80.0.12",
    );
    let gate = copes_with(&lab, CONFIG, &PORTS, || {
        firewall(&lab, "prerouting", &format!("{ESTABLISHED}; iifname eth0 ip saddr != 10.0.0.0/8 drop"));
    });
    // With no subnet to take an address from, the probe comes from one that this firewall does not admit.
    PORTS.iter().for_each(|port| port_shows(gate, *port, "pass", "ok", &["from this node"]));
    crate::outside::no_firewall(&lab);
    PORTS.iter().for_each(|port| passes_from_outside(gate, *port, "10.80.0.11"));
}

/// Pods send by a second interface, except in reply to what came in on the first.
#[test]
fn policy_routing_like_the_aws_vpc_cnis() {
    let lab = lab!(Mode::IptablesNft);
    second_interface(&lab);
    let gate = copes_with(&lab, CONFIG, &PORTS, || {
        lab.sh(
            "n1",
            "iptables -t mangle -A PREROUTING -i eth0 -m addrtype --dst-type LOCAL --limit-iface-in -j CONNMARK --set-xmark 0x80/0x80
             iptables -t mangle -A PREROUTING -i cni0 -j CONNMARK --restore-mark --nfmask 0x80 --ctmask 0x80
             ip route add default via 10.90.0.1 dev eth1 table 2; sysctl net.ipv4.conf.eth0.rp_filter=2
             ip rule add to 10.244.1.2 lookup main pref 512; ip rule add fwmark 0x80/0x80 lookup main pref 1024
             ip rule add from 10.244.1.2 lookup 2 pref 1536",
        );
    });
    lab.sh("n1", "sysctl net.ipv4.conf.eth0.rp_filter=1");
    gate.stays(200, 2);
    PORTS.iter().for_each(|port| passes_from_outside(gate, *port, "10.80.0.11"));
}

#[test]
fn node_ports_are_served_on_a_second_interface() {
    let lab = lab!(Plan { proxy_flags: "--nodeport-addresses 10.90.0.0/24", proxies: &[], ..Mode::IptablesNft.into() });
    second_interface(&lab);
    lab.start("proxy1");
    until("a client gets through", || PORTS.iter().all(|port| lab.client(&format!("10.90.0.11:{port}"))));
    assert!(!lab.client("10.80.0.11:30080"));
    let code = || lab.get("lb", "10.90.0.11:10270/healthz").code;
    for config in ["", CONFIG] {
        let gate = lab.gate(1).configure(config).wipe().start();
        // Before any check has come.
        passes_from_outside(gate, 30080, "10.90.0.11");
        until("the node is ready", || code() == 200);
        // Somebody else checks at the first address.
        stays_in(gate);
        firewall(&lab, "prerouting", "iifname eth1 tcp dport 30080-30082 drop");
        until("the node is out", || code() == 503);
        port_shows(gate, 30080, "fail", "packet-dropped", &["eth1"]);
        crate::outside::no_firewall(&lab);
        gate.stop();
    }
    // A balancer that checks only the first address is at odds with kube-proxy on every node.
    port_shows(lab.gate(1).wipe().start().becomes(200), 30080, "warn", "port-elsewhere", &["10.90.0.11"]);
}

#[test]
fn a_stranger_checks_at_an_address_where_the_port_is_closed() {
    let lab = lab!();
    second_interface(&lab);
    firewall(&lab, "prerouting", "iifname eth1 tcp dport != 10270 drop");
    let gate = lab.nodegate(1, serve_two_ports(&lab)).becomes(200);
    stays_in_during(gate, || {
        crate::rig::stays("the stranger is answered", WATCH, || lab.client("10.90.0.11:10270/healthz"))
    });
}

/// As under Cilium, a connection from the node works, and nothing in netfilter that nodegate knows says how.
#[test]
fn a_data_plane_without_known_rules() {
    let lab = lab!();
    lab.sh("n1", "nft 'table ip bpf { chain connect { type nat hook output priority -100; tcp dport 30080 dnat to 10.244.1.2:80; }; }'");
    firewall(&lab, "input", "iifname eth0 tcp dport != 10270 drop");
    let gate = lab.nodegate(1, "ports = [30080]").becomes(200);
    stays_in_during(gate, || {
        lab.sh("n1", "ip link add cilium_host type veth peer name cilium_net");
        std::thread::sleep(std::time::Duration::from_secs(2));
    });
    port_shows(gate, 30080, "pass", "ok", &["from this node"]);
    lab.stop("pod1");
    gate.becomes(503);
}

/// Chain names are no API, so a port that works outranks rules that are not recognised.
#[test]
fn kube_proxy_renames_its_chains() {
    let lab = lab!(crate::scenes::faults::plan(Mode::IptablesNft));
    lab.sh("n1", "iptables-save | sed s/KUBE-/NEXT-/g | iptables-restore");
    client_reaches(&lab, &PORTS);
    for config in [CONFIG, ""] {
        let gate = lab.gate(1).configure(config).wipe().start().becomes(200).stays(200, 2);
        lab.sh("n1", "sysctl net.ipv4.ip_forward=0");
        gate.becomes(503).stop();
        lab.sh("n1", "sysctl net.ipv4.ip_forward=1");
    }
}

fn second_interface(lab: &Lab) {
    lab.sh("lb", "ip link add second type veth peer name eth1 netns n1; ip addr add 10.90.0.1/24 dev second; ip link set second up");
    lab.sh("n1", "ip addr add 10.90.0.11/24 dev eth1; ip link set eth1 up");
}
