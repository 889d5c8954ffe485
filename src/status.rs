//! All that the daemon knows, as `status --json` prints it. `status`, `doctor` and the metrics are made from this.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::boot::events::Outage;
use crate::boot::facts::Change;
use crate::health::{Observation, Reason, Role, State};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub ready: bool,
    pub reason: Reason,
    pub since: Timestamp,
    pub for_seconds: f64,
    pub cause: Option<Cause>,
    pub checks: Vec<Check>,
    pub ports: Vec<Port>,
    pub outside_probe: Option<Observation>,
    pub peers: Peers,
    pub last_check: Option<LastCheck>,
    /// Who comes back to the check port or a TCP listener.
    pub checkers: Vec<Checker>,
    pub lb_problems: Vec<Observation>,
    pub drain: Option<Drain>,
    /// The times out of service that ended in the last 24 hours, oldest first.
    pub outages: Vec<Outage>,
    /// While a check fails: what differs from the last good state, likely culprits first.
    pub changes: Vec<Change>,
    pub last_good: Option<Timestamp>,
    pub config_error: Option<String>,
    pub state_problem: Option<Observation>,
    pub boot: Boot,
    pub counts: Counts,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cause {
    pub check: Option<String>,
    pub code: Reason,
    pub meaning: String,
    pub evidence: String,
    pub guess: Option<String>,
    pub advice: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub role: Role,
    pub state: State,
    pub reason: Reason,
    pub evidence: String,
    pub guess: Option<String>,
    /// While it fails: how the peers do at it.
    pub peers: Option<String>,
    /// Of a port's check: the share of requests that are served, and the time from a SYN to its answer.
    pub success_ratio: Option<f64>,
    pub latency_seconds: Option<f64>,
    pub for_seconds: f64,
    /// It keeps the node out.
    pub blocking: bool,
    /// It only echoes the cause.
    pub folded: bool,
    pub muted: bool,
    /// How much longer `nodegate mute` has muted it.
    pub muted_seconds: Option<f64>,
    pub failures: u64,
    pub duration_seconds: f64,
    pub last_run: Option<Timestamp>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    pub port: u16,
    pub address: Option<IpAddr>,
    pub configured: bool,
    pub server: String,
    pub state: State,
    pub reason: Reason,
    pub evidence: String,
    pub success_ratio: Option<f64>,
    pub latency_seconds: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peers {
    /// False for `peers = "off"`.
    pub enabled: bool,
    /// Other nodes that have been found or named, the few of them that are asked, and those that answer.
    pub known: usize,
    pub asked: usize,
    pub answering: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastCheck {
    pub from: IpAddr,
    pub at: Timestamp,
    pub seconds_ago: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checker {
    pub from: IpAddr,
    pub to: IpAddr,
    pub asks: String,
    pub last_seconds_ago: f64,
    /// None until it has come back.
    pub interval_seconds: Option<f64>,
    /// Failed checks in a row that it has had; None if nothing that we do can fail it.
    pub refusals: Option<u32>,
    /// It has had enough of them, for long enough, to have stopped sending traffic.
    pub turned_away: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Drain {
    pub code: Reason,
    pub reason: Option<String>,
    pub since: Timestamp,
    pub remaining_seconds: Option<f64>,
    pub until_reboot: bool,
    /// `lb_fall` and `drain_timeout`.
    pub refusals_needed: u32,
    pub timeout_seconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Boot {
    pub id: String,
    pub started_at: Timestamp,
    pub milestones: BTreeMap<String, f64>,
    pub overdue: bool,
    pub looping: bool,
    pub unclean: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counts {
    pub to_ready: u64,
    pub to_not_ready: u64,
    pub reloads: u64,
    pub failed_reloads: u64,
    pub lb_passed: u64,
    pub lb_refused: u64,
    /// By reason code.
    pub out_seconds: BTreeMap<String, f64>,
}
