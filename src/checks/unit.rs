//! The `unit` check, and the search for the units of the kubelet and the container runtime.

use std::time::Duration;

use crate::health::catalogue::checks::{PROBE_ERROR, RUNTIME_DOWN, UNIT_INACTIVE};
use crate::health::{Observation, Reason};
use crate::systemd::{Bus, Unit};

pub const RUNTIME_UNITS: &[&str] = &["containerd.service", "crio.service", "cri-o.service"];
/// k3s and RKE2 run the kubelet inside their own units.
pub const KUBELET_UNITS: &[&str] =
    &["kubelet.service", "k3s.service", "k3s-*.service", "rke2-agent.service", "rke2-server.service"];

/// A unit that crashes in a loop is active for a moment each time.
const SETTLED: Duration = Duration::from_secs(2);

fn blind(error: &zbus::Error) -> Observation {
    Observation::unknown(PROBE_ERROR, format!("cannot ask systemd: {error}"))
}

pub async fn observe(name: &str, bus: &Bus) -> Observation {
    named(name, UNIT_INACTIVE, bus).await
}

pub async fn runtime(unit: Option<&str>, bus: &Bus) -> Observation {
    match unit {
        Some(name) => named(name, RUNTIME_DOWN, bus).await,
        None => discover(RUNTIME_UNITS, RUNTIME_DOWN, false, bus).await,
    }
}

pub(super) async fn named(name: &str, down: Reason, bus: &Bus) -> Observation {
    match Unit::named(bus, &[name]).await.as_deref() {
        Ok([unit]) if unit.is_active() => Observation::pass(unit.to_string()),
        Ok([unit]) => Observation::fail(down, unit.to_string()),
        Ok(_) => Observation::fail(down, format!("there is no {name}")),
        Err(error) => blind(error),
    }
}

/// A unit that is merely installed, neither running nor meant to be, is absent.
pub(super) async fn discover(patterns: &[&str], down: Reason, must_settle: bool, bus: &Bus) -> Observation {
    if !bus.expected() {
        return Observation::absent("systemd does not run this machine");
    }
    let look = async {
        let units = Unit::matching(bus, patterns).await?;
        if let Some(unit) = units.iter().find(|unit| unit.is_active()) {
            if must_settle && unit.active_for(bus).await? < SETTLED {
                return Ok(Observation::fail(down, format!("{} has only just started", unit.name)));
            }
            return Ok(Observation::pass(unit.to_string()));
        }
        let mut found = Observation::absent(format!("{} is neither running nor enabled", patterns[0]));
        for unit in &units {
            let file_state = unit.file_state(bus).await?;
            let evidence = format!("{unit} and {file_state}");
            if is_meant_to_run(unit, &file_state) {
                return Ok(Observation::fail(down, evidence));
            }
            found = Observation::absent(evidence);
        }
        Ok(found)
    };
    look.await.unwrap_or_else(|error| blind(&error))
}

fn is_meant_to_run(unit: &Unit, file_state: &str) -> bool {
    unit.state != "inactive" || file_state.starts_with("enabled")
}
