//! nodegate beside HAProxy, kube-proxy and blackbox_exporter, in the lab. Run it with `benches/run`.

// The benchmark uses only a part of what the tests do.
#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../../tests/lab/rig/mod.rs"]
mod rig;
#[allow(dead_code)]
#[path = "../../tests/lab/scenes/mod.rs"]
mod scenes;

mod commands;
mod footprint;
mod matrix;
mod rates;
mod reboot;
mod report;
mod scale;
mod servers;

use std::process::exit;
use std::time::Instant;

use rig::{Lab, Mode, Plan};

/// Takes the proxy modes to cover, where that matters.
type Part = fn(&[Mode]);

const PARTS: [(&str, &str, Part); 6] = [
    ("matrix", "the fault table: who is right, and how soon", matrix::run),
    ("reboot", "requests lost in a rolling reboot", |_| reboot::run()),
    ("footprint", "memory, idle CPU and start-up", |_| footprint::run()),
    ("rates", "health checks answered in a second", |_| rates::run()),
    ("commands", "status, doctor, /metrics and a reload on a small node", |_| commands::run()),
    ("scale", "10,000 Services with ten changes a second", scale::run),
];

fn main() {
    let mut words: Vec<_> = std::env::args().skip(1).collect();
    // `cargo test --all-targets` runs this too, but without the flag.
    if words.extract_if(.., |word| word == "--bench").count() == 0 {
        return;
    }
    let modes = chosen(&Mode::ALL, |mode| mode.name(), &mut words);
    let parts = chosen(&PARTS, |part| part.0, &mut words);
    if !words.is_empty() {
        eprintln!("usage: benches/run [PART...] [MODE...]\nThe default is every part and mode.\n");
        PARTS.iter().for_each(|(name, what, _)| eprintln!("  {name:10} {what}"));
        eprintln!("\nModes, for matrix and scale: {}", Mode::ALL.map(Mode::name).join(" "));
        exit(if words[0].ends_with("help") { 0 } else { 2 });
    }
    report::machine();
    for (name, _, run) in parts {
        let start = Instant::now();
        run(&modes);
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
    Lab::build(plan).unwrap_or_else(|why| {
        eprintln!("cannot run: {why}");
        exit(2)
    })
}
