//! From `[checks.NAME]` tables to what each check probes and how much say it has.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::fragment::CheckTable;
use super::values::{Kind, RoleName};
use super::{HostPort, HttpTarget, MAX_PORTS, NodeWatch};
use crate::health::catalogue::checks::{INGRESS_DOWN, KUBELET_DOWN, PROXY_DOWN, RUNTIME_DOWN};
use crate::health::{Policy, Presence, Role, names};
use crate::text::{printable, suggestion};

const MAX_CHECKS: usize = 2000;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
const BUILT_IN: [&str; 11] = [
    names::RUNTIME,
    names::KUBELET,
    names::SERVICE_PROXY,
    names::INGRESS,
    names::NODEPORTS,
    names::API_SERVER,
    names::DNS,
    names::HOST,
    names::LB,
    names::NODEGATE,
    names::NODE_WATCH,
];
const HTTP_KEYS: &[&str] = &["url", "host", "headers", "status", "body", "ca_file", "verify"];

#[derive(Clone, Debug, PartialEq)]
pub enum Probe {
    Runtime {
        unit: Option<String>,
    },
    Kubelet {
        url: Option<HttpTarget>,
        unit: Option<String>,
    },
    /// `url` is its health endpoint, if that has moved. `address` is a ClusterIP whose working proves a rule sync.
    ServiceProxy {
        url: Option<HttpTarget>,
        address: Option<HostPort>,
    },
    Ingress {
        url: Option<HttpTarget>,
    },
    Port {
        exchange: Option<HttpTarget>,
    },
    NodePorts,
    ApiServer,
    ClusterDns,
    Host,
    Lb,
    Nodegate,
    NodeWatch(Box<NodeWatch>),
    Http(HttpTarget),
    Tcp(HostPort),
    Dns {
        server: HostPort,
        query: String,
    },
    Unit(String),
    Exec(Vec<String>),
}

impl Probe {
    /// The unit that the config names for it.
    pub fn unit(&self) -> Option<&str> {
        match self {
            Self::Unit(unit) | Self::Runtime { unit: Some(unit) } | Self::Kubelet { unit: Some(unit), .. } => {
                Some(unit)
            }
            _ => None,
        }
    }

    pub fn is_built_in(&self) -> bool {
        !matches!(self, Self::Http(_) | Self::Tcp(_) | Self::Dns { .. } | Self::Unit(_) | Self::Exec(_))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct CheckConfig {
    pub probe: Probe,
    pub policy: Policy,
    pub interval: Duration,
    pub timeout: Duration,
    /// The operator gave it a role or a target, so discovery does not decide how much it matters.
    pub pinned: bool,
}

/// The limit is on the user's own checks. The built-in ones and those of the ports come on top.
pub fn limit_count<'a>(names: impl Iterator<Item = &'a str>, file: &Path) -> Result<()> {
    let (ports, own): (Vec<_>, Vec<_>) =
        names.filter(|name| !BUILT_IN.contains(name)).partition(|name| name.starts_with(names::PORT_PREFIX));
    ensure!(own.len() <= MAX_CHECKS, "{}: more than {MAX_CHECKS} checks", file.display());
    ensure!(ports.len() <= MAX_PORTS, "{}: more than {MAX_PORTS} ports", file.display());
    Ok(())
}

/// `ports` are the names of the checks that the key `ports` asks for.
pub fn resolve(
    mut tables: BTreeMap<String, CheckTable>,
    ports: &[String],
    watch: Option<&NodeWatch>,
    origins: &BTreeMap<String, String>,
) -> Result<BTreeMap<String, CheckConfig>> {
    for name in BUILT_IN.map(String::from).into_iter().chain(ports.iter().cloned()) {
        tables.entry(name).or_default();
    }
    tables.retain(|name, table| name != names::NODE_WATCH || watch.is_some() || table.kind.is_some());
    let mut checks = BTreeMap::new();
    for (name, table) in tables {
        let prefix = format!("checks.{name}");
        let context = |key: &str| {
            let place = origins.get(&format!("{prefix}.{key}")).or(origins.get(&prefix));
            format!("{}: {}", place.map_or("the defaults", String::as_str), printable(&prefix, 80))
        };
        if table.role == Some(RoleName(None)) && BUILT_IN.contains(&name.as_str()) {
            continue;
        }
        let (check, takes) = resolve_one(&name, &table, ports, watch).map_err(|error| {
            // A message that starts with a key in backticks is about that key's line.
            let message = error.to_string();
            anyhow!(
                "{}: {message}",
                context(message.strip_prefix('`').and_then(|rest| rest.split('`').next()).unwrap_or(""))
            )
        })?;
        let own = format!("{prefix}.");
        for key in origins.range(own.clone()..).map_while(|(key, _)| key.strip_prefix(&own)) {
            let key = key.split('.').next().unwrap_or(key);
            let common = ["kind", "role", "interval", "timeout", "fall", "rise"];
            let all = [&common[1..], &takes].concat().join(", ");
            ensure!(
                common.contains(&key) || takes.contains(&key),
                "{}: `{key}` does not apply here; this check takes {all}",
                context(key)
            );
        }
        if table.role != Some(RoleName(None)) {
            checks.insert(name, check);
        }
    }
    Ok(checks)
}

/// Also returns the keys that this kind of check takes.
fn resolve_one(
    name: &str,
    table: &CheckTable,
    ports: &[String],
    watch: Option<&NodeWatch>,
) -> Result<(CheckConfig, Vec<&'static str>)> {
    let (probe, takes) = match (&table.kind, watch) {
        (Some(kind), _) => user_probe(name, kind.0, table)?,
        (None, Some(watch)) if name == names::NODE_WATCH => (Probe::NodeWatch(watch.clone().into()), vec![]),
        (None, _) => built_in_probe(name, table, ports)?,
    };
    let seconds = Duration::from_secs;
    let remembered = Presence::Remembered;
    let (role, presence, interval, fall) = match &probe {
        Probe::Runtime { .. } => (Role::Boot, remembered(RUNTIME_DOWN), 2, 2),
        Probe::Kubelet { .. } => (Role::Boot, remembered(KUBELET_DOWN), 1, 2),
        Probe::ServiceProxy { .. } => (Role::Boot, remembered(PROXY_DOWN), 1, 2),
        Probe::Ingress { .. } => (Role::Gate, remembered(INGRESS_DOWN), 1, 2),
        // The data path confirms a failure by itself before it reports one.
        Probe::Port { .. } | Probe::NodePorts => (Role::Gate, Presence::Optional, 1, 1),
        Probe::ApiServer | Probe::ClusterDns => (Role::Warn, Presence::Optional, 10, 2),
        Probe::Host => (Role::Warn, Presence::Optional, 10, 1),
        Probe::Lb | Probe::Nodegate | Probe::NodeWatch(_) => (Role::Warn, Presence::Optional, 1, 1),
        Probe::Http(_) | Probe::Tcp(_) => (Role::Gate, Presence::Optional, 1, 3),
        Probe::Unit(_) | Probe::Exec(_) => (Role::Gate, Presence::Optional, 2, 2),
        // Every node shares its DNS servers, so their failure would empty the pool.
        Probe::Dns { .. } => (Role::Warn, Presence::Optional, 2, 2),
    };
    let chosen_role = table.role.as_ref().and_then(|role| role.0);
    let targeted = table.url.is_some() || table.unit.is_some() || table.address.is_some();
    let pinned = targeted || chosen_role.is_some();
    let mut policy = Policy::new(chosen_role.unwrap_or(role), presence);
    if let Presence::Remembered(reason) = presence
        && (targeted || chosen_role == Some(Role::Gate))
    {
        policy.presence = Presence::Required(reason);
    }
    match probe {
        Probe::Runtime { .. } => policy.admits = targeted,
        Probe::NodePorts => policy.admits = ports.is_empty(),
        Probe::Kubelet { .. } => policy.grace = Some(seconds(30)),
        Probe::ServiceProxy { .. } => {
            (policy.grace, policy.needed_with_kubelet) = (Some(seconds(60)), ports.is_empty());
        }
        Probe::NodeWatch(_) => {
            ensure!(policy.role == Role::Warn, "`role` can only be warn or off: a dead API server would empty the pool")
        }
        Probe::Lb => {
            ensure!(policy.role == Role::Warn, "`role` can only be warn or off: a node that is out would stay out")
        }
        _ => {}
    }

    let interval = table.interval.as_ref().map_or(seconds(interval), |span| span.0);
    ensure!(interval >= SHORTEST_INTERVAL, "`interval` must be at least 50ms");
    let timeout = table.timeout.as_ref().map_or(seconds(2), |span| span.0);
    policy.period = interval + timeout;
    policy.fall = table.fall.as_ref().map_or(fall, |count| count.0);
    policy.rise = table.rise.as_ref().map_or(1, |count| count.0);
    Ok((CheckConfig { probe, policy, interval, timeout, pinned }, takes))
}

fn built_in_probe(name: &str, table: &CheckTable, ports: &[String]) -> Result<(Probe, Vec<&'static str>)> {
    let url = table.url.as_deref().map(|url| HttpTarget::from_url(url, table)).transpose()?;
    let url_keys = if url.is_some() { HTTP_KEYS } else { &["url"] };
    let unit = table.unit.as_deref().map(unit_name).transpose()?;
    Ok(match name {
        names::RUNTIME => (Probe::Runtime { unit }, vec!["unit"]),
        names::KUBELET if url.is_some() => (Probe::Kubelet { url, unit: None }, url_keys.to_vec()),
        names::KUBELET => (Probe::Kubelet { url, unit }, vec!["url", "unit"]),
        names::SERVICE_PROXY => {
            let address = table.address.as_deref().map(|text| address(text, None)).transpose()?;
            (Probe::ServiceProxy { url, address }, vec!["url", "address"])
        }
        names::INGRESS => (Probe::Ingress { url }, url_keys.to_vec()),
        names::NODEPORTS => (Probe::NodePorts, vec![]),
        names::API_SERVER => (Probe::ApiServer, vec![]),
        names::DNS => (Probe::ClusterDns, vec![]),
        names::HOST => (Probe::Host, vec![]),
        names::LB => (Probe::Lb, vec![]),
        names::NODEGATE => (Probe::Nodegate, vec![]),
        _ if name.starts_with(names::PORT_PREFIX) => {
            ensure!(ports.iter().any(|port| port == name), "this port is not in `ports`");
            let is_https = ["port/443", ":443", ":https", ":websecure"].iter().any(|end| name.ends_with(end));
            let exchange =
                table.path.as_deref().map(|path| HttpTarget::from_path(path, is_https, table)).transpose()?;
            let keys = [&["path"][..], if exchange.is_some() { &HTTP_KEYS[1..] } else { &[] }].concat();
            (Probe::Port { exchange }, keys)
        }
        _ => {
            bail!("needs a `kind` (http, tcp, dns, unit or exec), as it is not built in{}", suggestion(name, BUILT_IN))
        }
    })
}

fn user_probe(name: &str, kind: Kind, table: &CheckTable) -> Result<(Probe, Vec<&'static str>)> {
    let plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    ensure!(plain && name.len() <= 63, "a name is up to 63 letters, digits, `-` and `_`");
    fn needs<'a, T>(value: &'a Option<T>, key: &str) -> Result<&'a T> {
        value.as_ref().with_context(|| format!("this kind of check needs `{key}`"))
    }
    Ok(match kind {
        Kind::Http => (Probe::Http(HttpTarget::from_url(needs(&table.url, "url")?, table)?), HTTP_KEYS.to_vec()),
        Kind::Tcp => (Probe::Tcp(address(needs(&table.address, "address")?, None)?), vec!["address"]),
        Kind::Dns => {
            let (server, query) =
                (address(needs(&table.address, "address")?, Some(53))?, needs(&table.query, "query")?.trim());
            ensure!(is_dns_name(query), "`query` must be a DNS name, not {query:?}");
            (Probe::Dns { server, query: query.into() }, vec!["address", "query"])
        }
        Kind::Unit => (Probe::Unit(unit_name(needs(&table.unit, "unit")?)?), vec!["unit"]),
        Kind::Exec => {
            let command = needs(&table.command, "command")?;
            let runnable = command.first().is_some_and(|program| !program.is_empty());
            ensure!(runnable && !command.concat().contains('\0'), "`command` must be a program and its arguments");
            (Probe::Exec(command.clone()), vec!["command"])
        }
    })
}

pub(super) fn is_dns_name(name: &str) -> bool {
    let plain = |label: &str| !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    name.strip_suffix('.').unwrap_or(name).split('.').all(plain) && simple_dns::Name::new(name).is_ok()
}

fn address(text: &str, default_port: Option<u16>) -> Result<HostPort> {
    HostPort::parse(text.trim(), default_port).map_err(|error| anyhow!("`address`: {error}"))
}

/// As systemctl does, takes a name with no unit type for a service.
fn unit_name(text: &str) -> Result<String> {
    let name = text.trim();
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || ":-_.@\\".contains(c));
    ensure!(plain && (1..248).contains(&name.len()), "`unit` must be a systemd unit's name, not {name:?}");
    let types =
        ["service", "socket", "target", "mount", "automount", "swap", "timer", "path", "slice", "scope", "device"];
    let typed = name.rsplit_once('.').is_some_and(|(_, suffix)| types.contains(&suffix));
    Ok(if typed { name.into() } else { format!("{name}.service") })
}
