//! What the probes of one port add up to: how many connections fail, since when, and the evidence for it.

use std::time::Duration;

use super::context::Plan;
use super::samples::{DEAD_AFTER, ENOUGH, Samples, percent};
use crate::datapath::Server;
use crate::datapath::diagnosis::{Diagnosis, Extent};
use crate::datapath::evidence::{Backend, Burst, Evidence};
use crate::health::Share;
use crate::health::catalogue::datapath::MASQUERADE_MISSING;
use crate::kernel::net::Answer;
use crate::rules::Path;
use crate::time::Uptime;

const SHORTEST_PATIENCE: Duration = Duration::from_millis(100);
/// A trace makes a running `iptables-restore` start over, so one that nothing has outdated stands this long.
const TRACE_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Measurement {
    /// When a probe first failed. None while the port is sound.
    pub onset: Option<Uptime>,
    /// Of the latest examination, with the latest trace.
    pub evidence: Evidence,
    pub latency: Option<Duration>,
    /// While it fails, only those since the evidence last changed.
    samples: Samples,
    /// The slowest answer of late.
    slowest: Duration,
    /// None: a new trace is needed.
    traced_at: Option<Uptime>,
    /// What has happened since the latest examination began, which may outdate its trace before that is back.
    was_changed: bool,
    was_retraced: bool,
    /// When the diagnosis that awaits confirmation first came up.
    suspected_at: Option<Uptime>,
    /// Of the examination behind the confirmed diagnosis: when it began, and what the probes then said.
    concluded: Option<(Uptime, Extent)>,
    /// How often real clients have been seen to get through this failure.
    sightings: u8,
}

impl Measurement {
    pub const LONGEST_PATIENCE: Duration = Duration::from_secs(1);

    pub fn patience(&self) -> Duration {
        (4 * self.slowest).clamp(SHORTEST_PATIENCE, Self::LONGEST_PATIENCE)
    }

    /// The probes are about to take another way, so the earlier ones no longer count.
    pub fn restart(&mut self, now: Uptime) {
        self.samples.forget_before(now);
        self.suspected_at = None;
    }

    pub fn changed(&mut self) {
        self.was_changed = true;
        // The rule may be gone, and with it the cause.
        if self.evidence.trace.as_ref().is_some_and(|path| path.stop.is_some()) {
            self.retrace();
        }
    }

    pub fn retrace(&mut self) {
        (self.traced_at, self.was_retraced) = (None, true);
    }

    pub fn begin_examination(&mut self) {
        (self.was_changed, self.was_retraced) = (false, false);
    }

    pub fn needs_trace(&self, now: Uptime) -> bool {
        let met = self.evidence.trace.as_ref().and_then(|path| path.backend);
        let met_dead_backend = self.evidence.backends.iter().any(|it| Some(it.address) == met && !it.is_alive());
        // Such a trace says nothing of a second fault, which can show only while some connections get through.
        let may_hide_fault = met_dead_backend && self.samples.all().served > 0 && !self.loses_only_dead_backends();
        may_hide_fault || self.traced_at.is_none_or(|at| now >= at + TRACE_LIFETIME)
    }

    /// Returns whether the share of a failing port has changed.
    fn add(&mut self, burst: &Burst, sent_at: Uptime) -> bool {
        if burst.any_failed() && self.onset.is_none() {
            self.onset = Some(sent_at);
            self.samples.forget_before(sent_at);
        }
        burst.answers.iter().for_each(|answer| self.samples.push(sent_at, *answer == Answer::Accepted));
        if let Some(latency) = burst.latency {
            self.slowest = latency.max(self.slowest.mul_f64(0.95));
            self.latency = Some(self.latency.map_or(latency, |mean| (3 * mean + latency) / 4));
        }
        self.onset.is_some() && self.samples.follow_change()
    }

    pub fn extent(&self) -> Extent {
        match self.samples.all() {
            _ if self.onset.is_none() => Extent::None,
            all if all.tried > 0 && self.samples.latest(DEAD_AFTER).served == 0 => Extent::All,
            all if (self.evidence.has_dead_backend() && all.failed() > 0) || self.samples.are_lossy(3) => Extent::Some,
            _ => Extent::None,
        }
    }

    pub fn loses_only_dead_backends(&self) -> bool {
        self.evidence.has_dead_backend() && self.samples.all().fits(self.evidence.alive())
    }

    /// Returns whether the answers are what the diagnosis, or the one that awaits confirmation, leads one to expect.
    pub fn probed(&mut self, burst: &Burst, clients: bool, is_confirming: bool, sent_at: Uptime) -> bool {
        let before =
            if is_confirming { self.extent() } else { self.concluded.map_or(Extent::None, |(_, extent)| extent) };
        // What has failed so far was a glitch, or answers that were only slow.
        let is_over = match before {
            Extent::All => burst.any_accepted() && !burst.any_failed(),
            Extent::Some => is_confirming && !burst.any_failed(),
            Extent::None => false,
        };
        if is_over {
            self.restart(sent_at);
        }
        let has_changed = self.add(burst, sent_at);
        self.evidence.clients |= clients;
        (is_confirming || !has_changed)
            && self.extent() == before
            && !(before == Extent::None && burst.any_failed() && !is_confirming)
    }

    /// `walked` is what the rules would do to the probe, which stands in for a trace that could not be had.
    pub fn examined(
        &mut self,
        mut evidence: Evidence,
        from_outside: bool,
        walked: Option<&Path>,
        started: Uptime,
        now: Uptime,
    ) {
        if let Some(trace) = &evidence.trace {
            let is_outdated = self.was_retraced || (self.was_changed && trace.stop.is_some());
            self.traced_at = (!is_outdated).then_some(now);
        } else if evidence.outside.any_failed() || (self.onset.is_some() && self.evidence.is_dropped_at_random()) {
            let earlier = self.evidence.trace.clone().filter(|_| self.traced_at.is_some());
            evidence.trace = earlier.or_else(|| walked.filter(|path| path.stop.is_some()).cloned());
        } else {
            self.traced_at = None;
        }
        let silent =
            |it: &Evidence| Vec::from_iter(it.backends.iter().filter(|pod| !pod.is_alive()).map(|pod| pod.address));
        let burst = if from_outside { &evidence.outside } else { &evidence.inside };
        let is_back = burst.any_accepted() && self.extent() == Extent::All;
        if self.onset.is_some() && (is_back || silent(&evidence) != silent(&self.evidence)) {
            self.samples.forget_before(started);
        }
        self.add(burst, started);
        self.evidence = evidence;
    }

    /// Since when the present suspicion has stood. A failure that follows another counts from its own examination.
    pub fn suspect(&mut self, is_the_same: bool, known: Option<&Diagnosis>, examined_at: Uptime) -> Uptime {
        let was_sound = known.is_none_or(|known| known.observation.passed());
        let first = self.onset.filter(|_| was_sound).unwrap_or(examined_at);
        *self.suspected_at.insert(self.suspected_at.filter(|_| is_the_same || was_sound).unwrap_or(first))
    }

    /// How many probes confirm a failure.
    pub fn confirmations(&self, plan: Plan, is_balanced: bool) -> usize {
        match (is_balanced || self.extent() == Extent::Some, plan.is_thorough) {
            (false, _) => 3,
            (true, true) => DEAD_AFTER.saturating_sub(self.samples.all().tried).max(ENOUGH / 2),
            (true, false) => ENOUGH / 2,
        }
    }

    pub fn conclude(&mut self, diagnosis: &Diagnosis, is_known: bool, examined_at: Uptime) {
        let extent = self.extent();
        self.sightings = if is_known { self.sightings } else { 0 }.saturating_add(self.evidence.clients.into());
        (self.concluded, self.suspected_at) = (Some((examined_at, extent)), None);
        self.onset = match diagnosis.observation.passed() {
            true => None,
            false => self.onset.or(Some(examined_at)),
        };
    }

    /// When the examination began that the confirmed diagnosis rests on.
    pub fn concluded_at(&self) -> Uptime {
        self.concluded.map_or(Uptime::ZERO, |(at, _)| at)
    }

    /// Real clients outrank the probe. One sighting may be of a handshake that was under way when the fault came.
    /// Two still count when the clients pause, for a node that is out gets none.
    pub fn is_disproved(&self, diagnosis: &Diagnosis) -> bool {
        let Evidence { inside, backends, clients, .. } = &self.evidence;
        let server_lives = inside.any_accepted() || backends.iter().any(|backend| backend.is_alive());
        diagnosis.yields_to_clients && (*clients || (self.sightings > 1 && server_lives))
    }

    pub fn share(&self, diagnosis: &Diagnosis, server: &Server, is_sticky: bool) -> Share {
        let (examined_at, probed) = (self.concluded_at(), &self.evidence.backends);
        // Without masquerading, pods on other nodes answer this node, and no client.
        let is_cut_off = |backend: &Backend| backend.is_remote() && diagnosis.observation.reason == MASQUERADE_MISSING;
        let serving = probed.iter().filter(|backend| backend.is_alive() && !is_cut_off(backend)).count();
        let is_whole = !probed.is_empty() && probed.len() >= server.backends().len();
        let alive = is_whole.then(|| serving as f64 / probed.len() as f64);
        let share = match diagnosis.extent {
            Extent::All => Share::exactly(0, examined_at),
            Extent::Some => match alive {
                Some(alive) if is_sticky && alive < 1.0 => Share::exactly(percent(alive), examined_at),
                _ => self.samples.all().share(alive, examined_at),
            },
            // A failure that awaits confirmation claims nothing.
            Extent::None if self.onset.is_some() => Share { low: 0, ..Share::exactly(100, examined_at) },
            Extent::None => {
                let tally = Some(self.samples.latest(ENOUGH))
                    .filter(|latest| latest.failed() == 0)
                    .unwrap_or(self.samples.all());
                tally.share(Some(1.0), examined_at.min(self.samples.latest_since(ENOUGH)))
            }
        };
        Share { serves: diagnosis.serves, onset: self.onset.unwrap_or(examined_at), ..share }
    }
}
