//! Asking other nodes' nodegate how they are doing. `docs/peers.md` tells what is made of the answers.
//!
//! Nothing here does I/O: `panel` decides whom to ask when, and `message` is what goes over the wire.

mod evidence;
mod message;
mod panel;

pub use evidence::want_evidence;
pub use message::{Answer, PATH, Query};
pub use panel::{Panel, Silence};
