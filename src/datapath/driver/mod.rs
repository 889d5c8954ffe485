//! Carries out the monitor's actions, and brings it the results. It decides nothing.

mod backends;
mod clients;
mod examine;
mod host;
mod network;
mod probe;
mod review;
mod stream;
mod tap;

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use host::Host;
pub use stream::Connector;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::spawn_local;

use super::monitor::{Action, Event, Job, Monitor, Outcome};
use super::target::Target;
use super::{Inputs, Memory, Path, Report};
use crate::kernel::Family;
use crate::kernel::net::Events;
use crate::rules::{Rules, Service};
use crate::time::{CpuTimer, uptime};
use crate::worker::Worker;

type Reports = watch::Sender<Option<Arc<Report>>>;

/// Reports on the ports until the sender of `inputs` is dropped. The future ends once it has removed what it added.
pub fn start(
    inputs: watch::Receiver<Inputs>,
    memory: Memory,
    boot: String,
    rules: Worker<Rules>,
    reports: Reports,
) -> io::Result<(Connector, impl Future<Output = ()>)> {
    let ((running, finished), (connector, requests)) = (oneshot::channel::<()>(), mpsc::unbounded_channel());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    // Route netlink waits on a kernel-wide lock, and a probe crosses the whole rule set within `write`.
    // Neither may delay an answer to the load balancer, so this has a thread of its own.
    std::thread::Builder::new().name("datapath".into()).spawn(move || {
        let _running = running;
        let monitor = Monitor::new(inputs.borrow().clone(), memory, Some(boot), crate::random::number(), uptime());
        tokio::task::LocalSet::new()
            .block_on(&runtime, drive(monitor, Rc::new(Host::new(rules)), inputs, requests, reports));
    })?;
    Ok((Connector(connector), async { drop(finished.await) }))
}

async fn drive(
    mut monitor: Monitor,
    host: Rc<Host>,
    mut inputs: watch::Receiver<Inputs>,
    mut requests: mpsc::UnboundedReceiver<stream::Request>,
    reports: Reports,
) {
    // Without events, faults are found by the next probe.
    let network_changes = Events::open(&host.net).ok();
    let mut rule_changes = host.rules.run(|rules| rules.changes()).await;
    // Every event in it answers an action, so the monitor's own limits bound it.
    let (results, mut events) = mpsc::unbounded_channel();
    loop {
        let event = tokio::select! {
            biased;
            changed = inputs.changed() => match changed {
                Ok(()) => Event::Inputs(inputs.borrow_and_update().clone()),
                Err(_) => return,
            },
            Some(event) = events.recv() => event,
            Some((path, reply)) = requests.recv() => {
                spawn_local(connect(host.clone(), path, reply));
                continue;
            }
            () = tokio::time::sleep(monitor.wake_at().saturating_sub(uptime())) => Event::Timer,
            Ok(()) = rule_changes.changed() => Event::RulesChanged,
            Some(()) = OptionFuture::from(network_changes.as_ref().map(Events::next)) => Event::NetworkChanged,
        };
        for action in monitor.handle(event, uptime()) {
            let (host, results) = (host.clone(), results.clone());
            match action {
                Action::Publish(report) => drop(reports.send_replace(Some(report.into()))),
                action => {
                    drop(spawn_local(async move { act(&host, action, &|event| drop(results.send(event))).await }))
                }
            }
        }
    }
}

async fn act(host: &Host, action: Action, tell: &dyn Fn(Event)) {
    match action {
        Action::Read(read) => tell(Event::Snapshot(host.snapshot(read).await.into())),
        Action::FindNodes(services) => tell(find_nodes(host, services).await),
        Action::Scan(scan, paths) => tell(Event::Scanned(scan, probe::scan(host, &paths).await)),
        Action::Port(id, target, job) => {
            Box::pin(work(host, target, job, &|outcome| tell(Event::Port(id.clone(), outcome)))).await
        }
        Action::Publish(_) => {}
    }
}

async fn work(host: &Host, target: Arc<Target>, job: Job, tell: &dyn Fn(Outcome)) {
    let failed = |error: io::Error| Outcome::Failed(error.to_string());
    match job {
        Job::Review { routes, walk, balancers } => {
            let (review, cost) = review::review(host, target, routes, walk, balancers).await;
            tell(Outcome::Reviewed(review.into(), cost));
        }
        Job::Probe { path, count, patience, half_close, clients } => {
            let first = match probe::burst(host, path, count, patience, half_close.is_some()).await {
                Ok((burst, first)) => {
                    tell(Outcome::Probed(burst, clients && host.clients.watch(host, target.address).await));
                    first
                }
                Err(error) => {
                    tell(failed(error));
                    None
                }
            };
            if let Some(number) = half_close {
                tell(Outcome::HalfClosed(
                    number,
                    OptionFuture::from(first.map(probe::Attempt::half_close)).await.flatten(),
                ));
            }
        }
        Job::Examine(plan) => {
            let found = Box::pin(examine::examine(host, &target, *plan)).await;
            tell(
                found.map_or_else(failed, |(evidence, probes, traces)| {
                    Outcome::Examined(evidence.into(), probes, traces)
                }),
            );
        }
        Job::HalfClose { path, number, patience } => {
            let attempt = probe::attempt(host, path, patience, true).await.ok();
            tell(Outcome::HalfClosed(
                number,
                OptionFuture::from(attempt.map(probe::Attempt::half_close)).await.flatten(),
            ));
        }
        Job::FullSize { path, number, size, patience, which_backend } => {
            tell(Outcome::SentFullSize(number, probe::full_size(host, path, size, patience, which_backend).await))
        }
    }
}

async fn find_nodes(host: &Host, services: Vec<(SocketAddr, Service)>) -> Event {
    let timer = CpuTimer::start();
    let mut nodes = network::other_nodes(&host.net)
        .inspect_err(|error| tracing::warn!("cannot list the routes to other nodes: {error}"))
        .unwrap_or_default();
    let mut cost = timer.elapsed();
    for (address, service) in services {
        let read = move |rules: &mut Rules| {
            let timer = CpuTimer::start();
            (rules.backends(Family::of(address.ip()), &service).unwrap_or_default().addresses, timer.elapsed())
        };
        let (endpoints, more) = host.rules.run(read).await;
        nodes.extend(endpoints.iter().map(SocketAddr::ip));
        cost += more;
    }
    // Cilium routes pods by an address of the node's own, and the Service lists this node too.
    let is_own = |node: &_| nodes.len() <= 128 && host.net.routes().is_local(*node);
    Event::Nodes(nodes.iter().filter(|node| !is_own(node)).copied().collect(), cost)
}

async fn connect(host: Rc<Host>, path: Path, reply: oneshot::Sender<io::Result<tokio::io::DuplexStream>>) {
    match probe::connect(&host, path).await {
        Ok(Some(connection)) => stream::carry(connection, reply).await,
        Ok(None) => drop(reply.send(Err(io::ErrorKind::ConnectionRefused.into()))),
        Err(error) => drop(reply.send(Err(error))),
    }
}
