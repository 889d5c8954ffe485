//! The data path as a state machine: an event and the time go in, and actions come out. It does no I/O.

mod approach;
mod context;
mod event;
mod finding;
mod measurement;
mod memory;
mod pace;
mod port;
mod publisher;
mod reader;
mod reviewer;
mod samples;
mod selection;
mod summary;
mod transfer;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use context::{Context, Plan};
pub use event::*;
use port::PortMonitor;
use publisher::{LASTING, Publisher};
use reader::Reader;
use selection::Selection;
use summary::{Ports, Summary, monitors_of};

use super::snapshot::{ReturnPath, Snapshot};
use super::target::{Subject, Target};
use super::{Inputs, Memory, Path, Server};
use crate::health::names;
use crate::kernel::net::Neighbour;
use crate::rate::TokenBucket;
use crate::rules::{ChainStatus, Endpoints};
use crate::time::Uptime;
use crate::well_known::{INGRESS_PORTS, NODE_PORTS};

/// An error in reading the rules that lasts no longer than this leaves the last reading standing.
const RULES_LIFETIME: Duration = Duration::from_secs(5);
/// The kernel gives up on a neighbour after this long. With packets to send it asks again at once, so that is not seen.
const GATEWAY_PATIENCE: Duration = Duration::from_secs(3);

pub struct Monitor {
    inputs: Inputs,
    memory: Memory,
    boot: Option<String>,
    seed: u64,
    snapshot: Option<Snapshot>,
    /// When the rules were last read without an error.
    rules_read_at: Uptime,
    reader: Reader,
    selection: Selection,
    ports: Ports,
    /// When each port wants to be called, by time and by port.
    timers: (BTreeSet<(Uptime, PortId)>, BTreeMap<PortId, Uptime>),
    /// Ports that wait for a snapshot.
    waiting: BTreeSet<PortId>,
    walks: TokenBucket,
    traces: TokenBucket,
    return_faults: BTreeMap<IpAddr, (String, Uptime)>,
    /// A Service that has worked since this process started.
    proof: Option<String>,
    seeks_proof: bool,
    nodes: Arc<[IpAddr]>,
    /// The refresh that is under way, and since when.
    refreshing: Option<(u64, Uptime)>,
    publisher: Publisher,
    actions: Vec<Action>,
}

impl Monitor {
    /// `seed` makes this node's choices its own.
    pub fn new(inputs: Inputs, mut memory: Memory, boot: Option<String>, seed: u64, now: Uptime) -> Self {
        memory::reconfigure(&mut memory, &inputs, true);
        Self {
            refreshing: Some((inputs.refresh, Uptime::ZERO)),
            inputs,
            nodes: memory.nodes.clone().into(),
            memory,
            boot,
            seed,
            snapshot: None,
            rules_read_at: now,
            reader: Reader::new(),
            selection: Selection::new(seed),
            ports: Ports::new(),
            timers: Default::default(),
            waiting: BTreeSet::new(),
            // Reading a large rule set is costly, so walks get a quarter of a percent of one core.
            walks: TokenBucket::new(0.0025, 0.15),
            traces: TokenBucket::new(0.5, 16.0),
            return_faults: BTreeMap::new(),
            proof: None,
            seeks_proof: false,
            publisher: Publisher::new(now),
            actions: Vec::new(),
        }
    }

    /// When to send `Event::Timer`, unless another event comes first.
    pub fn wake_at(&self) -> Uptime {
        let port = self.timers.0.first().map_or(Uptime::MAX, |(at, _)| *at);
        port.min(self.reader.wake_at()).min(self.publisher.wake_at())
    }

    pub fn handle(&mut self, event: Event, now: Uptime) -> Vec<Action> {
        match event {
            Event::Timer => {}
            Event::Inputs(inputs) => self.take_inputs(inputs, now),
            Event::RulesChanged => self.reader.changed(false, now),
            Event::NetworkChanged => self.reader.changed(true, now),
            Event::Snapshot(snapshot) => self.take_snapshot(*snapshot, now),
            Event::Nodes(nodes, cost) => self.take_nodes(nodes, cost, now),
            Event::Scanned(Scan::ClusterIps, found) => {
                self.seeks_proof = false;
                found.inspect(|address| self.prove(format!("ClusterIP {address} has answered"), now));
            }
            Event::Scanned(Scan::NodePorts, found) => {
                self.publisher.scanned(found.is_some(), now);
                if found.is_some() && self.selection.rotate(found.map(|address| address.port()), now) {
                    self.plan(now);
                }
            }
            Event::Port(id, outcome) => self.step(&id, Some(outcome), now),
        }
        while let Some((_, id)) = self.timers.0.first().filter(|(at, _)| *at <= now).cloned() {
            self.step(&id, None, now);
        }
        if let Some(read) = self.reader.start(now) {
            let subjects = self
                .inputs
                .ports
                .iter()
                .map(|spec| Subject::Configured(*spec))
                .chain(self.inputs.own_ports.iter().map(|it| Subject::Own(*it)));
            self.actions.push(Action::Read(Read {
                network: read.network,
                urgent: read.urgent,
                outside_probe: self.inputs.outside_probe,
                checkers: self.inputs.checkers.clone(),
                worked_at: self.memory.worked_at.iter().map(SocketAddr::ip).collect(),
                addresses: subjects
                    .filter_map(|it| it.address())
                    .chain(self.ports.values().filter_map(|port| port.moved))
                    .collect(),
                ports: self.inputs.ports.iter().map(|spec| spec.port).chain(INGRESS_PORTS).collect(),
            }));
        }
        if now >= self.publisher.wake_at() {
            self.publish(now);
        }
        std::mem::take(&mut self.actions)
    }

    fn take_inputs(&mut self, inputs: Inputs, now: Uptime) {
        let old = std::mem::replace(&mut self.inputs, inputs);
        let new = &self.inputs;
        memory::reconfigure(&mut self.memory, new, false);
        // The order of the checkers shifts with every few checks, and is no news.
        let same_checkers =
            old.checkers.len() == new.checkers.len() && old.checkers.iter().all(|it| new.checkers.contains(it));
        if !same_checkers
            || (&old.ports, &old.own_ports, old.outside_probe) != (&new.ports, &new.own_ports, new.outside_probe)
        {
            self.reader.changed(true, now);
        }
        if old.has_ports() && !new.has_ports() {
            // The verdict now rests on ports that were probed too rarely to have noticed a recent fault.
            self.ports.retain(|_, port| port.plan.explains || port.plan.is_prompt);
        }
        if old.forget != new.forget {
            memory::forget(&mut self.memory);
            self.ports.values_mut().for_each(|port| (port.moved, port.has_served) = (None, false));
        }
        if (old.refresh, old.forget) != (new.refresh, new.forget) {
            self.refreshing = Some((new.refresh, now));
            self.reader.changed(true, now);
            self.reader.need(now, true);
        }
        if old.terminating != new.terminating {
            self.publisher.discovered_changed();
        }
        self.publisher.hurry();
        let wanted = |id: &PortId| {
            let check = id.subject.check().unwrap_or(names::NODEPORTS.into());
            new.evidence_wanted.get(&check).filter(|from| old.evidence_wanted.get(&check) != Some(from))
        };
        let thorough = self.ports.iter_mut().filter(|(_, port)| port.plan.is_thorough);
        let hurried =
            Vec::from_iter(thorough.filter_map(|(id, port)| (!port.examine_from(*wanted(id)?)).then(|| id.clone())));
        hurried.iter().for_each(|id| self.step(id, None, now));
        let selects =
            |it: &Inputs| (it.ports.clone(), it.services.clone(), it.own_ports.clone(), it.ingress_ports.clone());
        if selects(&old) != selects(&self.inputs) || old.asked != self.inputs.asked {
            self.plan(now);
        }
    }

    fn take_snapshot(&mut self, mut snapshot: Snapshot, now: Uptime) {
        let read = self.reader.finish();
        match &self.snapshot {
            Some(old) if snapshot.rules.iter().any(Result::is_err) && now < self.rules_read_at + RULES_LIFETIME => {
                snapshot.rules.clone_from(&old.rules)
            }
            _ if snapshot.rules.iter().all(Result::is_ok) => self.rules_read_at = now,
            _ => {}
        }
        self.watch_return_paths(&snapshot, now);
        self.seek(&snapshot, now);
        // A gateway's neighbour entry changes all the time, and moves no port.
        snapshot.return_paths.clear();
        if self.snapshot.as_ref() != Some(&snapshot) {
            self.selection.read(&snapshot, now);
            self.snapshot = Some(snapshot);
            self.plan(now);
        }
        let mut due = std::mem::take(&mut self.waiting);
        if read.after_change {
            self.ports.values_mut().for_each(|port| port.changed());
            due.extend(self.ports.iter().filter(|(_, port)| port.plan.is_prompt).map(|(id, _)| id.clone()));
        }
        if let Some((_, since)) =
            self.refreshing.filter(|(_, since)| !since.is_zero() && read.network && read.at >= *since)
        {
            for (id, port) in self.ports.iter_mut().filter(|(_, port)| port.plan.explains) {
                port.review_from(since);
                port.examine_from(since);
                due.insert(id.clone());
            }
        }
        due.iter().for_each(|id| self.step(id, None, now));
        if self.selection.faulty_since.is_some() {
            self.publisher.hurry();
        }
        if self.selection.witness.is_none()
            && !self.inputs.has_ports()
            && self.publisher.all_sampled_are_down()
            && self.selection.rotate(None, now)
        {
            self.plan(now);
        }
    }

    /// Looks for other nodes and, until some Service has worked, tries the two that every cluster has.
    fn seek(&mut self, snapshot: &Snapshot, now: Uptime) {
        if self.reader.start_nodes(now) {
            self.actions
                .push(Action::FindNodes(snapshot.all_rules().filter_map(|rules| rules.ports.peers.clone()).collect()));
        }
        let intact = snapshot
            .all_rules()
            .filter(|rules| rules.proxy.as_ref().is_some_and(|proxy| proxy.chain_status == ChainStatus::Intact));
        let services = intact.flat_map(|rules| rules.ports.dns.iter().chain(&rules.ports.api));
        let paths =
            Vec::from_iter(services.filter(|(_, it)| it.endpoints == Endpoints::Some).map(|(at, _)| Path::Inside(*at)));
        if self.proof.is_none() && !paths.is_empty() && !std::mem::replace(&mut self.seeks_proof, true) {
            self.actions.push(Action::Scan(Scan::ClusterIps, paths));
        }
    }

    fn watch_return_paths(&mut self, snapshot: &Snapshot, now: Uptime) {
        // What a new process finds has had its time, or a restart would admit the node.
        let onset = |patience| if self.snapshot.is_some() { now + patience } else { now.saturating_sub(LASTING) };
        let fault = |(address, path): (&IpAddr, &ReturnPath)| {
            let (evidence, from) = match *path {
                ReturnPath::NoRoute => {
                    (format!("there is no default route for replies from {address}"), onset(Duration::ZERO))
                }
                ReturnPath::Gateway(gateway, state @ (Neighbour::Failed | Neighbour::Incomplete)) => {
                    let patience = if state == Neighbour::Failed { Duration::ZERO } else { GATEWAY_PATIENCE };
                    (format!("the gateway {gateway} does not answer"), onset(patience))
                }
                _ => return None,
            };
            let before = self.return_faults.get(address);
            Some((*address, (evidence, before.map_or(from, |(_, since)| from.min(*since)))))
        };
        let faults = snapshot.return_paths.iter().filter_map(fault).collect();
        if faults != self.return_faults {
            self.return_faults = faults;
            self.publisher.hurry();
        }
    }

    fn take_nodes(&mut self, mut nodes: Vec<IpAddr>, cost: Duration, now: Uptime) {
        self.reader.finish_nodes(cost, now);
        memory::remember_nodes(&mut self.memory, &nodes, self.seed);
        nodes.extend(&self.memory.nodes);
        nodes.sort_unstable();
        nodes.dedup();
        if *self.nodes != nodes {
            self.nodes = nodes.into();
        }
        self.publisher.hurry();
    }

    fn prove(&mut self, proof: String, now: Uptime) {
        if self.proof.is_none() {
            (self.proof, self.memory.proven_boot) = (Some(proof), self.boot.clone());
            // A failure that was held against an unproven node is now judged otherwise.
            self.reader.changed(false, now);
            self.publisher.hurry();
        }
    }

    /// Makes the port monitors match the inputs and the snapshot.
    fn plan(&mut self, now: Uptime) {
        let Some(snapshot) = &self.snapshot else { return };
        let plans = self
            .selection
            .plans(&self.inputs, |port| monitors_of(&self.ports, &Subject::Discovered(port)).next().is_some());
        let (mut old, mut due) = (std::mem::take(&mut self.ports), Vec::new());
        for (subject, plan) in plans {
            let interfaces = subject.interfaces(snapshot);
            let addresses = interfaces.len() as u32;
            let plan = Plan { interval: plan.interval * addresses, addresses, ..plan };
            for home in interfaces {
                let id = PortId { subject: subject.clone(), arrival: home.address };
                let port = old.remove(&id);
                let target = Target::locate(&subject, home, port.as_ref().and_then(|port| port.moved), snapshot);
                let is_same = port.as_ref().is_some_and(|port| *port.target == target && port.plan == plan);
                let mut port = port.unwrap_or_else(|| PortMonitor::new(target.clone(), plan, now).into());
                if !is_same {
                    port.replan(target, plan, now);
                    due.push(id.clone());
                }
                self.ports.insert(id, port);
            }
        }
        let probed = BTreeSet::from_iter(
            self.ports.values().filter(|port| port.plan.is_thorough).map(|port| port.target.address.port()),
        );
        memory::prune(&mut self.memory, snapshot, |port| probed.contains(&port));
        self.publisher.discovered_changed();
        due.iter().for_each(|id| self.step(id, None, now));
    }

    /// Gives one port its turn, with the outcome of one of its jobs if there is one.
    fn step(&mut self, id: &PortId, outcome: Option<Outcome>, now: Uptime) {
        if let Some(at) = self.timers.1.remove(id) {
            self.timers.0.remove(&(at, id.clone()));
        }
        let (Some(port), Some(snapshot)) = (self.ports.get_mut(id), &self.snapshot) else { return };
        let (before, was_shaken) = (port.gist(now), port.is_shaken());
        let mut context = Context {
            now,
            node_is_proven: self.proof.is_some() || (self.boot.is_some() && self.memory.proven_boot == self.boot),
            memory: &mut self.memory,
            checkers: &self.inputs.checkers,
            walks: &mut self.walks,
            traces: &mut self.traces,
            proxy_is_running: snapshot.proxy_is_running(),
            snapshot_as_of: self.reader.network_as_of,
            snapshot_needed: None,
            jobs: Vec::new(),
        };
        outcome.into_iter().for_each(|outcome| port.take(outcome, &mut context));
        let wake = port.step(&mut context);
        self.actions.extend(context.jobs.into_iter().map(|job| Action::Port(id.clone(), port.target.clone(), job)));
        if let Some(from) = context.snapshot_needed.filter(|from| *from > self.reader.network_as_of) {
            self.reader.need(from, port.plan.explains);
            self.waiting.insert(id.clone());
        }
        if wake < Uptime::MAX {
            let wake = wake.max(now + Duration::from_millis(1));
            self.timers.0.insert((wake, id.clone()));
            self.timers.1.insert(id.clone(), wake);
        }

        let is_witness = self.selection.witness.is_some_and(|port| id.subject == Subject::Discovered(port));
        let (is_shaken, has_news) = (port.is_shaken() && !was_shaken, port.gist(now) != before);
        if has_news {
            self.take_news(id, now);
        }
        if is_witness && is_shaken {
            // The others' last results no longer speak for the node.
            let sampled = self.ports.iter_mut().filter(
                |(id, _)| matches!(id.subject, Subject::Discovered(port) if self.selection.sample.contains(&port)),
            );
            Vec::from_iter(sampled.map(|(id, port)| (port.probe_now(), id.clone()).1))
                .iter()
                .for_each(|id| self.step(id, None, now));
        }
    }

    /// A port's finding has changed.
    fn take_news(&mut self, id: &PortId, now: Uptime) {
        self.publisher.discovered_changed();
        let Some(port) = self.ports.get(id) else { return };
        let address = port.target.address;
        let is_service = match port.target.server {
            Server::Service { .. } => true,
            Server::Unknown | Server::Nothing => NODE_PORTS.contains(&address.port()),
            _ => false,
        };
        if is_service
            && (port.evidence().outside.any_accepted() || port.evidence().inside.any_accepted())
            && port.gist(now).serves
        {
            self.prove(format!("{address} has answered"), now);
        }
        let (Some(summary), false) = (self.summary(now), self.inputs.has_ports()) else { return };
        // A port that serves everybody is a better witness than one that serves some, and the present one than another.
        let merit = |port: &u16| {
            let seen = summary.discovered(*port).filter(|found| found.serves())?.state.observation;
            Some(((seen.passed(), seen.works(), self.selection.witness == Some(*port)), *port))
        };
        let witness = self.selection.sample.iter().filter_map(merit).max().map(|(_, port)| port);
        let is_lossy =
            |port: &u16| monitors_of(&self.ports, &Subject::Discovered(*port)).any(PortMonitor::fails_transfer);
        let lossy = BTreeSet::from_iter(self.selection.sample.iter().copied().filter(is_lossy));
        if (witness, &lossy) != (self.selection.witness, &self.selection.lossy) {
            (self.selection.witness, self.selection.lossy) = (witness, lossy);
            self.plan(now);
        }
    }

    fn summary(&self, now: Uptime) -> Option<Summary<'_>> {
        let Self { ports, inputs, selection, memory, return_faults, .. } = self;
        Some(Summary { ports, inputs, selection, snapshot: self.snapshot.as_ref()?, memory, return_faults, now })
    }

    fn publish(&mut self, now: Uptime) {
        if let Some((count, since)) = self.refreshing.filter(|(_, since)| self.reader.network_as_of >= *since)
            && self.ports.values_mut().filter(|port| port.plan.explains).all(|port| port.examine_from(since))
        {
            (self.publisher.refreshed, self.refreshing) = (count, None);
        }
        let Self { ports, inputs, selection, memory, return_faults, snapshot, publisher, .. } = self;
        let summary = snapshot.as_ref().map(|snapshot| Summary {
            ports,
            inputs,
            selection,
            snapshot,
            memory,
            return_faults,
            now,
        });
        self.actions.extend(publisher.publish(summary.as_ref(), &self.reader, &self.proof, &self.nodes, now));
    }
}
