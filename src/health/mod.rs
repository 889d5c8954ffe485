//! Observations and time in, verdict out. No I/O and no clock reads.

pub mod catalogue;
mod observation;

pub use catalogue::Reason;
pub use observation::{Observation, Outcome};
