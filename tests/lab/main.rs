//! Black-box tests of the built program among real Kubernetes components. See docs/testing.md.

#[macro_use]
mod rig;
mod scenes;

mod components;
mod fault_table;
mod isolation;
mod reboots;
mod soak;
mod stress;
mod watchers;
