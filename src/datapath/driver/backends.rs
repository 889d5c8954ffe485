//! How this node would get a packet to a backend.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;

use super::network::is_cluster_link;
use crate::datapath::evidence::{Missing, Reach};
use crate::datapath::target::Target;
use crate::kernel::Family;
use crate::kernel::net::{Link, Neighbour, Net, RouteType, Tunnel, discarded, sysctl};

const POD_BRIDGES: [&str; 3] = ["cni0", "cbr0", "kube-bridge"];

/// The node's links that carry pod traffic or are down, with their addresses, and its routes to other nodes' pods.
pub struct PodNetwork {
    links: Vec<(Link, Vec<IpNet>)>,
    /// The networks that are routed by a gateway.
    routed: Vec<IpAddr>,
}

impl PodNetwork {
    pub fn read(net: &Net, family: Family) -> io::Result<Self> {
        // IPVS's link holds every Service's address and is always down.
        let is_foreign = |name: &str| ["kube-ipvs", "docker", "node"].iter().any(|start| name.starts_with(start));
        let mut links = net.links().all()?;
        links.retain(|link| (is_cluster_link(&link.name) || !link.up) && !link.enslaved && !is_foreign(&link.name));
        let links = links
            .into_iter()
            .map(|link| (net.links().addresses(link.index).unwrap_or_default(), link))
            .map(|(subnets, link)| (link, subnets))
            .collect();
        let mut routed = Vec::new();
        net.routes().each_in_main(family, |route| {
            routed.extend(
                (route.gateway.is_some() && route.destination.prefix_len() > 0).then(|| route.destination.network()),
            );
        })?;
        Ok(Self { links, routed })
    }

    /// For a pod that has no route of its own.
    fn by_default_route(&self, pod: IpAddr, target: &Target) -> Reach {
        let node = target.interface.address;
        let cluster_links = self.links.iter().filter(|(link, _)| is_cluster_link(&link.name));
        let ours = Vec::from_iter(cluster_links.flat_map(|(_, subnets)| subnets.iter().map(IpNet::addr)));
        let down =
            |wanted: fn(&Link) -> bool| self.links.iter().map(|(link, _)| link).find(|link| !link.up && wanted(link));
        // Under Calico without a tunnel, or with its bridge gone, the node has no address in the pod network.
        let is_routed = |pods: &[IpAddr]| self.routed.iter().any(|network| is_nearer(*network, pods, node));
        let is_pod = is_nearer(pod, &ours, node) || is_routed(&[pod]);
        if let Some((link, _)) =
            self.links.iter().find(|(_, subnets)| subnets.iter().any(|subnet| subnet.contains(&pod)))
        {
            return if link.up { Reach::Discarded("missing") } else { Reach::LinkDown(link.name.clone()) };
        }
        // A link that is down has lost its IPv6 addresses, so they cannot tell that the pod is on it.
        let may_be_here = pod.is_ipv6()
            && (is_nearer(pod, &self.routed, node)
                || matches!(target.server, crate::datapath::Server::HostPort { .. }));
        let bridge = down(|link| POD_BRIDGES.contains(&&*link.name)).filter(|_| may_be_here);
        // The kernel deletes the routes of a tunnel that goes down. The IPIP module makes a link that nobody need use.
        let tunnel = down(|link| matches!(link.tunnel, Some(Tunnel::Vxlan { .. })) && is_cluster_link(&link.name))
            .filter(|_| is_pod);
        match bridge.or(tunnel) {
            Some(link) => Reach::LinkDown(link.name.clone()),
            None if !is_pod => Reach::Default(Missing::Nothing),
            None if is_routed(&ours) || is_routed(&[pod]) => Reach::Default(Missing::OneNode),
            None => Reach::Default(Missing::AllNodes),
        }
    }
}

/// Whether an address is nearer to one of `pods` than to the node itself.
fn is_nearer(address: IpAddr, pods: &[IpAddr], node: IpAddr) -> bool {
    let shared = |other: IpAddr| match (address, other) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => 0,
    };
    let least = if address.is_ipv4() { 12 } else { 32 };
    pods.iter().any(|pod| shared(*pod) >= least && shared(*pod) > shared(node))
}

/// Also returns the tunnel that leads there. `pods` is read only if it is needed, as it lists every link.
pub fn reach(
    net: &Net,
    pod: IpAddr,
    target: &Target,
    pods: &mut Option<PodNetwork>,
) -> io::Result<(Reach, Option<Tunnel>)> {
    let family = Family::of(pod);
    let mut by_default_route = || {
        let pods = match pods {
            Some(pods) => pods,
            None => pods.insert(PodNetwork::read(net, family)?),
        };
        io::Result::Ok((pods.by_default_route(pod, target), None))
    };
    let route = match net.routes().entry(pod) {
        Ok(route) if route.kind == RouteType::Local => return Ok((Reach::Host, None)),
        Ok(route) if route.destination.prefix_len() == 0 => return by_default_route(),
        Ok(route) => route,
        Err(error) if error.kind() == io::ErrorKind::NetworkUnreachable => return by_default_route(),
        Err(error) => return Ok((Reach::Discarded(discarded(&error).ok_or(error)?), None)),
    };
    let (link, uplink) = (net.links().by_index(route.link)?, &target.interface);
    let source = uplink.injection.as_ref().ok().filter(|it| it.redirect.is_some() && uplink.forwarding_off.is_none());
    let arriving = source.map(|injection| net.routes().arriving(uplink.link, injection.source, pod));
    let reach = if let Some(sysctl) = sysctl::forwarding_off(family, &link.name) {
        Reach::ForwardingOff(sysctl)
    } else if arriving.is_some_and(|route| route.is_err_and(|error| discarded(&error).is_some())) {
        Reach::Discarded("discarded for packets from the uplink, by an `ip rule`")
    } else if route.gateway.is_some() || link.tunnel.is_some() || route.link == uplink.link {
        Reach::Remote
    } else if matches!(net.neighbours().state(route.link, pod), Neighbour::Incomplete | Neighbour::Failed) {
        Reach::Vacant
    } else {
        Reach::Here
    };
    Ok((reach, link.tunnel))
}
