//! The check port, TCP listeners, metrics and the control socket. They read what the daemon publishes.

pub mod check_port;
pub mod control;
pub mod half_open;
mod http;
mod limiter;
pub mod metrics;
mod preamble;
mod responses;
pub mod sockets;
pub mod tcp_listener;

pub use limiter::ConnectionLimiter;
pub use responses::{ResponseCache, ResponseTable};
