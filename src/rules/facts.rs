//! The parts of the rules that should be the same after every boot.

use std::collections::BTreeMap;
use std::io;

use super::explain::{render, stops};
use super::store::{Presence, Store, push_at_most};
use super::{Family, Hook, Mode, Need, names};
use crate::kernel::netfilter::xtables::Kind;

const MOST_CHAINS: usize = 256;
const MOST_RULES: usize = 8;

pub fn gather(store: &mut Store, mode: Option<Mode>) -> io::Result<BTreeMap<String, String>> {
    let mut facts = BTreeMap::new();
    facts.extend(mode.map(|mode| ("proxy mode".into(), mode.to_string())));
    let backends = Vec::from_iter(iptables_backends(store)?.into_keys()).join(" and ");
    facts.extend((!backends.is_empty()).then(|| ("iptables backend".into(), backends)));

    for family in Family::ALL {
        let mut chains = Vec::new();
        for (table, chain, base) in
            store.bases(family, &Kind::ALL, Need::Urgent)?.into_iter().filter(|(_, _, base)| !base.nat)
        {
            // Chains that accept come and go with their first and last rule, so only the others are listed.
            if base.drops {
                facts.insert(format!("policy of {}", table.place(&chain)), "DROP".into());
            }
            chains.push((table, chain));
        }
        for index in 0..MOST_CHAINS {
            let Some((table, chain)) = chains.get(index).cloned() else { break };
            if names::churns(table.name(), &chain) {
                continue;
            }
            let mut stopping = Vec::new();
            for rule in store.chain(&table, &chain)? {
                let known = |next: &str| chains.iter().any(|(t, c)| c == next && t.place(c) == table.place(next));
                if let Some(next) = rule.action.chain().filter(|next| !names::churns("", next) && !known(next)) {
                    push_at_most(MOST_CHAINS, &mut chains, (table.clone(), next.into()));
                } else if stops(&rule.action) && stopping.len() < MOST_RULES {
                    stopping.push(render::rule(store, &table, &rule)?);
                }
            }
            if !stopping.is_empty() {
                facts.insert(format!("drops in {}", table.place(&chain)), stopping.join("; "));
            }
        }
    }
    Ok(facts)
}

pub fn iptables_backends(store: &mut Store) -> io::Result<BTreeMap<&'static str, String>> {
    store.generation()?;
    let mut used = BTreeMap::new();
    for family in Family::ALL {
        store.refresh(family, &Kind::ALL, Need::Routine)?;
        for table in Vec::from_iter(Kind::ALL.into_iter().flat_map(|kind| store.iptables(family, kind))) {
            for chain in Hook::INET.map(|hook| hook.name().to_uppercase()) {
                let backend = table.backend();
                if !used.contains_key(backend)
                    && (store.presence(&table, &chain)? == Presence::Filled || store.drops(&table, &chain)?)
                {
                    used.insert(backend, table.place(&chain));
                }
            }
        }
    }
    Ok(used)
}
