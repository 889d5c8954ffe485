//! The contents of the state file. Every later release must open what this one writes: see `tests/state/`.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::facts::Facts;
use super::history::History;
use super::{Drains, Expiry, Identity};
use crate::datapath::Memory;
use crate::time::Uptime;

pub(super) const VERSION: u64 = 1;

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
    pub history: History,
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
            history: History::default(),
            last_good: None,
        }
    }

    /// The daemon has started, in a new boot or in the same one. `alive` is the last sign of the one before.
    pub fn begin(&mut self, identity: &Identity, alive: Option<Timestamp>, now: Uptime, wall: Timestamp) {
        if self.history.begin(identity, alive, now, wall) {
            self.proven.clear();
            self.drains.enter_new_boot(now, wall);
            for expiry in self.mutes.values_mut() {
                *expiry = expiry.in_new_boot(now, wall);
            }
        }
        self.expire(now);
    }

    pub fn expire(&mut self, now: Uptime) {
        self.drains.expire(now);
        self.mutes.retain(|_, expiry| !expiry.remaining(now).is_zero());
    }
}
