//! From the evidence about a port to what is wrong with it: pure functions.

mod cause;
mod firewall;

use std::time::Duration;

pub use cause::proxy_fault;
pub use firewall::Doubt;

use super::evidence::{Backend, Evidence, Reach, Review};
use super::target::{Subject, Target};
use super::{Memory, Server, ServerKind};
use crate::health::Observation;
use crate::health::catalogue::datapath::*;
use crate::kernel::net::Answer;
use crate::text::some_of;

/// A failure must last this long, which a firewall's reload does not.
const OUTLAST: Duration = Duration::from_millis(450);
/// A server under load may pause for a few seconds, and still serve every client.
pub const SERVER_PATIENCE: Duration = Duration::from_secs(5);

/// How many connections fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    None,
    Some,
    All,
}

pub struct Case<'a> {
    pub target: &'a Target,
    /// With its backends.
    pub server: &'a Server,
    pub review: &'a Review,
    pub evidence: &'a Evidence,
    /// Whether the probes that count come from outside, and whether they arrive on the uplink.
    pub from_outside: bool,
    pub by_uplink: bool,
    /// Of those probes.
    pub extent: Extent,
    pub memory: &'a Memory,
    /// A Service has worked through this node in this boot.
    pub node_is_proven: bool,
    pub proxy_is_running: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnosis {
    pub observation: Observation,
    /// For clients, which need not be the same as for our probes.
    pub extent: Extent,
    /// Some clients may be served all the same.
    pub serves: bool,
    pub must_last: Duration,
    /// Real clients that get through would disprove it.
    pub yields_to_clients: bool,
    /// It is more likely a slip in the config than a fault of this node.
    pub is_excusable: bool,
}

impl Diagnosis {
    fn new(observation: Observation, extent: Extent) -> Self {
        let serves = extent != Extent::All;
        Self { observation, extent, serves, must_last: OUTLAST, yields_to_clients: false, is_excusable: false }
    }

    fn dead(observation: Observation) -> Self {
        Self::new(observation, Extent::All)
    }

    fn partial(observation: Observation) -> Self {
        Self::new(Observation::warn(observation.reason, observation.evidence), Extent::Some)
    }

    pub fn is_like(&self, other: &Self) -> bool {
        let kind = |it: &Self| (it.observation.outcome, it.observation.reason, it.extent);
        kind(self) == kind(other)
    }
}

impl Case<'_> {
    fn silent_backends(&self) -> Vec<&Backend> {
        self.evidence.backends.iter().filter(|backend| !backend.is_alive()).collect()
    }

    /// A listener has no backends to ask, so the probe from the node speaks for it.
    fn servers_are_alive(&self) -> bool {
        match &self.evidence.backends[..] {
            [] => self.evidence.inside.any_accepted(),
            // With fewer, a long run of failures could be chance.
            _ => self.evidence.alive() >= 0.5,
        }
    }

    fn has_passed_outside(&self) -> bool {
        self.memory.passed_outside.contains(&self.target.address.port())
    }

    pub fn diagnose(&self) -> Diagnosis {
        let mut diagnosis = self.find();
        // The clients of a port with some dead backends get through too, and disprove nothing.
        diagnosis.yields_to_clients = diagnosis.extent == Extent::All
            && diagnosis.observation.reason != BALANCER_BLOCKED
            && !self.evidence.is_dropped_at_random()
            && !(self.evidence.has_dead_backend() && self.server.is_balanced());
        if let Some(error) = self.review.error.as_ref().filter(|_| !diagnosis.observation.passed()) {
            diagnosis.observation.guess = Some(format!("the cause may be in the rules, which cannot be read: {error}"));
        }
        diagnosis
    }

    fn find(&self) -> Diagnosis {
        let address = self.target.address;
        if *self.server == Server::Nodegate {
            let evidence = format!("only nodegate itself listens on {address}");
            return Diagnosis::dead(Observation::fail(PORT_NOT_SERVED, evidence).proven());
        }
        // The probe from the node passes most of what stops a client.
        let is_blind = !self.by_uplink && self.server.kind().is_some();
        if let Some(cause) =
            cause::evident(self).filter(|_| self.extent == Extent::All || (is_blind && !self.from_outside))
        {
            return Diagnosis::dead(cause);
        }
        if let Some(cause) = cause::forwarding(self).filter(|_| is_blind).or_else(|| firewall::on_paper(self)) {
            return Diagnosis::dead(cause);
        }
        // Under session affinity all probes meet one backend, so only the probes of each tell the share.
        let silent = self.silent_backends().len();
        let is_pinned = self.review.backends.sticky && (1..self.evidence.backends.len()).contains(&silent);
        match self.extent {
            // A rule that drops most connections by chance now and then takes a long run of them.
            Extent::All if (silent == 0 || self.servers_are_alive()) && firewall::at_random(self).is_some() => {
                self.some_fail()
            }
            Extent::All => firewall::traced(self).map(Diagnosis::dead).unwrap_or_else(|| match is_pinned {
                true => self.some_fail(),
                false => self.all_fail(),
            }),
            Extent::Some => self.some_fail(),
            Extent::None if is_pinned => self.some_fail(),
            Extent::None => match firewall::blocks_balancer(self) {
                Some(cause) => Diagnosis { serves: true, ..Diagnosis::dead(cause) },
                None => {
                    let from = if self.from_outside { "outside" } else { "this node" };
                    Diagnosis::new(Observation::pass(format!("{address} answers from {from}")), Extent::None)
                }
            },
        }
    }

    fn some_fail(&self) -> Diagnosis {
        let silent = self.silent_backends();
        let rule = firewall::traced(self).or_else(|| firewall::at_random(self));
        if silent.is_empty() {
            let unexplained =
                || Observation::warn(CONNECTIONS_FAILING, format!("some connections to {} fail", self.target.address));
            let must_last = if rule.is_none() && self.server.is_local() { SERVER_PATIENCE } else { OUTLAST };
            return Diagnosis { must_last, ..Diagnosis::partial(rule.unwrap_or_else(unexplained)) };
        }
        let (count, all) = (silent.len(), self.evidence.backends.len());
        let which = format!("no answer from {count} of {all} pods ({})", addresses(&silent));
        let causes = silent.iter().filter_map(|backend| cause::of_backend(self, backend));
        Diagnosis::partial(match causes.min_by_key(|cause| cause.reason.rank()).or(rule) {
            Some(cause) => Observation { evidence: format!("{}; {which}", cause.evidence), ..cause },
            None => Observation::warn(BACKENDS_DOWN, which),
        })
    }

    fn all_fail(&self) -> Diagnosis {
        let (address, inside) = (self.target.address, &self.evidence.inside);
        if let Some(other) =
            self.evidence.elsewhere.filter(|_| matches!(self.server, Server::Service { .. } | Server::Unknown))
        {
            // kube-proxy's settings are the same on every node.
            return Diagnosis::dead(Observation::warn(
                PORT_ELSEWHERE,
                format!("{address} refuses connections, but {other} takes them"),
            ));
        }
        let refuses = (if self.from_outside { &self.evidence.outside } else { inside }).best() == Answer::Refused;
        match self.server {
            // On an eBPF data plane, a connection from the node never meets what a client does.
            Server::Unknown if refuses => self.not_served(),
            Server::Nothing if !inside.any_accepted() => self.not_served(),
            Server::Unknown if !self.from_outside => {
                Diagnosis::dead(Observation::fail(PORT_UNREACHABLE, format!("{address} does not answer")))
            }
            _ if inside.any_accepted() && self.servers_are_alive() => {
                let mut seen = Observation::warn(
                    OUTSIDE_UNREACHABLE,
                    format!("{address} answers from this node, but not from outside"),
                );
                seen.guess = self
                    .evidence
                    .trace
                    .iter()
                    .flat_map(|path| &path.stop)
                    .next()
                    .map(|stop| format!("it may be stopped by {stop}"));
                Diagnosis { serves: true, ..Diagnosis::dead(seen) }
            }
            _ => self.kept_out().unwrap_or_else(|| self.nobody_answers()),
        }
    }

    /// A firewall that keeps the node out as well as the probe says nothing of real clients.
    fn kept_out(&self) -> Option<Diagnosis> {
        if self.from_outside || !self.evidence.backends.iter().all(|it| it.is_alive() || it.answer == Answer::Silent) {
            return None;
        }
        let Doubt::Stop(why) = firewall::doubt(self)? else { return None };
        let reason = if !self.evidence.has_dead_backend() || self.server.is_local() {
            OUTSIDE_PROBE_INCONCLUSIVE
        } else {
            BACKENDS_DOWN
        };
        Some(Diagnosis::dead(Observation::warn(reason, format!("{}; {why}", self.silence()))))
    }

    fn nobody_answers(&self) -> Diagnosis {
        let address = self.target.address;
        match self.server {
            Server::Service { name, .. } if self.servers_are_alive() => Diagnosis::dead(Observation::fail(
                RULES_BROKEN,
                format!("the pods of Service {name} answer, but {address} does not"),
            )),
            Server::Service { local: false, .. } => self.shared_pods_fail(),
            Server::Service { .. } | Server::HostPort { .. } | Server::HostListener if !self.servers_are_alive() => {
                self.local_server_fails()
            }
            _ => Diagnosis::dead(Observation::warn(PORT_UNREACHABLE, format!("{address} does not answer"))),
        }
    }

    fn shared_pods_fail(&self) -> Diagnosis {
        let mut seen = match cause::of_all_backends(self) {
            Some(cause) => cause,
            None if self.node_is_proven => Observation::warn(BACKENDS_DOWN, self.silence()),
            None => Observation::fail(NODE_UNPROVEN, self.silence()),
        };
        if self.memory.proxy_listened && !self.proxy_is_running {
            seen.guess = Some("kube-proxy is not running, so its rules may lead to pods that are gone".into());
        }
        Diagnosis::dead(seen)
    }

    fn local_server_fails(&self) -> Diagnosis {
        let seen = Observation::fail(SERVER_NOT_ANSWERING, self.silence());
        let is_gone = |backend: &Backend| backend.answer == Answer::Refused || backend.reach == Reach::Vacant;
        match !self.evidence.backends.is_empty() && self.evidence.backends.iter().all(is_gone) {
            true => Diagnosis::dead(seen.proven()),
            false => Diagnosis { must_last: SERVER_PATIENCE, ..Diagnosis::dead(seen) },
        }
    }

    fn silence(&self) -> String {
        let (address, silent) = (self.target.address, self.silent_backends());
        let refused =
            silent.iter().map(|backend| backend.answer).min().unwrap_or(self.evidence.inside.best()) == Answer::Refused;
        let (one, many) =
            if refused { ("refuses connections", "refuse connections") } else { ("does not answer", "do not answer") };
        match self.server {
            Server::Service { name, local, .. } if !silent.is_empty() => {
                let place = if *local { " on this node" } else { "" };
                format!("the pods of Service {name}{place} {many} ({})", addresses(&silent))
            }
            Server::HostPort { pod } if !silent.is_empty() => {
                format!("the pod behind hostPort {} {one} at {pod}", address.port())
            }
            Server::HostListener => format!("a process listens on {address}, but {one}"),
            _ => format!("{address} {one}"),
        }
    }

    fn not_served(&self) -> Diagnosis {
        let (address, port) = (self.target.address, self.target.address.port());
        let before = self.memory.served.get(&port);
        let now = match self.server {
            Server::Unknown => format!("{address} refuses connections"),
            _ => format!("no listener, hostPort or Service has {address}"),
        };
        let evidence = match (&self.target.subject, before) {
            (Subject::Named(name), _) => format!("kube-proxy's rules have no NodePort for Service {name}"),
            (_, Some(ServerKind::HostListener)) => format!("{now}; a host listener served it before"),
            (_, Some(ServerKind::HostPort)) => format!("{now}; a pod's hostPort served it before"),
            (_, Some(ServerKind::Service)) => format!("{now}; a Service served it before"),
            (_, None) if self.has_passed_outside() => format!("{now}; it was served before"),
            (_, None) => format!("{now}; nodegate has never seen port {port} served here"),
        };
        let seen = Observation::fail(PORT_NOT_SERVED, evidence);
        let is_new = self.target.subject.check().is_some_and(|check| self.memory.added.contains(&check));
        let lacks_service = *self.server == Server::Nothing && cause::likely_server(self) == Some(ServerKind::Service);
        let seen = if *self.server == Server::Nothing || is_new { seen.proven() } else { seen };
        Diagnosis { is_excusable: is_new || lacks_service, ..Diagnosis::dead(seen) }
    }

    /// Why the failure of the probe from outside says nothing of clients.
    pub fn doubt(&self) -> Option<Doubt> {
        let Evidence { outside, inside, .. } = self.evidence;
        if !outside.any_failed()
            || (self.from_outside && cause::evident(self).is_some() && self.server.kind().is_some())
        {
            return None;
        }
        let is_untried = !outside.any_accepted() && !self.has_passed_outside();
        match self.server {
            Server::Unknown if is_untried => Some(Doubt::Untried(
                "it has never passed here, and no netfilter rule or listener serves the port".into(),
            )),
            Server::Nothing if is_untried && inside.any_accepted() => {
                Some(Doubt::Untried("no known rule or listener serves the port".into()))
            }
            Server::Nothing => None,
            _ => firewall::doubt(self).or_else(|| {
                let why = "it has never passed here, and an eBPF data plane may treat it unlike a client";
                (is_untried && self.target.ebpf).then(|| Doubt::Untried(why.into()))
            }),
        }
    }
}

fn addresses(backends: &[&Backend]) -> String {
    some_of(&Vec::from_iter(backends.iter().map(|backend| backend.address.to_string())))
}
