//! IP sets. Attribute numbers are from `linux/netfilter/ipset/ip_set.h`.

use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::NLA_F_NET_BYTEORDER;

use super::Family;
use super::bytes::{Bytes, octets};
use super::netlink::{Attrs, Body, Socket, unless_missing};

const LIST: u16 = 6 << 8 | 7;
const TEST: u16 = 6 << 8 | 11;
const HEADER: u16 = 6 << 8 | 12;
const BY_INDEX: u16 = 6 << 8 | 15;
const NOT_A_MEMBER: i32 = 4103;

/// As much of a member as its set's type has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    pub address: Option<IpAddr>,
    pub protocol: Option<u8>,
    pub port: Option<u16>,
}

#[derive(Default)]
pub struct IpSets(Socket);

fn request(protocol: u8) -> Body {
    Body::netfilter(libc::AF_INET as u8).bytes(1, &[protocol])
}

impl IpSets {
    /// A set that does not exist has none.
    pub fn members(&mut self, family: Family, set: &str, mut each: impl FnMut(Member)) -> io::Result<()> {
        unless_missing(self.0.dump(LIST, &request(6).text(2, set), |reply| members(family, reply).for_each(&mut each)))
    }

    /// Such as `hash:ip,port`.
    pub fn kind(&mut self, set: &str) -> io::Result<Option<String>> {
        unless_missing(self.0.get(HEADER, &request(6).text(2, set), |reply| Attrs::after(4, reply).text(3)))
    }

    pub fn name(&mut self, index: u16) -> io::Result<Option<String>> {
        let request = request(7).bytes(11 | NLA_F_NET_BYTEORDER, &index.to_be_bytes());
        unless_declined(self.0.get(BY_INDEX, &request, |reply| Attrs::after(4, reply).text(2)))
    }

    /// Whether a TCP packet matches, given the end of it that each dimension looks at. None: cannot tell.
    pub fn matches(&mut self, set: &str, ends: &[SocketAddr]) -> io::Result<Option<bool>> {
        let Some(member) = self.kind(set)?.and_then(|kind| member(&kind, ends)) else { return Ok(None) };
        match self.0.get(TEST, &request(6).text(2, set).nested(7, |_| member), |_| Some(())) {
            Err(error) if error.raw_os_error() == Some(NOT_A_MEMBER) => Ok(Some(false)),
            result => unless_declined(result.map(|_| Some(true))),
        }
    }
}

/// ipset has error numbers of its own for questions that do not fit a set or a kernel.
fn unless_declined<T>(result: io::Result<Option<T>>) -> io::Result<Option<T>> {
    unless_missing(result).or_else(|error| if error.raw_os_error() >= Some(4096) { Ok(None) } else { Err(error) })
}

/// For a set of a kind such as `hash:ip,port`.
fn member(kind: &str, ends: &[SocketAddr]) -> Option<Body> {
    let (method, dimensions) = kind.split_once(':')?;
    let (mut data, mut addresses) = (Body::default(), [1, 20].into_iter());
    for (index, dimension) in dimensions.split(',').enumerate() {
        let end = ends.get(index)?;
        data = match dimension {
            "ip" | "net" => data.nested(addresses.next()?, |address| {
                address.bytes(Family::of(end.ip()).pick(1, 2) | NLA_F_NET_BYTEORDER, &octets(end.ip()))
            }),
            "port" if method == "bitmap" => data.bytes(4 | NLA_F_NET_BYTEORDER, &end.port().to_be_bytes()),
            "port" => data.bytes(4 | NLA_F_NET_BYTEORDER, &end.port().to_be_bytes()).bytes(7, &[6]),
            _ => return None,
        };
    }
    Some(data)
}

pub(super) fn members(family: Family, reply: &[u8]) -> impl Iterator<Item = Member> {
    Attrs::after(4, reply).list(8).map(move |data| Member {
        address: data.nested(1).get(family.pick(1, 2)).and_then(|address| family.read(address)),
        protocol: data.get(7).and_then(|protocol| protocol.byte(0)),
        port: data.get(4).and_then(|port| port.be16(0)),
    })
}
