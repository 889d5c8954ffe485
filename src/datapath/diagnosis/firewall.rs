//! Causes in the firewall, and whether a rule that stops the probe stops clients too.

use ipnet::IpNet;

use super::Case;
use crate::datapath::evidence::{Backend, Balancer};
use crate::health::Observation;
use crate::health::catalogue::datapath::*;
use crate::kernel::net::Answer;
use crate::rules::{DropRule, Hook, Owner, Progress, Verdict};

/// Why the failure of the probe from outside says nothing of clients.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Doubt {
    /// It fails a reverse-path check on the uplink, and would pass it on our own device.
    ReversePath,
    /// A rule stops it that may let clients through.
    Stop(String),
    /// Nothing shows that it could ever pass.
    Untried(String),
}

fn traced_stop<'a>(case: &Case<'a>) -> Option<&'a DropRule> {
    case.evidence.trace.as_ref()?.stop.as_ref()
}

pub fn doubt(case: &Case) -> Option<Doubt> {
    let stop = traced_stop(case)?;
    let why = match stop.owner {
        Owner::UnknownInterface | Owner::NoEndpoints | Owner::NoLocalEndpoints => return None,
        _ if stop.reverse_path && case.by_uplink => return Some(Doubt::ReversePath),
        Owner::NetworkPolicy(cni) => format!("a network policy of {cni}"),
        Owner::SourceRanges => "the Service's loadBalancerSourceRanges".into(),
        Owner::Host => picks_the_probe(case, stop)?.into(),
    };
    Some(Doubt::Stop(format!("the probe from outside is stopped by {why}: {stop}")))
}

fn picks_the_probe(case: &Case, stop: &DropRule) -> Option<&'static str> {
    let arrives_by_device = case.target.interface.injection.as_ref().is_ok_and(|it| it.redirect.is_none());
    if stop.reverse_path {
        Some("a reverse-path check")
    } else if stop.sender_matters {
        Some("rules that ask for more than a probe can imitate")
    } else if stop.interface_matters && (stop.of_reply || arrives_by_device || (case.from_outside && !case.by_uplink)) {
        Some("rules that tell links apart")
    } else if stop.source_matters && (stop.verdict == Verdict::Detour || admits_clients(case, stop)) {
        Some("a rule that admits only some sources")
    } else {
        None
    }
}

/// The load balancer's address is run through the rules on paper. A probe from it would get it banned or throttled.
fn admits_clients(case: &Case, stop: &DropRule) -> bool {
    let Some(walks) = &case.review.walks else { return true };
    let interface = &case.target.interface;
    let is_pod_network = |range: &&IpNet| {
        !range.contains(&interface.address) && case.server.backends().iter().any(|pod| range.contains(&pod.ip()))
    };
    // A single host or a part of our subnet would be the load balancer, so it counts only until that has checked.
    let could_be_clients = |range: &IpNet| {
        let is_narrow = range.prefix_len() == range.max_prefix_len() || interface.subnet.contains(range);
        range.prefix_len() > 0 && (!is_narrow || walks.balancer == Balancer::Unknown)
    };
    walks.balancer == Balancer::Admitted
        || stop.sources.is_empty()
        || stop.sources.iter().filter(|range| !is_pod_network(range)).any(could_be_clients)
}

/// A cause that the trace of a failed probe shows.
pub fn traced(case: &Case) -> Option<Observation> {
    let path = case.evidence.trace.as_ref()?;
    // With nothing behind the port, opening the firewall would not help. Nor does an eBPF data plane heed the rules.
    if (case.server.kind().is_none() && !case.evidence.inside.any_accepted())
        || (case.target.ebpf && !case.has_passed_outside())
    {
        return None;
    }
    if let Some(stop) = &path.stop {
        return match stop.owner {
            Owner::NoEndpoints => Some(Observation::warn(NO_ENDPOINTS, stop.to_string())),
            Owner::NoLocalEndpoints => Some(Observation::fail(NO_LOCAL_ENDPOINTS, stop.to_string()).proven()),
            _ if !stop.certain || stop.random || doubt(case).is_some() => None,
            // The few that it admits may yet be the load balancer's other addresses.
            Owner::Host if stop.source_matters => Some(dropped(stop)),
            _ => Some(dropped(stop).proven()),
        };
    }
    let backends = &case.evidence.backends;
    let is_met = |backend: &Backend| Some(backend.address) == path.backend && backend.is_remote() && backend.is_alive();
    if path.masqueraded == Some(false) && !path.replied && !case.server.is_local() && backends.iter().any(is_met) {
        let evidence = "nothing in the nat table's POSTROUTING chain masquerades NodePort traffic";
        return Some(Observation::fail(MASQUERADE_MISSING, evidence).proven());
    }
    // No rule sent the probe on to a backend, and the trace does not show which rule kept them from it.
    let is_delivered_here =
        path.progress == Some(Progress { hook: Hook::Input, passed: true }) && path.backend.is_none();
    let is_refused = case.evidence.outside.best() == Answer::Refused && case.evidence.inside.any_accepted();
    (is_delivered_here && is_refused && case.evidence.elsewhere.is_none() && case.by_uplink && !backends.is_empty())
        .then(|| {
            Observation::fail(PACKET_DROPPED, "packets from outside cross PREROUTING without being translated")
                .with_guess("a NOTRACK rule in a table that only root can list: see `iptables-legacy -t raw -S`")
        })
}

/// A rule that drops some packets of every client.
pub fn at_random(case: &Case) -> Option<Observation> {
    traced_stop(case).filter(|stop| stop.random).map(|stop| Observation::warn(PACKET_DROPPED, stop.to_string()))
}

/// A rule that stops everybody, where the probe cannot meet it. Having only been read, it proves less than a trace.
pub fn on_paper(case: &Case) -> Option<Observation> {
    let walks = case.review.walks.as_ref().filter(|_| case.server.kind().is_some())?;
    // A reading that also stops a probe which we saw pass is wrong.
    let is_misread = case.from_outside && walks.by_device.as_ref().is_none_or(|path| path.stop.is_some());
    let on_the_way_in = walks.by_uplink.stop.iter().chain(&walks.by_uplink.later).filter(|_| !is_misread);
    on_the_way_in.chain(&walks.reply).find(|stop| stops_everybody(stop)).map(dropped)
}

/// The probe gets through, and the load balancer would not.
pub fn blocks_balancer(case: &Case) -> Option<Observation> {
    let walks = case.review.walks.as_ref().filter(|walks| case.from_outside && walks.by_uplink.stop.is_none())?;
    let Balancer::Stopped(address, stop) = &walks.balancer else { return None };
    (stop.owner == Owner::Host && !stop.random && !stop.sender_matters)
        .then(|| Observation::warn(BALANCER_BLOCKED, format!("connections from {address} are stopped by {stop}")))
}

fn stops_everybody(stop: &DropRule) -> bool {
    let picks = stop.random || stop.source_matters || stop.sender_matters || stop.reverse_path;
    stop.certain && ((stop.owner == Owner::Host && !picks) || stop.owner == Owner::UnknownInterface)
}

fn dropped(stop: &DropRule) -> Observation {
    Observation::fail(PACKET_DROPPED, stop.to_string())
}
