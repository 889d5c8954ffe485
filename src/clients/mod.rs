//! The table of who checks us from outside, and of whom a drain must wait for.

mod client;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::datapath::Checker;
use crate::random::hash;
use crate::time::Uptime;
use client::{Agent, LONGEST_INTERVAL, SAME_ROUND, Scope};
pub use client::{HealthCheckClient, RequestKind};

const MAX_CLIENTS: usize = 256;
/// In a full table, an address with more entries than this gives way first.
const FAIR_SHARE: usize = 32;
/// One address that asks one thing under more user agents than this is one client that keeps changing its name.
const MAX_AGENTS: usize = 4;
const SAME_VISIT: Duration = Duration::from_millis(20);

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

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ClientTable {
    by_key: BTreeMap<u64, HealthCheckClient>,
    /// Discovered ports that are asked for by path, and when last.
    asked: BTreeMap<u16, Uptime>,
    /// Each TCP listener: whether it is open, and since when. Its checkers are invisible while it is closed.
    listeners: BTreeMap<u16, (bool, Uptime)>,
    pub last_check: Option<(Checker, Uptime)>,
    pub first_200: Option<Uptime>,
    /// The latest questions of peers, whose SYNs are not those of a load balancer.
    #[serde(skip)]
    peer_visits: VecDeque<(IpAddr, Uptime)>,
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
        let client = self.visit(key, || new().with_scope(scope), who, ok, now);
        let Some(passed) = ok.filter(|_| client.is_check()) else { return };
        let kind = client.kind;
        if client.rhythm().is_none() && self.rotates(kind, who) {
            self.visit(kind, || new().with_scope(Scope::AnyAddress), who, ok, now);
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

    /// Other things being equal, the newest gives way. So a crowd cannot push out who was here before it, and of more
    /// regular clients than fit, most stay long enough to show their rhythm.
    fn make_room(&mut self, now: Uptime) {
        let mut held = BTreeMap::new();
        self.by_key.values().for_each(|it| *held.entry(it.who.from).or_insert(0) += 1);
        let worth = |it: &HealthCheckClient| {
            (
                self.is_active(it, now),
                held[&it.who.from] <= FAIR_SHARE,
                it.is_regular(),
                it.is_check(),
                Reverse(it.first),
            )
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
        let is_peer = |(from, last): &(IpAddr, Uptime)| *from == who.from && *last + SAME_VISIT >= at;
        if !self.by_key.values().any(served) && (listener.is_some() || !self.peer_visits.iter().any(is_peer)) {
            self.note(who, listener.map_or(RequestKind::ConnectOnly, RequestKind::Listener), b"", was_open, at);
        }
    }

    pub fn note_peer(&mut self, from: IpAddr, now: Uptime) {
        self.peer_visits.truncate(MAX_CLIENTS);
        self.peer_visits.push_front((from, now));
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
