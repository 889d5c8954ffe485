//! Causes in links, routes, sysctls and the service proxy's rules.
//! Their evidence names no port, so that ports which share a cause read the same.

use super::Case;
use crate::datapath::evidence::{Backend, Missing, Reach};
use crate::datapath::target::Subject;
use crate::datapath::{Server, ServerKind};
use crate::health::Observation;
use crate::health::catalogue::datapath::*;
use crate::rules::{ChainStatus, Endpoints};
use crate::well_known::NODE_PORTS;

/// A cause that kills the whole port, and shows without a trace.
pub fn evident(case: &Case) -> Option<Observation> {
    let uplink = case.target.interface.is_down.then(|| link_down(&case.target.interface.name));
    uplink
        .or_else(|| lost_rules(case))
        .or_else(|| endpoints(case, Endpoints::NoneLocal))
        .or_else(|| forwarding(case))
        .or_else(|| endpoints(case, Endpoints::None))
        .or_else(|| of_all_backends(case).filter(|cause| cause.proven))
}

fn link_down(link: &str) -> Observation {
    Observation::fail(LINK_DOWN, format!("link {link} is down")).proven()
}

fn forwarding_off(sysctl: &str) -> Observation {
    Observation::fail(FORWARDING_OFF, format!("sysctl {sysctl} is 0")).proven()
}

pub fn forwarding(case: &Case) -> Option<Observation> {
    let backends = &case.evidence.backends;
    let is_forwarded = match case.server {
        // No process here listens, so rules that we do not recognise lead to a pod.
        Server::Nothing => case.evidence.inside.any_accepted() && !case.target.ebpf,
        _ => !backends.is_empty() && backends.iter().all(|backend| backend.reach != Reach::Host),
    };
    case.target.interface.forwarding_off.as_deref().filter(|_| is_forwarded).map(forwarding_off)
}

fn endpoints(case: &Case, which: Endpoints) -> Option<Observation> {
    let name = &case.target.service.as_ref().filter(|service| service.endpoints == which)?.name;
    Some(match which {
        Endpoints::NoneLocal => Observation::fail(
            NO_LOCAL_ENDPOINTS,
            format!("Service {name} has policy Local and no endpoint on this node"),
        )
        .proven(),
        _ => Observation::warn(NO_ENDPOINTS, format!("kube-proxy's rules say that Service {name} has no endpoints")),
    })
}

/// What would serve a port that nothing does.
pub fn likely_server(case: &Case) -> Option<ServerKind> {
    let port = case.target.address.port();
    let is_node_port = NODE_PORTS.contains(&port) || matches!(case.target.subject, Subject::Named(_));
    case.memory.served.get(&port).copied().or(is_node_port.then_some(ServerKind::Service))
}

fn lost_rules(case: &Case) -> Option<Observation> {
    let portmap = case.target.portmap.as_ref().and_then(ChainStatus::fault);
    let kind = match case.server {
        // Flushed rules no longer say whose port it was.
        Server::Nothing => likely_server(case).or(portmap.map(|_| ServerKind::HostPort)).unwrap_or(ServerKind::Service),
        server => server.kind()?,
    };
    match kind {
        ServerKind::HostListener => None,
        ServerKind::HostPort => Some(Observation::fail(HOSTPORT_RULES_MISSING, portmap?).proven()),
        ServerKind::Service => case
            .target
            .proxy
            .as_ref()
            .and_then(proxy_fault)
            .or_else(|| case.review.backends.flushed.as_deref().map(flushed)),
    }
}

pub fn proxy_fault(chain_status: &ChainStatus) -> Option<Observation> {
    match chain_status {
        ChainStatus::Intact => None,
        ChainStatus::JumpMissing(text) => Some(Observation::fail(JUMP_MISSING, text).proven()),
        ChainStatus::Flushed(text) => Some(flushed(text)),
        ChainStatus::Vanished(text) => Some(Observation::fail(RULES_MISSING, text).proven()),
    }
}

fn flushed(chain: &str) -> Observation {
    Observation::fail(RULES_MISSING, format!("kube-proxy's rules are missing: {chain}")).proven()
}

/// The weakest of the causes, if every backend has one.
pub fn of_all_backends(case: &Case) -> Option<Observation> {
    let causes: Option<Vec<_>> = case.evidence.backends.iter().map(|backend| of_backend(case, backend)).collect();
    causes?.into_iter().min_by_key(|cause| (cause.proven, cause.reason.rank()))
}

/// What on this node keeps packets from a backend.
pub fn of_backend(case: &Case, backend: &Backend) -> Option<Observation> {
    let pod = backend.address.ip();
    match &backend.reach {
        Reach::LinkDown(link) => Some(link_down(link)),
        Reach::ForwardingOff(sysctl) => Some(forwarding_off(sysctl)),
        Reach::Discarded(how) => {
            Some(Observation::fail(ROUTE_MISSING, format!("the route to pod {pod} is {how}")).proven())
        }
        Reach::Default(_) if backend.answer >= crate::kernel::net::Answer::Refused => None,
        Reach::Default(_) if case.server.is_local() => {
            Some(Observation::fail(ROUTE_MISSING, format!("the route to pod {pod} on this node is gone")).proven())
        }
        // Routes to a dead node are withdrawn on every other, long before its pods leave their Services.
        Reach::Default(_) if case.memory.pods_by_default_route || case.evidence.nodes_are_down => None,
        Reach::Default(Missing::OneNode) => Some(Observation::warn(
            ROUTE_MISSING,
            format!(
                "there is no route to pod {pod}, though there are routes to other nodes' pods, so its node may have withdrawn it"
            ),
        )),
        Reach::Default(Missing::AllNodes) => Some(Observation::fail(
            ROUTE_MISSING,
            format!("this node has no routes to other nodes' pods, such as {pod}"),
        )),
        _ => backend.tunnel_stop.as_ref().map(|stop| {
            Observation::fail(PACKET_DROPPED, format!("the tunnel to other nodes is stopped by {stop}")).proven()
        }),
    }
}
