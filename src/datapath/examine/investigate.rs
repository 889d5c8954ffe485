//! Confirms a failure, has the evidence judged, and decides when to look into it again.

use std::io;
use std::time::Duration;

use super::{Exam, Stamp, Step};
use crate::datapath::judge::{self, Evidence, Serving, Verdict};
use crate::datapath::node;
use crate::datapath::probe::{Door, Volley};
use crate::health::catalogue::datapath::PORT_ELSEWHERE;
use crate::health::{Observation, Outcome};
use crate::kernel::net::Answer;
use crate::rules::Need;

/// A failure must last this long, which a firewall's reload does not.
pub(super) const OUTLAST: Duration = Duration::from_millis(450);

/// How often the cause is sought anew for a dead port that only `status` shows.
const IDLE_INTEREST: Duration = Duration::from_secs(120);

/// The result of the last investigation, while the probe keeps failing.
pub struct Last {
    pub verdict: Verdict,
    pub worked_inside: bool,
    stamp: Stamp,
    /// How many investigations in a row have ended like this, and how many of the latest followed a change.
    repeats: u32,
    churn: u32,
    /// Some evidence was still to come.
    provisional: bool,
    /// One investigation since has found a fault.
    suspect: bool,
}

impl Last {
    fn is_out(&self) -> bool {
        self.verdict.observation.outcome == Outcome::Fail
    }
}

impl Exam<'_> {
    /// A lasting failure is investigated less and less often. A change brings that forward, unless changes never stop.
    pub(super) fn is_due(&self, last: &Last) -> bool {
        let pause = |count: u32| Duration::from_millis(250) * ((1 << count.min(6)) - 1);
        let age = last.stamp.0.elapsed();
        if !self.matters && last.repeats > 0 && !last.suspect {
            return age >= IDLE_INTEREST;
        }
        // A port that only clients can vouch for must not outlive them for long.
        let on_trust = last.verdict.observation.passed() && !last.worked_inside;
        let patience = if last.provisional {
            pause(last.repeats.min(if on_trust { 3 } else { 6 }))
        } else {
            2 * pause(last.repeats + 2)
        };
        let is_fault = |cause: Observation| cause.outcome == Outcome::Fail;
        last.stamp.outdated(self.node, pause(last.churn))
            || age >= patience
            || last.suspect
            || (self.matters
                && self.serving.kind().is_some()
                && !last.is_out()
                && !self.lane.clients.have_been_seen()
                && judge::evident_cause(&self.facts()).is_some_and(is_fault))
    }

    pub(super) async fn investigate(&mut self, door: Option<&Door>) -> io::Result<Step> {
        let (stamp, repairs) = (Stamp::now(self.node), self.node.outside.repairs());
        if self.has_shifted(repairs) {
            return Ok(Step::Again);
        }
        // A look at conntrack is costly, and of no use while the port is known to work.
        let known_good = |last: &Last| last.verdict.observation.passed() && !last.provisional && !last.suspect;
        let watching = self.watch_clients(self.matters && !self.lane.last.as_ref().is_some_and(known_good));
        let Some((outside, inside)) = self.try_both(door, self.volley(3)).await? else {
            return Ok(self.passed(door).await);
        };
        self.lane.clients.adopt(watching).await;
        if !self.resurvey().await {
            return Ok(Step::Again);
        }

        let mut evidence = Evidence { outside, inside, as_uplink: door.is_some_and(Door::as_uplink), ..self.facts() };
        let mut provisional = judge::evident_cause(&evidence).is_none() && self.dig(&mut evidence, door).await?;
        if evidence.as_uplink && evidence.path.stop.as_ref().is_some_and(|stop| stop.reverse_path) {
            (self.lane.way.direct, self.lane.path) = (true, None);
            return Ok(Step::Again);
        }
        let mut clients = self.lane.clients.look(self.node, self.target).await;
        evidence.others_admitted = self.admits_others(&evidence, door).await;

        // The failure must outlast the evidence, or that may be of a state which has already passed.
        tokio::time::sleep_until(stamp.0 + OUTLAST).await;
        let works_inside = inside == Answer::Accepted;
        let slow = judge::judge(&evidence).rests_on_silence();
        let last_try = if slow { self.volley(5).patient(600) } else { self.volley(1) };
        let Some(inside_now) = self.try_both_again(door, last_try, inside).await? else {
            return Ok(self.passed(door).await);
        };
        let inside_changed = (inside_now == Answer::Accepted) != works_inside;
        if (inside_changed && judge::named_cause(&evidence).is_none()) || self.has_shifted(repairs) {
            return Ok(Step::Again);
        }

        evidence.history = self.history(evidence.as_uplink);
        let mut verdict = judge::judge(&evidence);
        if !verdict.observation.passed() {
            if slow {
                clients.extend(self.lane.clients.look(self.node, self.target).await);
            }
            evidence.clients = self.lane.clients.outrank(!clients.is_empty(), &verdict.observation, works_inside);
            verdict = judge::judge(&evidence);
        }
        let unsettled = evidence.clients && !self.lane.clients.are_settled(works_inside);
        provisional = (provisional && self.matters) || unsettled;
        if !verdict.observation.passed() && inside == Answer::Refused && self.may_move() {
            let Step::Done(moved) = self.look_elsewhere(verdict).await else { return Ok(Step::Again) };
            verdict = moved;
        }
        let new =
            Last { verdict, worked_inside: works_inside, stamp, repeats: 0, churn: 0, provisional, suspect: false };
        Ok(self.conclude(new))
    }

    fn conclude(&mut self, mut new: Last) -> Step {
        if let Some(old) = &mut self.lane.last {
            // A probe that failed anyway cannot tell a firewall's reload from a fault, so that must be seen twice.
            if new.is_out() && !old.is_out() && !old.suspect {
                (old.suspect, self.lane.path) = (true, None);
                return Step::Again;
            }
            if new.verdict == old.verdict {
                new.repeats = old.repeats.saturating_add(1).min(6);
                new.churn = if old.stamp.1 == new.stamp.1 { 0 } else { old.churn.saturating_add(1) };
            }
        }
        if new.verdict.observation.passed() {
            self.remember(None);
        }
        Step::Done(self.lane.last.insert(new).verdict.clone())
    }

    /// Reads the rules anew. False: the port is now to be probed elsewhere, or may be too new for a large node's list.
    async fn resurvey(&mut self) -> bool {
        let target = self.target;
        let is_news = self.matters && self.lane.last.as_ref().is_none_or(|last| last.suspect);
        self.node.survey(if is_news { Need::Urgent } else { Need::Routine }).await;
        self.locate();
        self.read_backends(Duration::ZERO).await;
        let stale = self.node.view.borrow().survey(self.aim.family()).is_some_and(|survey| survey.stale);
        let first_look = self.lane.last.is_none() && !self.lane.worked;
        self.target == target && !(stale && first_look && self.serving == Serving::Nothing)
    }

    async fn look_elsewhere(&mut self, verdict: Verdict) -> Step {
        match self.served_elsewhere().await {
            Some(aim) if !self.home.checked || aim.family() != self.home.family() => {
                (self.lane.moved, self.lane.last, self.lane.path) = (Some(aim), None, None);
                Step::Again
            }
            // kube-proxy's settings are the same on every node, so this ejects none.
            Some(aim) if matches!(self.serving, Serving::Service { .. } | Serving::Hidden) => {
                let text = format!("{} refuses connections, but {} takes them", self.target, aim.address);
                Step::Done(Observation::warn(PORT_ELSEWHERE, text).into())
            }
            _ => Step::Done(verdict),
        }
    }

    /// Each probe picks a backend at random, so a Service with several needs more to be sure that all are dead.
    pub(super) fn volley(&self, waves: u32) -> Volley {
        let several = self.serving.backends().len() > 1 || self.serving == Serving::Hidden;
        Volley::of(waves, if several { 6 } else { 2 })
    }

    /// The answers from outside and from inside, or None if the deciding probe was accepted.
    async fn try_both(&self, door: Option<&Door>, volley: Volley) -> io::Result<Option<(Option<Answer>, Answer)>> {
        let mut inside = std::pin::pin!(self.probe(None, volley));
        if door.is_none() {
            return Ok(Some((None, inside.await?)).filter(|(_, inside)| *inside != Answer::Accepted));
        }
        let mut outside = std::pin::pin!(self.probe(door, volley));
        let (outside, inside) = tokio::select! {
            inside = &mut inside => (outside.await?, inside?),
            outside = &mut outside => match outside? {
                Answer::Accepted => return Ok(None),
                outside => (outside, inside.await?),
            },
        };
        Ok((outside != Answer::Accepted).then_some((Some(outside), inside)))
    }

    /// The answer from inside. One that worked before gets more tries, so that a lost packet does not undo it.
    async fn try_both_again(&self, door: Option<&Door>, volley: Volley, before: Answer) -> io::Result<Option<Answer>> {
        match self.try_both(door, volley).await? {
            Some((_, now)) if before == Answer::Accepted && now != before => {
                self.probe(None, self.volley(3)).await.map(Some)
            }
            answers => Ok(answers.map(|(_, inside)| inside)),
        }
    }

    /// Whether the aim or the device is no longer what the probes were sent by.
    fn has_shifted(&mut self, repairs: u64) -> bool {
        self.node.reorient();
        let mut aims = super::place::aims_of(self.node, self.subject);
        if let Some(moved) = self.lane.moved.take() {
            self.lane.moved = node::others(&self.node.net).into_iter().find(|aim| aim.address == moved.address);
            aims.retain(|_| self.lane.moved.as_ref() == Some(&moved));
        }
        !aims.contains(&self.home) || self.node.outside.repairs() != repairs
    }
}
