//! What the monitor hands to one port.

use std::time::Duration;

use super::event::Job;
use crate::datapath::{Checker, Memory};
use crate::rate::TokenBucket;
use crate::time::Uptime;

/// How much attention a port gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub interval: Duration,
    /// The verdict rests on it, so its share is measured, also beyond the handshake.
    pub is_thorough: bool,
    /// Somebody acts on a failure, so that is worth a trace and a look at conntrack.
    pub explains: bool,
    /// A change on the node brings a probe at once.
    pub is_prompt: bool,
    /// At how many addresses the port is probed. They share its budget.
    pub addresses: u32,
}

/// What the ports share, and what one of them asks for in a step.
pub struct Context<'a> {
    pub now: Uptime,
    pub memory: &'a mut Memory,
    pub checkers: &'a [Checker],
    /// In seconds of processor time, and in traces.
    pub walks: &'a mut TokenBucket,
    pub traces: &'a mut TokenBucket,
    pub node_is_proven: bool,
    pub proxy_is_running: bool,
    /// When the latest snapshot that included the interfaces was asked for.
    pub snapshot_as_of: Uptime,
    /// A snapshot from this time on is needed.
    pub snapshot_needed: Option<Uptime>,
    pub jobs: Vec<Job>,
}
