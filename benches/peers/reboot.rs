//! The same rolling reboot, with each of two health checks.

use crate::report;
use crate::scenes::rolling_reboot::{self, Check};

pub fn run() {
    let rows = [("kube-proxy's port", Check::KubeProxy), ("nodegate", Check::Nodegate)].map(|(name, check)| {
        let outcome = rolling_reboot::run(&crate::build(rolling_reboot::plan()), check);
        report::row(name, [outcome.sent.to_string(), outcome.lost.len().to_string()])
    });
    report::table("Rolling reboot", &["HAProxy checks", "Requests", "Failed"], rows);
}
