//! How much say a check has in the verdict.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Reason;

/// The built-in checks.
pub mod names {
    pub const RUNTIME: &str = "runtime";
    pub const KUBELET: &str = "kubelet";
    pub const SERVICE_PROXY: &str = "service-proxy";
    pub const INGRESS: &str = "ingress";
    pub const NODEPORTS: &str = "nodeports";
    pub const API_SERVER: &str = "api-server";
    pub const DNS: &str = "dns";
    pub const HOST: &str = "host";
    pub const LB: &str = "lb";
    /// nodegate's own config and state file.
    pub const NODEGATE: &str = "nodegate";
    pub const NODE_WATCH: &str = "node-watch";
    pub const PORT_PREFIX: &str = "port/";

    pub fn port(port: impl std::fmt::Display) -> String {
        format!("{PORT_PREFIX}{port}")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Role {
    /// Failing takes the node out.
    Gate,
    /// Must pass once in each boot, then only warns.
    Boot,
    Warn,
}

/// What it means when a check's component is not there. The reason is the one given for its absence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It may come and go.
    Optional,
    /// Once it has passed on this machine, it is expected until somebody forgets it.
    Remembered(Reason),
    Required(Reason),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub role: Role,
    pub presence: Presence,
    /// Failures in a row that make a failing check, and passes in a row that end that.
    pub fall: u32,
    pub rise: u32,
    /// The longest that may pass between two observations of a check that runs on time.
    pub period: Duration,
    /// A `boot` check that has failed for this long gates again, while no port works.
    pub grace: Option<Duration>,
    /// Where there is a kubelet, this check must pass once even if its component was never seen.
    pub needed_with_kubelet: bool,
    /// Whether passing says anything about traffic. A container runtime alone does not make a worker.
    pub admits: bool,
}

impl Policy {
    pub fn new(role: Role, presence: Presence) -> Self {
        let period = Duration::from_secs(1);
        Self { role, presence, fall: 1, rise: 1, period, grace: None, needed_with_kubelet: false, admits: true }
    }
}
