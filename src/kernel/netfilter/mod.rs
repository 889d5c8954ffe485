//! nftables, legacy iptables, IPVS, conntrack and listening sockets. Everything here blocks.

mod bytes;
pub mod conntrack;
#[cfg(test)]
mod fuzz;
pub mod ipset;
pub mod ipvs;
mod netlink;
pub mod nft;
pub mod rule;
mod sockets;
pub mod xtables;

pub use conntrack::Arrivals;
pub use sockets::{Listener, listeners};

pub use super::Family;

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
    /// By `NF_INET_*` number.
    pub const INET: [Self; 5] = [Self::Prerouting, Self::Input, Self::Forward, Self::Output, Self::Postrouting];

    pub fn name(self) -> &'static str {
        ["ingress", "prerouting", "input", "forward", "output", "postrouting"][self as usize]
    }
}
