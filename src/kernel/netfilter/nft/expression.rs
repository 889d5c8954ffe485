//! From the register machine that the kernel runs back to matches and an action.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::time::Duration;

use crate::kernel::netfilter::Family;
use crate::kernel::netfilter::bytes::Bytes;
use crate::kernel::netfilter::netlink::Attrs;
use crate::kernel::netfilter::rule::{Action, Field, Match, Rule, SetMark, Test};
use crate::kernel::netfilter::xtables::{Extension, conntrack_states};

/// What a register holds.
#[derive(Clone)]
enum Operand {
    /// `field & mask ^ flip`.
    Field {
        field: Field,
        mask: u128,
        flip: u128,
    },
    /// iptables-nft compares both ports at once where it can.
    BothPorts,
    Constant(Vec<u8>),
    /// A value of the named map.
    Mapped(String),
    /// Whatever tests it is this match.
    Other(Match),
}

struct Decoder {
    /// Tells what an offset in the network header means; in an `inet` table a rule says so itself.
    family: Family,
    /// By the number of the first 32-bit register.
    registers: Vec<(u32, Operand)>,
    /// The registers have been used, so the next load starts a new key.
    spent: bool,
    rule: Rule,
}

pub fn rule(family: Family, attrs: Attrs) -> Rule {
    let mut decoder = Decoder { family, registers: Vec::new(), spent: false, rule: Rule::default() };
    decoder.rule.comment = attrs.get(7).and_then(user_comment).map(Into::into);
    for expression in attrs.list(4) {
        let name = expression.get(1).unwrap_or_default().text();
        if decoder.step(&name, expression.nested(2)).is_none() {
            decoder.rule.matches.push(Match::Unknown(name.into()));
        }
    }
    decoder.rule
}

/// iptables-nft writes a comment as a match or, in some versions, as nftables does.
pub fn comment(rule: Attrs<'_>) -> Option<Cow<'_, str>> {
    let mut data = rule.list(4).map(|expression| expression.nested(2));
    let as_match = data.find(|data| data.get(1) == Some(b"comment\0")).and_then(|data| data.get(3));
    as_match.map(Bytes::text).or_else(|| user_comment(rule.get(7)?))
}

/// User data is a run of type, length and value; type 0 is the comment.
pub fn user_comment(mut data: &[u8]) -> Option<Cow<'_, str>> {
    loop {
        let (value, rest) = data.get(2..)?.split_at_checked(data.byte(1)?.into())?;
        if data.byte(0)? == 0 {
            return Some(value.text());
        }
        data = rest;
    }
}

pub fn verdict(attrs: Attrs) -> Action {
    let chain = || attrs.text(2).unwrap_or_default();
    match attrs.be32(1).map(|code| code as i32) {
        Some(libc::NFT_JUMP) => Action::Jump(chain()),
        Some(libc::NFT_GOTO) => Action::Goto(chain()),
        Some(libc::NFT_RETURN) => Action::Return,
        // The upper bits hold a queue's number or a reason to drop.
        Some(code @ 0..) => match code & 0xff {
            libc::NF_DROP => Action::Drop,
            libc::NF_ACCEPT => Action::Accept,
            libc::NF_QUEUE => Action::Queue,
            _ => Action::Divert("stolen".into()),
        },
        _ => Action::Continue,
    }
}

/// Registers 1 to 4 are the 128-bit view of those from 8 on.
fn slot(register: u32) -> u32 {
    if register < 8 { register.wrapping_sub(1).wrapping_mul(4) } else { register - 8 }
}

fn whole(field: Field) -> Operand {
    Operand::Field { field, mask: field.all_bits(), flip: 0 }
}

fn unknown(text: impl Into<String>) -> Operand {
    Operand::Other(Match::Unknown(text.into()))
}

fn sender(text: impl Into<String>) -> Operand {
    Operand::Other(Match::Sender(text.into()))
}

impl Decoder {
    /// None: not understood.
    fn step(&mut self, name: &str, data: Attrs) -> Option<()> {
        match name {
            // A meter: an expression for each element of a set, such as a limit for each source.
            "dynset" if data.get(7).or(data.get(10)).is_some() => self.rule.matches.push(Match::Sender("meter".into())),
            "counter" | "log" | "dynset" | "last" | "objref" | "flow_offload" | "dup" => {}
            "limit" => {
                let [packets, seconds] = [1, 2].map(|kind| data.get(kind)?.array(0).map(u64::from_be_bytes));
                let each = Duration::try_from_secs_f64(seconds? as f64 / packets? as f64).ok()?;
                self.rule.matches.push(Match::Limit(name.into(), each));
            }
            "connlimit" => self.rule.matches.push(Match::Sender(name.into())),
            "numgen" => self.load(data.be32(1)?, Operand::Other(Match::Chance(name.into()))),
            "hash" => self.load(data.be32(2)?, sender(name)),
            "payload" if data.get(1).is_none() => {}
            "payload" => self.load(data.be32(1)?, self.payload(data.be32(2)?, data.be32(3)?, data.be32(4)?)),
            "meta" if data.get(1).is_none() => self.set_meta(data.be32(2)?, data.be32(3)?),
            "meta" => self.load(data.be32(1)?, meta(data.be32(2)?)),
            "ct" if data.get(1).is_none() => {}
            "ct" => self.load(data.be32(1)?, conntrack(data.be32(2)?)),
            "exthdr" if data.get(1).is_none() => {}
            "exthdr" | "osf" => self.load(data.be32(1)?, sender(name)),
            "fib" => self.load(data.be32(1)?, fib(data.be32(2)?, data.be32(3)?)),
            "immediate" if data.be32(1)? == 0 => self.rule.action = verdict(data.nested(2).nested(2)),
            "immediate" => self.load(data.be32(1)?, Operand::Constant(data.nested(2).get(1)?.into())),
            "bitwise" => self.bitwise(data)?,
            // nft puts this before an ordered comparison, as in `numgen random mod 10 < 8`.
            "byteorder" => match self.at(slot(data.be32(1)?))? {
                other @ Operand::Other(_) => self.load(data.be32(2)?, other.clone()),
                _ => self.load(data.be32(2)?, unknown(name)),
            },
            "cmp" => self.compare(data.be32(1)?, data.be32(2)? as i32, data.nested(3).get(1)?)?,
            "range" => {
                let (low, high) = (data.nested(3).get(1)?, data.nested(4).get(1)?);
                self.test(data.be32(1)?, Some(low), Some(high), data.be32(2)? != 0)?;
            }
            "lookup" => self.lookup(data)?,
            "match" | "target" => {
                let kind = data.get(1)?.text();
                let extension = Extension { name: &kind, revision: data.be32(2)? as u8, data: data.get(3)? };
                let add = if name == "match" { Extension::add_match } else { Extension::add_target };
                add(&extension, self.family, &mut self.rule);
            }
            "reject" => self.rule.action = Action::Reject,
            "queue" => self.rule.action = Action::Queue,
            "notrack" => self.rule.action = Action::Untrack,
            "masq" => self.rule.action = Action::Accept,
            "nat" if data.be32(1)? == libc::NFT_NAT_SNAT as u32 => self.rule.action = Action::Accept,
            "nat" => self.rule.action = self.dnat(data).unwrap_or_else(|| Action::Divert("dnat".into())),
            "redir" => self.rule.action = Action::Redirect(self.port(data.be32(1)).unwrap_or(0)),
            "synproxy" | "fwd" => self.rule.action = Action::Divert(name.into()),
            _ => {
                // It may have written to any register.
                self.registers.clear();
                return None;
            }
        }
        Some(())
    }

    fn load(&mut self, register: u32, operand: Operand) {
        if std::mem::take(&mut self.spent) {
            self.registers.clear();
        }
        self.registers.retain(|(at, _)| *at != slot(register));
        self.registers.push((slot(register), operand));
    }

    fn at(&self, slot: u32) -> Option<&Operand> {
        self.registers.iter().find(|(at, _)| *at == slot).map(|(_, operand)| operand)
    }

    fn payload(&self, base: u32, offset: u32, length: u32) -> Operand {
        let field = match (base, self.family, offset) {
            (0, _, 12) => Some(Field::EtherType),
            (0, ..) => return sender("ether"),
            (1, Family::V4, 9) | (1, Family::V6, 6) => Some(Field::Protocol),
            (1, Family::V4, 12) | (1, Family::V6, 8) => Some(Field::Source(self.family)),
            (1, Family::V4, 16) | (1, Family::V6, 24) => Some(Field::Destination(self.family)),
            (2, _, 0) if length == 4 => return Operand::BothPorts,
            (2, _, 0) => Some(Field::SourcePort),
            (2, _, 2) => Some(Field::DestinationPort),
            (2, _, 13) => Some(Field::TcpFlags),
            _ => None,
        };
        match field.filter(|field| length as usize <= field.width()) {
            // A prefix of whole bytes is tested by loading only those.
            Some(field) => Operand::Field { field, mask: field.decode(&[0xff; 16][..length as usize]), flip: 0 },
            None => sender(format!("@{},{offset},{length}", if base == 1 { "nh" } else { "th" })),
        }
    }

    fn set_meta(&mut self, key: u32, register: u32) {
        if key as i32 == libc::NFT_META_MARK {
            self.rule.mark = match self.at(slot(register)) {
                Some(Operand::Constant(value)) => value.ne32(0).map(|flip| SetMark { keep: 0, flip }),
                Some(&Operand::Field { field: Field::Mark, mask, flip }) => {
                    Some(SetMark { keep: mask as u32, flip: flip as u32 })
                }
                _ => None,
            };
        }
        self.spent = true;
    }

    fn bitwise(&mut self, data: Attrs) -> Option<()> {
        let operand = match (self.at(slot(data.be32(1)?))?, data.nested(4).get(1), data.nested(5).get(1)) {
            (&Operand::Field { field, mask, flip }, Some(and), Some(xor)) => {
                let (and, xor) = (field.decode(and), field.decode(xor));
                Operand::Field { field, mask: mask & and, flip: flip & and ^ xor }
            }
            (Operand::Other(other), ..) => Operand::Other(other.clone()),
            _ => unknown("bitwise"),
        };
        self.load(data.be32(2)?, operand);
        Some(())
    }

    fn compare(&mut self, register: u32, operator: i32, value: &[u8]) -> Option<()> {
        let value = Some(value);
        match operator {
            libc::NFT_CMP_EQ | libc::NFT_CMP_NEQ => self.test(register, value, value, operator == libc::NFT_CMP_NEQ),
            libc::NFT_CMP_GTE | libc::NFT_CMP_LT => self.test(register, value, None, operator == libc::NFT_CMP_LT),
            _ => self.test(register, None, value, operator == libc::NFT_CMP_GT),
        }
    }

    fn test(&mut self, register: u32, low: Option<&[u8]>, high: Option<&[u8]>, negated: bool) -> Option<()> {
        self.spent = true;
        let found = match self.at(slot(register))? {
            &Operand::Field { field, mask, flip: 0 } => {
                // Only as many bytes count as are given: that is how `eth*` is matched.
                let given = field.decode(&vec![0xff; low.or(high)?.len()]);
                let bound = |bytes: Option<&[u8]>, open| bytes.map_or(open, |bytes| field.decode(bytes));
                let (mut mask, mut range) = (mask & given, (bound(low, 0), bound(high, field.all_bits())));
                if field == Field::CtState {
                    (mask, range) = (conntrack_states(mask), (conntrack_states(range.0), conntrack_states(range.1)));
                }
                if matches!(field, Field::NfProtocol | Field::EtherType) && !negated {
                    let v6 = [libc::NFPROTO_IPV6, libc::ETH_P_IPV6].map(|number| number as u128).contains(&range.0);
                    self.family = if v6 { Family::V6 } else { Family::V4 };
                }
                // nft writes a range as two comparisons.
                if low.is_none()
                    && !negated
                    && let Some(Match::Test(from)) = self.rule.matches.last_mut()
                    && (from.field, from.mask, from.negated) == (field, mask, false)
                    && let [(_, end)] = &mut from.ranges[..]
                {
                    *end = range.1.min(*end);
                    return Some(());
                }
                Match::Test(Test { field, mask, ranges: vec![range], negated })
            }
            Operand::BothPorts if low == high && !negated => {
                let port = |field, at| Some(Match::Test(Test::masked(field, 0xffff, low?.be16(at)?.into(), false)));
                self.rule.matches.push(port(Field::SourcePort, 0)?);
                port(Field::DestinationPort, 2)?
            }
            // The second comparison of a range adds nothing to the first.
            Operand::Other(other) if self.rule.matches.last() == Some(other) => return Some(()),
            Operand::Other(other) => other.clone(),
            _ => return None,
        };
        self.rule.matches.push(found);
        Some(())
    }

    fn lookup(&mut self, data: Attrs) -> Option<()> {
        let (name, first) = (data.text(1)?, slot(data.be32(2)?));
        let fields = self.key(first);
        let found = match (data.be32(3), fields, self.at(first)) {
            (Some(0), fields, _) => {
                self.rule.action = Action::Map { fields: fields.unwrap_or_default(), name };
                return Some(());
            }
            (Some(register), ..) => {
                self.load(register, Operand::Mapped(name));
                return Some(());
            }
            (None, Some(fields), _) => {
                Match::Set { fields, name, negated: data.be32(5).is_some_and(|flags| flags & 1 != 0) }
            }
            (None, None, Some(Operand::Other(other))) => other.clone(),
            (None, None, _) => Match::Unknown(format!("@{name}")),
        };
        self.rule.matches.push(found);
        self.spent = true;
        Some(())
    }

    /// The whole fields that lie side by side from `slot` on.
    fn key(&self, mut slot: u32) -> Option<Vec<Field>> {
        let mut fields = Vec::new();
        while let Some(operand) = self.at(slot) {
            let &Operand::Field { field, mask, flip: 0 } = operand else { return None };
            fields.push(Some(field).filter(|field| mask == field.all_bits())?);
            slot = slot.checked_add(field.width().div_ceil(4) as u32)?;
        }
        Some(fields).filter(|fields| !fields.is_empty())
    }

    fn port(&self, register: Option<u32>) -> Option<u16> {
        if let Operand::Constant(port) = self.at(slot(register?))? { port.be16(0) } else { None }
    }

    fn dnat(&self, data: Attrs) -> Option<Action> {
        let port = self.port(data.be32(5)).unwrap_or(0);
        let Some(register) = data.be32(3) else { return Some(Action::Redirect(port)) };
        match self.at(slot(register))? {
            Operand::Constant(address) => {
                let family = if address.len() == 4 { Family::V4 } else { Family::V6 };
                Some(Action::Dnat(SocketAddr::new(family.read(address)?, port)))
            }
            Operand::Mapped(name) => Some(Action::DnatMap(name.clone())),
            _ => None,
        }
    }
}

fn meta(key: u32) -> Operand {
    whole(match key as i32 {
        libc::NFT_META_PROTOCOL => Field::EtherType,
        libc::NFT_META_MARK => Field::Mark,
        libc::NFT_META_IIF => Field::InIndex,
        libc::NFT_META_OIF => Field::OutIndex,
        libc::NFT_META_IIFNAME => Field::InName,
        libc::NFT_META_OIFNAME => Field::OutName,
        libc::NFT_META_NFPROTO => Field::NfProtocol,
        libc::NFT_META_L4PROTO => Field::Protocol,
        libc::NFT_META_PKTTYPE => Field::PacketType,
        libc::NFT_META_LEN => return sender("meta length"),
        libc::NFT_META_PRANDOM => return Operand::Other(Match::Chance("meta random".into())),
        libc::NFT_META_IIFGROUP => return Operand::Other(Match::Origin("iifgroup".into())),
        _ => return unknown("meta"),
    })
}

fn conntrack(key: u32) -> Operand {
    match key as i32 {
        libc::NFT_CT_STATE => whole(Field::CtState),
        libc::NFT_CT_STATUS => whole(Field::CtStatus),
        _ => unknown("ct"),
    }
}

/// Result 3 is the address type. The flags are 1 for the source and 2 for the destination, then mark and links.
fn fib(result: u32, flags: u32) -> Operand {
    match (result, flags) {
        (3, 1) => whole(Field::SourceType),
        (3, 2) => whole(Field::DestinationType),
        _ if flags & 1 != 0 => Operand::Other(Match::ReversePath("fib saddr".into())),
        _ => Operand::Other(Match::Origin("fib daddr".into())),
    }
}
