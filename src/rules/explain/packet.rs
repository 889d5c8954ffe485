//! A SYN or its answer as the rules see it, and whether one condition holds for it.

use std::io;
use std::net::{IpAddr, SocketAddr};

use crate::kernel::net::RouteType;
use crate::kernel::netfilter::Family;
use crate::kernel::netfilter::nft::Element;
use crate::kernel::netfilter::rule::{Field, Match, address_number};
use crate::rules::store::{Store, Table};

pub const SYN: u8 = 0x02;
pub const SYN_ACK: u8 = 0x12;
const STATE_ESTABLISHED: u128 = 1 << 1;
const STATE_NEW: u128 = 1 << 3;
const STATE_DNAT: u128 = 1 << 7;
const STATUS_DNAT: u128 = 1 << 5;

/// What can differ between our probe and a real client.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Link,
    Address,
}

#[derive(Clone, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
}

impl Link {
    pub fn find(store: &mut Store, index: u32) -> Self {
        Self { index, name: store.net.links().by_index(index).map(|link| link.name).unwrap_or_default() }
    }
}

#[derive(Clone)]
pub struct Packet {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub incoming: Link,
    pub outgoing: Link,
    /// TCP, but for a tunnel's packets.
    pub protocol: u8,
    pub mark: u32,
    pub translated: bool,
    /// It is known which hooks it comes to, and on the way to which link.
    pub routed: bool,
    /// It is the SYN-ACK.
    pub reply: bool,
    /// Nobody has seen it, and rules that it met earlier may have left their marks.
    pub imagined: bool,
    /// `RTN_*` of the source and the destination.
    types: [u8; 2],
}

impl Packet {
    pub fn new(store: &mut Store, source: SocketAddr, destination: SocketAddr, incoming: u32) -> io::Result<Self> {
        let types = [address_type(store, source.ip())?, address_type(store, destination.ip())?];
        let (incoming, outgoing) = (Link::find(store, incoming), Link::default());
        Ok(Self {
            source,
            destination,
            incoming,
            outgoing,
            protocol: libc::IPPROTO_TCP as u8,
            mark: 0,
            translated: false,
            routed: false,
            reply: false,
            imagined: false,
            types,
        })
    }

    /// The link that faces the client.
    pub fn client_link(&self) -> &Link {
        if self.reply { &self.outgoing } else { &self.incoming }
    }

    /// The same, had the client been on another link.
    pub fn on(&self, link: Link) -> Self {
        if self.reply { Self { outgoing: link, ..self.clone() } } else { Self { incoming: link, ..self.clone() } }
    }

    /// The side of the packet that a field describes, if it is the client's.
    pub fn side(&self, field: Field) -> Option<Side> {
        match (field, self.reply) {
            (Field::InIndex | Field::InName, false) | (Field::OutIndex | Field::OutName, true) => Some(Side::Link),
            (Field::Source(_), false) | (Field::Destination(_), true) => Some(Side::Address),
            _ => None,
        }
    }

    pub fn asks_about(&self, side: Side, condition: &Match) -> bool {
        match condition {
            Match::Test(test) => self.side(test.field) == Some(side),
            Match::Set { fields, .. } => fields.iter().any(|field| self.side(*field) == Some(side)),
            Match::IpSet { from_source, .. } => side == Side::Address && from_source.contains(&!self.reply),
            Match::Origin(_) | Match::ReversePath(_) => true,
            Match::Chance(_) | Match::Limit(..) | Match::Sender(_) | Match::Unknown(_) => false,
        }
    }

    pub fn family(&self) -> Family {
        Family::of(self.destination.ip())
    }

    pub fn translate(&mut self, store: &mut Store, to: SocketAddr) -> io::Result<()> {
        self.destination = SocketAddr::new(to.ip(), if to.port() == 0 { self.destination.port() } else { to.port() });
        self.types[1] = address_type(store, to.ip())?;
        self.translated = true;
        Ok(())
    }

    fn knows(&self, field: Field) -> bool {
        !(self.imagined && matches!(field, Field::Mark | Field::CtStatus))
    }

    pub fn value(&self, field: Field) -> u128 {
        let translated = |bit| if self.translated { bit } else { 0 };
        match field {
            Field::Source(_) => address_number(self.source.ip()),
            Field::Destination(_) => address_number(self.destination.ip()),
            Field::Protocol => self.protocol.into(),
            Field::SourcePort => self.source.port().into(),
            Field::DestinationPort => self.destination.port().into(),
            Field::TcpFlags => if self.reply { SYN_ACK } else { SYN }.into(),
            Field::InIndex => self.incoming.index.into(),
            Field::OutIndex => self.outgoing.index.into(),
            Field::InName => field.decode(self.incoming.name.as_bytes()),
            Field::OutName => field.decode(self.outgoing.name.as_bytes()),
            Field::Mark => self.mark.into(),
            Field::CtState => (if self.reply { STATE_ESTABLISHED } else { STATE_NEW }) | translated(STATE_DNAT),
            Field::CtStatus => translated(STATUS_DNAT),
            Field::NfProtocol => self.family().number().into(),
            Field::EtherType => self.family().pick(libc::ETH_P_IP, libc::ETH_P_IPV6) as u128,
            Field::PacketType => libc::PACKET_HOST.into(),
            Field::SourceType => self.types[0].into(),
            Field::DestinationType => self.types[1].into(),
        }
    }

    /// None: cannot tell.
    pub fn meets(&self, store: &mut Store, table: &Table, condition: &Match) -> io::Result<Option<bool>> {
        Ok(match condition {
            Match::Test(test) => self.knows(test.field).then(|| test.holds(self.value(test.field))),
            Match::Set { fields, name, negated } => {
                self.look_up(store, table, fields, name)?.map(|element| element.is_some() != *negated)
            }
            Match::IpSet { index, from_source, negated } => {
                let ends = Vec::from_iter(from_source.iter().map(|&s| if s { self.source } else { self.destination }));
                let Some(name) = store.ipsets.name(*index)? else { return Ok(None) };
                store.ipsets.matches(&name, &ends)?.map(|matches| matches != *negated)
            }
            _ => None,
        })
    }

    /// The outer None: cannot tell.
    pub fn look_up(
        &self,
        store: &mut Store,
        table: &Table,
        fields: &[Field],
        set: &str,
    ) -> io::Result<Option<Option<Element>>> {
        let (Table::Nft { id, .. }, true) = (table, fields.iter().all(|field| self.knows(*field))) else {
            return Ok(None);
        };
        let mut key = Vec::new();
        for field in fields {
            // Only iptables counts DNAT among the states.
            let foreign = if *field == Field::CtState { STATE_DNAT } else { 0 };
            key.extend(field.encode(self.value(*field) & !foreign));
            if fields.len() > 1 {
                key.resize(key.len().next_multiple_of(4), 0);
            }
        }
        store.nft.element(id, set, &key)
    }
}

fn address_type(store: &mut Store, address: IpAddr) -> io::Result<u8> {
    let is_local = store.net.routes().find(address)?.is_some_and(|route| route.kind == RouteType::Local);
    Ok(if is_local { libc::RTN_LOCAL } else { libc::RTN_UNICAST })
}
