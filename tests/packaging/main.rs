//! What ships beside the daemon, as far as it can be tried without booting a guest: user data, presets and monitoring.

#[path = "../common/mod.rs"]
mod common;
mod demo;
mod generate;
mod kubernetes;
mod monitoring;
mod presets;

use common::{NODEGATE, Ran, Shell};
use std::process::Command;

/// This machine, at the top of the repository.
struct Here;

impl Shell for Here {
    fn try_sh(&self, script: &str) -> Ran {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(common::source("."));
        Ran::of(shell.env("PATH", common::search_path()).env("NODEGATE", NODEGATE))
    }
}

#[test]
fn the_release_workflow_passes_actionlint() {
    let Some(()) = common::programs(&["actionlint"]) else { return };
    Here.sh("actionlint .github/workflows/*.yml");
}
