//! Whether a test can run here, and where the setup scripts put the tools.

use std::env;
use std::io::Write;
use std::path::{Path, PathBuf};

pub fn cache() -> PathBuf {
    env::var_os("NODEGATE_CACHE").map_or_else(|| env::home_dir().unwrap().join(".cache/nodegate"), PathBuf::from)
}

/// A file of this repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// `PATH`, then the places where distributions and the setup scripts put the tools.
pub fn search_path() -> String {
    let cached = ["k8s", "traefik", "actionlint"].map(|tool| format!(":{}/{tool}/bin", cache().display())).concat();
    format!("{}:/usr/sbin:/sbin:/usr/lib/cni:/opt/cni/bin{cached}", env::var("PATH").unwrap_or_default())
}

fn is_installed(program: &str) -> bool {
    env::split_paths(&search_path()).any(|dir| dir.join(program).is_file())
}

/// Says why the calling test did not run. Under CI that is a failure.
pub fn skip(why: &str) {
    assert!(env::var_os("CI").is_none(), "cannot run: {why}");
    let line = format!("SKIPPED {}: {why}\n", std::thread::current().name().unwrap_or("test"));
    // The test harness would hide `eprintln!` from a passing test.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// `None` means that the test has been skipped, and should return.
pub fn need(met: bool, what: &str) -> Option<()> {
    if !met {
        skip(&format!("needs {what}"));
    }
    met.then_some(())
}

pub fn programs(names: &[&str]) -> Option<()> {
    names.iter().try_for_each(|name| need(is_installed(name), &format!("{name}, which tests/run installs")))
}
