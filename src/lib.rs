//! nodegate: one load balancer health check for a Kubernetes node. `docs/architecture.md` is the map.

pub mod checks;
pub mod datapath;
pub mod health;
pub mod kernel;
pub mod rules;
pub mod worker;
