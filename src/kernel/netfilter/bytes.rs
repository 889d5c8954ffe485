//! Reading the kernel's structures with no way to run past their end.

use std::borrow::Cow;
use std::net::IpAddr;

pub trait Bytes {
    fn array<const N: usize>(&self, at: usize) -> Option<[u8; N]>;

    /// Up to the first NUL.
    fn text(&self) -> Cow<'_, str>;

    fn byte(&self, at: usize) -> Option<u8> {
        self.array(at).map(u8::from_ne_bytes)
    }

    fn ne16(&self, at: usize) -> Option<u16> {
        self.array(at).map(u16::from_ne_bytes)
    }

    fn ne32(&self, at: usize) -> Option<u32> {
        self.array(at).map(u32::from_ne_bytes)
    }

    fn be16(&self, at: usize) -> Option<u16> {
        self.array(at).map(u16::from_be_bytes)
    }

    fn be32(&self, at: usize) -> Option<u32> {
        self.array(at).map(u32::from_be_bytes)
    }
}

impl Bytes for [u8] {
    fn array<const N: usize>(&self, at: usize) -> Option<[u8; N]> {
        self.get(at..)?.first_chunk().copied()
    }

    fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(std::ffi::CStr::from_bytes_until_nul(self).map_or(self, |text| text.to_bytes()))
    }
}

/// The last 16 bytes, as a big-endian number.
pub fn number(bytes: &[u8]) -> u128 {
    bytes.iter().fold(0, |sum, byte| sum << 8 | u128::from(*byte))
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
