//! nodegate on kube-proxy's health port, for the load balancers that check no other.

use crate::rig::{Lab, Mode, Plan, Service, stays, until};
use crate::scenes::faults::{self, CONFIG, ROWS, Row};

const MOVED: &str = "[checks.service-proxy]\nurl = 'http://127.0.0.1:10276/healthz'";

fn plan(mode: Mode) -> Plan {
    Plan { proxy_flags: "--iptables-sync-period 1h --healthz-bind-address 127.0.0.1:10276", ..mode.into() }
}

fn shows(lab: &Lab, text: &str) {
    until(&format!("port 10256 shows {text:?}"), || lab.get("lb", "10.80.0.11:10256/healthz").body.contains(text));
}

fn judge<'a>(lab: &Lab, rows: impl IntoIterator<Item = &'a Row>) {
    let code = || lab.get("lb", "10.80.0.11:10256/healthz").code;
    for row in rows {
        eprintln!("=== {}", row.state);
        let gate = lab.gate(1).configure(&format!("listen = 10256\n{CONFIG}\n{MOVED}")).wipe().start();
        until("the node is ready", || code() == 200);
        row.enter(lab);
        assert_eq!(row.is_fault(), !faults::dead_ports(lab).is_empty());
        if row.is_fault() {
            until("the node is out", || code() == 503);
        } else {
            stays("the node is in", 4, || code() == 200);
        }
        row.leave(lab);
        until("the node is ready again", || code() == 200);
        gate.stop();
    }
}

#[test]
fn faults_and_the_autoscalers_taint_take_the_node_out() {
    let lab = lab!(plan(Mode::Nftables));
    judge(&lab, ["forwarding_off", "nat_flushed", "proxy_down"].map(faults::row));

    let gate = lab.gate(1).start();
    shows(&lab, "[+]service-proxy ok");
    assert!(gate.log().contains("auto-repair") && gate.cli("validate").stdout.contains("auto-repair"));
    assert!(gate.cli("doctor --json").stdout.contains("auto-repair-risk"));
    lab.sh("lb", "kubectl taint node n1 ToBeDeletedByClusterAutoscaler=1:NoSchedule");
    shows(&lab, "not ready: node-ineligible");
    assert!(lab.client("10.80.0.11:10256/livez"));
    lab.sh("lb", "kubectl taint node n1 ToBeDeletedByClusterAutoscaler-");
    shows(&lab, "\nready");
}

#[test]
fn our_own_listener_is_not_taken_for_kube_proxy() {
    let lab = lab!(plan(Mode::Nftables));
    lab.apply(&Service::new("shop", 30090).on(&[1]));
    let gate = lab.nodegate(1, "listen = 10256");
    shows(&lab, "[+]service-proxy ok");
    lab.stop("proxy1");
    until("kube-proxy is missed", || gate.check("service-proxy")["state"] != "pass");
    assert!(gate.check("service-proxy")["evidence"].as_str().unwrap().contains("nodegate itself answers"));
}

#[test]
#[ignore = "takes minutes"]
fn the_whole_fault_table_holds() {
    for mode in Mode::ALL {
        judge(&lab!(plan(mode)), &ROWS);
    }
}
