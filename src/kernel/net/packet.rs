//! The frames of the outside probe.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    LaxNetSlice, LaxSlicedPacket, NetSlice, PacketBuilder, SlicedPacket, TcpOptionElement, TransportSlice,
};

use super::Answer;
use crate::kernel::syns::PROBE_MSS;

/// One probe. The sequence number tells it from an earlier one between the same ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    pub source: SocketAddr,
    pub target: SocketAddr,
    pub sequence: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Segment {
    Syn,
    Reset,
}

/// None if the two addresses are of different families.
pub fn build(from: [u8; 6], to: [u8; 6], flow: Flow, segment: Segment) -> Option<Vec<u8>> {
    let link = PacketBuilder::ethernet2(from, to);
    let ip = match (flow.source.ip(), flow.target.ip()) {
        (IpAddr::V4(source), IpAddr::V4(target)) => link.ipv4(source.octets(), target.octets(), 64),
        (IpAddr::V6(source), IpAddr::V6(target)) => link.ipv6(source.octets(), target.octets(), 64),
        _ => return None,
    };
    let (source, target) = (flow.source.port(), flow.target.port());
    let tcp = match segment {
        // Firewalls drop a SYN that lacks a plausible MSS. It must be the only option: `syns` knows us by that.
        Segment::Syn => ip
            .tcp(source, target, flow.sequence, 64240)
            .syn()
            .options(&[TcpOptionElement::MaximumSegmentSize(PROBE_MSS)])
            .ok()?,
        Segment::Reset => ip.tcp(source, target, flow.sequence.wrapping_add(1), 0).rst(),
    };
    let mut frame = Vec::with_capacity(tcp.size(0));
    tcp.write(&mut frame, &[]).ok()?;
    Some(frame)
}

/// The probe that a frame answers, and how.
pub fn parse(frame: &[u8]) -> Option<(Flow, Answer)> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let (from, to): (IpAddr, IpAddr) = match packet.net? {
        NetSlice::Ipv4(ip) => (ip.header().source_addr().into(), ip.header().destination_addr().into()),
        NetSlice::Ipv6(ip) => (ip.header().source_addr().into(), ip.header().destination_addr().into()),
        _ => return None,
    };
    match packet.transport? {
        TransportSlice::Tcp(tcp) if tcp.ack() && (tcp.syn() || tcp.rst()) => {
            let flow = Flow {
                source: SocketAddr::new(to, tcp.destination_port()),
                target: SocketAddr::new(from, tcp.source_port()),
                sequence: tcp.acknowledgment_number().wrapping_sub(1),
            };
            Some((flow, if tcp.rst() { Answer::Refused } else { Answer::Accepted }))
        }
        TransportSlice::Icmpv4(icmp) if icmp.type_u8() == 3 => unreachable(icmp.payload(), icmp.code_u8() == 3),
        TransportSlice::Icmpv6(icmp) if icmp.type_u8() == 1 => unreachable(icmp.payload(), icmp.code_u8() == 4),
        _ => None,
    }
}

/// An ICMP error need quote only the first eight bytes of the TCP header.
fn unreachable(quoted: &[u8], port_closed: bool) -> Option<(Flow, Answer)> {
    let net = LaxSlicedPacket::from_ip(quoted).ok()?.net?;
    let (from, to): (IpAddr, IpAddr) = match &net {
        LaxNetSlice::Ipv4(ip) => (ip.header().source_addr().into(), ip.header().destination_addr().into()),
        LaxNetSlice::Ipv6(ip) => (ip.header().source_addr().into(), ip.header().destination_addr().into()),
        _ => return None,
    };
    let payload = net.ip_payload_ref().filter(|payload| payload.ip_number == etherparse::IpNumber::TCP)?;
    let [a, b, c, d, sequence @ ..] = *payload.payload.first_chunk::<8>()?;
    let flow = Flow {
        source: SocketAddr::new(from, u16::from_be_bytes([a, b])),
        target: SocketAddr::new(to, u16::from_be_bytes([c, d])),
        sequence: u32::from_be_bytes(sequence),
    };
    Some((flow, if port_closed { Answer::Refused } else { Answer::Unreachable }))
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use etherparse::{Icmpv4Type, Icmpv6Type, IpHeaders, PacketBuilderStep};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const MAC: [u8; 6] = [2; 6];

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
        let link = PacketBuilder::ethernet2(MAC, MAC);
        match (flow.target.ip(), flow.source.ip()) {
            (IpAddr::V4(a), IpAddr::V4(b)) => link.ipv4(a.octets(), b.octets(), 64),
            (IpAddr::V6(a), IpAddr::V6(b)) => link.ipv6(a.octets(), b.octets(), 64),
            _ => unreachable!(),
        }
    }

    /// Every kind of reply to a probe, with its meaning.
    fn replies(flow: Flow) -> Vec<(Vec<u8>, Answer)> {
        let tcp = || back(flow).tcp(flow.target.port(), flow.source.port(), 7, 0).ack(flow.sequence.wrapping_add(1));
        let mut frames = [const { Vec::new() }; 4];
        tcp().syn().write(&mut frames[0], &[]).unwrap();
        tcp().rst().write(&mut frames[1], &[]).unwrap();
        let syn = build(MAC, MAC, flow, Segment::Syn).unwrap();
        let (whole, least) = (&syn[14..], &syn[14..syn.len() - 16]);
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
        frames.into_iter().zip([Answer::Accepted, Answer::Refused, Answer::Refused, Answer::Unreachable]).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_reply_names_its_probe(flow in flows()) {
            for (frame, answer) in replies(flow) {
                prop_assert_eq!(parse(&frame), Some((flow, answer)));
            }
        }

        #[test]
        fn our_own_frames_are_no_reply(flow in flows()) {
            for segment in [Segment::Syn, Segment::Reset] {
                prop_assert_eq!(parse(&build(MAC, MAC, flow, segment).unwrap()), None);
            }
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
