//! `nodegate validate`.

use anyhow::Result;
use serde_json::json;

use super::output::{Screen, Session};
use crate::checks::Runner;
use crate::config::Config;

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
    let ports: Vec<String> = config.ports.iter().map(ToString::to_string).collect();
    let own: Vec<&str> =
        config.checks.iter().filter(|(_, check)| !check.probe.is_built_in()).map(|(name, _)| name.as_str()).collect();
    let files: Vec<String> = config.files.iter().map(|file| file.display().to_string()).collect();
    let checks = config.checks.iter().map(|(name, check)| {
        let (interval, timeout) = (check.interval.as_secs_f64(), check.timeout.as_secs_f64());
        json!({"name": name, "role": check.policy.role, "interval_seconds": interval, "timeout_seconds": timeout, "fall": check.policy.fall, "rise": check.policy.rise})
    });
    let summary = json!({"valid": true, "files": files, "listen": config.listen, "metrics_listen": config.metrics_listen, "ports": ports, "checks": Vec::from_iter(checks)});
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
        screen
    });
    Ok(true)
}
