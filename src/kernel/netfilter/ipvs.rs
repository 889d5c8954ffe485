//! The IPVS table, from /proc. Asking for it over netlink would load the module.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

const TABLE: &str = "/proc/thread-self/net/ip_vs";
const HEADING_LINES: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VirtualServer {
    pub address: SocketAddr,
    /// Otherwise UDP.
    pub tcp: bool,
    /// It keeps each source on one backend.
    pub persistent: bool,
    /// Those that take new connections.
    pub backends: Vec<SocketAddr>,
}

pub fn virtual_servers(each: impl FnMut(VirtualServer)) -> io::Result<()> {
    match File::open(TABLE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        file => parse(BufReader::new(file?), each),
    }
}

/// Costs the same however large the table is.
pub fn is_empty() -> bool {
    File::open(TABLE).is_ok_and(|file| BufReader::new(file).lines().nth(HEADING_LINES).is_none())
}

pub(super) fn parse(table: impl BufRead, mut each: impl FnMut(VirtualServer)) -> io::Result<()> {
    let mut current: Option<VirtualServer> = None;
    for line in table.lines() {
        let line = line?;
        let mut words = line.split_ascii_whitespace();
        let (kind, address) = (words.next(), words.next().and_then(address));
        if kind == Some("->") {
            let draining = words.nth(1) == Some("0");
            if let Some(server) = &mut current {
                server.backends.extend(address.filter(|_| !draining));
            }
            continue;
        }
        current.take().into_iter().for_each(&mut each);
        if let (Some(protocol @ ("TCP" | "UDP")), Some(address)) = (kind, address) {
            let persistent = words.any(|word| word == "persistent");
            current = Some(VirtualServer { address, tcp: protocol == "TCP", persistent, backends: Vec::new() });
        }
    }
    current.into_iter().for_each(each);
    Ok(())
}

/// `0A600001:01BB` or `[fd00:0000:…:0001]:01BB`.
fn address(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.rsplit_once(':')?;
    let address = match address.strip_prefix('[') {
        Some(v6) => IpAddr::V6(v6.strip_suffix(']')?.parse().ok()?),
        None => Ipv4Addr::from_bits(u32::from_str_radix(address, 16).ok()?).into(),
    };
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
}
