//! The neighbour table, and the forwarding entries of VXLAN links.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{GetNeighbour, NewNeighbour};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};

use super::Net;
use super::netlink::address_family;
use crate::kernel::Family;

/// What ARP or neighbour discovery knows of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Neighbour {
    /// Nobody has asked.
    Unknown,
    /// The kernel is asking, and has had no answer yet.
    Incomplete,
    /// It did not answer.
    Failed,
    /// It answered a while ago.
    Stale,
    Reachable,
}

pub struct Neighbours<'a>(pub(super) &'a Net);

impl Neighbours<'_> {
    pub fn state(&self, link: u32, address: IpAddr) -> Neighbour {
        let state = |reply| if let NewNeighbour(entry) = reply { Some(entry.header.state) } else { None };
        match self.0.get(GetNeighbour(entry(link, address)), state) {
            Err(_) | Ok(NeighbourState::None) => Neighbour::Unknown,
            Ok(NeighbourState::Incomplete) => Neighbour::Incomplete,
            Ok(NeighbourState::Failed) => Neighbour::Failed,
            Ok(NeighbourState::Stale) => Neighbour::Stale,
            Ok(_) => Neighbour::Reachable,
        }
    }

    /// Has the kernel ask for an address, as it would before sending it a packet.
    /// Not for one that is `Reachable`: the same request would end a permanent entry.
    pub fn solicit(&self, link: u32, address: IpAddr) -> io::Result<()> {
        let mut request = entry(link, address);
        request.header.flags = NeighbourFlags::Use;
        self.0.change(NewNeighbour(request), NLM_F_CREATE)
    }

    /// The far ends of a VXLAN link.
    pub fn each_tunnel_end(&self, link: u32, mut each: impl FnMut(IpAddr)) -> io::Result<()> {
        let mut request = NeighbourMessage::default();
        (request.header.family, request.header.ifindex) = (AddressFamily::Bridge, link);
        self.0.dump(GetNeighbour(request), |reply| {
            let NewNeighbour(entry) = reply else { return };
            for attribute in entry.attributes.iter().filter(|_| entry.header.ifindex == link) {
                if let NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) = attribute {
                    Family::ALL
                        .iter()
                        .find(|it| it.width() == bytes.len())
                        .and_then(|it| it.read(bytes))
                        .map(&mut each);
                }
            }
        })
    }
}

fn entry(link: u32, address: IpAddr) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    (message.header.family, message.header.ifindex) = (address_family(Family::of(address)), link);
    message.header.state = NeighbourState::Other(0);
    message.attributes.push(NeighbourAttribute::Destination(match address {
        IpAddr::V4(address) => NeighbourAddress::Inet(address),
        IpAddr::V6(address) => NeighbourAddress::Inet6(address),
    }));
    message
}
