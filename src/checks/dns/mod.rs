//! The built-in `dns` warning, and users' checks of the kind `dns`.

mod cluster;
mod exchange;

use std::net::SocketAddr;
use std::time::Duration;

pub use cluster::cluster;
use exchange::{Transport, ask, code_name};
use simple_dns::{RCODE, TYPE};
use tokio::time::Instant;

use super::tcp::is_our_fault;
use crate::health::Observation;
use crate::health::catalogue::checks::PROBE_ERROR;
use crate::health::catalogue::warnings::{DNS_NO_ANSWER, DNS_NOT_RESOLVED};

/// Passes if the server has an IPv4 or IPv6 address for the name.
pub async fn query(server: SocketAddr, name: &str, timeout: Duration) -> Observation {
    let start = Instant::now();
    let left = || timeout.saturating_sub(start.elapsed());
    for kind in [TYPE::A, TYPE::AAAA] {
        let mut result = ask(server, Transport::Udp, name, kind, left()).await;
        if result.as_ref().is_ok_and(|answer| answer.truncated) {
            result = ask(server, Transport::Tcp, name, kind, left()).await;
        }
        return match result {
            Err(error) if is_our_fault(&error) => Observation::unknown(PROBE_ERROR, format!("{server}: {error}")),
            Err(error) => Observation::fail(DNS_NO_ANSWER, format!("{server}: {error}")),
            Ok(answer) if answer.code != RCODE::NoError => {
                Observation::fail(DNS_NOT_RESOLVED, format!("{server} answers {} for {name}", code_name(answer.code)))
            }
            Ok(answer) if answer.records == 0 => continue,
            Ok(_) => Observation::pass(format!("{server} resolves {name}")),
        };
    }
    Observation::fail(DNS_NOT_RESOLVED, format!("{server} has no A or AAAA record for {name}"))
}
