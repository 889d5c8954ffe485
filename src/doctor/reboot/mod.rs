//! What works now and would not after a reboot.

mod firewall;
mod kernel;

use std::pin::Pin;

use super::{Finding, Severity};
use crate::health::catalogue::node::{IN_POD, REBOOT_RISK};
use crate::rules::Rules;
use crate::systemd::{Bus, Unit};
use crate::worker::Worker;

/// These set the sysctls and load the modules that they need, and their kubelets accept swap.
const SELF_SUFFICIENT: [&str; 2] = ["k3s", "rke2"];

fn risk(evidence: String, advice: String) -> Finding {
    Finding::new(Severity::Warning, REBOOT_RISK, evidence).advising(advice)
}

/// `needed` are names or patterns of the units that the node needs if it has them.
pub async fn risks(needed: &[&str], bus: &Bus, rules: &Worker<Rules>) -> Vec<Finding> {
    if crate::kernel::process::in_pod() {
        return vec![Finding::new(Severity::Info, IN_POD, "the node's units and boot-time settings were not checked")];
    }
    let mut running = Unit::matching(bus, &[needed, &["nodegate.service"]].concat()).await.unwrap_or_default();
    running.retain(Unit::is_active);
    let mut found = Vec::new();
    for unit in &running {
        if let (Ok(state), false) = (unit.file_state(bus).await, starts_at_boot(unit, bus, 3).await) {
            let name = &unit.name;
            let advice = match state.as_str() {
                "transient" | "" => format!("Write a unit file for {name}, and enable it."),
                masked if masked.starts_with("masked") => {
                    format!("Run `systemctl unmask {name}` and `systemctl enable {name}`.")
                }
                _ => format!("Run `systemctl enable {name}`."),
            };
            found.push(risk(format!("{name} is running but {state}, so it will not start at the next boot"), advice));
        }
    }
    if !running.iter().any(|unit| SELF_SUFFICIENT.iter().any(|name| unit.name.starts_with(name))) {
        let has_docker =
            Unit::matching(bus, &["docker.service"]).await.is_ok_and(|units| units.iter().any(Unit::is_active));
        // Without systemd we do not know what runs at boot, and Docker turns forwarding on by itself.
        found.extend(kernel::settings(bus.expected() && !has_docker));
        found.extend(kernel::swap());
    }
    found.extend(firewall::risks(bus, rules.run(|rules| rules.facts()).await.ok()).await);
    found
}

/// It is enabled, or something that starts at boot pulls it in.
fn starts_at_boot<'a>(unit: &'a Unit, bus: &'a Bus, depth: u8) -> Pin<Box<dyn Future<Output = bool> + 'a>> {
    Box::pin(async move {
        match unit.file_state(bus).await.as_deref() {
            Ok("enabled") | Err(_) => return true,
            Ok("enabled-runtime" | "transient" | "masked" | "masked-runtime") => return false,
            Ok(_) => {}
        }
        let names = unit.pulled_in_by(bus).await;
        if depth == 0 || names.iter().any(|name| name.ends_with(".target")) {
            return !names.is_empty();
        }
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        for parent in Unit::named(bus, &names).await.unwrap_or_default() {
            if starts_at_boot(&parent, bus, depth - 1).await {
                return true;
            }
        }
        false
    })
}

/// The lines of a config file, without comments and blank lines.
fn lines_of(path: impl AsRef<std::path::Path>) -> Vec<String> {
    let text = crate::boot::read_trimmed(path).unwrap_or_default();
    text.lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with(['#', ';']))
        .map(Into::into)
        .collect()
}
