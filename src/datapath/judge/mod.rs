//! Whose fault a failure is: pure functions of the evidence.

mod cause;
mod evidence;
mod summary;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

pub use cause::{USUAL_NODE_PORTS, evident_cause, named_cause, overlooked};
pub use evidence::*;
pub use summary::{Sampled, across_addresses, nodeports};

use super::ServerKind;
use crate::health::Observation;
use crate::health::catalogue::datapath::*;
use crate::kernel::net::Answer;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub observation: Observation,
    /// Why the outside probe's failure does not count.
    pub doubt: Option<String>,
}

impl From<Observation> for Verdict {
    fn from(observation: Observation) -> Self {
        Self { observation, doubt: None }
    }
}

impl Verdict {
    pub fn reached(target: std::net::SocketAddr, from_outside: bool) -> Self {
        Observation::pass(format!("{target} answers from {}", if from_outside { "outside" } else { "this node" }))
            .into()
    }

    pub fn inside_decides(target: std::net::SocketAddr, doubt: String) -> Self {
        Self { doubt: Some(doubt), ..Self::reached(target, false) }
    }

    /// It rests on answers that did not come and on no cause that was seen, so slow answers deserve a longer wait.
    pub fn rests_on_silence(&self) -> bool {
        let silent =
            [RULES_BROKEN, RULES_STALE, NODE_ISOLATED, SERVER_NOT_ANSWERING, OUTSIDE_UNREACHABLE, PORT_UNREACHABLE];
        [&silent[..], &[NODE_UNPROVEN, BACKENDS_DOWN]].concat().contains(&self.observation.reason)
    }
}

pub fn inconclusive(doubt: String) -> Observation {
    Observation::unknown(OUTSIDE_PROBE_INCONCLUSIVE, doubt)
}

pub fn judge(evidence: &Evidence) -> Verdict {
    let Evidence { target, serving, outside, inside, .. } = evidence;
    if *serving == Serving::Ourselves {
        return Observation::fail(PORT_NOT_SERVED, format!("only nodegate itself listens on {target}")).into();
    }
    if *outside == Some(Answer::Accepted) {
        return Verdict::reached(*target, true);
    }
    if evidence.clients {
        let observation = Observation::pass(format!("real clients complete connections to {target}"));
        return Verdict { observation, doubt: outside.map(|_| "real clients get through".into()) };
    }
    let works_inside = *inside == Answer::Accepted;
    if works_inside && outside.is_none() {
        return cause::no_local_endpoints(evidence).map_or(Verdict::reached(*target, false), Verdict::from);
    }
    if works_inside && serving.kind().is_none() && !evidence.history.passed_outside {
        return Verdict::inside_decides(*target, "no known rule or listener serves the port".into());
    }
    if let Some(cause) = named_cause(evidence) {
        return cause.into();
    }
    if works_inside { only_outside_fails(evidence) } else { both_fail(evidence).into() }
}

fn only_outside_fails(evidence: &Evidence) -> Verdict {
    let Evidence { target, serving, backends, .. } = evidence;
    let dead = backends.iter().filter(|backend| backend.answer != Answer::Accepted).count();
    let doubt = if let Some(doubt) = cause::ours_alone(evidence) {
        doubt
    } else if serving.is_local() && dead > 0 && dead == backends.len() {
        // Under policy Local, the node's own connections go to other nodes' pods as well.
        return Observation::fail(SERVER_NOT_ANSWERING, silence(evidence)).into();
    } else if dead > 0 {
        "some backends do not answer, and it may have met only those".into()
    } else if evidence.ebpf {
        "an eBPF data plane may treat it unlike a client".into()
    } else if let Some(cause) = cause::untranslated(evidence) {
        return cause.into();
    } else if !evidence.history.passed_outside {
        "it has never passed here, and no rule explains why".into()
    } else {
        let text = format!("{target} answers from this node, and no longer from outside");
        let guess = evidence.path.stop.as_ref().map(|stop| format!("it may be stopped by {stop}"));
        return Observation { guess, ..Observation::fail(OUTSIDE_UNREACHABLE, text) }.into();
    };
    Verdict::inside_decides(*target, doubt)
}

fn both_fail(evidence: &Evidence) -> Observation {
    let Evidence { serving, backends, history, .. } = evidence;
    let policy = cause::network_policy(evidence);
    let alive = backends.iter().all(|backend| backend.answer == Answer::Accepted);
    let doubt =
        cause::ours_alone(evidence).filter(|_| alive && (*serving == Serving::Listener || !backends.is_empty()));
    match serving {
        Serving::Hidden if evidence.inside != Answer::Refused => Observation::fail(PORT_UNREACHABLE, silence(evidence)),
        Serving::Hidden | Serving::Nothing | Serving::Ourselves => not_served(evidence),
        // A policy that keeps the node out too says nothing of real clients, and is the same on every node.
        _ if policy.is_some() => Observation { guess: policy, ..Observation::warn(BACKENDS_DOWN, silence(evidence)) },
        // Nor does a firewall that admits the uplink, and not even loopback.
        _ if doubt.is_some() => Observation::warn(OUTSIDE_PROBE_INCONCLUSIVE, doubt.unwrap_or_default()),
        Serving::Listener | Serving::HostPort(_) => Observation::fail(SERVER_NOT_ANSWERING, silence(evidence)),
        Serving::Service { name, .. } => {
            if alive && !backends.is_empty() {
                let text = format!("the pods of Service {name} answer, but {} does not", evidence.target);
                Observation::fail(RULES_BROKEN, text)
            } else if evidence.proxy_dead {
                Observation::fail(RULES_STALE, format!("kube-proxy is not running, and {}", silence(evidence)))
            } else if isolated(evidence) {
                Observation::fail(NODE_ISOLATED, "no pod that was tried on another node answers, whatever its Service")
            } else if history.proven {
                Observation::warn(BACKENDS_DOWN, silence(evidence))
            } else {
                Observation::fail(NODE_UNPROVEN, silence(evidence))
            }
        }
    }
}

/// Several Services' backends, on several other nodes, all time out.
fn isolated(evidence: &Evidence) -> bool {
    let all = || evidence.backends.iter().chain(evidence.others.iter().flatten());
    let nodes: BTreeSet<_> = all().filter_map(Backend::node).collect();
    // Two Services of the same pods are one outage.
    let is_ours = |other: &Backend| evidence.backends.iter().any(|own| own.address.ip() == other.address.ip());
    !evidence.backends.is_empty()
        && evidence.others.iter().flatten().any(|other| !is_ours(other))
        && nodes.len() > 1
        && all().all(|backend| backend.node().is_some() && !backend.is_heard())
}

impl Backend {
    /// Even a refusal shows that packets get there and back.
    pub fn is_heard(&self) -> bool {
        self.answer >= Answer::Refused
    }

    /// What tells its node from others, if that is not this one. Pods are dealt out in /24s and /64s.
    pub fn node(&self) -> Option<std::net::IpAddr> {
        let address = self.address.ip();
        match self.reach {
            Reach::Peer(peer) => Some(peer),
            Reach::Default(_) => {
                Some(ipnet::IpNet::new(address, if address.is_ipv4() { 24 } else { 64 }).ok()?.network())
            }
            _ => None,
        }
    }
}

fn silence(evidence: &Evidence) -> String {
    let Evidence { target, serving, backends, inside, .. } = evidence;
    let refused = backends.iter().map(|backend| backend.answer).min().unwrap_or(*inside) == Answer::Refused;
    let (one, many) =
        if refused { ("refuses connections", "refuse connections") } else { ("does not answer", "do not answer") };
    match serving {
        Serving::Service { name, backends, .. } => {
            let place = if backends.local { " on this node" } else { "" };
            format!("the pods of Service {name}{place} {many}{}", list(" (", &backends.addresses, ")"))
        }
        Serving::HostPort(pod) => format!("the pod behind hostPort {} {one} at {pod}", target.port()),
        Serving::Listener => format!("a process listens on {target}, but {one}"),
        _ => format!("{target} {one}"),
    }
}

fn not_served(evidence: &Evidence) -> Observation {
    let (target, port) = (evidence.target, evidence.target.port());
    let now = match evidence.serving {
        Serving::Hidden => format!("{target} refuses connections"),
        _ => format!("no listener, hostPort or Service has {target}"),
    };
    let before = match evidence.history.served_by {
        Some(ServerKind::HostListener) => "a host listener served it before".into(),
        Some(ServerKind::HostPort) => "a pod's hostPort served it before".into(),
        Some(ServerKind::Service) => "a Service served it before".into(),
        None => format!("nothing ever served port {port} here"),
    };
    let working = list("; working NodePorts: ", &evidence.history.working_node_ports, "");
    Observation::fail(PORT_NOT_SERVED, format!("{now}; {before}{working}"))
}

/// The first few items, or nothing at all.
fn list<T: ToString>(before: &str, items: &[T], after: &str) -> String {
    const SHOWN: usize = 8;
    let shown: Vec<_> = items.iter().take(SHOWN).map(T::to_string).collect();
    let more = if items.len() > SHOWN { ", ..." } else { "" };
    if items.is_empty() { String::new() } else { format!("{before}{}{more}{after}", shown.join(", ")) }
}
