//! A Debian guest at [`NODE`], and around it a [`Site`] that plays the load balancer and the control plane.
//!
//! Prepare an [`Image`], boot it as a container or a machine, and drive the [`Guest`] with shell commands.

mod agent;
mod cluster;
mod guest;
mod image;
mod load_balancer;
mod needs;
mod shell;
mod site;

pub use cluster::Proxy;
pub use guest::Guest;
pub use image::Image;
pub use load_balancer::Checker;
pub use needs::{cache, need, programs, source};
pub use shell::{Ran, Shell, eventually, quote};

/// The binary that was built with the tests.
pub const NODEGATE: &str = env!("CARGO_BIN_EXE_nodegate");
/// The guest's address.
pub const NODE: &str = "10.80.0.11";
/// The site's address: where checks, clients and downloads come from.
pub const OUTSIDE: &str = "10.80.0.1";

/// The first code block in `language` under a heading of a page of `docs/`.
pub fn documented(page: &str, heading: &str, language: &str) -> String {
    let page = std::fs::read_to_string(source("docs").join(page)).unwrap();
    let section = page.split_once(&format!("# {heading}\n")).unwrap().1;
    section.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0.to_owned()
}
