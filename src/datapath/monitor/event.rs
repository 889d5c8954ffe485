//! What goes into the monitor, and what it asks for.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use crate::datapath::evidence::{Burst, Closing, Evidence, Review};
use crate::datapath::snapshot::{Injection, Snapshot};
use crate::datapath::target::{Subject, Target};
use crate::datapath::{Checker, Inputs, Path, Report, Server};
use crate::rules::Service;

/// A port at one of the addresses where checks arrive.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortId {
    pub subject: Subject,
    pub arrival: IpAddr,
}

#[derive(Debug)]
pub enum Event {
    /// The time that `Monitor::wake_at` named has come.
    Timer,
    Inputs(Inputs),
    RulesChanged,
    /// A link, address, route, routing rule or forwarding setting has changed.
    NetworkChanged,
    Snapshot(Box<Snapshot>),
    /// With the processor time that it took to find them.
    Nodes(Vec<IpAddr>, Duration),
    /// The first of the addresses that accepted a connection.
    Scanned(Scan, Option<SocketAddr>),
    Port(PortId, Outcome),
}

/// The result of a `Job`.
#[derive(Debug)]
pub enum Outcome {
    /// With the processor time that its walks took.
    Reviewed(Box<Review>, Duration),
    /// With whether real clients were seen.
    Probed(Burst, bool),
    /// With how many probes and traces it took.
    Examined(Box<Evidence>, usize, usize),
    /// None: the connection never opened.
    HalfClosed(u32, Option<Closing>),
    /// Whether anything answered, and which backend it met. None: it could not be sent, or a small packet fails too.
    SentFullSize(u32, Option<(bool, Option<SocketAddr>)>),
    /// A probe or an examination could not be made, which says nothing of the port.
    Failed(String),
}

#[derive(Debug)]
pub enum Action {
    Read(Read),
    /// List the other nodes, with the help of the Service `nodegate-peers` in each family that has it.
    FindNodes(Vec<(SocketAddr, Service)>),
    Scan(Scan, Vec<Path>),
    Port(PortId, Arc<Target>, Job),
    Publish(Box<Report>),
}

/// Take a snapshot.
#[derive(Debug)]
pub struct Read {
    /// Read the interfaces anew, and fit our device to them. Otherwise they are as they were.
    pub network: bool,
    /// A probe has failed, so a large rule set is worth reading out of turn.
    pub urgent: bool,
    pub outside_probe: bool,
    pub checkers: Vec<Checker>,
    /// Where ports have worked before. Until a check has come, that is where it is expected.
    pub worked_at: BTreeSet<IpAddr>,
    /// The addresses whose interfaces, and the ports whose load balancer addresses, are of interest.
    pub addresses: BTreeSet<IpAddr>,
    pub ports: BTreeSet<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scan {
    /// For proof that a service proxy has programmed this node.
    ClusterIps,
    /// For one that the firewall admits.
    NodePorts,
}

#[derive(Debug)]
pub enum Job {
    /// With `walk`, also run packets from that probe's address and from the `balancers` through the rules.
    Review {
        routes: bool,
        walk: Option<Injection>,
        balancers: Vec<IpAddr>,
    },
    /// With `half_close`, the first probe goes on as the exchange of that number.
    Probe {
        path: Path,
        count: usize,
        patience: Duration,
        half_close: Option<u32>,
        clients: bool,
    },
    Examine(Box<Examination>),
    HalfClose {
        path: Path,
        number: u32,
        patience: Duration,
    },
    FullSize {
        path: Path,
        number: u32,
        size: usize,
        patience: Duration,
        which_backend: bool,
    },
}

/// Probe a port and, if any probe fails, gather all the evidence.
#[derive(Debug)]
pub struct Examination {
    pub server: Server,
    pub outside: Option<(Path, usize)>,
    /// Without `inside_decides`, only after a failure from outside.
    pub inside: (Path, usize),
    pub inside_decides: bool,
    pub patience: Duration,
    /// Probe each backend even if nothing has failed.
    pub backends: bool,
    /// How many probes may be traced in search of one that fails.
    pub traces: usize,
    pub clients: bool,
    /// Try the node's other addresses if the port refuses connections.
    pub elsewhere: bool,
    /// To be asked whether they live, if all routes to other nodes' pods are gone.
    pub nodes: Vec<IpAddr>,
}
