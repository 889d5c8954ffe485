//! No bytes from the kernel may make a parser panic or hang.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::netlink::{Attrs, Body, messages};
use super::rule::Rule;
use super::xtables::Extension;
use super::{Family, conntrack, ipset, ipvs, sockets};

pub const EXTENSIONS: &[&str] = &[
    "tcp",
    "udp",
    "multiport",
    "mark",
    "pkttype",
    "state",
    "conntrack",
    "addrtype",
    "iprange",
    "set",
    "comment",
    "DNAT",
    "MARK",
    "ERROR",
    "",
];

pub fn seeded() -> Config {
    Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn family() -> impl Strategy<Value = Family> {
    select(&Family::ALL[..])
}

/// Mostly small values, which parsers take for flags and counts, and so read on.
pub fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(prop_oneof![4 => Just(0), 2 => 0..5_u8, 1 => Just(255), 1 => any::<u8>()], 0..most)
}

/// Well-formed nests of attributes with arbitrary content.
pub fn attributes() -> impl Strategy<Value = Vec<u8>> {
    let number = prop_oneof![0..18_u32, any::<u32>()].prop_map(|number| number.to_be_bytes().to_vec());
    prop_oneof![number, bytes(24)].prop_recursive(4, 96, 10, |inner| {
        prop::collection::vec(prop::option::weighted(0.8, inner), 0..10).prop_map(|values| {
            let numbered = (1..).zip(values).filter_map(|(kind, value)| Some((kind, value?)));
            numbered.fold(Body::default(), |body, (kind, value)| body.bytes(kind, &value)).0
        })
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn framing_ends_and_stays_within_its_input(datagram in bytes(200)) {
        prop_assert!(messages(&datagram).map(|(.., payload)| 16 + payload.len()).sum::<usize>() <= datagram.len());
        prop_assert!(Attrs(&datagram).iter().map(|(_, value)| 4 + value.len()).sum::<usize>() <= datagram.len());
    }

    #[test]
    fn replies_never_panic(family in family(), head in bytes(80), attributes in attributes()) {
        let reply = [&[0; 4], &attributes[..]].concat();
        conntrack::completed(family, &reply);
        ipset::members(family, &reply).for_each(drop);
        sockets::listener(family, &[head, attributes].concat());
    }

    #[test]
    fn extensions_never_panic(family in family(), name in select(EXTENSIONS), revision in 0..4_u8, data in bytes(200)) {
        let extension = Extension { name, revision, data: &data };
        extension.add_match(family, &mut Rule::default());
        extension.add_target(family, &mut Rule::default());
    }

    #[test]
    fn the_ipvs_table_never_panics(table in r"((TCP|UDP|FWM|  ->) +\[?[0-9A-F:é]{0,12}\]?:[0-9A-F]{0,5}( [a-z0-9]{1,2}){0,3}\n){0,8}") {
        let mut servers = 0;
        ipvs::parse(table.as_bytes(), |_| servers += 1).unwrap();
        prop_assert!(servers <= table.lines().count());
    }
}

#[test]
fn ipvs_backends_that_drain_are_left_out() {
    let table = "IP Virtual Server version 1.2.1 (size=4096)
Prot LocalAddress:Port Scheduler Flags
  -> RemoteAddress:Port Forward Weight ActiveConn InActConn
TCP  [fd00:0096:0000:0000:0000:0000:0000:0001]:01BB rr
  -> [fd00:0244:0001:0000:0000:0000:0000:0002]:0050      Masq    1      0          0
  -> [fd00:0244:0001:0000:0000:0000:0000:0003]:0050      Masq    0      4          0
FWM  00000001 rr
  -> 0AF40102:0050      Masq    1      0          0
UDP  0A60000A:0035 rr
";
    let mut found = Vec::new();
    ipvs::parse(table.as_bytes(), |server| {
        found.push(format!("{} {} {:?}", server.tcp, server.address, server.backends))
    })
    .unwrap();
    assert_eq!(found, ["true [fd00:96::1]:443 [[fd00:244:1::2]:80]", "false 10.96.0.10:53 []"]);
}
