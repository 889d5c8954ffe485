//! The `service-proxy` check: proof of a first rule sync, then liveness.

use std::path::Path;
use std::time::Duration;

use hyper::Uri;
use hyper::header::HeaderValue;
use tokio::time::Instant;

use super::http::Client;
use super::{Context, tcp};
use crate::config::{HostPort, HttpTarget, IDENTITY_HEADER};
use crate::health::catalogue::checks::{PROXY_DOWN, PROXY_NOT_SYNCED, PROXY_UNPROVEN, REFUSED, SELF_LOOP, UNREACHABLE};
use crate::health::{Observation, Outcome};
use crate::well_known::{PROXY_HEALTH_PORT, PROXY_METRICS_PORT};

/// Cilium's default, and Typhoon's choice.
const CILIUM_PORTS: [u16; 2] = [9879, 9876];
const SYNC_METRIC: &str = "kubeproxy_sync_proxy_rules_last_timestamp_seconds";
/// The page is large, so once it shows a sync it is read only to notice a quick restart.
const METRICS_AGAIN: Duration = Duration::from_secs(10);
/// By then the data path has seen what a first sync wrote, and holds the node until it has probed that.
const RULES_NOTICED: Duration = Duration::from_millis(700);
const MAX_LINE: usize = 4096;

pub struct ServiceProxy {
    health: Client,
    cluster_ip: Option<HostPort>,
    synced_as_of: Option<Instant>,
    has_looked: bool,
    has_met_cilium: bool,
}

#[derive(Default, Debug, PartialEq)]
struct Metrics {
    is_kube_proxy: bool,
    synced: bool,
    api_server: Option<HostPort>,
}

impl Metrics {
    fn read_line(&mut self, line: &str) {
        self.is_kube_proxy |= line.starts_with("kubeproxy_");
        if line.starts_with(SYNC_METRIC) {
            self.synced |=
                line.rsplit(' ').next().and_then(|value| value.parse::<f64>().ok()).is_some_and(|at| at > 0.0);
        } else if line.starts_with("rest_client_requests_total{") {
            let host = line.split_once("host=\"").and_then(|(_, rest)| rest.split('"').next());
            self.api_server = host.and_then(|host| HostPort::parse(host, Some(443)).ok());
        }
    }

    async fn fetch(timeout: Duration, context: &Context) -> Option<Self> {
        let (mut metrics, mut line) = (Self::default(), Vec::new());
        let mut read = |piece: &[u8]| {
            for part in piece.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(part);
                if part.ends_with(b"\n") || line.len() > MAX_LINE {
                    metrics.read_line(String::from_utf8_lossy(&line).trim_end());
                    line.clear();
                }
            }
            true
        };
        Client::loopback(PROXY_METRICS_PORT, "/metrics").stream(timeout, context, &mut read).await.ok()?;
        metrics.read_line(String::from_utf8_lossy(&line).trim_end());
        metrics.is_kube_proxy.then_some(metrics)
    }
}

impl ServiceProxy {
    /// `moved` is its health endpoint, where that is not on the usual port.
    pub fn new(moved: Option<Client>, cluster_ip: Option<HostPort>) -> Self {
        let health = moved.unwrap_or_else(|| Client::loopback(PROXY_HEALTH_PORT, "/healthz"));
        Self { health, cluster_ip, synced_as_of: None, has_looked: false, has_met_cilium: false }
    }

    /// `proven` is whether it has passed in this boot.
    pub async fn observe(&mut self, proven: bool, timeout: Duration, context: &Context) -> Observation {
        let awaited = std::mem::replace(&mut self.has_looked, true) && !proven;
        let mut alive = liveness(&self.health, timeout, context).await;
        if alive.outcome == Outcome::Unknown {
            return alive;
        }
        if !alive.passed() {
            self.synced_as_of = None;
        }
        let mut synced = self.synced_as_of.filter(|at| at.elapsed() < METRICS_AGAIN).map(|_| true);
        if synced.is_none()
            && alive.outcome != Outcome::Fail
            && let Some(metrics) = Metrics::fetch(timeout, context).await
        {
            synced = Some(metrics.synced);
            self.synced_as_of = metrics.synced.then(Instant::now);
            context.api_server.send_if_modified(|known| {
                metrics.api_server.filter(|told| known.as_ref() != Some(told)).map(|told| *known = Some(told)).is_some()
            });
        }
        if synced == Some(true) {
            if awaited {
                tokio::time::sleep(RULES_NOTICED).await;
            }
            return Observation::pass("kube-proxy is live and has synced its rules");
        }
        if synced.is_none()
            && let Some(agent) = self.cilium(proven, timeout, context).await
        {
            return agent;
        }
        if synced == Some(false) {
            let evidence = format!("kube-proxy has not synced since it started ({SYNC_METRIC} is 0)");
            // Once the node has rules, every kube-proxy that restarts during an API outage looks like this.
            alive = Observation::warn(PROXY_NOT_SYNCED, evidence);
        }
        if proven && alive.outcome != Outcome::Absent {
            return alive;
        }
        match (self.other_proof(timeout, context).await, alive.outcome) {
            (Some(proof), _) if !proven => Observation::pass(proof),
            // A proxy that has never shown a health port can only be known by its work.
            (Some(proof), _) if context.api_server.borrow().is_none() => Observation::pass(proof),
            (None, Outcome::Pass) => Observation::warn(
                PROXY_UNPROVEN,
                format!("{}, which it also does before its first sync", alive.evidence),
            ),
            (None, Outcome::Warn) if synced.is_some() => Observation { outcome: Outcome::Fail, ..alive },
            _ => alive,
        }
    }

    /// None unless Cilium stands in for kube-proxy.
    async fn cilium(&mut self, proven: bool, timeout: Duration, context: &Context) -> Option<Observation> {
        if context.has_listener(PROXY_METRICS_PORT).await {
            return None;
        }
        let agent = cilium_agent(timeout, context).await;
        self.has_met_cilium |= agent.is_some();
        let was_here = self.has_met_cilium || Path::new("/sys/class/net/cilium_host").exists();
        if !(proven && was_here) || agent.as_ref().is_some_and(Observation::passed) {
            return agent;
        }
        // Its programs stay in the kernel, and with no rules to read there may be no port to show that they work.
        let said = agent.map_or("the Cilium agent does not answer".into(), |seen| seen.evidence);
        Some(Observation::warn(PROXY_DOWN, format!("{said}; what it has programmed keeps forwarding")))
    }

    async fn other_proof(&self, timeout: Duration, context: &Context) -> Option<String> {
        match &self.cluster_ip {
            Some(address) => Some(tcp::observe(address, timeout, context).await)
                .filter(Observation::passed)
                .map(|seen| seen.evidence),
            None => context.report().await.proxy_proof.clone(),
        }
    }
}

/// Also notes whether the node is ineligible, which is a reason to drain and no fault.
async fn liveness(health: &Client, timeout: Duration, context: &Context) -> Observation {
    let address = &health.target.address;
    let ours = || {
        Observation::absent(format!(
            "nodegate itself answers on {address}; if kube-proxy runs here, give its health address as `url` under \
             [checks.service-proxy]"
        ))
    };
    let reply = match health.get(timeout, context).await {
        // During an upgrade, that may be another nodegate process.
        Ok(reply) if reply.headers.contains_key(IDENTITY_HEADER) => return ours(),
        Err(seen) if seen.reason == SELF_LOOP => return ours(),
        Ok(reply) => reply,
        Err(seen) if [REFUSED, UNREACHABLE].contains(&seen.reason) => {
            return Observation::absent(format!("no service proxy answers on {address}"));
        }
        Err(seen) if seen.outcome == Outcome::Unknown => return seen,
        Err(seen) => return Observation::fail(PROXY_DOWN, seen.evidence),
    };
    let body: serde_json::Value = serde_json::from_str(&reply.body).unwrap_or_default();
    context.ineligible.set(body["nodeEligible"] == false);
    let said = format!("{} answers {}", health.target, reply.status);
    if reply.status == 200 {
        return Observation::pass(said);
    }
    let mut live = health.clone();
    live.target.path = Uri::from_static("/livez");
    match live.get(timeout, context).await.map(|reply| reply.status) {
        Ok(200) => Observation::pass("kube-proxy is live"),
        // Cilium has no /livez, and its /healthz also fails when only the API server does.
        Ok(404) => Observation::warn(PROXY_DOWN, said),
        _ => Observation::fail(PROXY_DOWN, said),
    }
}

/// Cilium's agent is healthy only once its data path is up, and it leaves no rules to look for.
async fn cilium_agent(timeout: Duration, context: &Context) -> Option<Observation> {
    for port in CILIUM_PORTS {
        let mut target = HttpTarget::loopback(port, "/healthz");
        target.headers.insert("require-k8s-connectivity", HeaderValue::from_static("false"));
        let said = |status: u16| format!("the Cilium agent answers {status} on port {port}");
        match Client::new(target, None).get(timeout, context).await {
            Ok(reply) if reply.status == 200 && reply.body.is_empty() => return Some(Observation::pass(said(200))),
            Ok(reply) if reply.status >= 500 && reply.body.is_empty() => {
                return Some(Observation::fail(PROXY_DOWN, said(reply.status)));
            }
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(page: &str) -> Metrics {
        let mut metrics = Metrics::default();
        page.lines().for_each(|line| metrics.read_line(line));
        metrics
    }

    #[test]
    fn a_sync_in_any_family_is_proof() {
        assert!(!read(&format!("# HELP {SYNC_METRIC} 1\n{SYNC_METRIC} 0")).synced);
        assert!(read(&format!("{SYNC_METRIC} 1.7e+09")).synced);
        assert!(
            read(&format!("{SYNC_METRIC}{{ip_family=\"IPv4\"}} 1.7e+09\n{SYNC_METRIC}{{ip_family=\"IPv6\"}} 0")).synced
        );
    }

    #[test]
    fn learns_the_api_server() {
        let metrics = read("rest_client_requests_total{code=\"200\",host=\"api.example\",method=\"GET\"} 4");
        assert_eq!(metrics.api_server.unwrap().to_string(), "api.example:443");
    }
}
