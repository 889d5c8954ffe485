//! Causes that can be pointed at. Their evidence names no port, so that ports which share a cause read the same.

use std::ops::RangeInclusive;

use super::{Backend, Evidence, Lost, Reach, Serving};
use crate::datapath::ServerKind;
use crate::health::Observation;
use crate::health::catalogue::datapath::*;
use crate::kernel::net::Answer;
use crate::rules::{Endpoints, Hook, Owner, Progress, Stop, Verdict, Wiring};

pub const USUAL_NODE_PORTS: RangeInclusive<u16> = 30000..=32767;

/// A cause that shows without a trace.
pub fn evident_cause(evidence: &Evidence) -> Option<Observation> {
    let uplink = evidence.uplink_down.as_ref().map(|link| link_down(link));
    uplink
        .or_else(|| lost_rules(evidence))
        .or_else(|| no_local_endpoints(evidence))
        .or_else(|| forwarding(evidence))
        .or_else(|| no_endpoints(evidence))
        .or_else(|| no_way_to_backends(evidence))
}

pub fn named_cause(evidence: &Evidence) -> Option<Observation> {
    evident_cause(evidence).or_else(|| on_the_path(evidence))
}

/// A cause that the trace shows.
fn on_the_path(evidence: &Evidence) -> Option<Observation> {
    let path = &evidence.path;
    if let Some(stop) = &path.stop {
        return match stop.owner {
            // With nothing behind the port, opening the firewall would not help.
            _ if evidence.serving.kind().is_none() && evidence.inside != Answer::Accepted => None,
            Owner::NoEndpoints => Some(Observation::warn(NO_ENDPOINTS, stop.to_string())),
            Owner::NoLocalEndpoints => Some(Observation::fail(NO_LOCAL_ENDPOINTS, stop.to_string())),
            _ => (stop.certain && ours_alone(evidence).is_none()).then(|| dropped(stop)),
        };
    }
    let remote = |backend: &Backend| Some(backend.address) == path.backend && backend.node().is_some();
    let answering = |backend: &Backend| backend.answer == Answer::Accepted;
    let unmasqueraded = path.masqueraded == Some(false) && !path.replied && !evidence.serving.is_local();
    (unmasqueraded && evidence.backends.iter().any(remote) && evidence.backends.iter().all(answering)).then(|| {
        Observation::fail(
            MASQUERADE_MISSING,
            "nothing in the nat table's POSTROUTING chain masquerades NodePort traffic",
        )
    })
}

/// The trace shows that no rule sent the probe on to a backend, but not which rule kept them from it.
pub fn untranslated(evidence: &Evidence) -> Option<Observation> {
    let Evidence { path, as_uplink, backends, .. } = evidence;
    let delivered_here = path.progress == Some(Progress { hook: Hook::Input, passed: true }) && path.backend.is_none();
    (delivered_here && *as_uplink && !backends.is_empty() && evidence.outside == Some(Answer::Refused)).then(|| {
        Observation::fail(PACKET_DROPPED, "packets from outside cross PREROUTING without being translated")
            .with_guess("a NOTRACK rule in a table that only root can list: see `iptables-legacy -t raw -S`")
    })
}

/// What a probe that passed would have met had it come and gone by the uplink, where `path` is a prediction.
pub fn overlooked(evidence: &Evidence) -> Option<Observation> {
    forwarding(evidence).or_else(|| evidence.path.stop.as_ref().filter(|stop| stops_everybody(stop)).map(dropped))
}

fn stops_everybody(stop: &Stop) -> bool {
    let picks = stop.random || stop.source_matters || stop.sender_matters || stop.reverse_path;
    stop.certain && stop.owner == Owner::Host && !picks
}

/// Why the rule that stopped the probe may let real clients through.
pub fn ours_alone(evidence: &Evidence) -> Option<String> {
    let stop = evidence.path.stop.as_ref()?;
    let why = if stop.random {
        "a rule that drops only some packets"
    } else if evidence.others_admitted {
        "a rule that admits only some sources"
    } else if stop.reverse_path && evidence.as_uplink {
        "a reverse-path check"
    } else if stop.verdict == Verdict::Detour && stop.source_matters {
        "a rule that diverts only some sources"
    } else if stop.sender_matters {
        "rules that ask for more than a probe can imitate"
    } else if stop.interface_matters && stop.of_reply {
        "rules that tell links apart, and its reply cannot leave by the uplink"
    } else if stop.interface_matters && !evidence.as_uplink {
        "rules that tell links apart, and it cannot arrive on the uplink"
    } else {
        return network_policy(evidence);
    };
    Some(format!("it is stopped by {why}: {stop}"))
}

pub fn network_policy(evidence: &Evidence) -> Option<String> {
    let stop = evidence.path.stop.as_ref()?;
    match stop.owner {
        Owner::NetworkPolicy(cni) => Some(format!("a network policy of {cni} stops the probe: {stop}")),
        Owner::SourceRanges => Some(format!("the Service's loadBalancerSourceRanges stop the probe: {stop}")),
        _ => None,
    }
}

pub fn no_local_endpoints(evidence: &Evidence) -> Option<Observation> {
    let Serving::Service { name, endpoints: Endpoints::NoneLocal, .. } = &evidence.serving else { return None };
    Some(Observation::fail(NO_LOCAL_ENDPOINTS, format!("Service {name} has policy Local and no endpoint on this node")))
}

fn no_endpoints(evidence: &Evidence) -> Option<Observation> {
    let Serving::Service { name, endpoints: Endpoints::None, .. } = &evidence.serving else { return None };
    Some(Observation::warn(NO_ENDPOINTS, format!("kube-proxy's rules say that Service {name} has no endpoints")))
}

fn dropped(stop: &Stop) -> Observation {
    Observation::fail(PACKET_DROPPED, stop.to_string())
}

fn link_down(link: &str) -> Observation {
    Observation::fail(LINK_DOWN, format!("link {link} is down"))
}

fn forwarding_off(sysctl: &str) -> Observation {
    Observation::fail(FORWARDING_OFF, format!("sysctl {sysctl} is 0"))
}

fn forwarding(evidence: &Evidence) -> Option<Observation> {
    let forwarded = !evidence.backends.is_empty() && evidence.backends.iter().all(|pod| pod.reach != Reach::Host);
    evidence.forwarding_off.as_deref().filter(|_| forwarded).map(forwarding_off)
}

fn lost_rules(evidence: &Evidence) -> Option<Observation> {
    // Flushed rules no longer say whose port it was.
    let likely = || match evidence.history.served_by {
        None if USUAL_NODE_PORTS.contains(&evidence.target.port()) => Some(ServerKind::Service),
        None if evidence.portmap.as_ref().and_then(Wiring::fault).is_some() => Some(ServerKind::HostPort),
        known => known.or(Some(ServerKind::Service)),
    };
    let kind = if evidence.serving == Serving::Nothing { likely() } else { evidence.serving.kind() };
    match (kind?, &evidence.serving) {
        (ServerKind::HostListener, _) => None,
        (ServerKind::HostPort, _) => {
            Some(Observation::fail(HOSTPORT_RULES_MISSING, evidence.portmap.as_ref()?.fault()?))
        }
        (ServerKind::Service, serving) => evidence.proxy.as_ref().and_then(proxy_fault).or_else(|| match serving {
            Serving::Service { backends, .. } => backends.flushed.as_deref().map(flushed),
            _ => None,
        }),
    }
}

pub fn proxy_fault(wiring: &Wiring) -> Option<Observation> {
    match wiring {
        Wiring::Intact => None,
        Wiring::JumpMissing(text) => Some(Observation::fail(JUMP_MISSING, text)),
        Wiring::Flushed(text) => Some(flushed(text)),
        Wiring::Vanished(text) => Some(Observation::fail(RULES_MISSING, text)),
    }
}

fn flushed(chain: &str) -> Observation {
    Observation::fail(RULES_MISSING, format!("kube-proxy's rules are missing: {chain}"))
}

/// One backend that can be reached is enough, so this holds only if each has a fault.
fn no_way_to_backends(evidence: &Evidence) -> Option<Observation> {
    let by_default = |backend: &Backend| matches!(backend.reach, Reach::Default(_)) && backend.is_heard();
    let default_works = evidence.history.pods_by_default_route || evidence.others.iter().flatten().any(by_default);
    let fault = |backend: &Backend| {
        let pod = backend.address.ip();
        let missing = |text| Some(Observation::fail(ROUTE_MISSING, text));
        match &backend.reach {
            Reach::LinkDown(link) => Some(link_down(link)),
            Reach::ForwardingOff(sysctl) => Some(forwarding_off(sysctl)),
            Reach::Discarded(how) => missing(format!("the route to pod {pod} is {how}")),
            Reach::Default(_) if by_default(backend) => None,
            Reach::Default(Lost::RouteVia(peer)) => missing(format!("the route to pod {pod} via {peer} is gone")),
            Reach::Default(Lost::OwnPods) => missing(format!("the route to pod {pod} on this node is gone")),
            Reach::Default(Lost::AllPeerRoutes) if !default_works => missing(format!(
                "there is no route to pod {pod} but the default one, and none to any other node's pods"
            )),
            Reach::Host | Reach::Here | Reach::Peer(_) | Reach::Default(_) => None,
        }
    };
    let faults: Option<Vec<_>> = evidence.backends.iter().map(fault).collect();
    faults?.into_iter().min_by_key(|fault| fault.reason.rank())
}
