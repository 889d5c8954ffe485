//! The servers under comparison, all on worker 1.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::rig::{Lab, Mode, Plan, until};
use crate::scenes::faults::CONFIG;

pub struct Server {
    pub name: &'static str,
    pub part: &'static str,
    /// Where a load balancer would check it.
    pub target: &'static str,
}

pub const NODEGATE: Server = Server { name: "nodegate", part: "nodegate1", target: "10.80.0.11:10270/healthz" };
pub const HAPROXY: Server = Server { name: "HAProxy", part: "monitor", target: "10.80.0.11:8000/healthz" };
pub const KUBE_PROXY: Server = Server { name: "kube-proxy", part: "proxy1", target: "10.80.0.11:10256/healthz" };
pub const BLACKBOX: Server = Server {
    name: "blackbox_exporter",
    part: "blackbox1",
    target: "10.80.0.11:9115/probe?module=http&target=10.80.0.11:30080",
};
pub const ALL: [Server; 4] = [NODEGATE, HAPROXY, KUBE_PROXY, BLACKBOX];

pub const HAPROXY_COMMAND: &str = "haproxy -db -f monitor.cfg";
pub const BLACKBOX_COMMAND: &str = "prometheus-blackbox-exporter --config.file blackbox.yml";

pub fn start_haproxy(lab: &Lab) {
    let config = "global\n nbthread 1\n maxconn 400\n\
        frontend monitor\n mode http\n timeout client 10s\n bind :8000\n monitor-uri /healthz\n";
    lab.write("monitor.cfg", config);
    lab.spawn(HAPROXY.part, "n1", HAPROXY_COMMAND);
    until("HAProxy answers", || lab.client(HAPROXY.target));
}

pub fn start_blackbox(lab: &Lab, n: u8) {
    lab.write("blackbox.yml", "modules: {http: {prober: http, timeout: 1s, http: {preferred_ip_protocol: ip4}}}");
    lab.spawn(&format!("blackbox{n}"), &format!("n{n}"), BLACKBOX_COMMAND);
    until("blackbox_exporter answers", || lab.client(&format!("10.80.0.1{n}:9115/metrics")));
}

/// A small node with all four servers, confined to the first core.
pub fn side_by_side() -> Lab {
    let lab = crate::build(Plan { proxies: &[], ..Mode::IptablesNft.into() });
    on_core(0, || {
        lab.start(KUBE_PROXY.part);
        lab.wait_for_sync(1);
        lab.nodegate(1, CONFIG).becomes(200);
        start_haproxy(&lab);
        start_blackbox(&lab, 1);
    });
    lab
}

/// Runs `work` on the nth of our cores. Programs that it starts stay there.
pub fn on_core<T>(nth: usize, work: impl FnOnce() -> T) -> T {
    let allowed = sched_getaffinity(None).unwrap();
    let mut one = CpuSet::new();
    one.set((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(nth).expect("two cores"));
    sched_setaffinity(None, &one).unwrap();
    let result = work();
    sched_setaffinity(None, &allowed).unwrap();
    result
}
