//! The daemon's mutable state, and one round of evaluation.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use jiff::Timestamp;

use crate::boot::State;
use crate::checks::Context;
use crate::config::{Config, Probe};
use crate::datapath::Report;
use crate::health::catalogue::checks::STARTING;
use crate::health::catalogue::node::STATE_UNWRITABLE;
use crate::health::{Cause, Health, Learned, Observation, Outcome, Reason, Role, State as CheckState, names};
use crate::peers::Panel;
use crate::serve::ResponseCache;
use crate::status::Counts;
use crate::time::Uptime;

#[derive(Default)]
pub struct CheckStats {
    pub failures: u64,
    pub took: Duration,
    pub last_run: Option<Uptime>,
    /// The last result, before `fall` and `rise` have had their say.
    pub latest: Option<Observation>,
    /// What was last published and logged: state, reason, blocking, muted, works.
    pub shown: Option<(CheckState, Reason, bool, bool, bool)>,
}

pub struct Node {
    pub config: Config,
    pub health: Health,
    pub panel: Panel,
    /// By check: a comparison, here or on a peer, waits for evidence from this time on.
    pub evidence_wanted: BTreeMap<String, Uptime>,
    /// How often the data path has been told to forget.
    pub forgotten: u64,
    pub state: State,
    pub stats: BTreeMap<String, CheckStats>,
    pub counts: Counts,
    pub started_at: Uptime,
    /// Why the node is out, a drain included, and since when it has been in or out.
    pub cause: Option<Cause>,
    pub since: Uptime,
    /// The checks have no objection.
    pub healthy: bool,
    /// The answers must be rebuilt even if no check has changed.
    pub republish: bool,
    pub shutting_down: bool,
    pub shutdown_delay: Option<Duration>,
    pub drained: Option<(Reason, Timestamp)>,
    pub config_error: Option<String>,
    pub store_error: Option<String>,
    pub set_aside: Option<Observation>,
    pub lb_problems: Vec<Observation>,
    pub own_port_trouble: BTreeMap<u16, (Observation, Uptime)>,
    outside_probe: Option<Observation>,
    pub published_at: Uptime,
    pub lags: VecDeque<(Uptime, Duration)>,
}

impl Node {
    pub fn new(config: Config, state: State, seed: u64, now: Uptime) -> Self {
        let mut health = Health::default();
        health.learned = Learned { seen: state.seen.clone(), proven: state.proven.clone() };
        let mut node = Self {
            config: config.clone(),
            health,
            panel: Panel::new(seed),
            evidence_wanted: BTreeMap::new(),
            forgotten: 0,
            state,
            stats: BTreeMap::new(),
            counts: Counts::default(),
            started_at: now,
            cause: Some(Cause { check: None, observation: Observation::unknown(STARTING, "no result yet") }),
            since: now,
            healthy: false,
            republish: true,
            shutting_down: false,
            shutdown_delay: None,
            drained: None,
            config_error: None,
            store_error: None,
            set_aside: None,
            lb_problems: Vec::new(),
            own_port_trouble: BTreeMap::new(),
            outside_probe: None,
            published_at: now,
            lags: VecDeque::new(),
        };
        node.configure(config, now);
        node
    }

    pub fn configure(&mut self, config: Config, now: Uptime) {
        self.health.configure(config.checks.iter().map(|(name, check)| (name.clone(), check.policy.clone())), now);
        self.stats.retain(|name, _| config.checks.contains_key(name));
        self.evidence_wanted.clear();
        for name in config.checks.keys() {
            self.stats.entry(name.clone()).or_default();
        }
        let watched = config.checks.get(names::NODE_WATCH).map(|check| &check.probe);
        self.state
            .node_orders
            .take_if(|orders| !matches!(watched, Some(Probe::NodeWatch(it)) if it.node == orders.node));
        (self.config, self.republish) = (config, true);
    }

    /// Returns whether the verdict may have changed.
    pub fn observe(&mut self, name: &str, seen: Observation, took: Duration, now: Uptime) -> bool {
        if let Some(stats) = self.stats.get_mut(name) {
            if stats.latest.as_ref() != Some(&seen) {
                tracing::debug!(check = %name, reason = %seen.reason, "{name} reports {}: {}", seen.reason, seen.evidence);
            }
            let gone = seen.outcome == Outcome::Absent && self.health.learned.seen.contains(name);
            stats.failures += u64::from(gone || matches!(seen.outcome, Outcome::Fail | Outcome::Warn));
            (stats.took, stats.last_run, stats.latest) = (took, Some(now), Some(seen.clone()));
        }
        self.health.observe(name, seen, now)
    }

    pub fn state_problem(&self) -> Option<Observation> {
        let unwritable = self.store_error.as_ref().map(|error| Observation::warn(STATE_UNWRITABLE, error));
        unwritable.or_else(|| self.set_aside.clone())
    }

    /// Returns whether any answer has changed.
    pub fn evaluate(&mut self, context: &Context, cache: &ResponseCache, now: Uptime) -> bool {
        self.state.expire(now);
        self.health.mutes = self.state.mute_ends();
        if let Some(report) = context.latest_report() {
            self.take_report(&report, cache, now);
        }
        self.weigh_ingress(context);
        self.observe_ourselves(cache, now);
        self.health.compare(&self.panel.answers(now), now);
        let changed = self.publish(self.drain(context, now), cache, now);
        self.state.seen.clone_from(&self.health.learned.seen);
        if self.state.proven != self.health.learned.proven {
            self.state.proven.clone_from(&self.health.learned.proven);
        }
        if let Some(at) = cache.clients.borrow().first_200 {
            self.state.history.current_mut().reach("first-200", at);
        }
        cache.confirm(now);
        changed
    }

    fn take_report(&mut self, report: &Report, cache: &ResponseCache, now: Uptime) {
        self.health.port_works = report.port_works;
        self.state.datapath.clone_from(&report.memory);
        cache.discovered.replace(Some(report.discovered.clone()));
        if report.port_works && report.configured.values().all(|port| port.observation.passed()) {
            self.state.history.current_mut().reach("ports", now);
        }
        let troubled =
            report.own_ports.iter().filter(|(_, seen)| matches!(seen.outcome, Outcome::Warn | Outcome::Fail));
        let since = |port: &u16| self.own_port_trouble.get(port).map_or(now, |(_, since)| *since);
        self.own_port_trouble = troubled.map(|(port, seen)| (*port, (seen.clone(), since(port)))).collect();
        if self.outside_probe.as_ref().is_none_or(|old| old.reason != report.outside_probe.reason) {
            let seen = self.outside_probe.insert(report.outside_probe.clone());
            match seen.passed() {
                true => tracing::info!("outside probe: {}", seen.evidence),
                false => tracing::warn!(reason = %seen.reason, "no outside probe ({}): {}", seen.reason, seen.evidence),
            }
        }
    }

    /// An ingress that was only discovered matters if the load balancer's traffic goes through it.
    fn weigh_ingress(&mut self, context: &Context) {
        let served = context.ingress_ports.borrow();
        self.state.ingress_ports.clone_from(&served);
        if self.config.checks.get(names::INGRESS).is_some_and(|check| !check.pinned) {
            let report = context.latest_report();
            // The report adds the present NodePorts of the Services that `ports` names.
            let mut ports = self.config.ports.iter().chain(report.iter().flat_map(|report| report.configured.keys()));
            let matters = !self.config.has_ports() || ports.any(|spec| served.contains(&spec.port));
            self.health.set_role(names::INGRESS, if matters { Role::Gate } else { Role::Warn });
        }
    }
}
