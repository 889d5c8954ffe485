//! The `lb` warning: whether anybody checks us, how often, and for what.

use std::time::Duration;

use crate::clients::{ClientTable, HealthCheckClient, RequestKind};
use crate::health::Observation;
use crate::health::catalogue::node::{LB_TIMING, LB_WRONG_PATH, LB_WRONG_PROTOCOL, NO_LB_CHECKS};
use crate::time::{Uptime, human};

/// The verdict flaps if the checks take the node out this often within `FLAP_WINDOW`.
pub const FLAPS: usize = 3;
pub const FLAP_WINDOW: Duration = Duration::from_secs(300);
/// Some load balancers wait only 1 s for an answer.
pub const STARVED: Duration = Duration::from_secs(1);
/// At this pace, the few failed checks that eject a node fit into one short hiccup.
const TOO_OFTEN: Duration = Duration::from_millis(50);

pub struct Situation<'a> {
    pub clients: &'a ClientTable,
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
    let Situation { clients, now, .. } = *situation;
    let regulars: Vec<&HealthCheckClient> = clients.active(now).filter(|client| client.is_regular()).collect();
    let mut found = Vec::new();
    for (seen, since) in &situation.own_ports {
        let since = crate::time::wall_clock(*since).strftime("%F %T UTC");
        found.push(Observation { evidence: format!("{}; since {since}", seen.evidence), ..(*seen).clone() });
    }
    for reason in [LB_WRONG_PATH, LB_WRONG_PROTOCOL] {
        let mistaken = |client: &&&HealthCheckClient| match client.ask {
            RequestKind::WrongPath(_) => reason == LB_WRONG_PATH,
            // Some load balancers make a bare connection as well as a proper check.
            RequestKind::ConnectOnly if regulars.iter().any(|it| it.is_check() && it.who.from == client.who.from) => {
                false
            }
            RequestKind::Tls | RequestKind::ConnectOnly | RequestKind::NotHttp => reason == LB_WRONG_PROTOCOL,
            _ => false,
        };
        found.extend(regulars.iter().find(mistaken).map(|client| Observation::warn(reason, describe(client))));
    }
    let checking: Vec<&HealthCheckClient> = regulars.iter().copied().filter(|client| client.is_check()).collect();
    if regulars.iter().all(|client| client.ask == RequestKind::Liveness) {
        found.extend(silence(situation, regulars.first().copied()));
    }
    found.extend(timing(situation, &checking));
    found
}

/// The check's result where there is no problem.
pub fn summary(clients: &ClientTable, now: Uptime) -> Observation {
    let checker = clients.active(now).find(|client| client.is_check());
    Observation::pass(checker.map_or("checked from outside".into(), describe))
}

fn describe(client: &HealthCheckClient) -> String {
    match client.count {
        0 | 1 => format!("{} {}", client.who.from, client.ask),
        _ => format!("every {}, {} {}", human(client.interval()), client.who.from, client.ask),
    }
}

fn silence(situation: &Situation<'_>, only_liveness: Option<&HealthCheckClient>) -> Option<Observation> {
    let Situation { clients, now, port, .. } = *situation;
    // It may be a load balancer that has only begun. Every scanner asks for `/` once.
    let promising =
        |it: &HealthCheckClient| it.is_check() && (it.count > 1 || it.ask != RequestKind::Verdict("/".into()));
    let stopped = clients.all().into_iter().filter(|it| it.is_check() && it.is_regular()).max_by_key(|it| it.last);
    if clients.active(now).any(|it| promising(it) && (stopped.is_none() || it.count > 1)) {
        return None;
    }
    let ago = |at: Uptime| human(now.saturating_sub(at));
    let mut evidence = match (stopped, clients.last_check) {
        (Some(it), _) => {
            format!("checks of port {port} have stopped: the last came {} ago, from {}", ago(it.last), it.who.from)
        }
        (None, Some((who, at))) => {
            format!("nobody checks port {port} regularly; the last request came {} ago, from {}", ago(at), who.from)
        }
        (None, None) => format!("no check has come to port {port} from outside in this boot"),
    };
    if let Some(client) = only_liveness {
        evidence += &format!("; {}, which is 200 even on a broken node", describe(client));
    }
    Some(Observation::warn(NO_LB_CHECKS, evidence))
}

fn timing(situation: &Situation<'_>, checking: &[&HealthCheckClient]) -> Vec<Observation> {
    let fall = situation.lb_fall;
    let pace = |client: &HealthCheckClient| {
        let eject = client.interval() * fall;
        format!(
            "{} checks every {}, so at {fall} failures (`lb_fall`) it ejects the node in {} and a drain takes {}",
            client.who.from,
            human(client.interval()),
            human(eject),
            human(time_to_drain(client, fall))
        )
    };
    let mut found = Vec::new();
    let mut warn = |problem: String, client: Option<&HealthCheckClient>, cure: &str| {
        let pace = client.map(|client| format!("{}; ", pace(client))).unwrap_or_default();
        found.push(Observation::warn(LB_TIMING, format!("{problem}: {pace}{cure}")));
    };
    let fastest = checking.iter().copied().min_by_key(|client| client.interval());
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

    let slowest = checking.iter().copied().max_by_key(|client| client.interval());
    let needed = slowest.map(|client| time_to_drain(client, fall)).unwrap_or_default();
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

fn time_to_drain(client: &HealthCheckClient, fall: u32) -> Duration {
    client.interval() * fall + IN_FLIGHT
}
