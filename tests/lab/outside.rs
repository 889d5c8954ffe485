//! The outside probe itself: what it reaches, what it leaves behind, and when it falls back.

use serde_json::Value;

use crate::rig::{Family, Gate, Lab, Mode, Plan, ROOT, Service, Signal, User, common, until};

in_each_mode!(reaches_every_kind_of_port_in_both_families);

/// One entry of the status's `ports`, or null.
pub fn port(gate: Gate, number: u16) -> Value {
    common::entry(&gate.status()["ports"], "port", &number.to_string())
}

/// Waits until a port is in a state for a reason, and its evidence has each of the words.
#[track_caller]
pub fn port_shows(gate: Gate, number: u16, state: &str, reason: &str, words: &[&str]) {
    until(&format!("port {number} is {state} with {reason} and {words:?}"), || {
        let port = port(gate, number);
        let evidence = port["evidence"].as_str().unwrap_or_default();
        port["state"] == state && port["reason"] == reason && words.iter().all(|word| evidence.contains(word))
    });
}

#[track_caller]
pub fn passes_from_outside(gate: Gate, number: u16, address: &str) {
    port_shows(gate, number, "pass", "ok", &[address, "from outside"]);
}

/// Adds a base chain to a table of worker 1's own firewall.
pub fn firewall(lab: &Lab, hook: &str, rules: &str) {
    let priority = if hook == "prerouting" { -150 } else { 0 };
    let chain = format!("chain {hook} {{ type filter hook {hook} priority {priority}; {rules}; }}");
    lab.sh("n1", &format!("nft 'table inet site {{ {chain}; }}'"));
}

pub fn no_firewall(lab: &Lab) {
    lab.sh("n1", "nft delete table inet site");
}

/// A host listener on 8000 and a hostPort on 80, with no Kubernetes.
pub fn serve_two_ports(lab: &Lab) -> &'static str {
    lab.web("web", "n1", &["8000", "[::]:8000"]);
    lab.hostport(1, 80, 80);
    "ports = [80, 8000]"
}

fn footprint(lab: &Lab) -> String {
    lab.sh("n1", "ip -br link | cut -d' ' -f1; for v in 4 6; do ip -$v rule; ip -$v route show table all | grep -v fe80; done; nft list tables")
}

fn reaches_every_kind_of_port_in_both_families(mode: Mode) {
    let services = vec![
        Service::new("here", 30080).on(&[1]).family(Family::Dual),
        Service::new("local", 30081).on(&[1]).local().family(Family::Dual),
        Service::new("there", 30082).on(&[2]).family(Family::Dual),
    ];
    let lab = lab!(Plan { dual_stack: true, services, ..mode.into() });
    serve_two_ports(&lab);
    let ports = [80, 8000, 30080, 30081, 30082];
    for address in ["10.80.0.11", "[fd00:80::11]"] {
        until("a client reaches every port", || ports.iter().all(|port| lab.client(&format!("{address}:{port}"))));
        let gate = lab.nodegate(1, &format!("ports = {ports:?}"));
        let says =
            |code| until("the verdict follows", || lab.get("lb", &format!("{address}:10270/healthz")).code == code);
        says(200);
        ports.iter().for_each(|port| passes_from_outside(gate, *port, address));

        let family = if address.starts_with('[') { "ipv6" } else { "ipv4" };
        firewall(
            &lab,
            "prerouting",
            &format!("meta nfproto {family} iifname eth0 tcp dport != 10270 ct state new drop"),
        );
        assert!(!lab.client(&format!("{address}:8000")));
        says(503);
        ports.iter().for_each(|port| port_shows(gate, *port, "fail", "packet-dropped", &["site"]));
        no_firewall(&lab);
        says(200);
        gate.stop().wipe();
    }
}

#[test]
fn leaves_nothing_behind() {
    let lab = lab!();
    let config = serve_two_ports(&lab);
    // Policy routing makes nodegate add a routing rule, the one thing that SIGKILL can strand.
    lab.sh("n1", "ip rule add from 10.244.1.2 lookup 7 pref 1500; ip route add default via 10.80.0.1 table 7");
    let before = footprint(&lab);
    let gate = lab.nodegate(1, config).becomes(200);
    passes_from_outside(gate, 80, "10.80.0.11");
    assert!(footprint(&lab).contains("lookup 10270"));
    gate.stop();
    assert_eq!(footprint(&lab), before);

    // A restart answers from the last verdict, before there is a device.
    let start = || {
        gate.start();
        until("it probes", || {
            footprint(&lab).contains("10.80.0.0 dev nodegate0") && footprint(&lab).contains("lookup 10270")
        });
    };
    start();
    gate.kill();
    let stranded = footprint(&lab);
    let added: Vec<_> = stranded.lines().filter(|line| !before.lines().any(|old| old == *line)).collect();
    assert!(matches!(added[..], [rule] if rule.ends_with("to 10.80.0.0 lookup 10270")), "{added:?}");
    assert!(lab.client("10.80.0.11:80"));
    start();
    gate.stop();
    assert_eq!(footprint(&lab), before);
}

#[test]
fn mends_its_device() {
    let lab = lab!();
    let gate = lab.nodegate(1, serve_two_ports(&lab)).becomes(200);
    // Only a probe that arrives as the uplink gets through this.
    firewall(&lab, "prerouting", "iifname nodegate0 drop");
    for damage in [
        "ip link del nodegate0",
        "ip link set nodegate0 down",
        "tc qdisc del dev nodegate0 ingress",
        "ip route flush dev nodegate0",
        "ip link set nodegate0 address 02:00:00:00:00:99",
    ] {
        lab.sh("n1", damage);
        gate.stays(200, 1);
        let whole = "ip route show dev nodegate0 | grep -q .; tc filter show dev nodegate0 ingress | grep -q mirred";
        until(&format!("the device is whole after `{damage}`"), || lab.try_sh("n1", whole).ok());
        passes_from_outside(gate, 80, "10.80.0.11");
    }
    firewall(&lab, "forward", "drop");
    gate.becomes(503);
}

#[test]
fn follows_a_new_address_and_a_new_uplink() {
    let lab = lab!();
    let gate = lab.nodegate(1, serve_two_ports(&lab)).becomes(200);
    lab.sh("lb", "ip addr add 10.81.0.1/24 dev br0");
    lab.sh("n1", "ip addr flush dev eth0; ip addr add 10.81.0.21/24 dev eth0; ip route add default via 10.81.0.1");
    passes_from_outside(gate, 80, "10.81.0.21");
    until("the old source is let go", || !footprint(&lab).contains("10.80.0.0"));

    lab.sh(
        "lb",
        "ip link del to-n1; ip link add to-n1 master br0 up type veth peer name ens5 netns n1; ip neigh flush all",
    );
    lab.sh("n1", "ip link set ens5 up; ip addr add 10.80.0.11/24 dev ens5; ip route add default via 10.80.0.1");
    gate.becomes(200);
    firewall(&lab, "prerouting", "iifname ens5 tcp dport 80 drop");
    gate.becomes(503);
    port_shows(gate, 80, "fail", "packet-dropped", &["ens5"]);
}

/// Rejections and an address that only the rules map are where a packet could escape.
#[test]
fn sends_nothing_stray_and_disturbs_nobody() {
    let services = vec![
        Service::new("local", 30081).on(&[1]).local().family(Family::Dual),
        Service::new("there", 30082).on(&[2]).family(Family::Dual),
        Service::new("balanced", 30083).on(&[1]).load_balancer("203.0.113.7"),
    ];
    let lab = lab!(Plan { dual_stack: true, services, ..crate::scenes::faults::plan(Mode::IptablesNft) });
    // All that the node sends but the checks, the control plane, masqueraded probes of the pod on n2, and multicast.
    let expected = "port 10270 or port 6443 or host 10.244.2.2 or host fd00:244:2::2 or ip6 dst net ff02::/120";
    lab.spawn("tap", "n1", &format!("tcpdump -lnQ out -i eth0 'not ({expected})'"));
    until("tcpdump listens", || lab.log("tap").contains("listening on"));
    let gate = lab.nodegate(1, "ports = [30081, 30082, '203.0.113.7:80']").becomes(200);
    until("checks come over IPv6 too", || lab.client("[fd00:80::11]:10270/healthz"));

    let balancer_only = "ct state new iifname eth0 ip saddr != 10.80.0.1 reject; \
                         ct state new iifname eth0 meta l4proto tcp ip6 saddr != fd00:80::1 reject";
    firewall(&lab, "prerouting", balancer_only);
    gate.stays(200, 3);
    firewall(&lab, "forward", "reject");
    gate.becomes(503).stays(503, 2);
    no_firewall(&lab);
    gate.becomes(200);
    lab.sh("n1", "iptables -t nat -F");
    gate.becomes(503).stays(503, 2).stop();

    lab.end("tap", Signal::INT);
    let real_hosts = [
        "10.80.0.1 ",
        "10.80.0.2 ",
        "10.80.0.11 ",
        "10.80.0.12 ",
        "fd00:80::1,",
        "fd00:80::11,",
        "fd00:80::12,",
        "fe80::",
    ];
    let about_real_host = |line: &str| {
        let subject =
            ["who-has ", "Reply ", "who has ", "tgt is "].iter().find_map(|mark| Some(line.split_once(mark)?.1));
        subject.is_some_and(|subject| real_hosts.iter().any(|host| subject.starts_with(host)))
    };
    let log = lab.log("tap");
    let packets = log.lines().filter(|line| line.contains(" IP") || line.contains(" ARP"));
    let stray: Vec<_> = packets.filter(|line| !about_real_host(line)).collect();
    assert!(log.contains("packets captured") && stray.is_empty(), "{stray:#?}");
}

#[test]
fn the_application_sees_no_probe() {
    let lab = lab!();
    let listener = lab.within("n1", || std::net::TcpListener::bind("0.0.0.0:8000").unwrap());
    listener.set_nonblocking(true).unwrap();
    let gate = lab.nodegate(1, "ports = [8000]").becomes(200).stays(200, 2);
    passes_from_outside(gate, 8000, "10.80.0.11");
    assert!(listener.accept().is_err());
    assert!(lab.sh("n1", "ss -Htn state syn-recv sport = 8000").lines().count() <= 1, "half-open probes pile up");
}

#[test]
fn discovered_ports_share_one_probe_a_second_and_any_can_be_asked_for() {
    let services = (0..40).map(|n| Service::new(&format!("s{n}"), 30100 + n).on(&[1])).collect();
    let lab = lab!(Plan { services, ..Mode::IptablesNft.into() });
    let gate = lab.nodegate(1, "").becomes(200).stays(200, 2);
    let count = "nft 'table ip count { chain in { type filter hook input priority 0; tcp flags syn counter; }; }'";
    let started = std::time::Instant::now();
    let listing = lab.sh("p1", &format!("{count}; sleep 4; nft list table ip count"));
    let probes: u64 = listing.split("packets ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    assert!((1..=started.elapsed().as_secs() + 3).contains(&probes), "{probes} probes");

    let unproven = (30100..30140).find(|number| port(gate, *number)["reason"] == "port-unproven").unwrap();
    until("the port is probed", || gate.get(&format!("/healthz/port/{unproven}")).code == 200);
}

#[test]
fn falls_back_on_the_inside_probe() {
    let lab = lab!();
    let config = serve_two_ports(&lab);
    for (user, extra, prepare, reason) in [
        (User::Unit, "outside_probe = false", "", "outside-probe-off"),
        (User::Nobody, "", "", "no-permission"),
        (User::Unit, "", "mount --bind /dev/null /dev/net/tun", "outside-probe-unavailable"),
    ] {
        lab.sh(ROOT, prepare);
        let gate = lab.gate(1).user(user).configure(&format!("{config}\n{extra}")).wipe().start().becomes(200);
        assert_eq!(gate.status()["outside_probe"]["reason"], reason);
        port_shows(gate, 80, "pass", "ok", &["10.80.0.11:80", "from this node"]);
        assert!(!footprint(&lab).contains("nodegate"));
        lab.stop("pod1");
        gate.becomes(503);
        lab.start("pod1");
        gate.becomes(200).stop();
    }
}

#[test]
fn two_instances_share_a_namespace() {
    let lab = lab!();
    let config = serve_two_ports(&lab);
    let gate = lab.nodegate(1, config).becomes(200);
    firewall(&lab, "prerouting", "iifname eth0 ip saddr != 10.80.0.0/24 drop");
    let own = "listen = '[::]:10280'\nmetrics_listen = '[::]:10281'\nstate_dir = '/run/lab/second'\ncontrol_socket = '/run/lab/second.sock'";
    let file = lab.write("second.toml", &format!("{own}\n{config}"));
    lab.spawn("second", "n1", &format!("nodegate --config {file} run"));
    let second_says = |code| until("the second follows", || lab.get("lb", "10.80.0.11:10280/healthz").code == code);
    second_says(200);
    firewall(&lab, "forward", "drop");
    second_says(503);
    gate.becomes(503);
    no_firewall(&lab);
    second_says(200);
    gate.becomes(200);
    lab.end("second", Signal::TERM);
    gate.stays(200, 2);
    passes_from_outside(gate, 80, "10.80.0.11");
}
