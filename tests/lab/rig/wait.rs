//! Polling. Deadlines are generous, because speed is the benchmark's business.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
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
    while !holds() {
        assert!(start.elapsed().as_secs() < seconds, "waited {seconds} s in vain until {what}");
        // Slow conditions tend to be the costly ones to ask about.
        sleep(PAUSE.max(start.elapsed() / 20).min(PAUSE * 10));
    }
    start.elapsed()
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

/// Tells background threads to finish, also when the test panics.
pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
