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

use std::io;

pub use conntrack::Arrivals;
pub use sockets::{Listener, listeners};

pub use super::Family;

/// Says what a system call's error means for `what`. Only a missing capability keeps the kind `PermissionDenied`.
pub fn explain_error(what: &str, error: io::Error) -> io::Error {
    let (kind, hint) = match error.raw_os_error() {
        None => return error,
        Some(libc::EPERM) => (error.kind(), "; this needs CAP_NET_ADMIN"),
        Some(libc::EACCES) => (io::ErrorKind::Other, "; SELinux or AppArmor may be denying it"),
        Some(_) => (error.kind(), ""),
    };
    io::Error::new(kind, format!("reading {what} failed: {error}{hint}"))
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
    /// By `NF_INET_*` number.
    pub const INET: [Self; 5] = [Self::Prerouting, Self::Input, Self::Forward, Self::Output, Self::Postrouting];

    pub fn name(self) -> &'static str {
        ["ingress", "prerouting", "input", "forward", "output", "postrouting"][self as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_missing_capability_is_called_one() {
        for code in [libc::EPERM, libc::EACCES, libc::EMFILE, libc::ENOBUFS] {
            let error = explain_error("the rules", explain_error("a table", io::Error::from_raw_os_error(code)));
            let text = error.to_string();
            assert!(text.starts_with("reading a table") && text.contains(&format!("os error {code}")), "{text}");
            let blames_the_capability = [error.kind() == io::ErrorKind::PermissionDenied, text.contains("CAP_NET")];
            assert_eq!(blames_the_capability, [code == libc::EPERM; 2]);
        }
    }
}
