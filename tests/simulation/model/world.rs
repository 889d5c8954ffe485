//! One node's rules, routes and pods: what a packet meets there, and what can be read of them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use fastrand::Rng;
use nodegate::datapath::Path;
use nodegate::datapath::evidence::{Missing, Reach};
use nodegate::datapath::monitor::Event;
use nodegate::datapath::snapshot::{Injection, Interface, Network, ReturnPath, Snapshot};
use nodegate::health::Observation;
use nodegate::health::catalogue::checks::PROBE_ERROR;
use nodegate::kernel::net::{Answer, Neighbour};
use nodegate::rules::{
    self, Backends, ChainStatus, DropRule, Endpoints, Entry, Hook, HostPort, Mode, Owner, Ports, Progress, Proxy,
    RulesetSnapshot, Service, Verdict,
};

use super::Setup;
use Fault::*;

/// NodePorts under policy Cluster, as are all others. Each has a pod on nodes 0, 1 and 2.
pub const WEB: u16 = 30080;
pub const OTHER: u16 = 30443;
/// A NodePort under policy Local and a hostPort. Each has a pod on every node.
pub const LOCAL: u16 = 30000;
pub const INGRESS: u16 = 80;

const GATEWAY: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 80, 255, 254));

/// As one node meets it. A fault that all share is given to each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// A rule drops everybody's packets to the port.
    Dropped(u16),
    /// A rule drops this percentage of new connections.
    DroppedAtRandom(u8),
    /// This percentage is lost where no rule shows it.
    Loss(u8),
    /// Nothing but a SYN gets through.
    DataDropped,
    RulesFlushed,
    MasqueradeMissing,
    /// The Service or the hostPort does not exist.
    Deleted(u16),
    NoLocalPod,
    /// The routes to other nodes' pods are gone.
    RoutesMissing,
    NoDefaultRoute,
    ForwardingOff,
    MtuBlackHole,
    /// Only full-size packets to other nodes are lost.
    TunnelMtuBlackHole,
    /// Full-size packets to that node are lost.
    MtuBlackHoleTo(usize),
    /// Half of the full-size packets are lost, as when one of two equal routes has a small MTU.
    MtuBlackHoleAtRandom,
    /// The port's pod on that node is silent, refuses connections, or completes handshakes and does no more.
    Dead(u16, usize),
    Crashed(u16, usize),
    Hung(u16, usize),
    /// No packet passes between this node and that one.
    CutFrom(usize),
    /// The user's check `database` fails.
    DatabaseDown,
    RulesUnreadable,
    /// Every probe ends in an error of our own.
    CannotProbe,
}

impl Fault {
    /// What the kernel announces when it comes or goes.
    pub fn announcement(self) -> Option<Event> {
        match self {
            Dropped(_) | DroppedAtRandom(_) | DataDropped | RulesFlushed | MasqueradeMissing | Deleted(_)
            | NoLocalPod => Some(Event::RulesChanged),
            RoutesMissing | NoDefaultRoute | ForwardingOff => Some(Event::NetworkChanged),
            _ => None,
        }
    }
}

pub fn address_of(node: usize) -> IpAddr {
    Ipv4Addr::from_bits(0x0a50_0001 + node as u32).into()
}

pub fn node_at(address: IpAddr) -> usize {
    usize::from(bits(address) as u16 - 1)
}

/// A pod has its port's number, and the place of its node in the pod network.
fn pod(port: u16, node: usize) -> SocketAddr {
    SocketAddr::new(Ipv4Addr::from_bits(0x0af4_0001 + node as u32).into(), port)
}

fn bits(address: IpAddr) -> u32 {
    let IpAddr::V4(address) = address else { panic!("the model has no IPv6") };
    address.to_bits()
}

pub struct World {
    pub node: usize,
    faults: Vec<Fault>,
    node_ports: Arc<[u16]>,
    /// Under session affinity, the pod that the probe's address is pinned to.
    pinned: Option<usize>,
    ports: Arc<Ports>,
    network: Option<Arc<Network>>,
    rng: Rng,
}

impl World {
    pub fn new(node: usize, setup: &Setup, mut rng: Rng) -> Self {
        let (pinned, node_ports) = (setup.sticky.then(|| rng.usize(..3)), setup.node_ports.clone());
        let mut world =
            Self { node, faults: Vec::new(), node_ports, pinned, ports: Arc::default(), network: None, rng };
        world.write_rules();
        world
    }

    pub fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    /// Returns whether that is a change.
    pub fn set(&mut self, fault: Fault, is_present: bool) -> bool {
        let was_present = self.has(fault);
        self.faults.retain(|other| *other != fault);
        self.faults.extend(is_present.then_some(fault));
        self.write_rules();
        was_present != is_present
    }

    fn write_rules(&mut self) {
        let service = |port: u16| Service {
            name: format!("shop/web-{port}:http"),
            endpoints: if port == LOCAL && self.has(NoLocalPod) { Endpoints::NoneLocal } else { Endpoints::Some },
            entry: Entry::Nowhere,
        };
        let written = self.node_ports.iter().filter(|port| !self.has(Deleted(**port)) && !self.has(RulesFlushed));
        let ingress = HostPort { host: (Ipv4Addr::UNSPECIFIED, INGRESS).into(), pod: pod(INGRESS, self.node) };
        let ports = Ports {
            node_ports: written.map(|port| (*port, service(*port))).collect(),
            host_ports: Vec::from_iter((!self.has(Deleted(INGRESS))).then_some(ingress)),
            ..Ports::default()
        };
        if *self.ports != ports {
            self.ports = ports.into();
        }
    }

    /// Without `network`, the interfaces are as they were last read.
    pub fn snapshot(&mut self, network: bool) -> Snapshot {
        let address = address_of(self.node);
        if network || self.network.is_none() {
            let source = Ipv4Addr::new(10, 80, 255, 255).into();
            let uplink = Interface {
                address,
                link: 2,
                name: "eth0".into(),
                subnet: ipnet::IpNet::new_assert(address, 16).trunc(),
                mtu: 1500,
                is_down: false,
                forwarding_off: self.has(ForwardingOff).then(|| "net.ipv4.ip_forward".into()),
                is_checked: true,
                injection: Ok(Injection { source, device: 9, redirect: Some(0), epoch: 0 }),
            };
            self.network = Some(Network { arrivals: vec![uplink], others: Vec::new(), ebpf: false }.into());
        }
        let chain_status = if self.has(RulesFlushed) {
            ChainStatus::Flushed("KUBE-SERVICES is empty".into())
        } else {
            ChainStatus::Intact
        };
        let proxy = Some(Proxy { mode: Mode::IptablesNft, chain_status });
        let ruleset = RulesetSnapshot { proxy, portmap: Some(ChainStatus::Intact), ports: self.ports.clone() };
        let unreadable = || Err(Observation::unknown(PROBE_ERROR, "the rules cannot be read"));
        let way_back = if self.has(NoDefaultRoute) {
            ReturnPath::NoRoute
        } else {
            ReturnPath::Gateway(GATEWAY, Neighbour::Reachable)
        };
        Snapshot {
            network: self.network.clone().unwrap(),
            rules: if self.has(RulesUnreadable) {
                [unreadable(), unreadable()]
            } else {
                [Ok(ruleset), Ok(RulesetSnapshot::default())]
            },
            unknown_nat: false,
            listeners: Vec::new(),
            own_listeners: BTreeSet::new(),
            local_addresses: BTreeSet::new(),
            return_paths: BTreeMap::from([(address, way_back)]),
        }
    }

    /// The pods that the rules lead to.
    fn pods(&self, port: u16) -> Vec<SocketAddr> {
        match (port, self.ports.node_ports.get(&port).map(|service| service.endpoints)) {
            (INGRESS, _) => self.ports.host_ports.iter().map(|it| it.pod).collect(),
            (LOCAL, Some(Endpoints::Some)) => vec![pod(port, self.node)],
            (_, Some(Endpoints::Some)) => vec![pod(port, 0), pod(port, 1), pod(port, 2)],
            _ => Vec::new(),
        }
    }

    pub fn backends(&self, port: u16) -> Backends {
        Backends { local: port == LOCAL, sticky: self.pinned.is_some(), addresses: self.pods(port), flushed: None }
    }

    pub fn reach(&self, pod: SocketAddr) -> Reach {
        match node_at(pod.ip()) == self.node {
            false if self.has(RoutesMissing) => Reach::Default(Missing::AllNodes),
            _ if self.has(ForwardingOff) => Reach::ForwardingOff("net.ipv4.ip_forward".into()),
            true => Reach::Here,
            false => Reach::Remote,
        }
    }

    /// What the rules do to a packet from outside on paper, where a rule that drops at random is always met.
    pub fn walk(&self, port: u16) -> rules::Path {
        let stop = self.stop(port, self.faults.iter().any(|fault| matches!(fault, DroppedAtRandom(_))));
        rules::Path { backend: self.pods(port).first().copied().filter(|_| stop.is_none()), stop, ..Default::default() }
    }

    fn stop(&self, port: u16, is_unlucky: bool) -> Option<DropRule> {
        let (owner, random) = match port {
            _ if self.has(Dropped(port)) => (Owner::Host, false),
            _ if is_unlucky => (Owner::Host, true),
            LOCAL if self.has(NoLocalPod) && self.ports.node_ports.contains_key(&port) => {
                (Owner::NoLocalEndpoints, false)
            }
            _ => return None,
        };
        Some(DropRule {
            backend: "iptables-nft",
            family: "ip",
            table: "raw".into(),
            chain: "PREROUTING".into(),
            hook: Hook::Prerouting,
            rule: Some("-j DROP".into()),
            verdict: Verdict::Drop,
            of_reply: false,
            reverse_path: false,
            certain: true,
            owner,
            random,
            sender_matters: false,
            interface_matters: false,
            source_matters: false,
            sources: Vec::new(),
        })
    }

    fn is_lost(&mut self, percent: fn(&Fault) -> Option<u8>) -> bool {
        self.faults.iter().filter_map(percent).any(|percent| self.rng.u8(..100) < percent)
    }

    /// Whether a full-size packet to that pod vanishes.
    pub fn swallows_full_size(&mut self, pod: SocketAddr) -> bool {
        let node = node_at(pod.ip());
        self.has(MtuBlackHole)
            || (node != self.node && (self.has(TunnelMtuBlackHole) || self.has(MtuBlackHoleTo(node))))
            || (self.has(MtuBlackHoleAtRandom) && self.rng.bool())
    }

    /// The answer to one SYN, and what a trace of it would show.
    pub fn syn(&mut self, path: Path) -> (Answer, rules::Path) {
        let mut trace = rules::Path::default();
        let (to, is_outside) = match path {
            Path::Outside(_, to) => (to, true),
            Path::Inside(to) => (to, false),
            Path::Nowhere => return (Answer::Refused, trace),
        };
        if is_outside {
            if self.is_lost(|fault| if let Loss(percent) = fault { Some(*percent) } else { None }) {
                return (Answer::Silent, trace);
            }
            let is_unlucky = self.is_lost(|fault| if let DroppedAtRandom(it) = fault { Some(*it) } else { None });
            trace.stop = self.stop(to.port(), is_unlucky);
            if trace.stop.is_some() {
                return (Answer::Silent, trace);
            }
        }
        let pods = if to.ip() == address_of(self.node) { self.pods(to.port()) } else { vec![to] };
        if pods.is_empty() {
            trace.progress = Some(Progress { hook: Hook::Input, passed: true });
            return (Answer::Refused, trace);
        }
        let pod = pods[self.pinned.unwrap_or_else(|| self.rng.usize(..)) % pods.len()];
        let (port, node) = (pod.port(), node_at(pod.ip()));
        let is_remote = node != self.node;
        let is_unreachable = is_remote && (self.has(RoutesMissing) || self.has(CutFrom(node)));
        let is_one_way = is_outside && (self.has(ForwardingOff) || (is_remote && self.has(MasqueradeMissing)));
        let answer = match is_unreachable || is_one_way || self.has(Dead(port, node)) {
            true => Answer::Silent,
            false if self.has(Crashed(port, node)) => Answer::Refused,
            false => Answer::Accepted,
        };
        trace.backend = Some(pod);
        trace.masqueraded = (!self.has(ForwardingOff)).then(|| !self.has(MasqueradeMissing));
        trace.replied = answer == Answer::Accepted;
        (answer, trace)
    }
}
