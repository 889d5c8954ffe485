//! Keeps the reading of a large rule set to a fixed share of one core, however often it changes.

use std::time::Duration;

use crate::rate::TokenBucket;
use crate::time::Uptime;

/// Seconds of processor time earned in each second.
const SHARE: f64 = 0.005;
/// The most that can be saved up, in seconds.
const SAVINGS: f64 = 0.5;
/// The part of that which only urgent reads may spend.
const RESERVE: f64 = 0.3;

/// How badly a caller needs the port lists to be current. It matters only on large nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Routine,
    /// A probe has failed, or a port is missing: draw on the reserve.
    Urgent,
}

pub struct Budget(TokenBucket);

impl Default for Budget {
    fn default() -> Self {
        Self(TokenBucket::new(SHARE, SAVINGS))
    }
}

impl Budget {
    pub fn allows(&self, need: Need, now: Uptime) -> bool {
        self.0.available(now) > if need == Need::Urgent { 0.0 } else { RESERVE }
    }

    /// The debt is limited, so that one very slow read does not leave the lists stale for many minutes.
    pub fn charge(&mut self, cost: Duration, now: Uptime) {
        self.0.charge(cost.as_secs_f64().min(self.0.available(now) + RESERVE), now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routine_reads_keep_to_their_share_and_leave_the_reserve() {
        let (mut budget, cost) = (Budget::default(), Duration::from_millis(50));
        let (start, mut spent) = (Uptime::ZERO, Duration::ZERO);
        for now in (0..10_000).map(|tenth| start + Duration::from_millis(100 * tenth)) {
            if budget.allows(Need::Routine, now) {
                budget.charge(cost, now);
                spent += cost;
            }
            assert!(budget.allows(Need::Urgent, now));
        }
        assert!((5.0..5.3).contains(&spent.as_secs_f64()), "{spent:?} in 1000 s");
    }
}
