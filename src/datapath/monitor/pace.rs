//! When a port is probed and examined, and with how many probes.
//!
//! A sound port costs under two probes a second: one as routine, a sixth for full-size packets, and the rest from the
//! two small budgets here. A failing one costs under ten.

use std::time::Duration;

use super::context::Plan;
use super::samples::ENOUGH;
use crate::rate::TokenBucket;
use crate::time::{Uptime, whole_second};

/// A failing port is examined again this soon after a change, and this often without one.
const AFTER_CHANGE: Duration = Duration::from_millis(400);
const WHILE_FAILING: Duration = Duration::from_secs(5);
/// How often the probe from outside is tried again where it does not count.
const IN_DOUBT: Duration = Duration::from_secs(30);
const AFTER_ERROR: Duration = Duration::from_millis(250);
/// What a sound port can save up, in probes. It is enough for several peers' failures in a row.
const SAVINGS: f64 = 200.0;
/// Examinations that only repeat the last leave this many probes for one that a surprise calls for.
const RESERVE: f64 = 60.0;

pub struct Pace {
    pub probed_at: Uptime,
    pub examined_at: Uptime,
    not_before: Uptime,
    is_probe_due: bool,
    is_examination_due: bool,
    /// A change has come since the last probe, and one since the last examination.
    is_prompted: bool,
    is_outdated: bool,
    /// For the probes that changes bring, for examinations of a sound port, and for all of a failing one.
    on_change: TokenBucket,
    spare: TokenBucket,
    failing: TokenBucket,
    /// Each probe costs this many tokens, as the port's addresses share the rates.
    price: f64,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            probed_at: Uptime::ZERO,
            examined_at: Uptime::ZERO,
            not_before: Uptime::ZERO,
            is_probe_due: false,
            is_examination_due: false,
            is_prompted: false,
            is_outdated: false,
            on_change: TokenBucket::new(0.35, 12.0),
            spare: TokenBucket::new(0.4, SAVINGS),
            failing: TokenBucket::new(8.0, 150.0),
            price: 1.0,
        }
    }
}

impl Pace {
    pub fn changed(&mut self, plan: Plan) {
        self.is_prompted = plan.is_prompt;
        self.is_outdated |= plan.is_prompt;
    }

    pub fn probe_now(&mut self) {
        self.is_probe_due = true;
    }

    pub fn examine_soon(&mut self) {
        self.is_examination_due = true;
    }

    pub fn is_examination_due(&self) -> bool {
        self.is_examination_due
    }

    pub fn back_off(&mut self, now: Uptime) {
        (self.not_before, self.is_probe_due) = (now + AFTER_ERROR, true);
    }

    pub fn pay(&mut self, probes: usize, is_failing: bool, now: Uptime) {
        (if is_failing { &mut self.failing } else { &mut self.spare }).charge(self.price * probes as f64, now);
    }

    /// With `limit`, every probe takes from a rate limit of the clients', and must follow the last by so long.
    pub fn next_probe(&self, plan: Plan, limit: Option<Duration>) -> Uptime {
        self.not_before.max(match limit {
            Some(pause) => self.probed_at + pause,
            None if self.is_probe_due => self.probed_at,
            None => whole_second(self.probed_at + plan.interval),
        })
    }

    /// The size of the burst, if an examination is to start now.
    pub fn examination(
        &mut self,
        plan: Plan,
        is_failing: bool,
        is_in_doubt: bool,
        is_sticky: bool,
        limit: Option<Duration>,
        now: Uptime,
    ) -> Option<usize> {
        self.price = plan.addresses.into();
        let age = now.saturating_sub(self.examined_at);
        let (spare, failing) = (self.spare.available(now), self.failing.available(now));
        let is_due = match is_failing {
            true if self.is_examination_due => failing > 0.0,
            true => {
                let pause = if self.is_outdated { AFTER_CHANGE } else { WHILE_FAILING.max(3 * plan.interval) };
                failing > RESERVE && age >= pause
            }
            false if self.is_examination_due => spare > 0.0,
            // Under session affinity, only an examination meets more than one backend.
            false if is_sticky && plan.is_thorough => spare >= SAVINGS,
            false => is_in_doubt && plan.explains && age >= IN_DOUBT && spare > 0.0,
        };
        let is_limited = limit.is_some_and(|pause| !self.examined_at.is_zero() && now < self.probed_at + pause);
        if !is_due || is_limited || now < self.not_before {
            return None;
        }
        let count = match (plan.is_thorough && limit.is_none(), is_failing) {
            (true, true) => {
                if self.is_examination_due {
                    ENOUGH
                } else {
                    ENOUGH / 2
                }
            }
            (true, false) if self.is_examination_due && spare > self.price * ENOUGH as f64 => ENOUGH,
            (false, true) if limit.is_none() => 3,
            _ => 1,
        };
        (self.examined_at, self.probed_at) = (now, now);
        (self.is_examination_due, self.is_outdated, self.is_prompted) = (false, false, false);
        Some(count)
    }

    /// How many probes are to go now, if any.
    pub fn probe(
        &mut self,
        plan: Plan,
        is_failing: bool,
        is_balanced: bool,
        limit: Option<Duration>,
        now: Uptime,
    ) -> Option<usize> {
        // One probe after a change could well meet the one backend that it has spared.
        let several = if is_balanced && plan.is_thorough && limit.is_none() { 3 } else { 1 };
        let is_prompted = std::mem::take(&mut self.is_prompted) && limit.is_none() && now >= self.not_before;
        let is_due = now >= self.next_probe(plan, limit);
        let count = if is_failing {
            if !(is_due || (is_prompted && self.failing.available(now) > 0.0)) {
                return None;
            }
            self.pay(several, true, now);
            several
        } else {
            let affords = |count: &usize| is_prompted && self.on_change.take(self.price * *count as f64, now);
            [several, 1].into_iter().find(affords).or(is_due.then_some(1))?
        };
        (self.probed_at, self.is_probe_due) = (now, false);
        Some(count)
    }

    pub fn confirm(&mut self, count: usize, now: Uptime) {
        self.pay(count, true, now);
        self.probed_at = now;
    }
}
