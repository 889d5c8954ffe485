//! Whether a test can run here, and where `tests/guest/setup` put its tools.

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

/// `PATH`, followed by the cached tools.
pub fn search_path() -> String {
    let cached = ["k8s", "actionlint"].map(|tool| format!(":{}/{tool}/bin", cache().display())).concat();
    format!("{}:/usr/sbin:/sbin{cached}", env::var("PATH").unwrap_or_default())
}

/// `None` skips the test, aloud. Under CI nothing may be skipped.
pub fn need(met: bool, what: &str) -> Option<()> {
    if !met {
        assert!(env::var_os("CI").is_none(), "this test needs {what}");
        // Not eprintln!, which the harness hides when a test passes.
        let test = std::thread::current();
        let line = format!("SKIPPED {}: needs {what}\n", test.name().unwrap_or_default());
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    met.then_some(())
}

pub fn programs(names: &[&str]) -> Option<()> {
    names.iter().try_for_each(|name| {
        let found = env::split_paths(&search_path()).any(|dir| dir.join(name).is_file());
        need(found, &format!("{name}, which tests/run installs"))
    })
}
