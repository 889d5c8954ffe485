//! When a port's rules and routes are read again, and what they last said.

use std::time::Duration;

use super::context::{Context, Plan};
use super::event::Job;
use crate::datapath::evidence::Review;
use crate::datapath::target::Target;
use crate::rules::RateLimit;
use crate::time::Uptime;

/// A legacy policy changes unannounced, and so does an IP set.
const SHELF_LIFE: Duration = Duration::from_secs(15);
/// Seconds of processor time in the walks' budget that only a failing port may spend.
const RESERVE: f64 = 0.1;
/// A limit that allows a packet this often has room for our probes.
const GENEROUS_LIMIT: Duration = Duration::from_millis(5);

/// How a review differs from the one before.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Difference {
    None,
    /// Pods have come or gone, which they do all day.
    Backends,
    /// The same packets would fare differently.
    Path,
}

#[derive(Default)]
pub struct Reviewer {
    pub latest: Option<Review>,
    /// When the latest was asked for.
    pub as_of: Uptime,
    pending_since: Option<Uptime>,
    /// A change has come since, and one since the last walks.
    is_outdated: bool,
    walks_are_outdated: bool,
    /// A review from this time on is needed now.
    needed_from: Uptime,
}

impl Reviewer {
    pub fn changed(&mut self) {
        (self.is_outdated, self.walks_are_outdated) = (true, true);
    }

    /// Whether the latest is that new. If not, the next step asks for one.
    pub fn has_one_from(&mut self, time: Uptime) -> bool {
        self.needed_from = self.needed_from.max(time);
        self.latest.is_some() && self.pending_since.is_none() && self.as_of >= time
    }

    pub fn step(&mut self, target: &Target, plan: Plan, is_failing: bool, context: &mut Context) {
        let age = context.now.saturating_sub(self.as_of);
        let can_walk = context.walks.available(context.now) > if is_failing && plan.explains { 0.0 } else { RESERVE };
        let pause = if plan.is_prompt { Duration::ZERO } else { 5 * plan.interval };
        let is_due = self.latest.is_none()
            || self.as_of < self.needed_from
            || (age >= pause && (self.is_outdated || (self.walks_are_outdated && can_walk)))
            || (plan.explains && age >= SHELF_LIFE.max(pause));
        if self.pending_since.is_some() || !is_due {
            return;
        }
        let walk = target.interface.injection.clone().ok().filter(|_| can_walk);
        (self.pending_since, self.is_outdated) = (Some(context.now), false);
        self.walks_are_outdated = !can_walk;
        let balancers = context.checkers.iter().filter(|it| it.to == target.interface.address).map(|it| it.from);
        context.jobs.push(Job::Review { routes: plan.is_thorough, walk, balancers: balancers.take(3).collect() });
    }

    pub fn take(&mut self, mut review: Review) -> Difference {
        let Some(asked_at) = self.pending_since.take() else { return Difference::None };
        self.as_of = asked_at;
        let Some(old) = self.latest.take() else {
            self.latest = Some(review);
            return Difference::None;
        };
        review.walks = review.walks.or_else(|| old.walks.clone().filter(|_| self.walks_are_outdated));
        // The backend that a walk is led to is any one of them.
        let stops = |review: &Review| {
            let mut walks = review.walks.clone()?;
            walks.by_device.iter_mut().chain([&mut walks.by_uplink]).for_each(|path| path.backend = None);
            Some(walks)
        };
        let same_pods = review.backends.addresses == old.backends.addresses;
        let kind = |review: &Review| (review.backends.local, review.backends.sticky, review.backends.flushed.is_some());
        let difference = if stops(&review) != stops(&old)
            || kind(&review) != kind(&old)
            || (same_pods && review.routes != old.routes)
        {
            Difference::Path
        } else if same_pods {
            Difference::None
        } else {
            Difference::Backends
        };
        self.latest = Some(review);
        difference
    }

    /// A limit that the probe from outside would share with clients, and that has no room for it.
    pub fn outside_limit(&self) -> Option<&RateLimit> {
        self.latest.as_ref()?.walks.as_ref()?.by_uplink.limit.as_ref().filter(|limit| limit.interval > GENEROUS_LIMIT)
    }

    /// The time to leave between probes from the node, so that they take a twentieth of the clients' limit.
    pub fn inside_pause(&self) -> Option<Duration> {
        let limit = self.latest.as_ref()?.walks.as_ref()?.inside_limit.as_ref()?;
        self.outside_limit().map(|_| 20 * limit.interval)
    }
}
