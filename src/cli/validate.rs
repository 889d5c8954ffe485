//! `nodegate validate`.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::output::{Screen, Session, WARNING};
use crate::checks::Runner;
use crate::config::{Config, covers};
use crate::datapath::PortSpec;
use crate::kernel::netfilter::listeners;
use crate::rules::{Family, Mode, Need, Rules, RulesetSnapshot};
use crate::well_known::EBPF_LINKS;

pub fn run(session: &Session) -> Result<bool> {
    let loaded = Config::load(session.config.as_deref()).and_then(|config| Runner::prepare(&config).map(|_| config));
    let config = match loaded {
        Ok(config) => config,
        // A file that cannot be opened has not been validated at all.
        Err(error) if error.downcast_ref::<std::io::Error>().is_some_and(|it| it.raw_os_error().is_some()) => {
            return Err(error);
        }
        Err(error) => {
            session.print_error(&error);
            return Ok(false);
        }
    };
    let ports: Vec<String> = config.ports.iter().map(ToString::to_string).chain(config.services.clone()).collect();
    let own: Vec<&str> =
        config.checks.iter().filter(|(_, check)| !check.probe.is_built_in()).map(|(name, _)| name.as_str()).collect();
    let files: Vec<String> = config.files.iter().map(|file| file.display().to_string()).collect();
    let checks = config.checks.iter().map(|(name, check)| {
        let (interval, timeout) = (check.interval.as_secs_f64(), check.timeout.as_secs_f64());
        json!({"name": name, "role": check.policy.role, "interval_seconds": interval, "timeout_seconds": timeout, "fall": check.policy.fall, "rise": check.policy.rise})
    });
    let warnings = unserved_ports(&config).unwrap_or_default();
    let summary = json!({"valid": true, "warnings": warnings, "files": files, "listen": config.listen, "metrics_listen": config.metrics_listen, "ports": ports, "checks": Vec::from_iter(checks)});
    session.print(&summary, || {
        let or = |list: String, empty: &str| if list.is_empty() { empty.into() } else { list };
        let mut screen = Screen::of("The config is valid.");
        screen.field("Files", &or(files.join(", "), "none, so the defaults apply"));
        screen.field(
            "Listens",
            &Vec::from_iter(config.bindings().map(|(key, address)| format!("{address} ({key})"))).join(", "),
        );
        screen.field("Ports", &or(ports.join(", "), "none, so nodegate probes a sample of the NodePorts"));
        screen.field("Checks", &or(own.join(", "), "only the built-in ones"));
        if let Some(risk) = crate::checks::lb::auto_repair_risk(config.listen.port()) {
            screen.field("Warning", &risk.evidence);
        }
        warnings.iter().for_each(|warning| screen.styled_field(WARNING, "Warning", warning));
        screen
    });
    Ok(true)
}

/// None where that cannot be seen: without the privilege to read the rules, or when eBPF programs serve the ports.
fn unserved_ports(config: &Config) -> Option<Vec<String>> {
    let has_ebpf = EBPF_LINKS.iter().any(|link| Path::new("/sys/class/net").join(link).exists());
    if !config.has_ports() || has_ebpf {
        return None;
    }
    let (mut rules, mut node_ports, mut unknown) = (Rules::default(), Vec::new(), config.services.clone());
    let mut served = Vec::from_iter(listeners().ok()?.iter().map(|listener| listener.address));
    let mut is_ipvs = false;
    for family in Family::ALL {
        let RulesetSnapshot { ports, proxy, .. } = rules.snapshot(family, Need::Urgent).ok()?;
        is_ipvs |= proxy.is_some_and(|proxy| proxy.mode == Mode::Ipvs);
        unknown.retain(|name| ports.node_port_of(name).is_none());
        served.extend(ports.host_ports.iter().map(|it| it.host).chain(ports.load_balancers.keys().copied()));
        node_ports.extend(ports.node_ports.keys().copied());
    }
    let is_served = |spec: &PortSpec| {
        let serves = |bound: &SocketAddr| match spec.address {
            Some(address) => covers(*bound, (address, spec.port).into()),
            None => bound.port() == spec.port && !bound.ip().is_loopback(),
        };
        node_ports.contains(&spec.port) || served.iter().any(serves)
    };
    let unserved = config.ports.iter().filter(|spec| !is_served(spec));
    let unserved = unserved.map(|spec| format!("No listener, hostPort or Service on this node has port {spec} now."));
    let unknown = unknown.iter().map(|name| match is_ipvs {
        true => format!("IPVS keeps no names of Services, so give the NodePort of {name} as a number."),
        false => format!("kube-proxy's rules on this node have no NodePort for {name} now."),
    });
    Some(unserved.chain(unknown).collect())
}
