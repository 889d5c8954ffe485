//! What is known of the node, shared by the examinations of all its ports.

mod aim;
mod view;

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

pub use aim::{Aim, is_cluster_link, is_outsider, others, primary};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::Notify;
use tokio::time::Instant;
pub use view::View;

use super::probe::Outside;
use super::{Inputs, Memory};
use crate::kernel::net::Net;
use crate::kernel::netfilter::{self, Family};
use crate::rules::{Need, Path, Rules, Syn};
use crate::worker::Worker;

/// Links that only an eBPF data plane has: Cilium's and Calico's.
const EBPF_LINKS: [&str; 2] = ["cilium_host", "bpfin.cali"];
/// A trace disturbs a running `iptables-restore`, so traces come one in this time, after a first few.
const TRACE_EVERY: Duration = Duration::from_secs(2);
const TRACE_BURST: u32 = 12;
/// Reading a large rule set is costly, so walks get one part in this many of a core, and may run this far ahead.
const WALK_SHARE: u32 = 400;
const WALK_CREDIT: Duration = Duration::from_secs(60);

pub struct Node {
    pub net: Rc<Net>,
    pub rules: Worker<Rules>,
    pub outside: Outside,
    pub view: RefCell<View>,
    /// Counts changes to rules, links, routes and inputs.
    pub changes: Cell<u64>,
    /// A port that worked has stopped answering.
    pub alarm: Notify,
    /// When all traces so far will have been paid for.
    traces_paid: Cell<Instant>,
    walks_paid: Cell<Instant>,
}

impl Node {
    pub fn new(inputs: Inputs, memory: Memory, rules: Worker<Rules>) -> io::Result<Self> {
        let net = Rc::new(Net::default());
        Ok(Self {
            outside: Outside::new(net.clone()),
            net,
            rules,
            view: RefCell::new(View::new(inputs, memory)),
            changes: Cell::new(0),
            alarm: Notify::new(),
            traces_paid: Cell::new(Instant::now()),
            walks_paid: Cell::new(Instant::now()),
        })
    }

    /// Reads links, addresses and routes anew, and fits the device to them.
    pub fn reorient(&self) {
        let mut view = self.view.borrow_mut();
        view.aims = aim::aims(&self.net, &view.inputs.checkers);
        view.ebpf = EBPF_LINKS.iter().any(|name| self.net.link_named(name).is_ok());
        self.outside.maintain(view.inputs.outside_probe, &view.aims);
    }

    /// Reads the rules and the listening sockets anew.
    pub async fn survey(&self, need: Need) {
        let read =
            move |rules: &mut Rules| (Family::ALL.map(|family| rules.survey(family, need)), netfilter::listeners());
        let (surveys, listeners) = self.rules.run(read).await;
        self.view.borrow_mut().update(surveys, listeners);
    }

    /// Notes that a Service works through this node.
    pub fn prove(&self, proof: impl FnOnce() -> String) {
        if self.view.borrow().proof.is_none() {
            self.view.borrow_mut().prove(proof());
            self.changes.set(self.changes.get() + 1);
        }
    }

    pub fn may_walk(&self) -> bool {
        self.walks_paid.get() <= Instant::now() + WALK_CREDIT
    }

    /// For a walk that no failure has called for, which must leave the credit to those that one has.
    pub fn may_stroll(&self) -> bool {
        self.walks_paid.get() <= Instant::now() + WALK_CREDIT / 20
    }

    /// What the rules would do to a packet, as far as they can be read.
    pub async fn walk(&self, syn: Syn) -> Path {
        self.read(move |rules| rules.walk(syn)).await
    }

    /// Makes a walk and pays for it. One that fails finds nothing.
    pub async fn read<T: Default + Send + 'static>(
        &self,
        walk: impl FnOnce(&Rules) -> io::Result<T> + Send + 'static,
    ) -> T {
        let timed = move |rules: &mut Rules| {
            let spent = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
            let before = spent();
            (walk(rules), spent().saturating_sub(before))
        };
        let (found, cost) = self.rules.run(timed).await;
        self.walks_paid.set(self.walks_paid.get().max(Instant::now()) + cost * WALK_SHARE);
        found.unwrap_or_default()
    }

    pub fn may_trace(&self) -> bool {
        let now = Instant::now();
        let paid = self.traces_paid.get().max(now) + TRACE_EVERY;
        let allowed = paid <= now + TRACE_EVERY * TRACE_BURST;
        if allowed {
            self.traces_paid.set(paid);
        }
        allowed
    }
}
