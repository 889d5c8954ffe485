//! The built-in `dns` warning, and users' checks of the kind `dns`.

mod cluster;
mod exchange;

use std::net::SocketAddr;
use std::time::Duration;

pub use cluster::cluster;
use exchange::{Transport, ask, code_name, is_ours};
use simple_dns::{Name, RCODE, TYPE};
use tokio::time::Instant;

use crate::health::Observation;
use crate::health::catalogue::checks::PROBE_ERROR;
use crate::health::catalogue::warnings::{DNS_NO_ANSWER, DNS_NOT_RESOLVED};

pub fn validate_name(name: &str) -> Result<(), String> {
    let plain =
        |label: &str| !label.is_empty() && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
    if name.strip_suffix('.').unwrap_or(name).split('.').all(plain) && Name::new(name).is_ok() {
        return Ok(());
    }
    Err(format!("{name:?} is not a DNS name: labels have 1 to 63 letters, digits, `-` or `_`, and 253 in all"))
}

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
            Err(error) if is_ours(&error) => Observation::unknown(PROBE_ERROR, format!("{server}: {error}")),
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

#[cfg(test)]
mod tests {
    use super::validate_name;

    #[test]
    fn names_are_checked_before_they_are_sent() {
        for good in ["localhost", "a.example.", "_http._tcp.web.default.svc.cluster.local"] {
            assert_eq!(validate_name(good), Ok(()));
        }
        for bad in ["", ".", "a..b", "a b", "http://a/", &"a".repeat(64), &"a.".repeat(200)] {
            assert!(validate_name(bad).is_err(), "{bad}");
        }
    }
}
