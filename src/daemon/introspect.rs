//! The `lb` and `nodegate` checks, which look at the daemon's own state.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::checks::lb;
use crate::clients::ClientTable;
use crate::config::Config;
use crate::health::catalogue::node::{CONFIG_INVALID, NO_LB_CHECKS, STATE_UNWRITABLE};
use crate::health::{Observation, Outcome};
use crate::time::Uptime;

/// Longer than any load balancer's default interval.
const FIRST_CHECK_DUE: Duration = Duration::from_secs(45);

#[derive(Default)]
pub struct Introspection {
    pub config_error: Option<String>,
    pub store_error: Option<String>,
    pub set_aside: Option<Observation>,
    /// The longest that logind lets us hold a shutdown; zero if we have no lock.
    pub shutdown_delay: Option<Duration>,
    /// When the evaluation loop has run late, and by how much.
    pub lags: VecDeque<(Uptime, Duration)>,
    pub lb_problems: Vec<Observation>,
    own_port_trouble: BTreeMap<u16, (Observation, Uptime)>,
    first_look: Option<Uptime>,
}

impl Introspection {
    pub fn take_own_ports(&mut self, own_ports: &BTreeMap<u16, Observation>, now: Uptime) {
        let troubled = own_ports.iter().filter(|(_, seen)| matches!(seen.outcome, Outcome::Warn | Outcome::Fail));
        let since = |port: &u16| self.own_port_trouble.get(port).map_or(now, |(_, since)| *since);
        self.own_port_trouble = troubled.map(|(port, seen)| (*port, (seen.clone(), since(port)))).collect();
    }

    pub fn observe_lb(&mut self, config: &Config, clients: &ClientTable, now: Uptime) -> Observation {
        self.lb_problems = lb::problems(&lb::Situation {
            clients,
            own_ports: self.own_port_trouble.values().map(|(seen, since)| (seen, *since)).collect(),
            port: config.listen.port(),
            lb_fall: config.lb_fall,
            shutdown_delay: self.shutdown_delay,
            drain_timeout: config.drain_timeout,
            lags: self.lags.iter().map(|(_, lag)| *lag).collect(),
            now,
        });
        let mut seen = self.lb_problems.first().cloned().unwrap_or_else(|| lb::summary(clients, now));
        let is_early = now < *self.first_look.get_or_insert(now) + FIRST_CHECK_DUE;
        if seen.reason == NO_LB_CHECKS && clients.last_check.is_none() && is_early {
            seen.outcome = Outcome::Unknown;
        }
        seen
    }

    pub fn observe_nodegate(&self) -> Observation {
        let invalid = self.config_error.as_ref().map(|error| Observation::warn(CONFIG_INVALID, error));
        let sound = || Observation::pass("the config is valid, and the state file is saved");
        invalid.or_else(|| self.state_problem()).unwrap_or_else(sound)
    }

    pub fn state_problem(&self) -> Option<Observation> {
        let unwritable = self.store_error.as_ref().map(|error| Observation::warn(STATE_UNWRITABLE, error));
        unwritable.or_else(|| self.set_aside.clone())
    }
}
