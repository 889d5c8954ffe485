//! One client of the check port, and the rhythm by which a load balancer is told from a passer-by.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::datapath::Checker;
use crate::random::hash;
use crate::text::printable;
use crate::time::Uptime;

/// AWS allows 300 s between checks.
pub(super) const LONGEST_INTERVAL: Duration = Duration::from_secs(330);
/// No load balancer waits longer than this by default.
const USUAL_LONGEST: Duration = Duration::from_secs(35);
/// An NLB sends several probes at a time, so a shorter gap says nothing of the interval.
pub(super) const SAME_ROUND: Duration = Duration::from_millis(500);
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
pub(super) enum Scope {
    /// One address, with one user agent.
    #[default]
    One,
    /// One user agent, from all the addresses that have no rhythm of their own: a load balancer that rotates.
    AnyAddress,
    /// One address, with all its user agents beyond `MAX_AGENTS`.
    AnyAgent,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Agent {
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
    pub(super) refusals: Option<(u32, Uptime)>,
    #[serde(default)]
    pub(super) scope: Scope,
    /// A hash of what it asks for and of its user agent.
    #[serde(default)]
    pub(super) kind: u64,
    #[serde(default)]
    pub(super) agent: Agent,
}

impl HealthCheckClient {
    pub(super) fn new(who: Checker, ask: RequestKind<&str>, agent: &[u8], now: Uptime) -> Self {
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
    pub(super) fn visit(&mut self, who: Checker, ok: Option<bool>, shut_out: bool, now: Uptime) {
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
    pub(super) fn rhythm(&self) -> Option<Duration> {
        let interval = self.interval();
        let gap = |back: u64| self.gaps[(self.count.saturating_sub(back) % GAPS as u64) as usize];
        let known = if self.agent == Agent::HandTool {
            // A script that runs curl may well steer a load balancer, but unlike a person it keeps time.
            let keeps_time = (1..=3).all(|back| gap(back) + interval / 5 + Duration::from_millis(200) >= interval);
            // On a busy machine, or beside a second script, it only keeps coming.
            let keeps_coming = self.count > 2 * GAPS as u64 && interval <= Duration::from_secs(5);
            self.count > 3 && self.is_regular() && (keeps_time || keeps_coming) && interval <= USUAL_LONGEST
        } else if interval > USUAL_LONGEST {
            self.count > 2 && gap(1).min(gap(2)) * 2 >= interval || self.count > GAPS as u64
        } else {
            interval >= SAME_ROUND || self.count > 3
        };
        known.then_some(interval)
    }

    /// It has had a 200 so lately that a load balancer need not have come back yet.
    pub(super) fn may_be_new_load_balancer(&self, now: Uptime) -> bool {
        let was_admitted = self.refusals.is_none_or(|(refused, _)| u64::from(refused) < self.count);
        self.scope == Scope::One
            && self.agent != Agent::HandTool
            && was_admitted
            && now.saturating_sub(self.last) <= USUAL_LONGEST
    }

    pub(super) fn with_scope(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    /// It hears the verdict.
    pub fn is_check(&self) -> bool {
        matches!(self.ask, RequestKind::Verdict(_) | RequestKind::Listener(_))
    }

    pub(super) fn is_due_back(&self, since: Uptime, now: Uptime) -> bool {
        let interval = self.interval();
        let slack = (interval * 2 + Duration::from_secs(1)).min(interval / 2 + Duration::from_secs(5));
        let patience = if self.count <= 3 && interval < SAME_ROUND { USUAL_LONGEST } else { interval + slack };
        now.saturating_sub(since) <= patience
    }
}
