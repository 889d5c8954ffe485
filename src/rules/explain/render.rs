//! A rule as text, close enough to what `iptables-save` or `nft list` prints for it to be found there.

use std::io;

use super::sets;
use crate::kernel::netfilter::rule::{Action, Field, Match, Rule, Test};
use crate::rules::store::{Store, Table};

const TCP_FLAGS: &[&str] = &["fin", "syn", "rst", "psh", "ack", "urg"];
const CT_STATES: &[&str] = &["invalid", "established", "related", "new", "", "", "snat", "dnat", "untracked"];
const CT_STATUSES: &[&str] = &["expected", "seen-reply", "assured", "confirmed", "snat", "dnat"];
const ADDRESS_TYPES: &[&str] = &["unspec", "unicast", "local", "broadcast", "anycast", "multicast"];

#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Iptables,
    Nft,
}

impl Dialect {
    fn pick<T>(self, iptables: T, nft: T) -> T {
        if self == Self::Iptables { iptables } else { nft }
    }

    fn word(self, word: &str) -> String {
        self.pick(word.to_uppercase(), word.into())
    }
}

pub fn rule(store: &mut Store, table: &Table, rule: &Rule) -> io::Result<String> {
    let dialect = if table.backend() == "nftables" { Dialect::Nft } else { Dialect::Iptables };
    let mut words = Vec::new();
    let mut conditions = Vec::from_iter(&rule.matches);
    if dialect == Dialect::Iptables {
        // The order of iptables-save.
        let place =
            |test: &Test| ["-s", "-d", "-i", "-o", "-p"].iter().position(|flag| *flag == name(dialect, test.field));
        conditions
            .sort_by_key(|found| if let Match::Test(test) = found { place(test) } else { None }.unwrap_or(usize::MAX));
    }
    let is_address = |field: &Field| matches!(field, Field::Source(_) | Field::Destination(_));
    let names_address = rule.tests().any(|test| is_address(&test.field))
        || rule.matches.iter().any(|found| matches!(found, Match::Set { fields, .. } if fields.iter().any(is_address)));
    for condition in conditions {
        words.push(match condition {
            // nft adds these by itself before an address.
            Match::Test(Test { field: Field::NfProtocol | Field::EtherType, .. }) if names_address => continue,
            Match::Test(found) => test(dialect, found),
            Match::Set { fields, name, negated } => {
                let anonymous = fields.len() == 1 && name.starts_with("__set");
                let spelled = if anonymous { sets::as_test(store, table, fields[0], name, *negated)? } else { None };
                let named = || format!("{} {}@{name}", key(fields), if *negated { "!= " } else { "" });
                spelled.map_or_else(named, |found| test(dialect, &found))
            }
            Match::IpSet { index, from_source, negated } => {
                let name = store.ipsets.name(*index)?.unwrap_or_else(|| index.to_string());
                let ends: Vec<_> = from_source.iter().map(|&source| if source { "src" } else { "dst" }).collect();
                format!("{}--match-set {name} {}", if *negated { "! " } else { "" }, ends.join(","))
            }
            Match::Chance(text)
            | Match::Limit(text, _)
            | Match::ReversePath(text)
            | Match::Origin(text)
            | Match::Sender(text)
            | Match::Unknown(text) => format!("{text} ..."),
        });
    }
    let comment = rule.comment.as_ref().map(|comment| format!("{} {comment:?}", dialect.pick("--comment", "comment")));
    let action = Some(action(dialect, &rule.action));
    words.extend(dialect.pick([&comment, &action], [&action, &comment]).into_iter().flatten().cloned());
    Ok(words.join(" "))
}

fn action(dialect: Dialect, action: &Action) -> String {
    let verdict = match action {
        Action::Accept => "accept",
        Action::Return => "return",
        Action::Untrack => "notrack",
        Action::Dnat(_) | Action::DnatMap(_) => "dnat ...",
        Action::Redirect(_) => "redirect ...",
        Action::Drop => "drop",
        Action::Reject => "reject",
        Action::Queue => dialect.pick("nfqueue", "queue"),
        Action::Map { fields, name } => return format!("{} vmap @{name}", key(fields)),
        _ => "...",
    };
    format!("{}{}", dialect.pick("-j ", ""), dialect.word(verdict))
}

fn key(fields: &[Field]) -> String {
    fields.iter().map(|field| name(Dialect::Nft, *field)).collect::<Vec<_>>().join(" . ")
}

fn name(dialect: Dialect, field: Field) -> &'static str {
    let (iptables, nft) = match field {
        Field::Source(family) => ("-s", family.pick("ip saddr", "ip6 saddr")),
        Field::Destination(family) => ("-d", family.pick("ip daddr", "ip6 daddr")),
        Field::Protocol => ("-p", "meta l4proto"),
        Field::SourcePort => ("--sport", "sport"),
        Field::DestinationPort => ("--dport", "dport"),
        Field::TcpFlags => ("--tcp-flags", "flags"),
        Field::InIndex => ("-i", "iif"),
        Field::OutIndex => ("-o", "oif"),
        Field::InName => ("-i", "iifname"),
        Field::OutName => ("-o", "oifname"),
        Field::Mark => ("--mark", "meta mark"),
        Field::CtState => ("--ctstate", "ct state"),
        Field::CtStatus => ("--ctstatus", "ct status"),
        Field::NfProtocol => ("meta nfproto", "meta nfproto"),
        Field::EtherType => ("meta protocol", "meta protocol"),
        Field::PacketType => ("--pkt-type", "meta pkttype"),
        Field::SourceType => ("--src-type", "fib saddr type"),
        Field::DestinationType => ("--dst-type", "fib daddr type"),
    };
    dialect.pick(iptables, nft)
}

fn test(dialect: Dialect, test: &Test) -> String {
    let flags = match test.field {
        Field::CtState => CT_STATES,
        Field::CtStatus => CT_STATUSES,
        _ => &[],
    };
    // "Any of these bits" is tested as "not none of them".
    let any_of = !flags.is_empty() && test.ranges == [(0, 0)];
    let values = match &test.ranges[..] {
        _ if any_of => bits(dialect, flags, test.mask),
        [range] => value(dialect, test, *range),
        ranges => {
            let values: Vec<_> = ranges.iter().map(|range| value(dialect, test, *range)).collect();
            dialect.pick(values.join(","), format!("{{ {} }}", values.join(", ")))
        }
    };
    match (name(dialect, test.field), test.negated != any_of) {
        ("meta l4proto", false) if matches!(&*values, "tcp" | "udp") => values,
        (name, false) => format!("{name} {values}"),
        (name, true) => dialect.pick(format!("! {name} {values}"), format!("{name} != {values}")),
    }
}

fn value(dialect: Dialect, test: &Test, (low, high): (u128, u128)) -> String {
    match (test.field, low) {
        (Field::Source(family) | Field::Destination(family), _) => {
            let mut networks = sets::networks(family, test.mask, (low, high));
            match (networks.next(), networks.next()) {
                (Some(host), None) if host.prefix_len() == host.max_prefix_len() => host.addr().to_string(),
                (Some(network), None) => network.to_string(),
                _ => format!("{}-{}", family.address(low), family.address(high)),
            }
        }
        (Field::InName | Field::OutName, _) => {
            let bytes = low.to_be_bytes();
            let length = bytes.iter().take_while(|byte| **byte != 0).count();
            let open = test.mask.leading_ones() as usize <= 8 * length || low != high;
            let link = String::from_utf8_lossy(&bytes[..length]).escape_debug().to_string();
            dialect.pick(
                format!("{link}{}", if open { "+" } else { "" }),
                format!("\"{link}{}\"", if open { "*" } else { "" }),
            )
        }
        (Field::TcpFlags, _) => {
            let (mask, set) = (bits(dialect, TCP_FLAGS, test.mask), bits(dialect, TCP_FLAGS, low));
            dialect.pick(format!("{mask} {set}"), format!("{set} / {mask}"))
        }
        (Field::Mark, _) if test.mask != test.field.all_bits() => format!("{low:#x}/{:#x}", test.mask),
        (Field::Mark, _) => format!("{low:#x}"),
        _ if low != high => format!("{low}{}{high}", dialect.pick(':', '-')),
        (Field::NfProtocol, 2) | (Field::EtherType, 0x0800) => "ipv4".into(),
        (Field::NfProtocol, 10) | (Field::EtherType, 0x86dd) => "ipv6".into(),
        (Field::Protocol, 1) => "icmp".into(),
        (Field::Protocol, 6) => "tcp".into(),
        (Field::Protocol, 17) => "udp".into(),
        (Field::CtState, _) => bits(dialect, CT_STATES, low),
        (Field::SourceType | Field::DestinationType, 0..6) => dialect.word(ADDRESS_TYPES[low as usize]),
        _ => low.to_string(),
    }
}

fn bits(dialect: Dialect, names: &[&str], set: u128) -> String {
    let named: Vec<_> =
        names.iter().enumerate().filter(|(bit, _)| set >> bit & 1 != 0).map(|(_, name)| *name).collect();
    dialect.word(&if named.is_empty() { "none".into() } else { named.join(",") })
}
