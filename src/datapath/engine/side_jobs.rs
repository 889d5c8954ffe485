//! Work besides the examination of ports: surveys, proof of a service proxy, and the search for an open NodePort.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::Instant;

use super::{Done, Engine};
use crate::datapath::judge::USUAL_NODE_PORTS;
use crate::datapath::node::Node;
use crate::datapath::probe::{Door, Volley, Way};
use crate::kernel::net::Answer;
use crate::rules::{Endpoints, Need, Wiring};

const SCOUT_EVERY: Duration = Duration::from_secs(30);
const SCOUT_BATCH: usize = 128;

#[derive(Default)]
pub struct Running {
    /// When the survey that is under way began.
    survey: Option<Instant>,
    survey_again: bool,
    /// When the last finished one began.
    surveyed: Option<Instant>,
    pub proof: bool,
    scouting: bool,
    scouted: Option<Instant>,
}

impl Running {
    pub fn surveyed_since(&self, since: Option<Instant>, and: Duration) -> bool {
        self.surveyed.zip(since).is_some_and(|(surveyed, since)| surveyed >= since + and)
    }

    pub fn rearm_scout(&mut self, rearm: bool) {
        self.scouted.take_if(|_| rearm);
    }
}

impl Engine<'_> {
    pub(super) fn start_survey(&mut self) {
        self.side_jobs.survey_again = self.side_jobs.survey.is_some();
        if self.side_jobs.survey.is_none() {
            self.side_jobs.survey = Some(Instant::now());
            self.jobs.push(self.node.survey(Need::Routine).map(|()| Done::Surveyed).boxed_local());
        }
    }

    pub(super) fn surveyed(&mut self) {
        self.side_jobs.surveyed = self.side_jobs.survey.take();
        self.choose_subjects();
        if self.side_jobs.survey_again {
            self.start_survey();
        }
    }

    /// Until some Service has worked, tries the two that every cluster has.
    pub(super) fn seek_proof(&mut self) {
        let (node, view) = (self.node, self.node.view.borrow());
        let intact =
            view.surveys().filter(|survey| survey.proxy.as_ref().is_some_and(|proxy| proxy.wiring == Wiring::Intact));
        let services = intact.flat_map(|survey| survey.ports.dns.iter().chain(&survey.ports.api));
        let targets: Vec<_> =
            services.filter(|(_, service)| service.endpoints == Endpoints::Some).map(|(at, _)| *at).collect();
        if view.proof.is_some() || targets.is_empty() || std::mem::replace(&mut self.side_jobs.proof, true) {
            return;
        }
        let tries = targets.into_iter().map(move |target| async move {
            if matches!(Volley::ONE.patient(800).inside(target).await, Ok(Answer::Accepted)) {
                node.prove(|| format!("ClusterIP {target} has answered"));
            }
        });
        self.jobs.push(join_all(tries).map(|_| Done::ProofSought).boxed_local());
    }

    /// A firewall may admit only the NodePorts that the load balancer uses, and the sample may have none of them.
    /// With `blind`, no rule was recognised, and a future kube-proxy may still be serving some of the usual range.
    /// Returns whether the verdict must wait for the search.
    pub(super) fn scout(&mut self, blind: bool) -> bool {
        let first = self.side_jobs.scouted.is_none();
        if !self.side_jobs.scouting && self.side_jobs.scouted.is_none_or(|at| at.elapsed() > SCOUT_EVERY) {
            let unsampled = self.discovered.candidates.difference(&self.discovered.sample).copied();
            let ports: Vec<_> = if blind { self.without_listeners(USUAL_NODE_PORTS) } else { unsampled.collect() };
            if !ports.is_empty() {
                self.side_jobs.scouting = true;
                self.jobs.push(search(self.node, ports).map(Done::Scouted).boxed_local());
            }
        }
        first && self.side_jobs.scouting
    }

    fn without_listeners(&self, ports: impl Iterator<Item = u16>) -> Vec<u16> {
        let view = self.node.view.borrow();
        ports.filter(|port| !view.is_listening(*port)).collect()
    }

    pub(super) fn scouted(&mut self, found: Option<u16>) {
        (self.side_jobs.scouting, self.side_jobs.scouted) = (false, Some(Instant::now()));
        if let Some(port) = found {
            self.discovered.sample.pop_first();
            self.discovered.sample.insert(port);
            self.choose_subjects();
        }
    }
}

async fn search(node: &Node, ports: Vec<u16>) -> Option<u16> {
    let aim = node.view.borrow().aims.first()?.clone();
    any_open(&node.outside.door(&aim, Way::default()).ok()?, aim.address, &ports).await
}

/// One SYN to each port until one is accepted. Where the firewall drops them, they reach nobody.
async fn any_open(door: &Door, address: IpAddr, ports: &[u16]) -> Option<u16> {
    let mut flying = FuturesUnordered::new();
    let mut batches = ports.chunks(SCOUT_BATCH).peekable();
    while let Some(batch) = batches.next() {
        flying.extend(batch.iter().map(|port| async move {
            let answer = Volley::ONE.outside(door, SocketAddr::new(address, *port)).await;
            matches!(answer, Ok(Answer::Accepted)).then_some(*port)
        }));
        let pause = Duration::from_millis(if batches.peek().is_some() { 10 } else { 1000 });
        let accepted = async {
            while let Some(answer) = flying.next().await {
                if answer.is_some() {
                    return answer;
                }
            }
            None
        };
        if let Ok(Some(port)) = tokio::time::timeout(pause, accepted).await {
            return Some(port);
        }
    }
    None
}
