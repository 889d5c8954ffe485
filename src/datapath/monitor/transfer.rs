//! What happens after the handshake: whether the server takes the connection, and whether full-size packets pass.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use super::event::Job;
use super::samples::{ENOUGH, Samples, percent};
use crate::datapath::diagnosis::SERVER_PATIENCE;
use crate::datapath::evidence::{Burst, Closing};
use crate::datapath::target::Target;
use crate::datapath::{Path, Server};
use crate::health::catalogue::datapath::{BACKENDS_DOWN, DATA_DROPPED, MTU_BLACK_HOLE, SERVER_NOT_ANSWERING};
use crate::health::{Observation, STEADY_AFTER, Share};
use crate::time::{Uptime, human};

/// A sound server closes within this time, beyond two round trips. After it, more exchanges start, so that
/// they all time out together.
const OVERDUE: Duration = Duration::from_millis(300);
/// How often a server that has never closed is tried again.
const UNTRIED_EVERY: Duration = Duration::from_secs(15);
const FULL_SIZE_EVERY: Duration = Duration::from_secs(6);
const FULL_SIZE_IN_DOUBT_EVERY: Duration = Duration::from_millis(300);
/// Pods may ask for different sizes, and any of them may get the next probe. So the smallest stands for this long.
const SIZE_LIFETIME: Duration = Duration::from_secs(60);

/// Probes of one kind. They count in the order in which they were sent, or passes would outrun timeouts.
#[derive(Default)]
struct Series {
    /// Each with its number, when it was sent, and its result once that is in. None within: it tells nothing.
    open: VecDeque<(u32, Uptime, Option<Option<bool>>)>,
    sent: u32,
    /// Since the first of the present failures.
    samples: Samples,
    /// Whether each backend passes, and how many results have agreed with that since one last did not.
    by_backend: BTreeMap<SocketAddr, bool>,
    repeats: usize,
    failed_at: Option<Uptime>,
    /// When the probe was sent that made it a failure, and when the last result came.
    failing: Option<(Uptime, Uptime)>,
}

/// With several backends, one bad one can be met a few times in a row.
const BALANCED_FAILURES: usize = 6;

/// How many failures it takes.
fn needed(server: &Server) -> usize {
    if server.is_balanced() { BALANCED_FAILURES } else { 3 }
}

impl Series {
    fn start(&mut self, now: Uptime) -> u32 {
        self.sent = self.sent.wrapping_add(1);
        self.open.push_back((self.sent, now, None));
        self.sent
    }

    fn finish(&mut self, number: u32, passed: Option<bool>, server: &Server, now: Uptime) {
        self.open.iter_mut().filter(|probe| probe.0 == number).for_each(|probe| probe.2 = Some(passed));
        while let Some((_, sent, result)) = self.open.pop_front_if(|probe| probe.2.is_some()) {
            let Some(Some(passed)) = result else { continue };
            if !passed && !self.is_in_doubt(now) {
                (self.samples, self.by_backend, self.repeats) = Default::default();
            }
            self.samples.push(sent, passed);
            self.failed_at = if passed { self.failed_at } else { Some(now) };
            let fails = match server.is_balanced() {
                true => self.samples.are_lossy(needed(server)),
                false => self.samples.latest(needed(server)).failed() == needed(server),
            };
            self.failing = fails.then(|| (self.failing.map_or(sent, |(since, _)| since), now));
        }
    }

    fn is_in_doubt(&self, now: Uptime) -> bool {
        self.failing.is_some() || self.failed_at.is_some_and(|at| now < at + STEADY_AFTER)
    }

    fn share(&self, server: &Server) -> Option<Share> {
        let ((onset, as_of), tally) = (self.failing?, self.samples.all());
        let is_dead = !server.is_balanced() || self.samples.are_all_failing();
        let mut share = if is_dead { Share::exactly(0, as_of) } else { tally.share(None, as_of) };
        if self.repeats >= ENOUGH {
            // The result depends on the backend alone, so counting backends gives the share free of chance.
            let count = |passes| {
                let alike = server.backends().iter().filter(|it| self.by_backend.get(it) == Some(&passes));
                alike.count() as f64 / server.backends().len().max(1) as f64
            };
            let (low, high) = (percent(count(true)), percent(1.0 - count(false)));
            (share.low, share.high) = (share.low.clamp(low, high), share.high.clamp(low, high));
            share.estimate = share.estimate.clamp(low, high);
        }
        // A peer's few probes can miss a minority of the backends, and it then claims to be sound.
        if tally.served > 0 && share.high >= 50 {
            share.high = 100;
        }
        // After a run of failures, the older samples may be of a better time.
        Some(Share { steady: tally.tried >= ENOUGH && self.samples.latest(needed(server)).served > 0, onset, ..share })
    }

    fn met(&mut self, backend: SocketAddr, passed: bool, server: &Server) {
        match self.by_backend.insert(backend, passed) {
            Some(before) if before != passed => (self.by_backend, self.repeats) = Default::default(),
            before => self.repeats += usize::from(before.is_some()),
        }
        self.by_backend.retain(|backend, _| server.backends().contains(backend));
    }
}

#[derive(Default)]
pub struct TransferMonitor {
    exchanges: Series,
    last_closing: Option<Closing>,
    exchanged_at: Option<Uptime>,
    round_trip: Duration,
    /// More exchanges have been started for the ones that are overdue.
    has_followed_up: bool,
    full_size: Series,
    full_size_at: Uptime,
    /// How many full-size probes are to go at once.
    full_size_wanted: usize,
    /// Those are not all back.
    is_hurried: bool,
    /// Of the IP packet, and when a server last asked for it.
    size: Option<usize>,
    sized_at: Uptime,
}

impl TransferMonitor {
    /// The number under which the next routine probe goes on as a half-close, if it should.
    pub fn exchange(&mut self, closes: bool, now: Uptime) -> Option<u32> {
        let is_untried = !closes && self.was_ignored();
        let rests = is_untried && self.exchanged_at.is_some_and(|at| now < at + UNTRIED_EVERY);
        (!rests).then(|| {
            self.exchanged_at = Some(now);
            self.exchanges.start(now)
        })
    }

    fn overdue(&self) -> Duration {
        OVERDUE + 2 * self.round_trip
    }

    /// The server did nothing about the latest half-close.
    pub fn was_ignored(&self) -> bool {
        self.last_closing == Some(Closing::Ignored)
    }

    /// No client sends more than the server asks for, so that is what must pass.
    pub fn fit(&mut self, target: &Target, burst: &Burst, now: Uptime) {
        self.round_trip = burst.latency.map_or(self.round_trip, |latency| latency.max(self.round_trip.mul_f64(0.9)));
        let headers = if target.address.is_ipv4() { 40 } else { 60 };
        let Some(size) = burst.mss.map(|mss| (usize::from(mss) + headers).min(target.interface.mtu as usize)) else {
            return;
        };
        if self.size.is_some_and(|old| size < old) {
            self.discard_full_size();
            self.full_size = Series { sent: self.full_size.sent, ..Series::default() };
        }
        if self.size.is_none_or(|old| size <= old || now >= self.sized_at + SIZE_LIFETIME) {
            (self.size, self.sized_at) = (Some(size), now);
        }
    }

    /// Somebody waits for fresh evidence. Returns how many probes that costs.
    pub fn hurry(&mut self, server: &Server) -> usize {
        // A series that fails is probed often as it is.
        let count = if server.is_balanced() { needed(server) } else { 1 };
        self.full_size_wanted = if self.full_size.failing.is_some() { 0 } else { count };
        self.full_size_wanted
    }

    /// Starts what is due, and returns when to call again. `sharers` divides the rate of full-size probes.
    pub fn step(
        &mut self,
        path: Path,
        server: &Server,
        patience: Duration,
        sharers: u32,
        now: Uptime,
        jobs: &mut Vec<Job>,
    ) -> Uptime {
        let mut wake = Uptime::MAX;
        match self.exchanges.open.front().map(|(_, sent, _)| *sent + self.overdue()) {
            None => self.has_followed_up = false,
            Some(_) if self.has_followed_up || self.was_ignored() => {}
            Some(overdue) if now < overdue => wake = overdue,
            Some(_) => {
                self.has_followed_up = true;
                let patience = self.overdue();
                jobs.extend((0..needed(server) + 2).map(|_| Job::HalfClose {
                    path,
                    patience,
                    number: self.exchanges.start(now),
                }));
            }
        }
        let Some(size) = self.size.filter(|_| matches!(path, Path::Outside(..))) else { return wake };
        let pause = if self.full_size.is_in_doubt(now) { FULL_SIZE_IN_DOUBT_EVERY } else { FULL_SIZE_EVERY } * sharers;
        let wanted = std::mem::take(&mut self.full_size_wanted);
        let count = wanted.max((now >= self.full_size_at + pause).into());
        let which_backend = server.is_balanced() && self.full_size.is_in_doubt(now);
        jobs.extend((0..count).map(|_| Job::FullSize {
            path,
            size,
            patience,
            which_backend,
            number: self.full_size.start(now),
        }));
        self.is_hurried |= wanted > 0;
        self.full_size_at = if count > 0 { now } else { self.full_size_at };
        // At rest it goes with the next routine probe, which saves a wake-up.
        if self.full_size.is_in_doubt(now) { wake.min(self.full_size_at + pause) } else { wake }
    }

    /// Where a server has never closed, its silence is unknown and no failure.
    pub fn half_closed(&mut self, number: u32, closing: Option<Closing>, closes: bool, server: &Server, now: Uptime) {
        let counts = closing.filter(|closing| closes || *closing != Closing::Ignored);
        self.exchanges.finish(number, counts.map(|closing| closing == Closing::Closed), server, now);
        if closing.is_some_and(|closing| closing != Closing::Closed || self.exchanges.failing.is_none()) {
            self.last_closing = closing;
        }
        self.exchanges.failing.take_if(|_| closing.is_some() && counts.is_none());
    }

    /// Small packets are lost too, so the loss of those that are under way says nothing of their size.
    pub fn discard_full_size(&mut self) {
        self.full_size.open.clear();
        (self.full_size_wanted, self.is_hurried) = (0, false);
    }

    pub fn sent_full_size(
        &mut self,
        number: u32,
        result: Option<(bool, Option<SocketAddr>)>,
        server: &Server,
        now: Uptime,
    ) {
        self.full_size.finish(number, result.map(|(is_answered, _)| is_answered), server, now);
        if let Some((is_answered, Some(backend))) = result {
            self.full_size.met(backend, is_answered, server);
        }
        self.is_hurried &= !self.full_size.open.is_empty();
    }

    /// A probe that should be back by now is not. A peer must not take this node for sound meanwhile.
    pub fn is_unsettled(&self, closes: bool, now: Uptime) -> bool {
        let overdue = |series: &Series| series.open.front().is_some_and(|(_, sent, _)| now >= *sent + self.overdue());
        (closes && overdue(&self.exchanges)) || self.is_in_doubt(now)
    }

    /// The probes that somebody waits for are not all back.
    pub fn is_hurried(&self) -> bool {
        self.is_hurried
    }

    fn is_in_doubt(&self, now: Uptime) -> bool {
        self.exchanges.is_in_doubt(now) || self.full_size.is_in_doubt(now)
    }

    pub fn is_failing(&self) -> bool {
        self.exchanges.failing.is_some() || self.full_size.failing.is_some()
    }

    /// It differs when a failure begins or ends, and when the probes that somebody waits for are back.
    pub fn gist(&self) -> [bool; 3] {
        [self.exchanges.failing.is_some(), self.full_size.failing.is_some(), self.is_hurried]
    }

    /// A first result is in, of each kind that can be expected.
    pub fn has_results(&self, closes: bool) -> bool {
        let has_result = |series: &Series| {
            series.failing.is_some()
                || (series.open.is_empty() && series.samples.latest(BALANCED_FAILURES).failed() == 0)
        };
        has_result(&self.full_size) && (!closes || (self.exchanges.sent > 0 && has_result(&self.exchanges)))
    }

    pub fn failure(&self, address: SocketAddr, server: &Server, is_pinned: bool) -> Option<Observation> {
        if let Some(share) = self.exchanges.share(server) {
            let silence = format!("accepts connections, but leaves them unanswered for {}", human(SERVER_PATIENCE));
            let seen = match self.last_closing {
                Some(Closing::Lost) => Observation::warn(
                    DATA_DROPPED,
                    format!("{address} completes handshakes, but acknowledges nothing after them"),
                ),
                _ if server.is_local() && share.estimate == 0 => {
                    Observation::fail(SERVER_NOT_ANSWERING, format!("the server behind {address} {silence}"))
                }
                _ => Observation::warn(BACKENDS_DOWN, format!("a pod behind {address} {silence}")),
            };
            let is_one_pods = is_pinned && seen.reason == BACKENDS_DOWN;
            return Some(seen.with_share(if is_one_pods { share.of_one_pod(server.backends().len()) } else { share }));
        }
        let evidence = format!("{address} answers small packets, but not those of {} bytes", self.size?);
        let share = Share { serves: true, ..self.full_size.share(server)? };
        Some(Observation::warn(MTU_BLACK_HOLE, evidence).with_share(share))
    }
}
