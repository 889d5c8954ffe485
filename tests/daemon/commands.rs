//! The subcommands that talk to a running daemon.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use crate::rig::{Daemon, http_check};

#[test]
fn status_says_why_on_one_screen() {
    let many: String = (0..100)
        .map(|n| http_check(&format!("c{n}"), "http://IP:1/", "role = 'warn'").replace("100ms", "1h"))
        .collect();
    let daemon = Daemon::ready(&many);
    assert_eq!(daemon.cli(&["status"]).code, 0);
    let screen = daemon.set_app(500).becomes(503).cli(&["status"]);
    for part in ["NOT READY for", "bad-status (app)", "answers 500", "Try", "LB  "] {
        assert!(screen.text().contains(part), "{}", screen.text());
    }
    assert!(
        screen.code == 1 && screen.text().lines().count() <= 24 && !screen.text().contains('\x1b'),
        "{}",
        screen.text()
    );
}

#[test]
fn wait_ready_waits_for_the_daemon_and_then_for_the_verdict() {
    let mut daemon = Daemon::new("");
    assert_eq!(daemon.cli(&["wait-ready", "--timeout", "100ms"]).code, 2);
    let mut waiter = daemon
        .command(&["wait-ready", "--timeout", "30s"])
        .stderr(std::process::Stdio::null())
        .stdout(std::process::Stdio::null())
        .spawn()
        .unwrap();
    daemon.set_app(500);
    let gave_up = daemon.start().shows("bad-status").cli(&["wait-ready", "--timeout", "200ms"]);
    assert!(gave_up.code == 1 && gave_up.text().contains("bad-status") && waiter.try_wait().unwrap().is_none());
    daemon.set_app(200);
    assert!(waiter.wait().unwrap().success());
}

#[test]
fn a_drain_holds_at_once_and_ends_by_order_or_by_time() {
    let daemon = Daemon::ready("");
    assert_eq!((daemon.cli(&["drain", "--wait", "--reason", "new\ndisk\x1b"]).code, daemon.code()), (0, 503));
    assert!(
        daemon.cli(&["status"]).text().contains(r"new\ndisk\u{1b}")
            && daemon.metrics().metric("nodegate_drained") == Some(1.0)
    );
    daemon.cli(&["drain", "--until-reboot"]);
    assert_eq!(daemon.status()["drain"]["until_reboot"], false, "a reboot hook shortened an operator's drain");
    assert_eq!((daemon.cli(&["undrain"]).code, daemon.code()), (0, 200));
    daemon.cli(&["drain", "--for", "1s"]);
    daemon.becomes(503).becomes(200);
}

#[test]
fn a_mute_shows_and_always_expires() {
    let daemon = Daemon::ready("");
    daemon.set_app(500).becomes(503);
    assert_eq!(daemon.cli(&["mute", "app"]).code, 2);
    assert!(daemon.cli(&["mute", "ap", "--for", "1m"]).text().contains("did you mean `app`?"));
    assert_eq!((daemon.cli(&["mute", "app", "--for", "1h"]).code, daemon.code()), (0, 200));
    assert_eq!(
        daemon.shows("[!]app muted: bad-status").metrics().metric("nodegate_check_muted{check=\"app\"}"),
        Some(1.0)
    );
    assert_eq!((daemon.cli(&["mute", "app", "--off"]).code, daemon.code()), (0, 503));
    daemon.cli(&["mute", "app", "--for", "1s"]);
    daemon.becomes(200).becomes(503);
}

#[test]
fn the_control_socket_is_private_and_shrugs_off_junk() {
    let daemon = Daemon::ready("");
    let socket = daemon.path("run/control.sock");
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let _silent = UnixStream::connect(&socket).unwrap();
    let valid = br#"{"mute":{"check":"nodegate","duration":{"secs":18446744073709551615,"nanos":999999999}}}"#;
    let damaged = (0..valid.len()).flat_map(|at| {
        [
            valid[..at].to_vec(),
            [&valid[..at], &valid[at + 1..]].concat(),
            [&valid[..at], b"\xff[", &valid[at..]].concat(),
        ]
    });
    for request in damaged.chain([vec![b'['; 100_000], valid.to_vec()]) {
        let (mut stream, mut answer) = (UnixStream::connect(&socket).unwrap(), Vec::new());
        let _ = (stream.write_all(&[&request[..], b"\n"].concat()), stream.read_to_end(&mut answer));
        assert!(!answer.starts_with(br#"{"Ok""#) || request.ends_with(b"}}}"), "{}", String::from_utf8_lossy(&request));
    }
    assert_eq!(daemon.cli(&["status"]).code, 0);
}

#[test]
fn doctor_finds_the_same_with_the_daemon_as_without() {
    let mut daemon = Daemon::new(&http_check("login", "http://bob:hunter2@IP:1/?token=hunter2", ""));
    let errors = |daemon: &Daemon| {
        let report = daemon.json("doctor");
        assert!(!report.to_string().contains("hunter2"), "{report}");
        Vec::from_iter(report["findings"].as_array().unwrap().iter().filter(|it| it["code"] == "refused").cloned())
    };
    let alone = errors(&daemon);
    assert_eq!((alone.len(), &alone[0]["severity"]), (1, &"error".into()));
    assert!(!daemon.path("state").exists(), "doctor must write nothing");
    assert_eq!(errors(daemon.start().shows("[-]login failed: refused")), alone);
}

#[test]
fn status_shows_long_evidence_whole_and_leaves_out_checks_that_do_not_apply() {
    let url = format!("http://IP:1/{}", "word/".repeat(60));
    let config = http_check("long", &url, "role = 'warn'\nstatus = 204")
        .replace("IP:1", &crate::rig::server(|_, it| crate::rig::respond(it, 200, "")).to_string());
    let daemon = Daemon::ready(&format!("{config}[checks.api-server]\nrole = 'warn'"));
    crate::rig::until("api-server has run", || daemon.check("api-server")["state"] == "absent");
    let screen = daemon.shows("[!]long").cli(&["status"]).text();
    assert!(screen.contains("word/ answers 200\n") && !screen.contains("api-server"), "{screen}");
}
