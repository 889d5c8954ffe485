//! The verdict as kube-proxy, the kubelet, the API server and an ingress come and go.

use std::time::Duration;

use crate::rig::{Family, Mode, Plan, Service, pool, stays, until, until_within};

/// Holds kube-proxy in its first sync, where thousands of Services would keep it for many seconds.
const SLOW_RESTORE: &str = r#"#!/bin/sh
while [ "$1" != --version ] && [ -e /run/lab/hold ]; do sleep 0.1; done
exec xtables-nft-multi iptables-restore "$@"
"#;

in_each_mode!(a_black_hole_is_not_admitted_on_the_strength_of_its_first_sync);

fn a_black_hole_is_not_admitted_on_the_strength_of_its_first_sync(mode: Mode) {
    let lab = lab!(Plan { proxies: &[], ..mode.into() });
    lab.sh("n1", "nft 'table inet wall { chain passing { type filter hook forward priority 0; drop; }; }'");
    let gate = lab.nodegate(1, "").stays(503, 1);
    lab.start("proxy1");
    until("both have their say", || {
        let body = gate.get("/healthz").body;
        body.contains("[+]service-proxy ok") && body.contains("[-]nodeports failed: packet-dropped")
    });
    assert_eq!(gate.metrics().metric("nodegate_transitions_total{to=\"ready\"}"), Some(0.0));
    lab.sh("n1", "nft delete table inet wall");
    gate.becomes(200);
}

#[test]
fn a_worker_gets_no_traffic_until_kube_proxy_has_synced() {
    let lab = lab!(Plan { proxies: &[], ..Mode::IptablesNft.into() });
    lab.write("restore", SLOW_RESTORE);
    lab.sh("n1", "touch hold; rm bin/iptables-restore; install restore bin/iptables-restore");
    let gate = lab.nodegate(1, "").stays(503, 2);
    lab.haproxy(&pool("web", 80, "option httpchk GET /healthz", "check port 10270 inter 200ms"));
    lab.start("proxy1");
    until("kube-proxy calls itself healthy", || lab.client("10.80.0.11:10256/healthz"));
    gate.stays(503, 5);
    assert!(lab.client("10.80.0.11:10256/healthz"));
    assert!(!lab.client("10.80.0.11:30080"));
    assert_eq!(lab.haproxy_stat("web", "n1", "status"), "DOWN");

    lab.sh("n1", "rm hold");
    gate.becomes(200);
    assert!(lab.client("10.80.0.11:30080"));
    until("HAProxy sends traffic", || lab.client("10.80.0.1:80"));
}

#[test]
fn a_live_kubelet_does_not_stand_in_for_a_stopped_traefik() {
    let lab = lab!(Mode::IptablesNft);
    lab.traefik(1);
    let gate = lab.nodegate(1, "").shows("[+]ingress ok").becomes(200);
    // The best of three, since a busy machine can stretch any one of them.
    let noticed_in_time = (0..3).any(|_| {
        lab.stop("traefik1");
        let took = until("/healthz says 503", || gate.code() == 503);
        gate.shows("[-]ingress failed").shows("[+]kubelet ok").stays(503, 3);
        assert_eq!([gate.get("/healthz/ingress").code, gate.get("/healthz/kubelet").code], [503, 200]);
        lab.start("traefik1");
        gate.becomes(200);
        took < Duration::from_secs(3)
    });
    assert!(noticed_in_time);
}

#[test]
fn an_ingress_that_was_here_is_missed_after_a_reboot_until_forgotten() {
    let lab = lab!(Mode::Nftables);
    lab.traefik(1);
    let gate = lab.gate(1).configure("").new_boot().start().shows("[+]ingress ok").becomes(200).stop();
    lab.stop("traefik1");
    gate.new_boot().start().shows("[-]ingress failed").stays(503, 3);
    let forget = gate.cli("forget ingress");
    assert!(forget.ok(), "{forget:?}");
    gate.becomes(200);
}

#[test]
fn a_node_with_no_ingress_and_no_port_stands_and_falls_with_its_kubelet() {
    let lab = lab!(Plan { services: Vec::new(), ..Mode::IptablesNft.into() });
    let gate = lab.nodegate(1, "").becomes(200).shows("[+]kubelet ok").shows("[+]service-proxy ok");
    lab.stop("kubelet1");
    // Long enough for a restart of the kubelet.
    gate.stays(200, 15);
    until_within("the node is out", 60, || gate.code() == 503);
    assert_eq!(gate.status()["cause"]["check"], "kubelet");
    lab.start("kubelet1");
    gate.becomes(200);
}

#[test]
fn a_port_whose_rules_are_flushed_fails_by_name() {
    let lab = lab!(crate::scenes::faults::plan(Mode::IptablesNft));
    let gate = lab.nodegate(1, "ports = [30080]").becomes(200);
    assert_eq!(gate.get("/healthz/port/30080").code, 200);
    lab.sh("n1", "iptables -t nat -F");
    gate.becomes(503).shows("[-]port/30080 failed");
    assert_eq!([gate.get("/healthz/port/30080").code, gate.get("/livez").code], [503, 200]);
    assert!(lab.client("10.80.0.11:10256/healthz"), "kube-proxy notices nothing");
}

#[test]
fn a_port_served_only_over_ipv6_is_judged_over_ipv6() {
    let services = vec![Service::new("six", 30080).on(&[2]).family(Family::V6)];
    let lab = lab!(Plan { dual_stack: true, services, ..Mode::Nftables.into() });
    lab.nodegate(1, "ports = [30080]");
    for (forwarding, code) in [(1, 200), (0, 503), (1, 200)] {
        lab.sh("n1", &format!("sysctl -w net.ipv6.conf.all.forwarding={forwarding}"));
        until("a client sees the change", || lab.client("[fd00:80::11]:30080") == (code == 200));
        until(&format!("/healthz says {code}"), || lab.get("lb", "[fd00:80::11]:10270/healthz").code == code);
    }
}

#[test]
fn a_working_port_outranks_the_api_server_the_kubelet_and_kube_proxy() {
    let lab = lab!(Mode::IptablesNft);
    let gate = lab.nodegate(1, "ports = [30080]").becomes(200).shows("[+]api-server ok");
    let only_warns = |check: &str| {
        until_within(&format!("{check} warns"), 90, || {
            let reply = gate.get("/healthz");
            assert_eq!(reply.code, 200, "{}", reply.body);
            reply.body.contains(&format!("[!]{check} warning"))
        })
    };
    lab.set_api_reachable(false);
    only_warns("api-server");
    lab.stop("kubelet1");
    only_warns("kubelet");
    lab.stop("proxy1");
    lab.start("proxy1");
    let waited = only_warns("service-proxy").as_secs();
    // Past the minute after which a dead kube-proxy would take out a node with no working port.
    stays("the node is in", 70u64.saturating_sub(waited), || gate.code() == 200);
    assert!(lab.client("10.80.0.11:30080"));
    assert_eq!(gate.metrics().metric("nodegate_transitions_total{to=\"not-ready\"}").unwrap_or(0.0), 0.0);
}

#[test]
fn a_cilium_agent_that_is_down_only_warns_even_over_a_restart() {
    let lab = lab!();
    lab.sh("n1", "ip link add cilium_host type veth peer name cilium_net");
    lab.nginx("agent", "n1", "server { listen 127.0.0.1:9879; return 200 ''; }");
    let gate = lab.gate(1).configure("").new_boot().start().shows("[+]service-proxy ok").becomes(200);
    lab.stop("agent");
    // Only a failure can outlast the backstop, so a warning keeps the node in for good.
    for _ in 0..2 {
        until("it warns", || gate.check("service-proxy")["state"] == "warn");
        stays("it only warns", 3, || gate.check("service-proxy")["state"] == "warn" && gate.code() == 200);
        gate.stop().start();
    }
    // After a boot the kernel has none of its programs.
    gate.stop().new_boot().start().stays(503, 2);
}

#[test]
fn cilium_beside_kube_proxy_does_not_hide_a_flushed_rule_set() {
    let lab = lab!(crate::scenes::faults::plan(Mode::IptablesNft));
    lab.sh("n1", "ip link add cilium_host type veth peer name cilium_net");
    lab.nginx("agent", "n1", "server { listen 127.0.0.1:9879; return 200 ''; }");
    let gate = lab.nodegate(1, "").becomes(200);
    lab.sh("n1", "nft flush ruleset");
    assert!(!lab.client("10.80.0.11:30080"));
    gate.becomes(503).shows("rules-missing");
    gate.stop().wipe().start().shows("rules-missing").stays(503, 2);
}
