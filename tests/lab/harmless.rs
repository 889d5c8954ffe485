//! Probes must cost real clients nothing: no ban, and no share of a rate limit.

use std::time::Duration;

use crate::outside::serve_two_ports;
use crate::rig::{Lab, until};

const NEW: &str = "-i eth0 -p tcp --dport 8000 -m conntrack --ctstate NEW";

fn has_noted_the_balancer(lab: &Lab, list: &str) -> bool {
    lab.sh("n1", &format!("cat /proc/net/xt_recent/{list}")).contains("src=10.80.0.1 ")
}

/// These are the rules that `ufw limit from ADDRESS` writes.
#[test]
fn a_limit_on_the_balancers_address_is_not_used_up() {
    let lab = lab!();
    let config = serve_two_ports(&lab);
    lab.sh(
        "n1",
        &format!(
            "iptables -A INPUT -s 10.80.0.1 {NEW} -m recent --set
             iptables -A INPUT -s 10.80.0.1 {NEW} -m recent --update --seconds 30 --hitcount 6 -j REJECT
             iptables -A INPUT -s 10.80.0.1 {NEW} -j ACCEPT; iptables -A INPUT {NEW} -j DROP"
        ),
    );
    lab.nodegate(1, config).becomes(200).stays(200, 4);
    assert!(!has_noted_the_balancer(&lab, "DEFAULT"));
    assert!(lab.client("10.80.0.11:8000"));
}

#[test]
fn a_trap_for_port_scans_does_not_catch_the_balancer() {
    let lab = lab!();
    serve_two_ports(&lab);
    lab.sh(
        "n1",
        "scan='-i eth0 -m conntrack --ctstate NEW -m recent --name scan'
         iptables -A INPUT $scan --rcheck --seconds 600 -j DROP; iptables -A FORWARD $scan --set -j DROP",
    );
    lab.nodegate(1, "ports = [8000]").becomes(200).stays(200, 4);
    assert!(!has_noted_the_balancer(&lab, "scan"));
    assert!(lab.client("10.80.0.11:8000"));
}

#[test]
fn a_rate_limit_that_all_clients_share_is_left_to_them() {
    let by_iptables = |limit| format!("iptables -A INPUT {NEW} {limit} -j ACCEPT; iptables -A INPUT {NEW} -j REJECT");
    for rules in [
        by_iptables("-m limit --limit 30/min --limit-burst 4"),
        by_iptables("-m hashlimit --hashlimit-name all --hashlimit-upto 30/min --hashlimit-burst 4"),
        "nft 'table inet site { chain in { type filter hook input priority 0; iifname eth0 tcp dport 8000 \
         ct state new limit rate over 30/minute burst 4 packets reject; }; }'"
            .into(),
    ] {
        let lab = lab!();
        lab.web("web", "n1", &["8000"]);
        until("a client gets through", || lab.client("10.80.0.11:8000"));
        lab.sh("n1", &rules);
        lab.nodegate(1, "ports = [8000]").becomes(200).stays(200, 4);
        for _ in 0..3 {
            assert!(lab.client("10.80.0.11:8000"), "{rules}");
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}
