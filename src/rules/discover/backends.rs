//! Follows a Service's chains to its backends, as traffic from outside would.

use std::hash::{BuildHasher, Hash, RandomState};
use std::io;
use std::net::SocketAddr;
use std::sync::LazyLock;

use super::snapshot::Backends;
use crate::kernel::netfilter::Family;
use crate::kernel::netfilter::rule::{Action, Field, Match, Rule};
use crate::rules::store::{Presence, Store, Table};

const MOST_BACKENDS: usize = 64;
/// One for each backend, and those that lead there.
const MOST_CHAINS: usize = MOST_BACKENDS + 8;

pub fn follow(store: &mut Store, family: Family, table: &Table, entry: &str) -> io::Result<Backends> {
    let (mut found, mut addresses) = (Backends::default(), Vec::new());
    let mut chains = vec![entry.to_owned()];
    for index in 0..MOST_CHAINS {
        let Some(chain) = chains.get(index).cloned() else { break };
        let (mut actions, mut empty) = (Vec::new(), true);
        // That chain holds `loadBalancerSourceRanges`.
        let is_firewall = chain.starts_with("KUBE-FW-");
        let read = |rule: Rule| {
            empty = false;
            // Only under policy Local does the node's own traffic take another way.
            found.local |= !is_firewall && rule.tests().any(|test| test.field == Field::SourceType);
            // `-m recent` under iptables, and a set of sources for each backend under nftables.
            found.sticky |= rule.matches.iter().any(|found| match found {
                Match::Set { name, .. } => name.starts_with("affinity-"),
                found => matches!(found, Match::Sender(_)),
            });
            if is_firewall || !picks_sources(&rule) {
                actions.push(rule.action);
            }
        };
        store.rules(table, &chain, |_| true, read)?;
        if empty && store.presence(table, &chain)? == (Presence::Empty { used: true }) {
            found.flushed = Some(super::emptied(table, &chain));
        }
        let mut next = Vec::new();
        while let Some(action) = actions.pop() {
            match action {
                Action::Map { name, .. } => store.elements(table, &name, |element| actions.push(element.verdict))?,
                Action::DnatMap(name) => {
                    store.elements(table, &name, |element| addresses.extend(mapped_backend(family, &element.value)))?;
                }
                Action::Dnat(address) => addresses.push(address),
                Action::Jump(to) | Action::Goto(to) if !marks(&to) && !chains.contains(&to) => next.push(to),
                _ => {}
            }
        }
        chains.extend(sample(next));
    }
    Ok(Backends { addresses: sample(addresses), ..found })
}

/// At most `MOST_BACKENDS`, sorted. The choice is by a hash with this process's own key, so that it differs from node
/// to node, and changes little when the list does.
pub fn sample<T: Hash + Ord>(mut all: Vec<T>) -> Vec<T> {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    all.sort_by_cached_key(|item| KEY.hash_one(item));
    all.dedup();
    all.truncate(MOST_BACKENDS);
    all.shrink_to_fit();
    all.sort_unstable();
    all
}

/// An address and a port, side by side.
pub fn mapped_backend(family: Family, value: &[u8]) -> Option<SocketAddr> {
    let port = value.get(family.width()..).and_then(<[u8]>::first_chunk).map_or(0, |port| u16::from_be_bytes(*port));
    Some(SocketAddr::new(family.read(value)?, port))
}

fn picks_sources(rule: &Rule) -> bool {
    rule.matches.iter().any(|found| match found {
        Match::Test(test) => matches!(test.field, Field::Source(_) | Field::SourceType),
        Match::Set { fields, .. } => matches!(fields[..], [Field::Source(_)]),
        _ => false,
    })
}

fn marks(chain: &str) -> bool {
    chain.starts_with("KUBE-MARK-") || chain == "mark-for-masquerade"
}
