//! nodegate beside HAProxy, kube-proxy and blackbox_exporter, in the lab. Run it with `benches/run`.

// The benchmark uses only a part of what the tests do.
#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../../tests/lab/rig/mod.rs"]
mod rig;
#[allow(dead_code)]
#[path = "../../tests/lab/scenes/mod.rs"]
mod scenes;

mod balancer;
mod commands;
mod fleet;
mod footprint;
mod matrix;
mod probes;
mod rates;
mod reboot;
mod report;
mod scale;
mod servers;

use std::process::exit;
use std::time::Instant;

use rig::{Lab, Mode, Plan};

/// What the command line narrows the parts down to.
pub struct Choice {
    pub modes: Vec<Mode>,
    rows: Vec<&'static str>,
}

impl Choice {
    pub fn has_row(&self, name: &str) -> bool {
        self.rows.contains(&name)
    }
}

type Part = fn(&Choice);

const PARTS: [(&str, &str, Part); 9] = [
    ("fleet", "the fleet table: who is right, and what clients lose", fleet::run),
    ("matrix", "the fault table: who is right, what clients lose, and how soon", matrix::run),
    ("reboot", "requests lost in a rolling reboot", |_| reboot::run()),
    ("footprint", "memory, idle CPU, start-up and the binary's size", |_| footprint::run()),
    ("rates", "health checks answered in a second", |_| rates::run()),
    ("probes", "probes a second on a sound and on a failing port", |_| probes::run()),
    ("commands", "status, doctor, /metrics and a reload on a small node", |_| commands::run()),
    ("idle", "idle CPU with 10,000 Services", |choice| scale::idle(&choice.modes)),
    ("scale", "10,000 Services with ten changes a second", |choice| scale::run(&choice.modes)),
];

fn main() {
    let mut words: Vec<_> = std::env::args().skip(1).collect();
    // `cargo test --all-targets` runs this too, but without the flag.
    if words.extract_if(.., |word| word == "--bench").count() == 0 {
        return;
    }
    let modes = chosen(&Mode::ALL, |mode| mode.name(), &mut words);
    let rows = scenes::faults::ROWS.iter().map(|row| row.name).chain(scenes::fleet::ROWS.iter().map(|row| row.name));
    let rows = Vec::from_iter(rows);
    let choice = Choice { modes, rows: chosen(&rows, |name| name, &mut words) };
    let parts = chosen(&PARTS, |part| part.0, &mut words);
    if !words.is_empty() {
        eprintln!("usage: benches/run [PART...] [MODE...] [ROW...]\nThe default is every part, mode and row.\n");
        PARTS.iter().for_each(|(name, what, _)| eprintln!("  {name:10} {what}"));
        eprintln!("\nModes, for matrix, idle and scale: {}", Mode::ALL.map(Mode::name).join(" "));
        eprintln!("Rows, for matrix and fleet: {}", rows.join(" "));
        exit(if words[0].ends_with("help") { 0 } else { 2 });
    }
    report::machine();
    for (name, _, run) in parts {
        let start = Instant::now();
        run(&choice);
        eprintln!("{name} took {} s", start.elapsed().as_secs());
    }
}

/// Takes the names of `all` out of `words`. Naming none means all.
fn chosen<T: Copy>(all: &[T], name: impl Fn(T) -> &'static str, words: &mut Vec<String>) -> Vec<T> {
    let is_named = |item: &T| words.extract_if(.., |word| word == name(*item)).count() > 0;
    let named: Vec<_> = all.iter().copied().filter(is_named).collect();
    if named.is_empty() { all.to_vec() } else { named }
}

fn build(plan: Plan) -> Lab {
    Lab::build(plan).unwrap_or_else(|| exit(2))
}
