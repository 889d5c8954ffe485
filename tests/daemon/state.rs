//! What survives a restart, a kill, and a bad disk.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;

use crate::rig::{Daemon, until};

const STATE: &str = "state/state.json";
/// With this, only a carried verdict can say 200: the check never finishes again.
fn hangs_from_now_on(daemon: &Daemon) -> std::net::TcpListener {
    let hung = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    daemon.configure(&format!("[checks.app]\nurl = 'http://{}/'\ntimeout = '1h'", hung.local_addr().unwrap()));
    hung
}

/// Puts a directory where the next state file is drafted.
fn block_writes(daemon: &Daemon) -> std::path::PathBuf {
    let draft = daemon.path("state/state.json.tmp");
    until("the way is blocked", || daemon.cli(&["undrain"]).code == 0 && fs::create_dir(&draft).is_ok());
    draft
}

fn edit(daemon: &Daemon, file: &str, change: impl FnOnce(&mut serde_json::Value)) {
    let mut json = serde_json::from_slice(&fs::read(daemon.path(file)).unwrap()).unwrap();
    change(&mut json);
    fs::write(daemon.path(file), json.to_string()).unwrap();
}

#[test]
fn a_fresh_verdict_of_this_boot_carries_over_and_no_other() {
    const HANDOFF: &str = "run/control.sock.verdict";
    let mut daemon = Daemon::ready("");
    until("the verdict is handed off", || {
        fs::read_to_string(daemon.path(HANDOFF)).is_ok_and(|it| it.contains("\"healthy\":true"))
    });
    let _hung = hangs_from_now_on(&daemon);
    for signal in [Signal::KILL, Signal::TERM] {
        assert_eq!(daemon.end(signal).start().code(), 200);
    }
    assert_eq!(daemon.status()["counts"]["to_ready"], 0);
    assert_eq!(daemon.json("boots")["boots"].as_array().unwrap().len(), 1);

    let fresh = fs::read(daemon.end(Signal::TERM).path(HANDOFF)).unwrap();
    edit(&daemon, HANDOFF, |it| it["boot"] = "another".into());
    assert_eq!(daemon.start().code(), 503);
    fs::write(daemon.end(Signal::TERM).path(HANDOFF), fresh).unwrap();
    edit(&daemon, HANDOFF, |it| it["written_at"]["secs"] = (it["written_at"]["secs"].as_u64().unwrap() - 11).into());
    assert_eq!(daemon.start().code(), 503);
}

#[test]
fn sigkill_never_loses_an_acknowledged_drain() {
    let mut daemon = Daemon::ready("");
    let (mut acknowledged, mut longest_pause) = (0, 4000);
    for round in 0..300_u64 {
        let reason = format!("round {round}");
        let mut order = daemon
            .command(&["drain", "--reason", &reason])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        std::thread::sleep(Duration::from_micros(round * 7919 % longest_pause));
        daemon.end(Signal::KILL);
        let succeeded = order.wait().unwrap().success();
        // Keep the kills around the moment of the write, however fast this machine is.
        longest_pause = if succeeded { longest_pause * 9 / 10 + 1 } else { longest_pause * 11 / 10 + 1 };
        // As after a power cut, only the state directory is left.
        fs::remove_dir_all(daemon.path("run")).unwrap();
        let status = daemon.start().status();
        assert!(status["state_problem"].is_null() && (!succeeded || status["drain"]["reason"] == reason), "{status}");
        acknowledged += u32::from(succeeded);
    }
    assert!(
        (30..270).contains(&acknowledged),
        "{acknowledged} of 300 were acknowledged, so the kills missed the writes"
    );
}

#[test]
fn a_file_that_cannot_be_used_is_set_aside_whole_and_reported() {
    let mut daemon = Daemon::ready("");
    daemon.cli(&["drain"]);
    let good = fs::read_to_string(daemon.path(STATE)).unwrap();
    let (newer, foreign) =
        (good.replace("\"version\":1", "\"version\":2"), good.replace("\"machine\":\"", "\"machine\":\"x"));
    for (content, word) in [
        (&good[..good.len() / 2], "corrupt"),
        ("", "corrupt"),
        ("[1]", "corrupt"),
        (&newer, "format 2"),
        (&foreign, "another machine"),
    ] {
        fs::write(daemon.end(Signal::TERM).path(STATE), content).unwrap();
        daemon.start().becomes(200).shows("[!]nodegate warning: state-set-aside");
        assert!(daemon.cli(&["status"]).text().contains(word));
        let metrics = daemon.metrics();
        assert!(
            metrics.metric("nodegate_state_set_aside") == Some(1.0)
                && metrics.metric("nodegate_state_store_ok") == Some(1.0)
        );
        daemon.cli(&["undrain"]);
        let aside = fs::read_dir(daemon.path("state"))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| *path != daemon.path(STATE));
        assert_eq!(
            aside.filter(|path| fs::read(path).is_ok_and(|kept| kept == content.as_bytes())).count(),
            1,
            "{word}"
        );
    }
}

#[test]
fn on_a_full_or_hanging_disk_it_answers_and_a_drain_says_that_it_is_not_stored() {
    let mut daemon = Daemon::ready("");
    let draft = block_writes(&daemon);
    let drain = daemon.cli(&["drain"]);
    assert!(
        drain.code == 1 && drain.text().contains("not stored") && drain.text().contains("state.json"),
        "{}",
        drain.text()
    );
    daemon.end(Signal::TERM).start().shows("not ready: drained").shows("state-unwritable");
    assert_eq!(daemon.metrics().metric("nodegate_state_store_ok"), Some(0.0));

    // Opening a pipe that nobody reads never returns.
    fs::remove_dir(&draft).unwrap();
    let pipe = daemon.path("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    until("the pipe is in place", || fs::hard_link(&pipe, &draft).is_ok());
    let undrain = daemon.cli(&["undrain"]);
    assert!(undrain.code == 1 && undrain.text().contains("does not answer"), "{}", undrain.text());
    daemon.becomes(200).set_app(500).becomes(503);
}

#[test]
fn the_warning_ends_when_the_disk_takes_writes_again() {
    let daemon = Daemon::ready("");
    let draft = block_writes(&daemon);
    assert_eq!(daemon.cli(&["undrain"]).code, 1);
    fs::remove_dir(&draft).unwrap();
    daemon.shows("[+]nodegate ok");
}

#[test]
fn a_steady_node_writes_nothing() {
    let daemon = Daemon::ready("");
    until("the good state is stored", || {
        fs::read_to_string(daemon.path(STATE)).is_ok_and(|state| state.contains("\"facts\""))
    });
    // The listeners of other tests are facts too, which may cause one write.
    let writes = (0..30).map(|_| {
        std::thread::sleep(Duration::from_millis(100));
        daemon.code();
        fs::metadata(daemon.path(STATE)).unwrap().modified().unwrap()
    });
    assert!(std::collections::BTreeSet::from_iter(writes).len() <= 2);
}
