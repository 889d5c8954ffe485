//! What happened, by the clock, over restarts and reboots.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::health::State;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    #[default]
    Verdict,
    Check,
    /// `drain`, `undrain`, and what the Node object orders.
    Drain,
    /// `mute` and `forget`.
    Command,
    Reload,
    Start,
}

impl Kind {
    /// Each kind has its own limit, so that a flapping warning cannot push out last night's outage.
    fn limit(self) -> usize {
        match self {
            Self::Verdict => 512,
            Self::Check => 256,
            _ => 64,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Event {
    pub at: Timestamp,
    pub boot: String,
    /// Since the start of the boot. Durations come from this, so that a stepped clock does not change them.
    pub after_seconds: f64,
    pub kind: Kind,
    /// The verdict at that moment.
    pub ready: bool,
    pub check: Option<String>,
    /// For a check, the state that it entered.
    pub state: Option<State>,
    /// Text, so that a code that a later release drops can still be read.
    pub reason: String,
    pub evidence: String,
}

/// JSON has no NaN. With this, two copies of the log compare their shared events by address.
impl Eq for Event {}

/// The events of one kind that had to make room, and the time of the newest of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dropped {
    pub count: u64,
    pub until: Timestamp,
}

/// A time out of service that is over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outage {
    pub at: Timestamp,
    pub seconds: f64,
    pub check: Option<String>,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Events {
    /// Oldest first. They are shared, because the state is copied for each write.
    list: Vec<Arc<Event>>,
    pub dropped: BTreeMap<Kind, Dropped>,
}

impl Events {
    pub fn push(&mut self, event: Event) {
        let mut same_kind = self.list.iter().enumerate().filter(|(_, old)| old.kind == event.kind);
        if let Some((oldest, _)) = same_kind.next().filter(|_| same_kind.count() + 1 >= event.kind.limit()) {
            let dropped = self.dropped.entry(event.kind).or_default();
            *dropped = Dropped { count: dropped.count.saturating_add(1), until: self.list.remove(oldest).at };
        }
        self.list.push(event.into());
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Event> {
        self.list.iter().map(Arc::as_ref)
    }

    /// The changes of the verdict in one boot.
    pub fn verdicts(&self, boot: &str) -> impl DoubleEndedIterator<Item = &Event> {
        self.iter().filter(move |it| it.kind == Kind::Verdict && it.boot == boot)
    }

    pub fn latest_of_check(&self, boot: &str, name: &str) -> Option<&Event> {
        self.iter().rfind(|it| it.kind == Kind::Check && it.boot == boot && it.check.as_deref() == Some(name))
    }

    /// The event that ended the state which this one began, if that was in the same boot.
    pub fn successor(&self, index: usize) -> Option<&Event> {
        let mut from_here = self.iter().skip(index);
        let event = from_here.next()?;
        let same_subject = |it: &Event| it.kind == event.kind && (it.kind == Kind::Verdict || it.check == event.check);
        from_here.take_while(|it| it.boot == event.boot).find(|it| same_subject(it))
    }

    /// Each time that a ready node went out and came back, oldest first, under the first cause that is not `ignored`.
    pub fn outages(&self, ignored: &str) -> Vec<Outage> {
        let verdicts = Vec::from_iter(self.iter().filter(|it| it.kind == Kind::Verdict));
        let runs = Vec::from_iter(verdicts.split_inclusive(|it| it.ready));
        let outage = |[before, run]: &[&[&Event]; 2]| {
            // A node that went down with no warning was out for an unknown time, of which its next boot is the least part.
            let first = run.first().filter(|first| before.last().is_some_and(|ready| ready.boot == first.boot))?;
            let back = run.last().filter(|it| it.ready)?;
            let cause = run.iter().find(|it| !it.ready && it.reason != ignored)?;
            let seconds = match first.boot == back.boot {
                true => back.after_seconds - first.after_seconds,
                false => back.at.duration_since(first.at).as_secs_f64(),
            };
            Some(Outage { at: first.at, seconds, check: cause.check.clone(), reason: cause.reason.clone() })
        };
        runs.array_windows().filter_map(outage).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(kind: Kind, second: u32, reason: &str) -> Event {
        let (at, after_seconds) = (Timestamp::from_second(second.into()).unwrap(), second.into());
        Event { at, after_seconds, kind, ready: reason == "ok", reason: reason.into(), ..Event::default() }
    }

    #[test]
    fn a_flapping_check_pushes_out_only_its_own_kind_and_the_loss_is_counted() {
        let mut events = Events::default();
        events.push(event(Kind::Verdict, 0, "forwarding-off"));
        (1..=1000).for_each(|second| events.push(event(Kind::Check, second, "timeout")));
        assert_eq!((events.iter().count(), events.verdicts("").count()), (257, 1));
        let dropped = Dropped { count: 744, until: Timestamp::from_second(744).unwrap() };
        assert_eq!(events.dropped, [(Kind::Check, dropped)].into());
    }

    #[test]
    fn an_outage_runs_from_ready_to_ready_whatever_its_causes() {
        let mut events = Events::default();
        let story = ["kubelet-down", "ok", "starting", "ok", "starting", "refused", "drained", "ok", "timeout"];
        story.iter().zip(0..).for_each(|(reason, second)| events.push(event(Kind::Verdict, second, reason)));
        let outages = Vec::from_iter(events.outages("starting").into_iter().map(|it| (it.reason, it.seconds)));
        assert_eq!(outages, [("refused".into(), 3.0)]);
    }
}
