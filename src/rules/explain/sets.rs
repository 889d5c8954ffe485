//! The values that a condition names.

use std::io;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use crate::kernel::netfilter::Family;
use crate::kernel::netfilter::rule::{Field, Match, Test};
use crate::rules::store::{Store, Table};

const MOST_ELEMENTS: usize = 64;

/// A set of single fields, as a test. None: it is too large to spell out.
pub fn as_test(store: &mut Store, table: &Table, field: Field, set: &str, negated: bool) -> io::Result<Option<Test>> {
    let elements = store.some_elements(table, set, MOST_ELEMENTS)?;
    let mut edges: Vec<_> =
        elements.iter().map(|element| (field.decode(&element.key), !element.ends_interval)).collect();
    edges.sort_unstable();
    let intervals = elements.iter().any(|element| element.ends_interval);
    let range = |(index, (low, _)): (usize, &(u128, bool))| match edges.get(index + 1) {
        _ if !intervals => (*low, *low),
        Some((end, _)) => (*low, end.saturating_sub(1).max(*low)),
        None => (*low, field.all_bits()),
    };
    let ranges = edges.iter().enumerate().filter(|(_, (_, starts))| *starts).map(range).collect();
    Ok((elements.len() < MOST_ELEMENTS).then(|| Test::among(field, ranges, negated)))
}

/// The networks that cover one of a test's ranges of addresses.
pub fn networks(family: Family, mask: u128, (low, high): (u128, u128)) -> impl Iterator<Item = IpNet> {
    let high = high | !mask & Field::Source(family).all_bits();
    family.pick::<IpSubnets>(
        Ipv4Subnets::new((low as u32).into(), (high as u32).into(), 0).into(),
        Ipv6Subnets::new(low.into(), high.into(), 0).into(),
    )
}

/// Empty where they cannot be read.
pub fn sources(store: &mut Store, table: &Table, condition: &Match) -> io::Result<Vec<IpNet>> {
    let test = match condition {
        Match::Test(test) => Some(test.clone()),
        Match::Set { fields, name, .. } if fields.len() == 1 => as_test(store, table, fields[0], name, false)?,
        _ => None,
    };
    let Some(Test { field: Field::Source(family) | Field::Destination(family), mask, ranges, .. }) = test else {
        return Ok(Vec::new());
    };
    Ok(ranges.into_iter().flat_map(|range| networks(family, mask, range)).take(MOST_ELEMENTS).collect())
}
