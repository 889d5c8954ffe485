//! Discovered ports belong to strangers, and five hundred nodes probe the same pods: only a few are probed, in turn.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Engine, Slot};
use crate::datapath::examine::Subject;
use crate::datapath::judge::Serving;
use crate::datapath::node::View;
use crate::datapath::{PortSpec, PortState, Server};
use crate::health::catalogue::datapath::PORT_UNPROVEN;
use crate::health::{Observation, Outcome};
use crate::kernel::netfilter::Family;
use crate::rules::{Endpoints, Ports};

const SAMPLE: usize = 8;
const ASKED_EACH_TICK: usize = 4;
const ROTATE_EVERY: Duration = Duration::from_secs(10);
const INGRESS_PORTS: [u16; 2] = [80, 443];

#[derive(Default)]
pub struct Discovered {
    /// What `servers` was made from.
    read: (Vec<Arc<Ports>>, Vec<u16>),
    servers: BTreeMap<u16, Server>,
    /// NodePorts that have endpoints for this node.
    pub candidates: BTreeSet<u16>,
    pub sample: BTreeSet<u16>,
    /// The last port to be taken into the sample.
    cursor: Option<u16>,
    rotated: Option<Instant>,
    states: Option<Arc<BTreeMap<u16, PortState>>>,
    pub faulty_since: Option<Instant>,
    /// None until the first probes are back.
    pub nodeports: Option<Observation>,
}

impl Discovered {
    /// A finding has changed.
    pub fn touch(&mut self) {
        self.states = None;
    }

    fn all_down(&self) -> bool {
        self.nodeports.as_ref().is_some_and(|verdict| verdict.outcome == Outcome::Warn)
    }

    fn read(&mut self, view: &View) {
        let ports: Vec<_> = view.surveys().map(|survey| survey.ports.clone()).collect();
        let listens = |port: &u16| {
            let mut servers = view.aims.iter().map(|aim| view.serving(SocketAddr::new(aim.address, *port), true));
            servers.any(|server| matches!(server, Serving::Listener | Serving::Service { .. }))
        };
        let listening: Vec<_> = INGRESS_PORTS.into_iter().filter(listens).collect();
        let same = |(a, b): (&Arc<Ports>, &Arc<Ports>)| Arc::ptr_eq(a, b);
        if ports.len() == self.read.0.len() && ports.iter().zip(&self.read.0).all(same) && listening == self.read.1 {
            return;
        }
        self.servers = listening.iter().map(|port| (*port, Server::HostListener)).collect();
        self.candidates.clear();
        // The later entry wins: IPv4 over IPv6, and the rule that the kernel tries first.
        for ports in ports.iter().rev() {
            let published = ports.host_ports.iter().rev().filter(|port| !port.host.ip().is_loopback());
            self.servers.extend(published.map(|port| (port.host.port(), Server::HostPort { pod: port.pod })));
            for (port, service) in &ports.node_ports {
                let local = service.endpoints == Endpoints::NoneLocal;
                self.servers.insert(*port, Server::Service { name: service.name.clone(), local, backends: Vec::new() });
                self.candidates.extend((service.endpoints == Endpoints::Some).then_some(*port));
            }
        }
        self.read = (ports, listening);
        self.touch();
    }

    /// Each node starts at a port of its own, which spreads the load.
    fn fill_sample(&mut self) {
        let start = self.cursor.unwrap_or_else(|| {
            let random = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()) as usize;
            self.candidates.iter().nth(random % self.candidates.len().max(1)).copied().unwrap_or_default()
        });
        for port in self.candidates.range(start..).skip(1).chain(&self.candidates) {
            if self.sample.len() >= SAMPLE {
                break;
            }
            if self.sample.insert(*port) {
                self.cursor = Some(*port);
            }
        }
    }
}

impl Engine<'_> {
    pub(super) fn choose_discovered(&mut self) -> BTreeSet<Subject> {
        let view = self.node.view.borrow();
        let found = &mut self.discovered;
        found.read(&view);
        let faulty = view.proxy_is_faulty(family(&view));
        found.faulty_since = faulty.then(|| found.faulty_since.unwrap_or_else(Instant::now));
        // A deleted Service is simply gone. A flushed one stays in the sample, and fails.
        if !faulty {
            found.sample.retain(|port| found.candidates.contains(port));
        }
        found.fill_sample();
        let small = found.servers.len() <= 2 * SAMPLE;
        let singled_out = |port: &u16| small || INGRESS_PORTS.contains(port) || view.inputs.asked.contains(port);
        let kept =
            view.inputs.asked.iter().filter(|port| faulty && self.slots.contains_key(&Subject::Discovered(**port)));
        let ports = found.servers.keys().filter(|port| singled_out(port)).chain(&found.sample).chain(kept);
        let configured = |port: u16| view.inputs.ports.contains(&PortSpec { port, address: None });
        ports.copied().filter(|port| !configured(*port)).map(Subject::Discovered).collect()
    }

    pub(super) fn has_ports(&self) -> bool {
        !self.node.view.borrow().inputs.ports.is_empty()
    }

    /// Its failure takes the node out, whatever other ports do.
    pub(super) fn gates_alone(&self, subject: Subject) -> bool {
        match subject {
            Subject::Configured(_) => true,
            Subject::Discovered(port) => !self.has_ports() && self.is_ingress(port),
            Subject::Own(_) => false,
        }
    }

    /// Any web server can listen on the host, so only the `ingress` check can tell whether that is the ingress.
    pub(super) fn is_ingress(&self, port: u16) -> bool {
        INGRESS_PORTS.contains(&port)
            && match self.discovered.servers.get(&port) {
                Some(Server::HostPort { .. }) => true,
                Some(Server::HostListener) => self.node.view.borrow().inputs.ingress_ports.contains(&port),
                _ => false,
            }
    }

    pub(super) fn matters(&self, subject: Subject) -> bool {
        let Subject::Discovered(port) = subject else { return true };
        // While another port works, one that is known to be dead decides nothing.
        let dead = self.slots.get(&subject).is_some_and(|slot| slot.finding.is_some() && !slot.works());
        let sampled = self.discovered.sample.contains(&port) && !(dead && self.witness().is_some());
        let counted = sampled || self.is_ingress(port);
        (counted && !self.has_ports()) || self.node.view.borrow().inputs.asked.contains(&port)
    }

    /// The discovered ports that a test picks, the longest unprobed first.
    fn in_turn(&self, pick: impl Fn(u16, &Slot) -> bool) -> Vec<Subject> {
        let picked =
            |(subject, slot): &(&Subject, &Slot)| matches!(subject, Subject::Discovered(port) if pick(*port, slot));
        let mut slots: Vec<_> = self.slots.iter().filter(picked).collect();
        slots.sort_by_key(|(_, slot)| slot.started);
        slots.into_iter().map(|(subject, _)| *subject).collect()
    }

    fn asked(&self) -> Vec<Subject> {
        let view = self.node.view.borrow();
        self.in_turn(|port, _| view.inputs.asked.contains(&port)).into_iter().take(ASKED_EACH_TICK).collect()
    }

    /// A sampled port that works, on which `nodeports` rests.
    fn witness(&self) -> Option<Subject> {
        self.in_turn(|port, slot| self.discovered.sample.contains(&port) && slot.works()).first().copied()
    }

    pub(super) fn start_discovered_in_turn(&mut self) {
        let mut due = self.asked();
        let witness = self.witness();
        let next = self.in_turn(|port, _| {
            !due.contains(&Subject::Discovered(port)) && !self.gates_alone(Subject::Discovered(port))
        });
        due.extend(next.first());
        let vouches = |subject: &Subject| {
            self.discovered.sample.contains(&subject.port()) && self.slots.get(subject).is_some_and(Slot::works)
        };
        if !self.has_ports() && !due.iter().any(vouches) {
            due.extend(witness);
        }
        due.into_iter().for_each(|subject| self.start(subject));
        // With every sampled Service down, try others.
        let rested = self.discovered.rotated.is_none_or(|at| at.elapsed() > ROTATE_EVERY);
        if witness.is_none() && self.discovered.all_down() && rested && self.discovered.candidates.len() > SAMPLE {
            self.discovered.rotated = Some(Instant::now());
            let oldest = self.in_turn(|port, slot| self.discovered.sample.contains(&port) && slot.finding.is_some());
            oldest.first().map(|subject| self.discovered.sample.remove(&subject.port()));
        }
    }

    pub(super) fn start_discovered_after_change(&mut self) {
        self.asked().into_iter().for_each(|subject| self.start(subject));
        match self.witness() {
            _ if self.has_ports() => {}
            Some(witness) => self.start(witness),
            // No change on this node revives a Service that is down everywhere, so one will do.
            None if self.discovered.all_down() => {
                let next = self.in_turn(|port, _| self.discovered.sample.contains(&port));
                next.into_iter().take(1).for_each(|subject| self.start(subject));
            }
            None => self.sweep(),
        }
    }

    /// One port has failed, so the others' last results no longer speak for the node.
    pub(super) fn sweep(&mut self) {
        let all = self.in_turn(|port, _| self.matters(Subject::Discovered(port)));
        all.into_iter().for_each(|subject| self.start(subject));
    }

    pub(super) fn note_working_node_ports(&self) {
        let works = |(subject, slot): (&Subject, &Slot)| {
            Some(subject.port()).filter(|port| slot.works() && self.discovered.candidates.contains(port))
        };
        let ports: BTreeSet<_> = self.slots.iter().filter_map(works).collect();
        self.node.view.borrow_mut().working_node_ports = ports.into_iter().collect();
    }

    pub(super) fn discovered_states(&mut self) -> Arc<BTreeMap<u16, PortState>> {
        let found = |port: u16| {
            let subjects = [Subject::Configured(PortSpec { port, address: None }), Subject::Discovered(port)];
            subjects.iter().find_map(|subject| Some(self.slots.get(subject)?.finding.as_ref()?.state.clone()))
        };
        let Discovered { states, servers, faulty_since, .. } = &mut self.discovered;
        let build = || {
            let listed =
                servers.iter().map(|(port, server)| (*port, found(*port).unwrap_or_else(|| unproven(server.clone()))));
            let flushed = self.slots.keys().filter_map(|subject| match subject {
                Subject::Discovered(port) if faulty_since.is_some() => Some((*port, found(*port)?)),
                _ => None,
            });
            Arc::new(listed.chain(flushed).collect())
        };
        states.get_or_insert_with(build).clone()
    }
}

impl Slot {
    pub(super) fn works(&self) -> bool {
        self.finding.as_ref().is_some_and(|finding| finding.state.observation.passed())
    }
}

pub fn unproven(server: Server) -> PortState {
    PortState { server, observation: Observation::unknown(PORT_UNPROVEN, ""), exchange_at: None }
}

pub fn family(view: &View) -> Family {
    view.aims.first().map_or(Family::V4, |aim| aim.family())
}
