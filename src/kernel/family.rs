//! IPv4 or IPv6.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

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

    /// `AF_*`, which is also `NFPROTO_*`.
    pub fn number(self) -> u8 {
        self.pick(libc::AF_INET, libc::AF_INET6) as u8
    }

    /// Bytes in an address.
    pub fn width(self) -> usize {
        self.pick(4, 16)
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }

    pub fn address(self, number: u128) -> IpAddr {
        self.pick(Ipv4Addr::from_bits(number as u32).into(), Ipv6Addr::from_bits(number).into())
    }

    /// The address that `bytes` start with.
    pub fn read(self, bytes: &[u8]) -> Option<IpAddr> {
        Some(self.address(bytes.get(..self.width())?.iter().fold(0, |number, byte| number << 8 | u128::from(*byte))))
    }
}
