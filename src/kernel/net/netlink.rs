//! The one client for route netlink: rtnetlink, driven on the calling thread.
//!
//! The kernel answers a request within the call that sends it, so there is nothing to wait for and no runtime is
//! needed. That lets the walk through the rules, which is plain blocking code, look up routes too.

use std::cell::{Cell, RefCell};
use std::io;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::BufMut;
use futures_util::{FutureExt, StreamExt};
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::{AsyncSocket, Socket, SocketAddr, protocols::NETLINK_ROUTE};
use rtnetlink::Handle;
use rtnetlink::proto::Connection;

use super::links::Links;
use super::neighbours::Neighbours;
use super::policy::Policy;
use super::redirect::Redirects;
use super::routes::Routes;
use crate::kernel::Family;

/// The kernel never sends a larger datagram in a dump.
const DATAGRAM: usize = 32 * 1024;
const PATIENCE: Duration = Duration::from_secs(5);

/// It connects on first use.
#[derive(Default)]
pub struct Net(RefCell<Option<(Connection<RouteNetlinkMessage, BlockingSocket>, Handle)>>);

impl Net {
    pub fn links(&self) -> Links<'_> {
        Links(self)
    }

    pub fn neighbours(&self) -> Neighbours<'_> {
        Neighbours(self)
    }

    pub fn policy(&self) -> Policy<'_> {
        Policy(self)
    }

    pub fn redirects(&self) -> Redirects<'_> {
        Redirects(self)
    }

    pub fn routes(&self) -> Routes<'_> {
        Routes(self)
    }

    fn connected<T>(
        &self,
        work: impl FnOnce(&mut Connection<RouteNetlinkMessage, BlockingSocket>, &mut Handle) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut slot = self.0.borrow_mut();
        let (connection, handle) = match &mut *slot {
            Some(open) => open,
            None => {
                let (connection, handle, _) = rtnetlink::from_socket(BlockingSocket::new(NETLINK_ROUTE)?);
                slot.insert((connection, handle))
            }
        };
        let result = work(connection, handle);
        // An error that is not the kernel's answer leaves the connection in an unknown state.
        slot.take_if(|_| result.as_ref().is_err_and(|error| error.raw_os_error().is_none()));
        result
    }

    /// Our netlink address. Notifications of our own changes carry it.
    pub(super) fn port(&self) -> io::Result<u32> {
        self.connected(|connection, _| Ok(connection.socket_mut().port))
    }

    pub(super) fn change(&self, message: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
        self.exchange(message, NLM_F_ACK | flags, &mut drop)
    }

    pub(super) fn get<T>(
        &self,
        request: RouteNetlinkMessage,
        read: fn(RouteNetlinkMessage) -> Option<T>,
    ) -> io::Result<T> {
        let mut found = None;
        self.exchange(request, NLM_F_ACK, &mut |reply| found = read(reply))?;
        found.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "the kernel's answer could not be read"))
    }

    /// Hands over each message as it comes, so that a large table takes no memory.
    pub(super) fn dump(
        &self,
        request: RouteNetlinkMessage,
        mut each: impl FnMut(RouteNetlinkMessage),
    ) -> io::Result<()> {
        self.exchange(request, NLM_F_DUMP, &mut each)
    }

    fn exchange(
        &self,
        message: RouteNetlinkMessage,
        flags: u16,
        each: &mut dyn FnMut(RouteNetlinkMessage),
    ) -> io::Result<()> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | flags;
        self.connected(|connection, handle| {
            let mut replies = handle.request(request).map_err(io::Error::other)?;
            let (mut context, started) = (Context::from_waker(Waker::noop()), Instant::now());
            while connection.poll_unpin(&mut context).is_pending() && started.elapsed() < PATIENCE {
                while let Poll::Ready(reply) = replies.poll_next_unpin(&mut context) {
                    match reply.map(|reply| reply.payload) {
                        Some(NetlinkPayload::InnerMessage(message)) => each(message),
                        Some(NetlinkPayload::Error(error)) => return Err(error.to_io()),
                        _ => return Ok(()),
                    }
                }
            }
            Err(io::Error::other("route netlink does not answer"))
        })
    }
}

struct BlockingSocket {
    socket: Socket,
    port: u32,
    /// After each datagram rtnetlink is made to pause, or it would queue a whole dump.
    has_read: Cell<bool>,
}

impl AsyncSocket for BlockingSocket {
    fn socket_ref(&self) -> &Socket {
        &self.socket
    }

    fn socket_mut(&mut self) -> &mut Socket {
        &mut self.socket
    }

    fn new(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        let port = socket.bind_auto()?.port_number();
        // Lets the kernel filter dumps. Before 4.20 it cannot, so callers filter too.
        let _ = socket.set_netlink_get_strict_chk(true);
        Ok(Self { socket, port, has_read: Cell::new(true) })
    }

    fn poll_send(&self, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.has_read.set(false);
        Poll::Ready(self.socket.send(bytes, 0))
    }

    fn poll_send_to(&self, context: &mut Context<'_>, bytes: &[u8], _kernel: &SocketAddr) -> Poll<io::Result<usize>> {
        self.poll_send(context, bytes)
    }

    fn poll_recv<B: BufMut>(&self, context: &mut Context<'_>, buffer: &mut B) -> Poll<io::Result<()>> {
        self.poll_recv_from(context, buffer).map_ok(drop)
    }

    fn poll_recv_from<B: BufMut>(&self, context: &mut Context<'_>, buffer: &mut B) -> Poll<io::Result<SocketAddr>> {
        self.poll_recv_from_full(context).map_ok(|(datagram, sender)| {
            messages(&datagram).for_each(|message| buffer.put_slice(&super::links::simplified(message)));
            sender
        })
    }

    fn poll_recv_from_full(&self, _: &mut Context<'_>) -> Poll<io::Result<(Vec<u8>, SocketAddr)>> {
        if self.has_read.replace(false) {
            return Poll::Pending;
        }
        let mut datagram = Vec::with_capacity(DATAGRAM);
        match self.socket.recv_from(&mut datagram, libc::MSG_DONTWAIT) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
            result => {
                self.has_read.set(true);
                Poll::Ready(result.map(|(_, sender)| (datagram, sender)))
            }
        }
    }
}

/// The messages of a datagram, each with its header.
pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let length = NetlinkBuffer::new_checked(datagram).ok()?.length() as usize;
        let message = NetlinkBuffer::new(datagram.get(..length)?);
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

pub(super) fn address_family(family: Family) -> AddressFamily {
    family.pick(AddressFamily::Inet, AddressFamily::Inet6)
}
