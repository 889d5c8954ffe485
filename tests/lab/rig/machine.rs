//! What the lab needs from the machine.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use super::common::search_path;
use super::common::{NODEGATE, is_installed};

const FOR_EVERY_LAB: &str = "bash unshare nsenter setpriv ip tc nft xtables-nft-multi xtables-legacy-multi conntrack \
    ipset sysctl nginx haproxy curl dnsmasq prometheus promtool tcpdump bridge";
const FOR_A_CLUSTER: &str = "etcd openssl kube-apiserver kube-proxy kubectl traefik portmap";

/// The nodegate under test: the one built with the tests, unless `NODEGATE_BIN` names another.
pub fn program() -> PathBuf {
    let path = env::var_os("NODEGATE_BIN").unwrap_or(NODEGATE.into());
    std::fs::canonicalize(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

pub fn check(cluster: bool) -> Result<(), String> {
    if !rustix::process::geteuid().is_root() {
        return Err("the lab needs root; use tests/run".into());
    }
    let missing: Vec<_> = FOR_EVERY_LAB
        .split_whitespace()
        .chain(FOR_A_CLUSTER.split_whitespace().filter(|_| cluster))
        .filter(|program| !is_installed(program))
        .collect();
    if !missing.is_empty() {
        return Err(format!("{} not installed; run tests/setup", missing.join(", ")));
    }
    if !Path::new("/dev/net/tun").exists() {
        return Err("this machine has no /dev/net/tun".into());
    }
    match Command::new("unshare").args(["--net", "--pid", "--fork", "--mount-proc", "true"]).output() {
        Ok(output) if output.status.success() => Ok(()),
        _ => Err("this machine does not let root create namespaces".into()),
    }
}
