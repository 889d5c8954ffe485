//! Asks the cluster DNS Service and its pods, and tells from who answers where a fault lies.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use simple_dns::{RCODE, TYPE};

use super::exchange::{Transport, ask, code_name};
use crate::checks::tcp::is_our_fault;
use crate::health::catalogue::checks::{NO_PERMISSION, PROBE_ERROR};
use crate::health::catalogue::warnings::{DNS_BLOCKED_HERE, DNS_PODS_DOWN, DNS_REMOTE_UNREACHABLE, DNS_RULES_LOST};
use crate::health::{Observation, Reason};
use crate::kernel::net::Net;
use crate::rules::{Endpoints, Family, Need, Rules};
use crate::worker::Worker;

/// In a cluster with another domain the answer is NXDOMAIN, which shows just as well that the server works.
const NAME: &str = "kubernetes.default.svc.cluster.local";
const LIMIT: Duration = Duration::from_millis(1300);
/// Every node asks the same pods.
const MOST_PODS: usize = 8;

struct Layout {
    service: SocketAddr,
    has_endpoints: bool,
    /// With whether each is on this node.
    pods: Vec<(SocketAddr, bool)>,
    damage: Option<String>,
}

struct Failure {
    server: SocketAddr,
    over: Transport,
    error: io::Error,
}

pub async fn cluster(rules: &Worker<Rules>) -> Observation {
    let layout = match rules.run(layout).await {
        Ok(Ok(layout)) => layout,
        Ok(Err(nothing_to_ask)) => return nothing_to_ask,
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            return Observation::unknown(NO_PERMISSION, "finding the cluster DNS in the rules needs CAP_NET_ADMIN");
        }
        Err(error) => return Observation::unknown(PROBE_ERROR, format!("cannot find the cluster DNS: {error}")),
    };
    let service = layout.service;
    if !layout.has_endpoints {
        return Observation::warn(DNS_PODS_DOWN, format!("the DNS Service {service} has no ready endpoints"));
    }
    let servers = layout.pods.iter().map(|(pod, _)| *pod).chain([service]);
    let questions = servers.flat_map(|server| [Transport::Udp, Transport::Tcp].map(|over| failure(server, over)));
    let (of_service, of_pods): (Vec<_>, Vec<_>) =
        join_all(questions).await.into_iter().flatten().partition(|failure| failure.server == service);

    if let Some(Failure { error, .. }) = of_service.iter().chain(&of_pods).find(|failure| is_our_fault(&failure.error))
    {
        return Observation::unknown(PROBE_ERROR, format!("cannot send DNS queries: {error}"));
    }
    match (&layout.damage, of_service.is_empty(), of_pods.is_empty()) {
        (_, true, true) => {
            Observation::pass(format!("{service} and {} of its pods answer over UDP and TCP", layout.pods.len()))
        }
        (Some(damage), false, _) => Observation::warn(DNS_RULES_LOST, format!("{}; {damage}", list(&of_service))),
        (None, false, true) => {
            Observation::warn(DNS_RULES_LOST, format!("{}, though its pods answer", list(&of_service)))
        }
        (_, _, false) => pods_fail(rules, &layout, &of_pods).await,
    }
}

/// The inner error is the observation where there is nobody to ask.
fn layout(rules: &mut Rules) -> io::Result<Result<Layout, Observation>> {
    let (mut lost, mut main_family_sound) = (None, false);
    for family in Family::ALL {
        let survey = rules.snapshot(family, Need::Routine)?;
        let damage = survey.proxy.as_ref().and_then(|proxy| proxy.chain_status.fault()).map(String::from);
        let Some((address, service)) = &survey.ports.dns else {
            // The DNS Service is in the family of the API's. The state of another says nothing of it.
            main_family_sound |= damage.is_none() && survey.ports.api.is_some();
            lost = lost.or(damage);
            continue;
        };
        let (backends, net, mut pods) = (rules.backends(family, service)?, Net::default(), Vec::new());
        // The same sample each time, so that the warning does not come and go.
        for pod in backends.addresses.iter().step_by(backends.addresses.len().div_ceil(MOST_PODS).max(1)) {
            pods.push((*pod, net.routes().stays_here(pod.ip())?));
        }
        let has_endpoints = service.endpoints == Endpoints::Some;
        return Ok(Ok(Layout { service: *address, has_endpoints, pods, damage: damage.or(backends.flushed) }));
    }
    Ok(Err(match lost.filter(|_| !main_family_sound) {
        Some(damage) => Observation::unknown(DNS_RULES_LOST, format!("cannot look for the cluster DNS: {damage}")),
        None => Observation::absent("the rules hold no cluster DNS Service"),
    }))
}

async fn failure(server: SocketAddr, over: Transport) -> Option<Failure> {
    let error = match ask(server, over, NAME, TYPE::A, LIMIT).await {
        Ok(answer) if answer.code == RCODE::ServerFailure => io::Error::other(code_name(answer.code)),
        Ok(_) => return None,
        Err(error) => error,
    };
    Some(Failure { server, over, error })
}

async fn pods_fail(rules: &Worker<Rules>, layout: &Layout, failures: &[Failure]) -> Observation {
    let failed = |pod: &SocketAddr| failures.iter().any(|failure| failure.server == *pod);
    let working = Vec::from_iter(layout.pods.iter().filter(|(pod, _)| !failed(pod)).map(|(pod, _)| pod.to_string()));
    let mut evidence = list(failures);
    if !working.is_empty() {
        evidence += &format!("; answering: {}", working.join(", "));
    }
    if let Some(server) = failures.iter().find(|failure| failure.over == Transport::Tcp).map(|failure| failure.server)
        && let Ok(Some(stop)) = rules.run(move |rules| rules.simulate_outgoing(server)).await
        && stop.certain
    {
        return Observation::warn(DNS_BLOCKED_HERE, format!("{evidence}; {stop}"));
    }
    let reason = |failure: &Failure| match failure.error.kind() {
        // A local firewall fails the very call that sends a datagram.
        ErrorKind::PermissionDenied | ErrorKind::NetworkUnreachable => DNS_BLOCKED_HERE,
        ErrorKind::TimedOut if layout.pods.contains(&(failure.server, false)) => DNS_REMOTE_UNREACHABLE,
        _ => DNS_PODS_DOWN,
    };
    let any = |wanted: Reason| failures.iter().any(|failure| reason(failure) == wanted);
    if any(DNS_BLOCKED_HERE) {
        Observation::warn(DNS_BLOCKED_HERE, evidence)
    } else if any(DNS_REMOTE_UNREACHABLE) {
        Observation::warn(
            DNS_REMOTE_UNREACHABLE,
            format!("{evidence}; those that time out on other nodes pass this node's rules"),
        )
        .with_guess(
            "the block is between the nodes, as when security groups differ; or those pods hang, or their node is down",
        )
    } else {
        Observation::warn(DNS_PODS_DOWN, evidence)
    }
}

fn list(failures: &[Failure]) -> String {
    let describe = |Failure { server, over, error }: &Failure| match error.raw_os_error() {
        Some(_) => format!("{server} over {over}: {}", error.kind()),
        None => format!("{server} over {over}: {error}"),
    };
    failures.iter().map(describe).collect::<Vec<_>>().join(", ")
}
