//! A Debian guest at [`NODE`], and around it a [`Sandbox`], its site, that plays the load balancer and the control plane.
//!
//! Prepare an [`Image`], boot it as a container or a machine, and drive the [`Guest`] with shell commands.

mod agent;
mod cluster;
mod guest;
mod image;
mod load_balancer;

pub use cluster::Proxy;
pub use guest::Guest;
pub use image::Image;
pub use load_balancer::Checker;

pub use crate::common::*;

/// The guest's address.
pub const NODE: &str = "10.80.0.11";
/// The site's address: where checks, clients and downloads come from.
pub const OUTSIDE: &str = "10.80.0.1";
