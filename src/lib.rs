//! nodegate: one load balancer health check for a Kubernetes node. `docs/architecture.md` is the map.

pub mod boot;
pub mod checks;
pub mod cli;
pub mod clients;
pub mod config;
pub mod daemon;
pub mod datapath;
pub mod doctor;
pub mod generate;
pub mod health;
pub mod kernel;
pub mod kubernetes;
pub mod peers;
mod random;
pub mod rate;
pub mod rules;
pub mod serve;
pub mod status;
pub mod systemd;
pub mod text;
pub mod time;
mod well_known;
pub mod worker;
