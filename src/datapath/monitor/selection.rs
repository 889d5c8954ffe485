//! Which ports are probed, and how closely.
//!
//! Discovered ports belong to strangers, and five hundred nodes probe the same pods: only a few are probed, in turn.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::context::Plan;
use crate::datapath::snapshot::{Snapshot, service_server};
use crate::datapath::target::Subject;
use crate::datapath::{Inputs, PortSpec, Server};
use crate::rules::{Endpoints, Ports};
use crate::time::Uptime;
use crate::well_known::INGRESS_PORTS;

const SAMPLE: usize = 8;
const SECOND: Duration = Duration::from_secs(1);
/// While no sampled Service works, another is tried this often.
const ROTATE_EVERY: Duration = Duration::from_secs(10);
/// Ports that are asked for share this many probes a second, until each waits the longest time.
const ASKED_RATE: u32 = 8;
const SLOWEST: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Selection {
    /// What `servers` was made from.
    source: (Vec<Arc<Ports>>, Vec<(u16, Server)>),
    /// Every discovered port.
    pub servers: BTreeMap<u16, Server>,
    /// NodePorts that have endpoints for this node.
    pub candidates: BTreeSet<u16>,
    pub sample: BTreeSet<u16>,
    /// A sampled port that works, on which `nodeports` rests.
    pub witness: Option<u16>,
    /// Sampled ports that have failed beyond the handshake. Probed with SYNs alone, they would pass again.
    pub lossy: BTreeSet<u16>,
    /// Since when kube-proxy's rules have been damaged.
    pub faulty_since: Option<Uptime>,
    /// Where the next port of the sample is looked for. Each node starts at one of its own.
    cursor: usize,
    rotated_at: Uptime,
}

impl Selection {
    pub fn new(seed: u64) -> Self {
        Self { cursor: seed as u16 as usize, ..Self::default() }
    }

    pub fn read(&mut self, snapshot: &Snapshot, now: Uptime) {
        let is_faulty = snapshot.proxy_is_faulty(snapshot.network.arrivals[0].family());
        self.faulty_since = is_faulty.then(|| self.faulty_since.unwrap_or(now));
        let on_the_host = |port: u16| {
            let mut servers =
                snapshot.network.arrivals.iter().map(|it| snapshot.server(SocketAddr::new(it.address, port)));
            Some((port, servers.find(|server| server.kind().is_some())?))
        };
        let ports = Vec::from_iter(snapshot.all_rules().map(|rules| rules.ports.clone()));
        let source = (ports, INGRESS_PORTS.into_iter().filter_map(on_the_host).collect());
        if source != self.source {
            (self.servers, self.candidates) = Default::default();
            // The later entry wins: IPv4 over IPv6, and the rule that the kernel tries first.
            for ports in source.0.iter().rev() {
                let published = ports.host_ports.iter().rev().filter(|port| !port.host.ip().is_loopback());
                self.servers.extend(published.map(|port| (port.host.port(), Server::HostPort { pod: port.pod })));
                for (port, service) in &ports.node_ports {
                    self.servers.insert(*port, service_server(service));
                    self.candidates.extend((service.endpoints == Endpoints::Some).then_some(*port));
                }
            }
            self.servers.extend(source.1.iter().cloned());
            self.source = source;
        }
        // A deleted Service is simply gone. A flushed one stays in the sample, and fails.
        self.sample.retain(|port| is_faulty || self.candidates.contains(port));
        self.fill_sample();
    }

    fn fill_sample(&mut self) {
        let count = self.candidates.len();
        for port in self.candidates.iter().cycle().skip(self.cursor % count.max(1)).take(count) {
            if self.sample.len() >= SAMPLE {
                break;
            }
            self.sample.insert(*port);
            self.cursor += 1;
        }
    }

    /// Puts a port into the sample in place of another: this one, or with None the next in turn, if that is due.
    pub fn rotate(&mut self, port: Option<u16>, now: Uptime) -> bool {
        let is_due = port.is_some()
            || (self.candidates.len() > SAMPLE && self.lossy.is_empty() && now >= self.rotated_at + ROTATE_EVERY);
        if let Some(leaving) = self.sample.iter().nth(self.cursor % SAMPLE).copied().filter(|_| is_due) {
            self.rotated_at = now;
            self.sample.remove(&leaving);
            self.sample.extend(port);
            self.fill_sample();
        }
        is_due
    }

    /// Any web server can listen on the host, so only the `ingress` check can tell whether that is the ingress.
    pub fn is_ingress(&self, port: u16, inputs: &Inputs) -> bool {
        let is_it = |server: &Server| matches!(server, Server::HostPort { .. }) || inputs.ingress_ports.contains(&port);
        INGRESS_PORTS.contains(&port) && self.servers.get(&port).is_some_and(is_it)
    }

    /// `is_probed` says which discovered ports are probed already.
    pub fn plans(&self, inputs: &Inputs, is_probed: impl Fn(u16) -> bool) -> BTreeMap<Subject, Plan> {
        let closely = Plan { interval: SECOND, is_thorough: true, explains: true, is_prompt: true, addresses: 1 };
        let lightly =
            |interval, explains, is_prompt| Plan { interval, is_thorough: false, explains, is_prompt, addresses: 1 };
        let is_listed =
            |port: &u16| self.servers.contains_key(port) || (self.faulty_since.is_some() && is_probed(*port));
        let asked = BTreeSet::from_iter(inputs.asked.iter().copied().filter(is_listed));
        let shown = self.servers.keys().filter(|port| self.servers.len() <= 2 * SAMPLE || INGRESS_PORTS.contains(port));
        let discovered = BTreeSet::from_iter(shown.chain(&self.sample).chain(&asked).copied());

        let in_turn = (2 * SECOND * (discovered.len() - asked.len()) as u32).min(3 * SLOWEST);
        let asked_every = (SECOND * asked.len() as u32 / ASKED_RATE).clamp(SECOND, SLOWEST);
        let plan = |port: u16| match (!inputs.has_ports(), self.sample.contains(&port)) {
            (true, _) if self.witness == Some(port) || self.is_ingress(port, inputs) => closely,
            (true, true) if self.lossy.contains(&port) => closely,
            (true, true) if self.witness.is_none() => lightly(2 * SECOND, true, true),
            _ if asked.contains(&port) => lightly(asked_every, true, asked_every == SECOND),
            // The `ingress` check goes by these.
            _ if INGRESS_PORTS.contains(&port) => lightly(2 * SECOND, false, true),
            (counts, is_sampled) => lightly(in_turn, counts && is_sampled, false),
        };
        let is_configured = |port: &u16| inputs.ports.contains(&PortSpec { port: *port, address: None });
        let own = inputs.own_ports.iter().filter(|bound| !bound.ip().to_canonical().is_loopback());
        (discovered.iter().filter(|port| !is_configured(port)).map(|port| (Subject::Discovered(*port), plan(*port))))
            .chain(inputs.ports.iter().map(|spec| (Subject::Configured(*spec), closely)))
            .chain(inputs.services.iter().map(|name| (Subject::Named(name.clone()), closely)))
            .chain(own.map(|bound| (Subject::Own(*bound), lightly(SLOWEST, true, true))))
            .collect()
    }
}
