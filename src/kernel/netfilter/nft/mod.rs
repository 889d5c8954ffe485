//! nftables, which also holds the rules of iptables-nft. Attribute numbers are from `linux/netfilter/nf_tables.h`.

mod expression;
#[cfg(test)]
mod fuzz;
pub mod trace;

use std::io;

use netlink_packet_core::NLM_F_ACK;

use super::bytes::Bytes;
use super::netlink::{Attrs, Body, Socket, unless_missing};
use super::rule::{Action, Base, Rule};
use super::{Family, Hook};

pub const INET: u8 = libc::NFPROTO_INET as u8;
pub const NETDEV: u8 = libc::NFPROTO_NETDEV as u8;

const fn message(number: libc::c_int) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | number) as u16
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TableId {
    /// `NFPROTO_*`.
    pub family: u8,
    pub name: String,
}

impl TableId {
    pub fn new(family: Family, name: &str) -> Self {
        Self { family: family.number(), name: name.into() }
    }

    pub fn family_name(&self) -> &'static str {
        match i32::from(self.family) {
            libc::NFPROTO_IPV4 => "ip",
            libc::NFPROTO_IPV6 => "ip6",
            libc::NFPROTO_INET => "inet",
            libc::NFPROTO_NETDEV => "netdev",
            libc::NFPROTO_BRIDGE => "bridge",
            _ => "arp",
        }
    }

    /// The table is attribute 1 of every request.
    fn request(&self) -> Body {
        Body::netfilter(self.family).text(1, &self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    pub table: TableId,
    pub name: String,
    pub base: Option<Base>,
    /// Its rules, plus the jumps to it.
    pub uses: u32,
}

/// Of a set or map.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Element {
    pub key: Vec<u8>,
    /// The key is the first value past an interval.
    pub ends_interval: bool,
    pub verdict: Action,
    pub value: Vec<u8>,
    pub comment: Option<String>,
}

#[derive(Default)]
pub struct Nft(Socket);

impl Nft {
    /// Rises with every commit. None: this kernel has no nftables.
    pub fn generation(&mut self) -> io::Result<Option<u32>> {
        let request = Body::netfilter(0);
        unless_missing(self.0.get(message(libc::NFT_MSG_GETGEN), &request, |reply| Attrs::after(4, reply).be32(1)))
    }

    /// Returns once no commit is under way. An empty transaction changes nothing, not even the generation.
    pub fn settle(&mut self) -> io::Result<()> {
        self.0.send(&transaction(&batch_edge(), &[]))
    }

    pub fn chain(&mut self, table: &TableId, name: &str) -> io::Result<Option<Chain>> {
        unless_missing(self.0.get(message(libc::NFT_MSG_GETCHAIN), &table.request().text(3, name), chain))
    }

    /// Every chain of a family, or with 0 of all. The kernel cannot narrow this down, so it is slow on a large node.
    pub fn chains(&mut self, family: u8, mut each: impl FnMut(Chain)) -> io::Result<()> {
        let request = Body::netfilter(family);
        unless_missing(self.0.dump(message(libc::NFT_MSG_GETCHAIN), &request, |reply| {
            chain(reply).into_iter().for_each(&mut each);
        }))
    }

    /// Tables that judge no packet: dormant ones, and those of our traces.
    pub fn idle_tables(&mut self) -> io::Result<Vec<TableId>> {
        let mut tables = Vec::new();
        unless_missing(self.0.dump(message(libc::NFT_MSG_GETTABLE), &Body::netfilter(0), |reply| {
            let dormant = Attrs::after(4, reply).be32(2).is_some_and(|flags| flags & 1 != 0);
            tables.extend(table_of(reply).filter(|table| dormant || table.name.starts_with(trace::TABLE_PREFIX)));
        }))?;
        Ok(tables)
    }

    /// The rules whose comment `wanted` accepts. The others are not parsed, which is most of the work.
    pub fn rules(
        &mut self,
        table: &TableId,
        chain: &str,
        family: Family,
        wanted: impl Fn(&str) -> bool,
        mut each: impl FnMut(Rule),
    ) -> io::Result<()> {
        unless_missing(self.0.dump(message(libc::NFT_MSG_GETRULE), &table.request().text(2, chain), |reply| {
            if expression::comment(Attrs::after(4, reply)).is_none_or(|comment| wanted(&comment)) {
                each(expression::rule(family, Attrs::after(4, reply)));
            }
        }))
    }

    pub fn rule(&mut self, table: &TableId, chain: &str, family: Family, handle: u64) -> io::Result<Option<Rule>> {
        let request = table.request().text(2, chain).bytes(3, &handle.to_be_bytes());
        let parse = |reply: &[u8]| Some(expression::rule(family, Attrs::after(4, reply)));
        self.0.get(message(libc::NFT_MSG_GETRULE), &request, parse)
    }

    pub fn elements(&mut self, table: &TableId, set: &str, mut each: impl FnMut(Element)) -> io::Result<()> {
        let request = table.request().text(2, set);
        self.0.dump(message(libc::NFT_MSG_GETSETELEM), &request, |reply| elements(reply).for_each(&mut each))
    }

    /// The element that has `key`, or whose interval does. The outer None: the key does not fit the set.
    pub fn element(&mut self, table: &TableId, set: &str, key: &[u8]) -> io::Result<Option<Option<Element>>> {
        let element = |element: Body| element.nested(1, |data| data.bytes(1, key));
        let request = table.request().text(2, set).nested(3, |list| list.nested(1, element));
        unless_missing(
            self.0.get(message(libc::NFT_MSG_GETSETELEM), &request, |reply| elements(reply).next()).map(Some),
        )
    }
}

fn batch_edge() -> Body {
    Body(vec![0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8])
}

/// Wraps messages into one commit, with one acknowledgement.
fn transaction<'a>(edge: &'a Body, steps: &'a [(libc::c_int, Body)]) -> Vec<(u16, u16, &'a Body)> {
    let mut all = vec![(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, edge)];
    for (index, (kind, body)) in steps.iter().enumerate() {
        let acknowledge = if index + 1 == steps.len() { NLM_F_ACK } else { 0 };
        all.push((message(*kind), libc::NLM_F_CREATE as u16 | acknowledge, body));
    }
    all.push((libc::NFNL_MSG_BATCH_END as u16, 0, edge));
    all
}

fn table_of(reply: &[u8]) -> Option<TableId> {
    Some(TableId { family: reply.byte(0)?, name: Attrs::after(4, reply).text(1)? })
}

fn chain(reply: &[u8]) -> Option<Chain> {
    let (table, attrs) = (table_of(reply)?, Attrs::after(4, reply));
    let base = base(table.family, attrs);
    Some(Chain { table, name: attrs.text(3)?, base, uses: attrs.be32(6).unwrap_or(0) })
}

fn base(family: u8, chain: Attrs) -> Option<Base> {
    let attrs = chain.nested(4);
    let hook = match (family, attrs.be32(1)?) {
        (NETDEV, 0) | (INET, 5) => Hook::Ingress,
        (NETDEV, _) => return None,
        (_, number) => *Hook::INET.get(number as usize)?,
    };
    let links = attrs.nested(4).iter().map(|(_, name)| name.text().into_owned()).chain(attrs.text(3)).collect();
    let (drops, nat) = (chain.be32(5) == Some(0), chain.text(7).is_some_and(|kind| kind == "nat"));
    Some(Base { hook, priority: attrs.be32(2)? as i32, drops, nat, links })
}

fn elements(reply: &[u8]) -> impl Iterator<Item = Element> {
    Attrs::after(4, reply).list(3).map(|element| Element {
        key: element.nested(1).get(1).unwrap_or_default().into(),
        ends_interval: element.be32(3).is_some_and(|flags| flags & 1 != 0),
        verdict: expression::verdict(element.nested(2).nested(2)),
        value: element.nested(2).get(1).unwrap_or_default().into(),
        comment: element.get(6).and_then(expression::user_comment).map(Into::into),
    })
}
