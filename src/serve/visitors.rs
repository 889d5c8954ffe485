//! Who checks us from outside, how often, and for what. It tells load balancers from passers-by by their rhythm.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::datapath::Checker;
use crate::text::printable;
use crate::time::Uptime;

const MAX_VISITORS: usize = 256;
const MAX_ASKED_PORTS: usize = 64;
/// AWS allows 300 s between checks.
const LONGEST_INTERVAL: Duration = Duration::from_secs(330);
/// No load balancer waits longer than this by default.
const USUAL_LONGEST: Duration = Duration::from_secs(35);
const SAME_VISIT: Duration = Duration::from_millis(20);
const GAPS: usize = 4;

/// What a visitor wants; `T` is a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Ask<T> {
    Verdict(T),
    Liveness,
    /// A connection to a TCP listener.
    Listener(u16),
    WrongPath(T),
    Tls,
    ConnectOnly,
    NotHttp,
}

impl fmt::Display for Ask<String> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Verdict(path) => write!(f, "asks for {path}"),
            Self::Liveness => f.write_str("asks for /livez"),
            Self::Listener(port) => write!(f, "connects to the TCP listener on {port}"),
            Self::WrongPath(path) => write!(f, "asks for {path:?}, and gets 404"),
            Self::Tls => f.write_str("speaks TLS to a plain HTTP port, which always fails"),
            Self::ConnectOnly => f.write_str("only connects, which passes whatever the verdict is"),
            Self::NotHttp => f.write_str("sends something that is not HTTP/1"),
        }
    }
}

/// One address asking one thing with one user agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Visitor {
    pub who: Checker,
    pub ask: Ask<String>,
    pub count: u64,
    pub first: Uptime,
    pub last: Uptime,
    gaps: [Duration; GAPS],
    /// Its 503s since its last 200, and when the first was.
    pub refusals: Option<(u32, Uptime)>,
}

impl Visitor {
    fn new(who: Checker, ask: Ask<&str>, now: Uptime) -> Self {
        let ask = match ask {
            Ask::Verdict(path) => Ask::Verdict(printable(path, 100)),
            Ask::WrongPath(path) => Ask::WrongPath(printable(path, 100)),
            Ask::Liveness => Ask::Liveness,
            Ask::Listener(port) => Ask::Listener(port),
            Ask::Tls => Ask::Tls,
            Ask::ConnectOnly => Ask::ConnectOnly,
            Ask::NotHttp => Ask::NotHttp,
        };
        Self { who, ask, count: 0, first: now, last: now, gaps: [Duration::ZERO; GAPS], refusals: None }
    }

    /// The longest of the last gaps, because an NLB sends several probes in each interval.
    pub fn interval(&self) -> Duration {
        self.gaps.iter().copied().max().unwrap_or_default()
    }

    /// It has come back often enough, and for longer than a scanner's burst.
    pub fn is_regular(&self) -> bool {
        let needed = if self.is_check() { 3 } else { 5 };
        self.count >= needed && self.last.saturating_sub(self.first) >= Duration::from_millis(750)
    }

    /// It may have put the node in its pool. Somebody who runs curl now and then has not.
    pub fn may_send_traffic(&self) -> bool {
        let latest_gap = self.gaps[(self.count as usize).saturating_sub(1) % GAPS];
        let steady = self.count > 2 && latest_gap * 2 >= self.interval();
        self.is_check() && self.count > 1 && (steady || self.interval() <= USUAL_LONGEST)
    }

    /// It hears the verdict.
    pub fn is_check(&self) -> bool {
        matches!(self.ask, Ask::Verdict(_) | Ask::Listener(_))
    }

    fn is_due_back(&self, since: Uptime, now: Uptime) -> bool {
        let interval = self.interval();
        let slack = (interval * 2 + Duration::from_secs(1)).min(interval / 2 + Duration::from_secs(5));
        let patience = if self.count < 2 { USUAL_LONGEST } else { interval + slack };
        now.saturating_sub(since) <= patience
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Visitors {
    by_key: BTreeMap<u64, Visitor>,
    /// Discovered ports that are asked for by path, and when last.
    asked: BTreeMap<u16, Uptime>,
    /// Each TCP listener: whether it is open, and since when. Its checkers are invisible while it is closed.
    listeners: BTreeMap<u16, (bool, Uptime)>,
    pub last_check: Option<(Checker, Uptime)>,
    pub first_200: Option<Uptime>,
    #[serde(skip)]
    pub passed: u64,
    #[serde(skip)]
    pub refused: u64,
}

impl Visitors {
    /// `ok` is the answer that it got. Returns whether this is a checker that the data path has not heard of.
    pub fn note(&mut self, who: Checker, ask: Ask<&str>, agent: &[u8], ok: Option<bool>, now: Uptime) -> bool {
        // The same in every process, so that a restart carries the history over.
        let key = BuildHasherDefault::<DefaultHasher>::default().hash_one((who.from, ask, agent));
        if self.by_key.len() >= MAX_VISITORS && !self.by_key.contains_key(&key) {
            let worth = |it: &Visitor| (self.is_active(it, now), it.is_regular(), it.count.min(3), it.last);
            let least = self.by_key.iter().min_by_key(|(_, visitor)| worth(visitor)).map(|(key, _)| *key);
            self.by_key.remove(&least.unwrap_or_default());
        }
        let reopened = self.listener_of(&ask).map(|(_, since)| since);
        let visitor = self.by_key.entry(key).or_insert_with(|| Visitor::new(who, ask, now));
        let (gap, was_shut_out) = (now.saturating_sub(visitor.last), reopened.is_some_and(|at| at > visitor.last));
        // An outage is no interval, so what comes after a long silence is measured afresh.
        let longest = if visitor.count < 2 { LONGEST_INTERVAL } else { USUAL_LONGEST.max(visitor.interval() * 2) };
        if gap > longest && !was_shut_out {
            *visitor = Visitor::new(who, ask, now);
        } else if !was_shut_out {
            visitor.gaps[visitor.count as usize % GAPS] = gap;
        }
        (visitor.who, visitor.last, visitor.count) = (who, now.max(visitor.last), visitor.count + 1);
        let Some(ok) = ok.filter(|_| visitor.is_check()) else { return false };
        self.last_check = Some((who, now));
        if ok {
            visitor.refusals = None;
            self.passed += 1;
            self.first_200.get_or_insert(now);
        } else {
            let (count, _) = visitor.refusals.get_or_insert((0, now));
            *count = count.saturating_add(1);
            self.refused += 1;
        }
        visitor.count == 1
    }

    /// A SYN came at `at`, to a TCP listener or else to the check port. It counts unless a connection came of it.
    pub fn note_syn(&mut self, who: Checker, listener: Option<u16>, at: Uptime) -> bool {
        let same_port =
            |it: &Visitor| if let Ask::Listener(port) = it.ask { Some(port) == listener } else { listener.is_none() };
        // We may have served the connection just before we read its SYN.
        let served = |it: &Visitor| it.who.from == who.from && same_port(it) && it.last + SAME_VISIT >= at;
        let was_open = listener.map(|port| self.closed_since(port).is_none_or(|since| since > at));
        !self.by_key.values().any(served)
            && self.note(who, listener.map_or(Ask::ConnectOnly, Ask::Listener), b"", was_open, at)
    }

    pub fn has_regular_http_checker(&self, now: Uptime) -> bool {
        self.by_key.values().any(|it| matches!(it.ask, Ask::Verdict(_)) && it.is_regular() && self.is_active(it, now))
    }

    /// Returns whether nobody had asked for this discovered port lately.
    pub fn note_port(&mut self, port: u16, now: Uptime) -> bool {
        self.asked.retain(|_, at| now.saturating_sub(*at) < LONGEST_INTERVAL);
        (self.asked.len() < MAX_ASKED_PORTS || self.asked.contains_key(&port)) && self.asked.insert(port, now).is_none()
    }

    pub fn asked_ports(&self, now: Uptime) -> BTreeSet<u16> {
        self.asked.iter().filter(|(_, at)| now.saturating_sub(**at) < LONGEST_INTERVAL).map(|(port, _)| *port).collect()
    }

    pub fn set_listener(&mut self, port: u16, open: bool, now: Uptime) {
        if self.listeners.get(&port).is_none_or(|(was_open, _)| *was_open != open) {
            self.listeners.insert(port, (open, now));
        }
    }

    pub fn keep_listeners(&mut self, keep: impl Fn(u16) -> bool) {
        self.listeners.retain(|port, _| keep(*port));
    }

    fn listener_of<T>(&self, ask: &Ask<T>) -> Option<(bool, Uptime)> {
        if let Ask::Listener(port) = ask { self.listeners.get(port).copied() } else { None }
    }

    /// Since when this TCP listener has been closed.
    pub fn closed_since(&self, port: u16) -> Option<Uptime> {
        self.listeners.get(&port).filter(|(open, _)| !open).map(|(_, since)| *since)
    }

    /// It still comes, as far as we can tell.
    pub fn is_active(&self, visitor: &Visitor, now: Uptime) -> bool {
        match self.listener_of(&visitor.ask) {
            Some((false, closed_at)) => visitor.is_due_back(visitor.last, closed_at),
            Some((true, opened_at)) => visitor.is_due_back(visitor.last.max(opened_at), now),
            None => visitor.is_due_back(visitor.last, now),
        }
    }

    /// The regular ones first, and of those the longest known.
    pub fn all(&self) -> Vec<&Visitor> {
        let mut all: Vec<&Visitor> = self.by_key.values().collect();
        all.sort_by_key(|visitor| (!visitor.is_regular(), visitor.first));
        all
    }

    pub fn active(&self, now: Uptime) -> impl Iterator<Item = &Visitor> {
        self.all().into_iter().filter(move |visitor| self.is_active(visitor, now))
    }

    /// For the data path. One that has gone quiet stays in, because a firewall may be what silenced it.
    pub fn checkers(&self, now: Uptime) -> Vec<Checker> {
        let mut all = self.all();
        all.retain(|visitor| {
            visitor.is_check() && (visitor.is_regular() || now.saturating_sub(visitor.last) < LONGEST_INTERVAL)
        });
        all.sort_by_key(|visitor| (!visitor.is_regular(), !self.is_active(visitor, now)));
        let mut known = BTreeSet::new();
        all.into_iter().map(|visitor| visitor.who).filter(|who| known.insert((who.from, who.to))).take(8).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from(number: u32) -> Checker {
        Checker { from: std::net::Ipv4Addr::from_bits(number).into(), to: [10, 0, 0, 1].into() }
    }

    fn check(visitors: &mut Visitors, number: u32, second: u64) {
        visitors.note(from(number), Ask::Verdict("/healthz"), b"", Some(true), Duration::from_secs(second));
    }

    /// The interval of a visitor at these seconds, if a drain just after the last must wait for it.
    fn waited_for(seconds: &[u64]) -> Option<u64> {
        let mut visitors = Visitors::default();
        seconds.iter().for_each(|second| check(&mut visitors, 1, *second));
        let now = Duration::from_secs(seconds[seconds.len() - 1] + 1);
        visitors.active(now).find(|it| it.may_send_traffic()).map(|it| it.interval().as_secs())
    }

    #[test]
    fn a_drain_waits_for_load_balancers_and_not_for_people() {
        assert_eq!(waited_for(&[0, 5]), Some(5));
        assert_eq!(waited_for(&[0, 0, 10, 10, 20, 20]), Some(10));
        assert_eq!(waited_for(&[0, 300, 600]), Some(300));
        assert_eq!(waited_for(&[0, 5, 10, 100, 105]), Some(5));
        for by_hand in [&[0][..], &[0, 90], &[0, 5, 200], &[0, 200, 220]] {
            assert_eq!(waited_for(by_hand), None, "{by_hand:?}");
        }
    }

    #[test]
    fn a_flood_of_addresses_is_bounded_and_does_not_push_out_the_load_balancer() {
        let mut visitors = Visitors::default();
        (0..3).for_each(|round| check(&mut visitors, 1, round * 5));
        (2..2000).for_each(|number| check(&mut visitors, number, 12));
        assert_eq!((visitors.all().len(), visitors.checkers(Duration::from_secs(13))[0]), (MAX_VISITORS, from(1)));
    }
}
