//! `nodegate doctor`: runs the daemon's checks now, and says why the load balancer finds the node unhealthy.

mod node;
mod processes;
mod reboot;
mod redact;
mod services;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::checks::{self, unit};
use crate::config::Config;
use crate::health::catalogue::checks::{COMMAND_FAILED, SHARED_FAILURE};
use crate::health::catalogue::datapath::{CHECK_PORT_BLOCKED, CHECK_PORT_SHADOWED};
use crate::health::catalogue::node::{CONFIG_INVALID, LB_TIMING, NO_LB_CHECKS, NO_PEERS};
use crate::health::{Observation, Reason, State, names};
use crate::rules::Rules;
use crate::status::{Check, Status};
use crate::systemd::Bus;
use crate::well_known::CHECK_PORT;
use crate::worker::Worker;

/// For each part of the examination. They run side by side.
const PATIENCE: Duration = Duration::from_millis(3400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
    Info,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub code: Reason,
    pub meaning: &'static str,
    pub severity: Severity,
    /// The checks that found it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<String>,
    pub evidence: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guess: Option<String>,
    pub advice: String,
}

impl Finding {
    fn new(severity: Severity, code: Reason, evidence: impl Into<String>) -> Self {
        Self {
            code,
            meaning: code.meaning,
            severity,
            checks: Vec::new(),
            evidence: evidence.into(),
            guess: None,
            advice: code.advice.into(),
        }
    }

    fn of(severity: Severity, seen: &Observation) -> Self {
        Self { guess: seen.guess.clone(), ..Self::new(severity, seen.reason, &seen.evidence) }
    }

    fn advising(self, advice: impl Into<String>) -> Self {
        Self { advice: advice.into(), ..self }
    }
}

/// The most likely cause first. Nothing in them is secret.
pub async fn examine(file: Option<&Path>, kubeconfig: Option<&Path>) -> Result<Vec<Finding>> {
    let socket = crate::config::control_socket_for_client(file)?;
    let loaded = Config::load(file).and_then(|config| checks::Runner::prepare(&config).map(|_| config));
    let (config, invalid) = (loaded.as_ref().ok(), loaded.as_ref().err());
    let (bus, rules) = (Bus::default(), Worker::spawn("rules", Rules::default())?);

    let units = config
        .iter()
        .flat_map(|config| config.checks.values())
        .filter(|check| check.policy.role != crate::health::Role::Warn);
    let units: Vec<&str> = units
        .filter_map(|check| check.probe.unit())
        .chain(unit::KUBELET_UNITS.iter().chain(unit::RUNTIME_UNITS).copied())
        .collect();
    let (node, risks, pending) = tokio::join!(
        node::findings(socket, config, &bus),
        tokio::time::timeout(PATIENCE, reboot::risks(&units, &bus, &rules)),
        services::pending(kubeconfig, config.map_or(CHECK_PORT, |config| config.listen.port())),
    );

    // A bad config on disk has not stopped a daemon that is running, so what is wrong with the node comes first.
    let mut findings = node?;
    findings.extend(invalid.map(|error| Finding::new(Severity::Error, CONFIG_INVALID, format!("{error:#}"))));
    let auto_repair = config.and_then(|config| checks::lb::auto_repair_risk(config.listen.port()));
    findings.extend(auto_repair.map(|seen| Finding::of(Severity::Warning, &seen)));
    findings.extend(pending.into_iter().chain(risks.unwrap_or_default()));
    Ok(tidy(findings))
}

fn of_status(status: &Status, from_daemon: bool) -> Vec<Finding> {
    let (in_the_way, others): (Vec<_>, Vec<_>) =
        status.lb_problems.iter().partition(|seen| [CHECK_PORT_SHADOWED, CHECK_PORT_BLOCKED].contains(&seen.reason));
    // Whatever the verdict is, it does not matter while the load balancer cannot hear it.
    let mut findings: Vec<Finding> = in_the_way.iter().map(|seen| Finding::of(Severity::Error, seen)).collect();
    if let Some(cause) = &status.cause {
        let mut finding =
            Finding { guess: cause.guess.clone(), ..Finding::new(Severity::Error, cause.code, &cause.evidence) };
        finding.checks.extend(cause.check.clone());
        if cause.check.is_some() && !status.changes.is_empty() {
            let changes: Vec<String> = status.changes.iter().take(3).map(ToString::to_string).collect();
            finding.advice += &format!(" Since the last good state: {}.", changes.join("; "));
        }
        findings.push(finding);
    }
    for seen in others.into_iter().filter(|seen| from_daemon && (seen.reason != NO_LB_CHECKS || in_the_way.is_empty()))
    {
        // A node that nobody has ever checked may be one on which nodegate is only being tried.
        let mild = seen.reason == LB_TIMING || (seen.reason == NO_LB_CHECKS && status.last_check.is_none());
        findings.push(Finding::of(if mild { Severity::Warning } else { Severity::Error }, seen));
    }
    findings.extend(status.checks.iter().filter(|check| check.name != names::LB && !check.folded).filter_map(of_check));
    // Where no port is checked, as on a laptop, there is nothing to compare.
    if status.peers.enabled && status.peers.answering == 0 && status.ports.iter().any(|it| it.success_ratio.is_some()) {
        findings.push(match status.peers.asked {
            0 => Finding::new(Severity::Info, NO_PEERS, "no route, tunnel or Service shows another node"),
            asked => {
                Finding::new(Severity::Info, NO_PEERS, format!("none of the {asked} nodes that are asked answers"))
            }
        });
    }
    findings.extend(status.state_problem.iter().map(|seen| Finding::of(Severity::Warning, seen)));
    findings.extend(
        status.outside_probe.iter().filter(|seen| !seen.passed()).map(|seen| Finding::of(Severity::Info, seen)),
    );
    findings
}

fn of_check(check: &Check) -> Option<Finding> {
    let severity = match check.state {
        State::Pass | State::Absent => return None,
        _ if check.blocking || check.reason == SHARED_FAILURE => Severity::Error,
        State::Fail | State::Warn => Severity::Warning,
        State::Pending | State::Unknown => Severity::Info,
    };
    let muted = if check.muted { " (the check is muted)" } else { "" };
    let finding = Finding::new(severity, check.reason, format!("{}{muted}", check.evidence));
    Some(Finding { checks: vec![check.name.clone()], guess: check.guess.clone(), ..finding })
}

fn tidy(findings: Vec<Finding>) -> Vec<Finding> {
    let mut kept: Vec<Finding> = Vec::new();
    for mut finding in findings {
        if [COMMAND_FAILED, SHARED_FAILURE].contains(&finding.code) {
            // No pattern can tell what is secret in a command's output. `status` shows it.
            finding.evidence.truncate(finding.evidence.find(checks::COMMAND_OUTPUT).unwrap_or(usize::MAX));
        }
        for text in [&mut finding.evidence, &mut finding.advice].into_iter().chain(&mut finding.guess) {
            *text = redact::redact(text);
        }
        match kept.iter_mut().find(|other| (other.code, &other.evidence) == (finding.code, &finding.evidence)) {
            Some(same) => {
                finding.checks.retain(|name| !same.checks.contains(name));
                same.checks.extend(finding.checks);
            }
            None => kept.push(finding),
        }
    }
    kept.sort_by_key(|finding| finding.severity);
    kept
}
