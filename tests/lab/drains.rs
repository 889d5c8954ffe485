//! Drains as a load balancer sees them, and what `status` says has changed after a reboot.

use serde_json::json;

use crate::rig::{Gate, Lab, Mode, Plan, Service, pool, until};

const CONFIG: &str = "ports = [8000]\n[[tcp_listener]]\nlisten = 10272";

fn checked_by<'a>(lab: &'a Lab, pools: &[(&str, &str, &str)]) -> Gate<'a> {
    lab.web("app", "n1", &["8000"]);
    let gate = lab.nodegate(1, CONFIG);
    assert!(gate.cli("wait-ready").ok());
    let sections = pools
        .iter()
        .zip(8001..)
        .map(|((name, directive, options), port)| pool(name, port, directive, &format!("check {options}")));
    lab.haproxy(&sections.collect::<String>());
    until("each is known", || gate.status()["checkers"].as_array().unwrap().len() == pools.len());
    gate
}

#[test]
fn a_wait_ends_only_when_the_slowest_checker_has_acted() {
    let lab = lab!();
    let pools = [("http", "option httpchk", "port 10270 inter 200ms"), ("tcp", "mode tcp", "port 10272 inter 1s")];
    let gate = checked_by(&lab, &pools);
    let hurried = gate.cli("drain --wait --timeout 1s");
    assert!(hurried.code == 1 && hurried.stdout.contains("TCP listener on 10272"), "{}", hurried.stdout);
    // The counts carry over.
    let drained = gate.stop().start().cli("drain --wait");
    assert!(drained.ok() && drained.stderr.contains("refused 4 of 4 times"), "{}", drained.stderr);
    for (name, ..) in pools {
        assert_eq!(lab.haproxy_stat(name, "n1", "status"), "DOWN");
    }
}

#[test]
fn a_wait_outlasts_a_load_balancer_that_has_checked_once_and_ignores_curl() {
    let lab = lab!();
    lab.web("app", "n1", &["8000"]);
    let gate = lab.nodegate(1, "ports = [8000]\nlb_fall = 2");
    assert!(gate.cli("wait-ready").ok());
    lab.sh("lb", "for pause in 0.1 1.5 0; do curl -fs 10.80.0.11:10270/healthz; sleep $pause; done");
    let alone = gate.cli("drain --wait");
    assert!(alone.ok() && alone.stderr.contains("nobody to wait for"), "{}", alone.stderr);

    assert!(gate.cli("undrain").ok());
    lab.haproxy(&pool("web", 8001, "option httpchk", "check port 10270 inter 3s fall 2"));
    until("HAProxy has checked", || gate.status()["checkers"] != json!([]));
    lab.sh(
        "lb",
        "for n in {1..300}; do echo \"next\nurl=10.80.0.11:10270\nuser-agent=a$n\"; done | tail +2 | curl -sK -",
    );
    assert!(gate.cli("drain --wait").ok());
    assert_eq!(lab.haproxy_stat("web", "n1", "status"), "DOWN");
}

#[test]
fn a_drain_until_the_reboot_outlasts_a_timed_one_and_the_other_way_round() {
    let lab = lab!();
    lab.web("app", "n1", &["8000"]);
    let gate = lab.gate(1).configure("ports = [8000]").new_boot().start().becomes(200);
    assert!(gate.cli("drain --for 1s").ok() && gate.cli("drain --until-reboot").ok());
    gate.stays(503, 2).kill().new_boot().start().becomes(200);
    assert!(gate.cli("drain --for 1h --reason disk").ok() && gate.cli("drain --until-reboot").ok());
    assert!(gate.cli("drain --for 1s").stdout.contains("already drained"));
    gate.kill().new_boot().start().shows("[+]port/8000 ok").shows("not ready: drained");
    assert_eq!(gate.status()["drain"]["reason"], "disk");
}

#[test]
fn a_checker_that_only_connects_cannot_be_drained_and_the_wait_says_so() {
    let lab = lab!();
    let drained = checked_by(&lab, &[("bare", "mode tcp", "port 10270 inter 300ms")]).cli("drain --wait");
    assert!(drained.code == 1 && drained.stdout.contains("only connects"), "{}", drained.stdout);
}

#[test]
fn a_half_open_checker_is_seen_over_ipv6_too() {
    let lab = lab!(Plan { dual_stack: true, ..Plan::default() });
    let gate = checked_by(&lab, &[("six", "mode tcp", "addr fd00:80::11:10272 port 10272 inter 300ms")]);
    let checker = &gate.status()["checkers"][0];
    assert_eq!([&checker["from"], &checker["to"]], ["fd00:80::1", "fd00:80::11"]);
}

#[test]
fn a_run_by_hand_as_root_leaves_state_that_the_service_can_use() {
    let lab = lab!();
    let by_hand = lab.gate(1).user(crate::rig::User::Root).configure("").start();
    assert!(by_hand.cli("drain").ok());
    by_hand.kill();
    lab.gate(1).start().shows("not ready: drained").shows("[+]nodegate ok");
}

#[test]
fn the_autoscalers_taint_drains_and_a_cordon_does_not() {
    let lab = lab!(Mode::Nftables);
    let gate = lab.nodegate(1, "ports = [30080]").becomes(200);
    lab.sh("lb", "kubectl cordon n1; touch /run/reboot-required");
    gate.stays(200, 3);
    lab.sh("lb", "kubectl taint node n1 ToBeDeletedByClusterAutoscaler=1:NoSchedule");
    gate.shows("not ready: node-ineligible").shows("[+]service-proxy ok");
    assert_eq!((gate.get("/livez").code, gate.stop().start().code()), (200, 503));
    lab.sh("lb", "kubectl taint node n1 ToBeDeletedByClusterAutoscaler-; kubectl uncordon n1");
    gate.becomes(200);
}

#[test]
fn each_service_snippet_in_the_manual_admits_exactly_the_nodes_that_serve() {
    let lab = lab!(Plan { mode: Some(Mode::Nftables), proxies: &[1, 2], ..Plan::default() });
    lab.apply(&Service::new("shop", 30080).on(&[1]));
    // Another Service keeps the node without a pod ready as a whole.
    lab.apply(&Service::new("other", 30090).on(&[1, 2]));
    let gates = [1, 2].map(|worker| lab.nodegate(worker, "").becomes(200));
    let page = include_str!("../../docs/load-balancers.md");
    let snippets = page.split("```yaml\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let mut snippets = Vec::from_iter(snippets.filter(|snippet| snippet.contains("annotations:")));
    snippets.sort_by_key(|snippet| snippet.contains("Policy: Local"));
    assert!(snippets.len() >= 10);
    for snippet in snippets {
        let patch = format!("kubectl patch service shop -o json --patch-file {}", lab.write("patch.yaml", snippet));
        let service = lab.try_sh("lb", &patch).json();
        let value = |key: &str| snippet.lines().find_map(|line| Some(line.split_once(key)?.1)).unwrap();
        assert_eq!(value("port: "), "\"10270\"");
        let serving = [true, service["spec"]["externalTrafficPolicy"] == "Cluster"];
        until(&format!("the check agrees with the clients:\n{snippet}"), || {
            gates.map(|gate| gate.get(value("path: ")).code == 200) == serving
        });
    }
    assert_eq!([11, 12].map(|node| lab.client(&format!("10.80.0.{node}:30080"))), [true, false]);
}

#[test]
fn after_a_reboot_status_names_what_changed_and_boots_tells_the_story() {
    let lab = lab!(Mode::IptablesNft);
    let gate = lab.gate(1).configure("ports = [30080]").new_boot().start().becomes(200);
    until("the good state is known", || !gate.status()["last_good"].is_null());
    assert!(gate.cli("drain --until-reboot").ok());
    gate.kill();
    lab.sh("n1", "sysctl -w net.ipv4.ip_forward=0; ip link add veth9 type veth; ip link set veth9 up; ip route add 10.244.1.9 dev veth9");
    gate.new_boot().start().shows("not ready: forwarding-off");
    assert_eq!(gate.status()["changes"][0], json!({"item": "sysctl net.ipv4.ip_forward", "was": "1", "now": "0"}));
    assert!(!gate.cli("status").stdout.contains("veth"));
    lab.sh("n1", "sysctl -w net.ipv4.ip_forward=1");
    gate.becomes(200).stop();

    let boots = gate.cli("boots --json").json();
    assert_eq!([&boots["boots"][0]["ended"], &boots["boots"][1]["ended"]], ["crash", "clean"]);
    let story = gate.cli("boots 0").stdout;
    assert!(
        story.contains("forwarding-off")
            && story.lines().any(|line| line.starts_with("first-200") && line.contains('█')),
        "{story}"
    );
}

#[test]
fn a_boot_that_does_not_recover_or_loops_shows_in_the_metrics() {
    let lab = lab!();
    let gate = lab.gate(1).configure("ports = [8000]\nrecovery_deadline = '1s'");
    for _ in 0..3 {
        gate.new_boot().start().stop();
    }
    let metric = |name: &str| gate.metrics().metric(&format!("nodegate_boot_{name}"));
    gate.new_boot().start();
    until("it is overdue", || metric("recovery_overdue") == Some(1.0));
    assert_eq!((metric("loop"), metric("recovery_seconds")), (Some(1.0), None));
    lab.web("app", "n1", &["8000"]);
    gate.becomes(200);
    assert!(metric("recovery_overdue") == Some(0.0) && metric("recovery_seconds") > Some(1.0));
}
