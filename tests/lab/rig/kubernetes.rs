//! kube-proxy, and the objects that it acts on.

use serde_json::{Value, json};

use super::common::Request;
use super::{Family, Lab, Plan, Service, until_within};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    IptablesNft,
    IptablesLegacy,
    Nftables,
}

impl Mode {
    pub const ALL: [Self; 3] = [Self::IptablesNft, Self::IptablesLegacy, Self::Nftables];

    pub fn name(self) -> &'static str {
        match self {
            Self::IptablesNft => "iptables-nft",
            Self::IptablesLegacy => "iptables-legacy",
            Self::Nftables => "nftables",
        }
    }
}

impl Lab {
    pub(super) fn form_cluster(&self, plan: &Plan) {
        let proxy_mode = if self.mode == Mode::Nftables { "nftables" } else { "iptables" };
        let pods = if self.dual_stack { "10.244.0.0/16,fd00:244::/32" } else { "10.244.0.0/16" };
        self.apply_objects(&Vec::from_iter(self.workers().map(|n| self.node(n))));
        self.apply_all(&plan.services);
        for n in self.workers() {
            // The zeros keep kube-proxy from settings that belong to the whole machine.
            let command = format!(
                "exec kube-proxy --kubeconfig kubeconfig --hostname-override n{n} --proxy-mode {proxy_mode} \
                 --cluster-cidr {pods} --conntrack-max-per-core 0 --oom-score-adj 0 {}",
                plan.proxy_flags
            );
            self.define(&format!("proxy{n}"), &format!("n{n}"), &command);
        }
        plan.proxies.iter().for_each(|n| self.start(&format!("proxy{n}")));
        plan.proxies.iter().for_each(|&n| self.wait_for_sync(n));
    }

    /// A worker's Node object, to change and apply again.
    pub fn node(&self, n: u8) -> Value {
        let addresses = [format!("10.80.0.1{n}"), format!("fd00:80::1{n}")];
        let addresses = addresses.map(|address| json!({"type": "InternalIP", "address": address}));
        let pods = [format!("10.244.{n}.0/24"), format!("fd00:244:{n}::/64")];
        let families = if self.dual_stack { 2 } else { 1 };
        json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("n{n}")},
            "spec": {"podCIDR": pods[0], "podCIDRs": pods[..families]}, "status": {"addresses": addresses[..families]},
        })
    }

    /// Waits until the worker's running kube-proxy has written its rules once.
    pub fn wait_for_sync(&self, worker: u8) {
        let families = if self.dual_stack { Family::Dual } else { Family::V4 };
        until_within("kube-proxy has synced", 600, || {
            let metrics = self.get(&format!("n{worker}"), "127.0.0.1:10249/metrics");
            families.names().iter().all(|family| {
                let series = format!("kubeproxy_sync_proxy_rules_last_timestamp_seconds{{ip_family=\"{family}\"}}");
                metrics.metric(&series).is_some_and(|time| time > 0.0)
            })
        });
    }

    /// Creates or changes a Service. kube-proxy follows within a second or so.
    pub fn apply(&self, service: &Service) {
        self.apply_objects(&service.objects());
    }

    pub fn apply_all(&self, services: &[Service]) {
        self.apply_objects(&services.iter().flat_map(Service::objects).collect::<Vec<_>>());
    }

    pub fn delete(&self, service: &Service) {
        self.send(&Vec::from_iter(service.objects().iter().map(Request::delete)));
    }

    /// Creates or changes any objects in `default` or `kube-system`, with their status. `kubectl` in `lb` works too.
    pub fn apply_objects(&self, objects: &[Value]) {
        self.send(&Vec::from_iter(objects.iter().flat_map(Request::apply)));
    }

    /// Cuts or mends the API server's link. Packets to it vanish; the methods above still work.
    pub fn set_api_reachable(&self, reachable: bool) {
        self.sh("lb", if reachable { "ip link set to-api up" } else { "ip link set to-api down" });
    }

    fn send(&self, requests: &[Request]) {
        self.control_plane.as_ref().expect("this lab is not a cluster").send(requests);
    }
}
