//! One form for the rules of nftables and of both iptables backends.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::bytes::{number, octets};
use super::{Family, Hook};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// All must hold.
    pub matches: Vec<Match>,
    /// The packet's mark becomes `mark & keep ^ flip`.
    pub mark: Option<SetMark>,
    pub action: Action,
    pub comment: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SetMark {
    pub keep: u32,
    pub flip: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Match {
    Test(Test),
    /// The fields, joined, are a key of an nftables set.
    Set {
        fields: Vec<Field>,
        name: String,
        negated: bool,
    },
    /// `from_source` has an entry for each dimension of the set.
    IpSet {
        index: u16,
        from_source: Vec<bool>,
        negated: bool,
    },
    /// Depends on chance.
    Chance(String),
    /// A rate limit that all sources share, with the time that it allows for each packet.
    Limit(String, Duration),
    /// A reverse path filter.
    ReversePath(String),
    /// Not understood, but known to depend on where the packet comes from.
    Origin(String),
    /// Depends on what differs from one sender to the next: the MAC address, TCP options, what it sent before.
    Sender(String),
    Unknown(String),
}

/// `field & mask` lies in one of the inclusive ranges.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Test {
    pub field: Field,
    pub mask: u128,
    pub ranges: Vec<(u128, u128)>,
    pub negated: bool,
}

/// Something about a packet, as a number. A link's name is its 16 bytes, big-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Source(Family),
    Destination(Family),
    Protocol,
    SourcePort,
    DestinationPort,
    TcpFlags,
    InIndex,
    OutIndex,
    InName,
    OutName,
    Mark,
    /// Bits as in `xt_conntrack`.
    CtState,
    CtStatus,
    NfProtocol,
    EtherType,
    PacketType,
    /// `RTN_*`.
    SourceType,
    DestinationType,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Action {
    #[default]
    Continue,
    Accept,
    Drop,
    Reject,
    Queue,
    /// Keeps the packet from conntrack, and so from NAT.
    Untrack,
    Return,
    Jump(String),
    Goto(String),
    /// An nftables verdict map. No fields: the key is random, or not understood.
    Map {
        fields: Vec<Field>,
        name: String,
    },
    /// Port 0 leaves the port as it is.
    Dnat(SocketAddr),
    /// To one of the values of an nftables map.
    DnatMap(String),
    /// To this port of this node.
    Redirect(u16),
    /// Ends the chain and changes the packet in a way that is not followed.
    Divert(String),
}

/// A chain that a hook calls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Base {
    pub hook: Hook,
    pub priority: i32,
    /// The policy.
    pub drops: bool,
    pub nat: bool,
    /// The links of an ingress chain.
    pub links: Vec<String>,
}

impl Field {
    /// In bytes.
    pub fn width(self) -> usize {
        match self {
            Self::Source(family) | Self::Destination(family) => family.width(),
            Self::Protocol | Self::TcpFlags | Self::NfProtocol | Self::PacketType => 1,
            Self::SourcePort | Self::DestinationPort | Self::EtherType => 2,
            Self::InName | Self::OutName => 16,
            _ => 4,
        }
    }

    pub fn all_bits(self) -> u128 {
        u128::MAX >> (128 - 8 * self.width())
    }

    fn host_order(self) -> bool {
        self.width() == 4 && !matches!(self, Self::Source(_) | Self::Destination(_))
    }

    /// From an nftables register. Bytes that are missing at the end are zero.
    pub fn decode(self, bytes: &[u8]) -> u128 {
        let mut whole: Vec<u8> = bytes.iter().copied().chain(std::iter::repeat(0)).take(self.width()).collect();
        if self.host_order() && cfg!(target_endian = "little") {
            whole.reverse();
        }
        number(&whole)
    }

    pub fn encode(self, value: u128) -> Vec<u8> {
        if self.host_order() {
            (value as u32).to_ne_bytes().into()
        } else {
            value.to_be_bytes()[16 - self.width()..].into()
        }
    }
}

pub fn address_number(address: IpAddr) -> u128 {
    number(&octets(address))
}

impl Match {
    /// It holds for some packets of a client and not for others.
    pub fn varies(&self) -> bool {
        matches!(self, Self::Chance(_) | Self::Limit(..))
    }
}

impl Test {
    pub fn masked(field: Field, mask: u128, value: u128, negated: bool) -> Self {
        Self { field, mask, ranges: vec![(value, value)], negated }
    }

    pub fn among(field: Field, ranges: Vec<(u128, u128)>, negated: bool) -> Self {
        Self { field, mask: field.all_bits(), ranges, negated }
    }

    pub fn holds(&self, value: u128) -> bool {
        self.ranges.iter().any(|(low, high)| (*low..=*high).contains(&(value & self.mask))) != self.negated
    }
}

impl Rule {
    pub fn tests(&self) -> impl Iterator<Item = &Test> {
        self.matches.iter().filter_map(|found| if let Match::Test(test) = found { Some(test) } else { None })
    }

    /// The one value that the rule demands of `field`.
    pub fn demands(&self, field: Field) -> Option<u128> {
        self.tests().filter(|test| test.field == field && test.mask == field.all_bits() && !test.negated).find_map(
            |test| match test.ranges[..] {
                [(low, high)] if low == high => Some(low),
                _ => None,
            },
        )
    }
}

impl Action {
    /// The chain that it jumps or goes to.
    pub fn chain(&self) -> Option<&str> {
        if let Self::Jump(chain) | Self::Goto(chain) = self { Some(chain) } else { None }
    }
}
