//! Black-box tests of the built program among real Kubernetes components. See docs/testing.md.

#[macro_use]
mod rig;
mod scenes;

mod components;
mod dns;
mod fault_table;
mod host;
mod isolation;
mod reboots;
mod rules;
mod soak;
mod stress;
mod watchers;
