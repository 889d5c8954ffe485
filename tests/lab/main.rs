//! Black-box tests of the built program among real Kubernetes components. See docs/testing.md.

#[macro_use]
mod rig;
mod scenes;

mod causes;
mod components;
mod discovery;
mod dns;
mod doctor;
mod drains;
mod fault_table;
mod firewalls;
mod fleet;
mod harmless;
mod host;
mod isolation;
mod latches;
mod named_ports;
mod node_object;
mod outside;
mod outside_faults;
mod own_ports;
mod port_10256;
mod reboots;
mod rollouts;
mod rules;
mod soak;
mod stays_in;
mod stays_in_networks;
mod stress;
mod transfer;
mod watchers;
