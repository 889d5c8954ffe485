//! When the node is read anew: its snapshot, and the list of other nodes.

use std::time::Duration;

use crate::time::{Uptime, whole_second};

const EVERY: Duration = Duration::from_secs(1);
const NETWORK_EVERY: Duration = Duration::from_secs(10);
/// Changes come in bunches: wait for the rest, and on a busy node read no more often than this.
const SETTLE: Duration = Duration::from_millis(10);
const BETWEEN_CHANGES: Duration = Duration::from_millis(400);
const NODES_EVERY: Duration = Duration::from_secs(60);
/// Listing five thousand nodes takes one part in this many of a core.
const NODES_SHARE: u32 = 2000;

/// A read that is under way or due.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub at: Uptime,
    pub network: bool,
    pub urgent: bool,
    /// It follows a change, so the ports are to be told when it is back.
    pub after_change: bool,
}

#[derive(Default)]
pub struct Reader {
    pending: Option<Reading>,
    /// What changes and failures have asked for.
    wanted: Option<Reading>,
    /// When the latest snapshot was asked for, the latest with the interfaces, and the latest after a change.
    pub as_of: Uptime,
    pub network_as_of: Uptime,
    change_read_at: Uptime,
    /// None: being listed now.
    nodes_allowed_at: Option<Uptime>,
    nodes_listed_at: Option<Uptime>,
    nodes_are_outdated: bool,
}

impl Reader {
    pub fn new() -> Self {
        let first = Reading { network: true, urgent: true, ..Reading::default() };
        Self { wanted: Some(first), nodes_allowed_at: Some(Uptime::ZERO), ..Self::default() }
    }

    fn want(&mut self, at: Uptime) -> &mut Reading {
        let wanted = self.wanted.get_or_insert(Reading { at, ..Reading::default() });
        wanted.at = wanted.at.min(at);
        wanted
    }

    pub fn changed(&mut self, network: bool, now: Uptime) {
        let wanted = self.want((now + SETTLE).max(self.change_read_at + BETWEEN_CHANGES));
        (wanted.after_change, wanted.network) = (true, wanted.network || network);
        self.nodes_are_outdated = true;
    }

    /// Sees to a whole snapshot from that time on.
    pub fn need(&mut self, from: Uptime, urgent: bool) {
        if self.network_as_of < from && !self.pending.is_some_and(|read| read.network && read.at >= from) {
            let wanted = self.want(from);
            (wanted.network, wanted.urgent) = (true, wanted.urgent || urgent);
        }
    }

    pub fn wake_at(&self) -> Uptime {
        match (self.pending, self.wanted) {
            (Some(_), _) => Uptime::MAX,
            (None, wanted) => wanted.map_or(Uptime::MAX, |wanted| wanted.at).min(whole_second(self.as_of + EVERY)),
        }
    }

    /// The read to start now, if any.
    pub fn start(&mut self, now: Uptime) -> Option<Reading> {
        if now < self.wake_at() {
            return None;
        }
        let wanted = self.wanted.take().unwrap_or_default();
        self.change_read_at = if wanted.after_change { now } else { self.change_read_at };
        self.pending =
            Some(Reading { at: now, network: wanted.network || now >= self.network_as_of + NETWORK_EVERY, ..wanted });
        self.pending
    }

    pub fn finish(&mut self) -> Reading {
        let read = self.pending.take().unwrap_or_default();
        self.as_of = read.at;
        self.network_as_of = if read.network { read.at } else { self.network_as_of };
        read
    }

    /// Whether to list the other nodes now.
    pub fn start_nodes(&mut self, now: Uptime) -> bool {
        let is_due = self.nodes_are_outdated || self.nodes_listed_at.is_none_or(|at| now >= at + NODES_EVERY);
        let starts = self.nodes_allowed_at.take_if(|at| is_due && now >= *at).is_some();
        self.nodes_are_outdated &= !starts;
        starts
    }

    pub fn finish_nodes(&mut self, cost: Duration, now: Uptime) {
        (self.nodes_listed_at, self.nodes_allowed_at) = (Some(now), Some(now + (cost * NODES_SHARE).min(NODES_EVERY)));
    }

    pub fn has_listed_nodes(&self) -> bool {
        self.nodes_listed_at.is_some()
    }
}
