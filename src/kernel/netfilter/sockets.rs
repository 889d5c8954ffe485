//! Listening sockets, from sock_diag.

use std::io;
use std::net::SocketAddr;

use super::Family;
use super::bytes::Bytes;
use super::netlink::{Attrs, Body, Socket};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_LISTEN: u32 = 10;
const INET_DIAG_SKV6ONLY: u16 = 11;
const INET_DIAG_CGROUP_ID: u16 = 21;

/// A listening TCP socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub address: SocketAddr,
    /// False for a socket on `[::]` that takes IPv4 too.
    pub v6_only: bool,
    pub inode: u32,
    pub uid: u32,
    /// The inode number of its cgroup v2 directory. Kernels before 5.8 do not tell.
    pub cgroup: Option<u64>,
}

/// Needs no privilege, and costs the same however many connections there are.
pub fn listeners() -> io::Result<Vec<Listener>> {
    let (mut socket, mut found) = (Socket::new(libc::NETLINK_SOCK_DIAG), Vec::new());
    for family in Family::ALL {
        // An `inet_diag_req_v2`: family, protocol, states, and a socket id that a dump ignores.
        let head = [family.number(), libc::IPPROTO_TCP as u8, 0, 0];
        let request = Body([&head[..], &(1_u32 << TCP_LISTEN).to_ne_bytes(), &[0; 48]].concat());
        socket.dump(SOCK_DIAG_BY_FAMILY, &request, |reply| found.extend(listener(family, reply)))?;
    }
    Ok(found)
}

/// From an `inet_diag_msg`.
pub(super) fn listener(family: Family, reply: &[u8]) -> Option<Listener> {
    let attrs = Attrs::after(72, reply);
    Some(Listener {
        address: SocketAddr::new(family.read(reply.get(8..)?)?, reply.be16(4)?),
        v6_only: attrs.get(INET_DIAG_SKV6ONLY).is_some_and(|only| only.byte(0) == Some(1)),
        uid: reply.ne32(64)?,
        inode: reply.ne32(68)?,
        cgroup: attrs.get(INET_DIAG_CGROUP_ID).and_then(|id| id.array(0)).map(u64::from_ne_bytes),
    })
}
