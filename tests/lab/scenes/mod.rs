//! Situations that the tests judge and the benchmark measures.

pub mod faults;
pub mod fleet;
pub mod rolling_reboot;
