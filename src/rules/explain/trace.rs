//! What the kernel reports of one packet.

use std::io;
use std::time::{Duration, Instant};

use super::packet::{Link, Packet};
use super::path::{Path, Progress, Syn};
use super::walk::Culprit;
use super::{Findings, judge, predict};
use crate::kernel::netfilter::nft::TableId;
use crate::kernel::netfilter::nft::trace::{Event, Seen, Tracer, WITNESSES};
use crate::kernel::netfilter::rule::Action;
use crate::kernel::netfilter::xtables::Kind;
use crate::kernel::netfilter::{Family, Hook};
use crate::rules::Need;
use crate::rules::store::{Store, Table};

/// A trace under way. Dropping it removes its table.
pub struct Trace {
    syn: Syn,
    tracer: Option<Tracer>,
}

/// The events of one packet, boiled down.
pub struct Journey {
    syn: Syn,
    /// The packet as it entered the last chain that a hook called, with its mark. None: it was never seen.
    seen: Option<(Seen, u32)>,
    /// The kernel gives the packet a new id when its addresses change.
    id: u32,
    base: Option<(TableId, String)>,
    /// The last of our own chains that it passed.
    witness: (Hook, usize),
    /// It has left the node's IP layer. A bridge, or the rules for a tunnel's packets, can still stop it.
    through: Option<Hook>,
    stop: Option<Event>,
}

impl Trace {
    pub(in crate::rules) fn start(store: &mut Store, syn: Syn) -> Self {
        let tracer = Tracer::start(syn.source, syn.destination)
            .inspect_err(|error| tracing::debug!("cannot trace, so the rules will be walked: {error}"))
            .ok();
        store.own_commits = store.own_commits.wrapping_add(tracer.is_some().into());
        Self { syn, tracer }
    }

    pub(in crate::rules) fn follow(self, patience: Duration) -> Journey {
        let mut journey =
            Journey { syn: self.syn, seen: None, id: 0, base: None, witness: (Hook::Prerouting, 0), through: None, stop: None };
        let (Some(mut tracer), deadline) = (self.tracer, Instant::now() + patience) else { return journey };
        // Events of somebody else's trace may keep coming.
        for _ in 0..100_000 {
            match tracer.receive(if journey.through.is_some() { Instant::now() } else { deadline }) {
                Ok(Some(events)) => events.into_iter().for_each(|event| journey.add(tracer.witness(&event), event)),
                Ok(None) => return journey,
                Err(_) => break,
            }
            if journey.is_dropped() {
                return journey;
            }
        }
        // With events missing, what is left would mislead.
        Journey { seen: None, ..journey }
    }
}

impl Journey {
    fn is_dropped(&self) -> bool {
        self.stop.as_ref().is_some_and(|event| event.verdict == Action::Drop)
    }

    fn add(&mut self, witness: Option<(Hook, usize)>, event: Event) {
        let ours = match (event.packet, self.seen) {
            (Some(packet), None) => {
                (packet.source_port, packet.destination) == (self.syn.source.port(), self.syn.destination)
            }
            (Some(packet), Some((seen, _))) => packet.sequence == seen.sequence,
            (None, seen) => seen.is_some() && event.id == self.id,
        };
        if !ours || self.is_dropped() {
            return;
        }
        if let Some(packet) = event.packet {
            (self.seen, self.id) = (Some((packet, event.mark)), event.id);
            self.base = Some((event.table.clone(), event.chain.clone()));
        }
        if let Some((hook, index)) = witness {
            self.witness = (hook, index);
            if matches!(hook, Hook::Input | Hook::Postrouting) && index + 1 == WITNESSES.len() {
                self.through.get_or_insert(hook);
            }
        }
        self.stop = Some(event).filter(|event| matches!(event.verdict, Action::Drop | Action::Queue));
    }

    pub(in crate::rules) fn explain(self, store: &mut Store) -> io::Result<Path> {
        let Some((seen, mark)) = self.seen else { return predict(store, self.syn) };
        let (hook, index) = self.witness;
        let reached = Progress { hook, passed: index + 1 == WITNESSES.len() };
        let progress = Some(self.through.map_or(reached, |hook| Progress { hook, passed: true }));
        let backend = Some(seen.destination).filter(|destination| *destination != self.syn.destination);

        let mut packet = Packet::new(store, &self.syn)?;
        (packet.mark, packet.outgoing, packet.routed) = (mark, Link::find(store, seen.out), true);
        if let Some(backend) = backend {
            packet.translate(store, backend)?;
        }
        let findings = match &self.stop {
            Some(event) => self.in_nftables(store, event, &packet)?,
            None if reached.passed => None,
            None => self.in_legacy(store, &packet)?,
        };
        let stop = findings.map(|findings| findings.describe(store)).transpose()?;
        Ok(Path { stop, backend, progress })
    }

    /// The trace names the rule. A walk through the same chains adds what else could have happened.
    fn in_nftables(&self, store: &mut Store, event: &Event, packet: &Packet) -> io::Result<Option<Findings>> {
        let (id, family) = (&event.table, packet.family());
        let rule = match event.rule {
            Some(handle) => match store.nft.rule(id, &event.chain, family, handle)? {
                // Deleted since, so it stops nothing now.
                None => return Ok(None),
                rule => rule,
            },
            None => None,
        };
        let table = Table::Nft(id.clone(), family);
        let mut bases = Vec::new();
        if let Some((_, name)) = self.base.as_ref().filter(|(base, _)| base == id) {
            bases.extend(store.nft.chain(id, name)?.and_then(|chain| Some((table.clone(), chain.name, chain.base?))));
        }
        let hook = bases.first().map_or(self.witness.0, |(_, _, base)| base.hook);
        let mut notes = judge(store, &self.syn, packet, &bases)?.notes;
        notes.unsure = false;
        let rejects = rule.as_ref().is_some_and(|rule| rule.action == Action::Reject);
        let action = if rejects { Action::Reject } else { event.verdict.clone() };
        Ok(Some(Findings { culprit: Culprit { table, chain: event.chain.clone(), rule, action }, hook, notes }))
    }

    /// The packet vanished between two of our chains with no word from nftables.
    fn in_legacy(&self, store: &mut Store, packet: &Packet) -> io::Result<Option<Findings>> {
        let ((hook, index), family) = (self.witness, Family::of(self.syn.destination.ip()));
        let between = WITNESSES[index.min(WITNESSES.len() - 2)]..WITNESSES[(index + 1).min(WITNESSES.len() - 1)];
        let kinds: Vec<_> = Kind::ALL.into_iter().filter(|kind| between.contains(&kind.priority(hook))).collect();
        if let ([kind], 2) = (&kinds[..], between.end.abs_diff(between.start)) {
            store.legacy.proven(family, *kind);
        }
        store.refresh(family, &kinds, Need::Urgent)?;
        let mut bases = store.legacy_bases(family);
        bases.retain(|(_, _, base)| base.hook == hook && between.contains(&base.priority) && !base.nat);
        let mut outcome = judge(store, &self.syn, packet, &bases)?;
        if outcome.culprit.is_none() {
            outcome.notes.unsure = true;
            outcome.culprit = outcome.notes.suspect.take().map(|culprit| (culprit, hook));
        }
        Ok(outcome.findings())
    }
}
