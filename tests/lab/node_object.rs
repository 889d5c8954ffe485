//! What the Node object orders, read from a real API server under the generated manifest's RBAC.

use std::thread::sleep;
use std::time::Duration;

use crate::rig::{Gate, Lab, Mode, Plan, Service, pool, until};
use crate::scenes::rolling_reboot::under_load;

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// Applies the manifest's account and RBAC, and leaves what the kubelet would mount: `token` and `ca.crt`.
fn install(lab: &Lab) {
    lab.sh(
        "lb",
        "nodegate generate kubernetes --image nodegate:test >manifest.yaml
         awk -v RS='\\n---\\n' '/(^|\\n)kind: (ServiceAccount|ClusterRole|ClusterRoleBinding)\\n/ { print \"---\\n\" $0 }' \
           manifest.yaml | kubectl apply -f -
         openssl s_client -showcerts -connect 10.80.0.2:6443 </dev/null 2>/dev/null | sed -n '/-BEGIN/,/-END/p' >ca.crt
         chmod a+r ca.crt",
    );
    issue_token(lab);
}

fn issue_token(lab: &Lab) {
    lab.sh("lb", "kubectl -n kube-system create token nodegate >token; chmod a+r token");
}

fn watching(lab: &Lab, worker: u8) -> Gate<'_> {
    let config = format!(
        "ports = [30080]\n[kubernetes]\nnode = 'n{worker}'\nserver = 'https://10.80.0.2:6443'\n\
         token_file = '../token'\nca_file = '../ca.crt'"
    );
    lab.nodegate(worker, &config).shows("[+]node-watch ok").becomes(200)
}

#[test]
fn a_karpenter_taint_and_the_nodes_death_ten_seconds_later_lose_no_request() {
    // The pod is on the worker that stays, as it is once Karpenter has evicted it from the other.
    let services = vec![Service::new("web", 30080).on(&[2])];
    let lab = lab!(Plan { services, proxies: &[1, 2], ..Mode::Nftables.into() });
    install(&lab);
    watching(&lab, 1);
    watching(&lab, 2);
    lab.haproxy(&pool("web", 80, "option httpchk GET /healthz", "check port 10270 inter 2s fall 3 rise 2"));
    let outcome = under_load(&lab, || {
        until("worker 1 carries traffic", || lab.haproxy_stat("web", "n1", "stot").parse::<u32>().unwrap() > 20);
        lab.sh("lb", "kubectl taint node n1 karpenter.sh/disrupted:NoSchedule");
        sleep(Duration::from_secs(10));
        lab.sh("lb", "ip link set to-n1 down");
        sleep(Duration::from_secs(2));
    });
    assert!(outcome.sent > 200 && outcome.lost.is_empty(), "{outcome:?}");
}

#[test]
fn taints_the_label_annotations_and_deletion_give_orders() {
    let lab = lab!(Mode::Nftables);
    install(&lab);
    let gate = watching(&lab, 1);
    let kubectl = |arguments: &str| drop(lab.sh("lb", &format!("kubectl {arguments}")));

    kubectl("cordon n1");
    kubectl("taint node n1 DeletionCandidateOfClusterAutoscaler=1:PreferNoSchedule");
    kubectl("taint node n2 karpenter.sh/disrupted:NoSchedule");
    kubectl(&format!("label node n1 node-role.kubernetes.io/control-plane= {EXCLUDED}="));
    gate.stays(200, 1);
    kubectl("label node n1 node-role.kubernetes.io/control-plane-");
    gate.shows("not ready: node-ineligible");
    kubectl(&format!("label node n1 {EXCLUDED}-"));
    gate.becomes(200);

    kubectl("annotate node n1 nodegate/drain='new disk'");
    assert_eq!(gate.shows("not ready: drained").status()["drain"]["reason"], "new disk");
    assert!(gate.cli("undrain").stdout.contains("but the Node n1 has the annotation"));
    kubectl("annotate node n1 nodegate/drain-");
    lab.sh("n1", "sysctl -w net.ipv4.ip_forward=0");
    gate.shows("not ready: forwarding-off");
    kubectl("annotate node n1 nodegate/mute=port/30080,ingres");
    gate.becomes(200).shows("[!]port/30080 muted").shows("annotation-invalid");
    assert_eq!(gate.metrics().metric("nodegate_check_muted{check=\"port/30080\"}"), Some(1.0));
    kubectl("annotate node n1 nodegate/mute-");
    gate.becomes(503);
    lab.sh("n1", "sysctl -w net.ipv4.ip_forward=1");
    gate.becomes(200);

    kubectl("delete node n1");
    until("the deletion is seen", || gate.status()["cause"]["evidence"] == "the Node n1 has been deleted");
    assert!(gate.cli("events").stdout.contains("the Node n1 has the label"));
}

#[test]
fn in_a_pod_the_environment_is_enough_and_a_vanished_server_is_noticed() {
    let lab = lab!(Mode::Nftables);
    install(&lab);
    let gate = lab.gate(1).configure("ports = [30080]");
    // The lab has a /run of its own.
    lab.sh("n1", "install -Dt /run/secrets/kubernetes.io/serviceaccount token ca.crt");
    let environment = "NODEGATE_NODE=n1 KUBERNETES_SERVICE_HOST=10.80.0.2 KUBERNETES_SERVICE_PORT=6443";
    lab.spawn("nodegate1", "n1", &format!("env {environment} nodegate --config n1/nodegate.toml run"));
    gate.shows("[+]node-watch ok").becomes(200);
    lab.sh("lb", "kubectl annotate node n1 nodegate/drain=");
    gate.becomes(503);
    lab.set_api_reachable(false);
    gate.shows("node-unreadable").shows("not ready: drained");
}

#[test]
fn a_dead_api_server_or_a_bad_token_changes_no_verdict_and_ends_no_drain() {
    let lab = lab!(Mode::Nftables);
    install(&lab);
    let gate = watching(&lab, 1);
    // Refused at once, so that the test need not wait for timeouts.
    let cut = "nft 'table inet cut { chain out { type filter hook output priority 0; tcp dport 6443 reject with tcp reset; }; }'";
    lab.sh("n1", cut);
    gate.shows("node-unreadable").stays(200, 1);

    lab.sh("lb", "kubectl taint node n1 aws-node-termination-handler/spot-itn=x:NoSchedule");
    lab.sh("n1", "nft delete table inet cut");
    gate.shows("not ready: node-ineligible");

    lab.sh("lb", "echo revoked >token");
    gate.kill()
        .new_boot()
        .start()
        .shows("node-unreadable")
        .shows("[+]port/30080 ok")
        .shows("not ready: node-ineligible");
    assert!(gate.check("node-watch")["evidence"].as_str().unwrap().contains("401"));
    lab.sh("lb", "kubectl taint node n1 aws-node-termination-handler/spot-itn-");
    assert_eq!(gate.code(), 503);
    issue_token(&lab);
    gate.becomes(200);
}
