//! The check port, TCP listeners, metrics and the control socket. They read what the daemon publishes.

mod accept;
mod answers;
pub mod check_port;
pub mod control;
pub mod half_open;
mod link;
pub mod metrics;
mod preamble;
pub mod sockets;
pub mod tcp_listener;
pub mod visitors;

pub use accept::Crowd;
pub use answers::{Answers, Board};
