//! The route netlink socket.

use std::cell::{Cell, RefCell};
use std::io;
use std::time::Duration;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkMessage,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use crate::kernel::netfilter::Family;

/// The kernel never sends a larger datagram in a dump.
const DATAGRAM: usize = 32 * 1024;

pub struct Net {
    socket: Socket,
    /// Our netlink address. Notifications of our own changes carry it.
    pub(super) port: u32,
    sequence: Cell<u32>,
    buffer: RefCell<Vec<u8>>,
}

impl Net {
    pub fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        let port = socket.bind_auto()?.port_number();
        set_socket_timeout(&socket, Timeout::Recv, Some(Duration::from_secs(1)))?;
        // Lets the kernel filter dumps. Before 4.20 it cannot, so callers filter too.
        let _ = socket.set_netlink_get_strict_chk(true);
        Ok(Self { socket, port, sequence: Cell::new(0), buffer: RefCell::new(Vec::with_capacity(DATAGRAM)) })
    }

    pub(super) fn change(&self, message: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
        self.exchange(message, NLM_F_ACK | flags, &mut |_| ())
    }

    pub(super) fn get<T>(&self, message: RouteNetlinkMessage, parse: fn(&[u8]) -> Option<T>) -> io::Result<T> {
        let mut found = None;
        self.exchange(message, NLM_F_ACK, &mut |payload| found = parse(payload))?;
        found.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "the kernel's answer could not be read"))
    }

    /// Hands over each payload as it comes, so that a large table takes no memory.
    pub(super) fn dump(&self, message: RouteNetlinkMessage, mut each: impl FnMut(&[u8])) -> io::Result<()> {
        self.exchange(message, NLM_F_DUMP, &mut each)
    }

    fn exchange(&self, message: RouteNetlinkMessage, flags: u16, each: &mut dyn FnMut(&[u8])) -> io::Result<()> {
        let sequence = self.sequence.get().wrapping_add(1);
        self.sequence.set(sequence);
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | flags;
        request.header.sequence_number = sequence;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.socket.send(&bytes, 0)?;

        let mut buffer = self.buffer.borrow_mut();
        loop {
            buffer.clear();
            match self.socket.recv(&mut *buffer, 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            };
            for message in messages(&buffer).filter(|message| message.sequence_number() == sequence) {
                if matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    return match message.payload().first_chunk().map(|code| i32::from_ne_bytes(*code)) {
                        Some(code @ ..0) => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                        _ => Ok(()),
                    };
                }
                each(message.payload());
            }
        }
    }
}

pub(super) fn messages(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        datagram = datagram.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

pub(super) fn address_family(family: Family) -> AddressFamily {
    match family {
        Family::V4 => AddressFamily::Inet,
        Family::V6 => AddressFamily::Inet6,
    }
}
