//! What the driver finds out about a port: by reading, in a review, and by probing, in an examination.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::kernel::net::{Answer, Route};
use crate::rules::{Backends, DropRule, Path, RateLimit};

/// Of a larger Service, only so many backends are probed one by one.
pub const MOST_BACKENDS: usize = 16;

/// The answers to a few SYNs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Burst {
    /// In the order in which they were sent.
    pub answers: Vec<Answer>,
    /// Of the slowest that was accepted.
    pub latency: Option<Duration>,
    /// The smallest segment size that a server asked for.
    pub mss: Option<u16>,
}

impl Burst {
    pub fn best(&self) -> Answer {
        self.answers.iter().copied().max().unwrap_or_default()
    }

    pub fn any_accepted(&self) -> bool {
        self.best() == Answer::Accepted
    }

    pub fn any_failed(&self) -> bool {
        self.answers.iter().any(|answer| *answer != Answer::Accepted)
    }
}

/// What followed the FIN of a half-close.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closing {
    /// The server closed too, or sent something.
    Closed,
    /// Its kernel acknowledged the FIN, and the server did nothing.
    Ignored,
    /// Not even the kernel answered.
    Lost,
}

/// What the rules and routes say of a port. It takes no packet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Review {
    pub backends: Backends,
    /// To the first backends. None: there is no way there.
    pub routes: Vec<Option<Route>>,
    /// None: there was no budget for them, or no probe from outside to follow.
    pub walks: Option<Walks>,
    /// Why the rules could not be read.
    pub error: Option<String>,
}

/// Packets that were run through the rules on paper.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Walks {
    /// The probe, had it come by the uplink.
    pub by_uplink: Path,
    /// The probe as it does come, where that is by our own device.
    pub by_device: Option<Path>,
    pub balancer: Balancer,
    /// What stops replies on the uplink, and not on our device.
    pub reply: Option<DropRule>,
    /// A limit that even the probe from the node would share with clients.
    pub inside_limit: Option<RateLimit>,
}

/// What the rules do to the addresses from which checks come.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Balancer {
    /// None has checked yet.
    #[default]
    Unknown,
    Admitted,
    Stopped(IpAddr, Box<DropRule>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Evidence {
    /// Empty where the port cannot be probed from outside.
    pub outside: Burst,
    /// Empty where all was well from outside.
    pub inside: Burst,
    pub backends: Vec<Backend>,
    /// What became of a probe from outside that failed.
    pub trace: Option<Path>,
    /// Another address of this node, at which a port that refuses connections takes them.
    pub elsewhere: Option<IpAddr>,
    /// Nodes are known, and none of them answers.
    pub nodes_are_down: bool,
    /// Hosts outside have completed connections to the port since the last look.
    pub clients: bool,
}

impl Evidence {
    pub fn has_dead_backend(&self) -> bool {
        !self.backends.iter().all(Backend::is_alive)
    }

    pub fn is_dropped_at_random(&self) -> bool {
        self.trace.iter().flat_map(|path| &path.stop).any(|stop| stop.random)
    }

    /// The share of the probed backends that answer.
    pub fn alive(&self) -> f64 {
        self.backends.iter().filter(|backend| backend.is_alive()).count() as f64 / self.backends.len().max(1) as f64
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backend {
    pub address: SocketAddr,
    pub reach: Reach,
    /// To a probe from this node, straight to the backend.
    pub answer: Answer,
    /// A rule of this node that stops the packets of the tunnel to it.
    pub tunnel_stop: Option<DropRule>,
}

impl Backend {
    pub fn is_alive(&self) -> bool {
        self.answer == Answer::Accepted
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.reach, Reach::Remote | Reach::Default(_))
    }
}

/// How this node would get a packet to a backend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reach {
    /// It has one of this node's own addresses.
    Host,
    /// A pod of this node.
    Here,
    /// The address of a pod of this node, which nothing answers ARP for.
    Vacant,
    /// On another node, by a route of its own.
    Remote,
    /// By the default route, which is how pods are reached where the cloud routes them.
    Default(Missing),
    /// The kernel's word for why it discards the packet.
    Discarded(&'static str),
    LinkDown(String),
    /// The sysctl that keeps its replies from being forwarded.
    ForwardingOff(String),
}

/// Which routes into the pod network this node seems to lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    /// The address is not known to be in the pod network.
    Nothing,
    /// There are routes to other nodes' pods, but not to that one's.
    OneNode,
    AllNodes,
}
