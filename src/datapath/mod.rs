//! What share of client traffic gets through each port, and why not more? `docs/data-path.md` tells how.
//!
//! `monitor` holds every decision and timer, and does no I/O. It has `diagnosis` judge the evidence.
//! `driver` carries out its actions, and brings it the results as events.

mod diagnosis;
mod driver;
pub mod evidence;
pub mod monitor;
mod report;
pub mod snapshot;
pub mod target;

pub use driver::{Connector, start};
pub use report::*;
