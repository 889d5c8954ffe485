//! From the findings of single ports to the checks: `port/N`, `nodeports`, and nodegate's own ports.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::event::PortId;
use super::port::PortMonitor;
use super::publisher::LASTING;
use super::selection::Selection;
use crate::datapath::diagnosis::proxy_fault;
use crate::datapath::snapshot::Snapshot;
use crate::datapath::target::{Subject, Target};
use crate::datapath::{Inputs, Memory, Path, PortState, Server};
use crate::health::catalogue::checks::{NOT_FOUND, STALLED};
use crate::health::catalogue::datapath::*;
use crate::health::{Observation, Outcome, Share};
use crate::text::some_of;
use crate::time::Uptime;
use crate::well_known::INGRESS_PORTS;

pub type Ports = BTreeMap<PortId, Box<PortMonitor>>;

pub struct Summary<'a> {
    pub ports: &'a Ports,
    pub inputs: &'a Inputs,
    pub selection: &'a Selection,
    pub snapshot: &'a Snapshot,
    pub memory: &'a Memory,
    /// By the address at which clients arrive: why replies cannot reach them, and from when that counts.
    pub return_faults: &'a BTreeMap<std::net::IpAddr, (String, Uptime)>,
    pub now: Uptime,
}

/// A port's finding, and the monitor of the address that it is from.
pub struct PortView<'a> {
    pub state: PortState,
    pub port: &'a PortMonitor,
}

impl PortView<'_> {
    pub fn serves(&self) -> bool {
        self.state.observation.share.is_some_and(|share| share.serves)
    }
}

pub fn unproven(server: Server) -> PortState {
    only(server, Observation::unknown(PORT_UNPROVEN, "it has not been probed yet"))
}

fn only(server: Server, observation: Observation) -> PortState {
    PortState {
        server,
        observation,
        path: Path::Nowhere,
        inside: None,
        is_pinned: false,
        latency: None,
        fallback: None,
    }
}

pub fn monitors_of<'a>(ports: &'a Ports, subject: &Subject) -> impl Iterator<Item = &'a PortMonitor> {
    let first = PortId { subject: subject.clone(), arrival: std::net::Ipv4Addr::UNSPECIFIED.into() };
    ports.range(first..).take_while(move |(id, _)| id.subject == *subject).map(|(_, port)| &**port)
}

/// Lower is worse.
pub fn severity(seen: &Observation) -> (usize, u8, Uptime) {
    let order = [Outcome::Fail, Outcome::Warn, Outcome::Unknown, Outcome::Absent, Outcome::Pass];
    let (low, as_of) = seen.share.map_or((0, Uptime::ZERO), |share| (share.low, share.as_of));
    (order.iter().position(|outcome| *outcome == seen.outcome).unwrap_or(0), low, as_of)
}

impl<'a> Summary<'a> {
    /// Anybody can send checks to any address, so a failure at one beats a pass only where the port has worked.
    pub fn finding(&self, subject: &Subject) -> Option<PortView<'a>> {
        let has_worked = |port: &PortMonitor| {
            let address = SocketAddr::new(port.target.interface.address, port.target.address.port());
            port.has_served || self.memory.worked_at.contains(&address)
        };
        let mut views = Vec::new();
        for port in monitors_of(self.ports, subject) {
            match port.state(self.memory, self.now) {
                Some(state) => views.push(PortView { state, port }),
                // A pass comes sooner than a failure, and must not speak for an address that counts.
                None if has_worked(port) => return None,
                None => {}
            }
        }
        let mut found =
            views.into_iter().min_by_key(|PortView { state: PortState { observation: seen, .. }, port }| {
                let rank = match seen.outcome {
                    Outcome::Fail | Outcome::Warn if has_worked(port) => 0,
                    Outcome::Pass => 1,
                    Outcome::Warn if seen.reason == PORT_ELSEWHERE => 4,
                    Outcome::Warn => 2,
                    Outcome::Fail => 3,
                    Outcome::Unknown | Outcome::Absent => 4,
                };
                let loses_replies = has_worked(port) && self.return_faults.contains_key(&port.target.interface.address);
                (rank, !(loses_replies && seen.passed()), severity(seen))
            })?;
        let (port, state) = (found.port.target.address.port(), &mut found.state);
        if let Some(evidence) =
            self.inputs.terminating.get(&port).filter(|_| state.server.is_local() && state.observation.works())
        {
            let share = Share { serves: true, ..Share::exactly(0, self.now) };
            state.observation = Observation::fail(NO_LOCAL_ENDPOINTS, evidence).certain().with_share(share);
        }
        if matches!(subject, Subject::Named(_)) && port == 0 && !self.rules_have_names() {
            let evidence =
                "there are no readable rules with Service names here, as under IPVS or eBPF, so give the port's number";
            state.observation = Observation::unknown(NOT_FOUND, evidence);
        }
        Some(found)
    }

    fn rules_have_names(&self) -> bool {
        let is_ipvs = self
            .snapshot
            .all_rules()
            .flat_map(|rules| &rules.proxy)
            .any(|proxy| proxy.mode == crate::rules::Mode::Ipvs);
        self.snapshot.all_rules().next().is_some() && !is_ipvs && !self.snapshot.ebpf_replaces_proxy()
    }

    pub fn configured(&self) -> impl Iterator<Item = Subject> {
        let named = self.inputs.services.iter().cloned().map(Subject::Named);
        self.inputs.ports.iter().copied().map(Subject::Configured).chain(named)
    }

    /// The probe's own replies never take the way back to clients, so that is judged apart.
    fn with_return_path(&self, found: &PortView) -> PortState {
        let mut state = found.state.clone();
        let fault = self.return_faults.get(&found.port.target.interface.address);
        if let Some((evidence, onset)) = fault.filter(|(_, onset)| *onset <= self.now && state.observation.works()) {
            let share = Share { serves: true, onset: *onset, ..Share::exactly(0, self.now) };
            match &mut state.observation.share {
                // A failure that awaits confirmation claims nothing.
                Some(measured) if self.now < *onset + LASTING => measured.low = 0,
                _ => state.observation = Observation::warn(NO_RETURN_PATH, evidence).with_share(share),
            }
        }
        state
    }

    /// What is reported of an entry of `ports`. `one_works` says whether any of them serves.
    pub fn configured_state(&self, found: Option<&PortView>, one_works: bool) -> PortState {
        let Some(found) = found else { return unproven(Server::Unknown) };
        let mut state = self.with_return_path(found);
        if state.observation.reason == PORT_NOT_SERVED {
            state.observation.evidence += &self.working_node_ports();
            // A deleted Service or a slip in the config is on every node, whose other ports still work.
            if one_works && found.port.is_excusable() {
                state.observation.outcome = Outcome::Warn;
            }
        }
        state
    }

    /// The config has put ports that were never served in place of all the old ones, and clients may still use those.
    pub fn serves_replaced_ports(&self) -> bool {
        let is_new = |subject: Subject| subject.check().is_some_and(|check| self.memory.added.contains(&check));
        let mut others = self.selection.sample.iter().chain(&INGRESS_PORTS).filter_map(|port| self.discovered(*port));
        self.configured().all(is_new) && others.any(|found| found.serves())
    }

    fn working_node_ports(&self) -> String {
        let works = |port: &&u16| self.discovered(**port).is_some_and(|found| found.state.observation.passed());
        match Vec::from_iter(self.selection.sample.iter().filter(works).map(u16::to_string)) {
            ports if ports.is_empty() => String::new(),
            ports => format!("; working NodePorts: {}", some_of(&ports)),
        }
    }

    pub fn discovered(&self, port: u16) -> Option<PortView<'a>> {
        let configured = Subject::Configured(crate::datapath::PortSpec { port, address: None });
        self.finding(&configured).or_else(|| self.finding(&Subject::Discovered(port)))
    }

    /// The `nodeports` check, and whether any of its ports serves. None while it hangs on a probe.
    /// `wiring_has_lasted` says whether damage to kube-proxy's rules has outlasted a firewall's reload.
    pub fn nodeports(&self, wiring_has_lasted: bool) -> (Option<PortState>, bool) {
        let ingress_ports = INGRESS_PORTS.into_iter().filter(|port| self.selection.is_ingress(*port, self.inputs));
        let ingress = Vec::from_iter(ingress_ports.map(|port| self.discovered(port)));
        let sample = Vec::from_iter(self.selection.sample.iter().map(|port| self.discovered(*port)));
        let one_works = ingress.iter().chain(&sample).flatten().any(PortView::serves);
        let states = |findings: &[Option<PortView>]| {
            // A Service that has no pod here is no concern of this node unless `ports` lists it.
            let counts = |found: &&PortView| {
                found.state.observation.reason != NO_LOCAL_ENDPOINTS
                    || found.port.plan.is_thorough && self.selection.witness != Some(found.port.target.address.port())
            };
            let mut states =
                Vec::from_iter(findings.iter().flatten().filter(counts).map(|found| self.with_return_path(found)));
            states.sort_by_key(|state| (severity(&state.observation), state.observation.reason.rank()));
            states
        };
        let waits = |findings: &[Option<PortView>]| findings.iter().any(Option::is_none);
        let witness = self.selection.witness.and_then(|port| self.discovered(port)).filter(PortView::serves);
        let (worst_ingress, mut sampled) = (states(&ingress).into_iter().next(), states(&sample));
        let is_troubled = |state: &PortState| matches!(state.observation.outcome, Outcome::Fail | Outcome::Warn);

        let verdict = if worst_ingress.as_ref().is_some_and(is_troubled) {
            worst_ingress
        } else if waits(&ingress) {
            None
        } else if let Some(witness) =
            witness.map(|found| self.with_return_path(&found)).or_else(|| sampled.pop_if(|it| it.observation.works()))
        {
            worst_ingress.into_iter().chain([witness]).min_by_key(|state| severity(&state.observation))
        } else if waits(&sample) {
            None
        } else {
            sampled.sort_by_key(|state| (severity(&state.observation).0, state.observation.reason.rank()));
            self.without_node_ports(sampled.into_iter().next(), worst_ingress, wiring_has_lasted)
        };
        (verdict.filter(|state| state.observation.reason != STALLED), one_works)
    }

    /// No sampled NodePort works.
    fn without_node_ports(
        &self,
        worst: Option<PortState>,
        ingress: Option<PortState>,
        wiring_has_lasted: bool,
    ) -> Option<PortState> {
        let home = &self.snapshot.network.arrivals[0];
        let has_failed = worst.as_ref().is_some_and(|state| state.observation.outcome == Outcome::Fail);
        let seen = match (self.snapshot.proxy(home.family()).as_ref().and_then(proxy_fault), worst, ingress) {
            (Some(fault), ..) if !has_failed => wiring_has_lasted.then_some(fault)?,
            // Where the ingress takes the traffic, a firewall may well keep NodePorts closed, and their pods are
            // no concern of its clients.
            (_, Some(worst), Some(_))
                if has_failed
                    && [PACKET_DROPPED, NODE_UNPROVEN, SERVER_NOT_ANSWERING].contains(&worst.observation.reason) =>
            {
                Observation::warn(worst.observation.reason, worst.observation.evidence)
            }
            (_, Some(state), _) if has_failed => return Some(state),
            (_, _, Some(state)) | (_, Some(state), _) => return Some(state),
            _ => match (&self.snapshot.rules[home.family() as usize], &home.forwarding_off) {
                (Err(unreadable), _) => unreadable.clone(),
                (_, Some(sysctl)) if self.snapshot.unknown_nat => {
                    Observation::fail(FORWARDING_OFF, format!("sysctl {sysctl} is 0"))
                }
                _ if self.snapshot.unknown_nat => {
                    Observation::unknown(NOT_FOUND, "none of kube-proxy's rules is recognised, so set `ports`")
                }
                _ => Observation::absent("no NodePort has endpoints for this node"),
            },
        };
        Some(only(Server::Unknown, seen))
    }

    /// Whether the load balancer can reach one of nodegate's own listeners.
    pub fn own_port(&self, bound: SocketAddr) -> Option<Observation> {
        let PortView { state: PortState { observation: seen, fallback, .. }, port: monitor } =
            self.finding(&Subject::Own(bound))?;
        let (Target { server, .. }, port) = (&*monitor.target, bound.port());
        let is_ours = |backend: &SocketAddr| backend.port() == port && self.snapshot.is_local(backend.ip());
        let taker = match server {
            Server::HostPort { pod } => Some(format!("the pod at {pod} has hostPort {port}")),
            Server::Service { name, .. } => Some(format!("Service {name} has port {port}")),
            _ => monitor
                .walked_to()
                .filter(|to| !is_ours(to))
                .map(|to| format!("a DNAT or REDIRECT rule sends port {port} to {to}")),
        };
        Some(match (taker, fallback) {
            (Some(taker), _) => Observation::warn(CHECK_PORT_SHADOWED, taker),
            _ if seen.reason == PACKET_DROPPED && seen.outcome == Outcome::Fail => {
                Observation::warn(CHECK_PORT_BLOCKED, format!("port {port} is stopped: {}", seen.evidence))
            }
            // That it answers from the node itself says nothing of the load balancer.
            (_, Some(why)) => why,
            _ => Observation::new(
                if seen.passed() { Outcome::Pass } else { Outcome::Unknown },
                seen.reason,
                seen.evidence,
            ),
        })
    }

    /// Whether the ports that the verdict rests on are probed from outside.
    pub fn outside_probe(&self) -> Observation {
        let counted = self.ports.values().filter(|port| port.plan.is_thorough);
        let states = Vec::from_iter(
            counted.filter_map(|port| Some((port.target.address.port(), port.state(self.memory, self.now)?))),
        );
        let fallen_back = Vec::from_iter(
            states.iter().filter_map(|(port, state)| Some((port.to_string(), state.fallback.as_ref()?))),
        );
        let home = &self.snapshot.network.arrivals[0];
        match (&home.injection, fallen_back.first()) {
            (Err(why), _) => why.clone(),
            (_, Some((_, why))) => {
                let mut ports = Vec::from_iter(fallen_back.iter().map(|(port, _)| port.as_str()));
                ports.dedup();
                let which = if ports.len() == 1 { "port" } else { "ports" };
                Observation { evidence: format!("for {which} {}, {}", some_of(&ports), why.evidence), ..(*why).clone() }
            }
            (Ok(injection), None) => {
                let link = if injection.redirect.is_some() {
                    &home.name
                } else {
                    "our own device, as the uplink would not take it"
                };
                Observation::pass(format!("from {} to {}, arriving on {link}", injection.source, home.address))
            }
        }
    }
}
