//! The fault table, with kube-proxy's health port, blackbox_exporter and nodegate side by side.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::report::{self, median_and_worst};
use crate::rig::{Gate, Lab, Mode};
use crate::scenes::faults::{self, CONFIG, PORTS, ROWS, Row};
use crate::servers::{self, KUBE_PROXY};

/// How long every checker gets to notice a state.
const WATCH: Duration = Duration::from_secs(5);

struct Outcome {
    client: bool,
    /// Whether kube-proxy, blackbox_exporter and nodegate pass the node.
    verdicts: [bool; 3],
    out_after: Option<Duration>,
    back_after: Option<Duration>,
}

pub fn run(modes: &[Mode]) {
    let by_mode: Vec<Vec<Outcome>> = modes.iter().map(|&mode| measure(mode)).collect();
    let outcomes = |row: usize| by_mode.iter().map(move |rows| &rows[row]);
    let names: Vec<_> = modes.iter().map(|mode| mode.name()).collect();

    let mut table = Vec::new();
    for (index, row) in ROWS.iter().enumerate() {
        let cell = |text: &dyn Fn(&Outcome) -> String| {
            let texts: Vec<_> = outcomes(index).map(text).collect();
            if texts.iter().all(|text| *text == texts[0]) { texts[0].clone() } else { texts.join(" / ") }
        };
        let verdict = |checker: usize| {
            cell(&|outcome| {
                let word = if outcome.verdicts[checker] { "in" } else { "out" };
                if outcome.verdicts[checker] == outcome.client { word.into() } else { format!("**{word}** ✗") }
            })
        };
        let seconds = |time: Option<Duration>| time.map_or("–".into(), |time| format!("{:.1}", time.as_secs_f64()));
        let client = cell(&|outcome| if outcome.client { "fine" } else { "dead" }.into());
        let times = [cell(&|outcome| seconds(outcome.out_after)), cell(&|outcome| seconds(outcome.back_after))];
        table.push(report::row(row.state, [client].into_iter().chain([0, 1, 2].map(verdict)).chain(times)));
    }
    let score = |checker: usize| {
        let is_right = |row: &usize| outcomes(*row).all(|outcome| outcome.verdicts[checker] == outcome.client);
        format!("**{} of {}**", (0..ROWS.len()).filter(is_right).count(), ROWS.len())
    };
    table.push(report::row("**Right in every mode**", ["".into(), score(0), score(1), score(2), "".into(), "".into()]));
    report::table(
        &format!("Fault matrix ({})", names.join(" / ")),
        &[
            "State of the worker",
            "Client",
            "kube-proxy",
            "blackbox_exporter",
            "nodegate",
            "503 after, s",
            "200 after, s",
        ],
        table,
    );

    let summary = names.iter().zip(&by_mode).map(|(name, outcomes)| {
        let out: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.out_after).collect();
        let back: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.back_after).collect();
        report::row(name, [median_and_worst(&out), median_and_worst(&back)])
    });
    report::table("Detection", &["Mode", "Fault to 503: median, worst", "Repair to 200: median, worst"], summary);
}

fn measure(mode: Mode) -> Vec<Outcome> {
    let lab = crate::build(faults::plan(mode));
    servers::start_blackbox(&lab);
    ROWS.iter().zip(0..).map(|(row, index)| measure_row(&lab, row, index)).collect()
}

fn measure_row(lab: &Lab, row: &Row, index: u64) -> Outcome {
    // A new daemon for each row, so that flap damping does not hold one row's failure against the next.
    let gate = lab.gate(1).configure(CONFIG).wipe().start().becomes(200);
    settle(index);
    row.enter(lab);
    let out_after = time_to(gate, 503, WATCH);
    sleep(WATCH.saturating_sub(out_after.unwrap_or(WATCH)));
    let probe = |port| lab.get("n1", &format!("127.0.0.1:9115/probe?module=http&target=10.80.0.11:{port}"));
    let blackbox = PORTS.iter().all(|port| probe(port).metric("probe_success").expect("a probe's result") == 1.0);
    let nodegate = if row.is_fault() { gate.code() == 200 } else { out_after.is_none() && gate.code() == 200 };
    let verdicts = [lab.client(KUBE_PROXY.target), blackbox, nodegate];
    let client = faults::dead_ports(lab).is_empty();
    row.repair(lab);
    let back_after = out_after.map(|_| time_to(gate, 200, 12 * WATCH).expect("nodegate recovers"));
    gate.stop();
    eprintln!("{} {}: out after {out_after:.2?}, back after {back_after:.2?}", lab.mode().name(), row.name);
    Outcome { client, verdicts, out_after, back_after }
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
