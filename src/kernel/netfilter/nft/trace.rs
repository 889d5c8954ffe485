//! Following one packet with `nftrace`, through a table that the kernel removes when its socket closes.

use std::io;
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::{set_socket_recv_buffer_size, set_socket_recv_buffer_size_force};

use super::{INET, TableId, batch_edge, expression, message, table_of, transaction};
use crate::kernel::netfilter::bytes::{Bytes, octets};
use crate::kernel::netfilter::netlink::{Attrs, Body, Socket, messages};
use crate::kernel::netfilter::rule::Action;
use crate::kernel::netfilter::{Family, Hook};

pub const TABLE_PREFIX: &str = "nodegate-trace-";
const TABLE_OWNER: u32 = 2;
const BUFFER: usize = 2 << 20;

/// Priorities of our empty chains on each hook, which show how far the packet got. Between the first and the last,
/// they stand on both sides of the legacy raw, mangle and filter tables, which leave no trace themselves.
pub const WITNESSES: [i32; 8] = [i32::MIN + 1, -301, -299, -151, -149, -1, 1, i32::MAX - 1];
const AFTER_DNAT: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub id: u32,
    pub table: TableId,
    pub chain: String,
    /// None: the end of a chain.
    pub rule: Option<u64>,
    pub verdict: Action,
    pub mark: u32,
    /// Only in the first event after a hook has called a chain.
    pub packet: Option<Seen>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seen {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The TCP sequence number, which no NAT changes.
    pub sequence: u32,
    pub flags: u8,
    pub incoming: u32,
    pub outgoing: u32,
}

pub struct Tracer {
    socket: Socket,
    table: TableId,
    /// Until closed.
    _owner: Socket,
}

impl Tracer {
    /// Commits once. Kernels before 5.12 refuse.
    pub fn start(source: SocketAddr, destination: SocketAddr) -> io::Result<Self> {
        let (mut socket, mut owner) = (Socket::default(), Socket::default());
        let events = socket.open()?;
        // Room for a packet that matches thousands of rules. Only the first namespace's root may force that.
        set_socket_recv_buffer_size_force(events, BUFFER).or_else(|_| set_socket_recv_buffer_size(events, BUFFER))?;
        events.add_membership(libc::NFNLGRP_NFTRACE as u32)?;
        let mut address = netlink_sys::SocketAddr::new(0, 0);
        owner.open()?.get_address(&mut address)?;
        let table = TableId { family: INET, name: format!("{TABLE_PREFIX}{}", address.port_number()) };

        let mut steps = vec![(libc::NFT_MSG_NEWTABLE, table.request().be32(2, TABLE_OWNER))];
        for (number, hook) in Hook::INET.into_iter().enumerate() {
            for (index, priority) in WITNESSES.into_iter().enumerate() {
                let chain = table.request().text(3, &witness_name(hook, index)).text(7, "filter");
                let chain = chain.nested(4, |hook| hook.be32(1, number as u32).be32(2, priority as u32));
                steps.push((libc::NFT_MSG_NEWCHAIN, chain));
            }
        }
        // The reply has its true destination only once NAT has been undone.
        for (hook, index, from, to) in [
            (Hook::Prerouting, 0, Some(source), destination),
            (Hook::Prerouting, AFTER_DNAT, None, source),
            (Hook::Output, 0, None, source),
        ] {
            let rule = table.request().text(2, &witness_name(hook, index));
            steps.push((libc::NFT_MSG_NEWRULE, rule.nested(4, |list| marking_rule(list, from, to))));
        }
        owner.exchange(&transaction(&batch_edge(), &steps), &mut |_| ControlFlow::Continue(()))?;
        Ok(Self { socket, table, _owner: owner })
    }

    /// The hook and the index in `WITNESSES`, if the event is from one of our chains.
    pub fn witness(&self, event: &Event) -> Option<(Hook, usize)> {
        let (hook, index) = event.chain.split_once('-').filter(|_| event.table == self.table)?;
        Some((Hook::INET.into_iter().find(|known| known.name() == hook)?, index.parse().ok()?))
    }

    /// The events of one datagram, about any traced packet. None: nothing came before `deadline`.
    pub fn receive(&mut self, deadline: Instant) -> io::Result<Option<Vec<Event>>> {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).unwrap_or_default();
        let mut watched = [PollFd::new(self.socket.open()?, PollFlags::IN)];
        if rustix::io::retry_on_intr(|| poll(&mut watched, Some(&left)))? == 0 {
            return Ok(None);
        }
        let mut datagram = Vec::with_capacity(8192);
        self.socket.receive(&mut datagram, 0)?;
        let traces = messages(&datagram).filter(|(kind, ..)| *kind == message(libc::NFT_MSG_TRACE));
        Ok(Some(traces.filter_map(|(.., payload)| event(payload)).collect()))
    }
}

fn witness_name(hook: Hook, index: usize) -> String {
    format!("{}-{index}", hook.name())
}

/// `ip saddr S tcp sport P ip daddr D tcp dport Q meta nftrace set 1`
fn marking_rule(list: Body, source: Option<SocketAddr>, destination: SocketAddr) -> Body {
    let family = Family::of(destination.ip());
    let add = |list: Body, name: &str, data: Body| list.nested(1, |item| item.text(1, name).nested(2, |_| data));
    let register = || Body::default().be32(1, 1);
    let equals = |list, value: &[u8]| add(list, "cmp", register().be32(2, 0).nested(3, |data| data.bytes(1, value)));
    let meta = |list, key: i32, value: u8| equals(add(list, "meta", register().be32(2, key as u32)), &[value]);
    let header = |list, base: u32, offset: u32, value: &[u8]| {
        equals(add(list, "payload", register().be32(2, base).be32(3, offset).be32(4, value.len() as u32)), value)
    };
    let list = meta(list, libc::NFT_META_NFPROTO, family.number());
    let list = meta(list, libc::NFT_META_L4PROTO, libc::IPPROTO_TCP as u8);
    let end = |list, address_at, port_at, end: SocketAddr| {
        header(header(list, 1, address_at, &octets(end.ip())), 2, port_at, &end.port().to_be_bytes())
    };
    let list = source.into_iter().fold(list, |list, source| end(list, family.pick(12, 8), 0, source));
    let list = end(list, family.pick(16, 24), 2, destination);
    let list = add(list, "immediate", register().nested(2, |data| data.bytes(1, &[1])));
    add(list, "meta", Body::default().be32(2, libc::NFT_META_NFTRACE as u32).be32(3, 1))
}

pub(super) fn event(payload: &[u8]) -> Option<Event> {
    let attrs = Attrs::after(4, payload);
    let verdict = match attrs.be32(16) {
        Some(0) => Action::Drop,
        Some(_) => Action::Accept,
        None => expression::verdict(attrs.nested(5)),
    };
    Some(Event {
        id: attrs.be32(6)?,
        table: table_of(payload)?,
        chain: attrs.text(2)?,
        rule: attrs
            .get(3)
            .and_then(|handle| handle.array(0))
            .map(u64::from_be_bytes)
            .filter(|_| attrs.get(16).is_none()),
        verdict,
        mark: attrs.be32(14).unwrap_or(0),
        packet: seen(attrs),
    })
}

fn seen(attrs: Attrs) -> Option<Seen> {
    let (network, transport) = (attrs.get(8)?, attrs.get(9)?);
    let family = if network.byte(0)? >> 4 == 4 { Family::V4 } else { Family::V6 };
    if network.byte(family.pick(9, 6))? != libc::IPPROTO_TCP as u8 {
        return None;
    }
    let end =
        |address_at, port_at| Some(SocketAddr::new(family.read(network.get(address_at..)?)?, transport.be16(port_at)?));
    Some(Seen {
        source: end(family.pick(12, 8), 0)?,
        destination: end(family.pick(16, 24), 2)?,
        sequence: transport.be32(4)?,
        flags: transport.byte(13)?,
        incoming: attrs.be32(10).unwrap_or(0),
        outgoing: attrs.be32(12).unwrap_or(0),
    })
}
