//! What ships beside the daemon, as far as it can be tried without booting a guest: user data, presets and monitoring.

#[path = "../common/mod.rs"]
mod common;
mod demo;
mod generate;
mod kubernetes;
mod monitoring;
mod presets;

use common::{Here, NODEGATE, Shell};

#[test]
fn the_release_workflow_passes_actionlint() {
    let Some(()) = common::programs(&["actionlint"]) else { return };
    Here.sh("actionlint .github/workflows/*.yml");
}
