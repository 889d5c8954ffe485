//! Puts the findings together for the daemon.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::discovered::unproven;
use super::{Engine, Slot};
use crate::datapath::examine::Subject;
use crate::datapath::probe::Way;
use crate::datapath::{Report, Server};
use crate::health::Observation;
use crate::health::catalogue::datapath::NO_LOCAL_ENDPOINTS;

/// How long the first report waits for the ports that the verdict rests on.
const FIRST_REPORT: Duration = Duration::from_millis(2500);

/// Far longer than any examination takes.
const STUCK: Duration = Duration::from_secs(60);

pub struct Publisher {
    reports: watch::Sender<Option<Arc<Report>>>,
    started: Instant,
}

impl Publisher {
    pub fn new(reports: watch::Sender<Option<Arc<Report>>>) -> Self {
        Self { reports, started: Instant::now() }
    }

    /// Sends a report if it has news, or as a sign of life.
    pub(super) fn offer(&mut self, engine: &mut Engine, heartbeat: bool) {
        if engine.is_stuck() {
            return;
        }
        let last = self.reports.borrow().clone();
        if last.is_none() && !engine.has_verdicts() && self.started.elapsed() < FIRST_REPORT {
            return;
        }
        let report = engine.report(last.as_deref().filter(|_| !heartbeat));
        if heartbeat || !last.is_some_and(|last| says_the_same(&last, &report)) {
            self.reports.send_replace(Some(Arc::new(report)));
        }
    }
}

fn says_the_same(a: &Report, b: &Report) -> bool {
    Arc::ptr_eq(&a.discovered, &b.discovered)
        && a.refreshed == b.refreshed
        && (&a.outside_probe, &a.configured, &a.nodeports) == (&b.outside_probe, &b.configured, &b.nodeports)
        && (&a.own_ports, a.vouched, &a.proxy_proof, &a.memory) == (&b.own_ports, b.vouched, &b.proxy_proof, &b.memory)
}

impl Engine<'_> {
    /// Old findings must not be passed off as a sign of life.
    fn is_stuck(&self) -> bool {
        let overdue =
            |slot: &Slot| slot.record.is_none() && slot.started.is_some_and(|started| started.elapsed() > STUCK);
        self.slots.values().any(overdue)
    }

    fn has_verdicts(&self) -> bool {
        self.discovered.nodeports.is_some()
            && self.slots.iter().all(|(subject, slot)| slot.finding.is_some() || !self.gates_alone(*subject))
    }

    fn report(&mut self, last: Option<&Report>) -> Report {
        let mut discovered = self.discovered_states();
        let inputs = self.node.view.borrow().inputs.clone();
        let state = |subject| Some(self.slots.get(&subject)?.finding.as_ref()?.state.clone());
        let mut configured: std::collections::BTreeMap<_, _> = (inputs.ports.iter())
            .map(|spec| (*spec, state(Subject::Configured(*spec)).unwrap_or_else(|| unproven(Server::Unknown))))
            .collect();
        for (port, evidence) in &inputs.terminating {
            let configured = configured.iter_mut().filter(|(spec, _)| spec.port == *port).map(|(_, state)| state);
            let states = configured.chain(Arc::make_mut(&mut discovered).get_mut(port));
            for state in states.filter(|state| matches!(state.server, Server::Service { local: true, .. })) {
                state.observation = Observation::fail(NO_LOCAL_ENDPOINTS, evidence);
            }
        }
        let own_ports =
            inputs.own_ports.iter().filter_map(|bound| Some((bound.port(), state(Subject::Own(*bound))?.observation)));
        let nodeports = self.discovered.nodeports.clone().unwrap_or_else(|| unproven(Server::Unknown).observation);
        let outside_probe = self.outside_probe(last);
        let view = self.node.view.borrow();
        Report {
            outside_probe,
            vouched: nodeports.passed() || configured.values().any(|state| state.observation.passed()),
            own_ports: own_ports.collect(),
            configured,
            discovered,
            nodeports,
            proxy_proof: view.proof.clone(),
            memory: view.memory.clone(),
            took: self.took,
            refreshed: self.refreshed,
        }
    }

    fn outside_probe(&self, last: Option<&Report>) -> Observation {
        let counts = |subject: Subject| !matches!(subject, Subject::Own(_)) && self.matters(subject);
        let findings =
            self.slots.iter().filter(|(subject, _)| counts(**subject)).filter_map(|(_, slot)| slot.finding.as_ref());
        if let Some(fall_back) = findings.filter_map(|finding| finding.fall_back.clone()).next() {
            return fall_back;
        }
        if let Some(last) = last.filter(|last| last.outside_probe.passed()) {
            return last.outside_probe.clone();
        }
        let Some(aim) = self.node.view.borrow().aims.first().cloned() else {
            return unproven(Server::Unknown).observation;
        };
        self.node.outside.door(&aim, Way::default()).map_or_else(
            |why| why,
            |door| {
                let link = if door.as_uplink() { &aim.uplink_name } else { "our own device" };
                let why =
                    if aim.strict { format!(", as {} has strict rp_filter", aim.uplink_name) } else { String::new() };
                Observation::pass(format!("from {} to {}, arriving on {link}{why}", door.source(), aim.address))
            },
        )
    }
}
