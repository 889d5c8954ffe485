//! What the daemon tells the data path, and what it hears back.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::health::Observation;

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
    pub outside_probe: bool,
    /// The check port and the TCP listeners that are open now, as bound.
    pub own_ports: Vec<SocketAddr>,
    /// Who has asked for a verdict from outside lately, the most regular first. Anybody can be in here.
    pub checkers: Vec<Checker>,
    /// Ports that have lately been asked for as `/healthz/port/N`; at most 64.
    pub asked: BTreeSet<u16>,
    /// Raised to have every port that matters examined anew.
    pub refresh: u64,
    /// Ports that the `ingress` check knows to be the ingress's.
    pub ingress_ports: BTreeSet<u16>,
    /// Ports of Local Services whose pods here still serve but are no longer ready, with the evidence.
    pub terminating: BTreeMap<u16, String>,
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
    /// What last served each configured port, and ports 80 and 443.
    pub served: BTreeMap<u16, ServerKind>,
    /// The last boot in which a Service worked through this node.
    pub proven_boot: Option<String>,
    /// Pods on other nodes have answered by the default route, so they need no routes of their own.
    pub pods_by_default_route: bool,
    /// kube-proxy's ports have been seen open, so it is dead while they are closed.
    pub proxy_listened: bool,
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
    /// The rules could not be read, or an eBPF data plane hides them.
    Unknown,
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

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nothing => f.write_str("nothing"),
            Self::Unknown => f.write_str("unknown"),
            Self::HostListener => f.write_str("host listener"),
            Self::HostPort { pod } => write!(f, "hostPort to {pod}"),
            Self::Service { name, local: true, .. } => write!(f, "Service {name} (Local)"),
            Self::Service { name, .. } => write!(f, "Service {name}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortState {
    pub server: Server,
    /// Already confirmed by retries. Pass: traffic works. Fail: this node's fault. Warn: dead, perhaps everywhere.
    pub observation: Observation,
    /// Where a connection from this node reaches what a client would, for a whole HTTP exchange.
    pub exchange_at: Option<SocketAddr>,
}

/// Sent on every change, and at least once a second.
#[derive(Clone, Debug)]
pub struct Report {
    /// Pass while ports are probed from outside; otherwise Unknown, with the reason for the fall-back.
    pub outside_probe: Observation,
    pub configured: BTreeMap<PortSpec, PortState>,
    /// Every NodePort and hostPort, and host listeners on 80 and 443. Not yet probed: Unknown, `port-unproven`.
    pub discovered: Arc<BTreeMap<u16, PortState>>,
    /// The `nodeports` check. Absent where `ports` are set or there is nothing to sample.
    pub nodeports: Observation,
    /// Whether the load balancer can reach each of `Inputs::own_ports`.
    pub own_ports: BTreeMap<u16, Observation>,
    /// A configured port works now or, with no `ports`, a sampled one does.
    pub vouched: bool,
    /// Evidence that a service proxy has programmed this node: a working NodePort or ClusterIP.
    pub proxy_proof: Option<String>,
    /// The latest `Inputs::refresh` that has been carried out.
    pub refreshed: u64,
    pub memory: Memory,
    /// How long the last round of probes took.
    pub took: Duration,
}
