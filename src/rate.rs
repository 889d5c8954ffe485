//! A token bucket, for everything that must keep to a rate.

use crate::time::Uptime;

#[derive(Clone, Debug, PartialEq)]
pub struct TokenBucket {
    per_second: f64,
    burst: f64,
    /// Negative while in debt.
    tokens: f64,
    counted_at: Uptime,
}

impl TokenBucket {
    /// It starts full, and never holds more than `burst`.
    pub fn new(per_second: f64, burst: f64) -> Self {
        Self { per_second, burst, tokens: burst, counted_at: Uptime::ZERO }
    }

    /// Negative while in debt.
    pub fn available(&self, now: Uptime) -> f64 {
        (self.tokens + self.per_second * now.saturating_sub(self.counted_at).as_secs_f64()).min(self.burst)
    }

    /// Takes `amount` if there is that much, and otherwise nothing.
    pub fn take(&mut self, amount: f64, now: Uptime) -> bool {
        let enough = self.available(now) >= amount;
        if enough {
            self.charge(amount, now);
        }
        enough
    }

    /// Pays for what has already been spent, going into debt if need be.
    pub fn charge(&mut self, amount: f64, now: Uptime) {
        self.tokens = self.available(now) - amount;
        self.counted_at = self.counted_at.max(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allows_a_burst_and_then_its_rate() {
        let mut bucket = TokenBucket::new(2.0, 5.0);
        let taken = (0..=80).filter(|eighth| bucket.take(1.0, Uptime::from_millis(60_000 + 125 * eighth))).count();
        assert_eq!(taken, 5 + 2 * 10);
    }

    #[test]
    fn a_debt_is_paid_first_and_an_earlier_time_earns_nothing() {
        let (mut bucket, at) = (TokenBucket::new(1.0, 2.0), Uptime::from_secs);
        bucket.charge(5.0, at(10));
        bucket.charge(0.0, at(1));
        assert_eq!([10, 13, 100].map(|seconds| bucket.available(at(seconds))), [-3.0, 0.0, 2.0]);
        assert!(!bucket.take(1.0, at(13)) && bucket.take(1.0, at(14)));
    }
}
