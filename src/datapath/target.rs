//! At which address a port is probed, and what serves it there.

use std::net::{IpAddr, SocketAddr};

use super::snapshot::{Interface, Snapshot};
use super::{PortSpec, Server};
use crate::health::names;
use crate::kernel::Family;
use crate::rules::{ChainStatus, Endpoints, Service};

/// Of the load balancer addresses that have one port, so many are considered.
pub const MOST_BALANCER_ADDRESSES: usize = 16;

/// Why a port is probed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Configured(PortSpec),
    /// A Service's port that `ports` names.
    Named(String),
    Discovered(u16),
    /// One of nodegate's own listeners.
    Own(SocketAddr),
}

impl Subject {
    /// The check that it belongs to, if it has one of its own.
    pub fn check(&self) -> Option<String> {
        match self {
            Self::Configured(spec) => Some(names::port(spec.port)),
            Self::Named(name) => Some(names::port(name)),
            _ => None,
        }
    }

    /// The one address at which it is to be probed, if that is fixed.
    pub fn address(&self) -> Option<IpAddr> {
        let address = match self {
            Self::Configured(spec) => spec.address,
            Self::Own(bound) => Some(bound.ip()).filter(|address| !address.is_unspecified()),
            _ => None,
        };
        address.map(|address| address.to_canonical())
    }

    /// 0 for a Service that the rules do not have.
    fn port(&self, snapshot: &Snapshot) -> u16 {
        match self {
            Self::Configured(PortSpec { port, .. }) | Self::Discovered(port) => *port,
            Self::Own(bound) => bound.port(),
            Self::Named(name) => snapshot.all_rules().find_map(|rules| rules.ports.node_port_of(name)).unwrap_or(0),
        }
    }

    /// The interfaces at which it is probed, each on its own.
    pub fn interfaces<'a>(&self, snapshot: &'a Snapshot) -> Vec<&'a Interface> {
        let network = &snapshot.network;
        let Some(address) = self.address() else {
            let is_v4_only = matches!(self, Self::Own(SocketAddr::V4(_)));
            return network.arrivals.iter().filter(|it| !is_v4_only || it.address.is_ipv4()).collect();
        };
        let same_family = || network.interfaces().find(|it| it.family() == Family::of(address));
        Vec::from_iter(network.interface(address).or_else(same_family).or(network.arrivals.first()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub subject: Subject,
    /// Where the traffic arrives.
    pub interface: Interface,
    /// The interface's own address, or a load balancer's.
    pub address: SocketAddr,
    /// `address` is one of this node's.
    pub is_local: bool,
    /// A Service's backends are left empty: a review finds them.
    pub server: Server,
    pub service: Option<Service>,
    pub proxy: Option<ChainStatus>,
    pub portmap: Option<ChainStatus>,
    pub ebpf: bool,
}

impl Target {
    /// `moved` is another address of the node at which the port was found to be served.
    pub fn locate(subject: &Subject, home: &Interface, moved: Option<IpAddr>, snapshot: &Snapshot) -> Self {
        let may_move = |to: &&Interface| !home.is_checked || to.family() != home.family();
        let mut interface = moved.and_then(|to| snapshot.network.interface(to)).filter(may_move).unwrap_or(home);
        let port = subject.port(snapshot);
        let mut address = SocketAddr::new(subject.address().unwrap_or(interface.address), port);
        let portmap = |family| snapshot.rules(family).and_then(|rules| rules.portmap.clone());

        // Where rules were lost, nothing else must stand in for what they served.
        let is_damaged = snapshot.proxy_is_faulty(home.family())
            || matches!(portmap(home.family()), Some(ChainStatus::Flushed(_) | ChainStatus::JumpMissing(_)));
        if subject.address().is_none() && !is_damaged && snapshot.server(address) == Server::Nothing {
            let at = |interface: &Interface| SocketAddr::new(interface.address, port);
            // A port of one family is not judged by checks that come over the other.
            let other_family = snapshot.network.interfaces().find(|it| it.family() != home.family());
            if let Some(found) = balancer_address(subject, address, snapshot) {
                address = found;
            } else if let Some(other) = other_family.filter(|it| snapshot.server(at(it)).kind().is_some()) {
                (address, interface) = (at(other), other);
            }
        }
        let family = Family::of(address.ip());
        Self {
            subject: subject.clone(),
            interface: interface.clone(),
            address,
            is_local: snapshot.is_local(address.ip()),
            server: match snapshot.server(address) {
                Server::Nodegate if matches!(subject, Subject::Own(_)) => Server::HostListener,
                server => server,
            },
            service: snapshot.service(address).cloned(),
            proxy: snapshot.proxy(family),
            portmap: portmap(family),
            ebpf: snapshot.network.ebpf,
        }
    }

    /// Whether it has the look of a web server's port. Databases and sshd penalise clients that connect and leave.
    pub fn is_web(&self, server: &Server) -> bool {
        let ports = server.backends().iter().chain([&self.address]).map(SocketAddr::port);
        let name = self.service.as_ref().and_then(|service| service.name.split_once(':')).map(|(_, port)| port);
        ports.into_iter().any(|port| [80, 443, 8080, 8443].contains(&port))
            || name.is_some_and(|name| name.starts_with("http") || ["web", "websecure"].contains(&name))
    }

    pub fn endpoints(&self) -> Option<Endpoints> {
        self.service.as_ref().map(|service| service.endpoints)
    }
}

/// GCP and Azure deliver traffic to the load balancer's own address.
fn balancer_address(subject: &Subject, unserved: SocketAddr, snapshot: &Snapshot) -> Option<SocketAddr> {
    let mapped = snapshot.rules(Family::of(unserved.ip()))?.ports.load_balancers.iter();
    let candidates = mapped.filter(|(address, _)| address.port() == unserved.port()).take(MOST_BALANCER_ADDRESSES);
    let best =
        candidates.min_by_key(|(at, service)| (!snapshot.is_local(at.ip()), service.endpoints != Endpoints::Some));
    best.map(|(address, _)| *address).filter(|_| matches!(subject, Subject::Configured(_)))
}
