//! No blob may make the parser panic or hang, and neither packing nor streaming may change what it holds.

use proptest::prelude::*;
use proptest::sample::select;

use super::{Entry, Info, Kind, Table, blob};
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
fn table(family: Family, size: usize) -> Table {
    let hooks = [Some((0, u32::MAX)), None, None, None, None];
    Table::new(family, Kind::Nat, Info { hooks, entries: 0, size: size as u32 })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn damaged_blobs_never_panic((family, entries) in entries(), damage in prop::collection::vec(any::<(usize, u8)>(), 0..20)) {
        let mut blob = entries.concat();
        let size = blob.len();
        damage.into_iter().for_each(|(at, byte)| blob[at % size] = byte);
        let mut table = table(family, size);
        let taken = table.feed(&blob, |_, entry| entry.names_source() || entry.comment().is_none());
        prop_assert!(taken <= size);
        table.chains().flat_map(|chain| table.rules(chain)).for_each(drop);
    }

    #[test]
    fn packing_keeps_every_rule((family, mut entries) in entries(), cut in any::<usize>()) {
        entries.retain(|entry| Entry::first(family, entry).unwrap().heads().is_none());
        let blob = entries.concat();
        let mut table = table(family, blob.len());
        let taken = table.feed(&blob[..cut % (blob.len() + 1)], |_, _| true);
        table.feed(&blob[taken..], |_, _| true);
        entries.pop();
        let direct = entries.iter().map(|entry| Entry::first(family, entry).unwrap().rule(|offset| (offset == 0).then(|| "PREROUTING".into())));
        prop_assert!(table.is_whole() && table.rules("PREROUTING").eq(direct));
    }
}

#[test]
fn a_large_blob_is_passed_on_while_it_is_written() {
    let content = Vec::from_iter((0..3_000_001_u32).map(|at| (at % 251) as u8 + 1));
    let (mut copy, (progress, fed)) = (Vec::new(), std::sync::mpsc::sync_channel(100));
    let fed = std::sync::Mutex::new(fed);
    let fill = |buffer: *mut u8| {
        for (at, byte) in content.iter().enumerate() {
            // SAFETY: the buffer has room for the request and the content.
            unsafe { buffer.add(8 + at).write_volatile(*byte) };
            if at == content.len() / 2 {
                fed.lock().unwrap().recv_timeout(std::time::Duration::from_secs(60)).expect("a first piece");
            }
        }
        Ok(())
    };
    blob::stream(&[0; 8], 8 + content.len(), fill, |piece| {
        let whole = piece.len() - piece.len() % 853;
        copy.extend_from_slice(&piece[..whole]);
        progress.send(()).unwrap();
        whole
    })
    .unwrap();
    assert!(copy == content[..content.len() - content.len() % 853]);
}
