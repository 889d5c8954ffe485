//! The `ingress` check: a configured URL, a well-known health endpoint on the host or in the pod behind a traffic
//! port, or else whatever serves ports 80 and 443.

mod ports;
mod products;

use std::collections::{BTreeSet, HashMap};
use std::net::{Ipv4Addr, SocketAddr};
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
use crate::time::{Uptime, uptime};
use crate::well_known::INGRESS_PORTS;
use products::{PRODUCTS, Product};

/// A stranger is asked ever more rarely, to spare its log. At first it may be an ingress that is still starting.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

const TRY_ALL_EVERY: u64 = 4;
/// An ingress that said "not ready" and fell silent is exiting. Its traffic ports close within this time.
const EXIT: Duration = Duration::from_secs(1);
/// A port under a rate limit is probed too rarely to wait for.
const LONGEST_WAIT: Duration = Duration::from_secs(15);
const MOST_PODS: usize = 4;

#[derive(Default)]
pub struct Ingress {
    configured: Option<Client>,
    found: Option<(Endpoint, Client)>,
    /// By address and inode: what answered like no ingress, when it first did, and when it last did.
    strangers: HashMap<(SocketAddr, u32), (Instant, Instant)>,
    searches: u64,
    /// Its health endpoint's last answer was a failure.
    was_failing: bool,
    /// When that endpoint then disappeared.
    gone_at: Option<Uptime>,
    /// The host's listening sockets when the ingress last answered.
    contemporaries: Option<BTreeSet<u32>>,
}

/// A place where a product may tell its health.
#[derive(Clone, Copy)]
struct Endpoint {
    product: &'static Product,
    address: SocketAddr,
    in_pod: bool,
    /// Of the host's socket, or 0.
    inode: u32,
}

impl Endpoint {
    fn key(&self) -> (SocketAddr, u32) {
        (self.address, self.inode)
    }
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
        // The report's list can be a second old, and would show a dead ingress's sockets as another program's.
        let listeners = listeners().unwrap_or_default();
        let report = context.report().await;
        let answer = self.ask(&report, &listeners, timeout, context).await;
        let was_failing = answer.as_ref().is_some_and(|seen| seen.outcome == Outcome::Fail);
        let was_failing = std::mem::replace(&mut self.was_failing, was_failing);
        self.gone_at =
            self.gone_at.or(was_failing.then(uptime)).filter(|at| answer.is_none() && uptime() < *at + LONGEST_WAIT);
        if self.gone_at.is_some_and(|at| ports::any_pass_predates(at + EXIT, &report)) {
            return Observation::fail(INGRESS_DOWN, "the ingress was not ready, and its health endpoint is now gone");
        }
        let (seen, known_port, pod) = match (answer, &self.found) {
            (Some(seen), Some((at, _))) => (seen, at.address.port(), at.in_pod.then(|| at.address.ip())),
            (Some(blind), None) => return blind,
            (None, _) => match web_port(&report) {
                Some((seen, port)) => (seen, port, None),
                None => return self.successor(&report, &listeners, context),
            },
        };
        self.contemporaries = Some(listeners.iter().map(|listener| listener.inode).collect());
        let mut served = context.ingress_ports.borrow_mut();
        if seen.passed() {
            served.clear();
        }
        served.extend(ports::served_with(known_port, pod, &report, &listeners));
        seen
    }

    /// The word of the known health endpoint or, if that is gone, of any other.
    async fn ask(
        &mut self,
        report: &Report,
        listeners: &[Listener],
        timeout: Duration,
        context: &Context,
    ) -> Option<Observation> {
        let backends = ports::local_backends(report);
        // A pod that no longer gets the traffic has no say, however it is doing.
        self.found.take_if(|(at, _)| at.in_pod && backends.iter().all(|(it, _)| it.ip() != at.address.ip()));
        let mut best = None;
        if let Some((at, client)) = &self.found {
            best = match client.get(timeout, context).await {
                Ok(reply) if (at.product.speaks)(&reply) || reply.status >= 500 => {
                    Some(judge(at.product, client, &reply))
                }
                Err(seen) if ![REFUSED, UNREACHABLE, SELF_LOOP].contains(&seen.reason) => Some(blame(seen)),
                _ => None,
            };
            // During a surge, the pod's replacement is already here.
            let has_sibling = at.in_pod && backends.iter().any(|(it, _)| it.ip() != at.address.ip());
            match &best {
                Some(seen) if seen.passed() || !has_sibling => return best,
                Some(_) => {}
                None => self.found = None,
            }
        }
        let asked = self.candidates(report, listeners, &backends);
        for (at, answer) in join_all(asked.iter().map(async |at| (at, identify(at, timeout, context).await))).await {
            match answer {
                Answer::Ingress(client, reply) if !best.as_ref().is_some_and(Observation::passed) => {
                    best = Some(judge(at.product, &client, &reply));
                    self.found = Some((*at, *client));
                }
                Answer::Ingress(..) => {}
                Answer::Blind(seen) => best = best.or(Some(seen)),
                Answer::Nobody if !at.in_pod => {}
                Answer::Stranger | Answer::Nobody => {
                    let now = Instant::now();
                    self.strangers.entry(at.key()).or_insert((now, now)).1 = now;
                }
            }
        }
        best
    }

    /// The endpoints that are due to be tried, the host's first.
    fn candidates(
        &mut self,
        report: &Report,
        listeners: &[Listener],
        backends: &[(SocketAddr, bool)],
    ) -> Vec<Endpoint> {
        let on_host = PRODUCTS.iter().map(|product| {
            let socket = listeners.iter().find(|listener| listener.address.port() == product.port);
            // A hostPort has no socket, and is reached on loopback.
            let bound = socket.map(|listener| listener.address.ip()).filter(|ip| !ip.is_unspecified());
            let address = SocketAddr::new(bound.unwrap_or(Ipv4Addr::LOCALHOST.into()), product.port);
            Endpoint { product, address, in_pod: false, inode: socket.map_or(0, |listener| listener.inode) }
        });
        let pods: BTreeSet<_> = backends.iter().filter(|(_, works)| *works).map(|(it, _)| it.ip()).collect();
        let in_pods = pods.into_iter().take(MOST_PODS).flat_map(|pod| {
            let at = move |product: &Product| SocketAddr::new(pod, product.port);
            PRODUCTS.iter().map(move |product| Endpoint { product, address: at(product), in_pod: true, inode: 0 })
        });
        // On a traffic port, the request would be passed on to somebody's application.
        let in_pods = in_pods.filter(|at| backends.iter().all(|(backend, _)| *backend != at.address));
        let mut all: Vec<_> = on_host.chain(in_pods).collect();
        self.strangers.retain(|key, _| all.iter().any(|at| at.key() == *key));

        // An eBPF hostPort shows nowhere, so the other ports are tried too: rarely, unless an ingress is missed.
        let try_all = self.searches.is_multiple_of(TRY_ALL_EVERY) || self.contemporaries.is_some();
        self.searches += 1;
        all.retain(|at| {
            let rests = |(first, last): &(Instant, Instant)| last.elapsed() < LONGEST_PAUSE.min((*last - *first) / 2);
            let is_open = at.in_pod || at.inode != 0 || report.discovered.contains_key(&at.address.port());
            (try_all || is_open) && !self.strangers.get(&at.key()).is_some_and(rests)
        });
        all
    }

    /// Whatever now serves the old ingress's ports fills its role, except a host process that was there beside it.
    fn successor(&self, report: &Report, listeners: &[Listener], context: &Context) -> Observation {
        let mut served = context.ingress_ports.borrow_mut();
        let is_new = |it: &Listener| self.contemporaries.as_ref().is_none_or(|old| !old.contains(&it.inode));
        served.retain(|port| listeners.iter().all(|it| it.address.port() != *port || is_new(it)));
        let taken_over = |port: &&u16| {
            let listens = INGRESS_PORTS.contains(port) && listeners.iter().any(|it| it.address.port() == **port);
            ports::state(report, **port)
                .is_some_and(|it| it.observation.passed() && (listens || it.server != Server::HostListener))
        };
        match served.iter().find(taken_over) {
            Some(port) => Observation::pass(format!("something else now serves the ingress's port {port}")),
            None => Observation::absent(
                "no ingress answers on a well-known health port, and no hostPort or Service has port 80 or 443",
            ),
        }
    }
}

async fn identify(&Endpoint { product, address, .. }: &Endpoint, timeout: Duration, context: &Context) -> Answer {
    let client = |path: &'static str| Client::new(HttpTarget::new(address.into(), Uri::from_static(path)), None);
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

/// Port 80 or 443, if the cluster publishes it: by a hostPort, by a Service as k3s does, or unseen through eBPF.
fn web_port(report: &Report) -> Option<(Observation, u16)> {
    let states = INGRESS_PORTS.into_iter().filter_map(|port| Some((port, ports::state(report, port)?)));
    let published = states.filter(|(_, state)| match state.server {
        Server::HostPort { .. } | Server::Service { .. } => true,
        Server::Unknown => state.observation.passed(),
        Server::HostListener | Server::Nothing | Server::Nodegate => false,
    });
    // One working port shows that the pod lives; each port's own check speaks for the other.
    let (port, state) = published.min_by_key(|(_, state)| !state.observation.passed())?;
    let seen = match state.observation.outcome {
        Outcome::Pass => Observation::pass(format!("port {port} works ({})", state.server)),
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
