//! The daemon's mutable state, and one round of evaluation.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use jiff::Timestamp;

use crate::boot::State;
use crate::boot::history::READY;
use crate::checks::{Context, lb};
use crate::config::{Config, Probe};
use crate::datapath::Report;
use crate::health::catalogue::checks::STARTING;
use crate::health::catalogue::node::{
    CONFIG_INVALID, DRAINED, NO_LB_CHECKS, NODE_INELIGIBLE, SHUTTING_DOWN, STATE_UNWRITABLE,
};
use crate::health::{Cause, Health, Learned, Observation, Outcome, Reason, Role, Standing, State as CheckState, names};
use crate::serve::{Answers, Board};
use crate::status::Counts;
use crate::systemd::notify;
use crate::time::{Uptime, human};

/// Longer than any load balancer's default interval.
const FIRST_CHECK_DUE: Duration = Duration::from_secs(45);

#[derive(Default)]
pub struct Meter {
    pub failures: u64,
    pub took: Duration,
    pub last_run: Option<Uptime>,
    /// What was last published and logged: state, reason, blocking, muted.
    shown: Option<(CheckState, Reason, bool, bool)>,
}

pub struct Node {
    pub config: Config,
    pub health: Health,
    pub state: State,
    pub meters: BTreeMap<String, Meter>,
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
    own_port_trouble: BTreeMap<u16, (Observation, Uptime)>,
    outside_probe: Option<Observation>,
    ejections: VecDeque<(Uptime, String)>,
    pub lags: VecDeque<(Uptime, Duration)>,
}

impl Node {
    pub fn new(config: Config, state: State, now: Uptime) -> Self {
        let mut health = Health::default();
        health.learned = Learned { seen: state.seen.clone(), proven: state.proven.clone() };
        let mut node = Self {
            config: config.clone(),
            health,
            state,
            meters: BTreeMap::new(),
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
            ejections: VecDeque::new(),
            lags: VecDeque::new(),
        };
        node.configure(config, now);
        node
    }

    pub fn configure(&mut self, config: Config, now: Uptime) {
        self.health.configure(config.checks.iter().map(|(name, check)| (name.clone(), check.policy.clone())), now);
        self.meters.retain(|name, _| config.checks.contains_key(name));
        for name in config.checks.keys() {
            self.meters.entry(name.clone()).or_default();
        }
        (self.config, self.republish) = (config, true);
    }

    /// Returns whether the verdict may have changed.
    pub fn observe(&mut self, name: &str, seen: Observation, took: Duration, now: Uptime) -> bool {
        if let Some(meter) = self.meters.get_mut(name) {
            let gone = seen.outcome == Outcome::Absent && self.health.learned.seen.contains(name);
            meter.failures += u64::from(gone || matches!(seen.outcome, Outcome::Fail | Outcome::Warn));
            (meter.took, meter.last_run) = (took, Some(now));
        }
        self.health.observe(name, seen, now)
    }

    pub fn state_problem(&self) -> Option<Observation> {
        let unwritable = self.store_error.as_ref().map(|error| Observation::warn(STATE_UNWRITABLE, error));
        unwritable.or_else(|| self.set_aside.clone())
    }

    /// Returns whether any answer has changed.
    pub fn evaluate(&mut self, context: &Context, board: &Board, now: Uptime) -> bool {
        self.state.expire(now);
        self.health.mutes = self.state.mutes.iter().map(|(name, expiry)| (name.clone(), expiry.uptime)).collect();
        if let Some(report) = context.latest_report() {
            self.take_report(&report, board, now);
        }
        self.weigh_ingress(context);
        self.observe_ourselves(board, now);
        let changed = self.publish(self.drain(context, now), board, now);
        self.state.seen.clone_from(&self.health.learned.seen);
        if self.state.proven != self.health.learned.proven {
            self.state.proven.clone_from(&self.health.learned.proven);
        }
        if let Some(at) = board.visitors.borrow().first_200 {
            self.state.history.current_mut().reach("first-200", at);
        }
        board.confirm(now);
        changed
    }

    fn take_report(&mut self, report: &Report, board: &Board, now: Uptime) {
        self.health.vouched = report.vouched;
        self.state.datapath.clone_from(&report.memory);
        board.discovered.replace(Some(report.discovered.clone()));
        if report.vouched && report.configured.values().all(|port| port.observation.passed()) {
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
                false => tracing::warn!("no outside probe ({}): {}", seen.reason, seen.evidence),
            }
        }
    }

    /// An ingress that was only discovered matters if the load balancer's traffic goes through it.
    fn weigh_ingress(&mut self, context: &Context) {
        let served = context.ingress_ports.borrow();
        self.state.ingress_ports.clone_from(&served);
        if self.config.checks.get(names::INGRESS).is_some_and(|check| !check.pinned) {
            let matters =
                self.config.ports.is_empty() || self.config.ports.iter().any(|spec| served.contains(&spec.port));
            self.health.set_role(names::INGRESS, if matters { Role::Gate } else { Role::Warn });
        }
    }

    fn observe_ourselves(&mut self, board: &Board, now: Uptime) {
        let recent = |at: Uptime| now.saturating_sub(at) < lb::FLAP_WINDOW;
        self.ejections.retain(|(at, _)| recent(*at));
        self.lags.retain(|(at, _)| recent(*at));
        let visitors = board.visitors.borrow();
        let is_on = |config: &Config, name: &str| {
            config.checks.get(name).is_some_and(|it| matches!(it.probe, Probe::Lb | Probe::Nodegate))
        };
        self.lb_problems.clear();
        if is_on(&self.config, names::LB) {
            self.lb_problems = lb::problems(&lb::Situation {
                visitors: &visitors,
                own_ports: self.own_port_trouble.values().map(|(seen, since)| (seen, *since)).collect(),
                port: self.config.listen.port(),
                lb_fall: self.config.lb_fall,
                shutdown_delay: self.shutdown_delay,
                drain_timeout: self.config.drain_timeout,
                ejections: self.ejections.iter().map(|(_, check)| check.as_str()).collect(),
                lags: self.lags.iter().map(|(_, lag)| *lag).collect(),
                now,
            });
            let mut seen = self.lb_problems.first().cloned().unwrap_or_else(|| lb::summary(&visitors, now));
            if seen.reason == NO_LB_CHECKS
                && visitors.last_check.is_none()
                && now.saturating_sub(self.started_at) < FIRST_CHECK_DUE
            {
                seen.outcome = Outcome::Unknown;
            }
            self.observe(names::LB, seen, Duration::ZERO, now);
        }
        if is_on(&self.config, names::NODEGATE) {
            let invalid = self.config_error.as_ref().map(|error| Observation::warn(CONFIG_INVALID, error));
            let seen = invalid
                .or_else(|| self.state_problem())
                .unwrap_or_else(|| Observation::pass("config and state are in order"));
            self.observe(names::NODEGATE, seen, Duration::ZERO, now);
        }
    }

    fn drain(&self, context: &Context, now: Uptime) -> Option<Observation> {
        if let Some(drain) = &self.state.drain {
            let end = match drain.expiry {
                Some(expiry) => format!(", for {} more", human(expiry.remaining(now))),
                None if drain.until_reboot => ", until the next boot".into(),
                None => String::new(),
            };
            let reason = drain.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            return Some(Observation::fail(
                DRAINED,
                format!("drained at {}{end}{reason}", drain.since.strftime("%F %T UTC")),
            ));
        }
        if self.shutting_down {
            return Some(Observation::fail(SHUTTING_DOWN, "logind has announced a shutdown"));
        }
        let heeded = self.config.checks.contains_key(names::SERVICE_PROXY)
            && !self.state.mutes.contains_key(names::SERVICE_PROXY);
        (heeded && context.ineligible.get())
            .then(|| Observation::fail(NODE_INELIGIBLE, "kube-proxy's /healthz says nodeEligible: false"))
    }

    fn publish(&mut self, drain: Option<Observation>, board: &Board, now: Uptime) -> bool {
        let verdict = self.health.judge(now);
        let boot = self.state.history.current_mut();
        let mut changed = std::mem::take(&mut self.republish);
        for (check, meter) in verdict.checks.iter().zip(self.meters.values_mut()) {
            let shown = (check.state, check.observation.reason, check.blocking, check.muted);
            let before = meter.shown.replace(shown);
            if before != Some(shown) {
                changed = true;
                if before.is_none_or(|before| (before.0, before.1) != (shown.0, shown.1)) {
                    log_check(check, before.is_some_and(|before| before.0 != CheckState::Pending));
                }
            }
            match check.name {
                _ if check.state != CheckState::Pass => {}
                names::RUNTIME | names::KUBELET | names::INGRESS => boot.reach(check.name, now),
                names::SERVICE_PROXY => boot.reach("rules-synced", now),
                _ => {}
            }
        }
        if verdict.cause.is_none() {
            boot.reach(READY, now);
        } else if self.healthy {
            self.ejections.extend(verdict.cause.iter().filter_map(|cause| Some((now, cause.check.clone()?))));
        }
        self.healthy = verdict.cause.is_none();

        let drain_reason = drain.as_ref().map(|drain| drain.reason);
        self.drained =
            drain_reason.map(|reason| (reason, self.drained.map_or_else(Timestamp::now, |(_, since)| since)));
        let cause = drain.map(|observation| Cause { check: None, observation }).or_else(|| verdict.cause.clone());
        let reason = |cause: &Option<Cause>| cause.as_ref().map(|cause| cause.observation.reason);
        if reason(&cause) != reason(&self.cause) {
            changed = true;
            if cause.is_none() != self.cause.is_none() {
                self.since = now;
                *if cause.is_none() { &mut self.counts.to_ready } else { &mut self.counts.to_not_ready } += 1;
            }
            if reason(&cause) != Some(STARTING) {
                boot.record(cause.as_ref(), now, Timestamp::now());
                announce(cause.as_ref());
            }
        }
        self.cause = cause;
        if changed {
            board.answers.replace(Answers::new(&verdict, drain_reason, &self.config.aliases, boot.has_been_ready()));
        }
        changed
    }
}

fn log_check(check: &Standing<'_>, had_a_result: bool) {
    let (name, Observation { reason, evidence, .. }) = (check.name, &*check.observation);
    match check.state {
        CheckState::Pending => {}
        CheckState::Pass if name == names::NODEGATE && !had_a_result => {}
        CheckState::Pass => tracing::info!("{name} passes: {evidence}"),
        CheckState::Absent => tracing::info!("{name} not found: {evidence}"),
        CheckState::Unknown => tracing::info!("{name} is unknown ({reason}): {evidence}"),
        CheckState::Warn => tracing::warn!("{name} warns ({reason}): {evidence}"),
        CheckState::Fail => tracing::warn!("{name} fails ({reason}): {evidence}"),
    }
}

pub fn announce(cause: Option<&Cause>) {
    match cause {
        None => {
            tracing::info!("ready");
            notify::status("ready");
        }
        Some(Cause { check, observation }) => {
            let line = format!(
                "not ready: {}{}",
                check.as_ref().map(|name| format!("{name}: ")).unwrap_or_default(),
                observation.reason
            );
            tracing::warn!("{line}: {}", observation.evidence);
            notify::status(&line);
        }
    }
}
