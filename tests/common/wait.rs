//! Polling. Deadlines are generous, because speed is the benchmark's business.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

const PAUSE: Duration = Duration::from_millis(50);

/// Waits until `holds`, and returns how long that took.
#[track_caller]
pub fn until(what: &str, holds: impl FnMut() -> bool) -> Duration {
    until_within(what, 45, holds)
}

#[track_caller]
pub fn until_within(what: &str, seconds: u64, mut holds: impl FnMut() -> bool) -> Duration {
    let start = Instant::now();
    eventually(Duration::from_secs(seconds), what, || holds().then_some(()).ok_or_else(String::new));
    start.elapsed()
}

/// Repeats `attempt` until it succeeds, or fails the test with its last complaint.
#[track_caller]
pub fn eventually<T>(patience: Duration, what: &str, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(last) => assert!(start.elapsed() < patience, "waited {patience:?} in vain for: {what}\n{last}"),
        }
        // Slow conditions tend to be the costly ones to ask about.
        sleep((start.elapsed() / 20).clamp(PAUSE / 2, PAUSE * 10));
    }
}

/// Asserts `holds` again and again for `seconds`.
#[track_caller]
pub fn stays(what: &str, seconds: u64, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while start.elapsed().as_secs() < seconds {
        assert!(holds(), "after {:.1?} it was no longer so that {what}", start.elapsed());
        sleep(PAUSE);
    }
}

/// Repeats `step` on so many threads, with a pause after each, for as long as `work` takes. Returns what the steps gave.
pub fn meanwhile<T: Send>(threads: usize, pause: Duration, step: impl Fn() -> T + Sync, work: impl FnOnce()) -> Vec<T> {
    let done = AtomicBool::new(false);
    let repeat = || {
        let mut results = Vec::new();
        while !done.load(Ordering::Relaxed) {
            results.push(step());
            sleep(pause);
        }
        results
    };
    thread::scope(|scope| {
        let stop = SetOnDrop(&done);
        let threads = Vec::from_iter((0..threads).map(|_| scope.spawn(repeat)));
        work();
        drop(stop);
        threads.into_iter().flat_map(|thread| thread.join().expect("each step succeeds")).collect()
    })
}

/// Tells background threads to finish, also when the test panics.
pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
