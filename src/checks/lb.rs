//! The `lb` warning: whether anybody checks us, how often, and for what.

use std::time::Duration;

use crate::health::Observation;
use crate::health::catalogue::node::{LB_TIMING, LB_WRONG_PATH, LB_WRONG_PROTOCOL, NO_LB_CHECKS};
use crate::serve::visitors::{Ask, Visitor, Visitors};
use crate::time::{Uptime, human};

/// The verdict flaps if the checks take the node out this often within `FLAP_WINDOW`.
pub const FLAPS: usize = 3;
pub const FLAP_WINDOW: Duration = Duration::from_secs(300);
/// Some load balancers wait only 1 s for an answer.
pub const STARVED: Duration = Duration::from_secs(1);
/// At this pace, the few failed checks that eject a node fit into one short hiccup.
const TOO_OFTEN: Duration = Duration::from_millis(50);

pub struct Situation<'a> {
    pub visitors: &'a Visitors,
    /// The data path's findings about our own ports, and since when each has held.
    pub own_ports: Vec<(&'a Observation, Uptime)>,
    pub port: u16,
    pub lb_fall: u32,
    /// The longest that logind lets us hold a shutdown; zero if we have no lock.
    pub shutdown_delay: Option<Duration>,
    pub drain_timeout: Duration,
    /// The checks that took the node out within `FLAP_WINDOW`, once for each time.
    pub ejections: Vec<&'a str>,
    /// How late the evaluation loop has run within `FLAP_WINDOW`, each time that it was `STARVED`.
    pub lags: Vec<Duration>,
    pub now: Uptime,
}

/// Root causes first.
pub fn problems(situation: &Situation<'_>) -> Vec<Observation> {
    let Situation { visitors, now, .. } = *situation;
    let regulars: Vec<&Visitor> = visitors.active(now).filter(|visitor| visitor.is_regular()).collect();
    let mut found = Vec::new();
    for (seen, since) in &situation.own_ports {
        let since = crate::time::wall_clock(*since).strftime("%F %T UTC");
        found.push(Observation { evidence: format!("{}; since {since}", seen.evidence), ..(*seen).clone() });
    }
    for reason in [LB_WRONG_PATH, LB_WRONG_PROTOCOL] {
        let mistaken = |visitor: &&&Visitor| match visitor.ask {
            Ask::WrongPath(_) => reason == LB_WRONG_PATH,
            // Some load balancers make a bare connection as well as a proper check.
            Ask::ConnectOnly if regulars.iter().any(|it| it.is_check() && it.who.from == visitor.who.from) => false,
            Ask::Tls | Ask::ConnectOnly | Ask::NotHttp => reason == LB_WRONG_PROTOCOL,
            _ => false,
        };
        found.extend(regulars.iter().find(mistaken).map(|visitor| Observation::warn(reason, describe(visitor))));
    }
    let checking: Vec<&Visitor> = regulars.iter().copied().filter(|visitor| visitor.is_check()).collect();
    if regulars.iter().all(|visitor| visitor.ask == Ask::Liveness) {
        found.extend(silence(situation, regulars.first().copied()));
    }
    found.extend(timing(situation, &checking));
    found
}

/// The check's result where there is no problem.
pub fn summary(visitors: &Visitors, now: Uptime) -> Observation {
    let checker = visitors.active(now).find(|visitor| visitor.is_check());
    Observation::pass(checker.map_or("checked from outside".into(), describe))
}

fn describe(visitor: &Visitor) -> String {
    match visitor.count {
        0 | 1 => format!("{} {}", visitor.who.from, visitor.ask),
        _ => format!("every {}, {} {}", human(visitor.interval()), visitor.who.from, visitor.ask),
    }
}

fn silence(situation: &Situation<'_>, only_liveness: Option<&Visitor>) -> Option<Observation> {
    let Situation { visitors, now, port, .. } = *situation;
    // It may be a load balancer that has only begun. Every scanner asks for `/` once.
    let promising = |it: &Visitor| it.is_check() && (it.count > 1 || it.ask != Ask::Verdict("/".into()));
    let stopped = visitors.all().into_iter().filter(|it| it.is_check() && it.is_regular()).max_by_key(|it| it.last);
    if visitors.active(now).any(|it| promising(it) && (stopped.is_none() || it.count > 1)) {
        return None;
    }
    let ago = |at: Uptime| human(now.saturating_sub(at));
    let mut evidence = match (stopped, visitors.last_check) {
        (Some(it), _) => {
            format!("checks of port {port} have stopped: the last came {} ago, from {}", ago(it.last), it.who.from)
        }
        (None, Some((who, at))) => {
            format!("nobody checks port {port} regularly; the last request came {} ago, from {}", ago(at), who.from)
        }
        (None, None) => format!("no check has come to port {port} from outside in this boot"),
    };
    if let Some(visitor) = only_liveness {
        evidence += &format!("; {}, which is 200 even on a broken node", describe(visitor));
    }
    Some(Observation::warn(NO_LB_CHECKS, evidence))
}

fn timing(situation: &Situation<'_>, checking: &[&Visitor]) -> Vec<Observation> {
    let fall = situation.lb_fall;
    let pace = |visitor: &Visitor| {
        let eject = visitor.interval() * fall;
        format!(
            "{} checks every {}, so at {fall} failures (`lb_fall`) it ejects the node in {} and a drain takes {}",
            visitor.who.from,
            human(visitor.interval()),
            human(eject),
            human(time_to_drain(visitor, fall))
        )
    };
    let mut found = Vec::new();
    let mut warn = |problem: String, visitor: Option<&Visitor>, cure: &str| {
        let pace = visitor.map(|visitor| format!("{}; ", pace(visitor))).unwrap_or_default();
        found.push(Observation::warn(LB_TIMING, format!("{problem}: {pace}{cure}")));
    };
    let fastest = checking.iter().copied().min_by_key(|visitor| visitor.interval());
    let calm = "set the load balancer's interval to 2s or more, its timeout to 2s, and its unhealthy threshold to 3";
    if let [.., check] = situation.ejections[..]
        && situation.ejections.len() >= FLAPS
    {
        let problem = format!(
            "the node went out {} times in {}, last for {check}",
            situation.ejections.len(),
            human(FLAP_WINDOW)
        );
        warn(
            problem,
            fastest,
            &format!("unless the fault is real, raise `fall` and `timeout` under [checks.\"{check}\"], and {calm}"),
        );
    } else if let (FLAPS.., Some(worst)) = (situation.lags.len(), situation.lags.iter().max()) {
        let problem = format!("nodegate is starved, and has run up to {} late", human(*worst));
        warn(
            problem,
            fastest,
            &format!("free some CPU, or set the load balancer's timeout to {}s", worst.as_secs() + 2),
        );
    } else if fastest
        .is_some_and(|it| it.count > 200 && it.last.saturating_sub(it.first) < TOO_OFTEN * it.count.min(1 << 31) as u32)
    {
        warn("checks come so often that any hiccup ejects the node".into(), fastest, calm);
    }

    let slowest = checking.iter().copied().max_by_key(|visitor| visitor.interval());
    let needed = slowest.map(|visitor| time_to_drain(visitor, fall)).unwrap_or_default();
    let enough = needed.as_secs() + 5;
    if situation.shutdown_delay == Some(Duration::ZERO) && slowest.is_some() {
        let cure = "check that systemd-logind and nodegate-inhibit.socket are running";
        warn("nodegate cannot delay a shutdown".into(), slowest, cure);
    } else if let Some(delay) = situation.shutdown_delay.filter(|delay| *delay < needed) {
        let cure = format!(
            "set InhibitDelayMaxSec={enough} in /etc/systemd/logind.conf.d/zz-nodegate.conf and restart systemd-logind, or check more often"
        );
        warn(format!("logind holds a shutdown for only {}", human(delay)), slowest, &cure);
    } else if situation.drain_timeout < needed {
        let cure = format!("set drain_timeout = \"{enough}s\", or check more often");
        warn(format!("a drain gives up after {}", human(situation.drain_timeout)), slowest, &cure);
    }
    found
}

/// For requests that were sent just before the load balancer acted.
pub const IN_FLIGHT: Duration = Duration::from_secs(1);

fn time_to_drain(visitor: &Visitor, fall: u32) -> Duration {
    visitor.interval() * fall + IN_FLIGHT
}
