//! Which traffic ports the ingress serves.

use std::collections::BTreeSet;

use crate::datapath::{PortState, Report, Server};
use crate::kernel::netfilter::Listener;

pub const WEB_PORTS: [u16; 2] = [80, 443];

pub fn state(report: &Report, port: u16) -> Option<&PortState> {
    let configured = report.configured.iter().find(|(spec, _)| spec.port == port);
    configured.map(|(_, state)| state).or(report.discovered.get(&port))
}

/// Of 80, 443 and the configured ports, those that lead to the same pod or host process as `known` does.
pub fn served_with(known: u16, report: &Report, listeners: &[Listener]) -> BTreeSet<u16> {
    let owner = |port: u16| listeners.iter().find(|it| it.address.port() == port).map(|it| (it.uid, it.cgroup));
    let pod = match state(report, known).map(|state| &state.server) {
        Some(Server::HostPort { pod }) => Some(pod.ip()),
        _ => None,
    };
    let same_process = |port: u16| pod.is_none() && owner(known).is_some() && owner(port) == owner(known);
    let serves = |port: &u16| match state(report, *port).map(|state| &state.server) {
        Some(Server::HostListener) => same_process(*port),
        Some(Server::HostPort { pod: other }) => pod.map_or(WEB_PORTS.contains(port), |pod| pod == other.ip()),
        Some(Server::Service { backends, .. }) => {
            let here =
                report.configured.values().filter_map(|state| state.exchange_at).map(|at| at.ip()).collect::<Vec<_>>();
            backends.iter().any(|it| Some(it.ip()) == pod || (here.contains(&it.ip()) && same_process(it.port())))
        }
        Some(Server::Unknown) => WEB_PORTS.contains(port),
        Some(Server::Nothing) | None => false,
    };
    WEB_PORTS.into_iter().chain(report.configured.keys().map(|spec| spec.port)).filter(serves).collect()
}
