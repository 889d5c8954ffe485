//! The `lb` and `nodegate` checks, which look at the daemon's own state.

use std::time::Duration;

use super::node::Node;
use crate::checks::lb;
use crate::health::catalogue::node::{CONFIG_INVALID, NO_LB_CHECKS};
use crate::health::{Observation, Outcome, names};
use crate::serve::ResponseCache;
use crate::time::Uptime;

/// Longer than any load balancer's default interval.
const FIRST_CHECK_DUE: Duration = Duration::from_secs(45);

impl Node {
    pub(super) fn observe_ourselves(&mut self, cache: &ResponseCache, now: Uptime) {
        self.lags.retain(|(at, _)| now.saturating_sub(*at) < lb::LAG_WINDOW);
        let clients = cache.clients.borrow();
        let is_on = |node: &Self, name: &str| node.config.checks.get(name).is_some_and(|it| it.probe.is_built_in());
        self.lb_problems.clear();
        if is_on(self, names::LB) {
            self.lb_problems = lb::problems(&lb::Situation {
                clients: &clients,
                own_ports: self.own_port_trouble.values().map(|(seen, since)| (seen, *since)).collect(),
                port: self.config.listen.port(),
                lb_fall: self.config.lb_fall,
                shutdown_delay: self.shutdown_delay,
                drain_timeout: self.config.drain_timeout,
                lags: self.lags.iter().map(|(_, lag)| *lag).collect(),
                now,
            });
            let mut seen = self.lb_problems.first().cloned().unwrap_or_else(|| lb::summary(&clients, now));
            if seen.reason == NO_LB_CHECKS
                && clients.last_check.is_none()
                && now.saturating_sub(self.started_at) < FIRST_CHECK_DUE
            {
                seen.outcome = Outcome::Unknown;
            }
            self.observe(names::LB, seen, Duration::ZERO, now);
        }
        if is_on(self, names::NODEGATE) {
            let invalid = self.config_error.as_ref().map(|error| Observation::warn(CONFIG_INVALID, error));
            let seen = invalid
                .or_else(|| self.state_problem())
                .unwrap_or_else(|| Observation::pass("the config is valid, and the state file is saved"));
            self.observe(names::NODEGATE, seen, Duration::ZERO, now);
        }
    }
}
