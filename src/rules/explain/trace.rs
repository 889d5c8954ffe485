//! What the kernel reports of one packet.

use std::io;
use std::time::{Duration, Instant};

use super::packet::{Link, Packet, SYN, SYN_ACK};
use super::path::{Path, Progress, Syn};
use super::simulator::Culprit;
use super::{Findings, judge, simulate};
use crate::kernel::netfilter::Hook;
use crate::kernel::netfilter::nft::TableId;
use crate::kernel::netfilter::nft::trace::{Event, Seen, Tracer, WITNESSES};
use crate::kernel::netfilter::rule::Action;
use crate::kernel::netfilter::xtables::Kind;
use crate::rules::Need;
use crate::rules::store::{Store, Table};

/// A trace under way. Dropping it removes its table.
pub struct Trace {
    syn: Syn,
    tracer: Option<Tracer>,
}

/// The events of a SYN and of its answer, boiled down.
pub struct Journey {
    syn: Syn,
    /// None: never seen.
    there: Option<Leg>,
    back: Option<Leg>,
}

struct Leg {
    /// The packet as it entered the last chain that a hook called.
    seen: Seen,
    mark: u32,
    /// The kernel may give the packet a new id when its addresses change.
    id: u32,
    base: (TableId, String),
    /// The last of our own chains that it passed.
    witness: (Hook, usize),
    /// It has left the node's IP layer. A bridge, or the rules for a tunnel's packets, can still stop it.
    through: Option<Hook>,
    stop: Option<Event>,
}

impl Trace {
    pub(in crate::rules) fn start(store: &mut Store, syn: Syn) -> Self {
        let tracer = Tracer::start(syn.source, syn.destination)
            .inspect_err(|error| tracing::debug!("cannot trace, so the packet will be simulated: {error}"))
            .ok();
        store.own_commits = store.own_commits.wrapping_add(tracer.is_some().into());
        Self { syn, tracer }
    }

    pub(in crate::rules) fn follow(self, patience: Duration) -> Journey {
        let mut journey = Journey { syn: self.syn, there: None, back: None };
        let (Some(mut tracer), deadline) = (self.tracer, Instant::now() + patience) else { return journey };
        // Events of somebody else's trace may keep coming.
        for _ in 0..100_000 {
            let answered = journey.back.as_ref().is_some_and(|back| back.through.is_some());
            match tracer.receive(if answered { Instant::now() } else { deadline }) {
                Ok(Some(events)) => events.into_iter().for_each(|event| journey.add(tracer.witness(&event), &event)),
                Ok(None) => return journey,
                Err(_) => break,
            }
            if journey.there.iter().chain(&journey.back).any(Leg::is_dropped) {
                return journey;
            }
        }
        // With events missing, what is left would mislead.
        Journey { there: None, ..journey }
    }
}

impl Journey {
    fn add(&mut self, witness: Option<(Hook, usize)>, event: &Event) {
        if let Some(seen) = event.packet {
            let Syn { source, destination, .. } = self.syn;
            if (seen.source, seen.destination) == (source, destination) && seen.flags & SYN_ACK == SYN {
                self.there.get_or_insert_with(|| Leg::new(seen, event));
            } else if seen.destination == source && seen.flags & SYN_ACK == SYN_ACK {
                self.back.get_or_insert_with(|| Leg::new(seen, event));
            }
        }
        self.there.iter_mut().chain(&mut self.back).for_each(|leg| leg.add(witness, event));
    }

    pub(in crate::rules) fn explain(self, store: &mut Store) -> io::Result<Path> {
        let Some(there) = &self.there else { return simulate(store, self.syn) };
        let backend = Some(there.seen.destination).filter(|destination| *destination != self.syn.destination);
        let last = self.back.as_ref().unwrap_or(there);
        let seen = last.seen;
        let mut packet = Packet::new(store, seen.source, seen.destination, seen.incoming)?;
        (packet.mark, packet.outgoing) = (last.mark, Link::find(store, seen.outgoing));
        (packet.routed, packet.translated, packet.reply) = (true, backend.is_some(), self.back.is_some());
        let findings = match &last.stop {
            Some(event) => last.in_nftables(store, &self.syn, event, &packet)?,
            None if last.progress().passed => None,
            None => last.in_legacy(store, &self.syn, &packet)?,
        };
        Ok(Path {
            stop: findings.map(|findings| findings.describe(store)).transpose()?,
            backend,
            progress: Some(there.progress()),
            replied: self.back.is_some(),
            masqueraded: (there.through == Some(Hook::Postrouting))
                .then(|| there.seen.source.ip() != self.syn.source.ip()),
            ..Path::default()
        })
    }
}

impl Leg {
    fn new(seen: Seen, event: &Event) -> Self {
        let base = (event.table.clone(), event.chain.clone());
        Self { seen, mark: 0, id: event.id, base, witness: (Hook::Prerouting, 0), through: None, stop: None }
    }

    fn is_dropped(&self) -> bool {
        self.stop.as_ref().is_some_and(|event| event.verdict == Action::Drop)
    }

    fn progress(&self) -> Progress {
        let (hook, index) = self.witness;
        let reached = Progress { hook, passed: index + 1 == WITNESSES.len() };
        self.through.map_or(reached, |hook| Progress { hook, passed: true })
    }

    fn add(&mut self, witness: Option<(Hook, usize)>, event: &Event) {
        let same = |seen: Seen| (seen.sequence, seen.flags) == (self.seen.sequence, self.seen.flags);
        if !event.packet.map_or(event.id == self.id, same) || self.is_dropped() {
            return;
        }
        if let Some(seen) = event.packet {
            (self.seen, self.mark, self.id) = (seen, event.mark, event.id);
            self.base = (event.table.clone(), event.chain.clone());
        }
        if let Some((hook, index)) = witness {
            self.witness = (hook, index);
            if matches!(hook, Hook::Input | Hook::Postrouting) && index + 1 == WITNESSES.len() {
                self.through.get_or_insert(hook);
            }
        }
        self.stop = matches!(event.verdict, Action::Drop | Action::Queue).then(|| event.clone());
    }

    /// The trace names the rule. A simulation through the same chains adds what else could have happened.
    fn in_nftables(
        &self,
        store: &mut Store,
        syn: &Syn,
        event: &Event,
        packet: &Packet,
    ) -> io::Result<Option<Findings>> {
        let (id, family) = (&event.table, packet.family());
        let rule = match event.rule {
            Some(handle) => match store.nft.rule(id, &event.chain, family, handle)? {
                // Deleted since, so it stops nothing now.
                None => return Ok(None),
                rule => rule,
            },
            None => None,
        };
        let table = Table::nft(id.clone(), family, &self.base.1);
        let mut bases = Vec::new();
        if self.base.0 == *id {
            bases.extend(
                store.nft.chain(id, &self.base.1)?.and_then(|chain| Some((table.clone(), chain.name, chain.base?))),
            );
        }
        let hook = bases.first().map_or(self.witness.0, |(_, _, base)| base.hook);
        let mut notes = judge(store, syn, packet, &bases)?.notes;
        notes.unsure = false;
        let rejects = rule.as_ref().is_some_and(|rule| rule.action == Action::Reject);
        let action = if rejects { Action::Reject } else { event.verdict.clone() };
        Ok(Some(Findings {
            culprit: Culprit { table, chain: event.chain.clone(), rule, action },
            hook,
            notes,
            packet: packet.clone(),
        }))
    }

    /// The packet vanished between two of our chains with no word from nftables.
    fn in_legacy(&self, store: &mut Store, syn: &Syn, packet: &Packet) -> io::Result<Option<Findings>> {
        let ((hook, index), family) = (self.witness, packet.family());
        let between = WITNESSES[index.min(WITNESSES.len() - 2)]..WITNESSES[(index + 1).min(WITNESSES.len() - 1)];
        let kinds: Vec<_> = Kind::ALL.into_iter().filter(|kind| between.contains(&kind.priority(hook))).collect();
        if let ([kind], 2) = (&kinds[..], between.end.abs_diff(between.start)) {
            store.legacy.proven(family, *kind);
        }
        store.refresh(family, &kinds, Need::Urgent)?;
        let mut bases = store.legacy_bases(family);
        bases.retain(|(_, _, base)| base.hook == hook && between.contains(&base.priority) && !base.nat);
        let mut outcome = judge(store, syn, packet, &bases)?;
        if outcome.culprit.is_none() {
            outcome.notes.unsure = true;
            outcome.culprit = outcome.notes.suspect.take().map(|culprit| (culprit, hook));
        }
        Ok(outcome.findings())
    }
}
