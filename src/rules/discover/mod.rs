//! Finds the service proxy and its ports.
//!
//! The jumps into the rules are in a few short chains, read after every change. The lists of ports grow with the cluster,
//! and are read when the budget allows.

pub mod backends;
mod iptables;
mod ipvs;
mod nftables;
mod portmap;
pub mod snapshot;

use std::collections::{HashMap, btree_map};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use snapshot::*;

use super::budget::Need;
use super::names;
use super::store::{Presence, Store, Table};
use crate::kernel::netfilter::xtables::Kind;
use crate::kernel::netfilter::{self, Family};
use crate::time::{CpuTimer, uptime};

/// Reads of the entry chains before we give up on finding a pause between commits.
const ATTEMPTS: usize = 5;
/// Lists that cost no more than this never wait for the budget.
const CHEAP: Duration = Duration::from_millis(1);
/// IPVS has no generation to tell us that it changed.
const IPVS_SHELF_LIFE: Duration = Duration::from_millis(900);
/// Lists that are older give way even to ones that were read across a commit.
const TOO_OLD: Duration = Duration::from_secs(60);
const MOST_REMEMBERED: usize = 256;

/// The nftables generation, and the version of our legacy copies.
type Stamp = (Option<u32>, u32);

#[derive(Default)]
pub struct Discovery {
    snapshot: RulesetSnapshot,
    /// When the entry chains were read, and how they were.
    entered: Option<Stamp>,
    proxy: Option<Proxy>,
    listed: Option<Listed>,
    backends: HashMap<Box<str>, Backends>,
}

struct Listed {
    /// None: read across a commit.
    stamp: Option<Stamp>,
    at: Instant,
    cost: Duration,
    damage: Option<ChainStatus>,
}

/// What one mode's reader finds.
#[derive(Default)]
struct Lists {
    ports: Ports,
    damage: Option<ChainStatus>,
}

impl Discovery {
    pub fn snapshot(&mut self, store: &mut Store, family: Family, need: Need) -> io::Result<RulesetSnapshot> {
        // First, since only this says so when we lack the privilege.
        store.generation()?;
        store.refresh(family, &[Kind::Nat, Kind::Filter], need)?;
        let before = self.proxy.clone();
        for _ in 0..ATTEMPTS {
            let now = stamp(store, family)?;
            if self.entered == Some(now) {
                break;
            }
            self.enter(store, family)?;
            self.entered = Some(now);
        }

        let mode = self.proxy.as_ref().map(|proxy| proxy.mode);
        let now = self.entered.map(|now| relevant(now, mode));
        let outdated =
            |listed: &Listed| listed.stamp != now || mode == Some(Mode::Ipvs) && listed.at.elapsed() > shelf_life(need);
        let Ports { api, dns, node_ports, load_balancers, .. } = &*self.snapshot.ports;
        let is_blank = api.is_none() && dns.is_none() && node_ports.is_empty() && load_balancers.is_empty();
        let due = self.listed.as_ref().is_none_or(|listed| {
            // A legacy copy has waited its turn already, and a booting node must not wait to see the first sync.
            let free = listed.cost <= CHEAP || mode == Some(Mode::IptablesLegacy) || is_blank;
            let cleared = || mode == Some(Mode::Ipvs) && listed.damage.is_none() && netfilter::ipvs::is_empty();
            self.proxy != before || outdated(listed) && (free || cleared() || store.budget.allows(need, uptime()))
        });
        if due {
            self.list(store, family, mode, self.proxy != before)?;
        }

        self.snapshot.proxy =
            self.proxy.clone().map(|proxy| match self.listed.as_ref().and_then(|l| l.damage.clone()) {
                Some(chain_status) if proxy.chain_status == ChainStatus::Intact => Proxy { chain_status, ..proxy },
                _ => proxy,
            });
        Ok(self.snapshot.clone())
    }

    fn enter(&mut self, store: &mut Store, family: Family) -> io::Result<()> {
        self.backends.clear();
        let mut found = Vec::from_iter(nftables::entrance(store, family)?);
        for nat in store.iptables(family, Kind::Nat) {
            found.extend(iptables::entrance(store, family, &nat)?);
        }
        found.extend(ipvs::remains(store, family)?);
        // After a change of mode, what is left of the old one must not hide the new.
        let best = found.into_iter().min_by_key(|proxy| severity(&proxy.chain_status));
        self.proxy = best.or(self.proxy.take().map(|Proxy { mode, .. }| Proxy {
            mode,
            chain_status: ChainStatus::Vanished(format!("kube-proxy's {mode} rules were here, and are all gone")),
        }));

        let (chain_status, host_ports) = portmap::read(store, family)?;
        let vanished = |_| ChainStatus::Vanished("portmap's hostPort rules were here, and are all gone".into());
        self.snapshot.portmap = chain_status.or(self.snapshot.portmap.take().map(vanished));
        if self.snapshot.ports.host_ports != host_ports {
            Arc::make_mut(&mut self.snapshot.ports).host_ports = host_ports;
        }
        Ok(())
    }

    fn list(&mut self, store: &mut Store, family: Family, mode: Option<Mode>, rewired: bool) -> io::Result<()> {
        let (timer, before) = (CpuTimer::start(), relevant(stamp(store, family)?, mode));
        let Lists { mut ports, mut damage } = match (mode, proxy_table(store, family, mode)) {
            (Some(Mode::Ipvs), _) => ipvs::lists(store, family)?,
            (Some(Mode::Nftables), Some(table)) => nftables::lists(store, family, &table)?,
            (_, Some(nat)) => iptables::lists(store, family, &nat)?,
            (_, None) => Lists::default(),
        };
        // kube-proxy rewrites only the Services that change, so a flush can outlive the repair of the entry chains.
        for service in ports.api.iter().map(|(_, service)| service).chain(ports.node_ports.values().take(1)) {
            damage = damage.or(self.follow(store, family, service)?.flushed.map(ChainStatus::Flushed));
        }
        let (whole, cost) = (relevant(stamp(store, family)?, mode) == before, timer.elapsed());
        if cost > CHEAP {
            store.budget.charge(cost, uptime());
        }
        if whole || rewired || self.listed.as_ref().is_none_or(|listed| listed.at.elapsed() > TOO_OLD) {
            ports.host_ports.clone_from(&self.snapshot.ports.host_ports);
            // A flush does not delete the DNS Service: its address stays worth asking.
            if ports.dns.is_none()
                && (damage.is_some()
                    || self.proxy.as_ref().is_some_and(|proxy| proxy.chain_status != ChainStatus::Intact))
            {
                ports.dns.clone_from(&self.snapshot.ports.dns);
            }
            if *self.snapshot.ports != ports {
                self.snapshot.ports = Arc::new(ports);
            }
            let (stamp, damage) = (whole.then_some(before), damage.filter(|_| whole));
            self.listed = Some(Listed { stamp, at: Instant::now(), cost, damage });
        } else if let Some(listed) = &mut self.listed {
            listed.cost = cost;
        }
        Ok(())
    }

    pub fn backends(&mut self, store: &mut Store, family: Family, service: &Service) -> io::Result<Backends> {
        for _ in 0..ATTEMPTS {
            let before = stamp(store, family)?;
            let current = self.entered == Some(before);
            if !current || self.backends.len() >= MOST_REMEMBERED {
                self.backends.clear();
            }
            let found = self.follow(store, family, service)?;
            if stamp(store, family)? == before {
                return Ok(found);
            }
        }
        self.backends.clear();
        Ok(Backends { flushed: None, ..self.follow(store, family, service)? })
    }

    fn follow(&mut self, store: &mut Store, family: Family, service: &Service) -> io::Result<Backends> {
        let table = proxy_table(store, family, self.proxy.as_ref().map(|proxy| proxy.mode));
        let (chain, table) = match (&service.entry, table) {
            (Entry::Known(backends), _) => return Ok(*backends.clone()),
            (Entry::Chain(chain), Some(table)) => (chain, table),
            _ => return Ok(Backends::default()),
        };
        if let Some(known) = self.backends.get(chain) {
            return Ok(known.clone());
        }
        let found = backends::follow(store, family, &table, chain)?;
        self.backends.insert(chain.clone(), found.clone());
        Ok(found)
    }
}

fn stamp(store: &mut Store, family: Family) -> io::Result<Stamp> {
    Ok((store.generation()?, store.legacy.version(family)))
}

/// The part of a stamp that the lists of a mode depend on.
fn relevant((generation, legacy): Stamp, mode: Option<Mode>) -> Stamp {
    match mode {
        Some(Mode::IptablesLegacy) => (None, legacy),
        Some(Mode::IptablesNft | Mode::Nftables) => (generation, 0),
        Some(Mode::Ipvs) | None => (None, 0),
    }
}

fn shelf_life(need: Need) -> Duration {
    if need == Need::Urgent { IPVS_SHELF_LIFE / 10 } else { IPVS_SHELF_LIFE }
}

/// The table that holds the Services' chains.
fn proxy_table(store: &Store, family: Family, mode: Option<Mode>) -> Option<Table> {
    match mode? {
        Mode::Nftables => store.nft_table(family, nftables::TABLE),
        Mode::IptablesNft => store.nft_table(family, Kind::Nat.name()),
        Mode::IptablesLegacy => store.legacy.table(family, Kind::Nat).map(Table::Legacy),
        Mode::Ipvs => None,
    }
}

fn severity(chain_status: &ChainStatus) -> u8 {
    match chain_status {
        ChainStatus::Intact => 0,
        ChainStatus::JumpMissing(_) => 1,
        ChainStatus::Flushed(_) => 2,
        ChainStatus::Vanished(_) => 3,
    }
}

fn emptied(table: &Table, chain: &str) -> String {
    format!("{} is empty", table.place(chain))
}

/// Whether a hook's chain leads to `target`, perhaps through chains of the host's own.
fn jump(store: &mut Store, table: &Table, from: &str, target: &str) -> io::Result<ChainStatus> {
    let mut chains = vec![from.to_owned()];
    for index in 0..16 {
        let Some(chain) = chains.get(index) else { break };
        for next in store.chain(table, chain)?.iter().filter_map(|rule| rule.action.chain()) {
            if next == target {
                return Ok(ChainStatus::Intact);
            }
            if !names::churns("", next) && !chains.iter().any(|known| known == next) {
                chains.push(next.into());
            }
        }
    }
    Ok(ChainStatus::JumpMissing(format!("{} has no jump to {target}", table.place(from))))
}

/// How `from` leads into `entry`, a chain that its owner always fills. None: there is no such chain.
fn chain_status(store: &mut Store, table: &Table, from: &str, entry: &str) -> io::Result<Option<ChainStatus>> {
    Ok(match store.presence(table, entry)? {
        Presence::Missing => None,
        Presence::Empty { .. } => Some(ChainStatus::Flushed(emptied(table, entry))),
        Presence::Filled => Some(jump(store, table, from, entry)?),
    })
}

/// Notes that the proxy refuses a port. Under policy Local, the port also has a chain, for the node's own traffic.
fn refuse<K: Ord>(slot: btree_map::Entry<K, Service>, service: Service) {
    let endpoints = service.endpoints;
    slot.or_insert(service).endpoints = endpoints;
}
