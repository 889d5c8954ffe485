//! Runs one check for as long as it is configured. Each has a task of its own, so none waits for another.

use std::time::Duration;

use anyhow::{Context as _, Result};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_rustls::TlsConnector;

use super::http::Client;
use super::ingress::Ingress;
use super::kubelet::Kubelet;
use super::service_proxy::ServiceProxy;
use super::{Context, api_server, dns, exec, host, port, tcp, tls, unit};
use crate::config::{CheckConfig, Config, HttpTarget, Probe, Trust};
use crate::health::catalogue::checks::PROBE_ERROR;
use crate::health::{Observation, Outcome};
use crate::time::ticks;
use crate::well_known::PROXY_METRICS_PORT;

/// Takes an observation and how long it took.
pub type Emit<'a> = &'a dyn Fn(Observation, Duration);

/// A slow check that starts to fail is run again this soon, to confirm it.
const CONFIRM_AFTER: Duration = Duration::from_secs(1);

pub struct Runner {
    pub name: String,
    pub check: CheckConfig,
    client: Option<Client>,
    /// Spreads hundreds of checks over their interval, so that they do not all wake at once.
    delay: Duration,
}

fn http_target(probe: &Probe) -> Option<&HttpTarget> {
    match probe {
        Probe::Http(target) => Some(target),
        Probe::Kubelet { url: target, .. }
        | Probe::ServiceProxy { url: target, .. }
        | Probe::Ingress { url: target }
        | Probe::Port { exchange: target } => target.as_ref(),
        _ => None,
    }
}

impl Runner {
    /// Reads the files that the checks need, so that a bad one is an error now and not a failure later.
    pub fn prepare(config: &Config) -> Result<Vec<Self>> {
        let mut connectors: Vec<(&Trust, TlsConnector)> = Vec::new();
        let mut runners = Vec::new();
        for ((name, check), place) in config.checks.iter().zip(0..) {
            let target = http_target(&check.probe);
            let trust = target.and_then(|target| target.tls.as_ref());
            if let Some(trust) = trust.filter(|trust| connectors.iter().all(|(known, _)| known != trust)) {
                connectors.push((trust, tls::connector(trust).with_context(|| format!("checks.{name}"))?));
            }
            let tls = connectors.iter().find(|(known, _)| Some(*known) == trust).map(|(_, tls)| tls.clone());
            let client = target.map(|target| Client::new(target.clone(), tls));
            let delay = if check.probe.is_built_in() { Duration::ZERO } else { Duration::from_millis(place % 1000) };
            runners.push(Self { name: name.clone(), check: check.clone(), client, delay });
        }
        Ok(runners)
    }

    /// Its CA file may have changed even though its settings have not.
    pub fn reads_files(&self) -> bool {
        http_target(&self.check.probe)
            .is_some_and(|target| target.tls.as_ref().is_some_and(|trust| *trust != Trust::Anybody))
    }

    /// `proven` says whether the check has passed in this boot.
    pub async fn run(&self, context: &Context, proven: &dyn Fn() -> bool, emit: Emit<'_>) {
        let (timeout, bus) = (self.check.timeout, &context.bus);
        let every = Schedule { interval: self.check.interval, delay: self.delay, emit, refresh: &context.refresh };
        match (&self.check.probe, &self.client) {
            (Probe::NodePorts, _) if !self.check.policy.admits => {
                every.run(async || Observation::absent("`ports` is set, so no sample of NodePorts is needed")).await;
            }
            (Probe::Port { .. } | Probe::NodePorts, client) => {
                Box::pin(port::run(&self.name, client.clone(), &self.check, context, emit)).await
            }
            (Probe::Runtime { unit }, _) => every.run(async || unit::runtime(unit.as_deref(), bus).await).await,
            (Probe::Kubelet { unit, .. }, client) => {
                let by_url = client.clone().map(Box::new).map(Kubelet::Url);
                let kubelet = by_url.or(unit.clone().map(Kubelet::Unit)).unwrap_or(Kubelet::Discovered);
                every.run(async || kubelet.observe(timeout, context).await).await;
            }
            (Probe::ServiceProxy { address, .. }, client) => {
                let mut proxy = Box::new(ServiceProxy::new(client.clone(), address.clone()));
                every.run(async move || proxy.observe(proven(), timeout, context).await).await;
            }
            (Probe::Ingress { .. }, client) => {
                let mut ingress = Box::new(Ingress::new(client.clone()));
                every.run(async move || ingress.observe(timeout, context).await).await;
            }
            (Probe::ApiServer, _) => {
                let mut known = context.api_server.subscribe();
                if context.has_listener(PROXY_METRICS_PORT).await {
                    let _ = tokio::time::timeout(timeout, known.wait_for(Option::is_some)).await;
                }
                // Starts over as soon as kube-proxy names one.
                loop {
                    tokio::select! {
                        () = every.run(async || api_server::observe(timeout, context).await) => {}
                        _ = known.changed() => {}
                    }
                }
            }
            (Probe::ClusterDns, _) => every.run(async || dns::cluster(&context.rules).await).await,
            (Probe::Host, _) => {
                let look = async || {
                    let state_dir = context.state_dir.clone();
                    let iptables = context.rules.run(|rules| rules.iptables_backends()).await;
                    // Not on the rules' thread, where a hung disk would hold up the probes.
                    let seen = tokio::task::spawn_blocking(move || host::observe(iptables, &state_dir)).await;
                    seen.unwrap_or_else(|error| Observation::unknown(PROBE_ERROR, error.to_string()))
                };
                every.run(look).await;
            }
            (Probe::Http(_), Some(client)) => every.run(async || client.observe(timeout, context).await).await,
            (Probe::Tcp(address), _) => every.run(async || tcp::observe(address, timeout, context).await).await,
            (Probe::Dns { server, query }, _) => {
                let look = async || match tcp::within(timeout, server, tcp::resolve(server)).await {
                    Ok(addresses) => dns::query(addresses[0], query, timeout).await,
                    Err(failure) => failure,
                };
                every.run(look).await;
            }
            (Probe::Unit(name), _) => every.run(async || unit::observe(name, bus).await).await,
            (Probe::Exec(argv), _) => every.run(async || exec::observe(argv, timeout, context).await).await,
            // The daemon observes these itself.
            (Probe::Lb | Probe::Nodegate | Probe::NodeWatch(_) | Probe::Http(_), _) => {}
        }
    }
}

struct Schedule<'a> {
    interval: Duration,
    delay: Duration,
    emit: Emit<'a>,
    refresh: &'a watch::Sender<u64>,
}

impl Schedule<'_> {
    async fn run(&self, mut look: impl AsyncFnMut() -> Observation) {
        let (mut ticks, mut passed) = (ticks(self.interval, self.delay), false);
        let mut refresh = self.refresh.subscribe();
        if !self.delay.is_zero() {
            sleep(self.delay).await;
        }
        loop {
            let started = Instant::now();
            let seen = Box::pin(look()).await;
            if passed && seen.outcome == Outcome::Warn && self.interval > CONFIRM_AFTER {
                ticks.reset_after(CONFIRM_AFTER);
            }
            passed = seen.passed();
            (self.emit)(seen, started.elapsed());
            tokio::select! {
                _ = ticks.tick() => {}
                _ = refresh.changed() => sleep(self.delay).await,
            }
        }
    }
}
