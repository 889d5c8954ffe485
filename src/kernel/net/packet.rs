//! The packets of the outside probe, from their IP header on.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    Icmpv4Slice, Icmpv6Slice, LaxNetSlice, LaxSlicedPacket, NetSlice, PacketBuilder, SlicedPacket, TcpOptionElement,
    TcpSlice, TransportSlice,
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
    let ip = match (flow.source.ip(), flow.target.ip()) {
        (IpAddr::V4(source), IpAddr::V4(target)) => PacketBuilder::ipv4(source.octets(), target.octets(), 64),
        (IpAddr::V6(source), IpAddr::V6(target)) => PacketBuilder::ipv6(source.octets(), target.octets(), 64),
        _ => return None,
    };
    let tcp = |sent: u32| ip.tcp(flow.source.port(), flow.target.port(), flow.sequence.wrapping_add(sent), WINDOW);
    let (tcp, size) = match segment {
        // Firewalls drop a SYN that lacks a plausible MSS.
        Segment::Syn { size } => (tcp(0).syn().options(&[TcpOptionElement::MaximumSegmentSize(PROBE_MSS)]).ok()?, size),
        Segment::Ack { theirs, fin: false } => (tcp(1).ack(theirs.wrapping_add(1)), 0),
        Segment::Ack { theirs, fin: true } => (tcp(1).ack(theirs.wrapping_add(1)).fin(), 0),
        Segment::Reset { after_fin } => (tcp(1 + u32::from(after_fin)).rst(), 0),
    };
    let (padding, mut packet) = (vec![0; size.saturating_sub(tcp.size(0))], Vec::new());
    tcp.write(&mut packet, &padding).ok()?;
    Some(packet)
}

/// The probe's own end of the connection that a packet answers, and how it does.
/// Its other end is no help: an eBPF data plane restores that only on the uplink.
pub fn parse(packet: &[u8]) -> Option<(SocketAddr, Reply)> {
    let packet = SlicedPacket::from_ip(packet).ok()?;
    let to: IpAddr = match packet.net? {
        NetSlice::Ipv4(ip) => ip.header().destination_addr().into(),
        NetSlice::Ipv6(ip) => ip.header().destination_addr().into(),
        _ => return None,
    };
    match packet.transport? {
        TransportSlice::Tcp(tcp) => Some((SocketAddr::new(to, tcp.destination_port()), of_tcp(&tcp)?)),
        TransportSlice::Icmpv4(icmp) => quoted_source(icmp.payload()).zip(of_icmpv4(&icmp)),
        TransportSlice::Icmpv6(icmp) => quoted_source(icmp.payload()).zip(of_icmpv6(&icmp)),
        _ => None,
    }
}

fn of_tcp(tcp: &TcpSlice) -> Option<Reply> {
    let acknowledged = tcp.acknowledgment_number();
    let mss = |option| if let Ok(TcpOptionElement::MaximumSegmentSize(mss)) = option { Some(mss) } else { None };
    Some(match (tcp.rst(), tcp.ack(), tcp.syn()) {
        (true, ..) => Reply::Error(Answer::Refused),
        (_, false, _) => return None,
        (_, _, true) => {
            Reply::SynAck { sequence: tcp.sequence_number(), acknowledged, mss: tcp.options_iterator().find_map(mss) }
        }
        _ if tcp.fin() || !tcp.payload().is_empty() => Reply::Data,
        _ => Reply::Ack { acknowledged },
    })
}

fn of_icmpv4(icmp: &Icmpv4Slice) -> Option<Reply> {
    match (icmp.type_u8(), icmp.code_u8()) {
        (3, 3) => Some(Reply::Error(Answer::Refused)),
        (3, 4) => Some(Reply::TooBig),
        (kind, _) => (kind == 3).then_some(Reply::Error(Answer::Unreachable)),
    }
}

fn of_icmpv6(icmp: &Icmpv6Slice) -> Option<Reply> {
    match (icmp.type_u8(), icmp.code_u8()) {
        (1, 4) => Some(Reply::Error(Answer::Refused)),
        (2, _) => Some(Reply::TooBig),
        (kind, _) => (kind == 1).then_some(Reply::Error(Answer::Unreachable)),
    }
}

/// An ICMP error need quote only the first eight bytes of the TCP header.
fn quoted_source(quoted: &[u8]) -> Option<SocketAddr> {
    let net = LaxSlicedPacket::from_ip(quoted).ok()?.net?;
    let from: IpAddr = match &net {
        LaxNetSlice::Ipv4(ip) => ip.header().source_addr().into(),
        LaxNetSlice::Ipv6(ip) => ip.header().source_addr().into(),
        _ => return None,
    };
    let payload = net.ip_payload_ref().filter(|payload| payload.ip_number == etherparse::IpNumber::TCP)?;
    Some(SocketAddr::new(from, u16::from_be_bytes(*payload.payload.first_chunk()?)))
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use etherparse::{Icmpv4Type, Icmpv6Type, IpHeaders, PacketBuilderStep};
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
