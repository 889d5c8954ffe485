//! hostPorts, as the portmap plugin publishes them through iptables or nftables.

use std::io;
use std::net::SocketAddr;

use super::iptables::{is_tcp, port};
use super::snapshot::{ChainStatus, HostPort};
use crate::kernel::netfilter::Family;
use crate::kernel::netfilter::rule::{Action, Field, Rule};
use crate::kernel::netfilter::xtables::Kind;
use crate::rules::store::{Presence, Store, Table};

/// The wiring is the best of all the backends that have been used.
pub fn read(store: &mut Store, family: Family) -> io::Result<(Option<ChainStatus>, Vec<HostPort>)> {
    let mut places: Vec<_> =
        store.iptables(family, Kind::Nat).map(|nat| (nat, "PREROUTING", "CNI-HOSTPORT-DNAT")).collect();
    if let Some(table) = store.nft_table(family, "cni_hostport") {
        // Some versions put the rules that name a hostIP into a chain of their own.
        places.extend(["hostip_hostports", "hostports"].map(|chain| (table.clone(), "prerouting", chain)));
    }
    let (mut wirings, mut ports) = (Vec::new(), Vec::new());
    for (table, from, entry) in places {
        let presence = store.presence(&table, entry)?;
        if presence == Presence::Missing || presence != Presence::Filled && entry == "hostip_hostports" {
            continue;
        }
        let flushed = add_ports(store, family, &table, entry, &mut ports)?;
        // With its jump, an empty chain only means that the pods are gone.
        wirings.push(match (super::jump(store, &table, from, entry)?, flushed) {
            (ChainStatus::Intact, Some(evidence)) => ChainStatus::Flushed(evidence),
            (ChainStatus::JumpMissing(evidence), _) if presence != Presence::Filled => {
                ChainStatus::Flushed(format!("{evidence}, which is empty"))
            }
            (chain_status, _) => chain_status,
        });
    }
    Ok((wirings.into_iter().min_by_key(super::severity), ports))
}

/// Returns evidence if a pod's chain was flushed.
fn add_ports(
    store: &mut Store,
    family: Family,
    table: &Table,
    entry: &str,
    ports: &mut Vec<HostPort>,
) -> io::Result<Option<String>> {
    let (mut flushed, mut seen) = (None, Vec::new());
    for rule in store.chain(table, entry)? {
        ports.extend(host_port(family, &rule));
        let Some(chain) = rule.action.chain().filter(|chain| !seen.iter().any(|other| other == chain)) else {
            continue;
        };
        seen.push(chain.to_owned());
        let mut empty = true;
        store.rules(
            table,
            chain,
            |_| true,
            |rule| {
                empty = false;
                ports.extend(host_port(family, &rule));
            },
        )?;
        flushed = flushed.or_else(|| empty.then(|| super::emptied(table, chain)));
    }
    Ok(flushed)
}

fn host_port(family: Family, rule: &Rule) -> Option<HostPort> {
    let Action::Dnat(pod) = rule.action else { return None };
    let address = family.address(rule.demands(Field::Destination(family)).unwrap_or(0));
    is_tcp(rule).then_some(HostPort { host: SocketAddr::new(address, port(rule)?), pod })
}
