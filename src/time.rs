//! Clocks, and durations as people type and read them.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};
use rustix::time::{ClockId, clock_gettime};
use tokio::time::{Interval, MissedTickBehavior};

/// A point in time, counted from the kernel's boot. A stepped wall clock does not move it.
pub type Uptime = Duration;

const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

pub fn clock(id: ClockId) -> Duration {
    clock_gettime(id).try_into().unwrap_or_default()
}

pub fn uptime() -> Uptime {
    clock(ClockId::Boottime)
}

/// Waking up is most of what an idle daemon costs, so all routine work is done on the same whole seconds.
pub fn whole_second(time: Uptime) -> Uptime {
    Duration::from_secs(time.as_secs())
}

/// Ticks every `period`, starting after about that long. Whole periods tick `delay` after a whole second.
pub fn ticks(period: Duration, delay: Duration) -> Interval {
    let now = uptime();
    let first =
        if period.subsec_nanos() == 0 { whole_second(now + period + Duration::from_millis(500)) - now } else { period };
    let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + first + delay, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    ticks
}

/// Measures this thread's processor time, which does not run on while a busy node keeps the thread waiting.
pub struct CpuTimer(Duration);

impl CpuTimer {
    pub fn start() -> Self {
        Self(clock(ClockId::ThreadCPUTime))
    }

    pub fn elapsed(&self) -> Duration {
        clock(ClockId::ThreadCPUTime).saturating_sub(self.0)
    }
}

/// The wall-clock time, by the clock as it is set now, of a moment in this boot.
pub fn wall_clock(at: Uptime) -> jiff::Timestamp {
    jiff::Timestamp::now() - uptime().saturating_sub(at)
}

/// Reads `500ms`, `5 s`, `1h30m` or `2 days`.
pub fn parse(text: &str) -> Result<Duration, String> {
    let span = text.trim().to_lowercase().parse::<Span>();
    let signed = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    match signed.map(Duration::try_from) {
        Ok(Ok(duration)) if !duration.is_zero() && duration <= LONGEST => Ok(duration),
        Ok(_) => Err(format!("{text:?} must be more than zero and at most a year")),
        Err(_) => {
            Err(format!("{text:?} is not a duration: write a number and a unit, such as \"500ms\", \"5s\" or \"2h\""))
        }
    }
}

/// At most two units, in a form that `parse` reads back.
pub fn human(duration: Duration) -> String {
    let pair = |major: u64, major_unit: &str, minor: u64, minor_unit: &str| match minor {
        0 => format!("{major}{major_unit}"),
        _ => format!("{major}{major_unit}{minor}{minor_unit}"),
    };
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        1..10 => format!("{}s", (duration.as_secs_f64() * 10.0).round() / 10.0),
        s @ 10..60 => format!("{s}s"),
        s @ 60..3600 => pair(s / 60, "m", s % 60, "s"),
        s @ 3600..86400 => pair(s / 3600, "h", s % 3600 / 60, "m"),
        s => pair(s / 86400, "d", s % 86400 / 3600, "h"),
    }
}

/// As `human`, for a figure from a JSON report.
pub fn human_seconds(seconds: f64) -> String {
    human(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_durations_as_people_type_them() {
        for text in ["90s", "90 s", " 90S ", "1m30s", "1m 30s", "1.5m", "90 seconds", "90000ms"] {
            assert_eq!(parse(text), Ok(Duration::from_secs(90)), "{text}");
        }
        assert_eq!(parse("2d"), Ok(Duration::from_secs(172_800)));
    }

    #[test]
    fn refuses_what_is_ambiguous_or_senseless() {
        for text in ["5", "", "0s", "-5s", "1 month", "400d", "fast"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn prints_what_it_reads() {
        for text in ["250ms", "1.5s", "2s", "45s", "3m", "3m20s", "2h5m", "3d4h"] {
            assert_eq!(human(parse(text).unwrap()), text);
        }
    }
}
