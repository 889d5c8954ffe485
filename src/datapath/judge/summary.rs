//! One verdict from several: a port's addresses, and the sample of discovered ports.

use super::cause::proxy_fault;
use crate::health::catalogue::datapath::*;
use crate::health::{Observation, Outcome};
use crate::rules::Wiring;

/// Which of a port's verdicts counts, given each with whether the port ever worked at that address.
/// Anybody can send checks to any address, so a failure beats a pass only where the port has worked.
pub fn across_addresses<'a>(verdicts: impl Iterator<Item = (&'a Observation, bool)>) -> Option<usize> {
    let weight = |(observation, worked): (&Observation, bool)| match observation.outcome {
        Outcome::Fail if worked => 0,
        Outcome::Pass => 1,
        Outcome::Warn => 2,
        Outcome::Fail => 3,
        Outcome::Unknown | Outcome::Absent => 4,
    };
    verdicts.map(weight).enumerate().min_by_key(|(_, weight)| *weight).map(|(index, _)| index)
}

/// A discovered port that counts towards `nodeports`.
#[derive(Clone, Copy, Debug)]
pub struct Sampled<'a> {
    /// It is 80 or 443, and not a NodePort.
    pub ingress: bool,
    /// None: its first probe is still under way.
    pub observation: Option<&'a Observation>,
}

/// The `nodeports` check, or None while it hangs on a probe. `wiring` is a fault that has lasted.
pub fn nodeports(sample: &[Sampled], wiring: Option<&Wiring>) -> Option<Observation> {
    let seen = |ingress: bool, outcome: Outcome| {
        let kind = sample.iter().filter(move |port| port.ingress == ingress);
        // A Service that has no pod here is no concern of this node unless `ports` lists it.
        let found = kind.filter_map(|port| port.observation).filter(|seen| seen.reason != NO_LOCAL_ENDPOINTS);
        found.filter(|seen| seen.outcome == outcome).min_by_key(|seen| seen.reason.rank()).cloned()
    };
    let waiting = |ingress| sample.iter().any(|port| port.ingress == ingress && port.observation.is_none());
    if let Some(failure) = seen(true, Outcome::Fail) {
        return Some(failure);
    }
    if waiting(true) {
        return None;
    }
    if seen(false, Outcome::Pass).is_some() {
        return Some(Observation::pass("a sampled NodePort works"));
    }
    if waiting(false) {
        return None;
    }
    let ingress = seen(true, Outcome::Pass).map(|_| Observation::pass("the ingress ports work"));
    let verdict = match seen(false, Outcome::Fail).or_else(|| proxy_fault(wiring?)) {
        // Where the ingress takes the traffic, a firewall may well keep NodePorts closed.
        Some(failure) if ingress.is_some() && [PACKET_DROPPED, NODE_UNPROVEN].contains(&failure.reason) => {
            Some(Observation { outcome: Outcome::Warn, ..failure })
        }
        failure => failure.or(ingress).or_else(|| seen(false, Outcome::Warn)).or_else(|| seen(true, Outcome::Warn)),
    };
    let unknown = || seen(false, Outcome::Unknown).or_else(|| seen(true, Outcome::Unknown));
    Some(verdict.or_else(unknown).unwrap_or_else(|| Observation::absent("no NodePort has endpoints for this node")))
}
