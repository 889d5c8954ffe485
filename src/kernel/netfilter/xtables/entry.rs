//! One `ipt_entry` or `ip6t_entry` of a legacy table.

use std::borrow::Cow;

use super::Extension;
use crate::kernel::netfilter::Family;
use crate::kernel::netfilter::bytes::{Bytes, number};
use crate::kernel::netfilter::rule::{Action, Field, Match, Rule, Test};

/// Size, name and revision, before the data of a match or target.
const EXTENSION_HEADER: usize = 32;

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    family: Family,
    pub(super) bytes: &'a [u8],
    matches: &'a [u8],
    target: &'a [u8],
}

impl<'a> Entry<'a> {
    /// The entry that `blob` starts with, if all of it is there.
    pub(super) fn first(family: Family, blob: &'a [u8]) -> Option<Self> {
        let (offsets, header) = family.pick((88, 112), (140, 168));
        let bytes = blob.get(..blob.ne16(offsets + 2)?.into())?;
        let target_at = blob.ne16(offsets)?.into();
        let target = bytes.get(target_at..).filter(|target| target.len() >= EXTENSION_HEADER)?;
        Some(Self { family, bytes, matches: bytes.get(header..target_at)?, target })
    }

    /// The name of the chain that this entry heads. It is no rule then.
    pub(super) fn heads(&self) -> Option<Cow<'a, str>> {
        self.target[2..].starts_with(b"ERROR\0").then(|| self.target[EXTENSION_HEADER..].text())
    }

    /// That of a standard target: negative for a verdict, else the offset to jump to.
    fn verdict(&self) -> Option<i32> {
        self.target.ne32(EXTENSION_HEADER).filter(|_| self.target[2] == 0).map(|verdict| verdict as i32)
    }

    pub(super) fn drops(&self) -> bool {
        self.verdict() == Some(-1)
    }

    pub fn names_source(&self) -> bool {
        self.bytes[2 * self.family.width()] != 0
    }

    pub fn comment(&self) -> Option<Cow<'a, str>> {
        self.matches().find(|found| found[2..].starts_with(b"comment\0")).map(|found| found[EXTENSION_HEADER..].text())
    }

    fn matches(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut rest = self.matches;
        std::iter::from_fn(move || {
            let size = usize::from(rest.ne16(0)?);
            let (found, after) = rest.split_at_checked(size).filter(|_| size >= EXTENSION_HEADER)?;
            rest = after;
            Some(found)
        })
    }

    /// `chain_at` names the chain whose first rule is at an offset.
    pub(super) fn rule(&self, chain_at: impl FnOnce(u32) -> Option<String>) -> Rule {
        let mut rule = Rule::default();
        let goto = self.header(&mut rule);
        for found in self.matches() {
            with_extension(found, |extension| extension.add_match(self.family, &mut rule));
        }
        match self.verdict() {
            None => with_extension(self.target, |extension| extension.add_target(self.family, &mut rule)),
            Some(-1) => rule.action = Action::Drop,
            Some(-2) => rule.action = Action::Accept,
            Some(-4) => rule.action = Action::Queue,
            Some(..0) => rule.action = Action::Return,
            // A rule with no target "jumps" to the next one, where no chain starts.
            Some(offset) => {
                let jump = if goto { Action::Goto } else { Action::Jump };
                rule.action = chain_at(offset as u32).map(jump).unwrap_or_default();
            }
        }
        rule.matches.shrink_to_fit();
        rule
    }

    /// Adds the tests of `ipt_ip` or `ip6t_ip6`, and tells whether the rule is a goto.
    fn header(&self, rule: &mut Rule) -> bool {
        let (family, width) = (self.family, self.family.width());
        let (links, protocol) = (4 * width, 4 * width + 64);
        let flags_at = protocol + family.pick(2, 3);
        let (flags, negated) = (self.bytes[flags_at], self.bytes[flags_at + 1]);
        for (field, value, mask, bit) in [
            (Field::Source(family), 0, 2 * width, 0x08),
            (Field::Destination(family), width, 3 * width, 0x10),
            (Field::InName, links, links + 32, 0x01),
            (Field::OutName, links + 16, links + 48, 0x02),
        ] {
            let read = |at: usize| number(&self.bytes[at..at + field.width()]);
            let (mask, negated) = (read(mask), negated & bit != 0);
            if mask != 0 || negated {
                rule.matches.push(Match::Test(Test::masked(field, mask, read(value) & mask, negated)));
            }
        }
        if let Some(protocol @ 1..) = self.bytes.ne16(protocol) {
            rule.matches.push(Match::Test(Test::masked(Field::Protocol, 0xff, protocol.into(), negated & 0x40 != 0)));
        }
        if family == Family::V4 && flags & 1 != 0 && negated & 0x20 == 0 {
            rule.matches.push(Match::Unknown("-f".into()));
        }
        flags & family.pick(2, 4) != 0
    }
}

fn with_extension(bytes: &[u8], take: impl FnOnce(Extension)) {
    let (header, data) = bytes.split_at(EXTENSION_HEADER);
    take(Extension { name: &header[2..31].text(), revision: header[31], data });
}
