//! kube-proxy in iptables mode, on either backend.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::net::SocketAddr;

use super::Lists;
use super::snapshot::{ChainStatus, Endpoints, Entry, Mode, Ports, Proxy, Service};
use crate::kernel::netfilter::Family;
use crate::kernel::netfilter::rule::{Field, Rule};
use crate::kernel::netfilter::xtables::Kind;
use crate::rules::names;
use crate::rules::store::{Presence, Store, Table};

const SERVICES: &str = "KUBE-SERVICES";
const NODE_PORTS: &str = "KUBE-NODEPORTS";
const REJECTED: &str = "KUBE-EXTERNAL-SERVICES";
const EXTERNAL: &str = "KUBE-EXT-";

/// IPVS mode has the same way in, for masquerading.
pub fn entrance(store: &mut Store, family: Family, nat: &Table) -> io::Result<Option<Proxy>> {
    let mode = if matches!(nat, Table::Legacy(_)) { Mode::IptablesLegacy } else { Mode::IptablesNft };
    let Some(mut chain_status) = super::chain_status(store, nat, "PREROUTING", SERVICES)? else {
        let Some(filter) = store.sibling(nat, Kind::Filter) else { return Ok(None) };
        let chain_status =
            ChainStatus::Flushed(format!("{} is gone, though table filter has {REJECTED}", nat.place(SERVICES)));
        return Ok((store.presence(&filter, REJECTED)? != Presence::Missing).then_some(Proxy { mode, chain_status }));
    };
    if matches!(chain_status, ChainStatus::Flushed(_)) && has_nothing_to_serve(store, nat)? {
        chain_status = super::jump(store, nat, "PREROUTING", SERVICES)?;
    }
    let ipvs = store.presence(nat, NODE_PORTS)? == Presence::Missing && super::ipvs::has_sets(store, family)?;
    Ok(Some(Proxy { mode: if ipvs { Mode::Ipvs } else { mode }, chain_status }))
}

/// `KUBE-SERVICES` is rightly empty in a family with no Service and no address for NodePorts.
fn has_nothing_to_serve(store: &mut Store, nat: &Table) -> io::Result<bool> {
    let mut idle = store.presence(nat, "KUBE-POSTROUTING")? == Presence::Filled
        && store.presence(nat, NODE_PORTS)? != Presence::Missing;
    if idle {
        store.chains(nat, |chain| idle &= !chain.starts_with("KUBE-SVC-"))?;
    }
    Ok(idle)
}

fn matters(also: BTreeSet<String>) -> impl Fn(&str) -> bool {
    move |comment| names::matters(comment) || also.contains(names::service_of(comment))
}

pub fn lists(store: &mut Store, family: Family, nat: &Table) -> io::Result<Lists> {
    let (mut ports, mut leads_on, mut any_node_port) = (Ports::default(), false, false);
    store.rules(
        nat,
        NODE_PORTS,
        |_| true,
        |rule| {
            any_node_port = true;
            // Each port has a twin rule that counts connections to localhost.
            if is_tcp(&rule) && !rule.tests().any(|test| matches!(test.field, Field::Destination(_))) {
                ports.node_ports.extend(port(&rule).zip(served(&rule)));
            }
        },
    )?;
    let (filter, mut refused_addresses) = (store.sibling(nat, Kind::Filter), Vec::new());
    if let Some(filter) = &filter {
        let add_unserved =
            |rule: Rule| match (unserved(&rule).filter(|_| is_tcp(&rule)), destination(family, &rule), port(&rule)) {
                (Some(service), Some(address), _) => refused_addresses.push((address, service)),
                (Some(service), None, Some(port)) => super::refuse(ports.node_ports.entry(port), service),
                _ => {}
            };
        store.rules(filter, REJECTED, |_| true, add_unserved)?;
    }
    // The hashes in the names of the external chains that load balancer addresses lead to.
    let mut balanced = HashSet::new();
    store.rules(nat, SERVICES, matters(ports.want_numbers()), |rule| {
        leads_on |= rule.action.chain() == Some(NODE_PORTS);
        let (Some(address), Some(service)) = (destination(family, &rule), served(&rule)) else { return };
        if rule.comment.as_ref().is_some_and(|comment| comment.ends_with(" cluster IP")) {
            return ports.add_cluster_ip(address, service);
        }
        balanced.extend(rule.action.chain().and_then(|chain| chain.rsplit('-').next()).map(Box::<str>::from));
        if is_tcp(&rule) {
            ports.load_balancers.insert(address, service);
        }
    })?;
    for (address, service) in refused_addresses {
        super::refuse(ports.load_balancers.entry(address), service);
    }
    if let Some(filter) = filter {
        let wanted = ports.want_numbers();
        if ports.dns.is_none() || ports.api.is_none() || !wanted.is_empty() {
            store.rules(&filter, SERVICES, matters(wanted), |rule| {
                if let Some((address, service)) = destination(family, &rule).zip(unserved(&rule)) {
                    ports.add_cluster_ip(address, service);
                }
            })?;
        }
    }

    let damage = if any_node_port && !leads_on {
        Some(ChainStatus::JumpMissing(format!("{} has no jump to {NODE_PORTS}", nat.place(SERVICES))))
    } else if !any_node_port && tidies_up(store, nat, &ports)? {
        let mut orphan = None;
        store.chains(nat, |chain| {
            if chain.strip_prefix(EXTERNAL).is_some_and(|hash| !balanced.contains(hash)) {
                orphan = Some(chain.to_owned());
            }
        })?;
        orphan.map(|chain| ChainStatus::Flushed(format!("{}, though {chain} is left", super::emptied(nat, NODE_PORTS))))
    } else {
        None
    };
    Ok(Lists { ports, damage })
}

/// In a large cluster, kube-proxy leaves the chains of deleted Services for later, and omits the endpoints' comments.
fn tidies_up(store: &mut Store, nat: &Table, ports: &Ports) -> io::Result<bool> {
    let Some((_, Service { entry: Entry::Chain(chain), .. })) = &ports.api else { return Ok(false) };
    Ok(store.chain(nat, chain)?.last().is_some_and(|rule| rule.comment.is_some()))
}

fn served(rule: &Rule) -> Option<Service> {
    let name = names::service_of(rule.comment.as_ref()?).into();
    Some(Service { name, endpoints: Endpoints::Some, entry: Entry::Chain(rule.action.chain()?.into()) })
}

fn unserved(rule: &Rule) -> Option<Service> {
    let (name, lack) = rule.comment.as_ref()?.split_once(" has no ")?;
    let endpoints = if lack.starts_with("local") { Endpoints::NoneLocal } else { Endpoints::None };
    Some(Service { name: name.into(), endpoints, entry: Entry::Nowhere })
}

pub fn is_tcp(rule: &Rule) -> bool {
    rule.demands(Field::Protocol) == Some(libc::IPPROTO_TCP as u128)
}

pub fn port(rule: &Rule) -> Option<u16> {
    rule.demands(Field::DestinationPort).map(|port| port as u16)
}

fn destination(family: Family, rule: &Rule) -> Option<SocketAddr> {
    Some(SocketAddr::new(family.address(rule.demands(Field::Destination(family))?), port(rule)?))
}
