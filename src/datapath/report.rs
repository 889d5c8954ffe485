//! What the daemon tells the data path, and what it hears back.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::snapshot::Injection;
use crate::health::Observation;
use crate::kernel::netfilter::Listener;
use crate::time::Uptime;

/// An entry of `ports`. Without an address it means the one that the load balancer uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortSpec {
    pub port: u16,
    pub address: Option<IpAddr>,
}

impl fmt::Display for PortSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => SocketAddr::new(address, self.port).fmt(f),
            None => self.port.fmt(f),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inputs {
    pub ports: Vec<PortSpec>,
    /// The entries of `ports` that name a Service: `namespace/name`, perhaps with `:port`.
    pub services: Vec<String>,
    pub outside_probe: bool,
    /// The check port and the TCP listeners that are open now, as bound.
    pub own_ports: Vec<SocketAddr>,
    /// Who has asked for a verdict from outside lately, the most regular first. Anybody can be in here.
    pub checkers: Vec<Checker>,
    /// Ports that have lately been asked for as `/healthz/port/N`.
    pub asked: BTreeSet<u16>,
    /// Raised to have every port that matters examined anew.
    pub refresh: u64,
    /// Raised to have all that was learnt forgotten.
    pub forget: u64,
    /// By check: a comparison, here or on a peer, waits for evidence from this time on.
    pub evidence_wanted: BTreeMap<String, Uptime>,
    /// Ports that the `ingress` check knows to be the ingress's.
    pub ingress_ports: BTreeSet<u16>,
    /// Ports of Local Services whose pods here still serve but are no longer ready, with the evidence.
    pub terminating: BTreeMap<u16, String>,
}

impl Inputs {
    pub fn has_ports(&self) -> bool {
        !(self.ports.is_empty() && self.services.is_empty())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checker {
    pub from: IpAddr,
    /// The local address that its connections arrive at.
    pub to: IpAddr,
}

/// What the data path keeps across restarts and boots. Each change is a disk write, so it must change rarely.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    /// Ports that the outside probe has reached on this machine.
    pub passed_outside: BTreeSet<u16>,
    /// What last served each configured port, and ports 80 and 443. It only helps to name a cause.
    pub served: BTreeMap<u16, ServerKind>,
    /// The addresses at which those ports have worked.
    pub worked_at: BTreeSet<SocketAddr>,
    /// Ports whose server has been seen to close a connection that the client half-closed.
    pub closes: BTreeSet<u16>,
    /// The checks of the entries of `ports`.
    pub configured: BTreeSet<String>,
    /// Those that a change of the config added, and that nothing has served since.
    pub added: BTreeSet<String>,
    /// The last boot in which a Service worked through this node.
    pub proven_boot: Option<String>,
    /// Pods on other nodes answer by the default route, so they need no routes of their own.
    pub pods_by_default_route: bool,
    /// The kube-proxy whose rules are here has shown its ports, so it is down while they are closed.
    pub proxy_listened: bool,
    /// A few other nodes, for when the routes that show them are gone.
    pub nodes: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ServerKind {
    HostListener,
    HostPort,
    Service,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Server {
    Nothing,
    /// The rules could not be read, or an eBPF data plane does without them.
    Unknown,
    /// One of nodegate's own listeners.
    Nodegate,
    HostListener,
    HostPort {
        pod: SocketAddr,
    },
    /// A NodePort or a load balancer address. With `local`, only this node's pods serve it.
    Service {
        name: String,
        local: bool,
        backends: Vec<SocketAddr>,
    },
}

impl Server {
    pub fn kind(&self) -> Option<ServerKind> {
        match self {
            Self::Nothing | Self::Unknown | Self::Nodegate => None,
            Self::HostListener => Some(ServerKind::HostListener),
            Self::HostPort { .. } => Some(ServerKind::HostPort),
            Self::Service { .. } => Some(ServerKind::Service),
        }
    }

    pub fn backends(&self) -> &[SocketAddr] {
        match self {
            Self::HostPort { pod } => std::slice::from_ref(pod),
            Self::Service { backends, .. } => backends,
            _ => &[],
        }
    }

    /// Traffic from outside is served on this node or not at all.
    pub fn is_local(&self) -> bool {
        matches!(self, Self::HostListener | Self::HostPort { .. } | Self::Service { local: true, .. })
    }

    /// Each connection may meet another backend.
    pub fn is_balanced(&self) -> bool {
        self.backends().len() > 1 || *self == Self::Unknown
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nothing => f.write_str("nothing"),
            Self::Unknown => f.write_str("unknown"),
            Self::Nodegate => f.write_str("nodegate"),
            Self::HostListener => f.write_str("host listener"),
            Self::HostPort { pod } => write!(f, "hostPort to {pod}"),
            Self::Service { name, local: true, .. } => write!(f, "Service {name} (Local)"),
            Self::Service { name, .. } => write!(f, "Service {name}"),
        }
    }
}

/// How a connection gets to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// Through our TAP device, as a client's would come.
    Outside(Injection, SocketAddr),
    /// From a socket of this node.
    Inside(SocketAddr),
    /// It is a load balancer's address with no rule here, so a connection would go to some other node.
    Nowhere,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortState {
    pub server: Server,
    /// Already confirmed.
    pub observation: Observation,
    /// The way that probes take, which a whole HTTP request takes too.
    pub path: Path,
    /// Where a connection from this node reaches what a client would.
    pub inside: Option<SocketAddr>,
    /// Session affinity sends every probe to the same one of the pods that all nodes share.
    pub is_pinned: bool,
    /// From the SYN to its answer.
    pub latency: Option<Duration>,
    /// Why it is not probed from outside.
    pub fallback: Option<Observation>,
}

/// Sent on every change, and at least once a second.
#[derive(Clone, Debug)]
pub struct Report {
    /// Pass while ports are probed from outside; otherwise Unknown, with the reason for the fall-back.
    pub outside_probe: Observation,
    /// By name, the `port/N` checks or, with no `ports`, `nodeports`. One that has no current finding is missing.
    pub checks: BTreeMap<String, PortState>,
    /// A Service that `ports` names is here under its present NodePort.
    pub configured: BTreeMap<PortSpec, PortState>,
    /// Every NodePort and hostPort, and whatever serves 80 and 443. Not yet probed: Unknown, `port-unproven`.
    pub discovered: Arc<BTreeMap<u16, PortState>>,
    /// The host's TCP listeners, as of the last second.
    pub listeners: Vec<Listener>,
    /// Whether the load balancer can reach each of `Inputs::own_ports`.
    pub own_ports: BTreeMap<u16, Observation>,
    /// A configured port serves some clients now or, where `ports` names none that was ever served, a sampled one does.
    pub port_works: bool,
    /// Evidence that a service proxy has programmed this node: a working NodePort or ClusterIP.
    pub proxy_proof: Option<String>,
    /// The other nodes that routes, tunnels and the Service `nodegate-peers` show, or have shown.
    pub nodes: Arc<[IpAddr]>,
    /// The latest `Inputs::refresh` that has been carried out.
    pub refreshed: u64,
    pub memory: Memory,
}
