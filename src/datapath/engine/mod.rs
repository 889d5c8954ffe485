//! What to probe when. Examinations run side by side, so a port that times out delays no other.

mod discovered;
mod nodeports;
mod own_ports;
mod report;
mod side_jobs;

use std::collections::btree_map::{BTreeMap, Entry};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{LocalBoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

use self::discovered::Discovered;
use super::examine::{Finding, Record, Subject, examine};
use super::node::Node;
use super::{Inputs, Memory, Report};
use crate::kernel::net::Events;
use crate::rules::{Changes, Need, Rules};
use crate::worker::Worker;

const TICK: Duration = Duration::from_secs(1);
/// Changes come in bunches: wait for the rest, and on a busy node look no more often than this.
const SETTLE: Duration = Duration::from_millis(10);
const BETWEEN_LOOKS: Duration = Duration::from_millis(400);
/// How often our own ports and the device are looked at without a reason, and how often with one.
const SLOW: Duration = Duration::from_secs(10);
const OWN_PORTS_AFTER_CHANGE: Duration = Duration::from_secs(2);

struct Engine<'a> {
    node: &'a Node,
    slots: BTreeMap<Subject, Slot>,
    jobs: FuturesUnordered<LocalBoxFuture<'a, Done>>,
    discovered: Discovered,
    side_jobs: side_jobs::Running,
    /// When to act on the changes that have come.
    look_at: Option<Instant>,
    looked: Instant,
    routing_changed: bool,
    oriented: Instant,
    took: Duration,
    /// The refresh that is under way, and the subjects that it still waits for.
    refreshing: (u64, Vec<Subject>),
    refreshed: u64,
}

struct Slot {
    /// None while it is being examined.
    record: Option<Record>,
    finding: Option<Finding>,
    started: Option<Instant>,
    /// The node's count of changes at that time.
    changes: u64,
}

enum Done {
    Examined(Subject, Record, Option<Box<Finding>>),
    Surveyed,
    ProofSought,
    Scouted(Option<u16>),
}

pub async fn run(
    mut inputs: watch::Receiver<Inputs>,
    memory: Memory,
    rules: Worker<Rules>,
    reports: watch::Sender<Option<Arc<Report>>>,
) -> io::Result<()> {
    let node = Node::new(inputs.borrow_and_update().clone(), memory, rules)?;
    // Without events, faults are found a tick later.
    let events = Events::open(&node.net).ok();
    let mut changes = node.rules.run(|rules| rules.changes()).await.ok();
    node.reorient();
    node.survey(Need::Urgent).await;

    let mut engine = Engine::new(&node);
    let mut publisher = report::Publisher::new(reports);
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let mut heartbeat = false;
        tokio::select! {
            changed = inputs.changed() => match changed {
                Ok(()) => engine.take(inputs.borrow_and_update().clone()),
                Err(_) => return Ok(()),
            },
            Some(done) = engine.jobs.next() => engine.finish(done),
            _ = ticks.tick() => {
                engine.tick();
                heartbeat = true;
            }
            Some(()) = OptionFuture::from(events.as_ref().map(Events::next)) => {
                engine.routing_changed = true;
                engine.notice();
                continue;
            }
            Some(()) = OptionFuture::from(changes.as_mut().map(Changes::next)) => {
                engine.notice();
                continue;
            }
            () = sleep_until(engine.look_at.unwrap_or(engine.looked)), if engine.look_at.is_some() => engine.look(),
            () = node.alarm.notified() => engine.sweep(),
        }
        engine.refresh();
        engine.settle_nodeports();
        publisher.offer(&mut engine, heartbeat);
    }
}

impl<'a> Engine<'a> {
    fn new(node: &'a Node) -> Self {
        let now = Instant::now();
        let mut engine = Self {
            node,
            slots: BTreeMap::new(),
            jobs: FuturesUnordered::new(),
            discovered: Discovered::default(),
            side_jobs: side_jobs::Running::default(),
            look_at: None,
            looked: now,
            routing_changed: false,
            oriented: now,
            took: Duration::ZERO,
            refreshing: (0, Vec::new()),
            refreshed: 0,
        };
        engine.choose_subjects();
        engine
    }

    fn take(&mut self, inputs: Inputs) {
        let old = std::mem::replace(&mut self.node.view.borrow_mut().inputs, inputs.clone());
        // The order of the checkers shifts with every few checks, and is not worth a look.
        let same_checkers = old.checkers.len() == inputs.checkers.len()
            && old.checkers.iter().all(|checker| inputs.checkers.contains(checker));
        if !same_checkers || old.outside_probe != inputs.outside_probe {
            self.routing_changed = true;
            self.notice();
        }
        if old.outside_probe != inputs.outside_probe {
            self.node.reorient();
        }
        if old.own_ports != inputs.own_ports {
            self.start_survey();
        }
        self.choose_subjects();
    }

    fn refresh(&mut self) {
        let asked = self.node.view.borrow().inputs.refresh;
        if asked != self.refreshing.0 {
            self.refreshing = (asked, self.slots.keys().copied().filter(|subject| self.matters(*subject)).collect());
            let stale = self.slots.iter_mut().filter(|(subject, _)| self.refreshing.1.contains(subject));
            stale.for_each(|(_, slot)| slot.started = None);
            self.routing_changed = true;
            self.notice();
            self.look();
            self.sweep();
        }
        let waits = |slot: &Slot| slot.started.is_none() || slot.record.is_none() || slot.finding.is_none();
        self.refreshing.1.retain(|subject| self.slots.get(subject).is_some_and(waits));
        if self.refreshing.1.is_empty() {
            self.refreshed = asked;
        }
    }

    fn notice(&mut self) {
        self.node.changes.set(self.node.changes.get() + 1);
        self.look_at.get_or_insert((Instant::now() + SETTLE).max(self.looked + BETWEEN_LOOKS));
    }

    /// After a change: everything that the verdict rests on.
    fn look(&mut self) {
        (self.look_at, self.looked) = (None, Instant::now());
        if std::mem::take(&mut self.routing_changed) {
            self.reorient();
        }
        self.start_gating();
        self.start_discovered_after_change();
        self.start_own_ports();
        self.start_survey();
    }

    fn tick(&mut self) {
        if self.oriented.elapsed() > SLOW {
            self.reorient();
        }
        self.start_gating();
        self.start_discovered_in_turn();
        self.start_own_ports();
        self.start_survey();
        self.seek_proof();
    }

    fn reorient(&mut self) {
        self.oriented = Instant::now();
        self.node.reorient();
    }

    /// Makes the slots match the inputs and the survey, and starts on the new ones.
    fn choose_subjects(&mut self) {
        let mut wanted = self.choose_discovered();
        let inputs = self.node.view.borrow().inputs.clone();
        wanted.extend(inputs.ports.iter().copied().map(Subject::Configured));
        wanted.extend(inputs.own_ports.iter().copied().filter(own_ports::faces_outside).map(Subject::Own));
        // One that is being examined goes when it is back.
        self.slots.retain(|subject, slot| wanted.contains(subject) || slot.record.is_none());
        for subject in wanted {
            if let Entry::Vacant(vacant) = self.slots.entry(subject) {
                vacant.insert(Slot { record: Some(Record::default()), finding: None, started: None, changes: 0 });
                self.start(subject);
            }
        }
    }

    fn start_gating(&mut self) {
        let gating: Vec<_> = self.slots.keys().copied().filter(|subject| self.gates_alone(*subject)).collect();
        gating.into_iter().for_each(|subject| self.start(subject));
    }

    fn start_own_ports(&mut self) {
        let changes = self.node.changes.get();
        let due = |slot: &Slot| {
            let pause = if slot.changes == changes { SLOW } else { OWN_PORTS_AFTER_CHANGE };
            slot.finding.is_none() || slot.started.is_none_or(|started| started.elapsed() >= pause)
        };
        let own = self.slots.iter().filter(|(subject, slot)| matches!(subject, Subject::Own(_)) && due(slot));
        own.map(|(subject, _)| *subject).collect::<Vec<_>>().into_iter().for_each(|subject| self.start(subject));
    }

    fn start(&mut self, subject: Subject) {
        let (node, matters) = (self.node, self.matters(subject));
        let Some(slot) = self.slots.get_mut(&subject) else { return };
        // A tick that falls just after a change has nothing to add, but the reverse is not so.
        if slot.changes == node.changes.get() && slot.started.is_some_and(|started| started.elapsed() < 10 * SETTLE) {
            return;
        }
        let Some(mut record) = slot.record.take() else { return };
        (slot.started, slot.changes) = (Some(Instant::now()), node.changes.get());
        let before = slot.finding.clone().filter(|_| matches!(subject, Subject::Own(_)));
        let job = async move {
            let finding = match subject {
                Subject::Own(bound) => own_ports::check(node, bound, &mut record, before).await,
                _ => examine(node, subject, matters, &mut record).await,
            };
            Done::Examined(subject, record, finding.map(Box::new))
        };
        self.jobs.push(job.boxed_local());
    }

    fn finish(&mut self, done: Done) {
        match done {
            Done::Examined(subject, record, finding) => self.examined(subject, record, finding.map(|found| *found)),
            Done::Surveyed => self.surveyed(),
            Done::ProofSought => self.side_jobs.proof = false,
            Done::Scouted(found) => self.scouted(found),
        }
    }

    fn examined(&mut self, subject: Subject, record: Record, finding: Option<Finding>) {
        let gates = self.gates_alone(subject) || (self.matters(subject) && !matches!(subject, Subject::Own(_)));
        let Some(slot) = self.slots.get_mut(&subject) else { return };
        slot.record = Some(record);
        if gates {
            self.took = slot.started.map(|started| started.elapsed()).unwrap_or_default();
        }
        let works = finding.as_ref().is_some_and(|finding| finding.state.observation.passed());
        // A change that came meanwhile may be the repair. Its look found this port busy.
        let missed = gates && !works && slot.changes != self.node.changes.get();
        if finding.is_some() && finding != slot.finding {
            slot.finding = finding;
            self.discovered.touch();
            // The examination may have learnt that the Service was deleted.
            self.choose_subjects();
            self.note_working_node_ports();
        }
        if missed {
            self.look_at.get_or_insert(self.looked + BETWEEN_LOOKS);
        }
    }
}
