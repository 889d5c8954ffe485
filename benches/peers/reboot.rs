//! The same rolling reboot, with each of two health checks.

use crate::report;
use crate::scenes::rolling_reboot::{self, Check};

pub fn run() {
    let rows = [("Drained first", true), ("With no warning", false)].map(|(steps, drained)| {
        let cells = [Check::KubeProxy, Check::Nodegate].map(|check| {
            let outcome = rolling_reboot::run(&crate::build(rolling_reboot::plan()), check, drained);
            format!("{} of {}", outcome.lost.len(), outcome.sent)
        });
        report::row(steps, cells)
    });
    report::table("Requests lost in a rolling reboot", &["Each worker reboots", "kube-proxy's port", "nodegate"], rows);
    println!(
        "\nnodegate is drained by `nodegate drain --until-reboot --wait`. kube-proxy's port is drained by the cluster \
         autoscaler's taint, which stays until HAProxy has taken the worker out and the worker has gone down."
    );
}
