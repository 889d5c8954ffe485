//! The daemon's mutable state, and one round of evaluation.

use std::collections::BTreeMap;
use std::time::Duration;

use super::introspect::Introspection;
use super::publish::Published;
use crate::boot::State;
use crate::checks::{Context, lb};
use crate::config::{Config, Probe};
use crate::datapath::Report;
use crate::health::catalogue::node::{DRAINED, NODE_INELIGIBLE, SHUTTING_DOWN};
use crate::health::{Health, Learned, Observation, Outcome, Role, names};
use crate::peers::Panel;
use crate::serve::{ResponseCache, ResponseTable};
use crate::time::Uptime;

#[derive(Default)]
pub struct CheckStats {
    pub failures: u64,
    pub took: Duration,
    pub last_run: Option<Uptime>,
    /// The last result, before `fall` and `rise` have had their say.
    pub latest: Option<Observation>,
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
    pub published: Published,
    pub own: Introspection,
    pub shutting_down: bool,
    /// The answers must be rebuilt even if no check has changed.
    republish: bool,
    outside_probe: Option<Observation>,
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
            published: Published::new(now),
            own: Introspection::default(),
            shutting_down: false,
            republish: true,
            outside_probe: None,
        };
        node.configure(config, now);
        node
    }

    pub fn configure(&mut self, config: Config, now: Uptime) {
        self.health.configure(config.checks.iter().map(|(name, check)| (name.clone(), check.policy.clone())), now);
        self.stats.retain(|name, _| config.checks.contains_key(name));
        self.published.keep_checks(|name| config.checks.contains_key(name));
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

    /// What takes the node out whatever the checks say.
    pub fn drain(&self, context: &Context, now: Uptime) -> Option<Observation> {
        if let Some(drain) = self.state.drains.longest() {
            let (since, end) = (drain.since.strftime("%F %T UTC"), self.state.drains.describe(now));
            return Some(Observation::fail(DRAINED, format!("the node was drained at {since}, and stays out {end}")));
        }
        if self.shutting_down {
            return Some(Observation::fail(SHUTTING_DOWN, "logind has announced a shutdown"));
        }
        let heeded = |check: &str| self.config.checks.contains_key(check) && !self.health.mutes.contains_key(check);
        if let Some(orders) = self.state.node_orders.as_ref().filter(|_| heeded(names::NODE_WATCH))
            && let Some(why) = orders.why_drained()
        {
            let reason = if orders.drain.is_some() { DRAINED } else { NODE_INELIGIBLE };
            return Some(Observation::fail(reason, format!("the Node {} {why}", orders.node)));
        }
        (heeded(names::SERVICE_PROXY) && context.ineligible.get()).then(|| {
            Observation::fail(
                NODE_INELIGIBLE,
                "kube-proxy reports that the Node is being deleted or scaled down (nodeEligible is false)",
            )
        })
    }

    /// Nothing that the traffic depends on is in trouble, not even as a warning: a state worth remembering as good.
    pub fn is_sound(&self, now: Uptime) -> bool {
        let verdict = self.health.judge(now);
        verdict.cause.is_none()
            && verdict.checks.iter().all(|check| {
                check.role == Role::Warn || (check.state != crate::health::State::Fail && check.peers.is_none())
            })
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
        let (verdict, drain) = (self.health.judge(now), self.drain(context, now));
        let drain_reason = drain.as_ref().map(|drain| drain.reason);
        let changed =
            self.published.update(&verdict, drain, &mut self.state, now) | std::mem::take(&mut self.republish);
        if changed {
            let has_been_ready = self.state.history.current().has_been_ready();
            cache.answers.replace(ResponseTable::new(&verdict, drain_reason, &self.config.aliases, has_been_ready));
        }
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
        self.own.take_own_ports(&report.own_ports, now);
        if self.outside_probe.as_ref().is_none_or(|old| old.reason != report.outside_probe.reason) {
            let seen = self.outside_probe.insert(report.outside_probe.clone());
            match seen.passed() {
                true => tracing::info!("outside probe: {}", seen.evidence),
                false => tracing::warn!(reason = %seen.reason, "no outside probe ({}): {}", seen.reason, seen.evidence),
            }
        }
    }

    fn observe_ourselves(&mut self, cache: &ResponseCache, now: Uptime) {
        let is_on = |name: &str| self.config.checks.get(name).is_some_and(|check| check.probe.is_built_in());
        self.own.lags.retain(|(at, _)| now.saturating_sub(*at) < lb::LAG_WINDOW);
        self.own.lb_problems.clear();
        let lb = is_on(names::LB).then(|| (names::LB, self.own.observe_lb(&self.config, &cache.clients.borrow(), now)));
        let nodegate = is_on(names::NODEGATE).then(|| (names::NODEGATE, self.own.observe_nodegate()));
        for (name, seen) in lb.into_iter().chain(nodegate) {
            self.observe(name, seen, Duration::ZERO, now);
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
