//! Observations and time in, verdict out. No I/O and no clock reads.

pub mod catalogue;
mod check;
mod compare;
mod observation;
mod policy;
mod share;
mod verdict;

pub use catalogue::Reason;
pub use check::{STEADY_AFTER, State, Track};
pub use compare::{ANSWER_LIFETIME, Concern, PeerAnswers, PeerState};
pub use observation::{Observation, Outcome};
pub use policy::{Policy, Presence, Role, names};
pub use share::Share;
pub use verdict::{Cause, Health, Learned, Standing, Verdict};

/// Evidence older than this, beyond its check's own interval and timeout, no longer supports a 200.
pub const STALL: std::time::Duration = std::time::Duration::from_secs(10);

#[cfg(test)]
mod tests;
