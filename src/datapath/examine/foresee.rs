//! Replies to a probe never leave by the uplink, and some probes cannot arrive on it. What applies there is read.

use std::time::Duration;

use tokio::time::sleep;

use super::investigate::OUTLAST;
use super::{Exam, Stamp};
use crate::datapath::judge::{self, Evidence};
use crate::datapath::probe::Door;
use crate::health::Observation;
use crate::rules::{Path, Stop, Syn};

/// Handshakes that were under way when the fault came are over by then.
const UNDER_WAY: Duration = Duration::from_millis(150);
/// A legacy policy changes unannounced, and a large node's rules may have been read from an old copy.
const SHELF_LIFE: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Foresight {
    fault: Option<Observation>,
    read: Option<Stamp>,
    /// A fault through which real clients have connected.
    misread: Option<Observation>,
}

impl Exam<'_> {
    pub(super) async fn foresee(&mut self, door: &Door) -> Option<Observation> {
        let before = self.lane.foresight.fault.clone();
        let current = self
            .lane
            .foresight
            .read
            .is_some_and(|stamp| !stamp.outdated(self.node, Duration::ZERO) && stamp.0.elapsed() < SHELF_LIFE);
        let affordable =
            if door.as_uplink() && before.is_none() { self.node.may_stroll() } else { self.node.may_walk() };
        if current || !affordable {
            return before;
        }
        self.lane.foresight.read = Some(Stamp::now(self.node));
        let mut fault = self.overlooked(door).await;
        if fault.is_some() && before.is_none() {
            self.node.alarm.notify_one();
            sleep(UNDER_WAY).await;
            let watching = self.watch_clients(true);
            self.lane.clients.adopt(watching).await;
            sleep(OUTLAST).await;
            fault = self.overlooked(door).await;
            if fault.is_some() && !self.lane.clients.look(self.node, self.target).await.is_empty() {
                self.lane.foresight.misread = fault.take();
            }
        }
        self.lane.foresight.fault.clone_from(&fault);
        fault
    }

    async fn overlooked(&self, door: &Door) -> Option<Observation> {
        self.serving.kind()?;
        let probe = door.syn(door.flow(self.target));
        let stop = match self.on_the_way_in(probe).await {
            None => self.on_the_way_out(probe, door.link()).await,
            stop => stop,
        };
        if stop.is_none() && door.as_uplink() {
            return None;
        }
        let fault = judge::overlooked(&Evidence { path: Path { stop, ..Path::default() }, ..self.facts() });
        fault.filter(|fault| self.lane.foresight.misread.as_ref() != Some(fault))
    }

    /// A reading that also stops the probe, which we saw pass, is wrong.
    async fn on_the_way_in(&self, probe: Syn) -> Option<Stop> {
        if probe.interface == probe.uplink {
            return None;
        }
        let stop = self.node.walk(Syn { interface: probe.uplink, ..probe }).await.stop?;
        self.node.walk(probe).await.stop.is_none().then_some(stop)
    }

    /// One backend whose replies get out is enough.
    async fn on_the_way_out(&self, probe: Syn, own_link: u32) -> Option<Stop> {
        let listener = [self.target].into_iter().filter(|_| self.serving == judge::Serving::Listener);
        let mut found = None;
        for server in self.serving.backends().iter().copied().chain(listener) {
            let by = |link| self.node.read(move |rules| rules.walk_reply(probe, server, link));
            found = Some(by(probe.uplink).await?);
            if by(own_link).await.is_some() {
                return None;
            }
        }
        found
    }
}
