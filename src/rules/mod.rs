//! What the rules in the kernel say about ports, and which rule stops a packet.
//!
//! All but `Changes` blocks, so it belongs on a `Worker`. An error of kind `PermissionDenied` means no CAP_NET_ADMIN.
#![allow(dead_code, unused_variables)]

mod path;
mod survey;

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

pub use path::*;
pub use survey::*;

pub use crate::kernel::netfilter::{Family, Hook};

/// How badly a caller needs the port lists to be current. It matters only on large nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Routine,
    /// A probe has failed, or a port is missing: draw on the reserve.
    Urgent,
}

/// A handle on the kernel's rules. Clones share one cache, so that a large rule set is read once.
#[derive(Clone, Default)]
pub struct Rules {}

impl Rules {
    /// Costs microseconds while nothing changes, and paces itself otherwise: call it every round.
    pub fn survey(&self, family: Family, need: Need) -> io::Result<Survey> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The backends of a Service from the last survey. A few small reads, and none while nothing changes.
    pub fn backends(&self, family: Family, service: &Service) -> io::Result<Backends> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Starts to trace `syn`: inject it, then `collect`. Where the kernel cannot trace, `collect` walks the rules.
    /// It commits a table, which makes a running `iptables-nft-restore` start over: trace a failure once, not each round.
    pub fn trace(&self, syn: Syn) -> Trace {
        Trace {}
    }

    /// Waits until the packet's fate is known, at most for `patience`.
    pub fn collect(&self, trace: Trace, patience: Duration) -> io::Result<Path> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// What the rules would do to `syn`, by reading alone.
    pub fn walk(&self, syn: Syn) -> io::Result<Path> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Facts to compare between boots, free of counters and of what comes and goes with pods.
    pub fn facts(&self) -> io::Result<BTreeMap<String, String>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// A trace under way. Dropping it removes its table.
pub struct Trace {}

/// Says when to look again. Our own traces do not count.
#[derive(Default)]
pub struct Changes {}

impl Changes {
    /// Waits for the next change, or for several. Cancel-safe; never returns where the rules are unreadable.
    pub async fn next(&mut self) {
        std::future::pending().await
    }
}
