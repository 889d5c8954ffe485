//! Services and their EndpointSlices, as the API takes them. Worker N is the Node `nN`, with a pod at 10.244.N.2.

use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    V4,
    V6,
    Dual,
}

impl Family {
    pub fn names(self) -> &'static [&'static str] {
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

    pub fn objects(&self) -> Vec<Value> {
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
