//! Links, addresses, routes and the TAP device. Requests can wait on the kernel's routing lock, so they block.

mod events;
mod half_open;
mod links;
mod neighbours;
mod netlink;
pub mod packet;
mod policy;
mod redirect;
mod routes;
pub mod sysctl;
mod tap;

use std::io;
use std::os::fd::AsRawFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use events::Events;
pub use half_open::HalfOpen;
pub use links::{Link, Tunnel};
pub use neighbours::Neighbour;
pub use netlink::{Net, messages};
pub use netlink_packet_route::route::RouteType;
pub use policy::Rule;
pub use routes::{MAIN_TABLE, Route, discarded, far_away};
pub use tap::Tap;

/// What came back for a SYN, the least telling first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answer {
    #[default]
    Silent,
    /// An ICMP error other than "port unreachable", or no route.
    Unreachable,
    Refused,
    Accepted,
}

fn register<T: AsRawFd>(owner: T, interest: Interest) -> io::Result<AsyncFd<T>> {
    // SAFETY: every caller passes a socket or device that owns its descriptor, and keeps it until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(owner, interest) }?)
}
