//! When a drain or a mute ends.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::time::Uptime;

/// Within a boot it runs on uptime. Only the time across a reboot is taken from the wall clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expiry {
    pub uptime: Uptime,
    wall: Timestamp,
    length: Duration,
}

impl Expiry {
    pub fn after(length: Duration, now: Uptime, wall: Timestamp) -> Self {
        Self { uptime: now.saturating_add(length), wall: wall.checked_add(length).unwrap_or(Timestamp::MAX), length }
    }

    pub fn remaining(&self, now: Uptime) -> Duration {
        self.uptime.saturating_sub(now)
    }

    /// A clock that is behind at boot cannot make it last longer than was asked for.
    pub(super) fn in_new_boot(self, now: Uptime, wall: Timestamp) -> Self {
        let remaining = Duration::try_from(self.wall.duration_since(wall)).unwrap_or_default();
        Self::after(remaining.min(self.length), now, wall)
    }
}
