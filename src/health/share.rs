//! How many requests are served: what a node measures, and compares with its peers.

use serde::{Deserialize, Serialize};

use crate::time::Uptime;

/// A share of requests in percent, with the bounds that the evidence allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub low: u8,
    pub estimate: u8,
    pub high: u8,
    /// Some clients are served, or may be, though the figures are for those that are not.
    pub serves: bool,
    /// It has not failed lately. A check that fails now and then on every node would otherwise, by chance, look
    /// broken here and sound there.
    pub steady: bool,
    /// All the evidence that matters is at least this new.
    pub as_of: Uptime,
    /// When the failure began.
    pub onset: Uptime,
}

impl Share {
    pub fn exactly(percent: u8, as_of: Uptime) -> Self {
        Self { low: percent, estimate: percent, high: percent, serves: percent > 0, steady: true, as_of, onset: as_of }
    }

    /// The share of all requests, where this one was measured among those that had got as far as `reached`.
    pub fn among(self, reached: Self) -> Self {
        let of = |part: u8, whole: u8| (u16::from(part) * u16::from(whole) / 100) as u8;
        let (low, high) = (of(self.low, reached.low), of(self.high, reached.high));
        Self { low, estimate: of(self.estimate, reached.estimate), high, ..self }
    }

    /// For a failure of the one pod, of so many, that session affinity lets the probes meet. The others may all work,
    /// so no peer is clearly better.
    pub fn of_one_pod(self, pods: usize) -> Self {
        Self { low: 0, estimate: (100 - 100 / pods.clamp(1, 100)) as u8, high: 100, serves: true, ..self }
    }

    /// "2 of 3 requests fail", where the share is exact and a small fraction fits.
    pub fn describe(&self) -> String {
        let lost = u32::from(100 - self.estimate.min(100));
        let fraction =
            (2..=10).map(|of| ((lost * of + 50) / 100, of)).find(|(n, of)| (n * 100 / of).abs_diff(lost) <= 1);
        match (lost, fraction) {
            (0, _) => "no requests fail".into(),
            (100, _) => "all requests fail".into(),
            (5..=95, Some((count, of))) if self.low == self.high => format!("{count} of {of} requests fail"),
            _ => format!("{lost}% of requests fail"),
        }
    }
}
