//! One look at one port: a single probe while it works, and an investigation when it does not.

mod backends;
mod clients;
mod foresee;
mod gather;
mod investigate;
mod passed;
mod place;

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::join_all;
pub use place::aims_of;
use tokio::time::Instant;

use super::judge::{self, Serving, Verdict};
use super::node::{Aim, Node};
use super::probe::{Door, Volley, Way};
use super::{PortSpec, PortState, Server};
use crate::health::Observation;
use crate::health::catalogue::checks::PROBE_ERROR;
use crate::kernel::net::Answer;
use crate::rules::{Backends, Need, Path, RateLimit, Service};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Configured(PortSpec),
    Discovered(u16),
    /// One of nodegate's own listeners.
    Own(SocketAddr),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub state: PortState,
    /// Why the probe from the node itself decided, if it did.
    pub fall_back: Option<Observation>,
}

/// What is remembered of a port between looks, by the address that is aimed at.
#[derive(Default)]
pub struct Record(BTreeMap<IpAddr, Lane>);

#[derive(Default)]
struct Lane {
    /// Another address of the node, where the port was found to be served.
    moved: Option<Aim>,
    way: Way,
    /// A rate limit that the probes would share with clients, and when that was read.
    limit: Option<(Option<RateLimit>, Stamp)>,
    worked: bool,
    /// Whether the outside probe arrived as the uplink when it last passed.
    passed_outside: Option<bool>,
    last: Option<investigate::Last>,
    errors: u8,
    backends: Option<(Service, Backends, Stamp)>,
    hops: backends::Hops,
    path: Option<(Path, Stamp)>,
    foresight: foresee::Foresight,
    clients: clients::Clients,
}

/// When something was learnt, by the clock and by the node's count of changes.
#[derive(Clone, Copy)]
struct Stamp(Instant, u64);

impl Stamp {
    fn now(node: &Node) -> Self {
        Self(Instant::now(), node.changes.get())
    }

    /// The node has changed since, and at least this much time has passed.
    fn outdated(self, node: &Node, after: Duration) -> bool {
        self.1 != node.changes.get() && self.0.elapsed() >= after
    }
}

struct Exam<'a> {
    node: &'a Node,
    subject: Subject,
    /// Somebody acts on the result, so it is worth a trace and a look at conntrack.
    matters: bool,
    lane: &'a mut Lane,
    /// The address that the lane belongs to.
    home: Aim,
    /// The same, unless the port is served at another.
    aim: Aim,
    target: SocketAddr,
    /// The target is one of this node's addresses.
    local: bool,
    serving: Serving,
}

/// What an examination needs to go on, or to start again.
enum Step {
    Done(Verdict),
    /// The node changed under the probes, so their failure proves nothing.
    Again,
}

pub async fn examine(node: &Node, subject: Subject, matters: bool, record: &mut Record) -> Option<Finding> {
    let aims = place::aims_of(node, subject);
    record.0.retain(|address, _| aims.iter().any(|aim| aim.address == *address));
    let looks = aims.into_iter().map(|aim| {
        let mut lane = record.0.remove(&aim.address).unwrap_or_default();
        async move { (aim.address, look(node, subject, matters, aim, &mut lane).await, lane) }
    });
    let mut findings = Vec::new();
    for (address, finding, lane) in join_all(looks.collect::<Vec<_>>()).await {
        findings.extend(finding.map(|finding| (finding, lane.worked)));
        record.0.insert(address, lane);
    }
    let chosen = judge::across_addresses(findings.iter().map(|(found, worked)| (&found.state.observation, *worked)))?;
    Some(findings.swap_remove(chosen).0)
}

/// None: nothing could be concluded this time, so the last finding stands.
async fn look(node: &Node, subject: Subject, matters: bool, mut home: Aim, lane: &mut Lane) -> Option<Finding> {
    const PATIENCE: u8 = 4;
    for _ in 0..PATIENCE {
        let mut exam = Exam::place(node, subject, matters, home.clone(), lane);
        if !exam.local {
            // Only the rules keep a packet to a foreign address from leaving the node, so they must be current.
            node.survey(Need::Routine).await;
            exam.locate();
        }
        let door = exam.prepare().await;
        let verdict = match exam.routine(door.as_ref().ok()).await {
            Ok(Step::Done(verdict)) => verdict,
            Ok(Step::Again) => {
                home = place::aims_of(node, subject).into_iter().find(|aim| aim.address == home.address)?;
                continue;
            }
            Err(error) => {
                exam.lane.errors = exam.lane.errors.saturating_add(1);
                node.reorient();
                let unknown = Observation::unknown(PROBE_ERROR, format!("cannot probe: {error}"));
                return (exam.lane.errors >= PATIENCE).then(|| exam.finding(unknown.into(), door.err()));
            }
        };
        exam.lane.errors = 0;
        return Some(exam.finding(verdict, door.err()));
    }
    None
}

impl Exam<'_> {
    async fn routine(&mut self, door: Option<&Door>) -> io::Result<Step> {
        if self.serving == Serving::Ourselves {
            return Ok(Step::Done(judge::judge(&self.basics())));
        }
        let troubled = self.lane.last.as_ref().map(|last| last.worked_inside);
        for volley in [Volley::ONE, Volley::of(1, 2)].into_iter().take(if troubled.is_some() { 1 } else { 2 }) {
            if self.probe(door, volley).await? == Answer::Accepted {
                return Ok(self.passed(door).await);
            }
        }
        let Some(worked_inside) = troubled else {
            if self.lane.worked {
                self.node.alarm.notify_one();
            }
            return self.investigate(door).await;
        };
        let volley = if worked_inside { Volley::of(3, 1) } else { Volley::ONE };
        let works_inside = door.is_some() && self.probe(None, volley).await? == Answer::Accepted;
        match &self.lane.last {
            Some(last) if works_inside == worked_inside && !self.is_due(last) => Ok(Step::Done(last.verdict.clone())),
            _ => self.investigate(door).await,
        }
    }

    /// From outside if there is a door, else from the node itself.
    async fn probe(&self, door: Option<&Door>, volley: Volley) -> io::Result<Answer> {
        match door {
            Some(door) => volley.outside(door, self.target).await,
            None if self.may_probe_inside() => volley.inside(self.target).await,
            None => Ok(Answer::Refused),
        }
    }

    fn finding(&self, verdict: Verdict, no_door: Option<Option<Observation>>) -> Finding {
        let Verdict { observation, doubt } = verdict;
        let unexplained = self.serving == Serving::Nothing && observation.passed();
        let server = if unexplained { Server::Unknown } else { self.serving.server() };
        // Under policy Local, a connection from this node to its own address would reach other nodes' pods too.
        let exchange_at = match &server {
            Server::Service { local: true, backends, .. } => backends.first().copied(),
            _ => self.may_probe_inside().then_some(self.target),
        };
        let fall_back = doubt.map(judge::inconclusive).or(no_door.flatten());
        Finding { state: PortState { server, observation, exchange_at }, fall_back }
    }
}
