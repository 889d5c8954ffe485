//! Does client traffic reach the ports, and if not, whose fault is it?

mod report;

pub use report::*;
