//! Reads what the rules and routes say of a port.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::Host;
use crate::datapath::Server;
use crate::datapath::evidence::{Balancer, MOST_BACKENDS, Review, Walks};
use crate::datapath::snapshot::Injection;
use crate::datapath::target::Target;
use crate::kernel::Family;
use crate::rules::{DropRule, Rules, Syn};
use crate::time::CpuTimer;

/// Any port that a client could have.
pub const CLIENT_PORT: u16 = 49152;
const LOOPBACK: u32 = 1;

/// Also returns the processor time that the walks took.
pub async fn review(
    host: &Host,
    target: Arc<Target>,
    routes: bool,
    walk: Option<Injection>,
    balancers: Vec<IpAddr>,
) -> (Review, Duration) {
    let pod = target.server.backends().to_vec();
    let read = move |rules: &mut Rules| {
        let family = Family::of(target.address.ip());
        let backends =
            target.service.as_ref().map(|service| rules.backends(family, service)).transpose()?.unwrap_or_default();
        let timer = CpuTimer::start();
        let servers = [&backends.addresses[..], target.server.backends()].concat();
        let walks = walk.map(|injection| walks(rules, &target, injection, &balancers, &servers)).transpose()?;
        io::Result::Ok((Review { backends, walks, ..Review::default() }, timer.elapsed()))
    };
    let failed = |error: io::Error| (Review { error: Some(error.to_string()), ..Review::default() }, Duration::ZERO);
    let (mut review, cost) = host.rules.run(read).await.unwrap_or_else(failed);
    let backends = review.backends.addresses.iter().chain(&pod).take(if routes { MOST_BACKENDS } else { 0 });
    review.routes = backends.map(|backend| host.net.routes().to(backend.ip()).ok()).collect();
    (review, cost)
}

fn walks(
    rules: &mut Rules,
    target: &Target,
    injection: Injection,
    balancers: &[IpAddr],
    backends: &[SocketAddr],
) -> io::Result<Walks> {
    let uplink = target.interface.link;
    let syn = |source: IpAddr, interface: u32| Syn {
        source: SocketAddr::new(source, CLIENT_PORT),
        destination: target.address,
        interface,
        uplink,
    };
    let by_uplink = rules.simulate(syn(injection.source, uplink))?;
    let needs_device = injection.redirect.is_none() || by_uplink.stop.as_ref().is_some_and(|stop| stop.reverse_path);
    let is_listener = target.server == Server::HostListener;

    let mut balancer = Balancer::Unknown;
    for address in balancers.iter().filter(|address| address.is_ipv4() == target.address.is_ipv4()) {
        let Some(stop) = rules.simulate(syn(*address, uplink))?.stop.filter(|stop| stop.certain) else {
            balancer = Balancer::Admitted;
            break;
        };
        balancer = Balancer::Stopped(*address, stop.into());
    }
    let inside = (is_listener && by_uplink.limit.is_some())
        .then(|| rules.simulate(syn(target.address.ip(), LOOPBACK)))
        .transpose()?;
    let servers = if is_listener { std::slice::from_ref(&target.address) } else { backends };
    Ok(Walks {
        by_device: needs_device.then(|| rules.simulate(syn(injection.source, injection.device))).transpose()?,
        reply: reply_stop(rules, syn(injection.source, uplink), injection.device, servers)?,
        inside_limit: inside.and_then(|path| path.limit),
        by_uplink,
        balancer,
    })
}

/// One server whose replies get out is enough. A reading that also stops the probe's replies tells nothing new.
fn reply_stop(rules: &mut Rules, syn: Syn, device: u32, servers: &[SocketAddr]) -> io::Result<Option<DropRule>> {
    let mut found = None;
    for server in servers.iter().take(MOST_BACKENDS) {
        found = rules.simulate_reply(syn, *server, syn.uplink)?;
        if found.is_none() || rules.simulate_reply(syn, *server, device)?.is_some() {
            return Ok(None);
        }
    }
    Ok(found)
}
