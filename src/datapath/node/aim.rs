//! Where to aim: the addresses at which the load balancer arrives, and the links that it comes by.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use crate::datapath::Checker;
use crate::kernel::net::{Link, Net, RouteKind, sysctl};
use crate::kernel::netfilter::Family;

/// How the names of links start that lead to pods or carry their traffic, and never a load balancer's.
const CLUSTER_LINKS: &[&str] = &[
    "antrea",
    "azv",
    "bpf",
    "cali",
    "cbr",
    "cilium",
    "cni",
    "docker",
    "eni",
    "flannel",
    "gke",
    "kube-",
    "lxc",
    "nodegate",
    "nodelocaldns",
    "ovn-",
    "tunl",
    "vxlan",
    "weave",
    "wireguard.cali",
];
const MOST_AIMS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Aim {
    pub address: IpAddr,
    pub uplink: u32,
    pub uplink_name: String,
    /// The uplink's subnet, which need not hold a load balancer's own address.
    pub subnet: IpNet,
    pub gateway: Option<IpAddr>,
    /// Strict `rp_filter`: the uplink would drop our packets.
    pub strict: bool,
    /// Checks arrive here. Otherwise it is a guess.
    pub checked: bool,
}

impl Aim {
    pub fn family(&self) -> Family {
        Family::of(self.address)
    }

    fn new(net: &Net, address: IpAddr, link: Link, gateway: Option<IpAddr>) -> Self {
        let subnets = net.addresses(link.index).unwrap_or_default();
        let own = subnets.iter().find(|subnet| subnet.addr() == address);
        let subnet = own.or_else(|| subnets.iter().find(|subnet| subnet.addr().is_ipv4() == address.is_ipv4()));
        Self {
            address,
            uplink: link.index,
            subnet: subnet.map_or(address.into(), IpNet::trunc),
            gateway,
            strict: address.is_ipv4() && sysctl::strict_reverse_path(&link.name),
            uplink_name: link.name,
            checked: false,
        }
    }

    pub fn loopback() -> Self {
        let address = Ipv4Addr::LOCALHOST.into();
        let (uplink, uplink_name) = (1, "lo".into());
        Self { address, uplink, uplink_name, subnet: address.into(), gateway: None, strict: false, checked: false }
    }
}

pub fn is_cluster_link(name: &str) -> bool {
    CLUSTER_LINKS.iter().any(|start| name.starts_with(start))
}

/// Whether an address is that of a host beyond this node, and not of a pod.
pub fn is_outsider(net: &Net, address: IpAddr) -> bool {
    let route = net.route(address).ok().filter(|route| route.kind == RouteKind::Unicast);
    is_routable(address)
        && route.and_then(|route| net.link(route.link).ok()).is_some_and(|link| !is_cluster_link(&link.name))
}

fn is_routable(address: IpAddr) -> bool {
    let link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    !(link_local || address.is_loopback() || address.is_unspecified() || address.is_multicast())
}

/// Never empty: where checks arrive, or else the primary address, or else loopback.
pub fn aims(net: &Net, checkers: &[Checker]) -> Vec<Aim> {
    let mut aims: Vec<Aim> = Vec::new();
    for checker in checkers.iter().take(32) {
        if aims.len() < MOST_AIMS && aims.iter().all(|aim| aim.address != checker.to) {
            aims.extend(checked(net, checker));
        }
    }
    if aims.is_empty() {
        aims.push(Family::ALL.iter().find_map(|family| primary(net, *family)).unwrap_or_else(Aim::loopback));
    }
    aims
}

fn checked(net: &Net, &Checker { from, to }: &Checker) -> Option<Aim> {
    if !is_routable(to) || !net.is_local(to) || net.is_local(from) {
        return None;
    }
    // A link-local sender, like Azure's, has no route that tells its link.
    let back = if is_routable(from) { net.route_from(to, from).ok() } else { net.default_route(Family::of(to)) }?;
    let link = net.link(back.link).ok().filter(|link| !is_cluster_link(&link.name))?;
    let holds = net.addresses(link.index).is_ok_and(|own| own.iter().any(|subnet| subnet.addr() == to));
    // Replies may leave by another link than the one that has the address, and takes the traffic.
    let owner = if holds { None } else { others(net).into_iter().find(|aim| aim.address == to) };
    Some(Aim { checked: true, ..owner.unwrap_or_else(|| Aim::new(net, to, link, back.gateway)) })
}

pub fn primary(net: &Net, family: Family) -> Option<Aim> {
    let by_default_route = || {
        let route = net.default_route(family)?;
        let address = route.source.filter(|address| is_routable(*address))?;
        Some(Aim::new(net, address, net.link(route.link).ok()?, route.gateway))
    };
    by_default_route().or_else(|| others(net).into_iter().find(|aim| aim.family() == family))
}

/// The node's first few addresses on links that a load balancer could come by. It lists all links, so it is slow.
pub fn others(net: &Net) -> Vec<Aim> {
    let mut links = net.links().unwrap_or_default();
    links.retain(|link| link.index != 1 && !link.enslaved && !is_cluster_link(&link.name));
    links.sort_by_key(|link| !link.up);
    let addressed = links.iter().flat_map(|link| {
        net.addresses(link.index).unwrap_or_default().into_iter().take(4).map(move |subnet| (subnet.addr(), link))
    });
    addressed.take(16).map(|(address, link)| Aim::new(net, address, link.clone(), None)).collect()
}
