//! One file for each kind of check. Each yields an observation and knows nothing of verdicts.

pub mod dns;
pub mod host;
