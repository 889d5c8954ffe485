//! The rule reader as a library, with the unit's privileges, against what real programs wrote and the kernel does.

mod discovery;
mod flushes;
mod random;
mod scale;
mod stops;

use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use nodegate::rules::{Family, Need, Path, Rules, RulesetSnapshot, Syn};
use rustix::thread::{CapabilitySet, CapabilitySets, Gid, Uid};
use socket2::{Domain, Socket, Type};

use crate::rig::{Lab, until};

/// Runs `work` on worker 1 as an ordinary user with these capabilities.
pub fn as_user<T: Send>(lab: &Lab, capabilities: CapabilitySet, work: impl FnOnce() -> T + Send) -> T {
    lab.within("n1", || {
        let (user, group) = (Uid::from_raw(65534), Gid::from_raw(65534));
        rustix::thread::set_keep_capabilities(true).unwrap();
        rustix::thread::set_thread_groups(&[]).unwrap();
        rustix::thread::set_thread_res_gid(group, group, group).unwrap();
        rustix::thread::set_thread_res_uid(user, user, user).unwrap();
        let sets =
            CapabilitySets { effective: capabilities, permitted: capabilities, inheritable: CapabilitySet::empty() };
        rustix::thread::set_capabilities(None, sets).unwrap();
        work()
    })
}

pub fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

/// One long-lived reader on worker 1, as the daemon has.
pub struct Reader<'a> {
    lab: &'a Lab,
    rules: Mutex<Rules>,
}

impl<'a> Reader<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        Self { lab, rules: Mutex::default() }
    }

    pub fn with<T: Send>(&self, work: impl FnOnce(&mut Rules) -> T + Send) -> T {
        as_user(self.lab, CapabilitySet::NET_ADMIN, || work(&mut self.rules.lock().unwrap()))
    }

    fn snapshot(&self, family: Family) -> RulesetSnapshot {
        self.with(|rules| rules.snapshot(family, Need::Urgent).unwrap())
    }

    #[track_caller]
    fn until(&self, what: &str, holds: impl Fn(&RulesetSnapshot) -> bool) -> RulesetSnapshot {
        until(what, || holds(&self.snapshot(Family::V4)));
        self.snapshot(Family::V4)
    }

    /// A SYN from a port of the load balancer that has not been used yet.
    fn syn(&self, destination: &str) -> Syn {
        static PORT: AtomicU16 = AtomicU16::new(10_000);
        let destination = address(destination);
        let source = if destination.is_ipv4() { "10.80.0.1" } else { "fd00:80::1" };
        let source = SocketAddr::new(source.parse().unwrap(), PORT.fetch_add(1, Ordering::Relaxed));
        Syn { source, destination, interface: self.link("eth0"), uplink: self.link("eth0") }
    }

    fn link(&self, name: &str) -> u32 {
        let socket = self.lab.within("n1", || Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap());
        rustix::net::netdevice::name_to_index(socket, name).unwrap()
    }

    /// Traces a real client's connection.
    fn trace(&self, syn: Syn) -> Path {
        let trace = self.with(|rules| rules.trace(syn));
        let client =
            self.lab.within("lb", || Socket::new(Domain::for_address(syn.source), Type::STREAM, None).unwrap());
        client.bind(&syn.source.into()).unwrap();
        client.set_nonblocking(true).unwrap();
        let _ = client.connect(&syn.destination.into());
        self.with(|rules| rules.collect(trace, Duration::from_millis(300)).unwrap())
    }

    fn simulate(&self, syn: Syn) -> Path {
        self.with(|rules| rules.simulate(syn).unwrap())
    }
}

/// Publishes the cluster DNS Service at 10.96.0.10, with these pods and their workers.
pub fn publish_dns(lab: &Lab, pods: &[(&str, u8)]) {
    use serde_json::json;
    let ports =
        json!([{"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "dns-tcp", "port": 53, "protocol": "TCP"}]);
    let endpoints =
        Vec::from_iter(pods.iter().map(|(pod, n)| json!({"addresses": [pod], "nodeName": format!("n{n}")})));
    let metadata =
        json!({"name": "kube-dns", "namespace": "kube-system", "labels": {"kubernetes.io/service-name": "kube-dns"}});
    lab.apply_objects(&[
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": "10.96.0.10", "ports": ports}}),
        json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": metadata, "ports": ports, "endpoints": endpoints,
        }),
    ]);
}
