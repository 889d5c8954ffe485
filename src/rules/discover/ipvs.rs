//! kube-proxy in IPVS mode. The IPVS table has the backends, and IP sets tell what each virtual server is.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use super::Lists;
use super::backends::sample;
use super::snapshot::{Backends, ChainStatus, Endpoints, Entry, Mode, Ports, Proxy, Service};
use crate::kernel::netfilter::Family;
use crate::kernel::netfilter::ipset::Member;
use crate::kernel::netfilter::ipvs::{VirtualServer, virtual_servers};
use crate::kernel::netfilter::rule::address_number;
use crate::rules::names;
use crate::rules::store::Store;
use crate::well_known::CHECK_PORT;

const LINK: &str = "kube-ipvs0";
const CLUSTER_IPS: &str = "CLUSTER-IP";
const COREDNS_METRICS: u16 = 9153;

fn set_name(family: Family, name: &str) -> String {
    [family.pick("KUBE-", "KUBE-6-"), name].concat()
}

pub fn has_sets(store: &mut Store, family: Family) -> io::Result<bool> {
    Ok(store.ipsets.kind(&set_name(family, CLUSTER_IPS))?.is_some())
}

/// What is left when the iptables rules are gone. It counts only where nothing better is found.
pub fn remains(store: &mut Store, family: Family) -> io::Result<Option<Proxy>> {
    let chain_status = ChainStatus::Flushed(format!("link {LINK} is here, but no nat table has chain KUBE-SERVICES"));
    Ok((store.net.links().by_name(LINK).is_ok() && has_sets(store, family)?)
        .then_some(Proxy { mode: Mode::Ipvs, chain_status }))
}

fn members<T: Eq + std::hash::Hash>(
    store: &mut Store,
    family: Family,
    sets: &[&str],
    pick: impl Fn(Member) -> Option<T>,
) -> io::Result<HashSet<T>> {
    let mut found = HashSet::new();
    for set in sets {
        store.ipsets.members(family, &set_name(family, set), |member| found.extend(pick(member)))?;
    }
    Ok(found)
}

pub fn lists(store: &mut Store, family: Family) -> io::Result<Lists> {
    let address = |member: Member| Some(SocketAddr::new(member.address?, member.port?));
    let node_ports = members(store, family, &["NODE-PORT-TCP"], |member| member.port)?;
    let local_node_ports = members(store, family, &["NODE-PORT-LOCAL-TCP"], |member| member.port)?;
    let local_external = members(store, family, &["LOAD-BALANCER-LOCAL", "EXTERNAL-IP-LOCAL"], address)?;
    let external = members(store, family, &["LOAD-BALANCER", "EXTERNAL-IP", "EXTERNAL-IP-LOCAL"], address)?;
    let pods_here = members(store, family, &["LOOP-BACK"], |member| member.address)?;

    let (mut ports, mut any) = (Ports::default(), false);
    let mut on_node_ports = BTreeMap::<u16, Vec<VirtualServer>>::new();
    let (mut api, mut dns, mut with_metrics) = (None::<VirtualServer>, Vec::new(), HashSet::new());
    virtual_servers(|server| {
        let (address, port) = (server.address, server.address.port());
        if Family::of(address.ip()) != family {
            return;
        }
        any = true;
        match (server.tcp, port) {
            (true, _) if external.contains(&address) => {
                let here = local_external.contains(&address).then_some(&pods_here);
                ports.load_balancers.insert(address, service(server, here));
            }
            (true, _) if node_ports.contains(&port) => {
                let known = on_node_ports.entry(port).or_default();
                if !known.iter().any(|other| same_backends(other, &server)) {
                    known.push(server);
                }
            }
            // The first address of the Service range.
            (true, 443) if api.as_ref().is_none_or(|known| address < known.address) => api = Some(server),
            (true, CHECK_PORT) => ports.peers = Some((address, service(server, None))),
            (true, COREDNS_METRICS) => drop(with_metrics.insert(address.ip())),
            (false, 53) if !external.contains(&address) => dns.push(server),
            _ => {}
        }
    })?;

    let set = set_name(family, CLUSTER_IPS);
    for (port, mut servers) in on_node_ports {
        if servers.len() > 1 {
            for server in std::mem::take(&mut servers) {
                if store.ipsets.matches(&set, &[server.address; 2])? != Some(true) {
                    servers.push(server);
                }
            }
        }
        let here = local_node_ports.contains(&port).then_some(&pods_here);
        ports.node_ports.extend(servers.pop().map(|server| (port, service(server, here))));
    }
    // By convention DNS has the tenth address.
    let tenth = api.as_ref().map(|api| address_number(api.address.ip()).wrapping_add(9));
    let rank = |ip: IpAddr| (tenth != Some(address_number(ip)), !with_metrics.contains(&ip));
    let dns = dns.into_iter().filter(|server| rank(server.address.ip()) != (true, true));
    ports.dns =
        dns.min_by_key(|server| (rank(server.address.ip()), server.address)).map(|s| (s.address, service(s, None)));
    ports.api = api.map(|api| (api.address, Service { name: names::API_SERVICE.into(), ..service(api, None) }));

    let damage = match &ports.api {
        Some((api, _)) if store.ipsets.matches(&set, &[*api; 2])? == Some(false) => {
            Some(format!("IP set {set} lacks {api}"))
        }
        None if !any && !members(store, family, &[CLUSTER_IPS], |_| Some(()))?.is_empty() => {
            Some(format!("the IPVS table is empty, though IP set {set} is not"))
        }
        _ => None,
    };
    Ok(Lists { ports, damage: damage.map(ChainStatus::Flushed) })
}

fn same_backends(one: &VirtualServer, other: &VirtualServer) -> bool {
    one.backends.iter().collect::<HashSet<_>>() == other.backends.iter().collect()
}

/// Under policy Local, `pods_here` tells the backends apart: with none here, kube-proxy lists those elsewhere.
fn service(server: VirtualServer, pods_here: Option<&HashSet<IpAddr>>) -> Service {
    let (mut addresses, mut endpoints) = (server.backends, Endpoints::None);
    if !addresses.is_empty() {
        addresses.retain(|backend| pods_here.is_none_or(|pods| pods.contains(&backend.ip())));
        endpoints = if addresses.is_empty() { Endpoints::NoneLocal } else { Endpoints::Some };
    }
    let backends =
        Backends { local: pods_here.is_some(), sticky: server.persistent, addresses: sample(addresses), flushed: None };
    Service { name: server.address.to_string(), endpoints, entry: Entry::Known(backends.into()) }
}
