//! `[kubernetes]`: which Node to watch, and where. In a pod, the environment fills in what the files leave out.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::fragment::{CheckTable, KubernetesTable};
use super::{HttpTarget, Trust};
use crate::text::printable;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[derive(Clone, Debug, PartialEq)]
pub struct NodeWatch {
    pub node: String,
    pub server: HttpTarget,
    pub token_file: Option<PathBuf>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// None if the watch is off. A config that is not `on_the_node` yet may leave the name to its pod.
pub(super) fn resolve(table: Option<KubernetesTable>, on_the_node: bool) -> Result<Option<NodeWatch>> {
    let from_pod = variable("NODEGATE_NODE");
    let Some(table) = table.or_else(|| from_pod.as_ref().map(|_| KubernetesTable::default())) else { return Ok(None) };
    let node = table.node.or(from_pod).map(|name| name.trim().to_lowercase());
    ensure!(node.is_some() || !on_the_node, "`node` is needed, unless NODEGATE_NODE is set");
    if let Some(name) = &node {
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
        ensure!(is_plain && (1..=253).contains(&name.len()), "`node` is not a Node's name: {:?}", printable(name, 80));
    }

    let in_cluster = variable("KUBERNETES_SERVICE_HOST").map(|host| {
        let port = variable("KUBERNETES_SERVICE_PORT").unwrap_or("443".into());
        if host.contains(':') { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") }
    });
    // Without a server of its own, the config is meant for a pod, though it may be validated elsewhere.
    let for_pod = in_cluster.is_some() || table.server.is_none();
    let url = table.server.or(in_cluster).unwrap_or("https://kubernetes.default.svc".into());
    let mut server = HttpTarget::from_url(&url, &CheckTable::default())
        .map_err(|_| anyhow!("`server` must look like \"https://10.0.0.1:6443\""))?;
    let mut token_file = table.token_file;
    if server.tls.is_some() {
        let of_pod = |name: &str| for_pod.then(|| Path::new(SERVICE_ACCOUNT).join(name));
        server.tls = Some(table.ca_file.or(of_pod("ca.crt")).map_or(Trust::System, Trust::CaFile));
        token_file = Some(token_file.or(of_pod("token")).context("`token_file` is needed outside a pod")?);
    } else {
        let host = &server.address.host;
        let is_local = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        ensure!(is_local, "`server` must be https, unless it is on loopback, so that the token stays secret");
        ensure!(table.ca_file.is_none(), "`ca_file` needs an https `server`");
    }
    Ok(node.map(|node| NodeWatch { node, server, token_file }))
}
