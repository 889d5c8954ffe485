//! The last reading of the rules and sockets, and what it says of a port.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::Aim;
use crate::datapath::judge::Serving;
use crate::datapath::{Inputs, Memory};
use crate::kernel::netfilter::{Family, Listener};
use crate::rules::{Backends, Service, Survey, Wiring};

/// kube-proxy's metrics and health ports. Cilium has the second too.
const PROXY_PORTS: [u16; 2] = [10249, 10256];
/// A restart takes less.
const PROXY_GONE: Duration = Duration::from_secs(10);

pub struct View {
    pub inputs: Inputs,
    pub memory: Memory,
    pub aims: Vec<Aim>,
    pub ebpf: bool,
    /// A Service that has worked since this process started.
    pub proof: Option<String>,
    pub working_node_ports: Vec<u16>,
    /// By family. None: unreadable.
    surveys: [Option<Survey>; 2],
    listeners: Vec<Listener>,
    /// Inodes of the listeners that are this process's.
    own_listeners: BTreeSet<u32>,
    proxy_seen: Instant,
    boot: Option<String>,
}

impl View {
    pub fn new(inputs: Inputs, memory: Memory) -> Self {
        Self {
            inputs,
            memory,
            aims: Vec::new(),
            ebpf: false,
            proof: None,
            working_node_ports: Vec::new(),
            surveys: [None, None],
            listeners: Vec::new(),
            own_listeners: BTreeSet::new(),
            proxy_seen: Instant::now(),
            boot: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok().map(|id| id.trim().into()),
        }
    }

    /// A reading that failed by chance leaves the last one standing.
    pub fn update(&mut self, surveys: [io::Result<Survey>; 2], listeners: io::Result<Vec<Listener>>) {
        for (known, read) in self.surveys.iter_mut().zip(surveys) {
            *known = read.ok().or(known.take());
        }
        if let Some(listeners) = listeners.ok().filter(|listeners| *listeners != self.listeners) {
            self.own_listeners = own_sockets(&listeners);
            self.listeners = listeners;
        }
        if PROXY_PORTS.iter().any(|port| self.is_listening(*port)) {
            self.proxy_seen = Instant::now();
            self.memory.proxy_listened |= self.surveys.iter().flatten().any(|survey| survey.proxy.is_some());
        }
    }

    pub fn survey(&self, family: Family) -> Option<&Survey> {
        self.surveys[family as usize].as_ref()
    }

    pub fn surveys(&self) -> impl Iterator<Item = &Survey> {
        self.surveys.iter().flatten()
    }

    /// The state of kube-proxy's rules. None: there is no sign that there should be any.
    pub fn proxy(&self, family: Family) -> Option<Wiring> {
        let wiring = self.survey(family)?.proxy.as_ref().map(|proxy| proxy.wiring.clone());
        match wiring {
            Some(Wiring::Vanished(_)) | None if self.ebpf_replaces_proxy() => None,
            // It need not write rules for a family other than the cluster's first.
            None if self.surveys().all(|survey| survey.ports.api.is_none())
                && PROXY_PORTS.iter().all(|port| self.is_listening(*port)) =>
            {
                Some(Wiring::Vanished("kube-proxy is running, but the kernel has none of its rules".into()))
            }
            wiring => wiring,
        }
    }

    /// Cilium may also run beside kube-proxy, whose metrics port then tells.
    fn ebpf_replaces_proxy(&self) -> bool {
        self.ebpf && !self.is_listening(PROXY_PORTS[0])
    }

    pub fn proxy_is_faulty(&self, family: Family) -> bool {
        self.proxy(family).is_some_and(|wiring| wiring != Wiring::Intact)
    }

    pub fn proxy_dead(&self) -> bool {
        self.memory.proxy_listened
            && self.proxy_seen.elapsed() > PROXY_GONE
            && !PROXY_PORTS.iter().any(|port| self.is_listening(*port))
    }

    pub fn is_proven(&self) -> bool {
        self.proof.is_some() || (self.boot.is_some() && self.memory.proven_boot == self.boot)
    }

    pub(super) fn prove(&mut self, proof: String) {
        self.proof = Some(proof);
        self.memory.proven_boot = self.boot.clone();
    }

    /// `local` tells whether the address is this node's: only a load balancer address is served otherwise.
    pub fn service(&self, target: SocketAddr, local: bool) -> Option<&Service> {
        let ports = &self.survey(Family::of(target.ip()))?.ports;
        ports.load_balancers.get(&target).or_else(|| ports.node_ports.get(&target.port()).filter(|_| local))
    }

    /// What takes a packet to `target`, in the order in which the kernel asks. A Service's backends are left empty.
    pub fn serving(&self, target: SocketAddr, local: bool) -> Serving {
        if let Some(Service { name, endpoints, .. }) = self.service(target, local) {
            return Serving::Service { name: name.clone(), endpoints: *endpoints, backends: Backends::default() };
        }
        let survey = self.survey(Family::of(target.ip()));
        let takes = |bound: SocketAddr| {
            local
                && bound.port() == target.port()
                && (bound.ip().is_unspecified() || bound.ip().to_canonical() == target.ip())
        };
        if let Some(port) = survey.and_then(|survey| survey.ports.host_ports.iter().find(|port| takes(port.host))) {
            return Serving::HostPort(port.pod);
        }
        let of_family = |listener: &&Listener| match (listener.address, target) {
            (SocketAddr::V4(_), SocketAddr::V6(_)) => false,
            (SocketAddr::V6(_), SocketAddr::V4(_)) => !listener.v6_only,
            _ => true,
        };
        match self.listeners.iter().filter(of_family).find(|listener| takes(listener.address)) {
            Some(listener) if self.own_listeners.contains(&listener.inode) => Serving::Ourselves,
            Some(_) => Serving::Listener,
            None if survey.is_none() || self.ebpf_replaces_proxy() => Serving::Hidden,
            None => Serving::Nothing,
        }
    }

    pub fn is_listening(&self, port: u16) -> bool {
        self.listeners.iter().any(|listener| listener.address.port() == port)
    }
}

/// A socket that systemd kept over a restart may belong to another user, so only its inode tells.
fn own_sockets(listeners: &[Listener]) -> BTreeSet<u32> {
    let descriptors = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let inodes = descriptors.filter_map(|entry| {
        let target = std::fs::read_link(entry.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    });
    inodes.filter(|inode| listeners.iter().any(|listener| listener.inode == *inode)).collect()
}
