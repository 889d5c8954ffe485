//! Hard times for nodegate itself: frozen, flooded with events, starved of CPU.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::rig::{Lab, Mode, Signal, stays, until};
use crate::scenes::faults::{self, CONFIG};

/// Adds and removes routes and firewall rules that matter to no port, faster than any socket buffer holds.
const EVENT_FLOOD: &str = r#"
for verb in add del; do printf "route $verb blackhole %s/32\n" 198.18.{0..39}.{0..249}; done | ip -batch -
{ echo 'add table inet noise; add chain inet noise unused'; printf 'add rule inet noise unused tcp dport %s drop\n' {1..400}; } >noise.nft
for _ in {1..10}; do nft -f noise.nft; nft delete table inet noise; done"#;

fn netlink_drops(lab: &Lab) -> u64 {
    lab.sh("n1", "awk 'NR > 1 { sum += $9 } END { print sum }' /proc/net/netlink").parse().unwrap()
}

#[test]
fn a_freeze_is_not_blamed_on_the_node() {
    let lab = lab!(faults::plan(Mode::IptablesNft));
    let gate = lab.nodegate(1, CONFIG).becomes(200);
    // The short ones catch probes in flight, whose deadlines pass meanwhile. The long one outlasts any verdict.
    for milliseconds in [700, 1100, 1300, 1700, 2300, 3100, 20_000] {
        gate.signal(Signal::STOP);
        sleep(Duration::from_millis(milliseconds));
        gate.signal(Signal::CONT);
        stays("every request is answered and no check fails", 2, || {
            let reply = gate.get("/healthz");
            reply.code != 0 && !reply.body.contains("[-]")
        });
        gate.becomes(200);
    }
    gate.stays(200, 3);
}

#[test]
fn a_fault_during_a_freeze_is_found_after_it() {
    let lab = lab!(faults::plan(Mode::Nftables));
    let gate = lab.nodegate(1, CONFIG).becomes(200);
    let fault = faults::row("nat_flushed");
    gate.signal(Signal::STOP);
    fault.enter(&lab);
    sleep(Duration::from_secs(3));
    gate.signal(Signal::CONT);
    gate.becomes(503).shows("[-]port/30080");
    fault.leave(&lab);
    gate.becomes(200);
}

#[test]
fn a_flood_of_events_changes_no_answer() {
    let lab = lab!(faults::plan(Mode::IptablesNft));
    let gate = lab.nodegate(1, CONFIG).becomes(200);
    lab.spawn("flood", "n1", &format!("bash -e {}", lab.write("flood", EVENT_FLOOD)));
    until("the flood ends", || {
        assert_eq!(gate.code(), 200);
        !lab.running("flood")
    });
    assert_eq!(lab.log("flood"), "");
    gate.stays(200, 4).usage().assert_within_budget();
}

#[test]
fn changes_lost_in_a_netlink_overrun_are_found_anyway() {
    let lab = lab!(faults::plan(Mode::IptablesNft));
    let gate = lab.nodegate(1, CONFIG).becomes(200);
    let drops = netlink_drops(&lab);
    gate.signal(Signal::STOP);
    lab.sh("n1", EVENT_FLOOD);
    assert!(netlink_drops(&lab) > drops, "no socket overran");
    let fault = faults::row("route_gone");
    fault.enter(&lab);
    gate.signal(Signal::CONT);
    gate.becomes(503).shows("[-]port/30082");
    fault.leave(&lab);
    gate.becomes(200);

    lab.apply(&crate::rig::Service::new("later", 30090).on(&[1]));
    until("a new port is still discovered", || gate.get("/healthz/port/30090").code == 200);
    gate.usage().assert_within_budget();
}

#[test]
#[ignore = "takes every core for a minute; tests/run --slow"]
fn overload_ejects_nobody() {
    let lab = lab!(faults::plan(Mode::IptablesNft));
    let gate = lab.nodegate(1, CONFIG).becomes(200);
    for burner in 0..8 * std::thread::available_parallelism().unwrap().get() {
        lab.spawn(&format!("burner{burner}"), "n1", "timeout 70 sh -c 'while :; do :; done'");
    }
    stays("/healthz says 200 within a second", 60, || {
        let asked = Instant::now();
        gate.code() == 200 && asked.elapsed() < Duration::from_secs(1)
    });
    assert!(lab.running("burner0"));
    gate.usage().assert_within_budget();
}
