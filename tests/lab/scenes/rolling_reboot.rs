//! Both workers reboot in turn behind HAProxy, under constant load and with no retries.

use std::thread::sleep;
use std::time::Duration;

use crate::rig::{Lab, Mode, Plan, Reply, Service, meanwhile, pool, until};

const CLIENTS: usize = 4;
/// Between one client's requests.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
pub enum Check {
    Nodegate,
    KubeProxy,
}

#[derive(Debug)]
pub struct Outcome {
    pub sent: usize,
    pub lost: Vec<Reply>,
}

pub fn plan() -> Plan {
    Plan { services: vec![service(&[1, 2])], proxies: &[1, 2], ..Mode::IptablesNft.into() }
}

/// With `drained`, each worker is taken out of the pool before it goes down, in the way that its check allows.
pub fn run(lab: &Lab, check: Check, drained: bool) -> Outcome {
    let port = if check == Check::Nodegate { 10270 } else { 10256 };
    if check == Check::Nodegate {
        for worker in [1, 2] {
            lab.gate(worker).configure("ports = [30080]").new_boot().start().becomes(200);
        }
    }
    lab.haproxy(&pool("web", 80, "option httpchk GET /healthz", &format!("check port {port} inter 1s fall 2 rise 2")));
    // A load balancer that has been checking for a while, as a real one has.
    sleep(Duration::from_secs(5));
    under_load(lab, || [1, 2].into_iter().for_each(|worker| reboot(lab, worker, check, drained)))
}

/// Sends requests to the load balancer's port 80 for as long as `work` takes.
pub fn under_load(lab: &Lab, work: impl FnOnce()) -> Outcome {
    let replies = meanwhile(CLIENTS, PAUSE, || lab.get("lb", "10.80.0.1:80"), work);
    Outcome { sent: replies.len(), lost: replies.into_iter().filter(|reply| reply.code != 200).collect() }
}

fn service(workers: &[u8]) -> Service {
    Service::new("web", 30080).on(workers)
}

fn reboot(lab: &Lab, worker: u8, check: Check, drained: bool) {
    let (ns, gate) = (format!("n{worker}"), lab.gate(worker));
    let parts = ["kubelet", "proxy", "pod"].map(|part| format!("{part}{worker}"));
    let balancer_says = |status| until(status, || lab.haproxy_stat("web", &ns, "status") == status);

    // What `kubectl drain` does: the pod leaves its Service.
    lab.apply(&service(&[3 - worker]));
    for node in ["n1", "n2"] {
        until("the pod gets no new traffic", || !lab.sh(node, "iptables-save").contains(&format!("10.244.{worker}.2")));
    }
    if drained && check == Check::Nodegate {
        let drain = gate.cli("drain --until-reboot --wait");
        assert!(drain.ok(), "{drain:?}");
    } else if drained {
        let mut node = lab.node(worker);
        node["spec"]["taints"] = serde_json::json!([{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]);
        lab.apply_objects(&[node]);
        balancer_says("DOWN");
        // For requests that are under way.
        sleep(Duration::from_secs(1));
    }

    lab.sh("lb", &format!("ip link set to-{ns} down"));
    parts.iter().for_each(|part| lab.stop(part));
    if check == Check::Nodegate {
        gate.kill().new_boot();
    }
    lab.sh(&ns, "nft flush ruleset; conntrack -F");
    lab.apply_objects(&[lab.node(worker)]);
    balancer_says("DOWN");

    lab.sh("lb", &format!("ip link set to-{ns} up"));
    if check == Check::Nodegate {
        gate.start();
    }
    for part in &parts {
        sleep(Duration::from_secs(1));
        lab.start(part);
    }
    until("the pod is back", || lab.get(&ns, &format!("10.244.{worker}.2:80")).code == 200);
    lab.apply(&service(&[1, 2]));
    balancer_says("UP");
    let served = || lab.haproxy_stat("web", &ns, "stot").parse::<u64>().unwrap();
    let before = served();
    until("the worker carries traffic again", || served() > before + 100);
}
