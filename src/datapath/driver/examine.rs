//! Probes a port and, if any probe fails, gathers the evidence.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::{OptionFuture, try_join_all};
use tokio::try_join;

use super::backends::reach;
use super::review::CLIENT_PORT;
use super::{Host, network, probe};
use crate::datapath::evidence::{Backend, Burst, Evidence, MOST_BACKENDS, Missing, Reach};
use crate::datapath::monitor::Examination;
use crate::datapath::target::Target;
use crate::datapath::{Path, Server};
use crate::kernel::net::packet::Reply;
use crate::kernel::net::{Answer, Tunnel};
use crate::rules::{self, DropRule, Hook, Syn};
use crate::well_known::KUBELET_API_PORT;

/// Also returns how many probes and traces it took.
pub async fn examine(host: &Host, target: &Target, plan: Examination) -> io::Result<(Evidence, usize, usize)> {
    let burst =
        async |(path, count)| probe::burst(host, path, count, plan.patience, false).await.map(|(burst, _)| burst);
    let outside =
        async { OptionFuture::from(plan.outside.map(burst)).await.transpose().map(Option::unwrap_or_default) };
    let inside = async |wanted: bool| if wanted { burst(plan.inside).await } else { Ok(Burst::default()) };
    let (outside, early) = try_join!(outside, inside(plan.inside_decides))?;
    let has_failed = outside.any_failed() || early.any_failed();
    let is_dead = !(if plan.inside_decides { &early } else { &outside }).any_accepted();

    let traces = if outside.any_failed() { plan.traces } else { 0 };
    let backends = if has_failed || plan.backends { plan.server.backends() } else { &[] };
    let (late, (trace, traces), backends) = try_join!(
        inside(has_failed && !plan.inside_decides),
        trace(host, target, &plan, traces),
        probe_backends(host, target, backends, &plan)
    )?;
    let inside = if plan.inside_decides { early } else { late };
    let is_refused = is_dead && (if plan.inside_decides { &inside } else { &outside }).best() == Answer::Refused;
    let has_no_routes =
        backends.iter().any(|backend| backend.reach == Reach::Default(Missing::AllNodes) && !backend.is_alive());
    // Any node has a kubelet, and even a refusal shows that the node lives.
    let nodes = plan
        .nodes
        .iter()
        .filter(|_| has_no_routes)
        .map(|node| probe::ask(host, SocketAddr::new(*node, KUBELET_API_PORT), plan.patience));
    let (elsewhere, nodes) = try_join!(
        elsewhere(
            host,
            target,
            &plan,
            is_refused && plan.elsewhere && (inside.best() == Answer::Refused || plan.server.is_local())
        ),
        try_join_all(nodes)
    )?;

    let probes = outside.answers.len() + inside.answers.len() + traces + nodes.len();
    let probes =
        probes + backends.iter().map(|backend| if backend.answer == Answer::Silent { 2 } else { 1 }).sum::<usize>();
    let nodes_are_down = !nodes.is_empty() && nodes.iter().all(|answer| *answer < Answer::Refused);
    let clients = host.clients.look(host, target.address, plan.clients && is_dead).await;
    Ok((Evidence { outside, inside, backends, trace, elsewhere, nodes_are_down, clients }, probes, traces))
}

/// What became of the first traced probe that failed, and how many were traced.
async fn trace(
    host: &Host,
    target: &Target,
    plan: &Examination,
    most: usize,
) -> io::Result<(Option<rules::Path>, usize)> {
    let Some((path @ Path::Outside(injection, destination), _)) = plan.outside else { return Ok((None, 0)) };
    for count in 1..=most {
        let Some(mut probe) = probe::new_probe(host, path).await? else { break };
        let (source, uplink) = (probe.connection.flow.source, target.interface.link);
        let syn =
            Syn { source, destination, interface: injection.redirect.map_or(injection.device, |_| uplink), uplink };
        let trace = host.rules.run(move |rules| rules.trace(syn)).await;
        // The worker is shared, so the wait for the reply is here.
        let reply = probe.open(0, plan.patience).await?;
        let found = host.rules.run(move |rules| rules.collect(trace, Duration::from_millis(5))).await;
        if matches!(reply, Some(Reply::SynAck { .. })) {
            continue;
        }
        let mut found = found?;
        let backends = plan.server.backends();
        let got_past = found.stop.as_ref().is_none_or(|stop| stop.hook > Hook::Prerouting);
        // It was sent to none of the port's backends, whatever stopped it then.
        if got_past
            && injection.redirect.is_some()
            && !backends.is_empty()
            && found.backend.is_none_or(|to| backends.len() < MOST_BACKENDS && !backends.contains(&to))
        {
            found.stop = host.rules.run(move |rules| rules.detour(syn)).await?.or(found.stop);
        }
        return Ok((Some(found), count));
    }
    Ok((None, most))
}

async fn probe_backends(
    host: &Host,
    target: &Target,
    all: &[SocketAddr],
    plan: &Examination,
) -> io::Result<Vec<Backend>> {
    let sample = Vec::from_iter(all.iter().step_by(all.len().div_ceil(MOST_BACKENDS).max(1)));
    let answers = try_join_all(sample.iter().map(|address| probe::ask(host, **address, plan.patience))).await?;
    let (mut backends, mut pods, mut tunnel_stop) = (Vec::new(), None, None);
    for (address, answer) in sample.into_iter().zip(answers) {
        let (reach, tunnel) = reach(&host.net, address.ip(), target, &mut pods)?;
        let tunnel = tunnel.filter(|_| answer == Answer::Silent);
        if let Some(tunnel) = tunnel.filter(|_| tunnel_stop.is_none()) {
            tunnel_stop = Some(stops_tunnel(host, target, tunnel, &plan.nodes).await?);
        }
        backends.push(Backend {
            address: *address,
            reach,
            answer,
            tunnel_stop: tunnel.and(tunnel_stop.clone().flatten()),
        });
    }
    Ok(backends)
}

/// A rule that stops the tunnel's packets to or from every known node.
async fn stops_tunnel(host: &Host, target: &Target, tunnel: Tunnel, nodes: &[IpAddr]) -> io::Result<Option<DropRule>> {
    let (protocol, port) = match tunnel {
        Tunnel::Vxlan { port } => (libc::IPPROTO_UDP as u8, port),
        Tunnel::IpIp { .. } => (libc::IPPROTO_IPIP as u8, 0),
    };
    let mut found = None;
    for node in nodes.iter().filter(|node| node.is_ipv4() == target.address.is_ipv4()).take(3) {
        let Ok(crate::kernel::net::Route { link, source: Some(here), .. }) = host.net.routes().to(*node) else {
            continue;
        };
        let inbound = Syn {
            source: SocketAddr::new(*node, CLIENT_PORT),
            destination: SocketAddr::new(here, port),
            interface: link,
            uplink: link,
        };
        found =
            host.rules.run(move |rules| rules.simulate_tunnel(inbound, protocol)).await?.filter(|stop| stop.certain);
        if found.is_none() {
            break;
        }
    }
    Ok(found)
}

/// Another of the node's addresses at which the port answers, as with `--nodeport-addresses`.
async fn elsewhere(host: &Host, target: &Target, plan: &Examination, wanted: bool) -> io::Result<Option<IpAddr>> {
    let addresses = if wanted { network::all(&host.net) } else { Vec::new() };
    let is_other = |address: &IpAddr| plan.server == Server::Unknown || address.is_ipv4() == target.address.is_ipv4();
    let others = Vec::from_iter(addresses.iter().map(|it| it.address).filter(is_other));
    let tries = others.iter().map(|address| {
        probe::burst(host, Path::Inside(SocketAddr::new(*address, target.address.port())), 4, plan.patience, false)
    });
    let bursts = try_join_all(tries).await?;
    let open = Vec::from_iter(others.iter().zip(bursts).filter(|(_, (burst, _))| burst.any_accepted()).map(|it| *it.0));
    // If the node itself gets an answer at the port's own address, it is the way from outside that is broken.
    Ok(open.first().copied().filter(|_| !open.contains(&target.address.ip())))
}
