//! Our TCP sockets: bound here or inherited from the last process, and held by systemd over a restart.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use anyhow::{Result, anyhow};
use socket2::{Domain, Socket, Type};

use crate::config::Config;
use crate::systemd::notify;

const BACKLOG: i32 = 4096;

#[derive(Default)]
pub struct Sockets(HashMap<SocketAddr, Rc<Socket>>);

fn store_name(address: SocketAddr) -> String {
    address.to_string().replace(':', "-")
}

/// The same address where IPv6 is turned off.
fn without_ipv6(address: SocketAddr) -> Option<SocketAddr> {
    (address.is_ipv6() && address.ip().is_unspecified()).then(|| (Ipv4Addr::UNSPECIFIED, address.port()).into())
}

fn bind(address: SocketAddr) -> io::Result<Socket> {
    let attempt = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        socket.set_tcp_nodelay(true)?;
        // We start before the network is up, so the address may not be there yet.
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
            socket.set_freebind_v6(true)?;
        } else {
            socket.set_freebind_v4(true)?;
        }
        socket.bind(&address.into()).map(|()| socket)
    };
    attempt().or_else(|error: io::Error| match (error.raw_os_error(), without_ipv6(address)) {
        (Some(libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL), Some(ipv4)) => bind(ipv4),
        _ => Err(error),
    })
}

pub fn open(socket: &Socket) -> io::Result<()> {
    socket.listen(BACKLOG)
}

/// Refuses connections from now on, whoever else holds the socket, but keeps the port.
pub fn close(socket: &Socket) {
    let _ = socket.shutdown(Shutdown::Read);
}

impl Sockets {
    pub fn inherit(descriptors: Vec<OwnedFd>) -> Self {
        let sockets = descriptors.into_iter().map(Socket::from);
        // systemd may hand them back in blocking mode.
        let usable = sockets.filter(|socket| socket.set_nonblocking(true).is_ok());
        Self(usable.filter_map(|socket| Some((socket.local_addr().ok()?.as_socket()?, Rc::new(socket)))).collect())
    }

    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.0.values().map(|socket| socket.as_fd()).collect()
    }

    pub fn get(&self, address: SocketAddr) -> Option<&Rc<Socket>> {
        self.0.get(&address).or_else(|| self.0.get(&without_ipv6(address)?))
    }

    /// Binds what `config` adds. If any of it fails, nothing changes.
    pub fn bind(&mut self, config: &Config) -> Result<()> {
        let mut added = HashMap::new();
        for (key, address) in config.bindings() {
            let explain = |error: io::Error| {
                let hint = match error.kind() {
                    io::ErrorKind::AddrInUse => format!("; `ss -ltnp sport = {}` shows who has it", address.port()),
                    _ => String::new(),
                };
                anyhow!("cannot listen on {address} (`{key}`): {error}{hint}")
            };
            let socket = match self.get(address) {
                Some(socket) => socket.clone(),
                None => Rc::new(bind(address).map_err(explain)?),
            };
            if key != "tcp_listener" {
                open(&socket).map_err(explain)?;
            }
            added.insert(socket.local_addr()?.as_socket().unwrap_or(address), socket);
        }
        for (address, socket) in added {
            if self.0.insert(address, socket.clone()).is_none() {
                notify::keep(&store_name(address), socket.as_fd());
            }
        }
        Ok(())
    }

    /// Gives up the sockets that `config` does not use; all of them, without one.
    pub fn release_unused(&mut self, config: Option<&Config>) {
        let wanted = config.iter().flat_map(|config| config.bindings()).map(|(_, address)| address);
        let wanted: Vec<SocketAddr> = wanted
            .filter_map(|address| if self.0.contains_key(&address) { Some(address) } else { without_ipv6(address) })
            .collect();
        for (address, socket) in self.0.extract_if(|address, _| !wanted.contains(address)) {
            close(&socket);
            notify::release(&store_name(address));
        }
    }
}
