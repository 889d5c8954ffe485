//! Keeps the `nodeports` check current, and holds back a failure that is not yet sure.

use std::time::Duration;

use super::Engine;
use super::discovered::family;
use crate::datapath::examine::Subject;
use crate::datapath::judge::{self, Sampled};
use crate::health::catalogue::checks::NO_PERMISSION;
use crate::health::catalogue::datapath::PACKET_DROPPED;
use crate::health::{Observation, Outcome};
use crate::rules::Wiring;

/// Longer than a firewall's reload.
const LASTING: Duration = Duration::from_millis(600);

impl Engine<'_> {
    pub(super) fn settle_nodeports(&mut self) {
        if self.has_ports() {
            self.discovered.nodeports = Some(Observation::absent("`ports` are set"));
            return;
        }
        let sample = self.slots.iter().filter_map(|(subject, slot)| {
            let Subject::Discovered(port) = *subject else { return None };
            let observation = slot.finding.as_ref().map(|finding| &finding.state.observation);
            let ingress = self.is_ingress(port);
            (ingress || self.discovered.sample.contains(&port)).then_some(Sampled { ingress, observation })
        });
        let sample: Vec<_> = sample.collect();
        let view = self.node.view.borrow();
        let wiring = view.proxy(family(&view)).filter(|wiring| *wiring != Wiring::Intact);
        let unreadable = view.surveys().next().is_none();
        drop(view);

        let verdict = match judge::nodeports(&sample, wiring.as_ref()) {
            // Only a later survey can tell that the fault has lasted.
            Some(verdict) if sample.iter().all(|port| port.ingress) && !verdict.passed() && wiring.is_some() => {
                Some(verdict).filter(|_| self.side_jobs.surveyed_since(self.discovered.faulty_since, LASTING))
            }
            Some(verdict) if verdict.outcome == Outcome::Absent && unreadable => Some(Observation::unknown(
                NO_PERMISSION,
                "the rules that hold the NodePorts cannot be read without CAP_NET_ADMIN",
            )),
            verdict => verdict,
        };
        if verdict.as_ref().is_none_or(|verdict| verdict.outcome != Outcome::Absent) {
            // There is something to probe now, even if the verdict on it takes a while.
            self.discovered.nodeports.take_if(|old| old.outcome == Outcome::Absent);
        }
        let Some(verdict) = verdict else { return };
        let blind = self.discovered.sample.is_empty() && matches!(wiring, Some(Wiring::Vanished(_)));
        let worth_a_search = verdict.reason == PACKET_DROPPED || (blind && verdict.outcome == Outcome::Fail);
        self.side_jobs.rearm_scout(!worth_a_search);
        if !(worth_a_search && self.scout(blind)) {
            self.discovered.nodeports = Some(verdict);
        }
    }
}
