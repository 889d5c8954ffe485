//! Route look-ups, and the routes to our own device.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{DelRoute, GetRoute, NewRoute};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteProtocol, RouteScope, RouteType, RouteVia,
};

use super::Net;
use super::netlink::address_family;
use crate::kernel::Family;

pub const MAIN_TABLE: u32 = 254;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub kind: RouteType,
    pub destination: IpNet,
    pub gateway: Option<IpAddr>,
    /// Zero where the route names none.
    pub link: u32,
    /// The address that this node would send from.
    pub source: Option<IpAddr>,
}

pub struct Routes<'a>(pub(super) &'a Net);

impl Routes<'_> {
    /// How this node would send to an address. An error is the kernel's own: no route, or one that discards.
    pub fn to(&self, to: IpAddr) -> io::Result<Route> {
        self.look_up(to, Vec::new(), RouteFlags::empty())
    }

    /// The same, for a packet with a given source address.
    pub fn between(&self, from: IpAddr, to: IpAddr) -> io::Result<Route> {
        self.look_up(to, vec![RouteAttribute::Source(from.into())], RouteFlags::empty())
    }

    /// Like `to`, but None where there is no way there.
    pub fn find(&self, to: IpAddr) -> io::Result<Option<Route>> {
        self.to(to).map(Some).or_else(|error| discarded(&error).map(|_| None).ok_or(error))
    }

    /// How a packet that arrived on a link would be forwarded.
    pub fn arriving(&self, link: u32, from: IpAddr, to: IpAddr) -> io::Result<Route> {
        self.look_up(to, vec![RouteAttribute::Source(from.into()), RouteAttribute::Iif(link)], RouteFlags::empty())
    }

    /// Like `to`, but `destination` is that of the table's entry.
    pub fn entry(&self, to: IpAddr) -> io::Result<Route> {
        let entry = self.look_up(to, Vec::new(), RouteFlags::FibMatch)?;
        Ok(Route { destination: entry.destination, ..self.to(to)? })
    }

    pub fn default(&self, family: Family) -> Option<Route> {
        self.to(far_away(family)).ok().filter(|route| route.kind == RouteType::Unicast)
    }

    /// Whether the address is this node's, or a pod's here: reached with no gateway, and neither over the link of the
    /// default route nor through a tunnel.
    pub fn stays_here(&self, address: IpAddr) -> io::Result<bool> {
        let Some(route) = self.find(address)?.filter(|route| route.gateway.is_none()) else { return Ok(false) };
        let link = self.0.links().by_index(route.link)?;
        let is_tunnel = link.tunnel.is_some() || link.name.contains("wg") || link.name.contains("wireguard");
        Ok(!is_tunnel && self.default(Family::of(address)).is_none_or(|default| default.link != route.link))
    }

    pub fn is_local(&self, address: IpAddr) -> bool {
        self.to(address).is_ok_and(|route| route.kind == RouteType::Local)
    }

    pub fn each_in_main(&self, family: Family, mut each: impl FnMut(Route)) -> io::Result<()> {
        let mut request = RouteMessage::default();
        request.header.address_family = address_family(family);
        request.header.table = MAIN_TABLE as u8;
        self.0.dump(GetRoute(request), |reply| {
            let NewRoute(message) = reply else { return };
            // A kernel without the family dumps all the others.
            if u32::from(message.header.table) == MAIN_TABLE && message.header.address_family == address_family(family)
            {
                convert(&message).into_iter().for_each(&mut each);
            }
        })
    }

    /// Fails with `AlreadyExists` if the table has a route to that destination. The route goes with its link.
    pub fn add(&self, table: u32, destination: IpNet, link: u32) -> io::Result<()> {
        self.0.change(NewRoute(to_link(table, destination, link)), NLM_F_CREATE | NLM_F_EXCL)
    }

    pub fn delete(&self, table: u32, destination: IpNet, link: u32) -> io::Result<()> {
        self.0.change(DelRoute(to_link(table, destination, link)), 0)
    }

    fn look_up(&self, to: IpAddr, flow: Vec<RouteAttribute>, flags: RouteFlags) -> io::Result<Route> {
        let mut request = to_destination(to.into());
        request.header.flags = flags;
        if flow.iter().any(|attribute| matches!(attribute, RouteAttribute::Source(_))) {
            request.header.source_prefix_length = request.header.destination_prefix_length;
        }
        request.attributes.extend(flow);
        self.0.get(GetRoute(request), |reply| if let NewRoute(route) = reply { convert(&route) } else { None })
    }
}

/// A documentation address, which only a default route covers. Nothing is sent to it.
pub fn far_away(family: Family) -> IpAddr {
    family.pick(Ipv4Addr::new(198, 51, 100, 254).into(), Ipv6Addr::new(0x2001, 0xdb8, !0, !0, 0, 0, 0, 0xfffe).into())
}

/// The kernel answers a look-up with an error of its own for each kind of route that discards.
pub fn discarded(error: &io::Error) -> Option<&'static str> {
    match error.raw_os_error()? {
        libc::EINVAL => Some("a blackhole"),
        libc::EHOSTUNREACH => Some("of type unreachable"),
        libc::EACCES => Some("of type prohibit"),
        libc::ENETUNREACH => Some("missing"),
        _ => None,
    }
}

fn to_destination(destination: IpNet) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = address_family(Family::of(destination.addr()));
    message.header.destination_prefix_length = destination.prefix_len();
    message.attributes.push(RouteAttribute::Destination(destination.addr().into()));
    message
}

fn to_link(table: u32, destination: IpNet, link: u32) -> RouteMessage {
    let mut message = to_destination(destination);
    message.header.kind = RouteType::Unicast;
    message.header.protocol = RouteProtocol::Static;
    message.header.scope = RouteScope::Link;
    message.attributes.extend([RouteAttribute::Table(table), RouteAttribute::Oif(link)]);
    message
}

fn convert(message: &RouteMessage) -> Option<Route> {
    let mut destination: IpAddr = match message.header.address_family {
        AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
        AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let (mut gateway, mut link, mut source) = (None, 0, None);
    let first_hop = message.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::MultiPath(hops) => hops.first(),
        _ => None,
    });
    for attribute in message.attributes.iter().chain(first_hop.iter().flat_map(|hop| &hop.attributes)) {
        match attribute {
            RouteAttribute::Destination(address) => destination = ip(address)?,
            RouteAttribute::Gateway(address) => gateway = ip(address),
            RouteAttribute::Via(RouteVia::Inet6(address)) => gateway = Some((*address).into()),
            RouteAttribute::PrefSource(address) => source = ip(address),
            RouteAttribute::Oif(index) => link = *index,
            _ => {}
        }
    }
    Some(Route {
        kind: message.header.kind,
        destination: IpNet::new(destination, message.header.destination_prefix_length).ok()?,
        gateway,
        link: first_hop.map_or(link, |hop| hop.interface_index),
        source,
    })
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some((*address).into()),
        RouteAddress::Inet6(address) => Some((*address).into()),
        _ => None,
    }
}
