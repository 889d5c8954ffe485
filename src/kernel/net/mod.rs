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
use std::net::IpAddr;
use std::os::fd::AsRawFd;

pub use events::Events;
pub use half_open::HalfOpen;
use ipnet::IpNet;
pub use links::{Link, Tunnel};
pub use neighbours::Neighbour;
pub use netlink::{Net, messages};
pub use policy::Rule;
pub use routes::{MAIN_TABLE, Route, RouteKind, discarded, far_away};
pub use tap::Tap;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Family;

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

/// The node's routing, to compare between boots.
#[derive(Clone, Debug, Default)]
pub struct Overview {
    /// Name and MTU of the link that has the default route.
    pub uplink: Option<(String, u32)>,
    /// Destination, gateway and device of each route in the main table, but for those of our own device.
    pub routes: Vec<(IpNet, Option<IpAddr>, String)>,
}

pub async fn overview() -> io::Result<Overview> {
    tokio::task::spawn_blocking(|| {
        let net = Net::default();
        let links = net.links()?;
        let link = |index| links.iter().find(|link| link.index == index);
        let uplink = Family::ALL.iter().find_map(|family| link(net.default_route(*family)?.link));
        let mut routes = Vec::new();
        for family in Family::ALL {
            net.each_main_route(family, |route| {
                let device = link(route.link).map(|link| link.name.clone()).unwrap_or_default();
                if !device.starts_with(tap::PREFIX) {
                    routes.push((route.destination, route.gateway, device));
                }
            })?;
        }
        Ok(Overview { uplink: uplink.map(|link| (link.name.clone(), link.mtu)), routes })
    })
    .await?
}

fn register<T: AsRawFd>(owner: T, interest: Interest) -> io::Result<AsyncFd<T>> {
    // SAFETY: every caller passes a socket or device that owns its descriptor, and keeps it until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(owner, interest) }?)
}
