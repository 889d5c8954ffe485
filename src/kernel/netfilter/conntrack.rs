//! What connection tracking has seen. Attribute numbers are from `linux/netfilter/nfnetlink_conntrack.h`.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::ControlFlow;

use super::Family;
use super::bytes::{Bytes, octets};
use super::netlink::{Attrs, Body, Socket, unless_missing};
use crate::kernel::net::Net;

const GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8 | 1) as u16;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const ID: u16 = 12;
const FILTER: u16 = 25;
/// Compare the protocol and the destination port.
const FILTER_FLAGS: u32 = 1 << 3 | 1 << 5;
const ASSURED: u32 = 1 << 2;
const NAT_DONE: u32 = 3 << 7;
/// A look ends after this many entries.
const MOST_READ: usize = 4096;
const MOST_REPORTED: usize = 64;

/// Watches conntrack for connections to one port that complete their handshake. Half-open probes never do.
pub struct Arrivals {
    socket: Socket,
    family: Family,
    port: u16,
    hasher: RandomState,
    last: Look,
}

/// The completed connections that one look found.
#[derive(Default)]
struct Look {
    keys: HashSet<u64>,
    cut_short: bool,
}

#[derive(Hash)]
pub(super) struct Connection {
    id: u32,
    source: SocketAddr,
    destination: SocketAddr,
}

impl Arrivals {
    /// Notes the connections that exist now, which will never count.
    pub fn watch(family: Family, port: u16) -> io::Result<Self> {
        let mut watch =
            Self { socket: Socket::default(), family, port, hasher: RandomState::new(), last: Look::default() };
        watch.look()?;
        Ok(watch)
    }

    /// Source and original destination of connections completed since the last look; a sample on a busy port.
    /// Those from this node's own addresses are left out. The kernel walks its whole table: look only while a probe fails.
    pub fn since_last_look(&mut self) -> io::Result<Vec<(SocketAddr, SocketAddr)>> {
        let net = Net::default();
        let remote = self.look()?.into_iter().filter(|it| !net.routes().is_local(it.source.ip()));
        Ok(remote.take(MOST_REPORTED).map(|it| (it.source, it.destination)).collect())
    }

    fn look(&mut self) -> io::Result<Vec<Connection>> {
        let protocol = |body: Body| body.bytes(1, &[libc::IPPROTO_TCP as u8]).bytes(3, &self.port.to_be_bytes());
        // Kernels before 5.8 ignore the filter.
        let request = Body::netfilter(self.family.number())
            .nested(ORIGINAL, |tuple| tuple.nested(2, protocol))
            .nested(FILTER, |filter| filter.bytes(1, &FILTER_FLAGS.to_ne_bytes()).bytes(2, &[0; 4]));
        let (mut now, mut new, mut proven, mut read) = (Look::default(), Vec::new(), 0, 0);
        self.socket.dump_until(GET, &request, |reply| {
            if let Some(found) = completed(self.family, reply).filter(|found| found.destination.port() == self.port) {
                let key = self.hasher.hash_one(&found);
                now.keys.insert(key);
                if self.last.keys.contains(&key) { proven = new.len() } else { new.push(found) }
            }
            read += 1;
            now.cut_short = read == MOST_READ;
            if now.cut_short { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        // The table's order is stable. A look that was cut short had covered all that comes before an entry that it
        // knew; what comes later may be old.
        if self.last.cut_short {
            new.truncate(proven);
        }
        self.last = now;
        Ok(new)
    }
}

pub(super) fn completed(family: Family, reply: &[u8]) -> Option<Connection> {
    let attrs = Attrs::after(4, reply);
    let (tuple, id) = (attrs.nested(ORIGINAL), attrs.be32(ID)?);
    if attrs.be32(STATUS)? & ASSURED == 0 || tuple.nested(2).get(1)?.byte(0)? != libc::IPPROTO_TCP as u8 {
        return None;
    }
    Some(Connection { id, source: end(family, tuple, 0)?, destination: end(family, tuple, 1)? })
}

/// Side 0 of a tuple is its source, and side 1 its destination.
fn end(family: Family, tuple: Attrs, side: u16) -> Option<SocketAddr> {
    let address = family.read(tuple.nested(1).get(family.pick(1, 3) + side)?)?;
    Some(SocketAddr::new(address, tuple.nested(2).get(2 + side)?.be16(0)?))
}

/// The request for one connection's entry.
fn entry(protocol: libc::c_int, from: SocketAddr, to: SocketAddr) -> Body {
    let family = Family::of(from.ip());
    let first = family.pick(1, 3);
    let ports = |body: Body| body.bytes(2, &from.port().to_be_bytes()).bytes(3, &to.port().to_be_bytes());
    Body::netfilter(family.number()).nested(ORIGINAL, |tuple| {
        tuple
            .nested(1, |addresses| addresses.bytes(first, &octets(from.ip())).bytes(first + 1, &octets(to.ip())))
            .nested(2, |body| ports(body.bytes(1, &[protocol as u8])))
    })
}

/// Looks up single connections.
#[derive(Default)]
pub struct Conntrack(Socket);

impl Conntrack {
    /// Where a TCP connection was sent after DNAT.
    pub fn backend(&mut self, from: SocketAddr, to: SocketAddr) -> Option<SocketAddr> {
        let replier = |reply: &[u8]| end(Family::of(to.ip()), Attrs::after(4, reply).nested(REPLY), 0);
        self.0.get(GET, &entry(libc::IPPROTO_TCP, from, to), replier).ok()?
    }

    /// Whether any NAT table or chain is hooked in, even an empty one.
    /// NAT marks each new connection as dealt with, so this sends itself a datagram over loopback and looks.
    pub fn nat_is_active(&mut self, family: Family) -> io::Result<bool> {
        let loopback: IpAddr = family.pick(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
        let Ok(socket) = UdpSocket::bind((loopback, 0)) else { return Ok(false) };
        let own = socket.local_addr()?;
        if socket.send_to(&[], own).is_err() {
            return Ok(false);
        }
        let request = entry(libc::IPPROTO_UDP, own, own);
        let status = unless_missing(self.0.get(GET, &request, |reply| Attrs::after(4, reply).be32(STATUS)))?;
        // Left behind, the entry would answer for a later datagram from the same port.
        if status.is_some() {
            self.0.get(GET + 1, &request, |_| Some(()))?;
        }
        Ok(status.is_some_and(|status| status & NAT_DONE != 0))
    }
}
