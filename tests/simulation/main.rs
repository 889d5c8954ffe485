//! Seeded simulations of the real monitor, health core and panel, with no kernel and a fake clock.

mod alone;
mod cost;
mod model;
mod together;

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs every case with so many seeds, times `NODEGATE_SEEDS`, and names all that fail.
fn each<C: Debug>(cases: impl IntoIterator<Item = C>, seeds: u64, test: impl Fn(&C, u64)) {
    let seeds = seeds * std::env::var("NODEGATE_SEEDS").map_or(1, |text| text.parse().expect("a number"));
    let mut failures = Vec::new();
    for case in cases {
        let fails = |seed: &u64| catch_unwind(AssertUnwindSafe(|| test(&case, *seed))).is_err();
        let failed = Vec::from_iter((0..seeds).filter(fails));
        if !failed.is_empty() {
            failures.push(format!("{case:?} fails with the seeds {failed:?} of {seeds}"));
        }
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}
