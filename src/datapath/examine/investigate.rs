//! Confirms a failure, gathers the evidence, and has it judged.

use std::io;
use std::time::Duration;

use tokio::try_join;

use super::{Exam, Last, Stamp, Step};
use crate::datapath::judge::{self, Evidence, History, Serving, Verdict};
use crate::datapath::probe::{Door, Volley};
use crate::health::catalogue::datapath::PORT_ELSEWHERE;
use crate::health::{Observation, Outcome};
use crate::kernel::net::{Answer, sysctl};
use crate::rules::{Need, Path, Rules};

/// A failure must last this long, which a firewall's reload does not.
const OUTLAST: Duration = Duration::from_millis(450);

impl Exam<'_> {
    pub(super) async fn investigate(&mut self, door: Option<&Door>) -> io::Result<Step> {
        let (stamp, repairs) = (Stamp::now(self.node), self.node.outside.repairs());
        if self.has_shifted(repairs) {
            return Ok(Step::Again);
        }
        let watching = self.watch_clients();
        let Some((outside, inside)) = self.try_both(door, self.volley(3)).await? else {
            return self.passed(door).await.map(Step::Done);
        };
        self.lane.clients.adopt(watching).await;

        let (target, was_listed) = (self.target, self.serving != Serving::Nothing);
        self.node.survey(Need::Urgent).await;
        self.locate();
        self.read_backends(Duration::ZERO).await;
        let stale = self.node.view.borrow().survey(self.aim.family()).is_some_and(|survey| survey.stale);
        if self.target != target || (stale && self.serving == Serving::Nothing && !was_listed && self.is_first_look()) {
            return Ok(Step::Again);
        }
        let mut evidence = Evidence { outside, inside, as_uplink: door.is_some_and(Door::as_uplink), ..self.facts() };
        let mut provisional = false;
        if judge::evident_cause(&evidence).is_none() {
            let tracing = async {
                let Some(door) = door else { return Ok(None) };
                self.explain(door).await.map(Some)
            };
            let (traced, backends) = try_join!(tracing, self.probe_backends(door))?;
            evidence.backends = backends;
            if let Some((path, fresh)) = traced {
                provisional = !fresh && self.matters;
                if fresh {
                    self.lane.path = Some((path.clone(), stamp));
                }
                evidence.path = path;
            }
            if inside != Answer::Accepted {
                evidence.others = self.probe_other_services(&evidence.backends).await?;
            }
        }
        if evidence.as_uplink && evidence.path.stop.as_ref().is_some_and(|stop| stop.reverse_path) {
            (self.lane.way.direct, self.lane.path) = (true, None);
            return Ok(Step::Again);
        }
        let clients = self.lane.clients.look(self.node, self.target).await;
        if let Some(door) = self.other_source(&evidence, &clients).await? {
            return self.passed(Some(&door)).await.map(Step::Done);
        }

        // The failure must outlast the evidence, or that may be of a state which has already passed.
        tokio::time::sleep_until(stamp.0 + OUTLAST).await;
        let slow = judge::judge(&evidence).rests_on_silence();
        let last_try = if slow { self.volley(5).patient(600) } else { self.volley(1) };
        match self.try_both_again(door, last_try, inside).await? {
            None => return self.passed(door).await.map(Step::Done),
            Some(again) if (again == Answer::Accepted) != (inside == Answer::Accepted) => return Ok(Step::Again),
            Some(_) if self.has_shifted(repairs) => return Ok(Step::Again),
            Some(_) => {}
        }
        evidence.history = self.history(evidence.as_uplink);
        let mut verdict = judge::judge(&evidence);
        if !verdict.observation.passed() {
            let late = if slow { self.lane.clients.look(self.node, self.target).await } else { Vec::new() };
            let seen = !(clients.is_empty() && late.is_empty());
            evidence.clients = self.lane.clients.outrank(seen, &verdict.observation, inside == Answer::Accepted);
            provisional |= evidence.clients && !self.lane.clients.are_settled(inside == Answer::Accepted);
            verdict = judge::judge(&evidence);
        }
        if !verdict.observation.passed() && inside == Answer::Refused && self.may_move() {
            match self.served_elsewhere().await {
                Some(aim) if !self.home.checked || aim.family() != self.home.family() => {
                    (self.lane.moved, self.lane.last, self.lane.path) = (Some(aim), None, None);
                    return Ok(Step::Again);
                }
                // kube-proxy's settings are the same on every node, so this ejects none.
                Some(aim) if matches!(self.serving, Serving::Service { .. } | Serving::Hidden) => {
                    let text = format!("{} refuses connections, but {} takes them", self.target, aim.address);
                    verdict = Observation::warn(PORT_ELSEWHERE, text).into();
                }
                _ => {}
            }
        }
        Ok(Step::Done(self.conclude(verdict, inside == Answer::Accepted, stamp, provisional)))
    }

    fn conclude(&mut self, verdict: Verdict, worked_inside: bool, stamp: Stamp, provisional: bool) -> Verdict {
        if verdict.observation.passed() {
            self.remember(None);
        }
        let before = self.lane.last.take();
        let repeats = before.as_ref().filter(|last| last.verdict == verdict).map_or(0, |last| last.repeats + 1);
        // A port that was already dead cannot tell a firewall's reload from a fault, so that must be seen twice.
        let worsens = |last: &Last| {
            last.verdict.observation.outcome == Outcome::Warn && verdict.observation.outcome == Outcome::Fail
        };
        let last = match before {
            Some(last) if worsens(&last) && !last.provisional => Last { provisional: true, repeats: 0, ..last },
            _ => Last { verdict, worked_inside, stamp, repeats, provisional },
        };
        self.lane.last.insert(last).verdict.clone()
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

    fn is_first_look(&self) -> bool {
        self.lane.last.is_none() && !self.lane.worked
    }

    /// Whether the aim or the device is no longer what the probes were sent by.
    fn has_shifted(&mut self, repairs: u64) -> bool {
        self.node.reorient();
        let mut aims = super::place::aims_of(self.node, self.subject);
        if let Some(moved) = self.lane.moved.take() {
            self.lane.moved =
                crate::datapath::node::others(&self.node.net).into_iter().find(|aim| aim.address == moved.address);
            aims.retain(|_| self.lane.moved.as_ref() == Some(&moved));
        }
        !aims.contains(&self.home) || self.node.outside.repairs() != repairs
    }

    /// The evidence that takes no probe.
    fn facts(&self) -> Evidence {
        let (view, family) = (self.node.view.borrow(), self.aim.family());
        let uplink = self.node.net.link(self.aim.uplink).ok();
        let backends = self.serving.backends().iter().take(1).filter(|pod| !self.node.net.is_local(pod.ip()));
        let unprobed = |pod: &std::net::SocketAddr| judge::Backend {
            address: *pod,
            reach: judge::Reach::Here,
            answer: Answer::Silent,
        };
        Evidence {
            uplink_down: uplink.filter(|link| !(link.up && link.carrier)).map(|link| link.name),
            forwarding_off: sysctl::forwarding_off(family, &self.aim.uplink_name),
            proxy: view.proxy(family),
            portmap: view.survey(family).and_then(|survey| survey.portmap.clone()),
            proxy_dead: view.proxy_dead(),
            ebpf: view.ebpf,
            backends: backends.map(unprobed).collect(),
            history: self.history(true),
            ..self.basics()
        }
    }

    fn history(&self, as_uplink: bool) -> History {
        let (view, port) = (self.node.view.borrow(), self.target.port());
        let in_earlier_run = as_uplink && view.memory.passed_outside.contains(&port);
        History {
            passed_outside: self.lane.passed_outside.map_or(in_earlier_run, |then| then == as_uplink),
            served_by: view.memory.served.get(&port).copied(),
            proven: view.is_proven(),
            pods_by_default_route: view.memory.pods_by_default_route,
            working_node_ports: view.working_node_ports.clone(),
        }
    }

    /// What stops the probe, and whether that was traced since the last change.
    async fn explain(&self, door: &Door) -> io::Result<(Path, bool)> {
        let known = self.lane.path.as_ref();
        if let Some((path, _)) = known.filter(|(_, stamp)| !stamp.outdated(self.node, Duration::ZERO)) {
            return Ok((path.clone(), true));
        }
        let flow = door.flow(self.target);
        let syn = door.syn(flow);
        // On a busy cluster the rules change all the time. While no rule is to blame, reading them will do.
        let blameless =
            known.is_some_and(|(path, stamp)| path.stop.is_none() && stamp.0.elapsed() < Duration::from_secs(30));
        let walk = || async { self.node.walk(syn).await.unwrap_or_default() };
        if let Some((path, _)) = known.filter(|_| blameless)
            && walk().await.stop.is_none()
        {
            return Ok((path.clone(), false));
        }
        if self.matters && self.node.may_trace() {
            let trace = self.node.rules.run(move |rules: &mut Rules| rules.trace(syn)).await;
            let collect = async {
                // The worker is shared, so wait for the reply here. The probe stays open, or its reset would be traced.
                tokio::time::sleep(Duration::from_millis(40)).await;
                self.node.rules.run(move |rules: &mut Rules| rules.collect(trace, Duration::from_millis(5))).await
            };
            let (sent, path) = tokio::join!(door.probe(flow, Duration::from_millis(80)), collect);
            sent?;
            return Ok((path.unwrap_or_default(), true));
        }
        let read = if self.matters || known.is_none() { walk().await } else { Path::default() };
        let is_certain = read.stop.as_ref().is_some_and(|stop| stop.certain);
        Ok((known.filter(|_| !is_certain).map_or(read, |(path, _)| path.clone()), false))
    }
}
