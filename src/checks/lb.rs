//! The `lb` warning: whether anybody checks us, how often, and for what.

use std::time::Duration;

use crate::clients::{ClientTable, HealthCheckClient, RequestKind};
use crate::health::Observation;
use crate::health::catalogue::node::{AUTO_REPAIR_RISK, LB_TIMING, LB_WRONG_PATH, LB_WRONG_PROTOCOL, NO_LB_CHECKS};
use crate::time::{Uptime, human};
use crate::well_known::PROXY_HEALTH_PORT;

/// nodegate counts as starved once it has run late this often within `LAG_WINDOW`.
const LAGS: usize = 3;
pub const LAG_WINDOW: Duration = Duration::from_secs(300);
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
    /// How late the evaluation loop has run within `LAG_WINDOW`, each time that it was `STARVED`.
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

/// For a check port that clouds also use to decide whether to replace a machine.
pub fn auto_repair_risk(port: u16) -> Option<Observation> {
    let evidence = format!(
        "nodegate answers on port {port}, kube-proxy's usual health port. An auto-repair check of its /healthz would \
         replace this machine whenever it is drained or not ready; point such checks at /livez"
    );
    (port == PROXY_HEALTH_PORT).then(|| Observation::warn(AUTO_REPAIR_RISK, evidence))
}

/// The check's result where there is no problem.
pub fn summary(clients: &ClientTable, now: Uptime) -> Observation {
    let checker = clients.active(now).find(|client| client.is_check());
    Observation::pass(checker.map_or("the node is checked from outside".into(), describe))
}

fn describe(client: &HealthCheckClient) -> String {
    match client.count {
        0 | 1 => format!("{} {}", client.who.from, client.ask),
        _ => format!("{} comes every {} and {}", client.who.from, human(client.interval()), client.ask),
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
    let mut found = Vec::new();
    if let (LAGS.., Some(worst)) = (situation.lags.len(), situation.lags.iter().max()) {
        found.push(format!(
            "nodegate is short of CPU and has run up to {} late. Free some CPU; until then, a check whose timeout is \
             under {}s may fail",
            human(*worst),
            worst.as_secs() + 2
        ));
    }
    let is_hasty = |it: &&&HealthCheckClient| {
        let usual = it.usual_interval().is_some_and(|interval| interval < TOO_OFTEN * 10);
        usual && it.count > 200 && it.last.saturating_sub(it.first) < TOO_OFTEN * it.count.min(1 << 31) as u32
    };
    if let Some(client) = checking.iter().find(is_hasty) {
        let from = client.who.from;
        found.push(format!("{from} checks so often that any hiccup ejects the node. Set its interval to 2s or more"));
    }
    let slowest = checking.iter().filter_map(|it| Some((it.usual_interval()?, it.who.from))).max();
    found.extend(slowest.and_then(|(interval, from)| {
        let (fall, needed) = (situation.lb_fall, interval * situation.lb_fall + IN_FLIGHT);
        let enough = needed.as_secs() + 5;
        let limit = match situation.shutdown_delay.filter(|delay| *delay < needed) {
            Some(Duration::ZERO) => {
                "nodegate cannot delay a shutdown. Check that systemd-logind and nodegate-inhibit.socket are running"
                    .into()
            }
            Some(delay) => format!(
                "logind holds a shutdown for only {}. Check more often, or set InhibitDelayMaxSec={enough} in \
                 /etc/systemd/logind.conf.d/zz-nodegate.conf and restart systemd-logind",
                human(delay)
            ),
            None if situation.drain_timeout < needed => format!(
                "it gives up after {}. Check more often, or set drain_timeout = \"{enough}s\"",
                human(situation.drain_timeout)
            ),
            None => return None,
        };
        let (interval, needed) = (human(interval), human(needed));
        Some(format!("{from} checks every {interval}, so with `lb_fall` at {fall} a drain takes {needed}, but {limit}"))
    }));
    found.into_iter().map(|evidence| Observation::warn(LB_TIMING, evidence)).collect()
}

/// For requests that were sent just before the load balancer acted.
pub const IN_FLIGHT: Duration = Duration::from_secs(1);
