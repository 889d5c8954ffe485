//! The `dns` warning, with dnsmasq as the DNS pods.

use std::time::Duration;

use nodegate::checks::dns;
use nodegate::health::{Observation, Outcome};
use nodegate::rules::Rules;
use nodegate::worker::Worker;
use rustix::thread::CapabilitySet;

use crate::rig::{Lab, Mode, until};
use crate::rules::{address, as_user, publish_dns};

const BOTH: &[(&str, u8)] = &[("10.244.1.2", 1), ("10.244.2.2", 2)];

fn start_pods(lab: &Lab) {
    for n in [1, 2] {
        let zone = "--local=/local/ --host-record=kubernetes.default.svc.cluster.local,10.96.0.1 --host-record=six.local,fd00::1";
        lab.spawn(
            &format!("dns{n}"),
            &format!("p{n}"),
            &format!("dnsmasq -k -C /dev/null --pid-file --no-resolv --no-hosts {zone}"),
        );
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

#[track_caller]
fn becomes((lab, rules): &(&Lab, Worker<Rules>), code: &str) -> Observation {
    let mut last = None;
    until(code, || {
        let seen = lab.within("n1", || block_on(dns::cluster(rules)));
        println!("{seen:?}");
        last.insert(seen).reason.code == code
    });
    last.unwrap()
}

in_each_mode!(each_cause_is_told_from_the_others);

fn each_cause_is_told_from_the_others(mode: Mode) {
    let lab = lab!(mode);
    let reader = (&lab, as_user(&lab, CapabilitySet::NET_ADMIN, || Rules::spawn().unwrap()));
    // Damage in a family that the cluster does not use is no sign of DNS.
    lab.sh("n1", if mode == Mode::Nftables { "nft flush table ip6 kube-proxy || :" } else { "ip6tables -t nat -F" });
    assert_eq!(becomes(&reader, "not-found").outcome, Outcome::Absent);
    publish_dns(&lab, &[]);
    assert!(becomes(&reader, "dns-pods-down").evidence.contains("no ready endpoints"));
    start_pods(&lab);
    publish_dns(&lab, BOTH);
    becomes(&reader, "ok");

    lab.sh("n2", "iptables -A FORWARD -p udp --dport 53 -j DROP");
    let seen = becomes(&reader, "dns-remote-unreachable");
    assert!(seen.evidence.starts_with("10.244.2.2:53 over UDP: timed out; answering: 10.244.1.2:53"), "{seen:?}");
    lab.sh("n2", "iptables -F FORWARD");

    for protocol in ["udp", "tcp"] {
        lab.sh("n1", &format!("iptables -I OUTPUT -d 10.244.2.2 -p {protocol} --dport 53 -j DROP"));
        becomes(&reader, "dns-blocked-here");
        lab.sh("n1", "iptables -D OUTPUT 1");
    }

    lab.stop("dns2");
    assert!(becomes(&reader, "dns-pods-down").evidence.contains("10.244.2.2:53 over TCP: connection refused"));
    lab.start("dns2");
    becomes(&reader, "ok");

    lab.stop("proxy1");
    lab.sh("n1", if mode == Mode::Nftables { "nft flush ruleset" } else { "iptables -t nat -F" });
    assert_eq!(becomes(&reader, "dns-rules-lost").outcome, Outcome::Warn);
}

#[test]
fn a_user_check_needs_an_address_for_its_name() {
    let lab = lab!();
    start_pods(&lab);
    let code = |server, name| {
        lab.within("n1", || block_on(dns::query(address(server), name, Duration::from_secs(2)))).reason.code
    };
    until("the pod answers", || code("10.244.1.2:53", "kubernetes.default.svc.cluster.local") == "ok");
    assert_eq!(code("10.244.1.2:53", "six.local."), "ok");
    assert_eq!(code("10.244.1.2:53", "nobody.local"), "dns-not-resolved");
    assert_eq!(code("10.244.1.2:54", "six.local"), "dns-no-answer");
}

#[test]
fn doctor_names_a_block_between_the_nodes() {
    let lab = lab!(Mode::IptablesNft);
    start_pods(&lab);
    publish_dns(&lab, BOTH);
    let gate = lab.gate(1).configure("ports = [30080]\n[checks.dns]\ninterval = '2s'");
    let findings = || {
        let mut found = gate.cli("doctor --json").json()["findings"].as_array().unwrap().clone();
        found.retain(|finding| finding["code"].as_str().unwrap().starts_with("dns-") && finding["severity"] != "info");
        found
    };
    becomes(&(&lab, as_user(&lab, CapabilitySet::NET_ADMIN, || Rules::spawn().unwrap())), "ok");
    assert!(findings().is_empty());

    // Worker 2's security group admits the application's port, but not DNS.
    lab.sh("n2", "for protocol in udp tcp; do iptables -A FORWARD -i eth0 -p $protocol --dport 53 -j DROP; done");
    let found = findings();
    assert_eq!((found.len(), &found[0]["code"]), (1, &"dns-remote-unreachable".into()), "{found:?}");
    for text in ["10.244.2.2:53 over UDP", "10.244.2.2:53 over TCP", "answering: 10.244.1.2:53", "between the nodes"] {
        assert!(found[0].to_string().contains(text), "{text}: {found:?}");
    }
    gate.start().shows("[!]dns warning: dns-remote-unreachable").becomes(200);

    // As the advice says.
    lab.sh(
        "n2",
        "for protocol in udp tcp; do iptables -I FORWARD -s 10.80.0.0/24 -p $protocol --dport 53 -j ACCEPT; done",
    );
    gate.shows("[+]dns ok");
    assert!(findings().is_empty());
}
