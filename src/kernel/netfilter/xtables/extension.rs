//! iptables matches and targets. Both backends hand over the same structures, from `linux/netfilter/xt_*.h`.

use std::net::SocketAddr;
use std::time::Duration;

use crate::kernel::netfilter::Family;
use crate::kernel::netfilter::bytes::{Bytes, number};
use crate::kernel::netfilter::rule::{Action, Field, Match, Rule, SetMark, Test};

pub struct Extension<'a> {
    pub name: &'a str,
    pub revision: u8,
    pub data: &'a [u8],
}

/// The state match and nftables use bit 6 for "untracked", where the conntrack match has bit 8.
pub fn conntrack_states(states: u128) -> u128 {
    states & 0x3f | (states & 0x40) << 2
}

impl Extension<'_> {
    pub fn add_match(&self, family: Family, rule: &mut Rule) {
        let text = || format!("-m {}", self.name);
        match self.name {
            "comment" => rule.comment = Some(self.data.text().into_owned()),
            "nfacct" => {}
            "statistic" => rule.matches.push(Match::Chance(text())),
            "limit" | "hashlimit" | "connlimit" | "recent" => {
                rule.matches.push(self.shared_limit().map_or(Match::Sender(text()), |each| Match::Limit(text(), each)))
            }
            "rpfilter" => rule.matches.push(Match::ReversePath(text())),
            "physdev" | "devgroup" => rule.matches.push(Match::Origin(text())),
            "mac" | "ttl" | "hl" | "length" | "tcpmss" | "tos" | "dscp" | "ecn" | "osf" | "u32" | "bpf" => {
                rule.matches.push(Match::Sender(text()))
            }
            "tcp" if self.data.byte(8).is_some_and(|option| option != 0) => {
                rule.matches.extend(self.tests(family).into_iter().flatten().map(Match::Test));
                rule.matches.push(Match::Sender("--tcp-option".into()));
            }
            "set" => rule.matches.push(self.set().unwrap_or_else(|| Match::Unknown(text()))),
            _ => match self.tests(family) {
                Some(tests) => rule.matches.extend(tests.into_iter().map(Match::Test)),
                None => rule.matches.push(Match::Unknown(text())),
            },
        }
    }

    /// The time that a limit allows for each packet, unless every source has a limit of its own.
    fn shared_limit(&self) -> Option<Duration> {
        const BY_SOURCE: u32 = 1 << 2;
        let word = |at: usize| self.data.ne32(at);
        // `xt_rateinfo` and `hashlimit_cfg1` count in tenths of a millisecond, later revisions in microseconds.
        let (mode, micros) = match (self.name, self.revision) {
            ("limit", _) => (0, u64::from(word(0)?) * 100),
            ("hashlimit", 1) => (word(16)?, u64::from(word(20)?) * 100),
            ("hashlimit", _) => (word(272)?, u64::from_ne_bytes(self.data.array(256)?)),
            _ => return None,
        };
        (mode & BY_SOURCE == 0).then(|| Duration::from_micros(micros))
    }

    pub fn add_target(&self, family: Family, rule: &mut Rule) {
        rule.action = match self.name {
            "REJECT" => Action::Reject,
            "NFQUEUE" => Action::Queue,
            "NOTRACK" => Action::Untrack,
            "CT" if self.data.ne16(0).is_some_and(|flags| flags & 1 != 0) => Action::Untrack,
            "MASQUERADE" | "SNAT" => Action::Accept,
            "DNAT" | "REDIRECT" => self.translation(family).unwrap_or_else(|| Action::Divert(self.name.into())),
            "NETMAP" | "TPROXY" | "SYNPROXY" => Action::Divert(self.name.into()),
            _ => Action::Continue,
        };
        if let ("MARK", 2, Some(flip), Some(mask)) = (self.name, self.revision, self.data.ne32(0), self.data.ne32(4)) {
            rule.mark = Some(SetMark { keep: !mask, flip });
        }
    }

    fn translation(&self, family: Family) -> Option<Action> {
        let (address, port) = if (family, self.revision) == (Family::V4, 0) { (8, 16) } else { (4, 36) };
        let (address, port) = (family.read(self.data.get(address..)?)?, self.data.be16(port)?);
        Some(if address.is_unspecified() {
            Action::Redirect(port)
        } else {
            Action::Dnat(SocketAddr::new(address, port))
        })
    }

    fn set(&self) -> Option<Match> {
        let (dimensions, flags) = (self.data.byte(2)?.min(6), self.data.byte(3)?);
        let from_source = (1..=dimensions).map(|dimension| flags >> dimension & 1 != 0).collect();
        (self.revision > 0).then_some(Match::IpSet { index: self.data.ne16(0)?, from_source, negated: flags & 1 != 0 })
    }

    /// None: not understood.
    fn tests(&self, family: Family) -> Option<Vec<Test>> {
        let data = self.data;
        let any_of = |field, bits: u128, negated: bool| Test::masked(field, bits, 0, !negated);
        Some(match (self.name, self.revision) {
            ("tcp", _) => {
                let (mask, negated) = (data.byte(9)?, data.byte(11)?);
                let mut tests = self.ports(negated)?;
                if mask != 0 {
                    tests.push(Test::masked(Field::TcpFlags, mask.into(), data.byte(10)?.into(), negated & 4 != 0));
                }
                tests
            }
            ("udp", _) => self.ports(data.byte(8)?)?,
            ("multiport", 1) => vec![self.multiport()?],
            ("mark", 1) => {
                vec![Test::masked(Field::Mark, data.ne32(4)?.into(), data.ne32(0)?.into(), data.byte(8)? != 0)]
            }
            ("pkttype", 0) => vec![Test::masked(Field::PacketType, 0xff, data.ne32(0)?.into(), data.ne32(4)? != 0)],
            ("state", 0) => vec![any_of(Field::CtState, conntrack_states(data.ne32(0)?.into()), false)],
            // Flag 1 alone: it asks for nothing but the state.
            ("conntrack", 2 | 3) if data.ne16(146)? & !(1 << 13) == 1 => {
                vec![any_of(Field::CtState, data.ne16(150)?.into(), data.ne16(148)? & 1 != 0)]
            }
            ("addrtype", 1) if data.ne32(4)? < 4 => {
                let mut tests = Vec::new();
                for (side, field) in [Field::SourceType, Field::DestinationType].into_iter().enumerate() {
                    let types = data.ne16(2 * side)?;
                    if types != 0 {
                        let ranges = (0..16).filter(|bit| types >> bit & 1 != 0).map(|bit| (bit, bit)).collect();
                        tests.push(Test::among(field, ranges, data.ne32(4)? >> side & 1 != 0));
                    }
                }
                tests
            }
            ("iprange", 1) => {
                let (flags, mut tests) = (data.byte(64)?, Vec::new());
                let address = |at: usize| data.get(at..at + family.width()).map(number);
                for (side, field) in [Field::Source(family), Field::Destination(family)].into_iter().enumerate() {
                    if flags >> side & 1 != 0 {
                        let range = (address(32 * side)?, address(32 * side + 16)?);
                        tests.push(Test::among(field, vec![range], flags >> (4 + side) & 1 != 0));
                    }
                }
                tests
            }
            _ => return None,
        })
    }

    fn ports(&self, negated: u8) -> Option<Vec<Test>> {
        let mut tests = Vec::new();
        for (side, field) in [Field::SourcePort, Field::DestinationPort].into_iter().enumerate() {
            let range = (self.data.ne16(4 * side)?.into(), self.data.ne16(4 * side + 2)?.into());
            let negated = negated >> side & 1 != 0;
            if negated || range != (0, 0xffff) {
                tests.push(Test::among(field, vec![range], negated));
            }
        }
        Some(tests)
    }

    fn multiport(&self) -> Option<Test> {
        let field = *[Field::SourcePort, Field::DestinationPort].get(usize::from(self.data.byte(0)?))?;
        let port = |index: usize| self.data.ne16(2 + 2 * index).map(u128::from);
        let (mut ranges, mut first) = (Vec::new(), 0);
        while first < self.data.byte(1)?.min(15).into() {
            let last = first + usize::from(self.data.byte(32 + first)? != 0);
            ranges.push((port(first)?, port(last)?));
            first = last + 1;
        }
        Some(Test::among(field, ranges, self.data.byte(47)? != 0))
    }
}
