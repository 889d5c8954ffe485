//! The fleet table: three workers, with four health checks side by side.

use std::time::Duration;

use crate::balancer::{self, Balancer, CHECKERS, Scores};
use crate::rig::{FAR_CLIENT, Lab};
use crate::scenes::fleet::{self, ROWS, Row, Stage, Verdict, WORKERS};
use crate::{Choice, report, servers};

pub fn run(choice: &Choice) {
    let rows = Vec::from_iter(ROWS.iter().filter(|row| choice.has_row(row.name)));
    let mut results = Vec::new();
    for stage in [Stage::Routed, Stage::Vxlan, Stage::HostPort] {
        if rows.iter().any(|row| row.stage == stage) {
            let lab = crate::build(stage.plan());
            stage.set(&lab);
            WORKERS.into_iter().for_each(|n| servers::start_blackbox(&lab, n));
            let staged = rows.iter().enumerate().filter(|(_, row)| row.stage == stage);
            results.extend(staged.map(|(index, row)| (index, measure(&lab, row))));
        }
    }
    results.sort_by_key(|(index, _)| *index);

    let mut table = Vec::new();
    for (index, (shares, scores)) in &results {
        let leaves = if rows[*index].verdicts[0] == Verdict::Out { "worker 1" } else { "nobody" };
        let facts = [shares.map(|share| share.to_string()).join(", "), leaves.into()];
        table.push(report::row(rows[*index].state, facts.into_iter().chain(scores.map(balancer::cell))));
    }
    let totals = balancer::totals(&Vec::from_iter(results.iter().map(|(_, (_, scores))| *scores)));
    for (label, cells) in ["**Right**", "**Requests lost, mean of the rows**"].into_iter().zip(totals) {
        table.push(report::row(label, ["".into(), "".into()].into_iter().chain(cells)));
    }
    report::table(
        "Fleet table",
        &[&["State", "Served by each worker, %", "Must leave"][..], &CHECKERS].concat(),
        table,
    );
    println!(
        "\nEach cell says whether the right workers left, and what share of requests was lost from the start of the \
         state: over its time limit and 4 s more, or over 10 s where nobody must leave."
    );
}

fn measure(lab: &Lab, row: &Row) -> ([u8; 3], Scores) {
    let balancer = Balancer { lab, workers: &WORKERS, ports: row.ports, client: FAR_CLIENT, stand_in: None };
    row.start_gates(lab);
    balancer.start();
    // A server that HAProxy has not yet seen pass goes down at its first failure.
    std::thread::sleep(Duration::from_secs(2));
    (row.enter)(lab);
    let seconds = if row.verdicts.contains(&Verdict::Out) { row.within + 4 } else { 10 };
    let records = balancer.watch(Duration::from_secs(seconds));
    balancer.stop();

    let shares = fleet::shares(lab, row.ports);
    // It does no harm to empty the pool of a port that is dead on every worker.
    let works = |port: &u16| shares.contains(&100) || fleet::shares(lab, &[*port]) != [0; 3];
    let working = Vec::from_iter(row.ports.iter().copied().filter(works));
    let scores = records.map(|record| {
        let is_right = |(n, verdict)| match verdict {
            Verdict::Out => record.took_out(n, row.ports),
            _ => record.kept_in(n, &working),
        };
        (WORKERS.into_iter().zip(row.verdicts).all(is_right), record.percent_lost())
    });
    row.leave(lab);
    row.stop_gates(lab);
    eprintln!("{}: {}", row.name, scores.map(balancer::cell).join("  "));
    (shares, scores)
}
