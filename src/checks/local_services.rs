//! Asks kube-proxy whether a Service with policy Local still has a ready pod on this node.
//!
//! A terminating pod stays in the rules and passes every probe until it dies. The only warning is the Service's
//! `healthCheckNodePort`: a socket of kube-proxy's, whose answer names the Service.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use futures_util::future::join_all;
use hyper::Uri;

use super::Context;
use super::http::Client;
use crate::config::HttpTarget;
use crate::datapath::{PortState, Report, Server};
use crate::kernel::netfilter::Listener;
use crate::rules::{Family, Need, Rules};
use crate::time::{Uptime, uptime};
use crate::well_known::{INGRESS_PORTS, NODE_PORTS, PROXY_HEALTH_PORT, PROXY_METRICS_PORT};

/// Whatever is spent here is taken from the time that the pod gives the load balancer.
const INTERVAL: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_millis(500);
const NEW_PER_ROUND: usize = 32;
/// A socket that has not answered as a health check port this often in a row is asked ever more rarely, since it may
/// be a stranger's, or kube-proxy may only have been too busy.
const TRIES: u8 = 3;
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// The kubelet's, kube-proxy's and the controllers' own ports. Under k3s one process has them all.
const COMPONENT_PORTS: RangeInclusive<u16> = 10248..=10259;

/// The pods on this node behind each NodePort with policy Local.
type LocalPods = BTreeMap<u16, BTreeSet<IpAddr>>;

struct HealthPort {
    address: SocketAddr,
    /// `namespace/name`, and whether it has a ready pod here.
    answer: Option<(String, bool)>,
    failures: u8,
    rests_until: Uptime,
}

/// Keeps `Context::terminating` current, and calls `changed` when it changes. It never ends.
pub async fn watch(context: &Context, changed: impl Fn()) {
    let (mut health_ports, mut unnamed) = (BTreeMap::new(), Unnamed::default());
    let mut reports = context.reports.clone();
    loop {
        let report = context.report().await;
        let wanted = local_ports(&report, &context.terminating.borrow());
        let mut terminating = BTreeMap::new();
        if !wanted.is_empty() {
            find(&mut health_ports, &report, context);
            // IPVS keeps no names, so there any health check port may be the one.
            let by_name = wanted.values().all(|service| service.contains('/'));
            ask(&mut health_ports, |name| !by_name || wanted.values().any(|service| *service == name), context).await;
            let answers = || health_ports.values().filter_map(|it| Some((it.address.port(), it.answer.as_ref()?)));
            for (health_port, (name, _)) in answers().filter(|(_, (_, ready))| !ready) {
                let text = format!("healthCheckNodePort {health_port} says that Service {name} has no ready pod here");
                terminating.extend(wanted.iter().filter(|it| it.1 == name).map(|(port, _)| (*port, text.clone())));
            }
            if !by_name && let Ok(pods) = context.rules.run(local_pods).await {
                let ready: BTreeSet<_> = answers().filter(|(_, (_, ready))| *ready).map(|(port, _)| port).collect();
                if unnamed.all_terminating(&pods, ready.len()) {
                    let text = "every healthCheckNodePort says that its Service has no ready pod here";
                    terminating.extend(wanted.keys().map(|port| (*port, text.into())));
                }
            }
        }
        if context.terminating.replace(terminating.clone()) != terminating {
            changed();
        }
        // A Service that was only discovered takes no node out, so it is asked only once for each report.
        let gates = report.configured.keys().any(|spec| wanted.contains_key(&spec.port));
        if (gates && health_ports.values().any(|port| port.failures < TRIES || port.answer.is_some()))
            || reports.changed().await.is_err()
        {
            tokio::time::sleep(INTERVAL).await;
        }
    }
}

/// The probed ports of Services with policy Local, each with its Service's `namespace/name`.
fn local_ports<'a>(report: &'a Report, terminating: &BTreeMap<u16, String>) -> BTreeMap<u16, &'a str> {
    let service = |(port, state): (u16, &'a PortState)| {
        let Server::Service { name, local: true, backends } = &state.server else { return None };
        // After the last pod has left the rules, our finding must stand until the port's own probe has failed too.
        let seems_to_work = state.observation.works() || terminating.get(&port) == Some(&state.observation.evidence);
        (!backends.is_empty() || seems_to_work).then_some((port, name.split(':').next()?))
    };
    let discovered = report.discovered.iter().map(|(port, state)| (*port, state));
    discovered.chain(report.configured.iter().map(|(spec, state)| (spec.port, state))).filter_map(service).collect()
}

/// Lists, by inode, the sockets that may be health check ports. Other programs' sockets are spared the request.
fn find(known: &mut BTreeMap<u32, HealthPort>, report: &Report, context: &Context) {
    let all = &report.listeners;
    let owner = |socket: &Listener| (socket.uid, socket.cgroup);
    let is_ours = |port: u16| context.own_addresses.borrow().iter().any(|own| own.port() == port);
    let is_kube_proxys = |port: u16| [PROXY_METRICS_PORT, PROXY_HEALTH_PORT].contains(&port) && !is_ours(port);
    let proxy = all.iter().find(|socket| is_kube_proxys(socket.address.port())).map(owner);
    let range_is_unusual = report.discovered.iter().any(|(port, state)| {
        matches!(state.server, Server::Service { .. }) && !NODE_PORTS.contains(port) && !INGRESS_PORTS.contains(port)
    });
    let is_candidate = |socket: &&Listener| {
        let port = socket.address.port();
        let in_range = NODE_PORTS.contains(&port)
            || (range_is_unusual && proxy.is_some() && port >= 1024 && !COMPONENT_PORTS.contains(&port));
        in_range && proxy.is_none_or(|proxy| proxy == owner(socket)) && !is_ours(port)
    };
    let mut old = std::mem::take(known);
    for &Listener { mut address, inode, .. } in all.iter().filter(is_candidate) {
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        known.insert(
            inode,
            old.remove(&inode).unwrap_or(HealthPort { address, answer: None, failures: 0, rests_until: Uptime::ZERO }),
        );
    }
}

/// Asks the ports of the `wanted` Services, and some of those that have not named their Service yet.
async fn ask(known: &mut BTreeMap<u32, HealthPort>, wanted: impl Fn(&str) -> bool, context: &Context) {
    let (named, new): (Vec<_>, Vec<_>) = known.values_mut().partition(|port| port.answer.is_some());
    let named = named.into_iter().filter(|port| port.answer.as_ref().is_some_and(|(name, _)| wanted(name)));
    let new = new.into_iter().filter(|port| uptime() >= port.rests_until).take(NEW_PER_ROUND);
    let requests = named.chain(new).map(async |port| {
        let client = Client::new(HttpTarget::new(port.address.into(), Uri::from_static("/healthz")), None);
        let answer = client.get(TIMEOUT, context).await.ok().and_then(|reply| parse(&reply.body));
        port.failures = if answer.is_some() { 0 } else { port.failures.saturating_add(1) };
        match (answer, &mut port.answer) {
            (Some(answer), last) => *last = Some(answer),
            // A silent kube-proxy keeps no node out for long.
            (None, Some((_, ready))) => *ready |= port.failures >= TRIES,
            (None, None) if port.failures < TRIES => {}
            (None, None) => {
                port.rests_until = uptime() + LONGEST_PAUSE.min(INTERVAL * 2_u32.saturating_pow(port.failures.into()))
            }
        }
    });
    join_all(requests).await;
}

/// The status is not used: it is also 503 while kube-proxy is merely behind, which `service-proxy` reports.
fn parse(body: &str) -> Option<(String, bool)> {
    let body: serde_json::Value = serde_json::from_str(body).ok()?;
    let (namespace, name) = (body["service"]["namespace"].as_str()?, body["service"]["name"].as_str()?);
    Some((crate::text::printable(&format!("{namespace}/{name}"), 200), body["localEndpoints"].as_u64()? > 0))
}

fn local_pods(rules: &mut Rules) -> io::Result<LocalPods> {
    let mut pods = LocalPods::new();
    for family in Family::ALL {
        for (port, service) in &rules.snapshot(family, Need::Routine)?.ports.node_ports {
            let backends = rules.backends(family, service)?;
            if backends.local && !backends.addresses.is_empty() {
                pods.entry(*port).or_default().extend(backends.addresses.iter().map(SocketAddr::ip));
            }
        }
    }
    Ok(pods)
}

/// Matches health check ports to Services by counting, where the rules have no names.
#[derive(Default)]
struct Unnamed {
    /// The pods at the last time when each set of them had a ready port. A plain NodePort Service never has one.
    covered: LocalPods,
}

impl Unnamed {
    /// Whether the same Services still have the same pods, or some of them, though no port says ready any more.
    fn all_terminating(&mut self, pods: &LocalPods, ready_ports: usize) -> bool {
        if ready_ports > 0 {
            let sets: BTreeSet<_> = pods.values().collect();
            self.covered = if sets.len() <= ready_ports { pods.clone() } else { LocalPods::new() };
            return false;
        }
        let same_services = !self.covered.is_empty() && pods.keys().eq(self.covered.keys());
        pods.is_empty() || (same_services && pods.iter().all(|(port, pods)| pods.is_subset(&self.covered[port])))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pods(ports: &[(u16, &[u8])]) -> LocalPods {
        let addresses = |hosts: &[u8]| hosts.iter().map(|host| IpAddr::from([10, 244, 1, *host])).collect();
        ports.iter().map(|(port, hosts)| (*port, addresses(hosts))).collect()
    }

    #[test]
    fn reads_kube_proxys_answer_and_no_other() {
        let body = r#"{"service": {"namespace": "a", "name": "b"}, "localEndpoints": 0, "serviceProxyHealthy": true}"#;
        assert_eq!(parse(body), Some(("a/b".into(), false)));
        assert_eq!(parse(&body.replace('0', "2").replace("true", "false")), Some(("a/b".into(), true)));
        assert_eq!([parse("ok"), parse(r#"{"healthy": false}"#)], [None, None]);
    }

    #[test]
    fn without_names_the_only_service_is_followed_until_its_last_pod_has_gone() {
        let (mut unnamed, both) = (Unnamed::default(), pods(&[(30080, &[2, 3]), (30443, &[2, 3])]));
        assert!(!unnamed.all_terminating(&both, 1));
        assert!(unnamed.all_terminating(&both, 0));
        assert!(unnamed.all_terminating(&pods(&[(30080, &[3]), (30443, &[3])]), 0));
        assert!(!unnamed.all_terminating(&pods(&[(30080, &[4]), (30443, &[4])]), 0));
    }

    #[test]
    fn without_names_another_services_port_takes_no_node_out() {
        let (both, one) = (pods(&[(30080, &[2]), (30090, &[3])]), pods(&[(30080, &[2])]));
        assert!(!Unnamed::default().all_terminating(&one, 0));
        let mut unnamed = Unnamed::default();
        assert!(!unnamed.all_terminating(&both, 1));
        assert!(!unnamed.all_terminating(&both, 0));
        assert!(!unnamed.all_terminating(&both, 2));
        assert!(!unnamed.all_terminating(&one, 0));
    }
}
