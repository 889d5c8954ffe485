//! What the test rigs share: finding tools, skipping aloud, running commands, waiting, and private namespaces.

// Each test program uses its own part of this.
#![allow(dead_code, unused_imports)]

mod needs;
mod shell;
mod site;
mod wait;

pub use needs::{cache, is_installed, need, programs, search_path, skip, source};
pub use shell::{PATIENCE, Ran, Shell, quote};
pub use site::Site;
pub use wait::{SetOnDrop, eventually, stays, until, until_within};

/// The binary that was built with the tests.
pub const NODEGATE: &str = env!("CARGO_BIN_EXE_nodegate");

/// The first code block in `language` under a heading of a page of `docs/`.
pub fn documented(page: &str, heading: &str, language: &str) -> String {
    let page = std::fs::read_to_string(source("docs").join(page)).unwrap();
    let section = page.split_once(&format!("# {heading}\n")).unwrap().1;
    section.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0.to_owned()
}
