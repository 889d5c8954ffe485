//! The rules of a legacy table, parsed out of the kernel's form, which is nine tenths zeros.

use std::collections::BTreeMap;

use super::{Entry, Info, Kind};
use crate::kernel::netfilter::Family;
use crate::kernel::netfilter::rule::{Base, Rule};

/// What to leave out of a table.
#[derive(Clone, Copy)]
pub struct Filter {
    /// Whether a rule of the named chain is kept.
    pub keeps: fn(&str, &Entry) -> bool,
    /// Whether a chain is kept only if a kept rule leads to it.
    pub on_demand: fn(&str) -> bool,
}

#[derive(PartialEq, Eq)]
pub struct Table {
    pub family: Family,
    pub kind: Kind,
    pub info: Info,
    pub bases: Vec<(String, Base)>,
    pub chains: BTreeMap<String, Box<[Rule]>>,
}

impl Filter {
    pub const NONE: Self = Self { keeps: |_, _| true, on_demand: |_| false };
}

impl Table {
    /// None: the blob is malformed.
    pub(super) fn parse(family: Family, kind: Kind, info: Info, blob: &[u8], filter: Filter) -> Option<Self> {
        // Each chain's name and entries, by the offset of its first entry, which is what jumps name.
        let mut found = BTreeMap::<usize, (String, Vec<Entry>)>::new();
        let (mut bases, mut offset) = (Vec::new(), 0);
        while offset < blob.len() {
            let entry = Entry::first(family, &blob[offset..])?;
            for (hook, span) in info.hooks() {
                if span.start as usize == offset {
                    found.insert(offset, (hook.name().to_uppercase(), Vec::new()));
                }
                if span.end as usize == offset {
                    let (priority, nat) = (kind.priority(hook), kind == Kind::Nat);
                    let base = Base { hook, priority, drops: entry.drops(), nat, links: Vec::new() };
                    bases.push((hook.name().to_uppercase(), base));
                }
            }
            offset += entry.bytes.len();
            match entry.heads() {
                Some(name) => drop(found.insert(offset, (name.into(), Vec::new()))),
                None => found.last_entry()?.get_mut().1.push(entry),
            }
        }

        let mut chains = BTreeMap::new();
        let mut pending = Vec::from_iter(found.values().filter(|(name, _)| !(filter.on_demand)(name)));
        while let Some((name, entries)) = pending.pop() {
            // A chain's last entry is its policy or its return. The mark at the end of the table has none.
            let Some((_, entries)) = entries.split_last().filter(|_| !chains.contains_key(name)) else { continue };
            let mut chain_at = |offset: u32| {
                let next = found.get(&(offset as usize))?;
                pending.push(next);
                Some(next.0.clone())
            };
            let kept = entries.iter().filter(|entry| (filter.keeps)(name, entry));
            chains.insert(name.clone(), kept.map(|entry| entry.rule(&mut chain_at)).collect());
        }
        Some(Self { family, kind, info, bases, chains })
    }

    pub fn rules(&self, chain: &str) -> &[Rule] {
        self.chains.get(chain).map_or(&[], |rules| rules)
    }
}
