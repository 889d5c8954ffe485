//! Real clients outrank our probe: they may be getting through, and their addresses may be let in where ours is not.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::try_join_all;
use ipnet::IpNet;
use tokio::time::Instant;

use super::backends::Surroundings;
use super::{Exam, Stamp, Step, Subject};
use crate::datapath::judge::{self, Evidence, Serving};
use crate::datapath::node::{Node, is_outsider};
use crate::datapath::probe::{Door, Way};
use crate::health::Observation;
use crate::kernel::net::{Answer, sysctl};
use crate::kernel::netfilter::Arrivals;

/// How long a client's success speaks for a port that the node itself cannot reach either.
const FRESH: Duration = Duration::from_secs(10);
/// Of each kind of address to borrow.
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

    /// Tries other source addresses, and keeps one that the firewall admits. None: there is none.
    pub(super) async fn other_source(&mut self, evidence: &Evidence, clients: &[IpAddr]) -> io::Result<Option<Step>> {
        // To a dead pod, the "host unreachable" would come seconds later, and go to the address's owner.
        let pod_is_there = matches!(self.serving, Serving::HostPort(pod) if sysctl::is_neighbour(pod.ip()));
        let promising = evidence.path.stop.is_some() || evidence.inside == Answer::Accepted || pod_is_there;
        if evidence.outside.is_none() || judge::evident_cause(evidence).is_some() || !promising && clients.is_empty() {
            return Ok(None);
        }
        // A limit for each address would charge our probes to its owner.
        if evidence.path.stop.as_ref().is_some_and(|stop| stop.random) {
            return Ok(None);
        }
        let checkers = self.node.view.borrow().inputs.checkers.clone();
        let checkers = checkers.iter().filter(|checker| checker.to == self.home.address).map(|checker| checker.from);
        let known = checkers.take(FEW).chain(clients.iter().copied()).map(|source| (source, false));
        let borrowed = known
            .chain(self.admitted_ranges(evidence))
            .filter(|(source, _)| source.is_ipv4() == self.target.is_ipv4() && is_outsider(&self.node.net, *source))
            .map(|(source, guessed)| (Some(source), guessed));
        let mut doors: Vec<(Way, bool, Door)> = Vec::new();
        for (source, guessed) in [(None, false)].into_iter().chain(borrowed) {
            let way = Way { source, ..self.lane.way };
            if way != self.lane.way && doors.iter().all(|(known, ..)| *known != way) {
                doors.extend(self.node.outside.door(&self.aim, way).ok().map(|door| (way, guessed, door)));
            }
        }
        let answers = try_join_all(doors.iter().map(|(.., door)| self.volley(2).outside(door, self.target))).await?;
        let passed = answers.iter().position(|answer| *answer == Answer::Accepted);
        let chosen = match passed {
            None => self.let_through(evidence, doors.iter().map(|(.., door)| door)).await,
            passed => passed,
        };
        let Some(chosen) = chosen else {
            return Ok(None);
        };
        let (way, guessed, door) = doors.swap_remove(chosen);
        (self.lane.way, self.lane.guessed, self.lane.own_source_tried) = (way, guessed, Some(Stamp::now(self.node)));
        self.lane.path = None;
        Ok(Some(if passed.is_some() { self.passed(Some(&door)).await } else { Step::Again }))
    }

    /// With the pods dead no source gets an answer, and a rule that stops only our own must not take the blame.
    async fn let_through(&self, evidence: &Evidence, doors: impl Iterator<Item = &Door>) -> Option<usize> {
        evidence.path.stop.as_ref().filter(|stop| stop.source_matters && self.lane.way.source.is_none())?;
        for (index, door) in doors.enumerate() {
            let stop = self.node.walk(door.syn(door.flow(self.target))).await.stop;
            // A rule that could not be read, such as one with a set, may admit it: a trace will tell.
            if stop.is_none_or(|stop| !stop.certain) {
                return Some(index);
            }
        }
        None
    }

    /// An address from each range that the firewall names and that may be the clients', with whether it is a guess.
    /// A single host or a part of our subnet would be the load balancer, so it counts only until that has checked.
    fn admitted_ranges(&self, evidence: &Evidence) -> Vec<(IpAddr, bool)> {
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
        candidates.filter(usable).take(2 * FEW).collect()
    }
}
