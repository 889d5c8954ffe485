//! No message of nftables may make a parser panic or hang.

use proptest::prelude::*;
use proptest::sample::select;

use super::{chain, elements, expression, trace};
use crate::kernel::netfilter::fuzz::{attributes, bytes, family, seeded};
use crate::kernel::netfilter::netlink::{Attrs, Body};

const EXPRESSIONS: &[&str] = &[
    "payload",
    "meta",
    "ct",
    "fib",
    "immediate",
    "bitwise",
    "cmp",
    "range",
    "lookup",
    "match",
    "nat",
    "numgen",
    "new",
];

/// Attributes 1 to 6, each a number that could be a register or key, or a nested value.
fn operands() -> impl Strategy<Value = Body> {
    let number = prop_oneof![6 => 0..4_u32, 3 => 0..20_u32, 1 => Just(u32::MAX)].prop_map(|n| n.to_be_bytes().to_vec());
    let operand = prop_oneof![2 => number, 1 => bytes(40).prop_map(|value| Body::default().bytes(1, &value).0)];
    prop::collection::vec(operand, 0..7)
        .prop_map(|operands| (1..).zip(operands).fold(Body::default(), |body, (kind, value)| body.bytes(kind, &value)))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn rules_never_panic(family in family(), steps in prop::collection::vec((select(EXPRESSIONS), operands()), 0..40), comment in bytes(20)) {
        let count = steps.len();
        let add = |list: Body, (name, data)| list.nested(1, |item| item.text(1, name).nested(2, |_| data));
        let rule = Body::default().nested(4, |list| steps.into_iter().fold(list, add)).bytes(7, &comment);
        expression::comment(Attrs(&rule.0));
        prop_assert!(expression::rule(family, Attrs(&rule.0)).matches.len() <= 3 * count);
    }

    #[test]
    fn other_messages_never_panic(family in 0..11_u8, attributes in attributes()) {
        let reply = [&[family, 0, 0, 0], &attributes[..]].concat();
        chain(&reply);
        elements(&reply).for_each(drop);
        trace::event(&reply);
    }
}
