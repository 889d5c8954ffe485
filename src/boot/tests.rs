use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use serde_json::Value;

use super::facts::{Facts, compare};
use super::history::Ending;
use super::*;

/// One file for each format that has been released. They are never edited.
const FORMAT_1: &str = include_str!("../../tests/state/v1.json");

fn boot(id: &str) -> Identity {
    Identity { machine: "0123456789abcdef0123456789abcdef".into(), boot: id.into(), kernel: "6.6".into() }
}

fn at(seconds: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000).unwrap() + SignedDuration::from_secs(seconds)
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn first_boot() -> State {
    let mut state = State::new(&boot("a"));
    state.begin(&boot("a"), None, secs(5), at(5));
    state
}

#[test]
fn a_released_state_file_opens_whole() {
    fn assert_keeps(now: &Value, released: &Value) {
        match released {
            Value::Object(fields) => fields.iter().for_each(|(key, value)| assert_keeps(&now[key], value)),
            Value::Array(items) => items.iter().enumerate().for_each(|(index, item)| assert_keeps(&now[index], item)),
            _ => assert_eq!(now, released),
        }
    }
    let state = store::parse(FORMAT_1.as_bytes(), &boot("")).unwrap();
    assert_keeps(&serde_json::to_value(state).unwrap(), &serde_json::from_str(FORMAT_1).unwrap());
}

#[test]
fn the_released_changes_of_verdict_become_events_once() {
    let released = store::parse(FORMAT_1.as_bytes(), &boot("")).unwrap();
    let mut state = released.clone();
    (0..2).for_each(|_| state.begin(&boot("next"), None, secs(5), at(0)));
    for old in &released.history.boots {
        let moved = state.events.verdicts(&old.id).map(|it| events::Event { boot: String::new(), ..it.clone() });
        assert_eq!((Vec::from_iter(moved), old.transitions.len()), (old.transitions.clone(), 1));
    }
}

#[test]
fn a_restart_is_not_a_boot_and_a_crash_is_dated_by_the_last_sign_of_life() {
    let mut state = first_boot();
    state.proven.insert("kubelet".into());
    state.begin(&boot("a"), None, secs(50), at(-9000));
    assert_eq!((state.history.boots.len(), state.history.current().restarts, state.proven.len()), (1, 1, 1));

    state.begin(&boot("b"), Some(at(1000)), secs(7), at(1067));
    assert_eq!((state.history.boots[0].ended, state.history.unclean_boots), (Ending::Crash, 1));
    assert_eq!((state.history.current().downtime_seconds, state.proven.len()), (Some(60.0), 0));
}

#[test]
fn short_boots_in_a_row_are_a_loop_and_history_is_bounded() {
    let mut state = first_boot();
    for number in 1..100 {
        state.begin(&boot(&number.to_string()), None, secs(5), at(number * 100));
        assert_eq!(state.history.is_looping(secs(5)), number >= 3);
    }
    assert!(!state.history.is_looping(secs(700)));
    assert_eq!((state.history.boots.len(), state.history.unclean_boots), (32, 99));
}

#[test]
fn times_count_from_our_start_on_a_late_install_and_in_a_container() {
    let mut state = State::new(&boot("a"));
    state.begin(&boot("a"), None, secs(90_000), at(0));
    assert_eq!(state.history.current().age(secs(90_003)), secs(3));
    state.begin(&boot("b"), None, secs(90_100), at(100));
    assert_eq!(state.history.current().age(secs(90_103)), secs(3));
}

#[test]
fn a_timed_drain_ignores_the_wall_clock_within_a_boot_and_never_grows_across_one() {
    let mut state = first_boot();
    let expiry = Some(Expiry::after(secs(600), secs(10), at(10)));
    state.drains.add(Drain { reason: None, since: at(10), expiry, until_reboot: false });
    let left = |id: &str, now: u64, wall: i64| {
        let mut state = state.clone();
        state.begin(&boot(id), None, secs(now), at(wall));
        state.drains.longest().map(|drain| drain.expiry.unwrap().remaining(secs(now)).as_secs())
    };
    assert_eq!(left("a", 110, 99_999), Some(500));
    assert_eq!(left("b", 5, 410), Some(200));
    assert_eq!(left("b", 5, -99_999), Some(600));
    assert_eq!(left("b", 5, 611), None);
}

#[test]
fn changes_put_the_culprit_first_and_leave_out_churn() {
    let facts = |items: &[(&str, &str, &str)]| {
        let mut facts = Facts::new();
        for (group, item, value) in items {
            facts.entry(group.to_string()).or_default().insert(item.to_string(), value.to_string());
        }
        facts
    };
    let good = facts(&[
        ("kernel", "release", "6.1"),
        ("sysctl", "a", "1"),
        ("unit", "kubelet.service", "on"),
        ("route", "r1", "x"),
        ("firewall", "f", "x"),
    ]);
    let now = facts(&[
        ("kernel", "release", "6.6"),
        ("sysctl", "a", "0"),
        ("unit", "kubelet.service", "off"),
        ("route", "r1", "x"),
        ("route", "r2", "x"),
    ]);
    let items = Vec::from_iter(compare(&good, &now, "kubelet is down").into_iter().map(|change| change.item));
    assert_eq!(items, ["unit kubelet.service", "sysctl a", "kernel release"]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1024, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_state_file_is_refused_or_usable(place in 0..FORMAT_1.len(), cut in 0..3_usize, noise in "[-0-9e\"{}:,a]{0,20}|9{10,19}") {
        let bytes = FORMAT_1.as_bytes();
        let damaged = [&bytes[..place], noise.as_bytes(), &bytes[bytes.len().min(place + cut)..]].concat();
        if let Ok(mut state) = store::parse(&damaged, &boot("")) {
            state.begin(&boot("next"), None, secs(5), at(0));
            prop_assert_eq!(&state.history.current().id, "next");
            state.history.is_looping(secs(5));
        }
        prop_assert!(store::parse(&bytes[..place.min(bytes.len() - 2)], &boot("")).is_err(), "a torn file");
    }
}
