//! What follows a probe that was accepted.

use std::time::Duration;

use super::{Exam, Step, Subject};
use crate::datapath::ServerKind;
use crate::datapath::judge::{self, Evidence, Verdict};
use crate::datapath::probe::Door;
use crate::kernel::net::Answer;
use crate::rules::Need;

impl Exam<'_> {
    pub(super) async fn passed(&mut self, door: Option<&Door>) -> Step {
        if self.serving.kind().is_none() && (self.lane.last.is_some() || !self.lane.worked) {
            // Whatever has begun to answer is newer than the last survey.
            self.node.survey(Need::Routine).await;
            self.locate();
            self.read_backends(Duration::ZERO).await;
        }
        (self.lane.last, self.lane.path) = (None, None);
        self.lane.clients = Default::default();
        let outside = door.map(|_| Answer::Accepted);
        let evidence = Evidence { outside, inside: Answer::Accepted, ..self.basics() };
        let verdict = judge::judge(&evidence);
        if !verdict.observation.passed() {
            return Step::Done(verdict);
        }
        self.remember(door.map(Door::as_uplink));
        self.note_routes().await;
        match door.filter(|_| self.matters) {
            Some(door) => Step::Done(self.foresee(door).await.map_or(verdict, Verdict::from)),
            None => Step::Done(verdict),
        }
    }

    /// `outside` tells whether the outside probe arrived as the uplink, if it was what passed.
    pub(super) fn remember(&mut self, outside: Option<bool>) {
        let (port, mut view) = (self.target.port(), self.node.view.borrow_mut());
        // A port that is probed in the other family has not worked at this lane's own address.
        self.lane.worked |= self.aim.family() == self.home.family();
        self.lane.passed_outside = outside.or(self.lane.passed_outside);
        // Discovered NodePorts come and go, and each change of the memory is a write to disk.
        if matches!(self.subject, Subject::Configured(_) | Subject::Discovered(80 | 443)) {
            view.memory.passed_outside.extend(outside.map(|_| port));
            view.memory.served.extend(self.serving.kind().map(|kind| (port, kind)));
        }
        let by_hidden_proxy = self.serving.kind().is_none() && judge::USUAL_NODE_PORTS.contains(&port);
        if self.serving.kind() == Some(ServerKind::Service) || by_hidden_proxy {
            drop(view);
            self.node.prove(|| format!("{} has answered", self.target));
        }
    }
}
