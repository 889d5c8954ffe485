//! In every state of the fault table and every proxy mode, the verdict is what a real client finds.

use crate::rig::{Gate, Lab, Mode, until};
use crate::scenes::faults::{self, CONFIG, PORTS, ROWS, Row};

/// Longer than nodegate may take to eject a node.
const WATCH_SECONDS: u64 = 4;

macro_rules! rows {
    ($($row:ident)*) => {
        const _: () = assert!([$(stringify!($row)),*].len() == ROWS.len());
        $(
            fn $row(mode: Mode) {
                judge(faults::row(stringify!($row)), mode);
            }
            in_each_mode!($row);
        )*
    };
}

rows! {
    forwarding_off forward_reject forward_policy foreign_table other_backend uplink_drop jump_gone route_gone
    bridge_down nat_flushed all_flushed sound proxy_down api_unreachable subnet_only balancer_only strict_rp_filter
}

fn judge(row: &Row, mode: Mode) {
    let lab = lab!(faults::plan(mode));
    for config in [CONFIG, ""] {
        let gate = lab.gate(1).configure(config);

        eprintln!("=== {}: arises while nodegate runs with config {config:?}", row.state);
        gate.wipe().start().becomes(200);
        row.enter(&lab);
        if must_be_out(&lab, row, config) {
            gate.becomes(503);
            names_the_cause(gate, row.evidence);
        } else {
            gate.stays(200, WATCH_SECONDS);
        }
        row.leave(&lab);
        gate.becomes(200).stop();

        eprintln!("=== {}: is there at the first start with config {config:?}", row.state);
        row.enter(&lab);
        let out = must_be_out(&lab, row, config);
        gate.wipe().start();
        if out {
            gate.stays(503, WATCH_SECONDS);
            // Rules that were lost before nodegate ever ran look like rules that are yet to be written.
            names_the_cause(gate, if row.name.ends_with("flushed") { &[] } else { row.evidence });
        } else {
            gate.becomes(200).stays(200, WATCH_SECONDS);
        }
        row.leave(&lab);
        gate.becomes(200).stop();
    }
}

/// Asks a real client. Without `ports`, only a node on which no NodePort works is out.
fn must_be_out(lab: &Lab, row: &Row, config: &str) -> bool {
    let dead = faults::dead_ports(lab);
    assert!(row.dead.iter().all(|port| dead.contains(port)), "the fault did not take: only {dead:?} are dead");
    assert_eq!(row.is_fault(), !dead.is_empty(), "{dead:?} are dead");
    if config.is_empty() { dead == PORTS } else { row.is_fault() }
}

fn names_the_cause(gate: Gate, words: &[&str]) {
    until(&format!("the cause's evidence mentions {words:?}"), || {
        assert_eq!(gate.code(), 503);
        let cause = &gate.status()["cause"];
        let evidence = cause["evidence"].as_str().unwrap_or_default().to_lowercase();
        !evidence.is_empty() && words.iter().all(|word| evidence.contains(&word.to_lowercase()))
    });
}
