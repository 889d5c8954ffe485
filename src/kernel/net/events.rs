//! Says when links, addresses, routes, routing rules or forwarding settings change.

use std::io;

use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Net;
use super::netlink::messages;

const GROUPS: [u32; 9] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV6_NETCONF,
];

pub struct Events {
    socket: AsyncFd<Socket>,
    own_port: u32,
}

impl Events {
    /// Routes and rules that are changed through `net` do not count.
    pub fn open(net: &Net) -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        GROUPS.iter().try_for_each(|group| socket.add_membership(*group))?;
        Ok(Self { socket: super::register(socket, Interest::READABLE)?, own_port: net.port()? })
    }

    /// Waits for the next change, or for several. Cancel-safe.
    pub async fn next(&self) {
        while let Ok(mut ready) = self.socket.readable().await {
            let mut buffer = Vec::with_capacity(512);
            let mut changed = false;
            // Bounded, so that a storm of events cannot hold the thread.
            for _ in 0..1024 {
                buffer.clear();
                match ready.try_io(|socket| socket.get_ref().recv(&mut buffer, 0)) {
                    Err(_would_block) => break,
                    Ok(Ok(_)) if messages(&buffer).next().is_some_and(|first| first.port_number() == self.own_port) => {
                    }
                    // An overrun, like a truncated message, means "look again" too.
                    Ok(_) => changed = true,
                }
            }
            if changed {
                return;
            }
        }
        std::future::pending().await
    }
}
