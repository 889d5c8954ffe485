//! Everything that was found out about a port whose probe failed.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::datapath::{Server, ServerKind};
use crate::kernel::net::Answer;
use crate::rules::{Backends, Endpoints, Path, Wiring};

#[derive(Clone, Debug)]
pub struct Evidence {
    pub target: SocketAddr,
    pub serving: Serving,
    /// None: the port is not probed from outside.
    pub outside: Option<Answer>,
    /// The outside probe arrived on the uplink, and not on our own device.
    pub as_uplink: bool,
    pub inside: Answer,
    /// Real clients are completing connections.
    pub clients: bool,
    /// The rule that stops the probe lets the load balancer or a range of clients through.
    pub others_admitted: bool,
    pub uplink_down: Option<String>,
    /// The sysctl that keeps packets from the uplink from being forwarded.
    pub forwarding_off: Option<String>,
    pub proxy: Option<Wiring>,
    pub portmap: Option<Wiring>,
    /// kube-proxy has been seen running here, and has now been gone for a while.
    pub proxy_dead: bool,
    pub ebpf: bool,
    pub path: Path,
    /// A sample of the port's backends.
    pub backends: Vec<Backend>,
    /// Other Services' backends on other nodes, by Service. Probed only when all of this port's time out.
    pub others: Vec<Vec<Backend>>,
    pub history: History,
}

impl Default for Evidence {
    fn default() -> Self {
        Self {
            target: (Ipv4Addr::UNSPECIFIED, 0).into(),
            serving: Serving::Nothing,
            outside: None,
            as_uplink: false,
            inside: Answer::Silent,
            clients: false,
            others_admitted: false,
            uplink_down: None,
            forwarding_off: None,
            proxy: None,
            portmap: None,
            proxy_dead: false,
            ebpf: false,
            path: Path::default(),
            backends: Vec::new(),
            others: Vec::new(),
            history: History::default(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct History {
    pub passed_outside: bool,
    pub served_by: Option<ServerKind>,
    /// A Service has worked through this node in this boot.
    pub proven: bool,
    pub pods_by_default_route: bool,
    pub working_node_ports: Vec<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Serving {
    /// The rules are unreadable, or an eBPF data plane does without them.
    Hidden,
    Nothing,
    /// nodegate itself.
    Ourselves,
    Listener,
    HostPort(SocketAddr),
    Service {
        name: String,
        endpoints: Endpoints,
        backends: Backends,
    },
}

impl Serving {
    pub fn kind(&self) -> Option<ServerKind> {
        match self {
            Self::Hidden | Self::Nothing | Self::Ourselves => None,
            Self::Listener => Some(ServerKind::HostListener),
            Self::HostPort(_) => Some(ServerKind::HostPort),
            Self::Service { .. } => Some(ServerKind::Service),
        }
    }

    pub fn backends(&self) -> &[SocketAddr] {
        match self {
            Self::HostPort(pod) => std::slice::from_ref(pod),
            Self::Service { backends, .. } => &backends.addresses,
            _ => &[],
        }
    }

    /// Traffic from outside is served on this node or not at all.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Service { endpoints, backends, .. } => backends.local || *endpoints == Endpoints::NoneLocal,
            other => other.kind().is_some(),
        }
    }

    pub fn server(&self) -> Server {
        match self {
            Self::Hidden => Server::Unknown,
            Self::Nothing => Server::Nothing,
            Self::Ourselves | Self::Listener => Server::HostListener,
            Self::HostPort(pod) => Server::HostPort { pod: *pod },
            Self::Service { name, backends, .. } => {
                Server::Service { name: name.clone(), local: self.is_local(), backends: backends.addresses.clone() }
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Backend {
    pub address: SocketAddr,
    pub reach: Reach,
    /// To a probe from this node, straight to the backend.
    pub answer: Answer,
}

/// How this node would get a packet to a backend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reach {
    /// It has one of this node's own addresses.
    Host,
    /// A pod of this node.
    Here,
    /// On another node, which the address stands for.
    Peer(IpAddr),
    /// By the default route, which is how pods are reached where the cloud routes them.
    Default(Lost),
    /// The kernel's word for why it discards the packet.
    Discarded(&'static str),
    LinkDown(String),
    /// The sysctl that keeps its replies from being forwarded.
    ForwardingOff(String),
}

/// What speaks for a route of its own having been lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lost {
    Nothing,
    /// It had one, by this peer, and the peer still answers. Routes to a dead peer are withdrawn everywhere.
    RouteVia(IpAddr),
    /// It is one of this node's own pods.
    OwnPods,
    /// It is in the pod network, and this node has no route to any other node's part of that.
    AllPeerRoutes,
}
