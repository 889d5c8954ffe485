//! What is reported of one port: its confirmed diagnosis and what the probes measured, for as long as those are current.

use std::time::Duration;

use crate::datapath::diagnosis::{Diagnosis, Extent};
use crate::health::catalogue::checks::{PROBE_ERROR, STALLED};
use crate::health::{Observation, Share};
use crate::time::Uptime;

/// A finding that has not been renewed for this long, beyond two of its port's intervals, no longer counts.
const LIFETIME: Duration = Duration::from_secs(5);
/// A repair reaches all nodes within this time, and they have seen it.
const REPAIR_SPREAD: Duration = Duration::from_secs(3);
/// The first finding waits this long at most for the probes that go beyond the handshake.
const FIRST_TRANSFER: Duration = Duration::from_secs(7);

pub struct Finding {
    pub diagnosis: Option<Diagnosis>,
    /// It was made while no listener or rule had the port.
    pub had_no_server: bool,
    /// The first results of every kind of probe are in.
    is_complete: bool,
    /// When a failure, confirmed or not, was last judged or found to be over.
    pub troubled_at: Option<Uptime>,
    created_at: Uptime,
    pub renewed_at: Uptime,
    /// Why the latest probe could not be made.
    pub error: Option<String>,
}

impl Finding {
    pub fn new(now: Uptime) -> Self {
        Self {
            diagnosis: None,
            had_no_server: false,
            is_complete: false,
            troubled_at: None,
            created_at: now,
            renewed_at: now,
            error: None,
        }
    }

    pub fn renew(&mut self, now: Uptime) {
        (self.renewed_at, self.error) = (now, None);
    }

    /// After a restart, a hung server must not pass for sound while the first exchange is still open.
    pub fn complete(&mut self, awaits_transfer: bool, now: Uptime) {
        self.is_complete |= self.diagnosis.is_some() && (!awaits_transfer || now > self.created_at + FIRST_TRANSFER);
    }

    pub fn reported(&self) -> Option<&Diagnosis> {
        self.diagnosis.as_ref().filter(|_| self.is_complete)
    }

    /// What stands in for the finding once it is too old. `interval` is the time between the port's probes.
    pub fn expiry(&self, interval: Duration, now: Uptime) -> Option<Observation> {
        (now > self.renewed_at + LIFETIME + 2 * interval).then(|| match &self.error {
            Some(error) => Observation::unknown(PROBE_ERROR, format!("cannot probe: {error}")),
            None => Observation::unknown(STALLED, "the port has not been probed for too long"),
        })
    }

    /// `connects` is the share of clients that connect, and `transfer` a failure among those that do.
    pub fn observation(&self, connects: Share, transfer: Option<Observation>, now: Uptime) -> Option<Observation> {
        let Diagnosis { observation, extent, .. } = self.reported()?;
        let Some(transfer) = transfer.filter(|_| *extent != Extent::All) else {
            // No node should leave for one that has only got the repair a moment sooner.
            let is_just_repaired = observation.passed() && self.troubled_at.is_some_and(|at| now < at + REPAIR_SPREAD);
            let low = if is_just_repaired { 0 } else { connects.low };
            return Some(observation.clone().with_share(Share { low, ..connects }));
        };
        if observation.passed() {
            return Some(transfer);
        }
        let share = transfer.share?.among(connects);
        Some(std::cmp::min_by_key(transfer, observation.clone(), |seen| seen.reason.rank()).with_share(share))
    }
}
