//! The fault table: one worker with no peers, and four health checks side by side.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::balancer::{self, Balancer, CHECKERS, Scores};
use crate::report::{self, median_and_worst};
use crate::rig::{Gate, Lab, Mode};
use crate::scenes::faults::{self, CONFIG, PORTS, ROWS, Row};
use crate::{Choice, servers};

/// How long every checker gets to notice a state.
const WATCH: Duration = Duration::from_secs(7);
const STAND_IN: &str = "127.0.0.1:8080";

struct Outcome {
    scores: Scores,
    out_after: Option<Duration>,
    back_after: Option<Duration>,
}

pub fn run(choice: &Choice) {
    let rows = Vec::from_iter(ROWS.iter().filter(|row| choice.has_row(row.name)));
    let by_mode: Vec<Vec<Outcome>> = choice.modes.iter().map(|&mode| measure(mode, &rows)).collect();
    let outcomes = |row: usize| by_mode.iter().map(move |rows| &rows[row]);
    let names: Vec<_> = choice.modes.iter().map(|mode| mode.name()).collect();

    let (mut table, mut all) = (Vec::new(), Vec::new());
    for (index, row) in rows.iter().enumerate() {
        let scores: Scores = std::array::from_fn(|checker| {
            let of_checker = || outcomes(index).map(|outcome| outcome.scores[checker]);
            (of_checker().all(|it| it.0), of_checker().map(|it| it.1).sum::<f64>() / names.len() as f64)
        });
        let client = if row.is_fault() { "dead" } else { "fine" };
        table.push(report::row(row.state, [client.into()].into_iter().chain(scores.map(balancer::cell))));
        all.push(scores);
    }
    for (label, cells) in ["**Right**", "**Requests lost, mean of the rows**"].into_iter().zip(balancer::totals(&all)) {
        table.push(report::row(label, ["".into()].into_iter().chain(cells)));
    }
    let header = [&["State of the worker", "Client"][..], &CHECKERS].concat();
    report::table(&format!("Fault table ({})", names.join(", ")), &header, table);
    println!(
        "\nEach cell says whether the checker was right in every mode, and what share of requests was lost in the first \
         {} s of the state. The pool is the worker and one sound server.",
        WATCH.as_secs()
    );

    let summary = names.iter().zip(&by_mode).map(|(name, outcomes)| {
        let out: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.out_after).collect();
        let back: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.back_after).collect();
        report::row(name, [median_and_worst(&out), median_and_worst(&back)])
    });
    report::table("Detection", &["Mode", "Fault to 503: median, worst", "Repair to 200: median, worst"], summary);
}

fn measure(mode: Mode, rows: &[&Row]) -> Vec<Outcome> {
    let lab = crate::build(faults::plan(mode));
    servers::start_blackbox(&lab, 1);
    lab.web("stand-in", "lb", &[STAND_IN]);
    rows.iter().zip(0..).map(|(row, index)| measure_row(&lab, row, index)).collect()
}

fn measure_row(lab: &Lab, row: &Row, index: u64) -> Outcome {
    // A new daemon for each row, so that flap damping does not hold one row's failure against the next.
    let gate = lab.gate(1).configure(CONFIG).wipe().start().becomes(200);
    let balancer = Balancer { lab, workers: &[1], ports: &PORTS, client: "10.80.0.1", stand_in: Some(STAND_IN) };
    balancer.start();
    settle(index);
    row.enter(lab);
    let (out_after, records) = thread::scope(|scope| {
        let records = scope.spawn(|| balancer.watch(WATCH));
        (time_to(gate, 503, WATCH), records.join().unwrap())
    });
    balancer.stop();
    let dead = faults::dead_ports(lab);
    assert_eq!(row.is_fault(), !dead.is_empty(), "{}: {dead:?} are dead", row.name);
    let is_right =
        |record: &balancer::Record| if row.is_fault() { record.took_out(1, &dead) } else { record.kept_in(1, &PORTS) };
    let scores = records.map(|record| (is_right(&record), record.percent_lost()));
    row.repair(lab);
    let back_after = out_after.map(|_| time_to(gate, 200, 9 * WATCH).expect("nodegate recovers"));
    gate.stop();
    let cells = scores.map(balancer::cell).join("  ");
    eprintln!("{} {}: {cells}; out after {out_after:.2?}, back after {back_after:.2?}", lab.mode().name(), row.name);
    Outcome { scores, out_after, back_after }
}

/// Lets nodegate fall idle, and spreads successive faults over its one-second cycle of probes.
pub fn settle(index: u64) {
    sleep(Duration::from_millis(2000 + index * 618 % 1000));
}

/// How soon `/healthz` gives this code, if within the limit.
pub fn time_to(gate: Gate, code: u16, limit: Duration) -> Option<Duration> {
    let start = Instant::now();
    while gate.code() != code {
        if start.elapsed() > limit {
            return None;
        }
        sleep(Duration::from_millis(10));
    }
    Some(start.elapsed())
}
