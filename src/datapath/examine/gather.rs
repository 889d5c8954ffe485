//! The evidence about a port that has failed.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::try_join;

use super::{Exam, Stamp};
use crate::datapath::judge::{Backend, Evidence, History, Reach};
use crate::datapath::probe::Door;
use crate::kernel::net::{Answer, sysctl};
use crate::rules::{Hook, Path, Rules};

/// How long a trace that found no rule to blame stands, while reading the rules finds none either.
const BLAMELESS: Duration = Duration::from_secs(30);

impl Exam<'_> {
    /// The evidence that takes no probe.
    pub(super) fn facts(&self) -> Evidence {
        let (view, family) = (self.node.view.borrow(), self.aim.family());
        let uplink = self.node.net.link(self.aim.uplink).ok();
        let unprobed = |pod: &SocketAddr| Backend {
            address: *pod,
            reach: if self.node.net.is_local(pod.ip()) { Reach::Host } else { Reach::Here },
            answer: Answer::Silent,
        };
        Evidence {
            uplink_down: uplink.filter(|link| !(link.up && link.carrier)).map(|link| link.name),
            forwarding_off: sysctl::forwarding_off(family, &self.aim.uplink_name),
            proxy: view.proxy(family),
            portmap: view.survey(family).and_then(|survey| survey.portmap.clone()),
            proxy_dead: view.proxy_dead(),
            ebpf: view.ebpf,
            backends: self.serving.backends().iter().map(unprobed).collect(),
            history: self.history(true),
            ..self.basics()
        }
    }

    pub(super) fn basics(&self) -> Evidence {
        Evidence { target: self.target, serving: self.serving.clone(), ..Evidence::default() }
    }

    pub(super) fn history(&self, as_uplink: bool) -> History {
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

    /// Adds the probe's path and the backends' answers. Returns whether the path is older than the last change.
    pub(super) async fn dig(&mut self, evidence: &mut Evidence, door: Option<&Door>) -> io::Result<bool> {
        let stamp = Stamp::now(self.node);
        let tracing = async {
            let Some(door) = door else { return Ok((Path::default(), true)) };
            self.explain(door).await
        };
        let ((mut path, fresh), backends) = try_join!(tracing, self.probe_backends(self.serving.backends(), door))?;
        let astray = self.matters && evidence.inside == Answer::Accepted && self.went_astray(&path);
        if let Some(door) = door.filter(|door| astray && door.as_uplink() && self.node.may_walk()) {
            let syn = door.syn(door.flow(self.target));
            path.stop = self.node.read(move |rules| rules.detour(syn)).await.or(path.stop);
        }
        if fresh {
            self.lane.path = Some((path.clone(), stamp));
        }
        (evidence.path, evidence.backends) = (path, backends);

        // Session affinity sends every probe to one backend, which the sample may have missed.
        let is_missed = |pod: &SocketAddr| {
            self.serving.backends().contains(pod) && evidence.backends.iter().all(|known| known.address != *pod)
        };
        let missed = evidence.path.backend.filter(is_missed);
        evidence.backends.extend(self.probe_backends(missed.as_slice(), door).await?);
        if evidence.inside != Answer::Accepted {
            evidence.others = self.probe_other_services(&evidence.backends).await?;
        }
        Ok(!fresh)
    }

    /// The probe was sent to none of the port's backends, whatever stopped it then.
    fn went_astray(&self, path: &Path) -> bool {
        let backends = self.serving.backends();
        let got_past = path.stop.as_ref().is_none_or(|stop| stop.hook > Hook::Prerouting);
        got_past && !backends.is_empty() && path.backend.is_none_or(|backend| !backends.contains(&backend))
    }

    /// What stops the probe, and whether that was traced since the last change.
    async fn explain(&self, door: &Door) -> io::Result<(Path, bool)> {
        let known = self.lane.path.as_ref();
        if let Some((path, _)) = known.filter(|(_, stamp)| !stamp.outdated(self.node, Duration::ZERO)) {
            return Ok((path.clone(), true));
        }
        let flow = door.flow(self.target);
        let syn = door.syn(flow);
        let read = || async { if self.node.may_walk() { self.node.walk(syn).await } else { Path::default() } };
        if let Some((path, _)) = known.filter(|(path, stamp)| path.stop.is_none() && stamp.0.elapsed() < BLAMELESS)
            && read().await.stop.is_none()
        {
            return Ok((path.clone(), false));
        }
        if self.matters && self.node.may_trace() {
            let trace = self.node.rules.run(move |rules: &mut Rules| rules.trace(syn)).await;
            let collect = async {
                // The worker is shared, so the wait for the reply is here.
                tokio::time::sleep(Duration::from_millis(40)).await;
                self.node.rules.run(move |rules: &mut Rules| rules.collect(trace, Duration::from_millis(5))).await
            };
            let (sent, path) = tokio::join!(door.probe(flow, Duration::from_millis(80)), collect);
            sent?;
            return Ok((path.unwrap_or_default(), true));
        }
        let read = read().await;
        let is_certain = read.stop.as_ref().is_some_and(|stop| stop.certain);
        Ok((known.filter(|_| !is_certain).map_or(read, |(path, _)| path.clone()), false))
    }
}
