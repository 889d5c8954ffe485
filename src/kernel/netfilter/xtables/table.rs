//! A legacy table in memory. The kernel's form is nine tenths zeros, so rules are kept packed and parsed on demand.

use std::ops::Range;

use super::{Entry, Info, Kind};
use crate::kernel::netfilter::rule::{Base, Rule};
use crate::kernel::netfilter::{Family, Hook};

/// Whether a rule of the named chain is worth keeping.
pub type Keep = fn(&str, &Entry) -> bool;

#[derive(PartialEq, Eq)]
pub struct Table {
    pub family: Family,
    pub kind: Kind,
    pub info: Info,
    pub bases: Vec<(String, Base)>,
    /// In the order of the blob.
    chains: Vec<Chain>,
    names: String,
    packed: Vec<u8>,
    /// Where the last rule that was read starts in `packed`: that of a chain is its policy or return.
    last_rule: usize,
    offset: u32,
}

#[derive(PartialEq, Eq)]
struct Chain {
    /// Of its first rule in the blob, which is what jumps name.
    offset: u32,
    name: Range<u32>,
    rules: Range<u32>,
}

impl Table {
    pub(super) fn new(family: Family, kind: Kind, info: Info) -> Self {
        let (bases, chains, names, packed) = Default::default();
        Self { family, kind, info, bases, chains, names, packed, last_rule: 0, offset: 0 }
    }

    /// Takes the whole entries that the next piece of the blob starts with, and says how many bytes they were.
    pub(super) fn feed(&mut self, piece: &[u8], keep: Keep) -> usize {
        let mut taken = 0;
        while let Some(entry) = Entry::first(self.family, &piece[taken..]) {
            self.add(&entry, keep);
            taken += entry.bytes.len();
        }
        taken
    }

    pub(super) fn is_whole(&self) -> bool {
        self.offset == self.info.size
    }

    fn add(&mut self, entry: &Entry, keep: Keep) {
        let at = self.offset;
        self.offset = at.saturating_add(entry.bytes.len() as u32);
        if let Some(name) = entry.heads() {
            return self.start_chain(&name, self.offset);
        }
        let info = self.info;
        for (hook, span) in info.hooks() {
            if span.start == at {
                self.start_chain(&hook.name().to_uppercase(), at);
            }
            if span.end == at {
                self.add_base(hook, entry.drops());
            }
        }
        let Some(chain) = self.chains.last_mut() else { return };
        // A chain's last entry is not one of its rules, so each entry only confirms those before it.
        chain.rules.end = self.packed.len() as u32;
        self.last_rule = self.packed.len();
        if keep(&self.names[span(&chain.name)], entry) {
            pack(entry.bytes, entry.counters(), &mut self.packed);
        }
    }

    fn add_base(&mut self, hook: Hook, drops: bool) {
        let base = Base { hook, priority: self.kind.priority(hook), drops, nat: self.kind == Kind::Nat, links: vec![] };
        self.bases.push((hook.name().to_uppercase(), base));
    }

    fn start_chain(&mut self, name: &str, offset: u32) {
        self.packed.truncate(self.last_rule);
        let (name_at, rules_at) = (self.names.len() as u32, self.packed.len() as u32);
        self.names.push_str(name);
        self.chains.push(Chain { offset, name: name_at..self.names.len() as u32, rules: rules_at..rules_at });
    }

    pub fn chains(&self) -> impl Iterator<Item = &str> {
        self.chains.iter().map(|chain| &self.names[span(&chain.name)])
    }

    pub fn rules(&self, chain: &str) -> impl Iterator<Item = Rule> + use<'_> {
        let chain = self.chains().position(|name| name == chain).map(|index| &self.chains[index]);
        let mut packed = chain.and_then(|chain| self.packed.get(span(&chain.rules))).unwrap_or_default();
        let mut bytes = Vec::new();
        std::iter::from_fn(move || {
            unpack(&mut packed, &mut bytes)?;
            Some(Entry::first(self.family, &bytes)?.rule(|offset| self.chain_at(offset)))
        })
    }

    fn chain_at(&self, offset: u32) -> Option<String> {
        let index = self.chains.binary_search_by_key(&offset, |chain| chain.offset).ok()?;
        Some(self.names[span(&self.chains[index].name)].into())
    }
}

fn span(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

/// Writes the length, then for each 64 bytes a map of the words that are not zero, and for each such word a map of the
/// bytes that are not, and those bytes.
fn pack(bytes: &[u8], left_out: Range<usize>, packed: &mut Vec<u8>) {
    packed.extend_from_slice(&(bytes.len() as u16).to_ne_bytes());
    for (number, block) in bytes.as_chunks::<8>().0.chunks(8).enumerate() {
        let words_at = packed.len();
        packed.push(0);
        for (index, word) in block.iter().enumerate() {
            if u64::from_ne_bytes(*word) == 0 || left_out.contains(&(64 * number + 8 * index)) {
                continue;
            }
            let bytes_at = packed.len();
            packed[words_at] |= 1 << index;
            packed.push(0);
            for (index, byte) in word.iter().enumerate().filter(|(_, byte)| **byte != 0) {
                packed[bytes_at] |= 1 << index;
                packed.push(*byte);
            }
        }
    }
}

fn unpack(packed: &mut &[u8], bytes: &mut Vec<u8>) -> Option<()> {
    let mut next = || packed.split_off_first().copied();
    let set_in = |map: u8| (0..8).filter(move |index| map >> index & 1 != 0);
    bytes.clear();
    bytes.resize(u16::from_ne_bytes([next()?, next()?]).into(), 0);
    for block in bytes.as_chunks_mut::<8>().0.chunks_mut(8) {
        for word in set_in(next()?) {
            for byte in set_in(next()?) {
                block.get_mut(word)?[byte] = next()?;
            }
        }
    }
    Some(())
}
