//! The last boots.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Identity;
use super::events::Event;
use crate::time::Uptime;

const MAX_BOOTS: usize = 32;
/// A boot loop is this many boots in a row, before the present one, that were each shorter than `SHORT_BOOT`.
const LOOP_BOOTS: usize = 3;
const SHORT_BOOT: Duration = Duration::from_secs(600);
/// With no history and more uptime than this, nodegate was installed on a running node.
const LATE_INSTALL: Duration = Duration::from_secs(600);

pub const READY: &str = "ready";
pub const MILESTONES: [&str; 7] = ["runtime", "kubelet", "rules-synced", "ports", "ingress", READY, "first-200"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Ending {
    Running,
    Clean,
    Crash,
    /// nodegate had been stopped before the machine went down.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Boot {
    pub id: String,
    pub kernel: String,
    pub started_at: Timestamp,
    /// The uptime that times are counted from: zero, unless they are counted from nodegate's start.
    pub origin: Uptime,
    pub last_seen: Timestamp,
    pub ended: Ending,
    /// From the last sign of life in the boot before, to this one's start.
    pub downtime_seconds: Option<f64>,
    pub restarts: u64,
    /// Seconds from the start to each of `MILESTONES` that was reached.
    pub milestones: BTreeMap<String, f64>,
    /// `nodegate boots` fills this from the events. In the state file it is empty, unless 0.1.0 wrote that.
    pub transitions: Vec<Event>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// Oldest first.
    pub boots: Vec<Boot>,
    pub unclean_boots: u64,
}

fn between(earlier: Timestamp, later: Timestamp) -> Option<Duration> {
    later.duration_since(earlier).try_into().ok()
}

impl Boot {
    pub fn age(&self, now: Uptime) -> Duration {
        now.saturating_sub(self.origin)
    }

    pub fn seconds_at(&self, at: Uptime) -> f64 {
        self.age(at).as_millis() as f64 / 1000.0
    }

    pub fn reach(&mut self, milestone: &str, at: Uptime) {
        if !self.milestones.contains_key(milestone) {
            self.milestones.insert(milestone.into(), self.seconds_at(at));
        }
    }

    pub fn has_been_ready(&self) -> bool {
        self.milestones.contains_key(READY)
    }
}

impl History {
    /// Returns whether this is a new boot.
    pub(super) fn begin(
        &mut self,
        identity: &Identity,
        alive: Option<Timestamp>,
        now: Uptime,
        wall: Timestamp,
    ) -> bool {
        if let Some(boot) = self.boots.last_mut().filter(|boot| boot.id == identity.boot) {
            (boot.restarts, boot.ended, boot.last_seen) = (boot.restarts.saturating_add(1), Ending::Running, wall);
            return false;
        }
        let kernel_start = wall.checked_sub(now).unwrap_or(wall);
        let mut from_our_start = now > LATE_INSTALL;
        if let Some(last) = self.boots.last_mut() {
            if last.ended == Ending::Running {
                last.ended = Ending::Crash;
                last.last_seen = last.last_seen.max(alive.unwrap_or(last.last_seen));
                self.unclean_boots = self.unclean_boots.saturating_add(1);
            }
            // A container gets a new boot id, but its uptime is the host's.
            let last_kernel_start = last.started_at.checked_sub(last.origin).unwrap_or(last.started_at);
            from_our_start = kernel_start.duration_since(last_kernel_start).unsigned_abs() < Duration::from_secs(2);
        }
        let (origin, started_at) = if from_our_start { (now, wall) } else { (Duration::ZERO, kernel_start) };
        let downtime = self.boots.last().and_then(|last| between(last.last_seen, started_at));
        self.boots.drain(..self.boots.len().saturating_sub(MAX_BOOTS - 1));
        self.boots.push(Boot {
            id: identity.boot.clone(),
            kernel: identity.kernel.clone(),
            started_at,
            origin,
            last_seen: wall,
            ended: Ending::Running,
            downtime_seconds: downtime.map(|downtime| downtime.as_millis() as f64 / 1000.0),
            restarts: 0,
            milestones: BTreeMap::new(),
            transitions: Vec::new(),
        });
        true
    }

    pub fn current(&self) -> &Boot {
        self.boots.last().expect("`begin` has run")
    }

    pub fn current_mut(&mut self) -> &mut Boot {
        self.boots.last_mut().expect("`begin` has run")
    }

    pub fn is_looping(&self, now: Uptime) -> bool {
        let short = |boot: &&Boot| between(boot.started_at, boot.last_seen).is_none_or(|length| length < SHORT_BOOT);
        self.current().age(now) < SHORT_BOOT && self.boots.iter().rev().skip(1).take_while(short).count() >= LOOP_BOOTS
    }
}
