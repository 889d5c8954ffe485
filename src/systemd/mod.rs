//! systemd: its bus, its units, logind, and the notify socket.

mod bus;
pub mod logind;
pub mod notify;
mod units;

pub use bus::Bus;
pub use units::{Unit, system_is_stopping};
