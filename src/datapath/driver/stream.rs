//! A whole TCP connection from outside, for a check that makes an HTTP request.
//!
//! The kernel's TCP cannot make it: its packets would cross OUTPUT, where kube-proxy's rules take them. So smoltcp does.

use std::io;
use std::time::Duration;

use smoltcp::iface::{Config, Interface, SocketSet};
use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::wire::{HardwareAddress, IpCidr};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::tap::Connection;
use crate::datapath::Path;

const BUFFER: usize = 16 * 1024;

pub(super) type Request = (Path, oneshot::Sender<io::Result<DuplexStream>>);

/// Opens connections through the data path's device, from any thread.
#[derive(Clone)]
pub struct Connector(pub(super) mpsc::UnboundedSender<Request>);

impl Connector {
    /// Dropping the future or the stream resets the connection.
    pub async fn connect(&self, path: Path) -> io::Result<DuplexStream> {
        let (reply, stream) = oneshot::channel();
        let _ = self.0.send((path, reply));
        stream.await.map_err(|_| io::Error::other("the outside probe has stopped"))?
    }
}

struct Wire<'a> {
    connection: &'a Connection,
    arrived: Option<Vec<u8>>,
}

struct Arrival(Vec<u8>);

impl phy::RxToken for Arrival {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for &Connection {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let mut packet = vec![0; length];
        let result = write(&mut packet);
        // TCP makes up for a packet that could not be sent.
        let _ = self.send(&packet);
        result
    }
}

impl phy::Device for Wire<'_> {
    type RxToken<'a>
        = Arrival
    where
        Self: 'a;
    type TxToken<'a>
        = &'a Connection
    where
        Self: 'a;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(Arrival, &Connection)> {
        Some((Arrival(self.arrived.take()?), self.connection))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<&Connection> {
        Some(self.connection)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, 1280);
        // Replies come straight from the kernel, and `from_target` changes them.
        (capabilities.checksum.ipv4, capabilities.checksum.tcp) = (phy::Checksum::Tx, phy::Checksum::Tx);
        capabilities
    }
}

/// Makes the connection, and then carries bytes between it and the stream that `reply` gets, until that is dropped.
pub(super) async fn carry(mut connection: Connection, reply: oneshot::Sender<io::Result<DuplexStream>>) {
    let (started, flow) = (Instant::now(), connection.flow);
    let now = || smoltcp::time::Instant::from_micros(started.elapsed().as_micros() as i64);
    let mut config = Config::new(HardwareAddress::Ip);
    config.random_seed = flow.sequence.into();
    let mut interface = Interface::new(config, &mut Wire { connection: &connection, arrived: None }, now());
    // With no prefix, every address is on the link.
    interface.update_ip_addrs(|addresses| _ = addresses.push(IpCidr::new(flow.source.ip().into(), 0)));
    let mut socket = Socket::new(SocketBuffer::new(vec![0; BUFFER]), SocketBuffer::new(vec![0; BUFFER]));
    let _ = socket.connect(interface.context(), flow.target, flow.source);
    let mut sockets = SocketSet::new(Vec::new());
    let handle = sockets.add(socket);

    let (ours, theirs) = duplex(BUFFER);
    let ((mut from_user, mut to_user), mut opening) = (tokio::io::split(ours), Some((reply, theirs)));
    let (mut arrived, mut outgoing, mut incoming) = (None, [0; 2048], Vec::new());
    loop {
        interface.poll(now(), &mut Wire { connection: &connection, arrived: arrived.take() }, &mut sockets);
        let pause = interface.poll_delay(now(), &sockets).map_or(Duration::from_secs(1), Into::into);
        let socket = sockets.get_mut::<Socket>(handle);
        if let Some((reply, stream)) = opening.take_if(|_| socket.state() != State::SynSent) {
            let _ =
                reply.send(if socket.is_open() { Ok(stream) } else { Err(io::ErrorKind::ConnectionRefused.into()) });
        }
        if incoming.is_empty() && socket.can_recv() {
            let _ = socket.recv(|bytes| (bytes.len(), incoming.extend_from_slice(bytes)));
        } else if incoming.is_empty() && opening.is_none() && !socket.may_recv() {
            break;
        }
        let room = (socket.send_capacity() - socket.send_queue()).min(outgoing.len());
        tokio::select! {
            Some(packet) = connection.replies.recv() => arrived = Some(from_target(packet, flow.target)),
            read = from_user.read(&mut outgoing[..room]), if room > 0 => match read {
                Ok(length @ 1..) => _ = socket.send_slice(&outgoing[..length]),
                _ => break,
            },
            written = to_user.write(&incoming), if !incoming.is_empty() => match written {
                Ok(length) => drop(incoming.drain(..length)),
                Err(_) => break,
            },
            () = sleep(pause) => {}
        }
        if opening.as_ref().is_some_and(|(reply, _)| reply.is_closed()) {
            break;
        }
    }
    // A FIN first, so that the server logs no reset. The reset then spares it the wait for an answer.
    for end in [Socket::close, Socket::abort] {
        end(sockets.get_mut::<Socket>(handle));
        interface.poll(now(), &mut Wire { connection: &connection, arrived: None }, &mut sockets);
    }
}

/// An eBPF data plane restores a reply's source only on the uplink, so that is done here.
fn from_target(mut packet: Vec<u8>, target: std::net::SocketAddr) -> Vec<u8> {
    use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv6Packet, TcpPacket};
    let restore = |payload: &mut [u8]| TcpPacket::new_checked(payload).map(|mut tcp| tcp.set_src_port(target.port()));
    match target.ip() {
        std::net::IpAddr::V4(address) => {
            if let Ok(mut ip) = Ipv4Packet::new_checked(&mut packet[..])
                && ip.next_header() == IpProtocol::Tcp
            {
                ip.set_src_addr(address);
                let _ = restore(ip.payload_mut());
            }
        }
        std::net::IpAddr::V6(address) => {
            if let Ok(mut ip) = Ipv6Packet::new_checked(&mut packet[..])
                && ip.next_header() == IpProtocol::Tcp
            {
                ip.set_src_addr(address);
                let _ = restore(ip.payload_mut());
            }
        }
    }
    packet
}
