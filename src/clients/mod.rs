//! Who checks us from outside, how often, and for what. It tells load balancers from passers-by by their rhythm.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::datapath::Checker;
use crate::text::printable;
use crate::time::Uptime;

const MAX_CLIENTS: usize = 256;
/// In a full table, an address with more entries than this gives way first.
const FAIR_SHARE: usize = 32;
/// One address that asks one thing under more user agents than this is one client that keeps changing its name.
const MAX_AGENTS: usize = 4;
/// AWS allows 300 s between checks.
const LONGEST_INTERVAL: Duration = Duration::from_secs(330);
/// No load balancer waits longer than this by default.
const USUAL_LONGEST: Duration = Duration::from_secs(35);
const SAME_VISIT: Duration = Duration::from_millis(20);
/// An NLB sends several probes at a time, so a shorter gap says nothing of the interval.
const SAME_ROUND: Duration = Duration::from_millis(500);
const GAPS: usize = 4;
/// How the user agents of the programs that people run by hand begin.
const HAND_TOOLS: [&str; 5] = ["curl/", "Wget", "HTTPie/", "xh/", "Mozilla/"];

/// What a client wants; `T` is a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum RequestKind<T> {
    Verdict(T),
    Liveness,
    /// A connection to a TCP listener.
    Listener(u16),
    WrongPath(T),
    Tls,
    ConnectOnly,
    NotHttp,
}

impl fmt::Display for RequestKind<String> {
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

/// Whose requests an entry of the table counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Scope {
    /// One address, with one user agent.
    #[default]
    One,
    /// One user agent, from all the addresses that have no rhythm of their own: a load balancer that rotates.
    AnyAddress,
    /// One address, with all its user agents beyond `MAX_AGENTS`.
    AnyAgent,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Agent {
    /// HAProxy sends none.
    #[default]
    Missing,
    HandTool,
    Other,
}

/// A client that asks for one thing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HealthCheckClient {
    pub who: Checker,
    pub ask: RequestKind<String>,
    pub count: u64,
    pub first: Uptime,
    pub last: Uptime,
    gaps: [Duration; GAPS],
    /// Its 503s since its last 200, and when the first was.
    refusals: Option<(u32, Uptime)>,
    #[serde(default)]
    scope: Scope,
    /// A hash of what it asks for and of its user agent.
    #[serde(default)]
    kind: u64,
    #[serde(default)]
    agent: Agent,
}

/// A client that may be sending traffic here, and how far a drain has come with it.
pub struct Sender<'a> {
    pub client: &'a HealthCheckClient,
    /// None until it has come back.
    pub interval: Option<Duration>,
    /// Its failed checks in a row. None if nothing that we do can fail it.
    pub refusals: Option<u32>,
    /// It has had enough of them, for long enough, to have stopped.
    pub turned_away: bool,
}

/// The same in every process, so that a restart carries the history over.
fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl HealthCheckClient {
    fn new(who: Checker, ask: RequestKind<&str>, agent: &[u8], now: Uptime) -> Self {
        let kind = hash((ask, agent));
        let agent = match agent {
            [] => Agent::Missing,
            _ if HAND_TOOLS.iter().any(|tool| agent.starts_with(tool.as_bytes())) => Agent::HandTool,
            _ => Agent::Other,
        };
        let ask = match ask {
            RequestKind::Verdict(path) => RequestKind::Verdict(printable(path, 100)),
            RequestKind::WrongPath(path) => RequestKind::WrongPath(printable(path, 100)),
            RequestKind::Liveness => RequestKind::Liveness,
            RequestKind::Listener(port) => RequestKind::Listener(port),
            RequestKind::Tls => RequestKind::Tls,
            RequestKind::ConnectOnly => RequestKind::ConnectOnly,
            RequestKind::NotHttp => RequestKind::NotHttp,
        };
        let (gaps, scope) = ([Duration::ZERO; GAPS], Scope::One);
        Self { who, ask, count: 0, first: now, last: now, gaps, refusals: None, scope, kind, agent }
    }

    /// `shut_out` is whether its TCP listener has opened or closed since it last came.
    fn visit(&mut self, who: Checker, ok: Option<bool>, shut_out: bool, now: Uptime) {
        let gap = now.saturating_sub(self.last);
        // An outage is no interval, so what comes after a long silence is measured afresh.
        let longest = if self.count < 2 { LONGEST_INTERVAL } else { USUAL_LONGEST.max(self.interval() * 2) };
        if gap > longest && !shut_out {
            (self.count, self.first, self.gaps, self.refusals) = (0, now, [Duration::ZERO; GAPS], None);
        } else if !shut_out {
            self.gaps[self.count as usize % GAPS] = gap;
        }
        (self.who, self.last, self.count) = (who, now.max(self.last), self.count + 1);
        let (refused, since) = self.refusals.unwrap_or((0, now));
        self.refusals = (ok == Some(false)).then_some((refused.saturating_add(1), since));
    }

    /// The longest of the last gaps, because an NLB sends several probes in each interval.
    pub fn interval(&self) -> Duration {
        self.gaps.iter().copied().max().unwrap_or_default()
    }

    /// Its interval, leaving out a gap that an outage has stretched. None if it has no rhythm.
    pub fn usual_interval(&self) -> Option<Duration> {
        let between_rounds = self.gaps.iter().copied().filter(|gap| *gap >= SAME_ROUND / 5);
        self.rhythm().map(|longest| between_rounds.min().unwrap_or(longest))
    }

    /// It has come back often enough, and for longer than a scanner's burst.
    pub fn is_regular(&self) -> bool {
        let needed = if self.is_check() { 3 } else { 5 };
        self.count >= needed && self.last.saturating_sub(self.first) >= Duration::from_millis(750)
    }

    /// The interval at which it can be expected back, if its visits so far show one.
    fn rhythm(&self) -> Option<Duration> {
        let interval = self.interval();
        let gap = |back: u64| self.gaps[(self.count.saturating_sub(back) % GAPS as u64) as usize];
        let known = if self.agent == Agent::HandTool {
            // A script that runs curl may well steer a load balancer, but unlike a person it keeps time.
            let keeps_time = (1..=3).all(|back| gap(back) + interval / 5 + Duration::from_millis(200) >= interval);
            self.count > 3 && self.is_regular() && keeps_time && interval <= USUAL_LONGEST
        } else if interval > USUAL_LONGEST {
            self.count > 2 && gap(1).min(gap(2)) * 2 >= interval || self.count > GAPS as u64
        } else {
            interval >= SAME_ROUND || self.count > 3
        };
        known.then_some(interval)
    }

    /// It has had a 200 so lately that a load balancer need not have come back yet.
    fn may_be_new_load_balancer(&self, now: Uptime) -> bool {
        let was_admitted = self.refusals.is_none_or(|(refused, _)| u64::from(refused) < self.count);
        self.scope == Scope::One
            && self.agent != Agent::HandTool
            && was_admitted
            && now.saturating_sub(self.last) <= USUAL_LONGEST
    }

    /// It hears the verdict.
    pub fn is_check(&self) -> bool {
        matches!(self.ask, RequestKind::Verdict(_) | RequestKind::Listener(_))
    }

    fn is_due_back(&self, since: Uptime, now: Uptime) -> bool {
        let interval = self.interval();
        let slack = (interval * 2 + Duration::from_secs(1)).min(interval / 2 + Duration::from_secs(5));
        let patience = if self.count <= 3 && interval < SAME_ROUND { USUAL_LONGEST } else { interval + slack };
        now.saturating_sub(since) <= patience
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ClientTable {
    by_key: BTreeMap<u64, HealthCheckClient>,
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

impl ClientTable {
    /// `ok` is the answer that it got.
    pub fn note(&mut self, who: Checker, ask: RequestKind<&str>, agent: &[u8], ok: Option<bool>, now: Uptime) {
        let (mut key, mut scope) = (hash((who.from, ask, agent)), Scope::One);
        let new = || HealthCheckClient::new(who, ask, agent, now);
        if !self.by_key.contains_key(&key) {
            let asks = new().ask;
            let namesakes = self.by_key.values().filter(|it| it.who.from == who.from && it.ask == asks);
            if namesakes.filter(|it| self.is_active(it, now)).count() >= MAX_AGENTS {
                (key, scope) = (hash((who.from, ask)), Scope::AnyAgent);
            }
        }
        let client = self.visit(key, || HealthCheckClient { scope, ..new() }, who, ok, now);
        let Some(passed) = ok.filter(|_| client.is_check()) else { return };
        let kind = client.kind;
        if client.rhythm().is_none() && self.rotates(kind, who) {
            self.visit(kind, || HealthCheckClient { scope: Scope::AnyAddress, ..new() }, who, ok, now);
        }
        self.last_check = Some((who, now));
        if passed {
            self.passed += 1;
            self.first_200.get_or_insert(now);
        } else {
            self.refused += 1;
        }
    }

    /// Whether the last request of this kind that fitted no rhythm came from another address.
    fn rotates(&self, kind: u64, who: Checker) -> bool {
        match self.by_key.get(&kind) {
            Some(pool) => pool.who.from != who.from,
            None => self.by_key.values().any(|it| it.kind == kind && it.who.from != who.from),
        }
    }

    fn visit(
        &mut self,
        key: u64,
        new: impl Fn() -> HealthCheckClient,
        who: Checker,
        ok: Option<bool>,
        now: Uptime,
    ) -> &HealthCheckClient {
        if self.by_key.len() >= MAX_CLIENTS && !self.by_key.contains_key(&key) {
            self.make_room(now);
        }
        let client = self.by_key.entry(key).or_insert_with(new);
        let listener = if let RequestKind::Listener(port) = client.ask { self.listeners.get(&port) } else { None };
        client.visit(who, ok, listener.is_some_and(|(_, since)| *since > client.last), now);
        client
    }

    /// A crowd can take the place neither of another address nor of a regular that was here before it.
    fn make_room(&mut self, now: Uptime) {
        let mut held = BTreeMap::new();
        self.by_key.values().for_each(|it| *held.entry(it.who.from).or_insert(0) += 1);
        let worth = |it: &HealthCheckClient| {
            let seniority = it.is_regular().then_some(Reverse(it.first));
            (self.is_active(it, now), held[&it.who.from] <= FAIR_SHARE, seniority, it.is_check(), it.last)
        };
        let least = self.by_key.iter().min_by_key(|(_, client)| worth(client)).map(|(key, _)| *key);
        self.by_key.remove(&least.unwrap_or_default());
    }

    /// Those that a drain waits for, each until it has been refused `fall` times or has failed to come back.
    pub fn senders(&self, fall: u32, now: Uptime) -> Vec<Sender<'_>> {
        let active: Vec<&HealthCheckClient> = self.active(now).collect();
        let with_rhythm = active.iter().filter(|it| match it.ask {
            RequestKind::Liveness => false,
            RequestKind::Verdict(_) | RequestKind::Listener(_) => it.rhythm().is_some(),
            // Some load balancers make a bare connection as well as a proper check.
            _ => it.is_regular() && !active.iter().any(|other| other.is_check() && other.who.from == it.who.from),
        });
        let mut senders: Vec<Sender<'_>> = with_rhythm.map(|client| self.progress(client, fall, now)).collect();
        // A single visit needs no waiting for once it is known to be one of a series.
        let pools = Vec::from_iter(self.by_key.values().filter(|it| it.scope != Scope::One));
        let is_explained = |it: &HealthCheckClient| {
            pools.iter().any(|pool| match pool.scope {
                Scope::AnyAgent => {
                    let in_the_burst = it.agent != Agent::Missing && it.first.abs_diff(pool.first) < SAME_ROUND * 2;
                    pool.who.from == it.who.from && pool.ask == it.ask && in_the_burst
                }
                _ => pool.kind == it.kind && pool.last >= it.last && self.progress(pool, fall, now).turned_away,
            })
        };
        let newcomers = (active.iter()).filter(|it| {
            it.is_check() && it.rhythm().is_none() && it.may_be_new_load_balancer(now) && !is_explained(it)
        });
        senders.extend(newcomers.map(|client| self.progress(client, fall, now)));
        senders
    }

    fn progress<'a>(&self, client: &'a HealthCheckClient, fall: u32, now: Uptime) -> Sender<'a> {
        let interval = if client.is_check() { client.rhythm() } else { Some(client.interval()) };
        let intervals_since = |at: Uptime| {
            interval.map_or(0.0, |it| now.saturating_sub(at).div_duration_f64(it.max(Duration::from_millis(1))))
        };
        let (refusals, long_enough) = match client.ask {
            // Several probes in one interval count as one.
            RequestKind::Verdict(_) => client.refusals.map_or((Some(0), false), |(count, since)| {
                (Some(count), intervals_since(since) >= f64::from(fall - 1) * 0.9)
            }),
            // Without CAP_NET_RAW we cannot see a refused connection, so these are counted by the clock.
            RequestKind::Listener(port) => (Some(self.closed_since(port).map_or(0.0, intervals_since) as u32), true),
            RequestKind::WrongPath(_) | RequestKind::Tls | RequestKind::NotHttp => (Some(fall), true),
            RequestKind::ConnectOnly | RequestKind::Liveness => (None, false),
        };
        Sender { client, interval, refusals, turned_away: long_enough && refusals >= Some(fall) }
    }

    /// A SYN came at `at`, to a TCP listener or else to the check port. It counts unless a connection came of it.
    pub fn note_syn(&mut self, who: Checker, listener: Option<u16>, at: Uptime) {
        let same_port = |it: &HealthCheckClient| {
            if let RequestKind::Listener(port) = it.ask { Some(port) == listener } else { listener.is_none() }
        };
        // We may have served the connection just before we read its SYN.
        let served = |it: &HealthCheckClient| it.who.from == who.from && same_port(it) && it.last + SAME_VISIT >= at;
        let was_open = listener.map(|port| self.closed_since(port).is_none_or(|since| since > at));
        if !self.by_key.values().any(served) {
            self.note(who, listener.map_or(RequestKind::ConnectOnly, RequestKind::Listener), b"", was_open, at);
        }
    }

    pub fn has_regular_http_checker(&self, now: Uptime) -> bool {
        self.by_key
            .values()
            .any(|it| matches!(it.ask, RequestKind::Verdict(_)) && it.is_regular() && self.is_active(it, now))
    }

    /// A client has asked for this discovered port by its path.
    pub fn note_port(&mut self, port: u16, now: Uptime) {
        let is_recent = |at: &Uptime| now.saturating_sub(*at) < LONGEST_INTERVAL;
        let is_new = !self.asked.insert(port, now).as_ref().is_some_and(is_recent);
        // Only ports that exist get here, so an occasional sweep is enough.
        if is_new && self.asked.len().is_multiple_of(64) {
            self.asked.retain(|_, at| is_recent(at));
        }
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

    fn listener_of<T>(&self, ask: &RequestKind<T>) -> Option<(bool, Uptime)> {
        if let RequestKind::Listener(port) = ask { self.listeners.get(port).copied() } else { None }
    }

    /// Since when this TCP listener has been closed.
    pub fn closed_since(&self, port: u16) -> Option<Uptime> {
        self.listeners.get(&port).filter(|(open, _)| !open).map(|(_, since)| *since)
    }

    /// It still comes, as far as we can tell.
    pub fn is_active(&self, client: &HealthCheckClient, now: Uptime) -> bool {
        match self.listener_of(&client.ask) {
            Some((false, closed_at)) => client.is_due_back(client.last, closed_at),
            Some((true, opened_at)) => client.is_due_back(client.last.max(opened_at), now),
            None => client.is_due_back(client.last, now),
        }
    }

    /// The regular ones first, and of those the longest known.
    pub fn all(&self) -> Vec<&HealthCheckClient> {
        let mut all: Vec<&HealthCheckClient> = self.by_key.values().collect();
        // A few addresses that begin to check at the same time look like one that rotates, but not for long.
        all.retain(|it| it.scope != Scope::AnyAddress || it.is_regular());
        all.sort_by_key(|client| (!client.is_regular(), client.first));
        all
    }

    pub fn active(&self, now: Uptime) -> impl Iterator<Item = &HealthCheckClient> {
        self.all().into_iter().filter(move |client| self.is_active(client, now))
    }

    /// For the data path. One that has gone quiet stays in, because a firewall may be what silenced it.
    pub fn checkers(&self, now: Uptime) -> Vec<Checker> {
        let mut all = self.all();
        all.retain(|client| {
            client.is_check() && (client.is_regular() || now.saturating_sub(client.last) < LONGEST_INTERVAL)
        });
        all.sort_by_key(|client| (!client.is_regular(), !self.is_active(client, now)));
        let mut known = BTreeSet::new();
        all.into_iter().map(|client| client.who).filter(|who| known.insert((who.from, who.to))).take(8).collect()
    }
}

#[cfg(test)]
mod tests;
