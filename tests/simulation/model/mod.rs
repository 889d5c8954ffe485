//! All that surrounds the pure code: `world` stands for a node's kernel and pods, `driver` for the data path's driver,
//! `node` for the daemon's wiring, and `fleet` for time and the network between nodes.

mod driver;
mod fleet;
mod node;
mod world;

pub use fleet::{Fleet, Setup};
pub use node::{Conduct, Verdict};
pub use world::{Fault, INGRESS, LOCAL, OTHER, WEB, address_of};
