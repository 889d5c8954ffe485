//! Follows a Service's chains to its backends, as traffic from outside would.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;

use super::survey::Backends;
use crate::kernel::netfilter::Family;
use crate::kernel::netfilter::rule::{Action, Field, Match, Rule};
use crate::rules::store::{Presence, Store, Table};

pub const MOST_BACKENDS: usize = 64;
/// One for each backend, and those that lead there.
const MOST_CHAINS: usize = MOST_BACKENDS + 8;

pub fn follow(store: &mut Store, family: Family, table: &Table, entry: &str) -> io::Result<Backends> {
    let (mut found, mut addresses) = (Backends::default(), BTreeSet::new());
    let mut chains = vec![entry.to_owned()];
    for index in 0..MOST_CHAINS {
        let Some(chain) = chains.get(index).cloned() else { break };
        let rules = store.chain(table, &chain)?;
        if rules.is_empty() && store.presence(table, &chain)? == (Presence::Empty { used: true }) {
            found.flushed = Some(super::emptied(table, &chain));
        }
        let mut actions = Vec::new();
        for rule in rules {
            // Only under policy Local does the node's own traffic take another way.
            found.local |= rule.tests().any(|test| test.field == Field::SourceType) && !chain.starts_with("KUBE-FW-");
            if picks_sources(&rule) && !chain.starts_with("KUBE-FW-") {
                continue;
            }
            match rule.action {
                Action::Map { name, .. } => {
                    actions.extend(store.some_elements(table, &name, MOST_BACKENDS)?.into_iter().map(|e| e.verdict));
                }
                Action::DnatMap(name) => {
                    let elements = store.some_elements(table, &name, MOST_BACKENDS)?;
                    addresses.extend(elements.iter().filter_map(|element| mapped_backend(family, &element.value)));
                }
                action => actions.push(action),
            }
        }
        for action in actions {
            match action {
                Action::Dnat(address) => drop(addresses.insert(address)),
                Action::Jump(next) | Action::Goto(next) if !marks(&next) && !chains.contains(&next) => {
                    chains.push(next)
                }
                _ => {}
            }
        }
    }
    found.addresses = addresses.into_iter().take(MOST_BACKENDS).collect();
    Ok(found)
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
