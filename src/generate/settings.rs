//! The config file that an installer writes: a preset, the user's files over it, and `--port` over those.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use crate::config::{Config, PortEntry, TrafficPort, files};

type Table = Map<String, Value>;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Preset {
    /// Typhoon workers: checked on 10254, with any ingress on 443
    Typhoon,
    /// k3s with Traefik and ServiceLB, and a port for TCP checks
    K3s,
    /// EKS nodes with the VPC CNI
    Eks,
    /// kubeadm workers behind your own load balancer, on NodePorts
    Kubeadm,
    /// API server and etcd, behind TCP checks
    ControlPlane,
}

impl Preset {
    fn text(self) -> &'static str {
        match self {
            Self::Typhoon => include_str!("../../config/presets/typhoon.toml"),
            Self::K3s => include_str!("../../config/presets/k3s.toml"),
            Self::Eks => include_str!("../../config/presets/eks.toml"),
            Self::Kubeadm => include_str!("../../config/presets/kubeadm.toml"),
            Self::ControlPlane => include_str!("../../config/presets/control-plane.toml"),
        }
    }
}

/// Valid settings, as the text of one file. It is ASCII, and no value spans lines, so any format can embed it.
pub fn merge(preset: Option<Preset>, in_pod: bool, file: Option<&Path>, ports: &[TrafficPort]) -> Result<String> {
    let mut table: Table = toml::from_str(preset.map_or("", Preset::text))?;
    if in_pod {
        // A pod cannot read units. It finds the kubelet by its port, and runs only if the runtime does.
        let checks = table.entry("checks").or_insert(json!({}));
        checks["runtime"] = json!({"role": "off"});
        if checks["kubelet"]["unit"].is_string() {
            checks["kubelet"] = json!({});
        }
    }
    // A mistake in the user's files is best reported by the loader, which names the file and the line.
    let explain = |error| file.and_then(|file| Config::load(Some(file)).err()).unwrap_or(error);
    for path in if file.is_some() { files::list(file)? } else { Vec::new() } {
        let later = toml::from_str(&files::read(&path)?).map_err(|error| explain(error.into()))?;
        overlay(&mut table, later, "").with_context(|| path.display().to_string())?;
    }
    if !ports.is_empty() {
        let entries = BTreeSet::from_iter(ports.iter().map(|port| &port.0)).into_iter().map(|entry| match entry {
            PortEntry::Number(spec) if spec.address.is_none() => json!(spec.port),
            PortEntry::Number(spec) => json!(spec.to_string()),
            PortEntry::Service(name) => json!(name),
        });
        table.insert("ports".into(), entries.collect());
    }
    let mut text = String::new();
    write_table(&table, "", &mut text);
    Config::from_text(&text, "the generated config").map_err(explain)?;
    Ok(text)
}

/// Overrides key by key, as a later file does in the daemon.
fn overlay(table: &mut Table, later: Table, parent: &str) -> Result<()> {
    for (key, value) in later {
        let key = match parent {
            "checks" | "headers" => key.to_lowercase(),
            _ => key.to_lowercase().replace('-', "_"),
        };
        match (table.entry(&key).or_insert(json!({})), value) {
            (Value::Object(old), Value::Object(new)) => overlay(old, new, &key)?,
            (Value::Array(old), Value::Array(new)) if key == "tcp_listener" => {
                old.retain(|old| new.iter().all(|new| new["listen"] != old["listen"]));
                old.extend(new);
            }
            (old, new) => {
                let is_path = ["_file", "_dir", "_socket"].iter().any(|ending| key.ends_with(ending));
                let is_relative = is_path && new.as_str().is_some_and(|path| !path.starts_with('/'));
                ensure!(!is_relative, "`{key}` must be an absolute path on the node, as only the settings are copied");
                *old = new;
            }
        }
    }
    Ok(())
}

/// The toml crate's writer is not used, because it breaks strings over lines and keeps non-ASCII characters.
fn write_table(table: &Table, prefix: &str, text: &mut String) {
    for (key, value) in table.iter().filter(|(_, value)| !value.is_object()) {
        *text += &format!("{} = {}\n", bare(key), inline(value));
    }
    for (key, child) in table.iter().filter_map(|(key, value)| Some((bare(key), value.as_object()?))) {
        if child.is_empty() || !child.values().all(Value::is_object) {
            *text += &format!("[{prefix}{key}]\n");
        }
        write_table(child, &format!("{prefix}{key}."), text);
    }
}

fn inline(value: &Value) -> String {
    let list = |items: Vec<String>| items.join(", ");
    match value {
        Value::String(text) => quoted(text),
        Value::Array(items) => format!("[{}]", list(items.iter().map(inline).collect())),
        Value::Object(table) => {
            format!("{{ {} }}", list(table.iter().map(|(key, it)| format!("{} = {}", bare(key), inline(it))).collect()))
        }
        scalar => scalar.to_string(),
    }
}

fn bare(key: &str) -> String {
    let is_bare = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_bare { key.into() } else { quoted(key) }
}

fn quoted(text: &str) -> String {
    let escape = |c| match c {
        '"' | '\\' => format!("\\{c}"),
        ' '..='~' => c.to_string(),
        _ => format!("\\U{:08X}", u32::from(c)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
