//! nftables, legacy iptables, IPVS, conntrack and listening sockets. Everything here blocks.
#![allow(unused_variables)]

use std::io;
use std::net::{IpAddr, SocketAddr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// In the order in which a packet from outside can meet them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hook {
    Ingress,
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

impl Hook {
    pub fn name(self) -> &'static str {
        ["ingress", "prerouting", "input", "forward", "output", "postrouting"][self as usize]
    }
}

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

/// Needs no privilege.
pub fn listeners() -> io::Result<Vec<Listener>> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Watches conntrack for connections to one port that complete their handshake. Half-open probes never do.
pub struct Arrivals {}

impl Arrivals {
    /// Notes the connections that exist now, which will never count.
    pub fn watch(family: Family, port: u16) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Source and original destination of connections completed since the last look; a sample on a busy port.
    /// Those from this node's own addresses are left out. The kernel walks its whole table: look only while a probe fails.
    pub fn since_last_look(&mut self) -> io::Result<Vec<(SocketAddr, SocketAddr)>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
