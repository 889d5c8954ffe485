//! Can the load balancer reach nodegate? The probes are half-open, so the servers never see them.

use std::net::SocketAddr;

use crate::datapath::examine::{Finding, Record, Subject, aims_of, examine};
use crate::datapath::judge::Serving;
use crate::datapath::node::Node;
use crate::datapath::probe::Way;
use crate::datapath::{PortState, Server};
use crate::health::catalogue::datapath::{CHECK_PORT_BLOCKED, CHECK_PORT_SHADOWED, PACKET_DROPPED};
use crate::health::{Observation, Outcome};
use crate::rules::Need;

const BY_RULE: &str = "a DNAT or REDIRECT rule";

pub fn faces_outside(bound: &SocketAddr) -> bool {
    !bound.ip().to_canonical().is_loopback()
}

/// `before` is the last result.
pub async fn check(node: &Node, bound: SocketAddr, record: &mut Record, before: Option<Finding>) -> Option<Finding> {
    node.survey(Need::Routine).await;
    let observation = match taker(node, bound, before.map(|finding| finding.state.observation)).await {
        Some(taker) => Observation::warn(CHECK_PORT_SHADOWED, taker),
        None => match examine(node, Subject::Own(bound), true, record).await? {
            // That it answers from the node itself says nothing of the load balancer.
            Finding { fall_back: Some(why), .. } => why,
            Finding { state: PortState { observation: seen, .. }, .. } => match seen.outcome {
                Outcome::Fail if seen.reason == PACKET_DROPPED => Observation::warn(
                    CHECK_PORT_BLOCKED,
                    format!("port {} is stopped: {}", bound.port(), seen.evidence),
                ),
                Outcome::Pass => seen,
                _ => Observation { outcome: Outcome::Unknown, ..seen },
            },
        },
    };
    Some(Finding { state: PortState { server: Server::HostListener, observation, exchange_at: None }, fall_back: None })
}

/// Who gets the connections that are meant for this port, if not we.
async fn taker(node: &Node, bound: SocketAddr, before: Option<Observation>) -> Option<String> {
    let aim = aims_of(node, Subject::Own(bound)).into_iter().next()?;
    let target = if bound.ip().is_unspecified() { SocketAddr::new(aim.address, bound.port()) } else { bound };
    let port = target.port();
    match node.view.borrow().serving(target, true) {
        Serving::HostPort(pod) => return Some(format!("the pod at {pod} has hostPort {port}")),
        Serving::Service { name, .. } => return Some(format!("Service {name} has port {port}")),
        _ => {}
    }
    let syn = node.outside.door(&aim, Way::default()).map(|door| door.syn(door.flow(target))).ok()?;
    if !node.may_walk() {
        return before.map(|before| before.evidence).filter(|evidence| evidence.starts_with(BY_RULE));
    }
    let backend = node.walk(syn).await.backend?;
    let ours = backend.port() == port && node.net.is_local(backend.ip());
    (!ours).then(|| format!("{BY_RULE} sends port {port} to {backend}"))
}
