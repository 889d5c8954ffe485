//! Answers the monitor's actions from a `World`, with the waits of `src/datapath/driver`.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use netlink_packet_route::route::RouteType;
use nodegate::datapath::Path;
use nodegate::datapath::evidence::{Backend, Balancer, Burst, Closing, Evidence, Reach, Review, Walks};
use nodegate::datapath::monitor::{Action, Event, Examination, Job, Outcome};
use nodegate::datapath::target::Target;
use nodegate::kernel::net::{Answer, Route};
use nodegate::time::Uptime;

use super::world::{Fault, World, address_of, node_at};

const LATENCY: Duration = Duration::from_millis(1);
const READING: Duration = Duration::from_millis(3);
const GAP: Duration = Duration::from_millis(4);
const FULL_SIZE_PATIENCE: Duration = Duration::from_millis(600);

const SCAN_PATIENCE: Duration = Duration::from_millis(250);
const SERVER_PATIENCE: Duration = Duration::from_secs(5);
/// The last retransmission of a FIN leaves this long after the first.
const RETRANSMITS_FOR: Duration = Duration::from_millis(1700);
const WATCH_CLIENTS: Duration = Duration::from_millis(150);

pub type Task = Pin<Box<dyn Future<Output = ()>>>;

pub struct Driver {
    pub world: RefCell<World>,
    pub events: RefCell<Vec<Event>>,
    /// How many SYNs have gone to each port and its pods.
    pub probes: RefCell<BTreeMap<u16, usize>>,
    pub traces: Cell<usize>,
    nodes: usize,
    now: Cell<Uptime>,
    /// What the task that was last polled waits for.
    wake_at: Cell<Uptime>,
}

impl Driver {
    pub fn new(world: World, nodes: usize) -> Rc<Self> {
        let (events, probes, traces, now, wake_at) = Default::default();
        Rc::new(Self { world: world.into(), events, probes, traces, nodes, now, wake_at })
    }

    pub fn start(self: Rc<Self>, action: Action) -> Task {
        Box::pin(async move { self.act(action).await })
    }

    /// Returns when the task wants to go on, unless it is done.
    pub fn poll(&self, task: &mut Task, now: Uptime) -> Option<Uptime> {
        self.now.set(now);
        task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending().then(|| self.wake_at.get())
    }

    async fn until(&self, time: Uptime) {
        self.wake_at.set(time);
        std::future::poll_fn(|_| if self.now.get() >= time { Poll::Ready(()) } else { Poll::Pending }).await
    }

    async fn sleep(&self, pause: Duration) {
        self.until(self.now.get() + pause).await
    }

    fn has(&self, fault: Fault) -> bool {
        self.world.borrow().has(fault)
    }

    async fn act(&self, action: Action) {
        let tell = |event| self.events.borrow_mut().push(event);
        match action {
            Action::Read(read) => {
                let snapshot = self.world.borrow_mut().snapshot(read.network);
                self.sleep(READING).await;
                tell(Event::Snapshot(snapshot.into()));
            }
            Action::FindNodes(_) => {
                self.sleep(READING).await;
                let (own, count) =
                    (self.world.borrow().node, if self.has(Fault::RoutesMissing) { 0 } else { self.nodes });
                let others = (0..count).filter(|node| *node != own).map(address_of);
                tell(Event::Nodes(others.collect(), Duration::from_micros(20) * count as u32));
            }
            Action::Scan(scan, paths) => {
                let found = paths.into_iter().find(|path| self.syn(*path).0 == Answer::Accepted);
                self.sleep(SCAN_PATIENCE).await;
                tell(Event::Scanned(scan, found.and_then(destination)));
            }
            Action::Port(id, target, job) => {
                self.work(&target, job, &|outcome| tell(Event::Port(id.clone(), outcome))).await
            }
            Action::Publish(_) => unreachable!("the node takes reports itself"),
        }
    }

    async fn work(&self, target: &Target, job: Job, tell: &dyn Fn(Outcome)) {
        let (is_broken, error) = (self.has(Fault::CannotProbe), || Outcome::Failed("too many open files".into()));
        match job {
            Job::Review { routes, walk, balancers } => {
                let review = self.review(target, routes, walk.is_some(), !balancers.is_empty());
                self.sleep(READING).await;
                tell(Outcome::Reviewed(review.into(), Duration::from_micros(if walk.is_some() { 200 } else { 0 })));
            }
            Job::Probe { half_close, .. } if is_broken => {
                tell(error());
                half_close.into_iter().for_each(|number| tell(Outcome::HalfClosed(number, None)));
            }
            Job::Examine(_) if is_broken => tell(error()),
            Job::HalfClose { number, .. } if is_broken => tell(Outcome::HalfClosed(number, None)),
            Job::FullSize { number, .. } if is_broken => tell(Outcome::SentFullSize(number, None)),
            Job::Probe { path, count, patience, half_close, clients } => {
                let (burst, first) = self.burst(path, count, patience).await;
                // The model has no clients, which could only speak for the node.
                self.sleep(if clients { WATCH_CLIENTS } else { Duration::ZERO }).await;
                tell(Outcome::Probed(burst, false));
                if let Some(number) = half_close {
                    tell(Outcome::HalfClosed(number, self.half_close(first, path).await));
                }
            }
            Job::Examine(plan) => tell(Box::pin(self.examine(*plan)).await),
            Job::HalfClose { path, number, patience } => {
                let (_, pod) = self.burst(path, 1, patience).await;
                tell(Outcome::HalfClosed(number, self.half_close(pod, path).await));
            }
            Job::FullSize { path, number, patience, which_backend, .. } => {
                let (answer, trace) = self.syn(path);
                let is_too_big = trace.backend.is_some_and(|pod| self.world.borrow_mut().swallows_full_size(pod));
                let result = if answer == Answer::Silent || is_too_big {
                    self.sleep(FULL_SIZE_PATIENCE).await;
                    self.syn(path);
                    (answer == Answer::Accepted).then_some(false)
                } else {
                    Some(true)
                };
                self.sleep(if result.is_some() { LATENCY } else { patience }).await;
                tell(Outcome::SentFullSize(number, result.map(|it| (it, trace.backend.filter(|_| which_backend)))));
            }
        }
    }

    fn review(&self, target: &Target, routes: bool, walks: bool, is_checked: bool) -> Review {
        let (world, port) = (self.world.borrow(), target.address.port());
        if world.has(Fault::RulesUnreadable) {
            return Review { error: Some("no buffer space".into()), ..Review::default() };
        }
        let backends = target.service.as_ref().map(|_| world.backends(port)).unwrap_or_default();
        let route = |pod: &SocketAddr| {
            let prefix = if matches!(world.reach(*pod), Reach::Default(_)) { 0 } else { 32 };
            let destination = ipnet::IpNet::new_assert(pod.ip(), prefix).trunc();
            Some(Route { kind: RouteType::Unicast, destination, gateway: None, link: 2, source: None })
        };
        let routes = backends.addresses.iter().chain(target.server.backends()).filter(|_| routes).map(route).collect();
        let walks = walks.then(|| world.walk(port)).map(|by_uplink| {
            let balancer = match by_uplink.stop.clone() {
                _ if !is_checked => Balancer::Unknown,
                Some(stop) => Balancer::Stopped(super::node::BALANCER, stop.into()),
                None => Balancer::Admitted,
            };
            Walks { by_uplink, balancer, ..Walks::default() }
        });
        Review { backends, routes, walks, error: None }
    }

    fn syn(&self, path: Path) -> (Answer, nodegate::rules::Path) {
        destination(path).inspect(|to| *self.probes.borrow_mut().entry(to.port()).or_default() += 1);
        self.world.borrow_mut().syn(path)
    }

    /// Also returns the pod that accepted the first.
    async fn burst(&self, path: Path, count: usize, patience: Duration) -> (Burst, Option<SocketAddr>) {
        let (mut burst, mut first, mut end) = (Burst::default(), None, self.now.get());
        for number in 0..count {
            if number > 0 {
                self.sleep(GAP).await;
            }
            let (answer, trace) = self.syn(path);
            end = end.max(self.now.get() + if answer == Answer::Silent { patience } else { LATENCY });
            burst.answers.push(answer);
            if answer == Answer::Accepted {
                (burst.latency, burst.mss) = (Some(LATENCY), matches!(path, Path::Outside(..)).then_some(1410));
                first = first.or(trace.backend.filter(|_| number == 0));
            }
        }
        self.until(end).await;
        (burst, first)
    }

    async fn half_close(&self, pod: Option<SocketAddr>, path: Path) -> Option<Closing> {
        let (pod, started, mut is_acknowledged) = (pod?, self.now.get(), false);
        while self.now.get() < started + SERVER_PATIENCE {
            let is_dropped = self.has(Fault::DataDropped) && matches!(path, Path::Outside(..));
            is_acknowledged |= !is_dropped && self.now.get() <= started + RETRANSMITS_FOR;
            if is_acknowledged && !self.has(Fault::Hung(pod.port(), node_at(pod.ip()))) {
                self.sleep(LATENCY).await;
                return Some(Closing::Closed);
            }
            self.sleep(Duration::from_millis(100)).await;
        }
        Some(if is_acknowledged { Closing::Ignored } else { Closing::Lost })
    }

    /// The real driver does the parts of each stage side by side, so here they take as long as the longest.
    async fn examine(&self, plan: Examination) -> Outcome {
        let wait = |answer| if answer == Answer::Silent { plan.patience } else { LATENCY };
        let at_once = |(path, count): (Path, usize)| {
            let answers = Vec::from_iter((0..count).map(|_| self.syn(path).0));
            let took = answers.iter().map(|answer| wait(*answer)).max().unwrap_or_default();
            (Burst { latency: answers.contains(&Answer::Accepted).then_some(LATENCY), answers, mss: None }, took)
        };
        let mut evidence = Evidence::default();
        if plan.inside_decides {
            evidence.outside = plan.outside.map(at_once).unwrap_or_default().0;
            evidence.inside = self.burst(plan.inside.0, plan.inside.1, plan.patience).await.0;
        } else if let Some((path, count)) = plan.outside {
            evidence.outside = self.burst(path, count, plan.patience).await.0;
        }
        let has_failed = evidence.outside.any_failed() || evidence.inside.any_failed();

        let (mut took, mut traces, mut asked) = (Duration::ZERO, 0, 0);
        if has_failed && !plan.inside_decides {
            (evidence.inside, took) = at_once(plan.inside);
        }
        while evidence.outside.any_failed() && evidence.trace.is_none() && traces < plan.traces {
            let (answer, trace) = self.syn(plan.outside.unwrap().0);
            (traces, took) = (traces + 1, took.max(wait(answer) + READING));
            evidence.trace = (answer != Answer::Accepted).then_some(trace);
        }
        for address in plan.server.backends().iter().copied().filter(|_| has_failed || plan.backends) {
            let answer = self.syn(Path::Inside(address)).0;
            let tries = if answer == Answer::Silent { 2 } else { 1 };
            let answer = if tries == 2 { self.syn(Path::Inside(address)).0 } else { answer };
            (asked, took) = (asked + tries as usize, took.max(tries * wait(answer)));
            let reach = self.world.borrow().reach(address);
            evidence.backends.push(Backend { address, reach, answer, tunnel_stop: None });
        }
        self.traces.set(self.traces.get() + traces);
        self.sleep(took).await;
        let probes = evidence.outside.answers.len() + evidence.inside.answers.len() + traces + asked;
        Outcome::Examined(evidence.into(), probes, traces)
    }
}

fn destination(path: Path) -> Option<SocketAddr> {
    match path {
        Path::Outside(_, to) | Path::Inside(to) => Some(to),
        Path::Nowhere => None,
    }
}
