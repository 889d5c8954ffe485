//! What the test rigs and the benchmark share. docs/testing.md lists the pieces.

// Each test program uses its own part of this.
#![allow(dead_code, unused_imports)]

mod control_plane;
mod http;
mod needs;
mod sandbox;
mod service;
mod shell;
mod usage;
mod wait;

use std::path::PathBuf;

use serde_json::Value;

pub use control_plane::{Request, kubeconfig};
pub use http::{Reply, metric};
pub use needs::{cache, need, programs, search_path, skip, source};
pub use sandbox::{DIR, ROOT, Sandbox};
pub use service::{Family, Service};
pub use shell::{Here, PATIENCE, Ran, Shell, quote};
pub use usage::{Usage, memory_mib};
pub use wait::{SetOnDrop, eventually, meanwhile, stays, until, until_within};

/// The binary that was built with the tests.
pub const NODEGATE: &str = env!("CARGO_BIN_EXE_nodegate");

/// The optimised binary that `NODEGATE_BIN` names, if it is set.
pub fn release_binary() -> Option<PathBuf> {
    let path = std::env::var_os("NODEGATE_BIN")?;
    Some(std::fs::canonicalize(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display())))
}

/// The entry of a JSON list whose `key` is `name`, as a string or a number. Null if there is none.
pub fn entry(list: &Value, key: &str, name: &str) -> Value {
    let is_it = |entry: &&Value| entry[key].to_string().trim_matches('"') == name;
    list.as_array().into_iter().flatten().find(is_it).cloned().into()
}

/// The first code block in `language` under a heading of a page of `docs/`.
pub fn documented(page: &str, heading: &str, language: &str) -> String {
    let page = std::fs::read_to_string(source("docs").join(page)).unwrap();
    let section = page.split_once(&format!("# {heading}\n")).unwrap().1;
    section.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0.to_owned()
}
