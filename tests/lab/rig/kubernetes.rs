//! kube-proxy, and the objects that it acts on.

use serde_json::{Value, json};

use super::control_plane::Request;
use super::{Lab, Plan, until_within};

pub(super) const SLICES: &str = "apis/discovery.k8s.io/v1";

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    V4,
    V6,
    Dual,
}

impl Family {
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::V4 => &["IPv4"],
            Self::V6 => &["IPv6"],
            Self::Dual => &["IPv4", "IPv6"],
        }
    }
}

/// A Service of port 80 in the default namespace, with its EndpointSlices.
#[derive(Clone)]
pub struct Service {
    name: String,
    spec: Value,
    family: Family,
    /// Address and worker.
    endpoints: Vec<(String, u8)>,
    /// Workers whose endpoints still serve, but are no longer ready.
    terminating: Vec<u8>,
    load_balancers: Vec<Value>,
    /// The pods' port.
    target: u16,
}

impl Service {
    /// An IPv4 NodePort under policy Cluster, with no endpoints yet.
    pub fn new(name: &str, node_port: u16) -> Self {
        let ports = json!([{"name": "http", "port": 80, "nodePort": node_port}]);
        Self::cluster_ip(name).spec("type", "NodePort").spec("externalTrafficPolicy", "Cluster").spec("ports", ports)
    }

    pub fn cluster_ip(name: &str) -> Self {
        let spec = json!({"ports": [{"name": "http", "port": 80}]});
        Self {
            name: name.into(),
            spec,
            family: Family::V4,
            endpoints: Vec::new(),
            terminating: Vec::new(),
            load_balancers: Vec::new(),
            target: 80,
        }
    }

    /// Adds these workers' pods as endpoints.
    pub fn on(self, workers: &[u8]) -> Self {
        workers.iter().fold(self, |service, &n| {
            service.endpoint(&format!("10.244.{n}.2"), n).endpoint(&format!("fd00:244:{n}::2"), n)
        })
    }

    /// Adds a ready endpoint, whether or not anything has that address.
    pub fn endpoint(mut self, address: &str, worker: u8) -> Self {
        self.endpoints.push((address.into(), worker));
        self
    }

    /// Marks this worker's endpoints as those of a pod that is being deleted.
    pub fn terminating(mut self, worker: u8) -> Self {
        self.terminating.push(worker);
        self
    }

    pub fn target(self, target: u16) -> Self {
        Self { target, ..self }
    }

    pub fn local(self) -> Self {
        self.spec("externalTrafficPolicy", "Local")
    }

    pub fn family(self, family: Family) -> Self {
        Self { family, ..self }
    }

    /// Makes it a LoadBalancer to which a cloud has given this address, besides any earlier ones.
    pub fn load_balancer(mut self, address: &str) -> Self {
        self.load_balancers.push(json!({"ip": address}));
        self.spec("type", "LoadBalancer")
    }

    /// Keeps each client with one pod.
    pub fn sticky(self) -> Self {
        self.spec("sessionAffinity", "ClientIP")
    }

    /// Sets any field of the spec.
    pub fn spec(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.spec[field] = value.into();
        self
    }

    fn objects(&self) -> Vec<Value> {
        let policy = if self.family == Family::Dual { "RequireDualStack" } else { "SingleStack" };
        let spec = self.clone().spec("ipFamilies", self.family.names()).spec("ipFamilyPolicy", policy).spec;
        let mut service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": self.name}, "spec": spec});
        if !self.load_balancers.is_empty() {
            service["status"] = json!({"loadBalancer": {"ingress": self.load_balancers}});
        }
        std::iter::once(service).chain(self.family.names().iter().map(|family| self.slice(family))).collect()
    }

    fn slice(&self, family: &str) -> Value {
        let endpoints: Vec<_> = (self.endpoints.iter())
            .filter(|(address, _)| address.contains(':') == (family == "IPv6"))
            .map(|(address, n)| {
                let terminating = self.terminating.contains(n);
                let conditions = json!({"ready": !terminating, "serving": true, "terminating": terminating});
                json!({"addresses": [address], "nodeName": format!("n{n}"), "conditions": conditions})
            })
            .collect();
        let name = format!("{}-{}", self.name, family.to_lowercase());
        json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": family,
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": self.name}},
            "ports": [{"name": "http", "port": self.target}], "endpoints": endpoints,
        })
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
        let delete = |object| Request { method: "DELETE", path: path_of(object), body: None };
        self.send(&service.objects().iter().map(delete).collect::<Vec<_>>());
    }

    /// Creates or changes any objects in `default` or `kube-system`, with their status. `kubectl` in `lb` works too.
    pub fn apply_objects(&self, objects: &[Value]) {
        let mut requests = Vec::new();
        let mut patch =
            |path, media_type, body| requests.push(Request { method: "PATCH", path, body: Some((media_type, body)) });
        for mut object in objects.iter().cloned() {
            let (path, status) = (path_of(&object), object.as_object_mut().unwrap().remove("status"));
            patch(format!("{path}?fieldManager=lab&force=true"), "application/apply-patch+yaml", object);
            // An apply would refuse a Node's two addresses of one type.
            if let Some(status) = status {
                patch(format!("{path}/status"), "application/merge-patch+json", json!({"status": status}));
            }
        }
        self.send(&requests);
    }

    /// Cuts or mends the API server's link. Packets to it vanish; the methods above still work.
    pub fn set_api_reachable(&self, reachable: bool) {
        self.sh("lb", if reachable { "ip link set to-api up" } else { "ip link set to-api down" });
    }

    fn send(&self, requests: &[Request]) {
        self.control_plane.as_ref().expect("this lab is not a cluster").send(requests);
    }
}

fn path_of(object: &Value) -> String {
    let (version, kind) = (object["apiVersion"].as_str().unwrap(), object["kind"].as_str().unwrap().to_lowercase());
    let name = object["metadata"]["name"].as_str().unwrap();
    let root = if version == "v1" { "api" } else { "apis" };
    match object["metadata"]["namespace"].as_str().unwrap_or("default") {
        _ if kind == "node" => format!("/api/v1/nodes/{name}"),
        namespace => format!("/{root}/{version}/namespaces/{namespace}/{kind}s/{name}"),
    }
}
