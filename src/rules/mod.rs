//! What the rules in the kernel say about ports, and which rule stops a packet. `docs/rules.md` tells how.
//!
//! Reading blocks, so one `Worker` owns the rules and everybody asks that. It hands out snapshots.

mod budget;
mod discover;
mod explain;
mod facts;
mod legacy;
mod names;
mod store;

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

pub use budget::Need;
use discover::Discovery;
pub use discover::survey::*;
pub use explain::Trace;
pub use explain::path::*;
use store::{Presence, Store};
use tokio::sync::watch;

pub use crate::kernel::netfilter::{Family, Hook};
use crate::worker::Worker;

/// We ask for changes, and do not subscribe: while anybody listens to nftables events, the kernel builds a message for
/// every rule of every commit, in kube-proxy's time. Asking costs microseconds, and covers legacy iptables too.
const POLL: Duration = Duration::from_millis(200);

/// The kernel's rules, with what has been read of them.
#[derive(Default)]
pub struct Rules(RefCell<State>);

#[derive(Default)]
struct State {
    store: Store,
    families: [Discovery; 2],
    fingerprint: Option<u64>,
    changed: watch::Sender<()>,
}

/// Says when to look again. Our own traces do not count.
pub struct Changes(watch::Receiver<()>);

impl Changes {
    /// Waits for the next change, or for several. Cancel-safe.
    pub async fn next(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

impl Rules {
    /// Starts the thread that owns the rules and watches them for changes.
    pub fn spawn() -> io::Result<Worker<Self>> {
        Worker::spawn_ticking("rules", Self::default(), POLL, Self::poll)
    }

    /// Rules that become unreadable have changed too: the next read tells the caller why.
    fn poll(&mut self) {
        let state = self.0.get_mut();
        if !state.changed.is_closed() {
            let now = state.store.fingerprint().ok();
            state.changed.send_if_modified(|()| std::mem::replace(&mut state.fingerprint, now) != now);
        }
    }

    fn state(&self) -> RefMut<'_, State> {
        self.0.borrow_mut()
    }

    /// Costs microseconds while nothing changes, and paces itself otherwise: call it every round.
    pub fn survey(&self, family: Family, need: Need) -> io::Result<Survey> {
        let State { store, families, .. } = &mut *self.state();
        families[family as usize].survey(store, family, need).map_err(explained)
    }

    /// The backends of a Service from the last survey. A few small reads, and none while nothing changes.
    pub fn backends(&self, family: Family, service: &Service) -> io::Result<Backends> {
        let State { store, families, .. } = &mut *self.state();
        families[family as usize].backends(store, family, service).map_err(explained)
    }

    /// Starts to trace `syn`: inject it, then `collect`. Where the kernel cannot trace, `collect` walks the rules.
    /// It commits a table, which makes a running `iptables-nft-restore` start over: trace a failure once, not each round.
    pub fn trace(&self, syn: Syn) -> Trace {
        Trace::start(&mut self.state().store, syn)
    }

    /// Waits until the packet's fate is known, at most for `patience`.
    pub fn collect(&self, trace: Trace, patience: Duration) -> io::Result<Path> {
        let journey = trace.follow(patience);
        journey.explain(&mut self.state().store).map_err(explained)
    }

    /// What the rules would do to `syn`, by reading alone.
    pub fn walk(&self, syn: Syn) -> io::Result<Path> {
        explain::predict(&mut self.state().store, syn).map_err(explained)
    }

    /// Somebody else's rule that gets `syn` before kube-proxy or portmap can translate it.
    pub fn detour(&self, syn: Syn) -> io::Result<Option<Stop>> {
        explain::find_detour(&mut self.state().store, syn).map_err(explained)
    }

    /// What would stop the answer to `syn` from `server` on its way out by `link`.
    pub fn walk_reply(&self, syn: Syn, server: SocketAddr, link: u32) -> io::Result<Option<Stop>> {
        explain::predict_reply(&mut self.state().store, syn, server, link).map_err(explained)
    }

    /// What would stop a SYN that this node sends to an address that is no Service's.
    pub fn walk_outgoing(&self, destination: SocketAddr) -> io::Result<Option<Stop>> {
        explain::predict_outgoing(&mut self.state().store, destination, libc::IPPROTO_TCP as u8).map_err(explained)
    }

    /// What would stop the packets of a tunnel, given one that comes in and its IP protocol.
    pub fn walk_tunnel(&self, inbound: Syn, protocol: u8) -> io::Result<Option<Stop>> {
        explain::predict_tunnel(&mut self.state().store, inbound, protocol).map_err(explained)
    }

    /// Whether anybody translates the destinations of packets that come in.
    pub fn has_nat_rules(&self, family: Family) -> io::Result<bool> {
        let store = &mut self.state().store;
        for (table, chain, base) in store.bases(family, &[], Need::Routine)? {
            if base.nat && base.hook == Hook::Prerouting && store.presence(&table, &chain)? == Presence::Filled {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Facts to compare between boots, free of counters and of what comes and goes with pods.
    pub fn facts(&self) -> io::Result<BTreeMap<String, String>> {
        let mut proxies = Vec::new();
        for family in Family::ALL {
            proxies.extend(self.survey(family, Need::Routine)?.proxy);
        }
        facts::gather(&mut self.state().store, proxies.first().map(|proxy| proxy.mode)).map_err(explained)
    }

    /// For each iptables backend that has rules, one chain that does.
    pub fn iptables_backends(&self) -> io::Result<BTreeMap<&'static str, String>> {
        facts::iptables_backends(&mut self.state().store).map_err(explained)
    }

    /// Only the rules of `spawn` are watched.
    pub fn changes(&self) -> io::Result<Changes> {
        let state = &mut *self.state();
        if state.changed.is_closed() {
            state.fingerprint = state.store.fingerprint().ok();
        }
        Ok(Changes(state.changed.subscribe()))
    }
}

fn explained(error: io::Error) -> io::Error {
    crate::kernel::netfilter::explain_error("the packet rules", error)
}
