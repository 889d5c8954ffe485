//! The `tcp` check, and the connection that the HTTP checks start with.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use futures_util::future::select_ok;
use tokio::net::TcpStream;

use super::Context;
use crate::config::{HostPort, covers};
use crate::health::Observation;
use crate::health::catalogue::checks::{PROBE_ERROR, REFUSED, SELF_LOOP, TIMEOUT, UNREACHABLE};
use crate::time::human;

/// How long one of a name's addresses has before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);

pub async fn observe(address: &HostPort, timeout: Duration, context: &Context) -> Observation {
    match within(timeout, address, connect(address)).await {
        Ok(stream) if reaches_us(&stream, context) => {
            Observation::fail(SELF_LOOP, format!("{address} is nodegate's own port"))
        }
        Ok(_) => Observation::pass(format!("{address} accepts connections")),
        Err(failure) => failure,
    }
}

pub async fn within<T>(
    timeout: Duration,
    what: &impl std::fmt::Display,
    work: impl Future<Output = Result<T, Observation>>,
) -> Result<T, Observation> {
    let late = |_| Err(Observation::fail(TIMEOUT, format!("{what}: no answer within {}", human(timeout))));
    tokio::time::timeout(timeout, work).await.unwrap_or_else(late)
}

pub async fn resolve(address: &HostPort) -> Result<Vec<SocketAddr>, Observation> {
    // RFC 6761: it is loopback whatever /etc/hosts says, or fails to say.
    if address.host == "localhost" {
        return Ok(vec![(Ipv4Addr::LOCALHOST, address.port).into(), (Ipv6Addr::LOCALHOST, address.port).into()]);
    }
    let found = tokio::net::lookup_host((address.host.as_str(), address.port)).await.map(Vec::from_iter);
    let found = found.and_then(|found| if found.is_empty() { Err(ErrorKind::NotFound.into()) } else { Ok(found) });
    found.map_err(|error| failure(address, &error))
}

pub async fn connect(address: &HostPort) -> Result<TcpStream, Observation> {
    let candidates = resolve(address).await?;
    let connected = match candidates[..] {
        [only] => TcpStream::connect(only).await,
        _ => {
            let attempts = candidates.iter().zip(0..8).map(|(candidate, place)| {
                Box::pin(async move {
                    tokio::time::sleep(HEAD_START * place).await;
                    TcpStream::connect(candidate).await
                })
            });
            select_ok(attempts).await.map(|(stream, _)| stream)
        }
    };
    connected.map_err(|error| failure(address, &error))
}

fn reaches_us(stream: &TcpStream, context: &Context) -> bool {
    let (Ok(local), Ok(peer)) = (stream.local_addr(), stream.peer_addr()) else { return false };
    let target = SocketAddr::new(peer.ip().to_canonical(), peer.port());
    let on_this_node = target.ip().is_loopback() || peer.ip() == local.ip();
    // A connection to a free port can be given that very port as its source, and then answers itself.
    local == peer || (on_this_node && context.own_addresses.borrow().iter().any(|own| covers(*own, target)))
}

/// Running out of something ourselves says nothing about the thing that we check.
pub fn is_our_fault(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS | libc::EAGAIN))
}

pub fn failure(address: &HostPort, error: &io::Error) -> Observation {
    match error.kind() {
        _ if is_our_fault(error) => Observation::unknown(PROBE_ERROR, format!("{address}: {error}")),
        ErrorKind::ConnectionRefused => Observation::fail(REFUSED, format!("{address} refuses connections")),
        _ => Observation::fail(UNREACHABLE, format!("{address}: {error}")),
    }
}
