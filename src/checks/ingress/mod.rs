//! The `ingress` check: a configured URL, a well-known health endpoint, or a hostPort on 80 or 443.

mod ports;
mod products;

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use futures_util::future::join_all;
use hyper::Uri;
use tokio::time::Instant;

use super::Context;
use super::http::{Client, Reply};
use crate::config::HttpTarget;
use crate::datapath::{Report, Server};
use crate::health::catalogue::checks::{
    BAD_BODY, BAD_STATUS, INGRESS_DOWN, INGRESS_NOT_READY, REFUSED, SELF_LOOP, UNREACHABLE,
};
use crate::health::{Observation, Outcome};
use crate::kernel::netfilter::{Listener, listeners};
use products::{PRODUCTS, Product};

/// A stranger is asked ever more rarely, to spare its log. At first it may be an ingress that is still starting.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

const TRY_ALL_EVERY: u64 = 4;

#[derive(Default)]
pub struct Ingress {
    configured: Option<Client>,
    found: Option<(&'static Product, Client)>,
    /// By port: the socket that answered like no ingress, when it first did, and when it last did.
    strangers: HashMap<u16, (u32, Instant, Instant)>,
    searches: u64,
    /// The host's listening sockets when the ingress last answered.
    contemporaries: Option<BTreeSet<u32>>,
}

enum Answer {
    Ingress(Box<Client>, Reply),
    Stranger,
    Nobody,
    Blind(Observation),
}

impl Ingress {
    pub fn new(configured: Option<Client>) -> Self {
        Self { configured, ..Self::default() }
    }

    pub async fn observe(&mut self, timeout: Duration, context: &Context) -> Observation {
        if let Some(client) = &self.configured {
            return blame(client.observe(timeout, context).await);
        }
        let listeners = listeners().unwrap_or_default();
        let answer = self.ask(&listeners, timeout, context).await;
        let report = context.report().await;
        let (seen, known_port) = match (answer, &self.found) {
            (Some(seen), Some((product, _))) => (seen, product.port),
            (Some(blind), None) => return blind,
            (None, _) => match host_port(&report) {
                Some(found) => found,
                None => return self.successor(&report, &listeners, context),
            },
        };
        self.contemporaries = Some(listeners.iter().map(|listener| listener.inode).collect());
        let mut served = context.ingress_ports.borrow_mut();
        if seen.passed() {
            served.clear();
        }
        served.extend(ports::served_with(known_port, &report, &listeners));
        seen
    }

    /// The word of the known health endpoint or, if that is gone, of any other.
    async fn ask(&mut self, listeners: &[Listener], timeout: Duration, context: &Context) -> Option<Observation> {
        if let Some((product, client)) = &self.found {
            match client.get(timeout, context).await {
                Ok(reply) if (product.speaks)(&reply) || reply.status >= 500 => {
                    return Some(judge(product, client, &reply));
                }
                Err(seen) if ![REFUSED, UNREACHABLE, SELF_LOOP].contains(&seen.reason) => return Some(blame(seen)),
                _ => self.found = None,
            }
        }
        let socket = |product: &Product| listeners.iter().find(|listener| listener.address.port() == product.port);
        let inode = |product: &Product| socket(product).map_or(0, |listener| listener.inode);
        self.strangers
            .retain(|port, (it, ..)| PRODUCTS.iter().any(|product| product.port == *port && inode(product) == *it));
        let is_stranger = |product: &Product| {
            self.strangers
                .get(&product.port)
                .is_some_and(|(_, first, last)| last.elapsed() < LONGEST_PAUSE.min((*last - *first) / 2))
        };
        // An eBPF hostPort shows nowhere, so the other ports are tried too: rarely, unless an ingress is missed.
        let try_all = self.searches.is_multiple_of(TRY_ALL_EVERY) || self.contemporaries.is_some();
        let report = context.latest_report();
        let is_open = |product: &Product| {
            socket(product).is_some() || report.as_ref().is_some_and(|it| it.discovered.contains_key(&product.port))
        };
        self.searches += 1;
        let asked =
            PRODUCTS.iter().filter(|product| (try_all || is_open(product)) && !is_stranger(product)).map(|product| {
                // A hostPort has no socket, and is reached on loopback.
                let bound = socket(product).map(|listener| listener.address.ip()).filter(|ip| !ip.is_unspecified());
                async move {
                    (product, identify(product, bound.unwrap_or(Ipv4Addr::LOCALHOST.into()), timeout, context).await)
                }
            });
        let mut best: Option<Observation> = None;
        for (product, answer) in join_all(asked).await {
            match answer {
                Answer::Ingress(client, reply) if !best.as_ref().is_some_and(Observation::passed) => {
                    best = Some(judge(product, &client, &reply));
                    self.found = Some((product, *client));
                }
                Answer::Stranger => {
                    let now = Instant::now();
                    self.strangers.entry(product.port).or_insert((inode(product), now, now)).2 = now;
                }
                Answer::Blind(seen) => best = best.or(Some(seen)),
                _ => {}
            }
        }
        best
    }

    /// A new host process on the old ingress's ports fills its role. One that was there beside it does not.
    fn successor(&self, report: &Report, listeners: &[Listener], context: &Context) -> Observation {
        let mut served = context.ingress_ports.borrow_mut();
        let is_new = |it: &Listener| self.contemporaries.as_ref().is_none_or(|old| !old.contains(&it.inode));
        served.retain(|port| listeners.iter().all(|it| it.address.port() != *port || is_new(it)));
        let taken_over = |port: &&u16| {
            ports::state(report, **port).is_some_and(|it| it.server == Server::HostListener && it.observation.passed())
                && listeners.iter().any(|it| it.address.port() == **port)
        };
        match served.iter().filter(|port| ports::WEB_PORTS.contains(port)).find(taken_over) {
            Some(port) => Observation::pass(format!("another program now serves the ingress's port {port}")),
            None => {
                Observation::absent("no ingress answers on a well-known health port, and no hostPort has 80 or 443")
            }
        }
    }
}

async fn identify(product: &Product, address: IpAddr, timeout: Duration, context: &Context) -> Answer {
    let client = |path: &'static str| {
        Client::new(HttpTarget::new(SocketAddr::new(address, product.port).into(), Uri::from_static(path)), None)
    };
    let health = client(product.path);
    let reply = match health.get(timeout, context).await {
        Ok(reply) if (product.speaks)(&reply) => reply,
        Ok(_) => return Answer::Stranger,
        Err(seen) if seen.outcome == Outcome::Unknown => return Answer::Blind(seen),
        Err(_) => return Answer::Nobody,
    };
    if product.crowded
        && client("/nodegate-discovery").get(timeout, context).await.is_ok_and(|it| it.status == reply.status)
    {
        return Answer::Stranger;
    }
    Answer::Ingress(Box::new(health), reply)
}

fn host_port(report: &Report) -> Option<(Observation, u16)> {
    let states = ports::WEB_PORTS.into_iter().filter_map(|port| Some((port, ports::state(report, port)?)));
    let host_ports = states.filter(|(_, state)| matches!(state.server, Server::HostPort { .. }));
    // One working port shows that the pod lives; each port's own check speaks for the other.
    let (port, state) = host_ports.min_by_key(|(_, state)| !state.observation.passed())?;
    let seen = match state.observation.outcome {
        Outcome::Pass => Observation::pass(format!("port {port} is a working {}", state.server)),
        _ => state.observation.clone(),
    };
    Some((seen, port))
}

fn judge(product: &Product, client: &Client, reply: &Reply) -> Observation {
    let seen = blame(client.judge(reply, 200..300));
    Observation { evidence: format!("{}: {}", product.name, seen.evidence), ..seen }
}

fn blame(seen: Observation) -> Observation {
    match seen.reason {
        reason if seen.outcome != Outcome::Fail || reason == SELF_LOOP => seen,
        reason if reason == BAD_STATUS || reason == BAD_BODY => {
            Observation { reason: INGRESS_NOT_READY, ..seen }.certain()
        }
        _ => Observation { reason: INGRESS_DOWN, ..seen },
    }
}
