//! Each situation in which `doctor` must name the cause, and in which its advice must cure it.

use serde_json::{Value, json};

use crate::outside::{firewall, no_firewall};
use crate::rig::{Gate, Lab, Mode, Service, pool, stays, until};

/// Errors and warnings. The reboot risks here would be those of the machine that runs the tests.
fn findings(gate: Gate, arguments: &str) -> Vec<Value> {
    let report = gate.cli(&format!("doctor --json {arguments}")).json();
    let all = report["findings"].as_array().unwrap().iter();
    all.filter(|it| it["severity"] != "info" && it["code"] != "reboot-risk" && it["checks"] != json!(["host"]))
        .cloned()
        .collect()
}

fn finds_first(gate: Gate, code: &str, words: &[&str]) {
    until(&format!("doctor's first finding is {code} with {words:?}"), || {
        let found = findings(gate, "");
        eprintln!("{found:?}");
        found.first().is_some_and(|it| it["code"] == code && words.iter().all(|word| it.to_string().contains(word)))
    });
}

fn is_quiet(gate: Gate) {
    until("doctor is quiet", || findings(gate, "").is_empty());
}

fn check_with(lab: &Lab, directive: &str, options: &str) {
    if lab.running("haproxy") {
        lab.stop("haproxy");
    }
    lab.haproxy(&pool("web", 8001, directive, &format!("check inter 500ms {options}")));
}

fn check_properly(lab: &Lab, port: u16) {
    check_with(lab, "option httpchk GET /healthz", &format!("port {port}"));
}

#[test]
fn a_new_cluster_has_no_ingress_on_its_ports() {
    let lab = lab!(Mode::IptablesNft);
    let gate = lab.gate(1).configure("listen = '[::]:10254'\nports = [80, 443]");
    finds_first(gate, "port-not-served", &["80", "ever", "30080", "ingress"]);
    check_properly(&lab, 10254);
    finds_first(gate.start(), "port-not-served", &["80", "ever", "30080", "ingress"]);
    assert_eq!(gate.cli("doctor").code, 1);
    lab.hostport(1, 80, 80);
    lab.hostport(1, 443, 80);
    is_quiet(gate);
    assert_eq!(gate.cli("doctor").code, 0);
}

#[test]
fn a_pod_or_a_process_has_the_check_port() {
    let lab = lab!(Mode::IptablesNft);
    let gate = lab.gate(1).configure("");
    lab.web("squatter", "n1", &["10270"]);
    finds_first(gate.user(crate::rig::User::Root), "check-port-shadowed", &["nginx (pid", "never reaches"]);
    lab.stop("squatter");

    lab.hostport(1, 10270, 10254);
    check_properly(&lab, 10270);
    finds_first(gate, "check-port-shadowed", &["10.244.1.2", "never reaches"]);
    finds_first(gate.start(), "check-port-shadowed", &["10.244.1.2", "never reaches"]);
    lab.remove_hostport(1, 10270, 10254);
    is_quiet(gate);
}

#[test]
fn the_firewall_stops_the_checks() {
    let lab = lab!(Mode::Nftables);
    let gate = lab.nodegate(1, "");
    check_properly(&lab, 10270);
    is_quiet(gate);
    firewall(&lab, "input", "iifname eth0 tcp dport 10270 reject comment \"saved rules\"");
    finds_first(gate, "check-port-blocked", &["saved rules", "since 20"]);
    assert_eq!(gate.user(crate::rig::User::Root).status()["ready"], true);
    no_firewall(&lab);
    is_quiet(gate);
}

#[test]
fn nobody_checks_or_the_checks_are_of_the_wrong_kind() {
    let lab = lab!();
    lab.web("app", "n1", &["8000"]);
    let gate = lab.nodegate(1, "ports = [8000]\n[[tcp_listener]]\nlisten = 10272");
    finds_first(gate, "no-lb-checks", &["in this boot", "10270", "open"]);
    for (directive, options, code, words) in [
        ("option httpchk GET /he%0Aalth?token=x", "port 10270", "lb-wrong-path", &["/he%0Aalth\\\"", "aliases"][..]),
        ("option httpchk", "port 10270 check-ssl verify none", "lb-wrong-protocol", &["TLS", "/healthz"]),
        ("mode tcp", "port 10270", "lb-wrong-protocol", &["only connects", "tcp_listener"]),
        ("option httpchk GET /livez", "port 10270", "no-lb-checks", &["/livez"]),
    ] {
        check_with(&lab, directive, options);
        finds_first(gate, code, words);
        assert_eq!(gate.metrics().metric(&format!("nodegate_lb_problem{{reason=\"{code}\"}}")), Some(1.0));
    }
    check_with(&lab, "mode tcp", "port 10272");
    is_quiet(gate);
    until("it is known as a regular", || gate.metrics().metric("nodegate_lb_checks_total{code=\"200\"}") > Some(4.0));
    lab.stop("haproxy");
    finds_first(gate, "no-lb-checks", &["have stopped", "ago, from 10.80.0.1"]);
    check_properly(&lab, 10270);
    is_quiet(gate);
}

#[test]
fn a_passing_scanner_is_not_a_load_balancer() {
    let lab = lab!();
    lab.web("app", "n1", &["8000"]);
    let gate = lab.nodegate(1, "ports = [8000]").becomes(200);
    check_properly(&lab, 10270);
    is_quiet(gate);
    for round in 0..400 {
        lab.get("lb", &format!("10.80.0.11:10270/probe{}", round / 2));
    }
    (0..4).for_each(|_| drop(lab.connect("lb", "10.80.0.11:10270")));
    stays("no wrong path or protocol is reported", 2, || {
        !gate.status()["lb_problems"].to_string().contains("lb-wrong")
    });
}

#[test]
fn the_timing_flaps_the_node_or_cuts_a_drain_short() {
    let lab = lab!();
    lab.web("app", "n1", &["8000"]);
    let gate = lab.nodegate(1, "ports = [8000]\ndrain_timeout = '2s'");
    check_properly(&lab, 10270);
    finds_first(gate, "lb-timing", &["checks every", "a drain takes", "set drain_timeout = "]);
    gate.reload("ports = [8000]\ndrain_timeout = '1m'");
    is_quiet(gate);

    check_with(&lab, "option httpchk GET /readyz", "port 10270 inter 2ms");
    finds_first(gate, "lb-timing", &["so often", "interval to 2s"]);
    check_properly(&lab, 10270);
    is_quiet(gate);

    for _ in 0..3 {
        lab.stop("app");
        gate.becomes(503);
        lab.start("app");
        gate.becomes(200);
    }
    // Real faults are no matter of timing.
    let status = gate.status();
    assert!(
        status["outages"].as_array().unwrap().len() >= 3 && !status["lb_problems"].to_string().contains("lb-timing")
    );
}

#[test]
fn a_load_balancer_service_stays_pending() {
    let lab = lab!(Mode::Nftables);
    let (gate, shop) = (lab.gate(1).configure(""), Service::new("shop", 30090).on(&[1]));
    lab.apply(&shop.clone().spec("type", "LoadBalancer"));
    let pending = || {
        let mut found = findings(gate.user(crate::rig::User::Root), "--kubeconfig kubeconfig");
        found.retain(|it| it["code"] == "service-pending" || it["code"] == "kubectl-failed");
        Value::from(found).to_string()
    };
    let says =
        |words: &[&str]| until(&format!("doctor says {words:?}"), || words.iter().all(|word| pending().contains(word)));
    says(&["default/shop", " old ", "no event", "80 to NodePort 30090", "/healthz/port/30090 on port 10270"]);
    assert!(findings(gate, "").iter().all(|it| it["code"] != "service-pending"));

    let event = |name: &str, kind: &str, second: u8, message: &str| {
        json!({"apiVersion": "v1", "kind": "Event", "metadata": {"name": name}, "type": kind, "reason": name, "message": message,
            "lastTimestamp": format!("2027-01-01T00:00:0{second}Z"), "involvedObject": {"kind": "Service", "name": "shop", "namespace": "default"}})
    };
    let events = [
        event("failed", "Warning", 1, "AccessDenied: elb:Create with token=hunter2"),
        event("ensuring", "Normal", 2, ""),
    ];
    let list = lab.write("events.json", &json!({"apiVersion": "v1", "kind": "List", "items": events}).to_string());
    lab.sh("lb", &format!("kubectl create --validate=false -f {list}"));
    says(&["AccessDenied: elb:Create with token=***"]);

    lab.set_api_reachable(false);
    says(&["kubectl-failed", "did not answer"]);
    lab.set_api_reachable(true);
    lab.apply(&shop.load_balancer("203.0.113.1"));
    until("nothing is pending", || pending() == "[]");
    lab.sh("lb", "kubectl delete events --all");
}

#[test]
fn the_first_run_after_a_change_or_a_start_finds_the_fault() {
    let lab = lab!(Mode::IptablesNft);
    let finds_at_once = |gate: Gate, code: &str| {
        let found = findings(gate, "");
        assert!(found.iter().any(|it| it["code"] == code), "no {code} in {found:?}");
    };
    let gate = lab.nodegate(1, "ports = [8000]");
    finds_at_once(gate, "port-not-served");
    firewall(&lab, "input", "iifname eth0 tcp dport 10270 drop");
    finds_at_once(gate, "check-port-blocked");
    no_firewall(&lab);
    assert!(findings(gate, "").iter().all(|it| it["code"] != "check-port-blocked"));
    lab.hostport(1, 10270, 10254);
    finds_at_once(gate, "check-port-shadowed");
}

#[test]
fn sudo_finds_the_daemon_that_a_plain_user_started() {
    let lab = lab!();
    lab.web("app", "n1", &["8000"]);
    lab.sh("n1", "install -d -m 1777 tmp; install -d -o 4242 -m 700 /run/user/4242");
    let unfound = lab.try_sh("n1", "nodegate status");
    assert!(unfound.code == 2 && unfound.stderr.contains("as another user"), "{unfound:?}");
    for place in ["XDG_RUNTIME_DIR=/run/user/4242", "TMPDIR=/run/lab/tmp"] {
        let user = "setpriv --reuid 4242 --regid 4242 --clear-groups";
        lab.spawn("daemon", "n1", &format!("env {place} {user} nodegate run --port 8000"));
        until("sudo finds it", || lab.try_sh("n1", "SUDO_UID=4242 TMPDIR=/run/lab/tmp nodegate status").ok());
        lab.end("daemon", crate::rig::Signal::TERM);
    }
}

#[test]
fn validate_warns_of_a_port_that_nothing_here_serves() {
    let lab = lab!(Mode::IptablesNft);
    lab.web("app", "n1", &["8000", "127.0.0.1:8001"]);
    lab.hostport(1, 80, 80);
    let file = lab.write("ports.toml", "ports = [80, 8000, 8001, 30080, 30800, '10.80.0.11:8000', '10.80.0.11:81']");
    let validate = |prefix: &str| lab.try_sh("n1", &format!("{prefix} nodegate validate --json --config {file}"));
    let warning = |port| format!("No listener, hostPort or Service on this node has port {port} now.");
    assert!(validate("").ok());
    assert_eq!(validate("").json()["warnings"], json!(["10.80.0.11:81", "8001", "30800"].map(warning)));
    assert_eq!(validate("setpriv --reuid 4242 --regid 4242 --clear-groups").json()["warnings"], json!([]));
}
