//! What ships beside the daemon, as far as it can be tried without booting a guest: user data, presets and monitoring.

mod generate;
mod kubernetes;
mod monitoring;
#[path = "../guest/rig/needs.rs"]
mod needs;
mod presets;
#[path = "../guest/rig/shell.rs"]
mod shell;
#[path = "../guest/rig/site.rs"]
mod site;

use shell::{Ran, Shell};
use std::process::Command;

const NODEGATE: &str = env!("CARGO_BIN_EXE_nodegate");

/// This machine, at the top of the repository.
struct Here;

impl Shell for Here {
    fn try_sh(&self, script: &str) -> Ran {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(needs::source("."));
        Ran::of(shell.env("PATH", needs::search_path()).env("NODEGATE", NODEGATE))
    }
}

#[test]
fn the_release_workflow_passes_actionlint() {
    let Some(()) = needs::programs(&["actionlint"]) else { return };
    Here.sh("actionlint .github/workflows/*.yml");
}
