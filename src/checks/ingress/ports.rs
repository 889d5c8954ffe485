//! Which traffic ports the ingress serves, and which pods on this node are behind them.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use crate::datapath::{PortState, Report, Server};
use crate::kernel::netfilter::Listener;
use crate::time::Uptime;
use crate::well_known::INGRESS_PORTS;

pub fn state(report: &Report, port: u16) -> Option<&PortState> {
    let configured = report.configured.iter().find(|(spec, _)| spec.port == port);
    configured.map(|(_, state)| state).or(report.discovered.get(&port))
}

fn traffic_ports(report: &Report) -> impl Iterator<Item = u16> {
    INGRESS_PORTS.into_iter().chain(report.configured.keys().map(|spec| spec.port))
}

/// Whether a traffic port passes on the strength of probes from before `time`.
pub fn any_pass_predates(time: Uptime, report: &Report) -> bool {
    let mut seen = traffic_ports(report).filter_map(|port| state(report, port)).map(|state| &state.observation);
    seen.any(|seen| seen.passed() && seen.share.is_some_and(|share| share.as_of < time))
}

/// Where 80, 443 and the configured ports lead by a hostPort or a Local Service, and whether that port works.
pub fn local_backends(report: &Report) -> Vec<(SocketAddr, bool)> {
    let mut found = Vec::new();
    for state in traffic_ports(report).filter_map(|port| state(report, port)) {
        let backends = match &state.server {
            Server::HostPort { pod } => std::slice::from_ref(pod),
            Server::Service { local: true, backends, .. } => backends,
            _ => continue,
        };
        found.extend(backends.iter().map(|backend| (*backend, state.observation.passed())));
    }
    found
}

/// Of 80, 443 and the configured ports, those that lead to `pod`, or to the same pod or host process as `known` does.
pub fn served_with(known: u16, pod: Option<IpAddr>, report: &Report, listeners: &[Listener]) -> BTreeSet<u16> {
    let owner = |port: u16| listeners.iter().find(|it| it.address.port() == port).map(|it| (it.uid, it.cgroup));
    let pod = pod.or(match state(report, known).map(|state| &state.server) {
        Some(Server::HostPort { pod }) => Some(pod.ip()),
        _ => None,
    });
    let same_process = |port: u16| pod.is_none() && owner(known).is_some() && owner(port) == owner(known);
    let serves = |port: &u16| match state(report, *port).map(|state| &state.server) {
        Some(Server::HostListener) => same_process(*port),
        Some(Server::HostPort { pod: other }) => pod.map_or(INGRESS_PORTS.contains(port), |pod| pod == other.ip()),
        Some(Server::Service { .. }) if pod.is_none() && INGRESS_PORTS.contains(port) => true,
        Some(Server::Service { backends, .. }) => {
            let here =
                report.configured.values().filter_map(|state| state.inside).map(|at| at.ip()).collect::<Vec<_>>();
            backends.iter().any(|it| Some(it.ip()) == pod || (here.contains(&it.ip()) && same_process(it.port())))
        }
        Some(Server::Unknown) => INGRESS_PORTS.contains(port),
        Some(Server::Nothing | Server::Nodegate) | None => false,
    };
    traffic_ports(report).filter(serves).collect()
}
