//! The built program on loopback. These tests need only Rust, and no privilege.

mod check_port;
mod checks;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod crowds;
mod docs;
mod events;
mod exec;
mod layers;
mod node_watch;
mod peers;
mod pod;
mod reload;
mod rig;
mod state;
