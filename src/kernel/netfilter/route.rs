//! What the routing table says of an address, as rules ask it.

use std::io;
use std::net::IpAddr;

use super::Family;
use super::bytes::{Bytes, octets};
use super::netlink::{Attrs, Body, Socket};

const RTMSG: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// `RTN_*`.
    pub kind: u8,
    pub link: u32,
    pub via_gateway: bool,
}

impl Route {
    pub fn is_local(self) -> bool {
        self.kind == libc::RTN_LOCAL
    }
}

pub struct Routes(Socket);

impl Default for Routes {
    fn default() -> Self {
        Self(Socket::new(libc::NETLINK_ROUTE))
    }
}

impl Routes {
    /// None: there is no way there.
    pub fn to(&mut self, address: IpAddr) -> io::Result<Option<Route>> {
        let family = Family::of(address);
        let mut header = vec![0; RTMSG];
        header[..2].copy_from_slice(&[family.number(), 8 * family.width() as u8]);
        let result = self.0.get(libc::RTM_GETROUTE, &Body(header).bytes(libc::RTA_DST, &octets(address)), |reply| {
            let attrs = Attrs::after(RTMSG, reply);
            let via_gateway = attrs.get(libc::RTA_GATEWAY).or(attrs.get(libc::RTA_VIA)).is_some();
            Some(Route { kind: reply.byte(7)?, link: attrs.get(libc::RTA_OIF)?.ne32(0)?, via_gateway })
        });
        result.or_else(|error| match error.raw_os_error() {
            // No route; or one of the kinds unreachable, prohibit and blackhole.
            Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EACCES | libc::EINVAL) => Ok(None),
            _ => Err(error),
        })
    }

    pub fn is_local(&mut self, address: IpAddr) -> io::Result<bool> {
        Ok(self.to(address)?.is_some_and(Route::is_local))
    }

    /// Whether the address is this node's, or a pod's here: reached with no gateway, and neither over the link of the
    /// default route nor through WireGuard.
    pub fn stays_here(&mut self, address: IpAddr) -> io::Result<bool> {
        let Some(route) = self.to(address)?.filter(|route| !route.via_gateway) else { return Ok(false) };
        // Addresses for documentation, which only a default route covers. Nothing is sent.
        let far =
            Family::of(address).pick(IpAddr::from([192, 0, 2, 1]), IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, 1]));
        let name = self.link_name(route.link);
        Ok(self.to(far)?.is_none_or(|far| far.link != route.link)
            && !name.contains("wg")
            && !name.contains("wireguard"))
    }

    /// Empty if there is no such link.
    pub fn link_name(&mut self, index: u32) -> String {
        let socket = self.0.open().ok();
        socket.and_then(|socket| rustix::net::netdevice::index_to_name(socket, index).ok()).unwrap_or_default()
    }

    pub fn has_link(&mut self, name: &str) -> bool {
        self.0.open().is_ok_and(|socket| rustix::net::netdevice::name_to_index(socket, name).is_ok())
    }
}
