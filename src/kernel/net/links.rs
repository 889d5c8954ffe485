//! Links and their addresses.

use std::borrow::Cow;
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{NetlinkBuffer, NlasIterator};
use netlink_packet_route::RouteNetlinkMessage::{self, GetAddress, GetLink, NewAddress, NewLink, SetLink};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope};
use netlink_packet_route::link::{
    AfSpecInet, AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InetDevConf, InfoData, InfoIpTunnel, InfoVxlan,
    LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};

use super::Net;

/// Size of `struct nlmsghdr` and `struct ifinfomsg`.
const HEADERS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    pub mac: Option<[u8; 6]>,
    pub up: bool,
    pub carrier: bool,
    /// It is a port of a bridge, bond or VRF.
    pub enslaved: bool,
    pub tunnel: Option<Tunnel>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tunnel {
    Vxlan {
        port: u16,
    },
    /// kube-router makes a link for each other node. Calico has one for all, with no remote address.
    IpIp {
        remote: Option<IpAddr>,
    },
}

pub struct Links<'a>(pub(super) &'a Net);

impl Links<'_> {
    pub fn by_index(&self, index: u32) -> io::Result<Link> {
        self.0.get(GetLink(message(index, Vec::new())), parse)
    }

    pub fn by_name(&self, name: &str) -> io::Result<Link> {
        self.0.get(GetLink(message(0, vec![LinkAttribute::IfName(name.into())])), parse)
    }

    pub fn all(&self) -> io::Result<Vec<Link>> {
        let mut links = Vec::new();
        self.0.dump(GetLink(LinkMessage::default()), |reply| links.extend(parse(reply)))?;
        Ok(links)
    }

    /// The link's first 64 usable addresses of global scope, each with the length of its subnet.
    pub fn addresses(&self, link: u32) -> io::Result<Vec<IpNet>> {
        let mut request = AddressMessage::default();
        request.header.index = link;
        let mut found = Vec::new();
        self.0.dump(GetAddress(request), |reply| {
            let NewAddress(AddressMessage { header, attributes, .. }) = reply else { return };
            let unusable = header.flags.intersects(AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed);
            if header.index == link && header.scope == AddressScope::Universe && !unusable && found.len() < 64 {
                found.extend(own_address(&attributes).and_then(|address| IpNet::new(address, header.prefix_len).ok()));
            }
        })?;
        Ok(found)
    }

    /// Brings a link of our own up, with ARP off and forwarding on. Netlink does this where `/proc/sys` is read-only.
    pub fn raise_quietly(&self, index: u32, mac: [u8; 6]) -> io::Result<()> {
        let mut conf = InetDevConf::default();
        conf.forwarding = 1;
        // Each fails by itself on a kernel that lacks the family.
        for setting in [
            AfSpecUnspec::Inet(vec![AfSpecInet::DevConfRequest(conf)]),
            AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]),
        ] {
            let _ = self.0.change(SetLink(message(index, vec![LinkAttribute::AfSpecUnspec(vec![setting])])), 0);
        }
        let mut request = message(index, vec![LinkAttribute::Address(mac.into()), LinkAttribute::Controller(0)]);
        request.header.flags = LinkFlags::Up | LinkFlags::Noarp;
        request.header.change_mask = request.header.flags;
        self.0.change(SetLink(request), 0)
    }
}

fn message(index: u32, attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message.attributes = attributes;
    message
}

/// On a point-to-point link `Address` is the peer's, and `Local` is ours.
fn own_address(attributes: &[AddressAttribute]) -> Option<IpAddr> {
    attributes.iter().fold(None, |found, attribute| match attribute {
        AddressAttribute::Local(address) => Some(*address),
        AddressAttribute::Address(address) => found.or(Some(*address)),
        _ => found,
    })
}

/// Strips a link message of all that we do not read, and leaves any other as it is.
/// One attribute of a newer kernel that rtnetlink cannot decode would make it drop the whole link.
pub(super) fn simplified(message: NetlinkBuffer<&[u8]>) -> Cow<'_, [u8]> {
    let is_link = message.message_type() == libc::RTM_NEWLINK;
    let bytes = message.into_inner();
    let Some((headers, attributes)) = bytes.split_at_checked(HEADERS).filter(|_| is_link) else { return bytes.into() };
    let mut kept = headers.to_vec();
    for attribute in NlasIterator::new(attributes).map_while(Result::ok) {
        let is_tunnel = |kind: &[u8]| attribute.value().get(4..).is_some_and(|info| info.starts_with(kind));
        let wanted = match attribute.kind() {
            libc::IFLA_LINKINFO => is_tunnel(b"vxlan\0") || is_tunnel(b"ipip\0"),
            kind => matches!(kind, libc::IFLA_IFNAME | libc::IFLA_MTU | libc::IFLA_ADDRESS | libc::IFLA_MASTER),
        };
        if wanted {
            let length = attribute.length().into();
            kept.extend(attribute.into_inner().iter().take(length));
            kept.resize(kept.len().next_multiple_of(4), 0);
        }
    }
    let length = kept.len() as u32;
    NetlinkBuffer::new(&mut kept).set_length(length);
    kept.into()
}

fn parse(reply: RouteNetlinkMessage) -> Option<Link> {
    let NewLink(LinkMessage { header, attributes, .. }) = reply else { return None };
    let mut link = Link {
        index: header.index,
        up: header.flags.contains(LinkFlags::Up),
        carrier: header.flags.contains(LinkFlags::LowerUp),
        ..Link::default()
    };
    for attribute in attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Address(mac) => link.mac = mac.try_into().ok(),
            LinkAttribute::Controller(_) => link.enslaved = true,
            LinkAttribute::LinkInfo(info) => link.tunnel = info.iter().find_map(tunnel),
            _ => {}
        }
    }
    Some(link)
}

fn tunnel(info: &LinkInfo) -> Option<Tunnel> {
    match info {
        LinkInfo::Data(InfoData::Vxlan(settings)) => settings
            .iter()
            .find_map(|it| if let InfoVxlan::Port(port) = it { Some(Tunnel::Vxlan { port: *port }) } else { None }),
        LinkInfo::Data(InfoData::IpTunnel(settings)) => {
            let remote =
                settings.iter().find_map(|it| if let InfoIpTunnel::Remote(end) = it { Some(*end) } else { None });
            Some(Tunnel::IpIp { remote: remote.filter(|end| !end.is_unspecified()) })
        }
        _ => None,
    }
}
