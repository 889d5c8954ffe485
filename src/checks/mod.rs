//! One file for each kind of check. Each yields an observation and knows nothing of verdicts.

mod api_server;
mod context;
pub mod dns;
mod exec;
pub mod host;
pub mod http;
mod ingress;
mod kubelet;
pub mod lb;
pub mod local_services;
mod port;
mod runner;
mod service_proxy;
mod tcp;
pub mod tls;
pub mod unit;

pub use context::Context;
pub use exec::COMMAND_OUTPUT;
pub use runner::Runner;
pub use tcp::resolve;
