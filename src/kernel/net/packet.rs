//! The packets of the outside probe, from their IP header on.

use std::net::{IpAddr, SocketAddr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    IpProtocol, IpRepr, Ipv4Packet, Ipv6Packet, TcpControl, TcpOption, TcpPacket, TcpRepr, TcpSeqNumber,
};

use super::Answer;

/// Our own probe's SYN carries this and no other option, which no real TCP stack does.
pub const PROBE_MSS: u16 = 1220;
const WINDOW: u16 = 64240;

/// One probe's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub source: SocketAddr,
    pub target: SocketAddr,
    /// Of its SYN.
    pub sequence: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Segment {
    /// Padded with data to make a packet of at least `size` bytes. A server passes over data in a SYN.
    Syn { size: usize },
    /// It ends the handshake, given the server's sequence number. With `fin`, it also says that we have no more to send.
    Ack { theirs: u32, fin: bool },
    /// With `after_fin`, the server has acknowledged our FIN.
    Reset { after_fin: bool },
}

/// What came back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    SynAck {
        sequence: u32,
        acknowledged: u32,
        mss: Option<u16>,
    },
    /// A bare acknowledgement, which the server's kernel sends by itself.
    Ack {
        acknowledged: u32,
    },
    /// Data or a FIN, which only the server itself sends.
    Data,
    /// A reset, or an ICMP error.
    Error(Answer),
    /// ICMP "fragmentation needed" or "packet too big".
    TooBig,
}

/// None if the two addresses are of different families. An IPv4 packet has "don't fragment" set.
pub fn build(flow: Flow, segment: Segment) -> Option<Vec<u8>> {
    let (from, to) = (flow.source.ip().into(), flow.target.ip().into());
    let (control, sent, theirs, size) = match segment {
        Segment::Syn { size } => (TcpControl::Syn, 0, None, size),
        Segment::Ack { theirs, fin } => (if fin { TcpControl::Fin } else { TcpControl::None }, 1, Some(theirs), 0),
        Segment::Reset { after_fin } => (TcpControl::Rst, 1 + usize::from(after_fin), None, 0),
    };
    let mut tcp = TcpRepr {
        src_port: flow.source.port(),
        dst_port: flow.target.port(),
        control,
        seq_number: TcpSeqNumber(flow.sequence as i32) + sent,
        ack_number: theirs.map(|theirs| TcpSeqNumber(theirs as i32) + 1),
        window_len: WINDOW,
        window_scale: None,
        // Firewalls drop a SYN that lacks a plausible MSS.
        max_seg_size: (control == TcpControl::Syn).then_some(PROBE_MSS),
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
        payload: &[],
    };
    let mut ip =
        (flow.source.is_ipv4() == flow.target.is_ipv4()).then(|| IpRepr::new(from, to, IpProtocol::Tcp, 0, 64))?;
    let padding = vec![0; size.saturating_sub(ip.header_len() + tcp.header_len())];
    tcp.payload = &padding;
    ip.set_payload_len(tcp.buffer_len());
    let (mut packet, checksums) = (vec![0; ip.buffer_len()], ChecksumCapabilities::default());
    ip.emit(&mut packet[..], &checksums);
    tcp.emit(&mut TcpPacket::new_unchecked(&mut packet[ip.header_len()..]), &from, &to, &checksums);
    Some(packet)
}

/// The source, destination, protocol and payload of an IP packet, which may be cut short.
pub fn split(packet: &[u8]) -> Option<(IpAddr, IpAddr, IpProtocol, &[u8])> {
    match packet.first()? >> 4 {
        4 if packet.len() >= smoltcp::wire::IPV4_HEADER_LEN => {
            let ip = Ipv4Packet::new_unchecked(packet);
            let payload = packet.get(ip.header_len().into()..packet.len().min(ip.total_len().into()))?;
            Some((ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), payload))
        }
        6 if packet.len() >= smoltcp::wire::IPV6_HEADER_LEN => {
            let ip = Ipv6Packet::new_unchecked(packet);
            let payload = packet.get(ip.header_len()..packet.len().min(ip.total_len()))?;
            Some((ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), payload))
        }
        _ => None,
    }
}

/// The probe's own end of the connection that a packet answers, and how it does.
/// Its other end is no help: an eBPF data plane restores that only on the uplink.
pub fn parse(packet: &[u8]) -> Option<(SocketAddr, Reply)> {
    let (_, to, protocol, payload) = split(packet)?;
    if protocol == IpProtocol::Tcp {
        let tcp = TcpPacket::new_checked(payload).ok()?;
        return Some((SocketAddr::new(to, tcp.dst_port()), of_tcp(&tcp)?));
    }
    let (&[kind, code, ..], quoted) = payload.split_first_chunk::<8>()?;
    let reply = match (protocol, kind, code) {
        (IpProtocol::Icmp, 3, 3) | (IpProtocol::Icmpv6, 1, 4) => Reply::Error(Answer::Refused),
        (IpProtocol::Icmp, 3, 4) | (IpProtocol::Icmpv6, 2, _) => Reply::TooBig,
        (IpProtocol::Icmp, 3, _) | (IpProtocol::Icmpv6, 1, _) => Reply::Error(Answer::Unreachable),
        _ => return None,
    };
    // An ICMP error need quote only the first eight bytes of the TCP header.
    let (from, _, IpProtocol::Tcp, ports) = split(quoted)? else { return None };
    Some((SocketAddr::new(from, u16::from_be_bytes(*ports.first_chunk()?)), reply))
}

fn of_tcp(tcp: &TcpPacket<&[u8]>) -> Option<Reply> {
    let (sequence, acknowledged) = (tcp.seq_number().0 as u32, tcp.ack_number().0 as u32);
    Some(match (tcp.rst(), tcp.ack(), tcp.syn()) {
        (true, ..) => Reply::Error(Answer::Refused),
        (_, false, _) => return None,
        (_, _, true) => Reply::SynAck { sequence, acknowledged, mss: mss(tcp.options()) },
        _ if tcp.fin() || !tcp.payload().is_empty() => Reply::Data,
        _ => Reply::Ack { acknowledged },
    })
}

fn mss(options: &[u8]) -> Option<u16> {
    match TcpOption::parse(options).ok()? {
        (_, TcpOption::MaxSegmentSize(size)) => Some(size),
        (rest, _) => mss(rest),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use etherparse::{Icmpv4Type, Icmpv6Type, IpHeaders, PacketBuilder, PacketBuilderStep};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn flows() -> impl Strategy<Value = Flow> {
        let v4 = any::<[Ipv4Addr; 2]>().prop_map(|pair| pair.map(IpAddr::from));
        let v6 = any::<[Ipv6Addr; 2]>().prop_map(|pair| pair.map(IpAddr::from));
        (prop_oneof![v4, v6], any::<(u16, u16, u32)>()).prop_map(|([a, b], (from, to, sequence))| Flow {
            source: SocketAddr::new(a, from),
            target: SocketAddr::new(b, to),
            sequence,
        })
    }

    fn back(flow: Flow) -> PacketBuilderStep<IpHeaders> {
        match (flow.target.ip(), flow.source.ip()) {
            (IpAddr::V4(a), IpAddr::V4(b)) => PacketBuilder::ipv4(a.octets(), b.octets(), 64),
            (IpAddr::V6(a), IpAddr::V6(b)) => PacketBuilder::ipv6(a.octets(), b.octets(), 64),
            _ => unreachable!(),
        }
    }

    /// Every kind of reply to a probe, with its meaning.
    fn replies(flow: Flow) -> Vec<(Vec<u8>, Reply)> {
        let tcp = || back(flow).tcp(flow.target.port(), flow.source.port(), 7, 0).ack(flow.sequence.wrapping_add(1));
        let mut frames = [const { Vec::new() }; 4];
        tcp().syn().write(&mut frames[0], &[]).unwrap();
        tcp().rst().write(&mut frames[1], &[]).unwrap();
        let syn = build(flow, Segment::Syn { size: 0 }).unwrap();
        let (whole, least) = (&syn[..], &syn[..syn.len() - 16]);
        for (frame, closed, quote) in [(2, true, whole), (3, false, least)] {
            let bytes5to8 = [0; 4];
            if flow.source.is_ipv4() {
                let kind = Icmpv4Type::Unknown { type_u8: 3, code_u8: if closed { 3 } else { 1 }, bytes5to8 };
                back(flow).icmpv4(kind).write(&mut frames[frame], quote).unwrap();
            } else {
                let kind = Icmpv6Type::Unknown { type_u8: 1, code_u8: if closed { 4 } else { 3 }, bytes5to8 };
                back(flow).icmpv6(kind).write(&mut frames[frame], quote).unwrap();
            }
        }
        let accepted = Reply::SynAck { sequence: 7, acknowledged: flow.sequence.wrapping_add(1), mss: None };
        let errors = [Answer::Refused, Answer::Refused, Answer::Unreachable].map(Reply::Error);
        frames.into_iter().zip([accepted].into_iter().chain(errors)).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_reply_names_its_probe(flow in flows()) {
            for (frame, answer) in replies(flow) {
                prop_assert_eq!(parse(&frame), Some((flow.source, answer)));
            }
        }

        #[test]
        fn a_syn_is_no_reply_and_is_padded_to_the_size_asked_for(flow in flows(), size in 100..9000_usize) {
            let syn = build(flow, Segment::Syn { size }).unwrap();
            prop_assert_eq!((parse(&syn), syn.len()), (None, size));
            prop_assert!(flow.source.is_ipv6() || syn[6] == 0x40, "it must not be fragmented");
        }

        #[test]
        fn damaged_frames_never_panic(flow in flows(), edits in any::<[(u8, u8); 4]>(), cut: u8, noise: Vec<u8>) {
            parse(&noise);
            for (mut frame, _) in replies(flow) {
                for (at, byte) in edits {
                    let at = usize::from(at) % frame.len();
                    frame[at] = byte;
                    parse(&frame);
                }
                parse(&frame[..usize::from(cut) % frame.len()]);
            }
        }
    }
}
