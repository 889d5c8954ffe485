//! The `exec` check: bounded, unprivileged, and tidy.

use std::fs;

use rustix::process::Signal;

use crate::rig::{Daemon, Ran, until};

/// The script gets the daemon's directory as $0.
fn running(script: &str, keys: &str) -> Daemon {
    let mut daemon = Daemon::new("");
    let command = serde_json::json!(["sh", "-c", script, daemon.dir.path()]);
    daemon.configure(&format!(
        "[checks.job]\nkind = 'exec'\nrole = 'warn'\ninterval = '1h'\ncommand = {command}\n{keys}"
    ));
    daemon.start().becomes(200);
    daemon
}

fn await_all_gone(daemon: &Daemon, count: usize) {
    let pids = || fs::read_to_string(daemon.path("pids")).unwrap_or_default();
    until("they have started", || pids().lines().count() == count);
    until("they are gone", || pids().lines().all(|pid| !fs::exists(format!("/proc/{pid}")).unwrap()));
}

const BROOD: &str = "trap '' TERM HUP INT; cd $0; sleep 100 & echo $! >>pids
    setsid sh -c 'setsid sleep 100 & echo $! >>pids; echo $$ >>pids; wait' &
    until [ $(wc -l <pids) = 3 ]; do sleep 0.01; done";

#[test]
fn it_has_no_capabilities_and_none_of_our_environment_or_descriptors() {
    let daemon = running("exec >$0/seen; cat /proc/self/status; env; ls -l /proc/self/fd", "");
    daemon.shows("[+]job ok");
    let seen = fs::read_to_string(daemon.path("seen")).unwrap();
    for set in ["CapInh", "CapPrm", "CapEff", "CapAmb"] {
        assert!(seen.contains(&format!("{set}:\t0000000000000000")), "{seen}");
    }
    assert!(seen.contains("NoNewPrivs:\t1") && !seen.contains("CARGO_PKG") && !seen.contains("socket:"), "{seen}");
}

#[test]
fn a_failure_quotes_its_output_as_text_but_not_to_doctor() {
    let daemon = running(r"printf 'hunter2\033[2J\nmore' >&2; exit 3", "");
    daemon.shows("[!]job warning: command-failed");
    assert_eq!(daemon.check("job")["evidence"], r"sh ended with exit status: 3, and printed: hunter2\u{1b}[2J");
    let report = daemon.json("doctor").to_string();
    assert!(report.contains("exit status: 3") && !report.contains("hunter2"), "{report}");
}

#[test]
fn what_it_leaves_behind_is_ended_however_it_ends() {
    let passes = running(BROOD, "timeout = '20s'");
    await_all_gone(passes.shows("[+]job ok"), 3);
    let hangs = running(&format!("{BROOD}; echo $$ >>pids; sleep 100"), "timeout = '3s'");
    await_all_gone(hangs.shows("[!]job warning: timeout"), 4);
    let mut is_stopped = running(&format!("{BROOD}; echo $$ >>pids; sleep 100"), "timeout = '1h'");
    until("it runs", || fs::read_to_string(is_stopped.path("pids")).is_ok_and(|pids| pids.lines().count() == 4));
    await_all_gone(is_stopped.end(Signal::TERM), 4);
}

#[test]
fn a_flood_of_output_is_cut_off() {
    let daemon = running("echo $$ >$0/pids; exec yes", "timeout = '1h'");
    await_all_gone(daemon.shows("[!]job warning: command-failed"), 1);
    daemon.assert_small();
}

#[test]
fn doctor_runs_it_again_and_reports_its_first_failure() {
    let daemon = running("test ! -e $0/broken", "fall = 10");
    fs::write(daemon.shows("[+]job ok").path("broken"), "").unwrap();
    assert!(daemon.json("doctor").to_string().contains("command-failed"));
    assert_eq!(daemon.check("job")["state"], "pass");
}

#[test]
fn doctor_without_the_daemon_does_not_end_its_own_kubectl() {
    let daemon = Daemon::new("[checks.job]\nkind = 'exec'\ninterval = '50ms'\ncommand = ['/bin/true']");
    let kubectl = daemon.path("kubectl");
    // Written by a child, so that no other test's fork can hold it open for writing when it is run.
    let script = r#"printf '#!/bin/sh\n/bin/sleep 1; echo too slow to be true >&2; exit 1' >$0; chmod +x $0"#;
    assert!(std::process::Command::new("sh").args(["-c", script]).arg(kubectl).status().unwrap().success());
    let mut doctor = daemon.command(&["doctor", "--json", "--kubeconfig", "/dev/null"]);
    let report = Ran::of(doctor.env("PATH", daemon.dir.path())).stdout;
    assert!(report.contains("kubectl says: too slow to be true"), "{report}");
}
