//! No blob may make the parser panic or hang, or lose a rule.

use proptest::prelude::*;
use proptest::sample::select;

use super::{Entry, Filter, Info, Kind, Table};
use crate::kernel::netfilter::Family;
use crate::kernel::netfilter::fuzz::{EXTENSIONS, bytes, family, seeded};

fn extension(name: &str, revision: u8, mut data: Vec<u8>) -> Vec<u8> {
    data.resize(data.len().next_multiple_of(8), 0);
    let mut header = vec![0; 32];
    header[..2].copy_from_slice(&(32 + data.len() as u16).to_ne_bytes());
    header[2..2 + name.len()].copy_from_slice(name.as_bytes());
    header[31] = revision;
    [header, data].concat()
}

/// The last extension is the target.
fn entry(family: Family, mut header: Vec<u8>, extensions: &[Vec<u8>]) -> Vec<u8> {
    let (offsets, size) = family.pick((88, 112), (140, 168));
    header.resize(size, 0);
    let mut entry = [header, extensions.concat()].concat();
    let ends = [entry.len() - extensions.last().map_or(0, Vec::len), entry.len()];
    entry[offsets..offsets + 4].copy_from_slice(&ends.map(|end| (end as u16).to_ne_bytes()).concat());
    entry
}

fn entries() -> impl Strategy<Value = (Family, Vec<Vec<u8>>)> {
    let extension =
        (select(EXTENSIONS), 0..4_u8, bytes(60)).prop_map(|(name, revision, data)| extension(name, revision, data));
    (family(), prop::collection::vec((bytes(168), prop::collection::vec(extension, 1..4)), 1..6)).prop_map(
        |(family, parts)| {
            (family, parts.into_iter().map(|(header, extensions)| entry(family, header, &extensions)).collect())
        },
    )
}

/// A table whose blob is all one chain, PREROUTING.
fn table(family: Family, blob: &[u8], filter: Filter) -> Option<Table> {
    let hooks = [Some((0, u32::MAX)), None, None, None, None];
    Table::parse(family, Kind::Nat, Info { hooks, entries: 0, size: blob.len() as u32 }, blob, filter)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn damaged_blobs_never_panic((family, entries) in entries(), damage in prop::collection::vec(any::<(usize, u8)>(), 0..20)) {
        let mut blob = entries.concat();
        let size = blob.len();
        damage.into_iter().for_each(|(at, byte)| blob[at % size] = byte);
        table(family, &blob, Filter { keeps: |_, entry| entry.names_source() || entry.comment().is_none(), ..Filter::NONE });
    }

    #[test]
    fn a_chain_has_every_entry_but_its_policy((family, mut entries) in entries()) {
        entries.retain(|entry| Entry::first(family, entry).unwrap().heads().is_none());
        let table = table(family, &entries.concat(), Filter::NONE).unwrap();
        entries.pop();
        let direct = entries.iter().map(|entry| Entry::first(family, entry).unwrap().rule(|offset| (offset == 0).then(|| "PREROUTING".into())));
        prop_assert!(table.rules("PREROUTING").iter().cloned().eq(direct));
    }
}
