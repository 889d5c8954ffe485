//! SYNs that reach chosen ports, seen on a raw socket. It needs CAP_NET_RAW.
//!
//! HAProxy's TCP check answers our SYN-ACK with a reset, so `accept` never hears of it.

use std::io::{self, IoSliceMut};
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET,
    BPF_W,
};
use nix::sys::socket::sockopt::Ipv6RecvPacketInfo;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, setsockopt};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Family;
use super::net::packet::{PROBE_MSS, split};

const SYN: u32 = 0x02;
const ACK: u32 = 0x10;
/// Room for the largest IPv4 header and a TCP header with one option.
const SNAP: usize = 84;

#[derive(Clone, Copy, Debug)]
pub struct Syn {
    pub from: IpAddr,
    pub to: IpAddr,
    pub port: u16,
}

pub struct Syns {
    socket: AsyncFd<Socket>,
}

/// The kernel runs this on each TCP packet for this host, so all but SYNs leave after four instructions.
fn filter(family: Family, ports: &[u16]) -> Vec<SockFilter> {
    let op = |code: u32, if_true: usize, if_false: usize, value: u32| {
        SockFilter::new(code as u16, if_true as u8, if_false as u8, value)
    };
    let mut program = vec![
        // An IPv6 raw socket starts at the TCP header, an IPv4 one at the IP header.
        op(family.pick(BPF_LDX | BPF_B | BPF_MSH, BPF_LDX | BPF_IMM), 0, 0, 0),
        op(BPF_LD | BPF_B | BPF_IND, 0, 0, 13),
        op(BPF_ALU | BPF_AND, 0, 0, SYN | ACK),
        op(BPF_JMP | BPF_JEQ, 0, ports.len() + 3, SYN),
        // What comes over loopback is from this node.
        op(BPF_LD | BPF_W | BPF_ABS, 0, 0, (libc::SKF_AD_OFF + libc::SKF_AD_HATYPE) as u32),
        op(BPF_JMP | BPF_JEQ, ports.len() + 1, 0, libc::ARPHRD_LOOPBACK.into()),
        op(BPF_LD | BPF_H | BPF_IND, 0, 0, 2),
    ];
    program.extend(
        ports
            .iter()
            .zip((1..=ports.len()).rev())
            .map(|(port, to_keep)| op(BPF_JMP | BPF_JEQ, to_keep, 0, (*port).into())),
    );
    program.extend([op(BPF_RET, 0, 0, 0), op(BPF_RET, 0, 0, SNAP as u32)]);
    program
}

impl Syns {
    /// For at most 250 ports.
    pub fn watch(family: Family, ports: &[u16]) -> io::Result<Self> {
        let socket =
            Socket::new(family.pick(Domain::IPV4, Domain::IPV6), Type::RAW.nonblocking(), Some(Protocol::TCP))?;
        socket.attach_filter(&filter(family, ports))?;
        if family == Family::V6 {
            setsockopt(&socket, Ipv6RecvPacketInfo, &true)?;
        }
        // SAFETY: the socket is owned, and a `Socket` never changes its descriptor.
        Ok(Self { socket: unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }? })
    }

    /// None for a packet of our own probe.
    pub async fn next(&self) -> io::Result<Option<Syn>> {
        self.socket.async_io(Interest::READABLE, Self::receive).await
    }

    fn receive(socket: &Socket) -> io::Result<Option<Syn>> {
        let (mut packet, mut control) = ([0; SNAP], nix::cmsg_space!(libc::in6_pktinfo));
        let mut pieces = [IoSliceMut::new(&mut packet)];
        let message =
            recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut pieces, Some(&mut control), MsgFlags::empty())?;
        let (length, sender) = (message.bytes, message.address.and_then(|it| Some(it.as_sockaddr_in6()?.ip())));
        if let (Some(from), Some(ControlMessageOwned::Ipv6PacketInfo(to))) = (sender, message.cmsgs()?.next()) {
            return Ok(read_tcp(from.into(), to.ipi6_addr.s6_addr.into(), &packet[..length]));
        }
        Ok(split(&packet[..length]).filter(|_| sender.is_none()).and_then(|(from, to, _, tcp)| read_tcp(from, to, tcp)))
    }
}

fn read_tcp(from: IpAddr, to: IpAddr, tcp: &[u8]) -> Option<Syn> {
    let &[_, _, high, low, .., words, flags] = tcp.get(..14)? else { return None };
    let [mss_high, mss_low] = PROBE_MSS.to_be_bytes();
    let is_ours = words >> 4 == 6 && tcp.get(20..24) == Some(&[2, 4, mss_high, mss_low]);
    // Packets that came before the filter was attached can be anything.
    (u32::from(flags) & (SYN | ACK) == SYN && !is_ours).then(|| Syn { from, to, port: u16::from_be_bytes([high, low]) })
}
