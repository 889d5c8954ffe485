//! Finding the ingress, the kubelet and the service proxy with no settings. nginx plays those that Traefik is not.

use rustix::process::Signal;

use crate::rig::{Gate, Lab, Mode, User, until};

fn answers(lab: &Lab, name: &str, port: u16, path: &str, reply: &str) {
    lab.nginx(
        name,
        "n1",
        &format!("server {{ listen {port}; location = {path} {{ return {reply}; }} location / {{ return 404; }} }}"),
    );
}

fn state_becomes(gate: Gate, check: &str, state: &str) {
    until(&format!("{check} is {state}"), || gate.check(check)["state"] == state);
}

/// With the light lab's kubelet gone, only an ingress can admit the node.
fn bare_node(lab: &Lab) -> Gate<'_> {
    lab.stop("kubelet1");
    lab.nodegate(1, "").shows("not ready: nothing-to-check")
}

#[test]
fn each_ingress_is_found_and_believed_when_it_says_not_ready() {
    let lab = lab!();
    let gate = bare_node(&lab);
    for (port, path, ready, not_ready) in [
        (10254, "/healthz", "200 ok", "500 '[-]nginx-ingress-controller failed'"),
        (9000, "/ping", "200 OK", "503 'Service Unavailable'"),
        (8002, "/ready", "200 'LIVE\n'", "503 DRAINING"),
        (1042, "/healthz", "200 'Service ready.'", "503"),
        (15021, "/healthz/ready", "200", "503"),
    ] {
        answers(&lab, "ingress", port, path, ready);
        gate.becomes(200);
        lab.stop("ingress");
        answers(&lab, "ingress", port, path, not_ready);
        gate.shows("not ready: ingress-not-ready");
        lab.stop("ingress");
        // Keeps flap damping from slowing the next round.
        gate.shows("ingress-down").stop().new_boot().start();
    }
}

#[test]
fn strangers_and_nodegate_itself_are_no_ingress() {
    let lab = lab!();
    lab.stop("kubelet1");
    lab.nginx("yes-man", "n1", "server { listen 8080; return 200 OK; }");
    answers(&lab, "pong", 9000, "/ping", "200 pong");
    lab.web("site", "n1", &["8002", "80"]);
    let gate = lab.nodegate(1, "listen = 10254");
    state_becomes(gate, "ingress", "absent");
    crate::rig::stays("it is not ready", 3, || lab.get("lb", "10.80.0.11:10254/healthz").code == 503);
}

#[test]
fn a_host_port_counts_as_the_ingress() {
    let lab = lab!();
    let gate = bare_node(&lab);
    lab.hostport(1, 80, 80);
    gate.becomes(200).shows("[+]ingress ok");
    lab.remove_hostport(1, 80, 80);
    gate.becomes(503);
    assert!(gate.cli("forget ingress").ok());
    state_becomes(gate, "ingress", "absent");
}

#[test]
fn a_successor_on_the_same_port_fills_the_role_but_a_bystander_does_not() {
    let lab = lab!();
    let gate = bare_node(&lab);
    lab.web("bystander", "n1", &["443"]);
    lab.web("ingress", "n1", &["80", "10254"]);
    gate.becomes(200).stays(200, 3);
    lab.stop("ingress");
    gate.shows("[-]ingress failed: ingress-down").stop().start().stays(503, 3);
    lab.web("successor", "n1", &["80"]);
    gate.becomes(200);
}

#[test]
fn a_discovered_ingress_gates_only_if_it_serves_one_of_the_ports() {
    let lab = lab!(Mode::IptablesNft);
    answers(&lab, "ingress", 10254, "/healthz", "200 ok");
    let gate = lab.nodegate(1, "ports = [30080]").becomes(200).shows("[+]ingress ok");
    lab.stop("ingress");
    gate.shows("[!]ingress warning: ingress-down").stays(200, 2);

    // Now the pod behind the NodePort is the ingress.
    lab.hostport(1, 10254, 10254);
    until("it gates", || gate.check("ingress")["role"] == "gate" && gate.code() == 200);
    lab.stop("pod1");
    gate.shows("[-]ingress failed").becomes(503);
}

#[test]
fn an_ingress_that_accepts_and_never_answers_is_caught_but_a_shared_pod_only_warns() {
    let lab = lab!(Mode::Nftables);
    lab.web("front", "n1", &["80"]);
    let exchange = |port: u16| format!("[checks.'port/{port}']\npath = '/'\ntimeout = '500ms'\n");
    let gate = lab.nodegate(1, &format!("ports = [80, 30082]\n{}{}", exchange(80), exchange(30082))).becomes(200);
    lab.signal("pod2", Signal::STOP);
    assert_eq!((gate.shows("[!]port/30082 warning: timeout").code(), gate.get("/healthz/port/30082").code), (200, 503));
    lab.signal("front", Signal::STOP);
    gate.shows("[-]port/80 failed: timeout");
    lab.signal("front", Signal::CONT);
    gate.becomes(200);
}

#[test]
fn a_node_like_typhoons_has_no_kubelet_health_port_and_no_rules() {
    let lab = lab!();
    lab.stop("kubelet1");
    lab.web("kubelet", "n1", &["10250"]);
    answers(&lab, "proxy-port", 10256, "/healthz", "503 '{}'");
    let gate = lab.gate(1).user(User::Nobody).configure("").start().shows("[+]kubelet ok").stays(503, 2);
    let agent = "server { listen 127.0.0.1:9876; if ($http_require_k8s_connectivity = false) { return 200 ''; } return 503 ''; }";
    lab.nginx("cilium", "n1", agent);
    gate.becomes(200).shows("[+]service-proxy ok");
}

#[test]
fn ipv4_is_served_where_ipv6_is_turned_off() {
    let lab = lab!();
    lab.sh("n1", "sysctl -w net.ipv6.conf.all.disable_ipv6=1 net.ipv6.conf.default.disable_ipv6=1");
    lab.web("app", "n1", &["8000"]);
    lab.nodegate(1, "ports = [8000]").becomes(200);
}

#[test]
fn any_user_can_run_it_with_no_config_and_is_told_what_it_cannot_do() {
    let lab = lab!();
    lab.sh("n1", &format!("install -d -m 1777 tmp; install -m 755 {} trial", env!("CARGO_BIN_EXE_nodegate")));
    let as_user = "env TMPDIR=$PWD/tmp setpriv --reuid 4321 --regid 4321 --clear-groups ./trial";
    lab.spawn("trial", "n1", &format!("{as_user} run"));
    until("status reaches it", || lab.try_sh("n1", &format!("{as_user} status")).stdout.contains("proxy-unproven"));
    until("the log explains", || {
        ["kubelet passes", "no outside probe", "CAP_NET_ADMIN"].iter().all(|it| lab.log("trial").contains(it))
    });
}
