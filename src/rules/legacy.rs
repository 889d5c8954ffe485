//! Which legacy iptables tables exist, and a copy of each.
//!
//! Asking for a table that does not exist creates it, and only root may read the list. So any other user asks only
//! for tables whose existence is proven: by the kernel's list of hooks, by NAT at work with no nftables chain to do
//! it, by a traced packet that vanished at a table's priority, or by kube-proxy's rules in another table. One case is
//! short of proof: kube-proxy runs, nftables has none of its rules, and the module of the `nat` table is in use.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::budget::{Budget, Need};
use super::names;
use crate::kernel::netfilter::Family;
use crate::kernel::netfilter::xtables::{self, Entry, Filter, Hooks, Info, Kind, Table};
use crate::time::{CpuTimer, uptime};

/// How often to look for new tables. They never go away.
const SEARCH_INTERVAL: Duration = Duration::from_millis(500);
/// A table of this size is read in well under a millisecond, so it never waits for the budget.
const SMALL: u32 = 256 * 1024;

#[derive(Default)]
pub struct Legacy {
    tables: BTreeMap<(Family, Kind), Option<Copy>>,
    searched: [Option<Instant>; 2],
    hooks: Hooks,
    /// Rises with each read that may have found a change, for each family.
    versions: [u32; 2],
}

struct Copy {
    table: Arc<Table>,
    read: Instant,
}

impl Legacy {
    pub fn version(&self, family: Family) -> u32 {
        self.versions[family as usize]
    }

    pub fn proven(&mut self, family: Family, kind: Kind) {
        self.tables.entry((family, kind)).or_default();
    }

    /// As of the last `refresh`.
    pub fn table(&self, family: Family, kind: Kind) -> Option<Arc<Table>> {
        Some(self.tables.get(&(family, kind))?.as_ref()?.table.clone())
    }

    pub fn outlines(&self) -> impl Iterator<Item = io::Result<Info>> {
        self.tables.keys().map(|(family, kind)| xtables::info(*family, *kind))
    }

    /// Returns true if it has looked, and whether there is a `nat` table is still open.
    pub fn search(&mut self, family: Family) -> bool {
        let searched = &mut self.searched[family as usize];
        if searched.is_some_and(|at| at.elapsed() < SEARCH_INTERVAL) {
            return false;
        }
        *searched = Some(Instant::now());
        let (listed, complete) = match xtables::listed(family) {
            Some(listed) => (listed, true),
            None => (self.hooks.tables(family), false),
        };
        listed.into_iter().for_each(|kind| self.proven(family, kind));
        !complete && !self.tables.contains_key(&(family, Kind::Nat))
    }

    /// Reads those of `kinds` that may have changed. A large one waits for the budget, unless it was flushed.
    pub fn refresh(&mut self, family: Family, kinds: &[Kind], need: Need, budget: &mut Budget) -> io::Result<()> {
        let mut pending = kinds.to_vec();
        while let Some(kind) = pending.pop() {
            let Some(copy) = self.tables.get_mut(&(family, kind)) else { continue };
            if let Some(Copy { table, read }) = copy {
                let now = xtables::info(family, kind)?;
                let flushed = !now.same_entries(&table.info) || now.size < table.info.size / 2;
                let affordable = now.size <= SMALL || budget.allows(need, uptime());
                // A change of policy, or of one address for another, alters no size.
                let suspect = now != table.info || read.elapsed() > shelf_life(need, now);
                if !(flushed || suspect && affordable) {
                    continue;
                }
            }
            // Two copies of a large table are not held at once.
            let old = copy.take().filter(|old| old.table.info.size <= SMALL);
            let timer = CpuTimer::start();
            let is_small = xtables::info(family, kind)?.size <= SMALL;
            let table = Arc::new(xtables::read(family, kind, if is_small { Filter::NONE } else { LARGE })?);
            if table.info.size > SMALL {
                budget.charge(timer.elapsed(), uptime());
            }
            *copy = Some(Copy { table: table.clone(), read: Instant::now() });
            if old.is_some_and(|old| old.table == table) {
                continue;
            }
            self.versions[family as usize] = self.version(family).wrapping_add(1);
            // kube-proxy writes to both.
            if ["KUBE-SERVICES", "KUBE-FORWARD"].iter().any(|chain| table.chains.contains_key(*chain)) {
                for sibling in [Kind::Nat, Kind::Filter] {
                    if self.table(family, sibling).is_none() && kinds.contains(&sibling) && !pending.contains(&sibling)
                    {
                        pending.push(sibling);
                    }
                    self.proven(family, sibling);
                }
            }
        }
        Ok(())
    }
}

fn shelf_life(need: Need, info: Info) -> Duration {
    match (need, info.size <= SMALL) {
        (Need::Urgent, true) => Duration::ZERO,
        (Need::Urgent, false) => Duration::from_secs(2),
        (Need::Routine, true) => Duration::from_secs(5),
        (Need::Routine, false) => Duration::from_secs(60),
    }
}

/// Leaves out the rules for ClusterIPs and for a pod that reaches itself, which are most of a large table.
const LARGE: Filter = Filter { keeps, on_demand: picks_backends };

fn keeps(chain: &str, entry: &Entry) -> bool {
    if chain == "KUBE-SERVICES" {
        return entry.comment().is_none_or(|comment| names::matters(&comment));
    }
    !(entry.names_source() && picks_backends(chain))
}

fn picks_backends(chain: &str) -> bool {
    chain.starts_with("KUBE-SEP-") || chain.starts_with("KUBE-SVC-")
}
