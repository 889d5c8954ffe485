//! Three workers that compare notes: a worker leaves the pool when clients do better elsewhere, and only then.
//!
//! `NODEGATE_ROWS=a,b` picks rows by name.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::rig::{Lab, meanwhile, stays, until, until_within};
use crate::scenes::fleet::{self, MORE_ROWS, ONE_PORT, ROWS, Row, Stage, Verdict, WORKERS};

/// Longer than any failure may last before nodegate acts on it.
const WATCH: Duration = Duration::from_secs(9);
/// A worker that has left must then stay out for this long.
const HOLD: Duration = Duration::from_secs(2);

/// Each test takes some rows of one stage through one lab.
macro_rules! labs {
    ($($test:ident: $($row:ident)*;)*) => {
        const _: () = assert!([$($(stringify!($row),)*)*].len() == ROWS.len() + MORE_ROWS.len());
        $(
            #[test]
            fn $test() {
                run(&[$(stringify!($row)),*]);
            }
        )*
    };
}

labs! {
    a_worker_with_a_broken_network_leaves: pod_routes_gone postrouting_flushed default_route_gone proxy_deaf;
    workers_with_a_harmful_firewall_leave: only_syn_and_rst most_connections_dropped two_of_three_fail;
    a_worker_with_no_working_ingress_leaves: ingress_stopped stale_host_port ingress_on_one_node;
    a_broken_tunnel_leaves_a_pool: vxlan_down one_link_cut;
    nobody_leaves_for_a_shared_mistake: service_deleted port_closed_everywhere database_down mistyped_port;
    nobody_leaves_for_a_shared_oddity: unknown_senders_dropped no_default_route_needed one_pod_dead one_pod_dead_with_affinity;
    nobody_leaves_when_the_ingress_changes_everywhere: ingress_retired service_takes_port_80 ingress_rolls_everywhere;
}

fn run(names: &[&str]) {
    let picked =
        |name: &&&str| std::env::var("NODEGATE_ROWS").map_or(true, |rows| rows.split(',').any(|it| it == **name));
    let rows = Vec::from_iter(names.iter().filter(picked).map(|name| fleet::row(name)));
    let Some(stage) = rows.first().map(|row| row.stage) else {
        return crate::rig::skip("NODEGATE_ROWS names none of its rows");
    };
    let lab = lab!(stage.plan());
    stage.set(&lab);
    let mut wrong = Vec::new();
    for row in rows {
        assert_eq!(row.stage, stage);
        eprintln!("=== {}: {}", row.name, row.state);
        row.start_gates(&lab);
        wrong.extend(judge(&lab, row).into_iter().map(|what| format!("{}: {what}", row.name)));
        row.stop_gates(&lab);
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

fn departures(lab: &Lab, n: u8) -> u32 {
    lab.gate(n).metrics().metric("nodegate_transitions_total{to=\"not-ready\"}").unwrap_or(0.0) as u32
}

/// Asks all workers again and again during `work`, and returns each round's codes.
fn watch(lab: &Lab, work: impl FnOnce()) -> Vec<[u16; 3]> {
    meanwhile(1, Duration::from_millis(50), || WORKERS.map(|n| lab.gate(n).code()), work)
}

/// Takes the fleet through a row and its repair. Returns what was wrong, so that the lab's other rows still run.
fn judge(lab: &Lab, row: &Row) -> Vec<String> {
    let with =
        |verdict| Vec::from_iter(WORKERS.into_iter().zip(row.verdicts).filter(|it| it.1 == verdict).map(|it| it.0));
    let (leavers, stayers) = (with(Verdict::Out), with(Verdict::In));
    let (before, mut wrong) = (WORKERS.map(|n| departures(lab, n)), Vec::new());
    let all_left = || leavers.iter().all(|n| lab.gate(*n).code() == 503);
    let rounds = watch(lab, || {
        (row.enter)(lab);
        let entered = Instant::now();
        until("the workers have left, or the time is up", || all_left() || entered.elapsed().as_secs() >= row.within);
        if !all_left() {
            wrong.push(format!("workers {leavers:?} had not left after {} s", row.within));
        } else if !leavers.is_empty() {
            eprintln!("out after {:.1?}", entered.elapsed());
        }
        // Only now, so that real clients' connections do not help nodegate along.
        sleep(if leavers.is_empty() { WATCH.saturating_sub(entered.elapsed()) } else { HOLD });
        let shares = fleet::shares(lab, row.ports);
        assert!(row.is_borne_out(shares), "clients get {shares:?}, and not {:?}", row.clients);
        if wrong.is_empty() && !all_left() {
            wrong.push(format!("workers {leavers:?} did not stay out"));
        }
        if !wrong.is_empty() || stayers.iter().any(|&n| departures(lab, n) > before[usize::from(n) - 1]) {
            WORKERS.into_iter().for_each(|n| lab.gate(n).print_status());
        }
        row.leave(lab);
        WORKERS.into_iter().for_each(|n| _ = lab.gate(n).becomes(200));
        sleep(Duration::from_secs(1));
    });
    for (index, n) in WORKERS.into_iter().enumerate() {
        let left = departures(lab, n) - before[index];
        let refused = rounds.iter().filter(|codes| codes[index] != 200).count();
        if left > u32::from(!stayers.contains(&n)) || (stayers.contains(&n) && refused > 0) {
            wrong.push(format!("worker {n} left {left} times, and failed {refused} of {} checks", rounds.len()));
        }
    }
    if !wrong.is_empty() {
        eprintln!("{wrong:#?}");
    }
    wrong
}

#[test]
fn a_bad_change_that_rolls_through_never_empties_the_pool_and_nodes_boot_into_it() {
    let lab = lab!(Stage::Routed.plan());
    let row = fleet::row("port_closed_everywhere");
    row.start_gates(&lab);
    let rounds = watch(&lab, || {
        for n in [1, 2] {
            fleet::firewall(&lab, n, ONE_PORT);
            until_within("the worker leaves for a better one", row.within, || lab.gate(n).code() == 503);
        }
        fleet::firewall(&lab, 3, ONE_PORT);
        until("no worker is better, so all are in", || WORKERS.iter().all(|n| lab.gate(*n).code() == 200));
        stays("all are in", 3, || WORKERS.iter().all(|n| lab.gate(*n).code() == 200));
    });
    assert!(rounds.iter().all(|codes| codes[2] == 200), "the last worker left");
    assert_eq!(fleet::shares(&lab, row.ports), [50; 3]);

    let rounds = watch(&lab, || {
        lab.gate(1).kill().new_boot().start().becomes(200).stays(200, 2);
        // A new node, which has never seen the port work.
        lab.gate(1).kill().wipe().new_boot().start().becomes(200).stays(200, 2);
    });
    assert!(rounds.iter().all(|codes| codes[1..] == [200, 200]), "another worker's boot took one out");
}
