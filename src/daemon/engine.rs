//! The checks, the data path and the evaluation loop. It opens no port and writes no file, so `doctor` runs it too.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{Notify, watch};
use tokio::task::{AbortHandle, JoinHandle, spawn_local};

use super::node::{CheckStats, Node};
use super::{node_orders, peers};
use crate::boot::State;
use crate::boot::facts::{self, Facts};
use crate::checks::{Context, Runner, lb, local_services, unit};
use crate::config::{CheckConfig, Config, Probe};
use crate::datapath::{self, Inputs, Report};
use crate::serve::ResponseCache;
use crate::time::{Uptime, ticks, uptime};

const TICK: Duration = Duration::from_secs(1);

const REFRESH_PATIENCE: Duration = Duration::from_millis(3200);
const HUNG_AFTER_TICKS: u64 = 30;

type Reports = watch::Sender<Option<Arc<Report>>>;

pub struct Engine {
    pub node: RefCell<Node>,
    pub context: Context,
    pub cache: Rc<ResponseCache>,
    wake: Notify,
    /// Rung when an answer has changed.
    pub changed: Notify,
    /// Rung when there is something new to ask of peers, and when the config may name other peers.
    pub(super) concerned: Notify,
    pub(super) reloaded: Notify,
    /// When the latest failure was found, and whether the data path has looked for peers.
    concern: Cell<(Option<Uptime>, bool)>,
    checks: RefCell<BTreeMap<String, (Rc<Runner>, AbortHandle)>>,
    datapath: RefCell<Option<(watch::Sender<Inputs>, JoinHandle<()>)>>,
    /// What the data path needs, until it is started.
    parts: RefCell<Option<Reports>>,
}

impl Engine {
    pub fn new(config: Config, state: State, now: Uptime) -> Result<Rc<Self>> {
        let (reports, report_receiver) = watch::channel(None);
        let context = Context::new(report_receiver, config.state_dir.clone())?;
        context.ingress_ports.replace(state.ingress_ports.clone());
        Ok(Rc::new(Self {
            node: RefCell::new(Node::new(config, state, context.id.into(), now)),
            context,
            cache: Rc::default(),
            wake: Notify::new(),
            changed: Notify::new(),
            concerned: Notify::new(),
            reloaded: Notify::new(),
            concern: Cell::default(),
            checks: RefCell::default(),
            datapath: RefCell::default(),
            parts: RefCell::new(Some(reports)),
        }))
    }

    /// Starts the checks, and the data path if it is not running. A check whose settings are unchanged goes on as it is.
    pub fn start(self: &Rc<Self>, runners: Vec<Runner>) -> Result<()> {
        let node = self.node.borrow();
        self.context.own_addresses.replace(node.config.bindings().map(|(_, address)| address).collect());
        if let Some(reports) = self.parts.take() {
            let (inputs, receiver) = watch::channel(self.inputs(&node, uptime()));
            let (memory, boot) = (node.state.datapath.clone(), node.state.history.current().id.clone());
            let (connector, finished) = datapath::start(receiver, memory, boot, self.context.rules.clone(), reports)?;
            self.context.connector.get_or_init(|| connector);
            self.datapath.replace(Some((inputs, spawn_local(finished))));
        }
        let mut old = self.checks.take();
        for runner in runners.into_iter().map(Rc::new) {
            let name = runner.name.clone();
            let kept =
                old.get(&name).is_some_and(|(running, _)| running.check == runner.check && !runner.reads_files());
            let entry =
                kept.then(|| old.remove(&name)).flatten().unwrap_or_else(|| (runner.clone(), self.spawn(runner)));
            self.checks.borrow_mut().insert(name, entry);
        }
        old.values().for_each(|(_, task)| task.abort());
        Ok(())
    }

    fn spawn(self: &Rc<Self>, runner: Rc<Runner>) -> AbortHandle {
        let engine = self.clone();
        let task = spawn_local(async move {
            let name = &runner.name;
            let proven = || engine.node.borrow().health.learned.proven.contains(name);
            let emit = |seen, took| {
                if engine.node.borrow_mut().observe(name, seen, took, uptime()) {
                    engine.wake.notify_one();
                }
            };
            if let CheckConfig { probe: Probe::NodeWatch(settings), interval, .. } = &runner.check {
                let emit = |seen| emit(seen, Duration::ZERO);
                return Box::pin(node_orders::watch(&engine, settings, *interval, emit)).await;
            }
            runner.run(&engine.context, &proven, &emit).await;
        });
        task.abort_handle()
    }

    fn inputs(&self, node: &Node, now: Uptime) -> Inputs {
        let clients = self.cache.clients.borrow();
        let listeners = node.config.tcp_listeners.iter().map(|listener| listener.listen);
        let open = listeners.filter(|address| clients.closed_since(address.port()).is_none());
        Inputs {
            ports: node.config.ports.clone(),
            services: node.config.services.clone(),
            forget: node.forgotten,
            evidence_wanted: node.evidence_wanted.clone(),
            outside_probe: node.config.outside_probe,
            own_ports: [node.config.listen].into_iter().chain(open).collect(),
            checkers: clients.checkers(now),
            asked: clients.asked_ports(now),
            refresh: *self.context.refresh.borrow(),
            terminating: self.context.terminating.borrow().clone(),
            ingress_ports: self.context.ingress_ports.borrow().clone(),
        }
    }

    /// Brings the answers up to date, at once.
    pub fn evaluate(&self) {
        let (mut node, now) = (self.node.borrow_mut(), uptime());
        if node.evaluate(&self.context, &self.cache, now) {
            self.changed.notify_one();
        }
        let concern = (node.health.concern().failing_since, self.context.latest_report().is_some());
        if self.concern.replace(concern) != concern {
            self.concerned.notify_one();
        }
        if let Some((sender, _)) = &*self.datapath.borrow() {
            let inputs = self.inputs(&node, now);
            if *sender.borrow() != inputs {
                sender.send_replace(inputs);
            }
        }
    }

    /// Evaluates on every change and once a second, for ever. It calls `alive` each second while the data path reports.
    pub async fn run(&self, alive: impl Fn()) {
        let mut ticks = ticks(TICK, Duration::ZERO);
        let mut reports = self.context.reports.clone();
        let rounds = async {
            // Counted in ticks, so that a pause of the whole process is not held against the data path.
            let mut silent_ticks = 0;
            loop {
                let due = tokio::select! {
                    due = ticks.tick() => Some(due),
                    () = self.wake.notified() => None,
                    Ok(()) = reports.changed() => {
                        silent_ticks = 0;
                        None
                    }
                };
                if let Some(lag) = due.map(|due| due.elapsed()).filter(|lag| *lag >= lb::STARVED) {
                    self.node.borrow_mut().own.lags.push_back((uptime(), lag));
                }
                self.evaluate();
                if due.is_some() {
                    silent_ticks += 1;
                    if silent_ticks < HUNG_AFTER_TICKS {
                        alive();
                    }
                }
            }
        };
        let local_services = local_services::watch(&self.context, || self.wake.notify_one());
        tokio::join!(rounds, Box::pin(local_services), Box::pin(peers::run(self)));
    }

    /// Runs every check and probe again, and waits a while for their results.
    pub async fn refresh(&self) {
        self.context.refresh.send_modify(|count| *count += 1);
        let (asked, began) = (*self.context.refresh.borrow(), uptime());
        self.evaluate();
        let is_done = || {
            let node = self.node.borrow();
            let has_run = |(name, stats): (&String, &CheckStats)| {
                let unscheduled = matches!(
                    node.config.checks[name].probe,
                    Probe::Port { .. } | Probe::NodePorts | Probe::Lb | Probe::Nodegate
                );
                unscheduled || stats.last_run.is_some_and(|ended| ended >= began + stats.took)
            };
            node.stats.iter().all(has_run) && self.context.latest_report().is_some_and(|it| it.refreshed >= asked)
        };
        loop {
            let done = is_done() || uptime() > began + REFRESH_PATIENCE;
            // The last pause lets the port checks read the report.
            tokio::time::sleep(Duration::from_millis(10)).await;
            if done {
                return;
            }
        }
    }

    pub async fn facts(&self) -> Facts {
        let Context { rules, bus, own_addresses, .. } = &self.context;
        let configured: Vec<String> =
            self.node.borrow().config.checks.values().filter_map(|check| Some(check.probe.unit()?.into())).collect();
        let mut units = [unit::KUBELET_UNITS, unit::RUNTIME_UNITS].concat();
        units.extend(configured.iter().map(String::as_str));
        let own_ports = own_addresses.borrow().iter().map(|address| address.port()).collect();
        Box::pin(facts::gather(&units, own_ports, rules, bus)).await
    }

    /// Ends the checks, and waits for the data path to take away what it added.
    pub async fn stop(&self) {
        self.checks.take().values().for_each(|(_, task)| task.abort());
        let datapath = self.datapath.take().map(|(_inputs, task)| task);
        let clean_up = async {
            if let Some(task) = datapath {
                let _ = task.await;
            }
            self.context.stop_commands().await;
        };
        let _ = tokio::time::timeout(Duration::from_secs(3), clean_up).await;
    }
}
