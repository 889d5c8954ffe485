//! What the rules in the kernel say about ports, and which rule stops a packet.
//!
//! Chain names are no API, so nothing here is a verdict: the probes decide, and the rules explain.
//!
//! Reading blocks, so one `Worker` owns the rules and everybody asks that. It hands out snapshots.

mod budget;
mod discover;
mod explain;
mod facts;
mod legacy;
mod names;
mod store;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

pub use budget::Need;
use discover::Discovery;
pub use discover::snapshot::*;
pub use explain::Trace;
pub use explain::path::*;
use store::{Presence, Store};
use tokio::sync::watch;

use crate::kernel::net::Net;
pub use crate::kernel::netfilter::{Family, Hook};
use crate::worker::Worker;

/// We ask for changes, and do not subscribe: while anybody listens to nftables events, the kernel builds a message for
/// every rule of every commit, in kube-proxy's time. Asking costs microseconds, and covers legacy iptables too.
const POLL: Duration = Duration::from_millis(200);

/// The kernel's rules, with what has been read of them.
#[derive(Default)]
pub struct Rules {
    store: Store,
    families: [Discovery; 2],
    fingerprint: Option<u64>,
    changed: watch::Sender<()>,
}

impl Rules {
    /// Starts the thread that owns the rules and watches them for changes.
    pub fn spawn() -> io::Result<Worker<Self>> {
        Worker::spawn_ticking("rules", Self::default(), POLL, Self::poll)
    }

    /// Rules that become unreadable have changed too: the next read tells the caller why.
    fn poll(&mut self) {
        // Routes are looked up only in bursts, and a connection keeps 70 kB of buffers.
        self.store.net = Net::default();
        if !self.changed.is_closed() {
            let now = self.store.fingerprint().ok();
            self.changed.send_if_modified(|()| std::mem::replace(&mut self.fingerprint, now) != now);
        }
    }

    /// Costs microseconds while nothing changes, and paces itself otherwise: call it every round.
    pub fn snapshot(&mut self, family: Family, need: Need) -> io::Result<RulesetSnapshot> {
        self.families[family as usize].snapshot(&mut self.store, family, need).map_err(explained)
    }

    /// The backends of a Service from the last snapshot. A few small reads, and none while nothing changes.
    pub fn backends(&mut self, family: Family, service: &Service) -> io::Result<Backends> {
        self.families[family as usize].backends(&mut self.store, family, service).map_err(explained)
    }

    /// Starts to trace `syn`: inject it, then `collect`. Where the kernel cannot trace, `collect` simulates.
    /// It commits a table, which makes a running `iptables-nft-restore` start over: trace a failure once, not each round.
    pub fn trace(&mut self, syn: Syn) -> Trace {
        Trace::start(&mut self.store, syn)
    }

    /// Waits until the packet's fate is known, at most for `patience`.
    pub fn collect(&mut self, trace: Trace, patience: Duration) -> io::Result<Path> {
        let journey = trace.follow(patience);
        journey.explain(&mut self.store).map_err(explained)
    }

    /// What the rules would do to `syn`, by reading alone.
    pub fn simulate(&mut self, syn: Syn) -> io::Result<Path> {
        explain::simulate(&mut self.store, syn).map_err(explained)
    }

    /// Somebody else's rule that gets `syn` before kube-proxy or portmap can translate it.
    pub fn detour(&mut self, syn: Syn) -> io::Result<Option<DropRule>> {
        explain::find_detour(&mut self.store, syn).map_err(explained)
    }

    /// What would stop the answer to `syn` from `server` on its way out by `link`.
    pub fn simulate_reply(&mut self, syn: Syn, server: SocketAddr, link: u32) -> io::Result<Option<DropRule>> {
        explain::simulate_reply(&mut self.store, syn, server, link).map_err(explained)
    }

    /// What would stop a SYN that this node sends to an address that is no Service's.
    pub fn simulate_outgoing(&mut self, destination: SocketAddr) -> io::Result<Option<DropRule>> {
        explain::simulate_outgoing(&mut self.store, destination, libc::IPPROTO_TCP as u8).map_err(explained)
    }

    /// What would stop the packets of a tunnel, given one that comes in and its IP protocol.
    pub fn simulate_tunnel(&mut self, inbound: Syn, protocol: u8) -> io::Result<Option<DropRule>> {
        explain::simulate_tunnel(&mut self.store, inbound, protocol).map_err(explained)
    }

    /// Where the rules have sent a TCP connection that is open.
    pub fn backend_of(&mut self, from: SocketAddr, to: SocketAddr) -> Option<SocketAddr> {
        self.store.conntrack.backend(from, to)
    }

    /// Whether anybody translates the destinations of packets that come in.
    pub fn has_nat_rules(&mut self, family: Family) -> io::Result<bool> {
        let store = &mut self.store;
        for (table, chain, base) in store.bases(family, &[], Need::Routine)? {
            if base.nat && base.hook == Hook::Prerouting && store.presence(&table, &chain)? == Presence::Filled {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Facts to compare between boots, free of counters and of what comes and goes with pods.
    pub fn facts(&mut self) -> io::Result<BTreeMap<String, String>> {
        let mut proxies = Vec::new();
        for family in Family::ALL {
            proxies.extend(self.snapshot(family, Need::Routine)?.proxy);
        }
        facts::gather(&mut self.store, proxies.first().map(|proxy| proxy.mode)).map_err(explained)
    }

    /// For each iptables backend that has rules, one chain that does.
    pub fn iptables_backends(&mut self) -> io::Result<BTreeMap<&'static str, String>> {
        facts::iptables_backends(&mut self.store).map_err(explained)
    }

    /// Tells of each change, but not of our own traces. Only the rules of `spawn` are watched.
    pub fn changes(&mut self) -> watch::Receiver<()> {
        if self.changed.is_closed() {
            self.fingerprint = self.store.fingerprint().ok();
        }
        self.changed.subscribe()
    }
}

fn explained(error: io::Error) -> io::Error {
    crate::kernel::netfilter::explain_error("the packet rules", error)
}
