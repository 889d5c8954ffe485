//! What `events` and `status` say of the past.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use crate::rig::{Daemon, until};

fn of_kind(daemon: &Daemon, kind: &str) -> Vec<Value> {
    daemon.json("events")["events"].as_array().unwrap().iter().filter(|it| it["kind"] == kind).cloned().collect()
}

fn reasons(events: &[Value]) -> Vec<&str> {
    events.iter().map(|it| it["reason"].as_str().unwrap()).collect()
}

#[test]
fn a_flap_is_told_with_its_time_length_and_cause_even_after_a_restart() {
    let mut daemon = Daemon::ready("");
    assert_eq!(daemon.status()["outages"], serde_json::json!([]));
    daemon.set_app(500).becomes(503);
    std::thread::sleep(Duration::from_millis(1200));
    daemon.set_app(200).becomes(200);
    let out = daemon.metrics().metric("nodegate_out_seconds_total{reason=\"bad-status\"}").unwrap();

    daemon.end(Signal::TERM).start().becomes(200);
    let verdicts = of_kind(&daemon, "verdict");
    assert_eq!(reasons(&verdicts), ["starting", "ok", "bad-status", "ok"]);
    let lasted = verdicts[2]["duration_seconds"].as_f64().unwrap();
    assert!(lasted >= 1.2 && (lasted - out).abs() < 0.01, "{lasted} and {out}");
    assert!(verdicts[2]["check"] == "app" && verdicts[3]["ongoing"] == true);
    assert_eq!(reasons(&of_kind(&daemon, "check")), ["bad-status", "ok"]);
    assert_eq!(of_kind(&daemon, "start").len(), 2);
    let status = daemon.cli(&["status"]).text();
    assert!(status.contains("was out for") && status.contains("bad-status (app)"), "{status}");
    assert_eq!(daemon.json("boots")["boots"][0]["transitions"].as_array().unwrap().len(), 4);

    let stopped = daemon.end(Signal::TERM).cli(&["events", "--since", "1h"]).text();
    assert!(stopped.contains("NOT READY, bad-status (app): ") && stopped.contains("answers 500"), "{stopped}");
}

#[test]
fn orders_reloads_and_the_time_without_a_daemon_are_events() {
    let mut daemon = Daemon::ready("");
    daemon.cli(&["drain", "--reason", "new disk"]);
    daemon.cli(&["undrain"]);
    daemon.cli(&["mute", "lb", "--for", "1m"]);
    daemon.configure("nonsense = 1");
    daemon.signal(Signal::HUP);
    until("the reload is refused", || reasons(&of_kind(&daemon, "reload")) == ["config-invalid"]);
    daemon.configure("");
    let text = daemon.cli(&["events"]).text();
    for part in ["(new disk)", "undrained", "lb is muted for 1m", "nonsense"] {
        assert!(text.contains(part), "{text}");
    }

    std::fs::remove_dir_all(daemon.end(Signal::TERM).path("run")).unwrap();
    daemon.start().becomes(200);
    let story = ["starting", "ok", "drained", "ok", "not-running", "starting", "ok"];
    assert_eq!(reasons(&of_kind(&daemon, "verdict")), story);
}

#[test]
fn events_that_had_to_make_room_are_counted_aloud() {
    let daemon = Daemon::ready("");
    (0..70).for_each(|_| drop(daemon.cli(&["mute", "app", "--for", "1m"])));
    assert_eq!(
        (of_kind(&daemon, "command").len(), &daemon.json("events")["dropped"]["command"]["count"]),
        (64, &6.into())
    );
    assert!(daemon.cli(&["events"]).text().contains("6 older command events"));
}

#[test]
fn since_takes_a_duration_or_a_time_by_the_clock() {
    let daemon = Daemon::ready("");
    daemon.cli(&["mute", "lb", "--for", "1m"]);
    let (now, minutes) = (jiff::Timestamp::now(), jiff::SignedDuration::from_mins(2));
    let shows_the_mute = |since: String| daemon.cli(&["events", "--since", &since]).text().contains("lb is muted");
    for form in ["%R", "%T", "%F %R", "%F %T UTC", "%FT%TZ"] {
        assert!(shows_the_mute((now - minutes).strftime(form).to_string()), "{form}");
    }
    assert!(shows_the_mute("5 m".into()));
    // A time of day that is still to come means yesterday's.
    assert!(shows_the_mute((now + minutes).strftime("%R").to_string()));
    assert!(!shows_the_mute((now + minutes).strftime("%F %R").to_string()));
    assert!(daemon.cli(&["events", "--since", "noon"]).text().contains("02:10"));
}
