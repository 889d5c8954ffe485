//! kube-proxy in nftables mode.

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;

use super::Lists;
use super::snapshot::{ChainStatus, Endpoints, Entry, Mode, Ports, Proxy, Service};
use crate::kernel::netfilter::Family;
use crate::kernel::netfilter::nft::Element;
use crate::kernel::netfilter::rule::Action;
use crate::rules::names;
use crate::rules::store::{Presence, Store, Table, push_at_most};

pub const TABLE: &str = "kube-proxy";
const SERVICES: &str = "services";
const NODE_PORTS: &str = "service-nodeports";
const EXTERNAL: &str = "external-";

pub fn entrance(store: &mut Store, family: Family) -> io::Result<Option<Proxy>> {
    let Some(table) = store.nft_table(family, TABLE) else { return Ok(None) };
    let Some(mut chain_status) = super::chain_status(store, &table, "nat-prerouting", SERVICES)? else {
        return Ok(None);
    };
    let looks_up = |action: &Action| matches!(action, Action::Map { name, .. } if name == NODE_PORTS);
    if chain_status == ChainStatus::Intact && !store.chain(&table, SERVICES)?.iter().any(|rule| looks_up(&rule.action))
    {
        chain_status = ChainStatus::JumpMissing(format!("{} does not look up map {NODE_PORTS}", table.place(SERVICES)));
    }
    Ok(Some(Proxy { mode: Mode::Nftables, chain_status }))
}

pub fn lists(store: &mut Store, family: Family, table: &Table) -> io::Result<Lists> {
    let (mut ports, mut any_node_port, mut balanced) = (Ports::default(), false, HashSet::new());
    store.elements(table, NODE_PORTS, |element| {
        any_node_port = true;
        ports.node_ports.extend(tcp_port(&element.key).zip(element.verdict.chain().and_then(served)));
    })?;
    store.elements(table, "no-endpoint-nodeports", |element| {
        if let Some(port) = tcp_port(&element.key) {
            super::refuse(ports.node_ports.entry(port), unserved(element));
        }
    })?;
    let wants_numbers = !ports.want_numbers().is_empty();
    store.elements(table, "service-ips", |element| {
        let (Some((tcp, address)), Some(chain)) = (destination(family, &element.key), element.verdict.chain()) else {
            return;
        };
        if chain.starts_with(EXTERNAL) {
            balanced.insert(Box::<str>::from(chain));
            ports.load_balancers.extend(served(chain).filter(|_| tcp).map(|service| (address, service)));
        } else if (wants_numbers || matches!(address.port(), 53 | 443) || chain.contains(names::PEERS_SERVICE))
            && let Some(service) = served(chain)
        {
            ports.add_cluster_ip(address, service);
        }
    })?;
    add_unserved_addresses(store, family, table, &mut ports)?;

    let mut damage = None;
    if !any_node_port {
        // kube-proxy empties the chains of a deleted Service at once.
        let mut orphans = Vec::new();
        store.chains(table, |chain| {
            if chain.starts_with(EXTERNAL) && !balanced.contains(chain) {
                push_at_most(8, &mut orphans, chain.to_owned());
            }
        })?;
        for chain in orphans {
            if store.presence(table, &chain)? == Presence::Filled {
                let place = table.place(&chain);
                damage = Some(ChainStatus::Flushed(format!("map {NODE_PORTS} is empty, though {place} is left")));
            }
        }
    }
    Ok(Lists { ports, damage })
}

/// One map holds both ClusterIPs and load balancer addresses. A set tells them apart.
fn add_unserved_addresses(store: &mut Store, family: Family, table: &Table, ports: &mut Ports) -> io::Result<()> {
    let mut refused = Vec::new();
    store.elements(table, "no-endpoint-services", |element| {
        refused.extend(destination(family, &element.key).map(|key| (key, unserved(element))));
    })?;
    let mut cluster_ips = HashSet::new();
    if !refused.is_empty() {
        store.elements(table, "cluster-ips", |element| cluster_ips.extend(family.read(&element.key)))?;
    }
    for ((tcp, address), service) in refused {
        if cluster_ips.contains(&address.ip()) {
            ports.add_cluster_ip(address, service);
        } else if tcp {
            super::refuse(ports.load_balancers.entry(address), service);
        }
    }
    Ok(())
}

/// From a chain named `KIND-HASH-namespace/name/protocol/port`.
fn served(chain: &str) -> Option<Service> {
    let mut parts = chain.splitn(3, '-').nth(2)?.split('/');
    let (namespace, service, port) = (parts.next()?, parts.next()?, parts.nth(1).unwrap_or_default());
    let name = [namespace, "/", service, if port.is_empty() { "" } else { ":" }, port].concat();
    Some(Service { name, endpoints: Endpoints::Some, entry: Entry::Chain(chain.into()) })
}

fn unserved(element: Element) -> Service {
    let endpoints = if element.verdict == Action::Drop { Endpoints::NoneLocal } else { Endpoints::None };
    Service { name: element.comment.unwrap_or_default(), endpoints, entry: Entry::Nowhere }
}

/// From `protocol . port`, each padded to four bytes.
fn protocol_and_port(key: &[u8]) -> Option<(bool, u16)> {
    let &[protocol, _, _, _, high, low, _, _] = key else { return None };
    Some((protocol == libc::IPPROTO_TCP as u8, u16::from_be_bytes([high, low])))
}

fn tcp_port(key: &[u8]) -> Option<u16> {
    protocol_and_port(key).and_then(|(tcp, port)| tcp.then_some(port))
}

/// From `address . protocol . port`, with whether it is TCP.
fn destination(family: Family, key: &[u8]) -> Option<(bool, SocketAddr)> {
    let (tcp, port) = protocol_and_port(key.get(family.width()..)?)?;
    Some((tcp, SocketAddr::new(family.read(key)?, port)))
}
