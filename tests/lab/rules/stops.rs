//! The rule that stops a real client is named, by a trace and by a simulation alike.

use nodegate::rules::{DropRule, Hook, Owner, Progress, Syn, Verdict};

use super::{Reader, address};
use crate::rig::{Lab, Mode, Plan, Service};

const HOST_PORT: &str = "10.80.0.11:8080";

/// Is told the backend.
type Check<'a> = &'a dyn Fn(&Reader, &str);

/// Runs each case on a clean filter, mangle and raw table, under each iptables backend.
fn under_both_backends(cases: &[(&str, Check)]) {
    for backend in ["iptables-nft", "iptables-legacy"] {
        let lab = published(lab!(Plan { dual_stack: true, ..Plan::default() }));
        let reader = Reader::new(&lab);
        for (rules, check) in cases {
            let clean = "for t in filter mangle raw; do ipt -t $t -F; ipt -t $t -X; done; ipt -P FORWARD ACCEPT";
            let six = backend.replace("ip", "ip6");
            lab.sh("n1", &format!("ipt() {{ {backend} \"$@\"; }}; ip6t() {{ {six} \"$@\"; }}; {clean}; {rules}"));
            check(&reader, backend);
        }
    }
}

fn published(lab: Lab) -> Lab {
    lab.hostport(1, 8080, 80);
    lab.web("listener", "n1", &["9000"]);
    assert!(lab.client(HOST_PORT));
    lab
}

/// What both ways find, which must be the same.
#[track_caller]
fn stop(reader: &Reader, destination: &str) -> DropRule {
    let traced = reader.trace(reader.syn(destination));
    assert!(!traced.replied, "the client got through");
    let walked = reader.simulate(reader.syn(destination));
    assert_eq!((&traced.stop, traced.backend), (&walked.stop, walked.backend));
    traced.stop.filter(|stop| stop.certain).expect("a certain stop")
}

fn says(destination: &'static str, text: &'static str) -> impl Fn(&Reader, &str) {
    move |reader, backend| assert_eq!(stop(reader, destination).to_string(), format!("{backend} table {text}"))
}

#[test]
fn iptables_rules_and_policies_are_named() {
    under_both_backends(&[
        ("ipt -P FORWARD DROP", &says(HOST_PORT, "ip filter, chain FORWARD: policy DROP")),
        (r#"ipt -A FORWARD -o cni+ ! -d 10.9.0.0/16 -m comment --comment 'a "b"' -j REJECT"#, &|reader, _| {
            let stop = stop(reader, HOST_PORT);
            assert_eq!(stop.rule.unwrap(), r#"! -d 10.9.0.0/16 -o cni+ --comment "a \"b\"" -j REJECT"#);
            assert_eq!((stop.verdict, stop.owner, stop.source_matters), (Verdict::Reject, Owner::Host, false));
        }),
        (
            "ipt -t raw -A PREROUTING -i eth0 -p tcp -m multiport --dports 22,8000:8090 -j DROP",
            &says(HOST_PORT, "ip raw, chain PREROUTING: -i eth0 -p tcp --dport 22,8000:8090 -j DROP"),
        ),
        (
            "ipt -N Mine; ipt -A INPUT -g Mine; ipt -A Mine -m conntrack --ctstate NEW,INVALID -j DROP",
            &says("10.80.0.11:9000", "ip filter, chain Mine (input hook): --ctstate INVALID,NEW -j DROP"),
        ),
        (
            "ipt -t mangle -A POSTROUTING -p tcp --syn -j DROP",
            &says(HOST_PORT, "ip mangle, chain POSTROUTING: -p tcp --tcp-flags FIN,SYN,RST,ACK SYN -j DROP"),
        ),
        (
            "ip6t -A FORWARD -d fd00:244:1::/64 -p tcp -j DROP",
            &says("[fd00:80::11]:8080", "ip6 filter, chain FORWARD: -d fd00:244:1::/64 -p tcp -j DROP"),
        ),
    ]);
}

#[test]
fn what_may_stop_only_a_probe_is_flagged() {
    let elsewhere = |reader: &Reader| Syn { uplink: reader.link("cni0"), ..reader.syn(HOST_PORT) };
    let traced = |reader: &Reader| reader.trace(reader.syn(HOST_PORT)).stop.unwrap();
    under_both_backends(&[
        ("ipt -A FORWARD -s 10.7.0.0/24 -j ACCEPT; ipt -A FORWARD -j DROP", &|reader, _| {
            let stop = stop(reader, HOST_PORT);
            assert_eq!((stop.source_matters, stop.sources), (true, vec!["10.7.0.0/24".parse().unwrap()]));
        }),
        (
            "ipt -A FORWARD -s 10.7.0.0/24 -p udp -j ACCEPT; ipt -A FORWARD -s 10.8.0.1 -j DROP; ipt -A FORWARD -j DROP",
            &|reader, _| {
                assert!(!stop(reader, HOST_PORT).source_matters);
            },
        ),
        ("ipt -A FORWARD -i cni0 -j ACCEPT; ipt -P FORWARD DROP", &|reader, _| {
            assert!(!stop(reader, HOST_PORT).interface_matters);
            assert!(reader.trace(elsewhere(reader)).stop.unwrap().interface_matters);
        }),
        ("ipt -A FORWARD -i docker0 -j ACCEPT; ipt -A FORWARD -i eth0 -j DROP; ipt -P FORWARD DROP", &|reader, _| {
            assert!(!reader.trace(elsewhere(reader)).stop.unwrap().interface_matters);
        }),
        ("ipt -N cali-tw-x; ipt -A FORWARD -j cali-tw-x; ipt -A cali-tw-x -j DROP", &|reader, _| {
            assert_eq!(stop(reader, HOST_PORT).owner, Owner::NetworkPolicy("Calico"));
        }),
        ("ipt -A FORWARD -m statistic --mode random --probability 1 -j DROP", &|reader, _| {
            assert!(traced(reader).random)
        }),
        ("ipt -t raw -A PREROUTING -m rpfilter -j DROP", &|reader, _| assert!(traced(reader).reverse_path)),
        ("ipt -A FORWARD -j NFQUEUE", &|reader, _| assert_eq!(traced(reader).verdict, Verdict::Queue)),
        ("ipt -A FORWARD -o cni0 -j ACCEPT; ipt -A FORWARD -j DROP", &|reader, _| {
            let path = reader.trace(elsewhere(reader));
            assert!(path.replied && path.stop.is_some_and(|stop| stop.of_reply && stop.interface_matters));
        }),
        ("ipt -A OUTPUT -p tcp --sport 9000 -j DROP", &|reader, _| {
            let stop = reader.trace(reader.syn("10.80.0.11:9000")).stop.unwrap();
            assert_eq!((stop.of_reply, stop.hook, stop.certain), (true, Hook::Output, true));
        }),
    ]);
}

#[test]
fn an_nftables_rule_that_drops_by_chance_is_known_as_one() {
    let lab = published(lab!());
    let reader = Reader::new(&lab);
    for chance in ["numgen random mod 100 >= 0", "numgen random mod 1 == 0", "numgen inc mod 4 0-3"] {
        crate::outside::firewall(&lab, "forward", &format!("{chance} drop"));
        let stop = reader.trace(reader.syn(HOST_PORT)).stop.unwrap();
        assert!(stop.random && stop.rule.as_deref() == Some("numgen ... drop"), "{chance}: {stop:?}");
        crate::outside::no_firewall(&lab);
    }
}

#[test]
fn nftables_rules_and_policies_are_named() {
    let lab = published(lab!());
    let reader = Reader::new(&lab);
    for (family, hook, rules, expected) in [
        ("inet", "forward", "policy drop", "chain c (forward hook): policy DROP"),
        (
            "inet",
            "prerouting",
            "iifname \"eth*\" tcp dport { 22, 8000-8090 } drop",
            "iifname \"eth*\" tcp dport { 22, 8000-8090 } drop",
        ),
        (
            "inet",
            "forward",
            "ip saddr != { 10.7.0.0/24, 10.8.0.1 } reject comment \"why\"",
            "ip saddr != { 10.7.0.0/24, 10.8.0.1 } reject comment \"why\"",
        ),
        ("ip", "forward", "ct state vmap { established : accept, new : drop }", "ct state vmap @__map0"),
        ("ip", "forward", "ip daddr . tcp dport { 10.244.1.0/24 . 80 } drop", "tcp ip daddr . dport @__set0 drop"),
        (
            "netdev",
            "ingress device eth0",
            "ip daddr 10.80.0.0/24 drop",
            "chain c (ingress hook): ip daddr 10.80.0.0/24 drop",
        ),
    ] {
        let table = format!("table {family} mine {{ chain c {{ type filter hook {hook} priority -160; {rules}; }}; }}");
        lab.sh("n1", &format!("nft '{table}'"));
        let found = stop(&reader, HOST_PORT).to_string();
        assert!(found.starts_with(&format!("nftables table {family} mine")) && found.ends_with(expected), "{found}");
        lab.sh("n1", &format!("nft delete table {family} mine"));
    }
}

#[test]
fn a_trace_shows_how_far_a_packet_got() {
    let lab = published(lab!());
    let reader = Reader::new(&lab);
    let passed = |hook| Some(Progress { hook, passed: true });
    let path = reader.trace(reader.syn(HOST_PORT));
    assert_eq!((path.progress, path.backend), (passed(Hook::Postrouting), Some(address("10.244.1.2:80"))));
    assert_eq!((path.replied, path.masqueraded, path.stop), (true, Some(false), None));
    let path = reader.trace(reader.syn("10.80.0.11:9"));
    assert_eq!((path.progress, path.backend, path.replied), (passed(Hook::Input), None, false));
    lab.sh("n1", "sysctl -w net.ipv4.ip_forward=0");
    let path = reader.trace(reader.syn(HOST_PORT));
    assert_eq!((path.progress, path.stop), (passed(Hook::Prerouting), None));
}

#[test]
fn a_redirect_is_followed() {
    for (command, node) in [
        ("iptables-nft -t nat -A PREROUTING -p tcp --dport 81 -j REDIRECT --to-ports 9000", "10.80.0.11"),
        ("iptables-legacy -t nat -A PREROUTING -p tcp --dport 81 -j REDIRECT --to-ports 9000", "10.80.0.11"),
        ("iptables-legacy -t nat -A PREROUTING -p tcp --dport 81 -j DNAT --to :9000", "10.80.0.11"),
        ("ip6tables-legacy -t nat -A PREROUTING -p tcp --dport 81 -j REDIRECT --to-ports 9000", "[fd00:80::11]"),
        (
            "nft 'table ip t { chain c { type nat hook prerouting priority 0; tcp dport 81 redirect to :9000; }; }'",
            "10.80.0.11",
        ),
    ] {
        let lab = lab!(Plan { dual_stack: true, ..Plan::default() });
        lab.sh("n1", command);
        let (reader, from, to) = (Reader::new(&lab), format!("{node}:81"), Some(address(&format!("{node}:9000"))));
        assert_eq!(
            (reader.simulate(reader.syn(&from)).backend, reader.trace(reader.syn(&from)).backend),
            (to, to),
            "{command}"
        );
    }
}

in_each_mode!(the_proxy_s_own_rules_are_known);

fn the_proxy_s_own_rules_are_known(mode: Mode) {
    let services = vec![
        Service::new("there", 30080).on(&[2]),
        Service::new("nobody", 30081),
        Service::new("elsewhere", 30082).on(&[2]).local(),
        Service::new("cloud", 30083)
            .on(&[1])
            .load_balancer("203.0.113.1")
            .spec("loadBalancerSourceRanges", ["10.7.0.0/24"]),
    ];
    let lab = lab!(Plan { services, ..mode.into() });
    lab.sh("lb", "ip route add 203.0.113.1 via 10.80.0.11");
    let (reader, pod) = (Reader::new(&lab), Some(address("10.244.2.2:80")));
    let (traced, walked) =
        (reader.trace(reader.syn("10.80.0.11:30080")), reader.simulate(reader.syn("10.80.0.11:30080")));
    assert_eq!((traced.backend, traced.masqueraded, traced.replied), (pod, Some(true), true));
    assert_eq!((walked.backend, walked.stop), (pod, None));
    assert_eq!(stop(&reader, "10.80.0.11:30081").owner, Owner::NoEndpoints);
    assert_eq!(stop(&reader, "10.80.0.11:30082").owner, Owner::NoLocalEndpoints);
    assert_eq!(reader.trace(reader.syn("203.0.113.1:80")).stop.unwrap().owner, Owner::SourceRanges);
}
