//! nodegate notices when the load balancer cannot reach it.

use crate::outside::{firewall, no_firewall, serve_two_ports};
use crate::rig::{Gate, stays, until};

/// Read over the control socket, since the check port is what is broken.
fn status_has(gate: Gate, words: &[&str]) -> bool {
    let status = gate.status().to_string();
    words.iter().all(|word| status.contains(word))
}

#[test]
fn the_firewall_stops_the_check_port_or_a_listener() {
    let lab = lab!();
    let config = format!("{}\n[[tcp_listener]]\nlisten = '[::]:10272'\npath = '/healthz'", serve_two_ports(&lab));
    let gate = lab.nodegate(1, &config).becomes(200);
    for port in ["10270", "10272"] {
        firewall(&lab, "input", &format!("iifname eth0 tcp dport {port} reject comment \"saved rules\""));
        assert!(lab.connect("lb", &format!("10.80.0.11:{port}")).is_err());
        until("the rule is named", || {
            status_has(gate, &["check-port-blocked", &format!("port {port}"), "saved rules"])
        });
        assert_eq!(gate.status()["ready"], true);
        no_firewall(&lab);
        until("the warning goes", || !status_has(gate, &["check-port-blocked"]));
    }
}

#[test]
fn a_firewall_that_admits_the_checker_is_no_block() {
    let lab = lab!();
    let gate = lab.nodegate(1, serve_two_ports(&lab)).becomes(200);
    firewall(&lab, "input", "iifname eth0 tcp dport 10270 ip saddr != 10.80.0.1 drop");
    stays("there is no warning", 4, || gate.code() == 200 && !status_has(gate, &["check-port-blocked"]));
}

#[test]
fn something_else_has_the_check_port() {
    let lab = lab!();
    let gate = lab.nodegate(1, serve_two_ports(&lab)).becomes(200);
    lab.hostport(1, 10270, 10254);
    assert_eq!(gate.get("/healthz").body, "ok");
    until("the pod is named", || status_has(gate, &["check-port-shadowed", "10.244.1.2:10254"]));
    lab.remove_hostport(1, 10270, 10254);
    until("the warning goes", || !status_has(gate, &["check-port-shadowed"]));
    lab.sh("n1", "iptables -t nat -I PREROUTING -p tcp --dport 10270 -j REDIRECT --to-ports 8000");
    assert_eq!(gate.get("/healthz").body, "ok");
    until("the rule's target is named", || status_has(gate, &["check-port-shadowed", ":8000"]));
}

#[test]
fn our_probes_are_not_taken_for_checks() {
    let lab = lab!();
    let gate = lab.nodegate(1, serve_two_ports(&lab));
    until("the node is ready", || gate.status()["ready"] == true);
    stays("nobody has checked", 2, || gate.status()["checkers"] == serde_json::json!([]));
    assert_eq!(gate.metrics().metric("nodegate_lb_last_check_timestamp_seconds"), Some(0.0));
}
