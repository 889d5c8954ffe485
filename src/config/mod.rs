//! Configuration in three stages: files are read as fragments, merged, and validated into `Config`.

mod checks;
pub(crate) mod files;
mod fragment;
mod http;
mod kubernetes;
mod loader;
mod paths;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use hyper::header::HeaderName;
use tracing::Level;

pub use checks::{CheckConfig, Probe};
pub use files::open as open_file;
pub use http::{Expect, HttpTarget, Trust};
pub use kubernetes::NodeWatch;
pub use loader::{Loader, Sources};
pub use paths::{control_socket_for_client, create_file, prepare_dir, replace_file};
pub use values::{HostPort, PortEntry, TrafficPort};

use crate::datapath::PortSpec;
use crate::health::names;
use crate::text::suggestion;
use crate::well_known::CHECK_PORT;
use fragment::Fragment;

pub const DEFAULT_FILE: &str = "/etc/nodegate/nodegate.toml";
pub const VERDICT_PATHS: [&str; 3] = ["/healthz", "/readyz", "/"];
pub const CHECK_PATH_PREFIX: &str = "/healthz/";
pub const LIVENESS_PATH: &str = "/livez";
/// Marks this process's requests and responses, so that it knows when it is talking to itself.
pub const IDENTITY_HEADER: HeaderName = HeaderName::from_static("x-nodegate");

const MAX_PORTS: usize = 256;
const MAX_PEERS: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct TcpListener {
    pub listen: SocketAddr,
    pub path: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The files that were read, in order.
    pub files: Vec<PathBuf>,
    pub listen: SocketAddr,
    pub metrics_listen: Option<SocketAddr>,
    pub state_dir: PathBuf,
    pub control_socket: PathBuf,
    pub ports: Vec<PortSpec>,
    /// The entries of `ports` that name a Service.
    pub services: Vec<String>,
    /// Those to ask besides the ones that are found. None is `off`.
    pub peers: Option<Vec<HostPort>>,
    pub aliases: Vec<String>,
    pub outside_probe: bool,
    pub log_level: Level,
    pub lb_fall: u32,
    pub drain_timeout: Duration,
    pub recovery_deadline: Duration,
    pub tcp_listeners: Vec<TcpListener>,
    /// Every check that is not turned off, built-in ones included.
    pub checks: BTreeMap<String, CheckConfig>,
}

impl Config {
    /// Reads `file`, or the default file if there is one, and the drop-ins beside it.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        Loader { file: file.map(Into::into), ports: Vec::new() }.load().map(|(config, _)| config)
    }

    /// Validates text that is not in a file yet; `name` stands for it in errors.
    pub fn from_text(text: &str, name: &str) -> Result<Self> {
        let mut merged = Fragment::default();
        merged.absorb(text, Path::new(name))?;
        Self::validate(merged, Vec::new())
    }

    fn validate(merged: Fragment, files: Vec<PathBuf>) -> Result<Self> {
        let any = |port: u16| SocketAddr::new(std::net::Ipv6Addr::UNSPECIFIED.into(), port);
        let origin = |key: &str| merged.origins.get(key).cloned().unwrap_or_else(|| "the defaults".into());
        let (mut ports, mut services, mut port_checks) = (Vec::new(), Vec::new(), Vec::new());
        for entry in BTreeSet::from_iter(merged.ports.into_iter().flat_map(|list| list.0).map(|port| port.0)) {
            match entry {
                PortEntry::Number(spec) => {
                    port_checks.push(names::port(spec.port));
                    ports.push(spec);
                }
                PortEntry::Service(name) => {
                    port_checks.push(names::port(&name));
                    services.push(name);
                }
            }
        }
        ensure!(port_checks.len() <= MAX_PORTS, "{}: more than {MAX_PORTS} ports", origin("ports"));

        let watch = kubernetes::resolve(merged.kubernetes, !files.is_empty()).map_err(|error| {
            anyhow::anyhow!("{}: {error}", merged.origins.get("kubernetes").map_or("NODEGATE_NODE", String::as_str))
        })?;
        let listen = merged.listen.map_or(any(CHECK_PORT), |listen| listen.0);
        let peers = merged.peers.map(|list| list.0).unwrap_or_default();
        ensure!(
            peers.len() <= MAX_PEERS,
            "{}: more than {MAX_PEERS} peers; one DNS name can stand for many",
            origin("peers")
        );
        ensure!(
            peers.len() < 2 || peers.iter().all(|peer| peer.0.is_some()),
            "{}: `peers` is either \"off\" or a list",
            origin("peers")
        );
        let on_check_port =
            |peer: HostPort| HostPort { port: if peer.port == 0 { listen.port() } else { peer.port }, ..peer };
        let (default_state, default_socket) = paths::defaults();
        let config = Self {
            files,
            listen,
            peers: peers.into_iter().map(|peer| peer.0.map(on_check_port)).collect(),
            metrics_listen: merged.metrics_listen.map_or(Some(any(10271)), |listen| listen.0),
            state_dir: merged.state_dir.unwrap_or(default_state),
            control_socket: merged.control_socket.unwrap_or(default_socket),
            aliases: merged.aliases.iter().flat_map(|list| &list.0).map(|path| path.0.clone()).collect(),
            outside_probe: merged.outside_probe.is_none_or(|flag| flag.0),
            log_level: merged.log_level.map_or(Level::INFO, |level| level.0),
            lb_fall: merged.lb_fall.map_or(4, |count| count.0),
            drain_timeout: merged.drain_timeout.map_or(Duration::from_secs(120), |span| span.0),
            recovery_deadline: merged.recovery_deadline.map_or(Duration::from_secs(600), |span| span.0),
            tcp_listeners: (merged.tcp_listener.into_iter())
                .map(|it| TcpListener { listen: it.listen.0, path: it.path.map_or("/healthz".into(), |path| path.0) })
                .collect(),
            checks: checks::resolve(merged.checks, &port_checks, watch.as_ref(), &merged.origins)?,
            ports,
            services,
        };
        config.check_paths(&origin)?;
        config.check_ports(&origin)?;
        Ok(config)
    }

    pub fn has_ports(&self) -> bool {
        !(self.ports.is_empty() && self.services.is_empty())
    }

    /// Every address that nodegate binds, with its key.
    pub fn bindings(&self) -> impl Iterator<Item = (&'static str, SocketAddr)> {
        let metrics = self.metrics_listen.map(|address| ("metrics_listen", address));
        let listeners = self.tcp_listeners.iter().map(|listener| ("tcp_listener", listener.listen));
        [("listen", self.listen)].into_iter().chain(metrics).chain(listeners)
    }

    fn check_paths(&self, origin: &dyn Fn(&str) -> String) -> Result<()> {
        for alias in &self.aliases {
            let check = alias.strip_prefix(CHECK_PATH_PREFIX).unwrap_or_default();
            let taken =
                alias == LIVENESS_PATH || self.checks.contains_key(check) || check.starts_with(names::PORT_PREFIX);
            ensure!(!taken, "{}: the alias {alias:?} already has a meaning of its own", origin("aliases"));
        }
        let fixed = VERDICT_PATHS.iter().chain([&LIVENESS_PATH]).map(|path| path.to_string());
        let of_checks = self.checks.keys().map(|name| format!("{CHECK_PATH_PREFIX}{name}"));
        let served: Vec<String> = fixed.chain(self.aliases.iter().cloned()).chain(of_checks).collect();
        for TcpListener { path, .. } in &self.tcp_listeners {
            if !served.contains(path) && port_of_path(path).is_none() {
                let hint = suggestion(path, served.iter().map(String::as_str));
                bail!("{}: nodegate does not serve the path {path:?}{hint}", origin("tcp_listener"));
            }
        }
        Ok(())
    }

    fn check_ports(&self, origin: &dyn Fn(&str) -> String) -> Result<()> {
        let bindings: Vec<_> = self.bindings().collect();
        for (index, (key, address)) in bindings.iter().enumerate() {
            let port = address.port();
            if let Some((other, _)) =
                bindings[..index].iter().find(|(_, other)| covers(*other, *address) || covers(*address, *other))
            {
                let place = [key, other].into_iter().map(|key| origin(key)).find(|place| place.contains(':'));
                bail!("{}: `{key}` and `{other}` both use port {port}", place.unwrap_or_default());
            }
            let is_traffic = |spec: &PortSpec| spec.port == port && spec.address.is_none();
            ensure!(
                !self.ports.iter().any(is_traffic),
                "{}: port {port} is nodegate's own `{key}`; `ports` are where the load balancer sends traffic",
                origin("ports")
            );
        }
        Ok(())
    }
}

/// The keys of the file and of a check, for the test of the reference page.
pub fn keys() -> impl Iterator<Item = &'static str> {
    Fragment::KEYS.iter().chain(fragment::CheckTable::KEYS).chain(fragment::KubernetesTable::KEYS).copied()
}

/// Whether a socket bound to `bound` would take connections meant for `address` on this machine.
pub fn covers(bound: SocketAddr, address: SocketAddr) -> bool {
    let any = bound.ip().is_unspecified() && (bound.is_ipv6() || address.is_ipv4());
    bound.port() == address.port() && (any || bound.ip() == address.ip())
}

/// N of `/healthz/port/N`.
pub fn port_of_path(path: &str) -> Option<u16> {
    let digits = path.strip_prefix(CHECK_PATH_PREFIX)?.strip_prefix(names::PORT_PREFIX)?;
    digits.parse().ok().filter(|port: &u16| *port != 0 && port.to_string() == digits)
}

/// Paths are served with or without a slash at the end.
pub fn canonical_path(path: &str) -> &str {
    path.strip_suffix('/').filter(|rest| !rest.is_empty()).unwrap_or(path)
}

#[cfg(test)]
mod tests;
