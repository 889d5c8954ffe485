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
use super::finding::Finding;
use super::measurement::Measurement;
use super::pace::Pace;
use super::reviewer::{Difference, Reviewer};
use super::transfer::TransferMonitor;
use crate::datapath::diagnosis::{Case, Diagnosis, Extent};
use crate::datapath::evidence::{Closing, Evidence};
use crate::datapath::snapshot::Injection;
use crate::datapath::target::{Subject, Target};
use crate::datapath::{Memory, Path, PortState, Server};
use crate::health::{Observation, Share};
use crate::rules::ChainStatus;
use crate::time::Uptime;

/// Between the confirmations of a failure that must last for long.
const CONFIRM_EVERY: Duration = Duration::from_millis(500);

/// The parts of a port's state whose change is news for the report.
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
    finding: Finding,
    /// The probes under way were aimed at something that has since changed.
    is_void: bool,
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
            finding: Finding::new(now),
            is_void: false,
        }
    }

    pub fn replan(&mut self, target: Target, plan: Plan, now: Uptime) {
        if std::mem::replace(&mut self.plan, plan).is_thorough != plan.is_thorough {
            self.transfer = TransferMonitor::default();
            self.pace.examine_soon();
        }
        // A port that was probed rarely is not overdue for being probed often now.
        self.finding.renewed_at = self.finding.renewed_at.max(now.saturating_sub(plan.interval));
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

    /// Beyond the handshake, a loss can be measured only while all connections open or dead pods explain the rest.
    fn measures_transfer(&self) -> bool {
        let is_explained = match self.finding.diagnosis.as_ref().map(|diagnosis| diagnosis.extent) {
            Some(Extent::None) => self.measurement.onset.is_none(),
            Some(Extent::Some) => self.measurement.loses_only_dead_backends(),
            Some(Extent::All) | None => false,
        };
        is_explained && self.goes_beyond_handshake()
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
                (self.phase, self.finding.error, context.snapshot_needed) = (Phase::Idle, Some(error), Some(now));
                self.pace.back_off(now);
            }
            Outcome::Probed(burst, clients) => {
                self.finding.renew(now);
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
                self.finding.renew(now);
                context.traces.charge(traces as f64, now);
                let walked = self.reviewer.latest.as_ref().and_then(|review| review.walks.as_ref());
                let walked = walked.map(|walks| walks.by_device.as_ref().unwrap_or(&walks.by_uplink));
                self.transfer.fit(&self.target, &evidence.outside, now);
                let (from_outside, started) = (self.is_from_outside(), self.pace.examined_at);
                self.measurement.examined(*evidence, from_outside, walked, started, now);
                self.pace.pay(probes, self.measurement.onset.is_some(), now);
                if self.measures_transfer() || (self.measurement.onset.is_none() && self.goes_beyond_handshake()) {
                    self.pace.pay(self.transfer.hurry(&self.server), self.measurement.onset.is_some(), now);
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
            self.reviewer.has_one_from(from);
            context.snapshot_needed = context.snapshot_needed.max(Some(from));
        } else if let Phase::Judging(from, _) = self.phase {
            context.snapshot_needed = context.snapshot_needed.max(Some(from));
        }
        let is_failing = self.measurement.onset.is_some()
            || self.finding.diagnosis.as_ref().is_some_and(|it| it.extent != Extent::None);
        self.reviewer.step(&self.target, self.plan, is_failing, context);
        // A rate limit must be known before the first probe.
        if matches!(self.phase, Phase::Idle) && self.reviewer.has_one_from(Uptime::ZERO) {
            wake = self.probe_or_examine(is_failing, context);
        }
        let mut awaits_transfer = false;
        if self.measures_transfer() {
            // A port with dead pods gets more SYNs, which leaves less of its budget.
            let sharers = self.plan.addresses * (1 + u32::from(is_failing));
            let (path, patience) = (self.paths().chosen, self.measurement.patience());
            wake = wake.min(self.transfer.step(path, &self.server, patience, sharers, now, &mut context.jobs));
            awaits_transfer =
                !self.transfer.has_results(self.closes(context.memory) && self.target.is_web(&self.server));
        } else {
            self.transfer.discard_full_size();
        }
        self.finding.complete(awaits_transfer, now);
        wake
    }

    fn probe_or_examine(&mut self, is_failing: bool, context: &mut Context) -> Uptime {
        let (now, plan, limit) = (context.now, self.plan, self.reviewer.inside_pause());
        if self.finding.diagnosis.is_none() {
            self.pace.examine_soon();
        }
        if let Some(count) =
            self.pace.examination(plan, is_failing, self.approach.is_in_doubt(), self.is_sticky(), limit, now)
        {
            self.examine(count, context);
        } else if let Some(count) = self.pace.probe(plan, is_failing, self.server.is_balanced(), limit, now) {
            let goes_on = self.measures_transfer() && self.target.is_web(&self.server);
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

        if self.finding.diagnosis.iter().chain([&diagnosis]).any(|it| !it.observation.passed()) {
            self.finding.troubled_at = Some(now);
        }
        let is_known = diagnosis.observation.passed()
            || self.finding.diagnosis.as_ref().is_some_and(|known| known.is_like(&diagnosis));
        let since = self.measurement.suspect(
            candidate.as_ref().is_some_and(|it| it.is_like(&diagnosis)),
            self.finding.diagnosis.as_ref(),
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
        if diagnosis.observation.passed() && self.finding.diagnosis.as_ref().is_none_or(|old| !old.observation.passed())
        {
            self.pace.probe_now();
        }
        self.measurement.conclude(&diagnosis, is_known, self.pace.examined_at);
        if diagnosis.serves {
            self.has_served = true;
            super::memory::learn(memory, &self.target, &self.server, &self.measurement.evidence);
        }
        (self.finding.diagnosis, self.finding.had_no_server) = (Some(diagnosis), self.server == Server::Nothing);
    }

    pub fn gist(&self, now: Uptime) -> Gist {
        let diagnosis = self.finding.reported();
        Gist {
            serves: diagnosis.is_some_and(|diagnosis| diagnosis.serves),
            has_expired: self.expiry(now).is_some(),
            concluded_at: diagnosis.map(|_| self.measurement.concluded_at()),
            transfer: self.transfer.gist(),
            backends: self.server.backends().to_vec(),
        }
    }

    /// A probe has failed that was expected to pass.
    pub fn is_shaken(&self) -> bool {
        self.measurement.onset.is_some() && self.finding.diagnosis.as_ref().is_some_and(|it| it.observation.passed())
    }

    pub fn fails_transfer(&self) -> bool {
        self.transfer.is_failing()
    }

    pub fn is_excusable(&self) -> bool {
        self.finding.diagnosis.as_ref().is_some_and(|diagnosis| diagnosis.is_excusable)
    }

    /// Where the rules send a packet from outside, on paper.
    pub fn walked_to(&self) -> Option<SocketAddr> {
        self.reviewer.latest.as_ref()?.walks.as_ref()?.by_uplink.backend
    }

    pub fn evidence(&self) -> &Evidence {
        &self.measurement.evidence
    }

    fn expiry(&self, now: Uptime) -> Option<Observation> {
        self.finding.expiry(self.reviewer.inside_pause().unwrap_or_default().max(self.plan.interval), now)
    }

    /// None until there is a first finding.
    pub fn state(&self, memory: &Memory, now: Uptime) -> Option<PortState> {
        let observation = self.expiry(now).or_else(|| self.observation(memory, now))?;
        let is_unexplained = self.server == Server::Nothing && self.finding.had_no_server && observation.passed();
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

    fn observation(&self, memory: &Memory, now: Uptime) -> Option<Observation> {
        let (diagnosis, address) = (self.finding.reported()?, self.target.address);
        if self.measurement.is_disproved(diagnosis) {
            let evidence = format!("real clients complete connections to {address}, though the probe does not");
            return Some(Observation::pass(evidence).with_share(Share::exactly(100, self.pace.examined_at)));
        }
        let mut share = self.measurement.share(diagnosis, &self.server, self.is_sticky());
        let transfer_counts = diagnosis.extent == Extent::None || self.evidence().has_dead_backend();
        share.steady = !(transfer_counts && self.transfer.is_unsettled(self.closes(memory), now));
        // An examination is news only once its full-size probes are back.
        if self.transfer.is_hurried() {
            share.as_of = Uptime::ZERO;
        }
        let transfer = self.transfer.failure(address, &self.server, self.is_pinned()).filter(|_| transfer_counts);
        let mut seen = self.finding.observation(share, transfer, now)?;
        if seen.passed() && !self.closes(memory) && self.transfer.was_ignored() {
            seen.evidence += "; its server has never closed a probe's connection, so it could be hung unnoticed";
        }
        Some(seen)
    }
}
