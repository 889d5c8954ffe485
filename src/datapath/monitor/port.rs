//! One port at one address: a probe a second while it works, and an examination when it does not.
//!
//! ```text
//! Idle ─▶ Probing ─▶ Idle                                         the probe gives what was expected
//! Idle ─▶ Examining ─▶ Judging ─▶ Idle                            the port is sound, or fails as before
//! Idle ─▶ Examining ─▶ Judging ─▶ Waiting ─▶ Confirming ─▶ Judging ─▶ Idle      a new failure
//! ```

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::approach::{Approach, Paths};
use super::context::{Context, Plan};
use super::event::{Examination, Job, Outcome};
use super::measurement::Measurement;
use super::pace::Pace;
use super::reviewer::{Difference, Reviewer};
use super::transfer::TransferMonitor;
use crate::datapath::diagnosis::{Case, Diagnosis, Extent};
use crate::datapath::evidence::{Closing, Evidence};
use crate::datapath::snapshot::Injection;
use crate::datapath::target::{Subject, Target};
use crate::datapath::{Memory, Path, PortState, Server};
use crate::health::catalogue::checks::{PROBE_ERROR, STALLED};
use crate::health::{Observation, Share};
use crate::rules::ChainStatus;
use crate::time::Uptime;

/// Between the confirmations of a failure that must last for long.
const CONFIRM_EVERY: Duration = Duration::from_millis(500);
/// A finding that has not been renewed for this long, beyond its port's interval, no longer counts.
const LIFETIME: Duration = Duration::from_secs(5);
/// A repair reaches all nodes within this time, and they have seen it.
const CONVALESCENCE: Duration = Duration::from_secs(3);
/// The first finding waits this long at most for the probes that go beyond the handshake.
const FIRST_TRANSFER: Duration = Duration::from_secs(7);

#[derive(PartialEq, Eq)]
pub struct Gist {
    pub serves: bool,
    has_expired: bool,
    concluded_at: Option<Uptime>,
    transfer: [bool; 3],
    backends: Vec<SocketAddr>,
}

enum Phase {
    Idle,
    Probing,
    Examining,
    /// For a snapshot and a review from that time on, which must not be older than the failure that they explain.
    Judging(Uptime, Option<Diagnosis>),
    Waiting(Uptime, Diagnosis),
    Confirming(Diagnosis),
}

pub struct PortMonitor {
    pub target: Arc<Target>,
    pub plan: Plan,
    /// Another address of the node, at which the port was found to be served.
    pub moved: Option<IpAddr>,
    /// It has worked at this address since this process started.
    pub has_served: bool,
    /// With the backends of the latest review.
    server: Server,
    phase: Phase,
    pace: Pace,
    reviewer: Reviewer,
    measurement: Measurement,
    transfer: TransferMonitor,
    approach: Approach,
    /// Confirmed.
    diagnosis: Option<Diagnosis>,
    has_finding: bool,
    /// When a failure, confirmed or not, was last judged or found to be over.
    troubled_at: Option<Uptime>,
    /// The probes under way were aimed at something that has since changed.
    is_void: bool,
    created_at: Uptime,
    renewed_at: Uptime,
    error: Option<String>,
}

impl PortMonitor {
    pub fn new(target: Target, plan: Plan, now: Uptime) -> Self {
        Self {
            server: target.server.clone(),
            target: Arc::new(target),
            plan,
            moved: None,
            has_served: false,
            phase: Phase::Idle,
            pace: Pace::default(),
            reviewer: Reviewer::default(),
            measurement: Measurement::default(),
            transfer: TransferMonitor::default(),
            approach: Approach::default(),
            diagnosis: None,
            has_finding: false,
            troubled_at: None,
            is_void: false,
            created_at: now,
            renewed_at: now,
            error: None,
        }
    }

    pub fn replan(&mut self, target: Target, plan: Plan, now: Uptime) {
        if std::mem::replace(&mut self.plan, plan).is_thorough != plan.is_thorough {
            self.transfer = TransferMonitor::default();
            self.pace.examine_soon();
        }
        // A port that was probed rarely is not overdue for being probed often now.
        self.renewed_at = self.renewed_at.max(now.saturating_sub(plan.interval));
        if *self.target == target {
            return;
        }
        let old = std::mem::replace(&mut self.target, Arc::new(target));
        let new = self.target.clone();
        if (old.address, &old.interface.injection) != (new.address, &new.interface.injection) {
            self.is_void = matches!(self.phase, Phase::Probing | Phase::Examining | Phase::Confirming(_));
            self.transfer = TransferMonitor::default();
            self.restart(now);
        }
        let facts = |it: &Target| {
            (it.server.clone(), it.endpoints(), it.proxy.clone(), it.portmap.clone(), it.interface.clone())
        };
        if facts(&old) != facts(&new) || old.address != new.address {
            self.pace.examine_soon();
            self.measurement.retrace();
            self.reviewer.has_one_from(now);
        }
        self.reviewer.changed();
        self.update_server();
    }

    fn restart(&mut self, now: Uptime) {
        self.measurement.restart(now);
        self.pace.examine_soon();
    }

    /// Rules, links or routes have changed.
    pub fn changed(&mut self) {
        self.reviewer.changed();
        self.measurement.changed();
        self.pace.changed(self.plan);
    }

    /// The verdict on another port has been shaken, so this one's last result no longer speaks for the node.
    pub fn probe_now(&mut self) {
        self.pace.probe_now();
    }

    /// Asks for an examination from that time on, and returns whether there has been one.
    pub fn examine_from(&mut self, time: Uptime) -> bool {
        if self.pace.examined_at < time {
            self.pace.examine_soon();
        }
        self.pace.examined_at >= time && matches!(self.phase, Phase::Idle | Phase::Probing)
    }

    pub fn review_from(&mut self, time: Uptime) {
        self.reviewer.has_one_from(time);
    }

    fn update_server(&mut self) {
        self.server = self.target.server.clone();
        if let (Server::Service { local, backends, .. }, Some(review)) = (&mut self.server, &self.reviewer.latest) {
            *local |= review.backends.local;
            backends.clone_from(&review.backends.addresses);
        }
    }

    fn paths(&self) -> Paths {
        self.approach.paths(&self.target, &self.server, &self.reviewer)
    }

    fn is_from_outside(&self) -> bool {
        matches!(self.paths().chosen, Path::Outside(..))
    }

    fn is_sticky(&self) -> bool {
        self.reviewer.latest.as_ref().is_some_and(|review| review.backends.sticky)
    }

    fn is_pinned(&self) -> bool {
        self.is_sticky() && self.server.is_balanced() && !self.server.is_local()
    }

    fn closes(&self, memory: &Memory) -> bool {
        self.goes_beyond_handshake() && memory.closes.contains(&self.target.address.port())
    }

    fn goes_beyond_handshake(&self) -> bool {
        self.plan.is_thorough && self.reviewer.inside_pause().is_none()
    }

    pub fn take(&mut self, outcome: Outcome, context: &mut Context) {
        let now = context.now;
        match outcome {
            Outcome::Reviewed(review, cost) => {
                context.walks.charge(cost.as_secs_f64(), now);
                match self.reviewer.take(*review) {
                    Difference::Path => {
                        self.measurement.retrace();
                        self.pace.examine_soon();
                    }
                    Difference::Backends => self.pace.changed(self.plan),
                    Difference::None => {}
                }
                self.update_server();
            }
            Outcome::HalfClosed(number, closing) => {
                context.memory.closes.extend((closing == Some(Closing::Closed)).then(|| self.target.address.port()));
                self.transfer.half_closed(number, closing, self.closes(context.memory), &self.server, now);
            }
            Outcome::SentFullSize(number, answered) => {
                self.transfer.sent_full_size(number, answered, &self.server, now)
            }
            _ if std::mem::take(&mut self.is_void) => self.phase = Phase::Idle,
            Outcome::Failed(error) => {
                (self.phase, self.error, context.snapshot_needed) = (Phase::Idle, Some(error), Some(now));
                self.pace.back_off(now);
            }
            Outcome::Probed(burst, clients) => {
                (self.renewed_at, self.error) = (now, None);
                self.transfer.fit(&self.target, &burst, now);
                let is_confirming = matches!(self.phase, Phase::Confirming(_));
                let is_expected = self.measurement.probed(&burst, clients, is_confirming, self.pace.probed_at);
                self.phase = match std::mem::replace(&mut self.phase, Phase::Idle) {
                    Phase::Confirming(candidate) if is_expected => Phase::Judging(self.pace.probed_at, Some(candidate)),
                    _ => Phase::Idle,
                };
                if !is_expected {
                    self.pace.examine_soon();
                }
            }
            Outcome::Examined(evidence, probes, traces) => {
                (self.renewed_at, self.error) = (now, None);
                context.traces.charge(traces as f64, now);
                let walked = self.reviewer.latest.as_ref().and_then(|review| review.walks.as_ref());
                let walked = walked.map(|walks| walks.by_device.as_ref().unwrap_or(&walks.by_uplink));
                self.transfer.fit(&self.target, &evidence.outside, now);
                let (from_outside, started) = (self.is_from_outside(), self.pace.examined_at);
                self.measurement.examined(*evidence, from_outside, walked, started, now);
                self.pace.pay(probes, self.measurement.onset.is_some(), now);
                if self.measurement.onset.is_none() && self.goes_beyond_handshake() {
                    self.pace.pay(self.transfer.hurry(&self.server), false, now);
                }
                // A server may have started since the last snapshot.
                let is_unexplained = self.server == Server::Nothing
                    && (self.evidence().outside.any_accepted() || self.evidence().inside.any_accepted());
                let from = if is_unexplained { started } else { self.measurement.onset.unwrap_or_default() };
                self.phase = Phase::Judging(from, None);
            }
        }
    }

    /// Does what is due, and returns when to be called again at the latest.
    pub fn step(&mut self, context: &mut Context) -> Uptime {
        let now = context.now;
        let mut wake = match std::mem::replace(&mut self.phase, Phase::Idle) {
            // What was gathered is of a state that has passed.
            Phase::Judging(..) | Phase::Waiting(..) if self.pace.is_examination_due() => Uptime::MAX,
            Phase::Judging(from, candidate) if self.reviewer.has_one_from(from) & (context.snapshot_as_of >= from) => {
                self.judge(candidate, context)
            }
            Phase::Waiting(until, candidate) if now >= until => self.confirm(candidate, context),
            phase => {
                self.phase = phase;
                if let Phase::Waiting(until, _) = self.phase { until } else { Uptime::MAX }
            }
        };
        if let Some(onset) = self.measurement.onset {
            let from = if let Phase::Judging(from, _) = self.phase { from } else { onset };
            self.transfer.discard_full_size();
            self.reviewer.has_one_from(from);
            context.snapshot_needed = context.snapshot_needed.max(Some(from));
        } else if let Phase::Judging(from, _) = self.phase {
            context.snapshot_needed = context.snapshot_needed.max(Some(from));
        }
        let is_failing =
            self.measurement.onset.is_some() || self.diagnosis.as_ref().is_some_and(|it| it.extent != Extent::None);
        self.reviewer.step(&self.target, self.plan, is_failing, context);
        // A rate limit must be known before the first probe.
        if matches!(self.phase, Phase::Idle) && self.reviewer.has_one_from(Uptime::ZERO) {
            wake = self.probe_or_examine(is_failing, context);
        }
        if !is_failing && self.diagnosis.is_some() && self.goes_beyond_handshake() {
            wake = wake.min(self.transfer.step(
                self.paths().chosen,
                &self.server,
                self.plan.addresses,
                now,
                &mut context.jobs,
            ));
        }
        // After a restart, a hung server must not pass for sound while the first exchange is still open.
        let closes = self.closes(context.memory) && self.target.is_web(&self.server);
        self.has_finding |= self.diagnosis.is_some()
            && (is_failing || self.transfer.has_results(closes) || now > self.created_at + FIRST_TRANSFER);
        wake
    }

    fn probe_or_examine(&mut self, is_failing: bool, context: &mut Context) -> Uptime {
        let (now, plan, limit) = (context.now, self.plan, self.reviewer.inside_pause());
        if self.diagnosis.is_none() {
            self.pace.examine_soon();
        }
        if let Some(count) =
            self.pace.examination(plan, is_failing, self.approach.is_in_doubt(), self.is_sticky(), limit, now)
        {
            self.examine(count, context);
        } else if let Some(count) = self.pace.probe(plan, is_failing, self.server.is_balanced(), limit, now) {
            let goes_on = !is_failing && self.goes_beyond_handshake() && self.target.is_web(&self.server);
            let half_close = goes_on.then(|| self.transfer.exchange(self.closes(context.memory), now)).flatten();
            context.jobs.push(Job::Probe {
                path: self.paths().chosen,
                count,
                patience: self.measurement.patience(),
                half_close,
                clients: false,
            });
            self.phase = Phase::Probing;
        } else {
            return self.pace.next_probe(plan, limit);
        }
        Uptime::MAX
    }

    fn examine(&mut self, count: usize, context: &mut Context) {
        let (now, inside_decides) = (context.now, !self.is_from_outside());
        let may_trace = self.plan.explains && self.measurement.needs_trace(now) && context.traces.available(now) >= 1.0;
        let has_fixed_address =
            self.target.subject.address().is_some() || matches!(self.target.subject, Subject::Own(_));
        let few = count.min(3);
        context.jobs.push(Job::Examine(Box::new(Examination {
            server: self.server.clone(),
            outside: self.paths().outside.map(|path| (path, if inside_decides { few } else { count })),
            inside: (self.paths().inside.map_or(Path::Nowhere, Path::Inside), if inside_decides { count } else { few }),
            inside_decides,
            patience: self.measurement.patience(),
            backends: self.plan.is_thorough,
            traces: if may_trace { if self.server.is_balanced() { 4 } else { 2 } } else { 0 },
            clients: self.plan.explains,
            elsewhere: !has_fixed_address
                && self.target.proxy.as_ref().is_none_or(|chain_status| *chain_status == ChainStatus::Intact),
            nodes: context.memory.nodes.clone(),
        })));
        self.measurement.begin_examination();
        self.phase = Phase::Examining;
    }

    fn confirm(&mut self, candidate: Diagnosis, context: &mut Context) -> Uptime {
        let limit = self.reviewer.inside_pause();
        let count = limit.map_or(self.measurement.confirmations(self.plan, self.server.is_balanced()), |_| 1);
        self.pace.confirm(count, context.now);
        // Where no cause was seen, the answers may only be slow.
        let patience =
            if candidate.observation.proven { self.measurement.patience() } else { Measurement::LONGEST_PATIENCE };
        let clients = self.plan.explains && candidate.yields_to_clients;
        context.jobs.push(Job::Probe { path: self.paths().chosen, count, patience, half_close: None, clients });
        self.phase = Phase::Confirming(candidate);
        Uptime::MAX
    }

    fn judge(&mut self, candidate: Option<Diagnosis>, context: &mut Context) -> Uptime {
        let (now, Some(review)) = (context.now, &self.reviewer.latest) else { return Uptime::MAX };
        let case = Case {
            target: &self.target,
            server: &self.server,
            review,
            evidence: &self.measurement.evidence,
            from_outside: self.is_from_outside(),
            by_uplink: matches!(self.paths().chosen, Path::Outside(Injection { redirect: Some(_), .. }, _)),
            extent: self.measurement.extent(),
            memory: context.memory,
            node_is_proven: context.node_is_proven,
            proxy_is_running: context.proxy_is_running,
        };
        let (doubt, diagnosis, evidence) = (case.doubt(), case.diagnose(), case.evidence);
        let home = &self.target.interface;
        let moved = evidence.elsewhere.filter(|to| !home.is_checked || to.is_ipv4() != home.address.is_ipv4());
        if moved.is_some() && moved != self.moved {
            (self.moved, context.snapshot_needed) = (moved, Some(now));
            self.pace.back_off(now);
            return Uptime::MAX;
        }
        if self.approach.reconsider(doubt) {
            self.restart(now);
            return Uptime::MAX;
        }

        if self.diagnosis.iter().chain([&diagnosis]).any(|it| !it.observation.passed()) {
            self.troubled_at = Some(now);
        }
        let is_known =
            diagnosis.observation.passed() || self.diagnosis.as_ref().is_some_and(|known| known.is_like(&diagnosis));
        let since = self.measurement.suspect(
            candidate.as_ref().is_some_and(|it| it.is_like(&diagnosis)),
            self.diagnosis.as_ref(),
            self.pace.examined_at,
        );
        let lasts_until = since + diagnosis.must_last;
        if is_known || (candidate.is_some_and(|it| it.is_like(&diagnosis)) && self.pace.probed_at >= lasts_until) {
            self.conclude(diagnosis, is_known, context.memory);
            return Uptime::MAX;
        }
        let until = self.reviewer.inside_pause().map_or(lasts_until.min(now + CONFIRM_EVERY), |pause| now + pause);
        self.phase = Phase::Waiting(until, diagnosis);
        until
    }

    fn conclude(&mut self, diagnosis: Diagnosis, is_known: bool, memory: &mut Memory) {
        if diagnosis.observation.passed() && self.diagnosis.as_ref().is_none_or(|old| !old.observation.passed()) {
            self.pace.probe_now();
        }
        self.measurement.conclude(&diagnosis, is_known, self.pace.examined_at);
        if diagnosis.serves {
            self.has_served = true;
            super::memory::learn(memory, &self.target, &self.server, &self.measurement.evidence);
        }
        self.diagnosis = Some(diagnosis);
    }

    /// It differs whenever there is news for the report.
    pub fn gist(&self, now: Uptime) -> Gist {
        let diagnosis = self.diagnosis.as_ref().filter(|_| self.has_finding);
        Gist {
            serves: diagnosis.is_some_and(|diagnosis| diagnosis.serves),
            has_expired: self.has_expired(now),
            concluded_at: diagnosis.map(|_| self.measurement.concluded_at()),
            transfer: self.transfer.gist(),
            backends: self.server.backends().to_vec(),
        }
    }

    /// A probe has failed that was expected to pass.
    pub fn is_shaken(&self) -> bool {
        self.measurement.onset.is_some() && self.diagnosis.as_ref().is_some_and(|it| it.observation.passed())
    }

    pub fn is_excusable(&self) -> bool {
        self.diagnosis.as_ref().is_some_and(|diagnosis| diagnosis.is_excusable)
    }

    /// Where the rules send a packet from outside, on paper.
    pub fn walked_to(&self) -> Option<SocketAddr> {
        self.reviewer.latest.as_ref()?.walks.as_ref()?.by_uplink.backend
    }

    pub fn evidence(&self) -> &Evidence {
        &self.measurement.evidence
    }

    fn has_expired(&self, now: Uptime) -> bool {
        now > self.renewed_at + LIFETIME + 2 * self.reviewer.inside_pause().unwrap_or_default().max(self.plan.interval)
    }

    /// None until there is a first finding.
    pub fn state(&self, memory: &Memory, now: Uptime) -> Option<PortState> {
        let observation = match (&self.diagnosis, &self.error) {
            (_, Some(error)) if self.has_expired(now) => {
                Observation::unknown(PROBE_ERROR, format!("cannot probe: {error}"))
            }
            _ if self.has_expired(now) => Observation::unknown(STALLED, "the port has not been probed for too long"),
            (diagnosis, _) => self.finding(diagnosis.as_ref().filter(|_| self.has_finding)?, memory, now),
        };
        let is_unexplained = self.server == Server::Nothing && observation.passed();
        Some(PortState {
            server: if is_unexplained { Server::Unknown } else { self.server.clone() },
            latency: self.measurement.latency.filter(|_| observation.share.is_some_and(|share| share.serves)),
            observation,
            path: self.paths().chosen,
            inside: self.paths().inside,
            is_pinned: self.is_pinned(),
            fallback: self.approach.fallback(&self.target, &self.reviewer),
        })
    }

    fn finding(&self, diagnosis: &Diagnosis, memory: &Memory, now: Uptime) -> Observation {
        if self.measurement.is_disproved(diagnosis) {
            let seen = Observation::pass(format!(
                "real clients complete connections to {}, though the probe does not",
                self.target.address
            ));
            return seen.with_share(Share::exactly(100, self.pace.examined_at));
        }
        let is_sound = diagnosis.observation.passed();
        if let Some(failure) = self
            .transfer
            .failure(self.target.address, &self.server, self.is_pinned())
            .filter(|_| is_sound && self.plan.is_thorough)
        {
            return failure;
        }
        let share = self.measurement.share(diagnosis, &self.server, self.is_sticky());
        let steady = !(is_sound && self.transfer.is_unsettled(self.closes(memory), now));
        // An examination is news only once its full-size probes are back.
        let as_of = if is_sound && self.transfer.is_hurried() { Uptime::ZERO } else { share.as_of };
        // No node should leave for one that has only got the repair a moment sooner.
        let low = if is_sound && self.troubled_at.is_some_and(|at| now < at + CONVALESCENCE) { 0 } else { share.low };
        diagnosis.observation.clone().with_share(Share { low, steady, as_of, ..share })
    }
}
