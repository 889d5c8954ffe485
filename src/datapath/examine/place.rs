//! At which address a port is probed, what serves it there, and by which way probes go in.

use std::net::SocketAddr;
use std::time::Duration;

use super::{Exam, Lane, Stamp, Subject};
use crate::datapath::judge::{self, Serving};
use crate::datapath::node::{self, Aim, Node};
use crate::datapath::probe::{Door, Volley};
use crate::datapath::{PortSpec, ServerKind};
use crate::health::Observation;
use crate::kernel::net::Answer;
use crate::kernel::netfilter::Family;
use crate::rules::{Endpoints, Wiring};

/// A limit that allows a packet this often has room for our probes.
const GENEROUS_LIMIT: Duration = Duration::from_millis(5);

impl Subject {
    pub fn port(self) -> u16 {
        match self {
            Self::Configured(PortSpec { port, .. }) | Self::Discovered(port) => port,
            Self::Own(bound) => bound.port(),
        }
    }

    fn address(self) -> Option<std::net::IpAddr> {
        match self {
            Self::Configured(spec) => spec.address,
            Self::Discovered(_) => None,
            Self::Own(bound) => Some(bound.ip()).filter(|address| !address.is_unspecified()),
        }
        .map(|address| address.to_canonical())
    }
}

pub fn aims_of(node: &Node, subject: Subject) -> Vec<Aim> {
    let mut aims = node.view.borrow().aims.clone();
    let Some(address) = subject.address() else {
        if matches!(subject, Subject::Own(SocketAddr::V4(_))) {
            aims.retain(|aim| aim.family() == Family::V4);
        }
        return aims;
    };
    let has_it = |aim: &Aim| aim.address == address;
    let aim = (aims.iter().find(|aim| has_it(aim)).cloned())
        .or_else(|| node.net.is_local(address).then(|| node::others(&node.net).into_iter().find(has_it))?)
        .or_else(|| aims.iter().find(|aim| aim.family() == Family::of(address)).cloned())
        .or_else(|| node::primary(&node.net, Family::of(address)));
    vec![aim.filter(|_| !address.is_loopback()).unwrap_or_else(Aim::loopback)]
}

impl<'a> Exam<'a> {
    pub(super) fn place(node: &'a Node, subject: Subject, matters: bool, home: Aim, lane: &'a mut Lane) -> Self {
        let (aim, target) = (home.clone(), SocketAddr::new(home.address, subject.port()));
        let mut exam = Self { node, subject, matters, lane, home, aim, target, local: true, serving: Serving::Nothing };
        exam.locate();
        exam
    }

    /// Sets the target and what serves it from the last survey.
    pub(super) fn locate(&mut self) {
        let (net, home, port) = (&self.node.net, &self.home, self.subject.port());
        self.lane
            .moved
            .take_if(|moved| !net.is_local(moved.address) || (home.checked && moved.family() == home.family()));
        self.aim = self.lane.moved.clone().unwrap_or_else(|| home.clone());
        self.target = SocketAddr::new(self.subject.address().unwrap_or(self.aim.address), port);
        let unserved = self.node.view.borrow().serving(self.target, true) == Serving::Nothing;
        if unserved && self.subject.address().is_none() && !self.rules_are_faulty() {
            if let Some(address) = self.load_balancer_address() {
                self.target = address;
            } else if let Some(aim) = self.other_family() {
                (self.target, self.aim) = (SocketAddr::new(aim.address, port), aim);
            }
        }
        self.local = self.target.ip() == self.aim.address || self.node.net.is_local(self.target.ip());
        self.serving = match self.node.view.borrow().serving(self.target, self.local) {
            Serving::Ourselves if matches!(self.subject, Subject::Own(_)) => Serving::Listener,
            serving => serving,
        };
    }

    /// GCP and Azure deliver traffic to the load balancer's own address.
    fn load_balancer_address(&self) -> Option<SocketAddr> {
        let view = self.node.view.borrow();
        // Some Service on the same port must not stand in for a pod or process that has died here.
        let replaces = view.memory.served.get(&self.target.port()).is_some_and(|kind| *kind != ServerKind::Service);
        let mapped = view.survey(self.aim.family())?.ports.load_balancers.iter();
        let candidates = mapped.filter(|(address, _)| address.port() == self.target.port()).take(16);
        let best = candidates.min_by_key(|(address, service)| {
            (!self.node.net.is_local(address.ip()), service.endpoints != Endpoints::Some)
        });
        best.map(|(address, _)| *address).filter(|_| !replaces && matches!(self.subject, Subject::Configured(_)))
    }

    /// A port of one family is not judged by checks that come over the other.
    fn other_family(&self) -> Option<Aim> {
        let other = Family::ALL.into_iter().find(|family| *family != self.aim.family())?;
        let aim = node::primary(&self.node.net, other).filter(|_| !self.lane.worked)?;
        self.node.view.borrow().serving(SocketAddr::new(aim.address, self.target.port()), true).kind().map(|_| aim)
    }

    pub(super) fn rules_are_faulty(&self) -> bool {
        let view = self.node.view.borrow();
        let portmap = view.survey(self.aim.family()).and_then(|survey| survey.portmap.as_ref());
        let was_host_port = view.memory.served.get(&self.target.port()) == Some(&ServerKind::HostPort);
        view.proxy_is_faulty(self.aim.family()) || (was_host_port && portmap.and_then(Wiring::fault).is_some())
    }

    /// Another of the node's addresses at which the port answers, as with `--nodeport-addresses`.
    pub(super) async fn served_elsewhere(&self) -> Option<Aim> {
        let mut others = node::others(&self.node.net);
        let any_family = self.serving == Serving::Hidden && !self.lane.worked;
        others.retain(|aim| aim.address != self.target.ip() && (any_family || aim.family() == self.aim.family()));
        let tries = others.iter().map(|aim| Volley::of(2, 4).inside(SocketAddr::new(aim.address, self.target.port())));
        let answers = futures_util::future::join_all(tries).await;
        others.into_iter().zip(answers).find(|(_, answer)| matches!(answer, Ok(Answer::Accepted))).map(|(aim, _)| aim)
    }

    pub(super) fn may_move(&self) -> bool {
        self.subject.address().is_none() && !matches!(self.subject, Subject::Own(_)) && !self.rules_are_faulty()
    }

    /// Fills in a Service's backends, from the rules if those that we have are older than `age` and may have changed.
    pub(super) async fn read_backends(&mut self, age: Duration) {
        let Some(service) = self.node.view.borrow().service(self.target, self.local).cloned() else { return };
        let known = self.lane.backends.as_ref();
        if !known
            .is_some_and(|(known, _, stamp)| *known == service && !age.is_zero() && !stamp.outdated(self.node, age))
        {
            let (family, stamp) = (self.aim.family(), Stamp::now(self.node));
            let read = move |rules: &mut crate::rules::Rules| Some((rules.backends(family, &service).ok()?, service));
            self.lane.backends = self.node.rules.run(read).await.map(|(backends, service)| (service, backends, stamp));
        }
        if let (Serving::Service { backends, .. }, Some((_, known, _))) = (&mut self.serving, &self.lane.backends) {
            backends.clone_from(known);
        }
    }

    /// The door for the outside probe, or why it is not used, if that is worth telling.
    pub(super) async fn prepare(&mut self) -> Result<Door, Option<Observation>> {
        self.read_backends(Duration::from_secs(if self.local { 2 } else { 0 })).await;
        let door = self.node.outside.door(&self.aim, self.lane.way).map_err(Some)?;
        if self.serving == Serving::Hidden {
            return Err(Some(judge::inconclusive("no netfilter rule or listener serves the port".into())));
        }
        if !self.local && !self.is_translated() {
            return Err(None);
        }
        let unread = self.lane.limit.as_ref().is_none_or(|(_, stamp)| stamp.outdated(self.node, Duration::ZERO));
        if unread && self.node.may_stroll() {
            let stamp = Stamp::now(self.node);
            self.lane.limit = Some((self.node.walk(door.syn(door.flow(self.target))).await.limit, stamp));
        }
        match &self.lane.limit {
            Some((Some(limit), _)) if limit.interval > GENEROUS_LIMIT => {
                Err(Some(judge::inconclusive(format!("it would use up the clients' rate limit in {}", limit.place))))
            }
            _ => Ok(door),
        }
    }

    /// With no rule for it, a connection to a load balancer's address would be served by some other node.
    pub(super) fn may_probe_inside(&self) -> bool {
        self.local || self.is_translated() || self.node.view.borrow().proxy(self.aim.family()).is_none()
    }

    fn is_translated(&self) -> bool {
        let led_on = matches!(&self.serving, Serving::Service { backends, .. } if backends.flushed.is_none());
        led_on && !self.serving.backends().is_empty() && !self.rules_are_faulty()
    }
}
