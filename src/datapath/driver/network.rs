//! Reads the node's interfaces, and the other nodes that its routes and tunnels lead to.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use crate::datapath::Checker;
use crate::datapath::snapshot::ReturnPath;
use crate::kernel::Family;
use crate::kernel::net::{Link, Neighbour, Net, RouteType, Tunnel, far_away};

/// How the names of links start that lead to pods or carry their traffic, and never a load balancer's.
const CLUSTER_LINKS: &str = "antrea azv bpf cali cbr cilium cni docker eni flannel gke kube- lxc nodegate nodelocaldns \
    ovn- tun- tunl vxlan weave wireguard.cali";
pub const MOST_ARRIVALS: usize = 3;
/// Above the largest cluster that Kubernetes supports.
const MOST_NODES: usize = 16_384;

/// An address of this node, and the link that traffic to it comes by.
#[derive(Clone)]
pub struct Address {
    pub address: IpAddr,
    pub link: Link,
}

impl Address {
    pub fn loopback() -> Self {
        let link = Link { index: 1, name: "lo".into(), up: true, carrier: true, ..Link::default() };
        Self { address: Ipv4Addr::LOCALHOST.into(), link }
    }

    /// The link's subnet, which need not hold a load balancer's own address.
    pub fn subnet(&self, net: &Net) -> IpNet {
        let subnets = net.links().addresses(self.link.index).unwrap_or_default();
        let own = subnets.iter().find(|subnet| subnet.addr() == self.address);
        let subnet = own.or_else(|| subnets.iter().find(|subnet| subnet.addr().is_ipv4() == self.address.is_ipv4()));
        subnet.map_or(self.address.into(), IpNet::trunc)
    }
}

pub fn is_cluster_link(name: &str) -> bool {
    CLUSTER_LINKS.split_whitespace().any(|start| name.starts_with(start))
}

/// Whether an address is that of a host beyond this node, and not of a pod.
pub fn is_outsider(net: &Net, address: IpAddr) -> bool {
    let route = net.routes().to(address).ok().filter(|route| route.kind == RouteType::Unicast);
    is_routable(address)
        && route
            .and_then(|route| net.links().by_index(route.link).ok())
            .is_some_and(|link| !is_cluster_link(&link.name))
}

fn is_routable(address: IpAddr) -> bool {
    let link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    !(link_local || address.is_loopback() || address.is_unspecified() || address.is_multicast())
}

/// Where checks arrive.
pub fn arrivals(net: &Net, checkers: &[Checker]) -> Vec<Address> {
    let mut found: Vec<Address> = Vec::new();
    for checker in checkers.iter().take(32) {
        if found.len() < MOST_ARRIVALS && found.iter().all(|known| known.address != checker.to) {
            found.extend(arrival(net, checker));
        }
    }
    found
}

fn arrival(net: &Net, &Checker { from, to }: &Checker) -> Option<Address> {
    if !is_routable(to) || !net.routes().is_local(to) || net.routes().is_local(from) {
        return None;
    }
    // A link-local sender, like Azure's, has no route that tells its link.
    let back =
        if is_routable(from) { net.routes().between(to, from).ok() } else { net.routes().default(Family::of(to)) };
    let link = back.and_then(|back| net.links().by_index(back.link).ok());
    if link.as_ref().is_some_and(|link| is_cluster_link(&link.name)) {
        return None;
    }
    let holds =
        |link: &Link| net.links().addresses(link.index).is_ok_and(|own| own.iter().any(|subnet| subnet.addr() == to));
    // Replies may leave by another link than the one that has the address, and takes the traffic.
    let owner = if link.as_ref().is_some_and(holds) { None } else { all(net).into_iter().find(|it| it.address == to) };
    owner.or(link.map(|link| Address { address: to, link }))
}

/// The address that the default route sends from.
pub fn primary(net: &Net, family: Family) -> Option<Address> {
    let route = net.routes().default(family)?;
    Some(Address {
        address: route.source.filter(|address| is_routable(*address))?,
        link: net.links().by_index(route.link).ok()?,
    })
}

/// The node's first few addresses on links that a load balancer could come by. It lists all links, so it is slow.
pub fn all(net: &Net) -> Vec<Address> {
    let mut links = net.links().all().unwrap_or_default();
    links.retain(|link| link.index != 1 && !link.enslaved && !is_cluster_link(&link.name));
    links.sort_by_key(|link| !link.up);
    let addressed = links.iter().flat_map(|link| {
        let subnets = net.links().addresses(link.index).unwrap_or_default().into_iter().take(4);
        subnets.map(|subnet| Address { address: subnet.addr(), link: link.clone() })
    });
    addressed.take(16).collect()
}

pub fn return_path(net: &Net, from: IpAddr) -> ReturnPath {
    if from.is_loopback() {
        return ReturnPath::Unchecked;
    }
    let route = match net.routes().between(from, far_away(Family::of(from))) {
        Err(error) if crate::kernel::net::discarded(&error).is_some() && net.routes().is_local(from) => {
            return ReturnPath::NoRoute;
        }
        route => route.ok(),
    };
    let Some((gateway, link)) = route.and_then(|route| Some((route.gateway?, route.link))) else {
        return ReturnPath::Unchecked;
    };
    match net.neighbours().state(link, gateway) {
        state @ (Neighbour::Reachable | Neighbour::Incomplete) => ReturnPath::Gateway(gateway, state),
        // A node that is out gets no clients, whose replies would keep the entry current.
        state => net
            .neighbours()
            .solicit(link, gateway)
            .map_or(ReturnPath::Unchecked, |()| ReturnPath::Gateway(gateway, state)),
    }
}

/// The next hops of routes other than the default, and the far ends of tunnels.
pub fn other_nodes(net: &Net) -> io::Result<BTreeSet<IpAddr>> {
    let (mut hops, mut gateways, mut nodes) = (BTreeMap::<u32, BTreeSet<IpAddr>>::new(), Vec::new(), BTreeSet::new());
    for family in Family::ALL {
        net.routes().each_in_main(family, |route| match (route.destination.prefix_len(), route.gateway) {
            (0, gateway) => gateways.extend(gateway),
            (_, Some(gateway)) if hops.get(&route.link).is_none_or(|known| known.len() < MOST_NODES) => {
                hops.entry(route.link).or_default().insert(gateway);
            }
            // A route to one address on a link is a pod's, and there may be hundreds of those.
            (length, None) if length < route.destination.max_prefix_len() => drop(hops.entry(route.link).or_default()),
            _ => {}
        })?;
    }
    for (index, hops) in hops {
        match net.links().by_index(index).ok().and_then(|link| link.tunnel) {
            // Those next hops are addresses within the tunnel.
            Some(Tunnel::Vxlan { .. }) => net.neighbours().each_tunnel_end(index, |end| _ = nodes.insert(end))?,
            Some(Tunnel::IpIp { remote: Some(end) }) => _ = nodes.insert(end),
            _ => nodes.extend(hops),
        }
    }
    nodes.retain(|node| is_routable(*node) && !gateways.contains(node));
    Ok(nodes)
}
