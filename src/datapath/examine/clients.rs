//! Real clients outrank our probe: they may be getting through, and their addresses may be let in where ours is not.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use tokio::time::Instant;

use super::backends::Surroundings;
use super::{Exam, Subject};
use crate::datapath::judge::Evidence;
use crate::datapath::node::{Node, is_outsider};
use crate::datapath::probe::Door;
use crate::health::Observation;
use crate::kernel::netfilter::Arrivals;

/// How long a client's success speaks for a port that the node itself cannot reach either.
const FRESH: Duration = Duration::from_secs(10);
/// Of each kind of address to try on paper.
const FEW: usize = 3;

#[derive(Default)]
pub struct Clients {
    arrivals: Option<Arrivals>,
    excuse: Option<Excuse>,
}

/// A failure of our probe through which clients were seen to connect.
struct Excuse {
    failure: Observation,
    sightings: u8,
    last: Instant,
}

impl Clients {
    pub async fn adopt(&mut self, watching: Option<impl Future<Output = Option<Arrivals>>>) {
        if let Some(watching) = watching {
            self.arrivals = watching.await;
        }
    }

    /// A few hosts outside that have connected to the target since the last look.
    pub async fn look(&mut self, node: &Node, target: SocketAddr) -> Vec<IpAddr> {
        let Some(mut arrivals) = self.arrivals.take() else { return Vec::new() };
        let (found, arrivals) = node.rules.run(move |_| (arrivals.since_last_look(), arrivals)).await;
        self.arrivals = Some(arrivals);
        let mut sources: Vec<_> =
            found.unwrap_or_default().into_iter().filter(|(_, to)| *to == target).map(|(from, _)| from.ip()).collect();
        sources.sort_unstable();
        sources.dedup();
        sources.into_iter().filter(|source| is_outsider(&node.net, *source)).take(FEW).collect()
    }

    /// Whether clients disprove this failure. It stays disproved when they pause, for a node that is out gets none.
    pub fn outrank(&mut self, seen: bool, failure: &Observation, works_inside: bool) -> bool {
        self.excuse.take_if(|excuse| excuse.failure != *failure);
        if seen {
            let sightings = self.excuse.as_ref().map_or(1, |excuse| excuse.sightings.saturating_add(1));
            self.excuse = Some(Excuse { failure: failure.clone(), sightings, last: Instant::now() });
        }
        // One sighting may be of a handshake that was under way when the fault came.
        let proven = self.excuse.as_ref().filter(|excuse| excuse.sightings > 1);
        seen || proven.is_some_and(|excuse| works_inside || excuse.last.elapsed() < FRESH)
    }

    pub fn have_been_seen(&self) -> bool {
        self.excuse.is_some()
    }

    pub fn are_settled(&self, works_inside: bool) -> bool {
        works_inside && self.excuse.as_ref().is_some_and(|excuse| excuse.sightings > 1)
    }
}

impl Exam<'_> {
    /// Starts at once to note the connections that exist, unless that has been done for this failure.
    pub(super) fn watch_clients(&mut self, wanted: bool) -> Option<impl Future<Output = Option<Arrivals>> + use<>> {
        let (family, port) = (self.aim.family(), self.target.port());
        self.lane.clients.arrivals.take_if(|_| !wanted);
        (wanted && self.lane.clients.arrivals.is_none())
            .then(|| self.node.rules.run(move |_| Arrivals::watch(family, port).ok()))
    }

    /// Whether the rule that stops our address lets the load balancer or a range of clients through.
    /// It is read on paper: a probe from their addresses would get them banned or throttled.
    pub(super) async fn admits_others(&self, evidence: &Evidence, door: Option<&Door>) -> bool {
        let (Some(door), Some(true)) = (door, evidence.path.stop.as_ref().map(|stop| stop.source_matters)) else {
            return false;
        };
        let checkers = self.node.view.borrow().inputs.checkers.clone();
        let checkers = checkers.iter().filter(|checker| checker.to == self.home.address).map(|checker| checker.from);
        for source in checkers.take(FEW).chain(self.admitted_ranges(evidence)) {
            let mut syn = door.syn(door.flow(self.target));
            syn.source.set_ip(source);
            if self.node.walk(syn).await.stop.is_none_or(|stop| !stop.certain) {
                return true;
            }
        }
        false
    }

    /// An address from each range that the firewall names and that may be the clients'.
    /// A single host or a part of our subnet would be the load balancer, so it counts only until that has checked.
    fn admitted_ranges(&self, evidence: &Evidence) -> Vec<IpAddr> {
        let Some(stop) = evidence.path.stop.as_ref().filter(|stop| !stop.sources.is_empty()) else { return Vec::new() };
        if matches!(self.subject, Subject::Own(_)) {
            return Vec::new();
        }
        let mut cluster = Surroundings::read(&self.node.net).pod_addresses();
        cluster.extend(self.serving.backends().iter().map(SocketAddr::ip));
        cluster.extend(self.node.view.borrow().surveys().filter_map(|survey| Some(survey.ports.api.as_ref()?.0.ip())));
        let is_clusters =
            |range: &IpNet| !range.contains(&self.aim.address) && cluster.iter().any(|ip| range.contains(ip));
        let ranges = stop.sources.iter().filter(|range| range.prefix_len() > 0 && !is_clusters(range));
        let is_guess = |range: &IpNet| range.prefix_len() == range.max_prefix_len() || self.aim.subnet.contains(range);
        let candidates = ranges.map(|range| (range.network(), is_guess(range)));
        let usable = |(source, guessed): &(IpAddr, bool)| {
            !(*guessed && self.aim.checked) && is_outsider(&self.node.net, *source)
        };
        candidates.filter(usable).map(|(source, _)| source).take(2 * FEW).collect()
    }
}
