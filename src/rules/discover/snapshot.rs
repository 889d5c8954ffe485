//! What discovery finds.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use crate::rules::names;
use crate::well_known::CHECK_PORT;

/// The rules of one address family.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RulesetSnapshot {
    /// None: no sign of kube-proxy, as under Cilium or before its first start.
    pub proxy: Option<Proxy>,
    /// None: no sign of the portmap plugin.
    pub portmap: Option<ChainStatus>,
    /// The same `Arc` for as long as its content stays the same. On a large node it can lag behind the kernel.
    pub ports: Arc<Ports>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proxy {
    pub mode: Mode,
    pub chain_status: ChainStatus,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    IptablesNft,
    IptablesLegacy,
    Nftables,
    Ipvs,
}

/// Whether packets from outside get into a program's rules. Each text is evidence, with table and chain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChainStatus {
    /// A port that is missing here was deleted, not flushed.
    Intact,
    /// The rules are there, but PREROUTING does not lead to them.
    JumpMissing(String),
    /// The chains are there, but one that its owner always fills is empty.
    Flushed(String),
    /// This process has seen the rules, and now not even their chains are left.
    Vanished(String),
}

impl ChainStatus {
    /// The evidence, unless all is well.
    pub fn fault(&self) -> Option<&str> {
        match self {
            Self::Intact => None,
            Self::JumpMissing(text) | Self::Flushed(text) | Self::Vanished(text) => Some(text),
        }
    }
}

/// TCP ports only.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ports {
    pub node_ports: BTreeMap<u16, Service>,
    /// Load balancer addresses and external IPs.
    pub load_balancers: BTreeMap<SocketAddr, Service>,
    /// In the order in which the kernel tries them.
    pub host_ports: Vec<HostPort>,
    /// The cluster DNS Service's ClusterIP.
    pub dns: Option<(SocketAddr, Service)>,
    /// The ClusterIP of `default/kubernetes`.
    pub api: Option<(SocketAddr, Service)>,
    /// The ClusterIP of a Service named `nodegate-peers`. IPVS keeps no names, so there it is one on TCP port 10270.
    pub peers: Option<(SocketAddr, Service)>,
    /// Of Services with several NodePorts: each port's number in the Service, by `Service::name`.
    pub numbers: BTreeMap<String, Option<u16>>,
}

fn without_port(name: &str) -> &str {
    name.split_once(':').map_or(name, |(service, _)| service)
}

impl Ports {
    /// The NodePort of `namespace/name:port`. `port` is a name or a number, and a Service with one port needs none.
    pub fn node_port_of(&self, name: &str) -> Option<u16> {
        let (service, port) = name.split_once(':').unwrap_or((name, ""));
        let has_number = |it: &Service| port.parse().is_ok_and(|port| self.numbers.get(&it.name) == Some(&Some(port)));
        match Vec::from_iter(self.node_ports.iter().filter(|(_, it)| without_port(&it.name) == service))[..] {
            [(only, _)] if port.bytes().all(|byte| byte.is_ascii_digit()) => Some(*only),
            ref several => several.iter().find(|(_, it)| it.name == name || has_number(it)).map(|(port, _)| **port),
        }
    }

    /// Keeps a ClusterIP if it is one of the few that are asked about.
    pub(super) fn add_cluster_ip(&mut self, address: SocketAddr, service: Service) {
        if let Some(number) = self.numbers.get_mut(&service.name) {
            *number = Some(address.port());
        }
        let rank = |service: &Service| names::dns_rank(&service.name);
        if service.name == names::API_SERVICE {
            self.api = Some((address, service));
        } else if names::is_peers(&service.name) {
            // Of several, one with endpoints, and then one on the usual port.
            let rank = |at: SocketAddr, it: &Service| (it.endpoints != Endpoints::Some, at.port() != CHECK_PORT, at);
            if self.peers.as_ref().is_none_or(|(at, known)| rank(address, &service) < rank(*at, known)) {
                self.peers = Some((address, service));
            }
        } else if address.port() == 53
            && rank(&service).is_some()
            && self.dns.as_ref().is_none_or(|(_, known)| (rank(&service), &service.name) <= (rank(known), &known.name))
        {
            self.dns = Some((address, service));
        }
    }

    /// Only a ClusterIP's rule has the number. Returns the names whose rules are still to be read for that.
    pub(in crate::rules) fn want_numbers(&mut self) -> BTreeSet<String> {
        let mut names = Vec::from_iter(self.node_ports.values().map(|it| &it.name).filter(|name| name.contains(':')));
        names.sort();
        let siblings = names.chunk_by(|a, b| without_port(a) == without_port(b)).filter(|ports| ports.len() > 1);
        siblings
            .flatten()
            .filter(|name| self.numbers.entry(name.to_string()).or_default().is_none())
            .map(|name| name.to_string())
            .collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    /// `namespace/name:port`. IPVS keeps no names, so there it is the virtual server's address.
    pub name: String,
    pub endpoints: Endpoints,
    pub entry: Entry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoints {
    Some,
    /// The proxy's own rules say that the Service has no endpoint anywhere.
    None,
    /// Policy Local, and no endpoint on this node.
    NoneLocal,
}

/// Where the way to a Service's backends starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    Nowhere,
    Chain(Box<str>),
    /// IPVS lists them with the Service.
    Known(Box<Backends>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostPort {
    /// The address is unspecified unless the pod names a hostIP.
    pub host: SocketAddr,
    pub pod: SocketAddr,
}

/// Where a Service sends traffic from outside.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Backends {
    /// Policy Local: `addresses` are this node's pods alone.
    pub local: bool,
    /// Session affinity: all connections from one source go to the same backend.
    pub sticky: bool,
    /// Sorted. Of a very large Service, 64 that each process picks for itself, and keeps picking while they last.
    pub addresses: Vec<SocketAddr>,
    /// Evidence that a chain on the way was flushed.
    pub flushed: Option<String>,
}
