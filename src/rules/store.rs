//! One way to read a chain, whichever of the kernel's two stores it is in.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::sync::Arc;

use super::budget::{Budget, Need};
use super::legacy::Legacy;
use crate::kernel::net::Net;
use crate::kernel::netfilter::conntrack::Conntrack;
use crate::kernel::netfilter::ipset::IpSets;
use crate::kernel::netfilter::nft::{self, Element, Nft, TableId};
use crate::kernel::netfilter::rule::{Base, Rule};
use crate::kernel::netfilter::xtables::{self, Kind};
use crate::kernel::netfilter::{Family, listeners};
use crate::time::{CpuTimer, uptime};
use crate::well_known::PROXY_METRICS_PORT;

#[derive(Clone)]
pub enum Table {
    Nft {
        id: TableId,
        /// Of the packets that we ask about.
        family: Family,
        iptables: bool,
    },
    Legacy(Arc<xtables::Table>),
}

impl Table {
    /// iptables-nft has fixed names for its tables, and writes the chains that hooks call in capitals.
    pub fn nft(id: TableId, family: Family, base: &str) -> Self {
        let iptables = Kind::named(&id.name).is_some() && id.family == family.number() && base == base.to_uppercase();
        Self::Nft { id, family, iptables }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Nft { id, .. } => &id.name,
            Self::Legacy(table) => table.kind.name(),
        }
    }

    pub fn family_name(&self) -> &'static str {
        match self {
            Self::Nft { id, .. } => id.family_name(),
            Self::Legacy(table) => table.family.pick("ip", "ip6"),
        }
    }

    /// The tool that shows it.
    pub fn backend(&self) -> &'static str {
        match self {
            Self::Legacy(_) => "iptables-legacy",
            Self::Nft { iptables: true, .. } => "iptables-nft",
            Self::Nft { .. } => "nftables",
        }
    }

    pub fn place(&self, chain: &str) -> String {
        format!("{} table {} {}, chain {chain}", self.backend(), self.family_name(), self.name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Missing,
    /// With `used`, something may still jump to it.
    Empty {
        used: bool,
    },
    Filled,
}

#[derive(Default)]
pub struct Store {
    pub nft: Nft,
    pub legacy: Legacy,
    pub ipsets: IpSets,
    pub conntrack: Conntrack,
    pub net: Net,
    pub budget: Budget,
    /// Commits of our traces, which change nothing that we read.
    pub own_commits: u32,
    /// The nftables chains that hooks call, and the generation at which they were listed.
    bases: Option<(Option<u32>, Vec<nft::Chain>)>,
    no_nftables: bool,
}

impl Store {
    /// Of nftables, not counting our own commits.
    pub fn generation(&mut self) -> io::Result<Option<u32>> {
        let generation = if self.no_nftables { None } else { self.nft.generation()? };
        self.no_nftables = generation.is_none();
        Ok(generation.map(|generation| generation.wrapping_sub(self.own_commits)))
    }

    /// Differs after a change of the rules.
    pub fn fingerprint(&mut self) -> io::Result<u64> {
        let mut hasher = DefaultHasher::new();
        self.generation()?.hash(&mut hasher);
        for outline in self.legacy.outlines() {
            outline?.hash(&mut hasher);
        }
        Ok(hasher.finish())
    }

    /// Brings the copies of legacy tables up to date.
    pub fn refresh(&mut self, family: Family, kinds: &[Kind], need: Need) -> io::Result<()> {
        if self.legacy.search(family) && self.has_legacy_nat(family)? {
            self.legacy.proven(family, Kind::Nat);
        }
        self.legacy.refresh(family, kinds, need, &mut self.budget)
    }

    fn has_legacy_nat(&mut self, family: Family) -> io::Result<bool> {
        let generation = self.generation()?;
        let is_nat =
            |chain: &nft::Chain| serves(&chain.table, family) && chain.base.as_ref().is_some_and(|base| base.nat);

        for (table, chain) in [("nat", "KUBE-SERVICES"), ("kube-proxy", "services")] {
            if generation.is_some() && self.nft.chain(&TableId::new(family, table), chain)?.is_some() {
                return Ok(false);
            }
        }
        if !self.conntrack.nat_is_active(family)? {
            return Ok(false);
        }
        if self.nft_bases(Need::Routine)?.iter().any(is_nat) {
            return Ok(xtables::nat_module_in_use(family)
                && listeners()?.iter().any(|listener| listener.address.port() == PROXY_METRICS_PORT));
        }
        if generation.is_some() {
            // A commit unhooks its chains only after it has raised the generation.
            self.nft.settle()?;
        }
        let listed = self.bases.as_ref().is_some_and(|(at, _)| *at == generation);
        Ok(listed && self.conntrack.nat_is_active(family)? && self.generation()? == generation)
    }

    /// A list that is out of date has to do while there is no budget for a new one.
    fn nft_bases(&mut self, need: Need) -> io::Result<&[nft::Chain]> {
        let generation = self.generation()?;
        if self.bases.as_ref().is_none_or(|(at, _)| *at != generation && self.budget.allows(need, uptime())) {
            let (timer, mut bases) = (CpuTimer::start(), Vec::new());
            if generation.is_some() {
                let idle = self.nft.idle_tables()?;
                let wanted = |chain: &nft::Chain| chain.base.is_some() && !idle.contains(&chain.table);
                self.nft.chains(0, |chain| bases.extend(Some(chain).filter(wanted)))?;
            }
            self.bases = Some((generation, bases));
            self.budget.charge(timer.elapsed(), uptime());
        }
        Ok(self.bases.as_ref().map_or(&[], |(_, bases)| bases))
    }

    /// The legacy chains that hooks call, as of the last `refresh`.
    pub fn legacy_bases(&self, family: Family) -> Vec<(Table, String, Base)> {
        let mut bases = Vec::new();
        for table in Kind::ALL.into_iter().filter_map(|kind| self.legacy.table(family, kind)) {
            bases.extend(table.bases.iter().cloned().map(|(name, base)| (Table::Legacy(table.clone()), name, base)));
        }
        bases
    }

    /// All chains that hooks call for a family's packets, by hook and priority. Of legacy tables, `kinds` are read anew.
    pub fn bases(&mut self, family: Family, kinds: &[Kind], need: Need) -> io::Result<Vec<(Table, String, Base)>> {
        self.refresh(family, kinds, need)?;
        let mut bases = self.legacy_bases(family);
        for chain in self.nft_bases(need)?.iter().filter(|chain| serves(&chain.table, family)) {
            let table = Table::nft(chain.table.clone(), family, &chain.name);
            bases.extend(chain.base.clone().map(|base| (table, chain.name.clone(), base)));
        }
        bases.sort_by_key(|(_, _, base)| (base.hook, base.priority));
        Ok(bases)
    }

    /// The iptables table of this kind in each backend that can have one.
    pub fn iptables(&self, family: Family, kind: Kind) -> impl Iterator<Item = Table> + use<> {
        let legacy = self.legacy.table(family, kind).map(Table::Legacy);
        self.nft_table(family, kind.name()).into_iter().chain(legacy)
    }

    /// The table of another kind in the same backend.
    pub fn sibling(&self, of: &Table, kind: Kind) -> Option<Table> {
        match of {
            Table::Nft { family, .. } => self.nft_table(*family, kind.name()),
            Table::Legacy(table) => self.legacy.table(table.family, kind).map(Table::Legacy),
        }
    }

    pub fn nft_table(&self, family: Family, name: &str) -> Option<Table> {
        (!self.no_nftables).then(|| Table::nft(TableId::new(family, name), family, ""))
    }

    /// Never reads a long chain.
    pub fn presence(&mut self, table: &Table, chain: &str) -> io::Result<Presence> {
        const MOST_JUMPS: u32 = 32;
        let (used, filled) = match table {
            Table::Nft { id, .. } => match self.nft.chain(id, chain)? {
                None => return Ok(Presence::Missing),
                Some(found) => (found.uses > 0, found.uses > MOST_JUMPS || !self.chain(table, chain)?.is_empty()),
            },
            Table::Legacy(table) if !table.chains.contains_key(chain) => return Ok(Presence::Missing),
            Table::Legacy(table) => (true, !table.rules(chain).is_empty()),
        };
        Ok(if filled { Presence::Filled } else { Presence::Empty { used } })
    }

    /// Whether the chain's policy is to drop.
    pub fn drops(&mut self, table: &Table, chain: &str) -> io::Result<bool> {
        Ok(match table {
            Table::Nft { id, .. } => {
                self.nft.chain(id, chain)?.and_then(|chain| chain.base).is_some_and(|base| base.drops)
            }
            Table::Legacy(table) => table.bases.iter().any(|(name, base)| name == chain && base.drops),
        })
    }

    /// Passes on each rule that has no comment, or one that `wanted` accepts.
    pub fn rules(
        &mut self,
        table: &Table,
        chain: &str,
        wanted: impl Fn(&str) -> bool,
        each: impl FnMut(Rule),
    ) -> io::Result<()> {
        match table {
            Table::Nft { id, family, .. } => return self.nft.rules(id, chain, *family, wanted, each),
            Table::Legacy(table) => {
                table
                    .rules(chain)
                    .iter()
                    .filter(|rule| rule.comment.as_deref().is_none_or(&wanted))
                    .cloned()
                    .for_each(each);
            }
        }
        Ok(())
    }

    /// For chains that do not grow with the number of Services. Of any other, the first rules.
    pub fn chain(&mut self, table: &Table, chain: &str) -> io::Result<Vec<Rule>> {
        let mut rules = Vec::new();
        self.rules(table, chain, |_| true, |rule| push_at_most(1024, &mut rules, rule))?;
        Ok(rules)
    }

    /// The names of a table's chains. Slow on a large node.
    pub fn chains(&mut self, table: &Table, mut each: impl FnMut(&str)) -> io::Result<()> {
        match table {
            Table::Nft { id, .. } => self.nft.chains(id.family, |chain| {
                if chain.table == *id {
                    each(&chain.name);
                }
            })?,
            Table::Legacy(table) => table.chains.keys().for_each(|name| each(name)),
        }
        Ok(())
    }

    pub fn elements(&mut self, table: &Table, set: &str, each: impl FnMut(Element)) -> io::Result<()> {
        if let Table::Nft { id, .. } = table { self.nft.elements(id, set, each) } else { Ok(()) }
    }

    /// At most `most` elements.
    pub fn some_elements(&mut self, table: &Table, set: &str, most: usize) -> io::Result<Vec<Element>> {
        let mut elements = Vec::new();
        self.elements(table, set, |element| push_at_most(most, &mut elements, element))?;
        Ok(elements)
    }
}

fn serves(table: &TableId, family: Family) -> bool {
    [family.number(), nft::INET, nft::NETDEV].contains(&table.family)
}

pub fn push_at_most<T>(most: usize, list: &mut Vec<T>, item: T) {
    if list.len() < most {
        list.push(item);
    }
}
