//! The way from this node to a port's backends, and whether they answer it directly.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::try_join_all;
use ipnet::IpNet;

use super::{Exam, Stamp};
use crate::datapath::judge::{Backend, Lost, Reach};
use crate::datapath::node::{is_cluster_link, is_outsider};
use crate::datapath::probe::{Door, Volley};
use crate::kernel::net::{Answer, Link, Net, RouteKind, sysctl};
use crate::rules::{Endpoints, Rules};

/// Of one port's backends, and of other Services.
const SAMPLE: usize = 8;
const POD_BRIDGES: [&str; 3] = ["cni0", "cbr0", "kube-bridge"];
const KUBELET_PORT: u16 = 10250;
const DIRECT: Volley = Volley::of(2, 1).patient(120);

/// How each backend was reached while the port worked.
#[derive(Default)]
pub struct Hops {
    by_pod: BTreeMap<IpAddr, Hop>,
    noted: Option<(Vec<SocketAddr>, Stamp)>,
}

#[derive(Clone, Copy)]
enum Hop {
    /// The subnet of this node's pods.
    Here,
    Peer(IpAddr),
    Tunnel(IpAddr),
}

/// The node's links that carry pod traffic or are down, with their addresses.
pub struct Surroundings(Vec<(Link, Vec<IpNet>)>);

impl Surroundings {
    pub fn read(net: &Net) -> Self {
        // IPVS's link holds every Service's address and is always down.
        let foreign = |name: &str| ["kube-ipvs", "docker", "node"].iter().any(|start| name.starts_with(start));
        let mut links = net.links().unwrap_or_default();
        links.retain(|link| (is_cluster_link(&link.name) || !link.up) && !link.enslaved && !foreign(&link.name));
        Self(
            links
                .into_iter()
                .map(|link| (net.addresses(link.index).unwrap_or_default(), link))
                .map(|(a, b)| (b, a))
                .collect(),
        )
    }

    pub fn pod_addresses(&self) -> Vec<IpAddr> {
        let links = self.0.iter().filter(|(link, _)| is_cluster_link(&link.name));
        links.flat_map(|(_, subnets)| subnets.iter().map(IpNet::addr)).collect()
    }

    fn link_of(&self, pod: IpAddr) -> Option<&Link> {
        self.0.iter().find(|(_, subnets)| subnets.iter().any(|subnet| subnet.contains(&pod))).map(|(link, _)| link)
    }

    fn bridge_down(&self) -> Option<&Link> {
        self.0.iter().map(|(link, _)| link).find(|link| !link.up && POD_BRIDGES.contains(&&*link.name))
    }
}

/// Whether an address is nearer to this node's pods than to the node itself.
fn in_pod_network(address: IpAddr, pods: &[IpAddr], node: IpAddr) -> bool {
    let shared = |other: IpAddr| match (address, other) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => 0,
    };
    let least = if address.is_ipv4() { 12 } else { 32 };
    pods.iter().any(|pod| shared(*pod) >= least && shared(*pod) > shared(node))
}

impl Exam<'_> {
    pub(super) async fn probe_backends(&self, all: &[SocketAddr], door: Option<&Door>) -> io::Result<Vec<Backend>> {
        if all.is_empty() {
            return Ok(Vec::new());
        }
        let around = Surroundings::read(&self.node.net);
        let sample = all.iter().step_by(all.len().div_ceil(SAMPLE));
        try_join_all(sample.map(|address| self.probe_backend(*address, &around, door))).await
    }

    /// Tells this node's trouble from one Service's, where all of that one's pods are elsewhere and time out.
    pub(super) async fn probe_other_services(&self, own: &[Backend]) -> io::Result<Vec<Vec<Backend>>> {
        let family = self.aim.family();
        let ports = self.node.view.borrow().survey(family).map(|survey| survey.ports.clone());
        let cut_off = !own.is_empty() && own.iter().all(|backend| backend.node().is_some() && !backend.is_heard());
        let Some(ports) = ports.filter(|_| cut_off && self.matters) else { return Ok(Vec::new()) };
        let read = move |rules: &mut Rules| -> Vec<_> {
            let services = ports.dns.iter().map(|(_, dns)| dns).chain(ports.node_ports.values());
            let served = services.filter(|service| service.endpoints == Endpoints::Some).take(SAMPLE);
            served.filter_map(|service| Some(rules.backends(family, service).ok()?.addresses)).collect()
        };
        let services = self.node.rules.run(read).await;
        let around = &Surroundings::read(&self.node.net);
        let is_other = |address: &SocketAddr| own.iter().all(|backend| backend.address != *address);
        let probes = services.into_iter().map(|addresses| {
            let remote = |address: &SocketAddr| {
                self.reach(address.ip(), around, None)
                    .is_ok_and(|reach| matches!(reach, Reach::Peer(_) | Reach::Default(_)))
            };
            let sample: Vec<_> = addresses.into_iter().filter(is_other).take(SAMPLE).filter(remote).take(2).collect();
            try_join_all(sample.into_iter().map(|address| self.probe_backend(address, around, None)))
        });
        try_join_all(probes).await
    }

    async fn probe_backend(
        &self,
        address: SocketAddr,
        around: &Surroundings,
        door: Option<&Door>,
    ) -> io::Result<Backend> {
        let lives =
            async |peer| io::Result::Ok(DIRECT.inside(SocketAddr::new(peer, KUBELET_PORT)).await? >= Answer::Refused);
        let reach = match (self.reach(address.ip(), around, door)?, self.lane.hops.by_pod.get(&address.ip()).copied()) {
            (Reach::Default(_) | Reach::Peer(_), Some(Hop::Here)) => Reach::Default(Lost::OwnPods),
            (Reach::Default(_), None) if self.serving.is_local() => Reach::Default(Lost::OwnPods),
            (Reach::Default(_), Some(Hop::Tunnel(end))) => Reach::Default(Lost::RouteVia(end)),
            (Reach::Default(_), Some(Hop::Peer(peer))) => {
                Reach::Default(if lives(peer).await? { Lost::RouteVia(peer) } else { Lost::Nothing })
            }
            (Reach::Peer(hop), Some(Hop::Peer(peer))) if hop != peer && lives(peer).await? && !lives(hop).await? => {
                Reach::Default(Lost::RouteVia(peer))
            }
            (reach, _) => reach,
        };
        let answer = match reach {
            Reach::LinkDown(_) | Reach::Discarded(_) => Answer::Unreachable,
            _ => DIRECT.inside(address).await?,
        };
        Ok(Backend { address, reach, answer })
    }

    fn reach(&self, pod: IpAddr, around: &Surroundings, door: Option<&Door>) -> io::Result<Reach> {
        let net = &self.node.net;
        let route = net.route_entry(pod);
        let own_link = route.as_ref().is_ok_and(|route| route.gateway.is_none() && route.destination.prefix_len() > 0);
        match around.link_of(pod) {
            Some(link) if !own_link && !link.up => return Ok(Reach::LinkDown(link.name.clone())),
            _ => {}
        }
        let route = match route {
            Ok(route) if route.kind == RouteKind::Local => return Ok(Reach::Host),
            Ok(route) => route,
            Err(error) => return discarded(&error).map(Reach::Discarded).ok_or(error),
        };
        if let Some(sysctl) = sysctl::forwarding_off(self.aim.family(), &net.link(route.link)?.name) {
            return Ok(Reach::ForwardingOff(sysctl));
        }
        if let Some(door) = door.filter(|door| door.as_uplink())
            && net.route_arriving(self.aim.uplink, door.source(), pod).is_err_and(|error| discarded(&error).is_some())
        {
            return Ok(Reach::Discarded("discarded for packets from the uplink, by an `ip rule`"));
        }
        Ok(match route.gateway {
            _ if route.destination.prefix_len() == 0 => self.by_default_route(pod, around)?,
            Some(gateway) => Reach::Peer(gateway),
            // Which node has an address of our own subnet cannot be told, so they all count as one.
            None if route.link == self.aim.uplink => Reach::Peer(route.destination.network()),
            None => Reach::Here,
        })
    }

    fn by_default_route(&self, pod: IpAddr, around: &Surroundings) -> io::Result<Reach> {
        if around.link_of(pod).is_some() {
            return Ok(Reach::Discarded("missing"));
        }
        let (pods, node) = (around.pod_addresses(), self.aim.address);
        let (mut peer_routes, mut near_peers) = (false, false);
        self.node.net.each_main_route(self.aim.family(), |route| {
            if route.gateway.is_some() && route.destination.prefix_len() > 0 {
                peer_routes |= in_pod_network(route.destination.network(), &pods, node);
                near_peers |= in_pod_network(pod, &[route.destination.network()], node);
            }
        })?;
        Ok(match around.bridge_down() {
            // A link that is down has lost its IPv6 addresses, so they cannot tell that the pod is on it.
            Some(bridge) if pod.is_ipv6() && (near_peers || self.serving.is_local()) => {
                Reach::LinkDown(bridge.name.clone())
            }
            _ if in_pod_network(pod, &pods, node) && !peer_routes => Reach::Default(Lost::AllPeerRoutes),
            _ => Reach::Default(Lost::Nothing),
        })
    }

    /// Learns how the backends are routed while the port works.
    pub(super) async fn note_routes(&mut self) {
        let (net, backends) = (&self.node.net, self.serving.backends());
        let noted = self.lane.hops.noted.as_ref();
        if noted.is_some_and(|(noted, stamp)| noted == backends && !stamp.outdated(self.node, Duration::from_secs(30)))
        {
            return;
        }
        self.lane.hops.noted = Some((backends.to_vec(), Stamp::now(self.node)));
        self.lane.hops.by_pod.retain(|pod, _| backends.iter().any(|backend| backend.ip() == *pod));
        let is_default =
            |pod: &SocketAddr| net.route_entry(pod.ip()).is_ok_and(|route| route.destination.prefix_len() == 0);
        for pod in backends {
            let Ok(route) = net.route_entry(pod.ip()) else { continue };
            // A route to a single pod goes when that pod does.
            if !(1..route.destination.max_prefix_len()).contains(&route.destination.prefix_len()) {
                continue;
            }
            let hop = match route.gateway {
                Some(peer) if is_outsider(net, peer) => Hop::Peer(peer),
                Some(end) => Hop::Tunnel(end),
                None if net.link(route.link).is_ok_and(|link| POD_BRIDGES.contains(&&*link.name)) => Hop::Here,
                None => continue,
            };
            self.lane.hops.by_pod.insert(pod.ip(), hop);
        }
        let known = self.node.view.borrow().memory.pods_by_default_route;
        if let Some(pod) = backends.iter().find(|pod| !known && is_default(pod))
            && in_pod_network(pod.ip(), &Surroundings::read(net).pod_addresses(), self.aim.address)
            && matches!(Volley::ONE.inside(*pod).await, Ok(Answer::Accepted))
            && is_default(pod)
        {
            self.node.view.borrow_mut().memory.pods_by_default_route = true;
        }
    }
}

/// The kernel answers a look-up with an error of its own for each kind of route that discards.
fn discarded(error: &io::Error) -> Option<&'static str> {
    match error.raw_os_error()? {
        libc::EINVAL => Some("a blackhole"),
        libc::EHOSTUNREACH => Some("of type unreachable"),
        libc::EACCES => Some("of type prohibit"),
        libc::ENETUNREACH => Some("missing"),
        _ => None,
    }
}
