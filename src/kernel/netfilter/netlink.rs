//! A blocking netlink socket that hands over each message as it arrives, so that no dump is held whole.

use std::io;
use std::ops::ControlFlow;
use std::time::Duration;

use netlink_packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NlasIterator,
};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::bytes::Bytes;

const HEADER: usize = 16;
/// The most that the kernel puts into one datagram of a dump.
const DATAGRAM: usize = 32 * 1024;
/// The kernel answers within the call that asks, so this only keeps a lost answer from hanging a thread.
const PATIENCE: Duration = Duration::from_secs(2);

/// A run of attributes. What is malformed is missing.
#[derive(Clone, Copy, Default)]
pub struct Attrs<'a>(pub &'a [u8]);

impl<'a> Attrs<'a> {
    /// Those after a fixed header of `size` bytes.
    pub fn after(size: usize, payload: &'a [u8]) -> Self {
        Self(payload.get(size..).unwrap_or_default())
    }

    pub fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        NlasIterator::new(self.0).map_while(|attribute| {
            let attribute = attribute.ok()?;
            let (kind, length) = (attribute.kind(), attribute.length());
            Some((kind, attribute.into_inner().get(4..length.into())?))
        })
    }

    pub fn get(self, kind: u16) -> Option<&'a [u8]> {
        self.iter().find(|(found, _)| *found == kind).map(|(_, value)| value)
    }

    pub fn nested(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }

    pub fn list(self, kind: u16) -> impl Iterator<Item = Self> {
        self.nested(kind).iter().map(|(_, item)| Self(item))
    }

    pub fn be32(self, kind: u16) -> Option<u32> {
        self.get(kind)?.be32(0)
    }

    pub fn text(self, kind: u16) -> Option<String> {
        Some(self.get(kind)?.text().into_owned())
    }
}

/// The payload of a request.
#[derive(Clone, Debug, Default)]
pub struct Body(pub Vec<u8>);

impl Body {
    /// Starts with an `nfgenmsg`.
    pub fn netfilter(family: u8) -> Self {
        Self(vec![family, 0, 0, 0])
    }

    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        let attribute = DefaultNla::new(kind, value.into());
        let start = self.0.len();
        self.0.resize(start + attribute.buffer_len(), 0);
        attribute.emit(&mut self.0[start..]);
        self
    }

    pub fn be32(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub fn nested(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        self.bytes(kind | NLA_F_NESTED, &fill(Self::default()).0)
    }
}

pub struct Socket {
    protocol: isize,
    /// Opened on first use. Kept, because closing a netfilter socket waits for whoever is committing rules.
    socket: Option<netlink_sys::Socket>,
    sequence: u32,
}

impl Default for Socket {
    fn default() -> Self {
        Self::new(libc::NETLINK_NETFILTER)
    }
}

impl Socket {
    pub fn new(protocol: libc::c_int) -> Self {
        Self { protocol: protocol as isize, socket: None, sequence: 0 }
    }

    pub fn open(&mut self) -> io::Result<&netlink_sys::Socket> {
        let socket = match self.socket.take() {
            Some(socket) => socket,
            None => {
                let mut socket = netlink_sys::Socket::new(self.protocol)?;
                socket.bind_auto()?;
                set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE))?;
                socket
            }
        };
        Ok(self.socket.insert(socket))
    }

    /// Asks for one object. None: it does not exist.
    pub fn get<T>(&mut self, kind: u16, body: &Body, parse: impl Fn(&[u8]) -> Option<T>) -> io::Result<Option<T>> {
        let mut found = None;
        let result = self.exchange(&[(kind, NLM_F_ACK, body)], &mut |payload| {
            found = parse(payload);
            ControlFlow::Continue(())
        });
        absent_is_empty(result).map(|()| found)
    }

    /// Asks for a list. That of an object that does not exist is empty.
    pub fn dump(&mut self, kind: u16, body: &Body, mut each: impl FnMut(&[u8])) -> io::Result<()> {
        self.dump_until(kind, body, |payload| {
            each(payload);
            ControlFlow::Continue(())
        })
    }

    pub fn dump_until(
        &mut self,
        kind: u16,
        body: &Body,
        mut each: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> io::Result<()> {
        absent_is_empty(self.exchange(&[(kind, NLM_F_DUMP, body)], &mut each))
    }

    /// Sends (type, flags, body) messages in one datagram, and reads up to the first error, acknowledgement or end.
    pub fn exchange(
        &mut self,
        requests: &[(u16, u16, &Body)],
        each: &mut dyn FnMut(&[u8]) -> ControlFlow<()>,
    ) -> io::Result<()> {
        self.send(requests)?;
        let mut datagram = Vec::with_capacity(DATAGRAM);
        // Only closing the socket ends a dump early.
        let result = 'abandon: loop {
            if let Err(error) = self.receive(&mut datagram, 0) {
                break Err(error);
            }
            for (kind, _, payload) in messages(&datagram).filter(|(_, sequence, _)| *sequence == self.sequence) {
                if kind == NLMSG_DONE || kind == NLMSG_ERROR {
                    return match payload.ne32(0).unwrap_or(0) as i32 {
                        0.. => Ok(()),
                        code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                    };
                }
                if each(payload).is_break() {
                    break 'abandon Ok(());
                }
            }
        };
        self.socket = None;
        result
    }

    pub fn send(&mut self, requests: &[(u16, u16, &Body)]) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut datagram = Vec::new();
        for (kind, flags, Body(body)) in requests {
            let mut header = NetlinkBuffer::new([0; HEADER]);
            header.set_length((HEADER + body.len()) as u32);
            header.set_message_type(*kind);
            header.set_flags(NLM_F_REQUEST | flags);
            header.set_sequence_number(self.sequence);
            datagram.extend(header.into_inner().iter().chain(body));
        }
        self.open()?.send(&datagram, 0).map(drop)
    }

    pub fn receive(&mut self, datagram: &mut Vec<u8>, flags: libc::c_int) -> io::Result<()> {
        datagram.clear();
        loop {
            match self.open()?.recv(datagram, flags) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map(drop),
            }
        }
    }
}

fn absent_is_empty(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Makes a kernel that was built without a subsystem look like one where it is empty.
pub fn unless_missing<T: Default>(result: io::Result<T>) -> io::Result<T> {
    result.or_else(|error| match error.raw_os_error() {
        Some(libc::EINVAL | libc::EOPNOTSUPP | libc::EPROTONOSUPPORT) => Ok(T::default()),
        _ => Err(error),
    })
}

/// The type, sequence number and payload of each message.
pub fn messages(datagram: &[u8]) -> impl Iterator<Item = (u16, u32, &[u8])> {
    crate::kernel::net::messages(datagram).map(|it| (it.message_type(), it.sequence_number(), it.payload()))
}
