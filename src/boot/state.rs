//! The contents of the state file. Every later release must open what this one writes: see `tests/state/`.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::events::{Event, Events, Kind};
use super::facts::Facts;
use super::history::History;
use super::{Drains, Expiry, Identity, NodeOrders};
use crate::datapath::Memory;
use crate::text::printable;
use crate::time::{Uptime, uptime, wall_clock};

pub(super) const VERSION: u64 = 1;
/// In characters. Longer evidence ends in three dots.
const MAX_EVIDENCE: usize = 600;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastGood {
    pub since: Timestamp,
    pub facts: Facts,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub(super) version: u64,
    pub(super) machine: String,
    /// Components that are expected on this machine.
    pub seen: BTreeSet<String>,
    /// Checks that have passed in the latest boot.
    pub proven: BTreeSet<String>,
    pub ingress_ports: BTreeSet<u16>,
    pub datapath: Memory,
    #[serde(flatten)]
    pub drains: Drains,
    pub mutes: BTreeMap<String, Expiry>,
    pub node_orders: Option<NodeOrders>,
    pub history: History,
    #[serde(default)]
    pub events: Events,
    pub last_good: Option<LastGood>,
}

impl State {
    pub fn new(identity: &Identity) -> Self {
        Self {
            version: VERSION,
            machine: identity.machine.clone(),
            seen: BTreeSet::new(),
            proven: BTreeSet::new(),
            ingress_ports: BTreeSet::new(),
            datapath: Memory::default(),
            drains: Drains::default(),
            mutes: BTreeMap::new(),
            node_orders: None,
            history: History::default(),
            events: Events::default(),
            last_good: None,
        }
    }

    /// The daemon has started, in a new boot or in the same one. `alive` is the last sign of the one before.
    pub fn begin(&mut self, identity: &Identity, alive: Option<Timestamp>, now: Uptime, wall: Timestamp) {
        self.move_transitions_to_events();
        if self.history.begin(identity, alive, now, wall) {
            self.proven.clear();
            self.drains.enter_new_boot(now, wall);
            for expiry in self.mutes.values_mut() {
                *expiry = expiry.in_new_boot(now, wall);
            }
        }
        self.expire(now);
    }

    /// 0.1.0 kept the changes of the verdict with each boot.
    pub fn move_transitions_to_events(&mut self) {
        for boot in &mut self.history.boots {
            boot.transitions.drain(..).for_each(|old| self.events.push(Event { boot: boot.id.clone(), ..old }));
        }
    }

    /// Adds an event that happened at `at`, in this boot.
    pub fn record(&mut self, at: Uptime, mut event: Event) {
        let (boot, wall) = (self.history.current_mut(), wall_clock(at));
        boot.last_seen = wall;
        if event.kind != Kind::Verdict {
            event.ready = self.events.verdicts(&boot.id).next_back().is_some_and(|verdict| verdict.ready);
        }
        let (after_seconds, evidence) = (boot.seconds_at(at), printable(&event.evidence, MAX_EVIDENCE));
        self.events.push(Event { at: wall, boot: boot.id.clone(), after_seconds, evidence, ..event });
    }

    /// Adds an event that has just happened and concerns no check.
    pub fn note(&mut self, kind: Kind, reason: &str, evidence: &str) {
        self.record(uptime(), Event { kind, reason: reason.into(), evidence: evidence.into(), ..Event::default() });
    }

    /// Each muted check, and when its mute ends. A mute by annotation lasts as long as the annotation.
    pub fn mute_ends(&self) -> BTreeMap<String, Uptime> {
        let by_node = self.node_orders.iter().flat_map(|orders| &orders.mutes).map(|name| (name.clone(), Uptime::MAX));
        self.mutes.iter().map(|(name, expiry)| (name.clone(), expiry.uptime)).chain(by_node).collect()
    }

    pub fn expire(&mut self, now: Uptime) {
        self.drains.expire(now);
        self.mutes.retain(|_, expiry| !expiry.remaining(now).is_zero());
    }
}
