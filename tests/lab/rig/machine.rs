//! What the lab needs from the machine, and what a test does without it.

use std::env;
use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

const FOR_EVERY_LAB: &str = "bash unshare nsenter setpriv ip tc nft xtables-nft-multi xtables-legacy-multi conntrack \
    ipset sysctl nginx haproxy curl dnsmasq prometheus promtool tcpdump";
const FOR_A_CLUSTER: &str = "etcd openssl kube-apiserver kube-proxy kubectl traefik portmap";

/// PATH, then the places where `tests/setup` and distributions put the lab's programs.
pub fn search_path() -> OsString {
    let home = PathBuf::from(env::var_os("HOME").unwrap_or_default());
    let own = env::var_os("PATH").unwrap_or_default();
    let system = ["/usr/sbin", "/sbin", "/usr/lib/cni", "/opt/cni/bin"].map(PathBuf::from);
    let cached = ["k8s", "traefik"].map(|prefix| home.join(".cache/nodegate").join(prefix).join("bin"));
    env::join_paths(env::split_paths(&own).chain(system).chain(cached)).unwrap()
}

/// The nodegate under test: the one built with the tests, unless `NODEGATE_BIN` names another.
pub fn program() -> PathBuf {
    let path = env::var_os("NODEGATE_BIN").unwrap_or(env!("CARGO_BIN_EXE_nodegate").into());
    std::fs::canonicalize(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

pub fn check(cluster: bool) -> Result<(), String> {
    if !rustix::process::geteuid().is_root() {
        return Err("the lab needs root; use tests/run".into());
    }
    let path = search_path();
    let missing: Vec<_> = FOR_EVERY_LAB
        .split_whitespace()
        .chain(FOR_A_CLUSTER.split_whitespace().filter(|_| cluster))
        .filter(|program| !env::split_paths(&path).any(|dir| dir.join(program).is_file()))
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

/// Says why the calling test did not run. Under CI that is a failure.
pub fn skip(why: &str) {
    assert!(env::var_os("CI").is_none(), "cannot run: {why}");
    let line = format!("SKIPPED {}: {why}\n", std::thread::current().name().unwrap_or("test"));
    // The test harness would hide `eprintln!` from a passing test.
    let _ = std::io::stderr().write_all(line.as_bytes());
}
