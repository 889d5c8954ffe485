//! The node at one moment: its interfaces, rules and listening sockets.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;

use super::Server;
use crate::health::Observation;
use crate::kernel::Family;
use crate::kernel::net::Neighbour;
use crate::kernel::netfilter::Listener;
use crate::rules::{ChainStatus, Endpoints, RulesetSnapshot, Service};
use crate::well_known::{PROXY_HEALTH_PORT, PROXY_METRICS_PORT};

/// How a probe from outside enters the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Injection {
    /// An address that no host has.
    pub source: IpAddr,
    /// Our TAP device, which replies leave by.
    pub device: u32,
    /// The number of the filter that makes the probe arrive on the uplink. None: it arrives on our device.
    pub redirect: Option<u8>,
    /// Counts repairs of the device. A probe that failed across one proves nothing.
    pub epoch: u64,
}

/// An address of this node at which a load balancer may arrive, and the link that it comes by.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub address: IpAddr,
    pub link: u32,
    pub name: String,
    pub subnet: IpNet,
    pub mtu: u32,
    pub is_down: bool,
    /// The sysctl that keeps packets from this link from being forwarded.
    pub forwarding_off: Option<String>,
    /// Checks arrive here. Otherwise it is a guess.
    pub is_checked: bool,
    /// Or why there is none.
    pub injection: Result<Injection, Observation>,
}

impl Interface {
    pub fn family(&self) -> Family {
        Family::of(self.address)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Network {
    /// Never empty: where checks arrive, or else the primary address, or else loopback.
    pub arrivals: Vec<Interface>,
    /// The primary one of each family, then those of the addresses that the monitor has asked about.
    pub others: Vec<Interface>,
    /// It has a link that only an eBPF data plane has.
    pub ebpf: bool,
}

impl Network {
    pub fn interfaces(&self) -> impl Iterator<Item = &Interface> {
        self.arrivals.iter().chain(&self.others)
    }

    pub fn interface(&self, address: IpAddr) -> Option<&Interface> {
        self.interfaces().find(|interface| interface.address == address)
    }
}

/// The way back to clients beyond the subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReturnPath {
    NoRoute,
    Gateway(IpAddr, Neighbour),
    /// It needs no gateway, or we may not ask after that.
    Unchecked,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub network: Arc<Network>,
    /// By family, or why they cannot be read.
    pub rules: [Result<RulesetSnapshot, Observation>; 2],
    /// No rule of kube-proxy's was recognised, but something translates packets from outside.
    pub unknown_nat: bool,
    pub listeners: Vec<Listener>,
    /// Inodes of the listeners that are this process's.
    pub own_listeners: BTreeSet<u32>,
    /// Of the load balancer addresses that the rules map for the wanted ports, those that are this node's own.
    pub local_addresses: BTreeSet<IpAddr>,
    /// By the address at which clients arrive.
    pub return_paths: BTreeMap<IpAddr, ReturnPath>,
}

impl Snapshot {
    pub fn rules(&self, family: Family) -> Option<&RulesetSnapshot> {
        self.rules[family as usize].as_ref().ok()
    }

    pub fn all_rules(&self) -> impl Iterator<Item = &RulesetSnapshot> {
        self.rules.iter().flatten()
    }

    pub fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.network.interface(address).is_some() || self.local_addresses.contains(&address)
    }

    fn has_listener(&self, port: u16) -> bool {
        self.listeners.iter().any(|listener| listener.address.port() == port)
    }

    pub fn proxy_is_running(&self) -> bool {
        let ports = [PROXY_METRICS_PORT, PROXY_HEALTH_PORT];
        self.listeners.iter().any(|it| ports.contains(&it.address.port()) && !self.own_listeners.contains(&it.inode))
    }

    /// Cilium may also run beside kube-proxy, whose metrics port then tells.
    pub fn ebpf_replaces_proxy(&self) -> bool {
        self.network.ebpf && !self.has_listener(PROXY_METRICS_PORT)
    }

    /// The state of kube-proxy's rules. None: there is no sign that there should be any.
    pub fn proxy(&self, family: Family) -> Option<ChainStatus> {
        match self.rules(family)?.proxy.as_ref().map(|proxy| proxy.chain_status.clone()) {
            Some(ChainStatus::Vanished(_)) | None if self.ebpf_replaces_proxy() => None,
            None if self.proxy_has_no_rules() && !self.unknown_nat => {
                Some(ChainStatus::Vanished("kube-proxy is running, but the kernel has none of its rules".into()))
            }
            chain_status => chain_status,
        }
    }

    /// It need not write rules for a family other than the cluster's first.
    pub fn proxy_has_no_rules(&self) -> bool {
        self.has_listener(PROXY_METRICS_PORT)
            && self.has_listener(PROXY_HEALTH_PORT)
            && self.all_rules().all(|rules| rules.ports.api.is_none())
    }

    pub fn proxy_is_faulty(&self, family: Family) -> bool {
        self.proxy(family).is_some_and(|chain_status| chain_status != ChainStatus::Intact)
    }

    pub fn service(&self, target: SocketAddr) -> Option<&Service> {
        let ports = &self.rules(Family::of(target.ip()))?.ports;
        let node_port = || ports.node_ports.get(&target.port()).filter(|_| self.is_local(target.ip()));
        ports.load_balancers.get(&target).or_else(node_port)
    }

    /// What takes a packet to `target`, in the order in which the kernel asks. A Service's backends are left empty.
    pub fn server(&self, target: SocketAddr) -> Server {
        if let Some(service) = self.service(target) {
            return service_server(service);
        }
        let rules = self.rules(Family::of(target.ip()));
        let takes = |bound: SocketAddr| {
            bound.port() == target.port()
                && (bound.ip().to_canonical() == target.ip()
                    || (bound.ip().is_unspecified() && self.is_local(target.ip())))
        };
        if let Some(port) = rules.and_then(|rules| rules.ports.host_ports.iter().find(|port| takes(port.host))) {
            return Server::HostPort { pod: port.pod };
        }
        let of_family = |listener: &&Listener| match (listener.address, target) {
            (SocketAddr::V4(_), SocketAddr::V6(_)) => false,
            (SocketAddr::V6(_), SocketAddr::V4(_)) => !listener.v6_only,
            _ => true,
        };
        match self.listeners.iter().filter(of_family).find(|listener| takes(listener.address)) {
            Some(listener) if self.own_listeners.contains(&listener.inode) => Server::Nodegate,
            Some(_) => Server::HostListener,
            None if rules.is_none() || self.ebpf_replaces_proxy() => Server::Unknown,
            None => Server::Nothing,
        }
    }
}

pub fn service_server(service: &Service) -> Server {
    let local = service.endpoints == Endpoints::NoneLocal;
    Server::Service { name: service.name.clone(), local, backends: Vec::new() }
}
