//! When a comparison, here or on a peer, has the data path measure a check again.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::health::Health;
use crate::time::Uptime;

/// However many peers ask for new evidence, a check is asked for it only this often.
const EVERY: Duration = Duration::from_millis(500);

/// Notes in `wanted` that a check is to be measured now, unless its evidence is, or is about to be, from that time on.
pub fn want_evidence(
    wanted: &mut BTreeMap<String, Uptime>,
    health: &Health,
    check: &str,
    from: Uptime,
    now: Uptime,
) -> bool {
    let is_old = health.shares().any(|(name, share)| name == check && share.as_of < from);
    let is_due = is_old && wanted.get(check).is_none_or(|last| from > *last && now >= *last + EVERY);
    if is_due {
        wanted.insert(check.into(), now);
    }
    is_due
}
