//! The recent results of one kind of probe, and the share of clients that they stand for.

use std::collections::VecDeque;
use std::time::Duration;

use crate::health::Share;
use crate::time::Uptime;

const WINDOW: Duration = Duration::from_secs(60);
const MOST_SAMPLES: usize = 256;
/// Five hundred nodes compare their bounds all day. At this many standard deviations on each side, chance sets two
/// equal nodes apart less than once in a billion comparisons, before any margin.
const Z: f64 = 4.5;
/// Twice the log of the likelihood ratio at which two runs of samples are taken to be of different states.
const CHANGED: f64 = 18.0;
/// With fewer samples, agreeing with a figure means little.
pub const ENOUGH: usize = 16;
/// So many failures in a row are all of them: with a third of the backends alive, that happens once in 17,000 times.
pub const DEAD_AFTER: usize = 24;
/// A smaller loss is shown, but is no failure.
const TOLERATED: f64 = 0.85;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub served: usize,
    pub tried: usize,
}

impl Tally {
    pub fn failed(self) -> usize {
        self.tried - self.served
    }

    fn ratio(self) -> f64 {
        self.served as f64 / self.tried.max(1) as f64
    }

    /// The log of the chance of these results, at their own share.
    fn likelihood(self) -> f64 {
        let part = |count: usize| count as f64 * (count.max(1) as f64 / self.tried.max(1) as f64).ln();
        part(self.served) + part(self.failed())
    }

    /// Wilson's score interval, which holds up at shares near none and all.
    fn bounds(self) -> (f64, f64) {
        let (ratio, tried) = (self.ratio(), self.tried.max(1) as f64);
        let (centre, scale) = (ratio + Z * Z / (2.0 * tried), 1.0 + Z * Z / tried);
        let spread = Z * (ratio * (1.0 - ratio) / tried + Z * Z / (4.0 * tried * tried)).sqrt();
        ((centre - spread) / scale, (centre + spread) / scale)
    }

    /// Whether the samples allow that this share is served.
    pub fn fits(self, share: f64) -> bool {
        self.served > 0 && self.bounds().1 >= share
    }

    /// `alive` is the share of the backends that answer when each is probed by itself.
    ///
    /// No more than that can be served. Where the samples agree with it, it is the share, free of chance: with one pod
    /// of three dead, every node then says exactly the same.
    pub fn share(self, alive: Option<f64>, as_of: Uptime) -> Share {
        let (low, high) = self.bounds();
        let (low, estimate, high) = match alive.filter(|alive| *alive >= low) {
            Some(alive) => {
                let deviation = (alive * (1.0 - alive) / self.tried.max(1) as f64).sqrt();
                let agrees = self.tried >= ENOUGH && self.ratio() >= alive - 2.0 * deviation;
                if agrees { (alive, alive, alive) } else { (low, self.ratio().min(alive), high.min(alive)) }
            }
            None => (low, self.ratio(), high),
        };
        Share { low: percent(low), high: percent(high), ..Share::exactly(percent(estimate), as_of) }
    }
}

pub fn percent(ratio: f64) -> u8 {
    (100.0 * ratio).round() as u8
}

#[derive(Debug, Default)]
pub struct Samples(VecDeque<(Uptime, bool)>);

impl Samples {
    pub fn push(&mut self, at: Uptime, served: bool) {
        self.0.push_back((at, served));
        while self.0.len() > MOST_SAMPLES || (self.0.len() > ENOUGH && self.0[0].0 + WINDOW < at) {
            self.0.pop_front();
        }
    }

    /// Forgets the samples from before a change of the share, and returns whether there was one.
    pub fn follow_change(&mut self) -> bool {
        let (all, mut before) = (self.all(), Tally::default());
        let splits = self.0.iter().filter_map(|(_, served)| {
            before = Tally { served: before.served + usize::from(*served), tried: before.tried + 1 };
            let after = Tally { served: all.served - before.served, tried: all.tried - before.tried };
            // A run that is nearly all alike would end the failure or make it total, which takes stronger evidence.
            let is_mixed = after.served.min(after.failed()) >= 3;
            is_mixed.then(|| (2.0 * (before.likelihood() + after.likelihood() - all.likelihood()), before.tried))
        });
        let likeliest = splits.max_by(|one, other| one.0.total_cmp(&other.0)).filter(|(ratio, _)| *ratio > CHANGED);
        likeliest.map(|(_, outdated)| self.0.drain(..outdated)).is_some()
    }

    pub fn forget_before(&mut self, time: Uptime) {
        self.0.retain(|(at, _)| *at >= time);
    }

    pub fn all(&self) -> Tally {
        self.latest(MOST_SAMPLES)
    }

    pub fn latest(&self, count: usize) -> Tally {
        let latest = self.0.iter().rev().take(count);
        Tally { tried: latest.len(), served: latest.filter(|(_, served)| *served).count() }
    }

    pub fn are_all_failing(&self) -> bool {
        self.latest(DEAD_AFTER).failed() == DEAD_AFTER
    }

    /// When the oldest of the latest `count` was taken.
    pub fn latest_since(&self, count: usize) -> Uptime {
        self.0.iter().rev().take(count).next_back().map_or(Uptime::ZERO, |(at, _)| *at)
    }

    /// Whether more fail than is tolerated, at least `failures` of them, and the latest do not show that to be over.
    pub fn are_lossy(&self, failures: usize) -> bool {
        let (all, run) = (self.all(), self.0.iter().rev().take_while(|(_, served)| *served).count());
        // The run of passes must be one that the earlier share would give once in 100,000 times.
        let before = (all.served - run + 1) as f64 / (all.tried - run + 2) as f64;
        all.failed() >= failures && all.ratio() < TOLERATED && before.powi(run as i32) > 1e-5
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share(served: usize, tried: usize, alive: Option<f64>) -> (u8, u8, u8) {
        let Share { low, estimate, high, .. } = Tally { served, tried }.share(alive, Uptime::ZERO);
        (low, estimate, high)
    }

    #[test]
    fn dead_backends_give_the_same_share_whatever_chance_does() {
        for served in 18..=30 {
            assert_eq!(share(served, 30, Some(2.0 / 3.0)).2, 67);
            assert!(share(served, 30, Some(2.0 / 3.0)).0 == 67 || served == 30);
        }
        assert_eq!(share(16, 16, Some(1.0)), (100, 100, 100));
    }

    #[test]
    fn a_loss_that_no_backend_explains_has_wide_bounds() {
        assert_eq!(share(8, 40, Some(1.0)), (5, 20, 55));
        assert_eq!(share(3, 3, Some(1.0)), (13, 100, 100));
    }

    #[test]
    fn backends_that_only_the_node_itself_cannot_reach_bound_nothing() {
        assert_eq!(share(40, 40, Some(0.0)), (66, 100, 100));
    }
}
