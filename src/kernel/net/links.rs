//! Links and their addresses.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{NlasIterator, Parseable};
use netlink_packet_route::RouteNetlinkMessage::{GetAddress, GetLink, SetLink};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope};
use netlink_packet_route::link::{
    AfSpecInet, AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InetDevConf, LinkAttribute, LinkFlags, LinkHeader,
    LinkMessage,
};

use super::Net;

/// Size of `struct ifinfomsg`.
const HEADER: usize = 16;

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
}

impl Net {
    pub fn link(&self, index: u32) -> io::Result<Link> {
        self.get(GetLink(message(index, Vec::new())), parse)
    }

    pub fn link_named(&self, name: &str) -> io::Result<Link> {
        self.get(GetLink(message(0, vec![LinkAttribute::IfName(name.into())])), parse)
    }

    pub fn links(&self) -> io::Result<Vec<Link>> {
        let mut links = Vec::new();
        self.dump(GetLink(LinkMessage::default()), |payload| links.extend(parse(payload)))?;
        Ok(links)
    }

    /// The link's first 64 usable addresses of global scope, each with the length of its subnet.
    pub fn addresses(&self, link: u32) -> io::Result<Vec<IpNet>> {
        let mut request = AddressMessage::default();
        request.header.index = link;
        let mut found = Vec::new();
        self.dump(GetAddress(request), |payload| {
            let Ok(AddressMessage { header, attributes, .. }) = AddressMessage::parse(payload) else { return };
            let unusable = header.flags.intersects(AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed);
            if header.index == link && header.scope == AddressScope::Universe && !unusable && found.len() < 64 {
                found.extend(own_address(&attributes).and_then(|address| IpNet::new(address, header.prefix_len).ok()));
            }
        })?;
        Ok(found)
    }

    /// Brings a link of our own up, with ARP off and forwarding on. Netlink does this where `/proc/sys` is read-only.
    pub fn raise_quiet_link(&self, index: u32, mac: [u8; 6]) -> io::Result<()> {
        let mut conf = InetDevConf::default();
        conf.forwarding = 1;
        // Each fails by itself on a kernel that lacks the family.
        for setting in [
            AfSpecUnspec::Inet(vec![AfSpecInet::DevConfRequest(conf)]),
            AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]),
        ] {
            let _ = self.change(SetLink(message(index, vec![LinkAttribute::AfSpecUnspec(vec![setting])])), 0);
        }
        let mut request = message(index, vec![LinkAttribute::Address(mac.into()), LinkAttribute::Controller(0)]);
        request.header.flags = LinkFlags::Up | LinkFlags::Noarp;
        request.header.change_mask = request.header.flags;
        self.change(SetLink(request), 0)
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

/// Reads only what is needed: a whole `LinkMessage` fails to decode over any one attribute of a newer kernel.
fn parse(payload: &[u8]) -> Option<Link> {
    let header = LinkHeader::parse(payload).ok()?;
    let mut link = Link {
        index: header.index,
        up: header.flags.contains(LinkFlags::Up),
        carrier: header.flags.contains(LinkFlags::LowerUp),
        ..Link::default()
    };
    for attribute in NlasIterator::new(payload.get(HEADER..)?).map_while(Result::ok) {
        let value = attribute.value();
        match attribute.kind() {
            libc::IFLA_IFNAME => link.name = String::from_utf8_lossy(value).trim_end_matches('\0').into(),
            libc::IFLA_MTU => link.mtu = u32::from_ne_bytes(*value.first_chunk()?),
            libc::IFLA_ADDRESS => link.mac = value.try_into().ok(),
            libc::IFLA_MASTER => link.enslaved = true,
            _ => {}
        }
    }
    Some(link)
}
