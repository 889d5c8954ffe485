//! When a report goes out, and what is held back from it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::event::{Action, Scan};
use super::reader::Reader;
use super::summary::{PortView, Summary, severity, unproven};
use crate::datapath::target::Subject;
use crate::datapath::{Path, PortSpec, PortState, Report, Server};
use crate::health::catalogue::checks::STALLED;
use crate::health::catalogue::datapath::{PACKET_DROPPED, PORT_UNPROVEN};
use crate::health::{Outcome, names};
use crate::time::{Uptime, whole_second};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// News that comes in bunches goes out together.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
/// How long the first report waits for the ports that the verdict rests on.
const FIRST_REPORT: Duration = Duration::from_millis(2500);
/// Damage to kube-proxy's rules or to the way back must last this long, which a reload or a DHCP renewal does not.
pub const LASTING: Duration = Duration::from_millis(600);
/// The list of all discovered ports is long, so without news its shares and latencies are renewed only this often.
const DISCOVERED_EVERY: Duration = Duration::from_secs(5);
const SCAN_EVERY: Duration = Duration::from_secs(30);

pub struct Publisher {
    pub refreshed: u64,
    started_at: Uptime,
    /// When a report was last considered, and whether one has ever gone out.
    tried_at: Uptime,
    has_published: bool,
    has_news: bool,
    discovered: Option<(Arc<BTreeMap<u16, PortState>>, Uptime)>,
    /// The last verdict on `nodeports`.
    nodeports: Option<PortState>,
    /// The search for a NodePort that the firewall admits: whether it is under way, and when one last found none.
    is_scanning: bool,
    scanned_at: Option<Uptime>,
}

impl Publisher {
    pub fn new(now: Uptime) -> Self {
        Self {
            refreshed: 0,
            started_at: now,
            tried_at: now,
            has_published: false,
            has_news: false,
            discovered: None,
            nodeports: None,
            is_scanning: false,
            scanned_at: None,
        }
    }

    pub fn hurry(&mut self) {
        self.has_news = true;
    }

    pub fn discovered_changed(&mut self) {
        (self.discovered, self.has_news) = (None, true);
    }

    pub fn scanned(&mut self, found: bool, now: Uptime) {
        (self.is_scanning, self.scanned_at, self.has_news) = (false, (!found).then_some(now), true);
    }

    pub fn all_sampled_are_down(&self) -> bool {
        self.nodeports.as_ref().is_some_and(|state| state.observation.outcome == Outcome::Warn)
    }

    pub fn wake_at(&self) -> Uptime {
        if self.has_news { self.tried_at + SHORTEST_PAUSE } else { whole_second(self.tried_at + HEARTBEAT) }
    }

    pub fn publish(
        &mut self,
        summary: Option<&Summary>,
        reader: &Reader,
        proof: &Option<String>,
        nodes: &Arc<[IpAddr]>,
        now: Uptime,
    ) -> Vec<Action> {
        (self.tried_at, self.has_news) = (now, false);
        let Some(summary) = summary else { return Vec::new() };
        let mut actions = Vec::new();
        let findings = Vec::from_iter(summary.configured().map(|subject| (subject.clone(), summary.finding(&subject))));
        let mut port_works = findings.iter().flat_map(|(_, it)| it).any(PortView::serves);
        let (mut checks, mut configured) = (BTreeMap::<String, PortState>::new(), BTreeMap::new());
        for (subject, found) in &findings {
            let (state, check) =
                (summary.configured_state(found.as_ref(), port_works), subject.check().unwrap_or_default());
            if checks.get(&check).is_none_or(|other| severity(&state.observation) < severity(&other.observation)) {
                checks.insert(check, state.clone());
            }
            match (subject, found.as_ref().map_or(0, |it| it.port.target.address.port())) {
                (Subject::Configured(spec), _) => configured.insert(*spec, state),
                // A Service that the rules do not have.
                (_, 0) => None,
                (_, port) => configured.insert(PortSpec { port, address: None }, state),
            };
        }
        checks.retain(|_, state| ![PORT_UNPROVEN, STALLED].contains(&state.observation.reason));
        let mut is_complete = findings.iter().all(|(_, found)| found.is_some()) && reader.has_listed_nodes();
        if summary.inputs.has_ports() {
            self.nodeports = None;
            port_works |= summary.serves_replaced_ports();
        } else {
            let wiring_has_lasted = summary.selection.faulty_since.is_some_and(|since| reader.as_of >= since + LASTING);
            let verdict;
            (verdict, port_works) = summary.nodeports(wiring_has_lasted);
            let verdict = verdict.filter(|state| !self.waits_for_scan(state, summary, &mut actions));
            is_complete &= verdict.is_some();
            // Ports that have just appeared keep a booting node out until they have been probed.
            let is_new = self.nodeports.as_ref().is_none_or(|last| last.observation.outcome == Outcome::Absent);
            self.nodeports = verdict.clone().or(self.nodeports.take());
            checks.extend(
                verdict.or(is_new.then(|| unproven(Server::Unknown))).map(|state| (names::NODEPORTS.into(), state)),
            );
        }
        self.has_published |= is_complete || now >= self.started_at + FIRST_REPORT;
        if !self.has_published {
            return actions;
        }

        actions.push(Action::Publish(Box::new(Report {
            outside_probe: summary.outside_probe(),
            checks,
            configured,
            discovered: self.discovered(summary),
            own_ports: summary
                .inputs
                .own_ports
                .iter()
                .filter_map(|bound| Some((bound.port(), summary.own_port(*bound)?)))
                .collect(),
            listeners: summary.snapshot.listeners.clone(),
            port_works,
            proxy_proof: proof.clone(),
            nodes: nodes.clone(),
            refreshed: self.refreshed,
            memory: summary.memory.clone(),
        })));
        actions
    }

    /// A firewall may admit only the NodePorts that the load balancer uses, and the sample may have none of them.
    /// So before it is blamed, every other NodePort gets one probe.
    fn waits_for_scan(&mut self, verdict: &PortState, summary: &Summary, actions: &mut Vec<Action>) -> bool {
        let is_blocked = verdict.observation.reason == PACKET_DROPPED
            && !verdict.observation.works()
            && summary.selection.witness.is_none();
        let (true, Path::Outside(injection, at)) = (is_blocked, verdict.path) else {
            self.scanned_at.take_if(|_| verdict.observation.works());
            return false;
        };
        let others = summary.selection.candidates.difference(&summary.selection.sample);
        if !self.is_scanning && self.scanned_at.is_none_or(|last| summary.now >= last + SCAN_EVERY) {
            let paths = Vec::from_iter(others.map(|port| Path::Outside(injection, SocketAddr::new(at.ip(), *port))));
            self.is_scanning = !paths.is_empty();
            actions.extend(self.is_scanning.then_some(Action::Scan(Scan::NodePorts, paths)));
        }
        self.is_scanning && self.scanned_at.is_none()
    }

    fn discovered(&mut self, summary: &Summary) -> Arc<BTreeMap<u16, PortState>> {
        self.discovered.take_if(|(_, at)| summary.now >= *at + DISCOVERED_EVERY);
        let build = || {
            let mut states = BTreeMap::from_iter(
                summary.selection.servers.iter().map(|(port, server)| (*port, unproven(server.clone()))),
            );
            // A port whose rules were flushed is still probed, and fails.
            let probed = summary.ports.keys().filter_map(|id| match id.subject {
                Subject::Discovered(port) => Some(port),
                Subject::Configured(PortSpec { port, address: None }) => {
                    Some(port).filter(|port| summary.selection.servers.contains_key(port))
                }
                _ => None,
            });
            states.extend(probed.filter_map(|port| Some((port, summary.discovered(port)?.state))));
            (Arc::new(states), summary.now)
        };
        self.discovered.get_or_insert_with(build).0.clone()
    }
}
