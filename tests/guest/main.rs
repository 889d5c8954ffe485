//! nodegate under real systemd, in a container or a virtual machine. `docs/testing.md` says how to run these.

mod cloud_init;
#[path = "../common/mod.rs"]
mod common;
mod daemonset;
mod ignition;
mod ipvs;
mod lifecycle;
mod network;
mod packages;
mod presets;
mod reboot_risk;
mod recovery;
mod release;
mod rig;
mod sandbox;
mod units;
