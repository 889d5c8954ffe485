//! The drains that operators and hooks have ordered. The node is out until the last of them ends.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Expiry;
use crate::time::{Uptime, human};

/// It ends at its expiry or, with `until_reboot`, at the next boot, whichever comes first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drain {
    pub reason: Option<String>,
    pub since: Timestamp,
    pub expiry: Option<Expiry>,
    pub until_reboot: bool,
}

impl Drain {
    fn end(&self) -> Uptime {
        self.expiry.map_or(Uptime::MAX, |expiry| expiry.uptime)
    }

    /// It lasts at least as long as `other`, whenever the node reboots.
    fn covers(&self, other: &Self) -> bool {
        self.end() >= other.end() && (other.until_reboot || !self.until_reboot)
    }

    fn describe(&self, now: Uptime) -> String {
        let end = match (self.expiry.map(|expiry| human(expiry.remaining(now))), self.until_reboot) {
            (Some(left), false) => format!("for {left}"),
            (Some(left), true) => format!("for {left} or until the next boot"),
            (None, true) => "until the next boot".into(),
            (None, false) => "until `nodegate undrain`".into(),
        };
        end + &self.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default()
    }
}

/// A drain that another covers is dropped. That leaves two at most: the one that lasts longest if the node stays up,
/// and, if a reboot would end that one, a shorter one that a reboot does not end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Drains {
    #[serde(rename = "drain")]
    longest: Option<Drain>,
    #[serde(rename = "drain_over_reboot")]
    over_reboot: Option<Drain>,
}

impl Drains {
    pub fn longest(&self) -> Option<&Drain> {
        self.longest.as_ref()
    }

    /// Returns whether it adds anything to the drains in place.
    pub fn add(&mut self, mut new: Drain) -> bool {
        let mut drains = self.take();
        new.since = drains.first().map_or(new.since, |old| old.since);
        new.reason = new.reason.clone().or_else(|| drains.iter().find(|old| new.covers(old))?.reason.clone());
        drains.retain(|old| !new.covers(old));
        let adds = !drains.iter().any(|old| old.covers(&new));
        drains.extend(adds.then_some(new));
        self.put(drains);
        adds
    }

    pub fn expire(&mut self, now: Uptime) {
        let mut drains = self.take();
        drains.retain(|drain| drain.end() > now);
        self.put(drains);
    }

    pub(super) fn enter_new_boot(&mut self, now: Uptime, wall: Timestamp) {
        let kept = self.take().into_iter().filter(|drain| !drain.until_reboot);
        self.put(
            kept.map(|it| Drain { expiry: it.expiry.map(|expiry| expiry.in_new_boot(now, wall)), ..it }).collect(),
        );
    }

    /// When they end, and their reasons: "until the next boot (kernel update), and in any case for 8s".
    pub fn describe(&self, now: Uptime) -> String {
        let each = self.longest.iter().chain(&self.over_reboot).map(|drain| drain.describe(now));
        each.collect::<Vec<_>>().join(", and in any case ")
    }

    fn take(&mut self) -> Vec<Drain> {
        self.longest.take().into_iter().chain(self.over_reboot.take()).collect()
    }

    fn put(&mut self, mut drains: Vec<Drain>) {
        drains.sort_by_key(Drain::end);
        (self.longest, self.over_reboot) = (drains.pop(), drains.pop());
    }
}

/// What this node's Node object said when it was last read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeOrders {
    pub node: String,
    /// The annotation `nodegate/drain`, whose value is the reason.
    pub drain: Option<String>,
    /// The sign that it is leaving the cluster, as the rest of a sentence that begins with "the Node".
    pub leaving: Option<String>,
    pub mutes: BTreeSet<String>,
}

impl NodeOrders {
    pub fn why_drained(&self) -> Option<String> {
        let annotated = self.drain.as_deref().map(|reason| match reason {
            "" => "has the annotation nodegate/drain".into(),
            _ => format!("has the annotation nodegate/drain ({reason})"),
        });
        annotated.or(self.leaving.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Its length in seconds, and whether a reboot ends it.
    type Order = (Option<u64>, bool);

    fn at(second: u64) -> Timestamp {
        Timestamp::UNIX_EPOCH + Duration::from_secs(second)
    }

    /// All is ordered at second 0, and the node reboots, in no time, at `reboot`.
    fn is_drained(orders: &[Order], reboot: u64, second: u64) -> bool {
        let mut drains = Drains::default();
        for &(length, until_reboot) in orders {
            let expiry = length.map(|length| Expiry::after(Duration::from_secs(length), Duration::ZERO, at(0)));
            drains.add(Drain { reason: None, since: at(0), expiry, until_reboot });
        }
        drains = serde_json::from_value(serde_json::to_value(drains).unwrap()).unwrap();
        if second >= reboot {
            drains.enter_new_boot(Duration::ZERO, at(reboot));
        }
        drains.expire(Duration::from_secs(second.checked_sub(reboot).unwrap_or(second)));
        drains.longest().is_some()
    }

    #[test]
    fn any_three_drains_last_exactly_until_the_last_one_ends() {
        let kinds = [Some(10), Some(20), Some(30), None].map(|length| [(length, false), (length, true)]).concat();
        for number in 0..kinds.len().pow(3) {
            let orders = [number % 8, number / 8 % 8, number / 64].map(|index| kinds[index]);
            for reboot in [5, 15, 25, 99] {
                for second in [1, 6, 11, 16, 21, 26, 31, 100] {
                    let holds = |&(length, until_reboot): &Order| {
                        length.is_none_or(|length| second < length) && !(until_reboot && second >= reboot)
                    };
                    let expected = orders.iter().any(holds);
                    assert_eq!(is_drained(&orders, reboot, second), expected, "{orders:?} {reboot} {second}");
                }
            }
        }
    }
}
