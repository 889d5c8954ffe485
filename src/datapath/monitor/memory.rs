//! What is learnt for later runs, and when it is unlearnt.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use crate::datapath::evidence::{Backend, Evidence, Missing, Reach};
use crate::datapath::snapshot::Snapshot;
use crate::datapath::target::{Subject, Target};
use crate::datapath::{Inputs, Memory, Server};
use crate::health::names;
use crate::well_known::INGRESS_PORTS;

const MOST_NODES: usize = 8;

/// The port has just served a probe.
pub fn learn(memory: &mut Memory, target: &Target, server: &Server, evidence: &Evidence) {
    let answers =
        |wanted: fn(&Reach) -> bool| evidence.backends.iter().any(|it: &Backend| it.is_alive() && wanted(&it.reach));
    if answers(|reach| matches!(reach, Reach::Default(Missing::OneNode | Missing::AllNodes))) {
        memory.pods_by_default_route = true;
    } else if answers(|reach| *reach == Reach::Remote) && !answers(|reach| matches!(reach, Reach::Default(_))) {
        memory.pods_by_default_route = false;
    }
    // Discovered NodePorts come and go, and each change of the memory is a write to disk.
    if matches!(target.subject, Subject::Own(_))
        || matches!(target.subject, Subject::Discovered(port) if !INGRESS_PORTS.contains(&port))
    {
        return;
    }
    let port = target.address.port();
    memory.passed_outside.extend(evidence.outside.any_accepted().then_some(port));
    memory.worked_at.insert(SocketAddr::new(target.interface.address, port));
    target.subject.check().map(|check| memory.added.remove(&check));
    if let Some(kind) = server.kind()
        && memory.served.insert(port, kind).is_some_and(|before| before != kind)
    {
        // Another kind of server need not have the old one's habits.
        memory.closes.remove(&port);
    }
}

/// Notes which entries of `ports` are new. At a start, that counts only if they have replaced all the old ones.
pub fn reconfigure(memory: &mut Memory, inputs: &Inputs, is_start: bool) {
    let numbered = inputs.ports.iter().map(|spec| names::port(spec.port));
    let new = BTreeSet::from_iter(numbered.chain(inputs.services.iter().map(names::port)));
    let old = std::mem::replace(&mut memory.configured, new.clone());
    memory.added.retain(|check| new.contains(check));
    if !is_start || (!old.is_empty() && old.is_disjoint(&new)) {
        memory.added.extend(new.difference(&old).cloned());
    }
}

/// Drops what no longer applies. `probed` says whether a port is still probed.
pub fn prune(memory: &mut Memory, snapshot: &Snapshot, probed: impl Fn(u16) -> bool) {
    let kept = |port: &u16| probed(*port) || INGRESS_PORTS.contains(port);
    memory.passed_outside.retain(kept);
    memory.closes.retain(kept);
    memory.served.retain(|port, _| kept(port));
    memory.worked_at.retain(|address| kept(&address.port()));
    let has_rules = snapshot.all_rules().any(|rules| rules.proxy.is_some());
    memory.proxy_listened = has_rules && (memory.proxy_listened || snapshot.proxy_is_running());
}

/// An operator's wish to tolerate a new port, and this boot's proof, are not things that were learnt.
pub fn forget(memory: &mut Memory) {
    *memory = Memory {
        configured: std::mem::take(&mut memory.configured),
        added: std::mem::take(&mut memory.added),
        proven_boot: memory.proven_boot.take(),
        ..Memory::default()
    };
}

/// Keeps a few nodes that are there now, and fills up with earlier ones. Each node picks its own by `seed`.
pub fn remember_nodes(memory: &mut Memory, found: &[IpAddr], seed: u64) {
    let (mut kept, gone): (Vec<_>, Vec<_>) = memory.nodes.iter().partition(|node| found.contains(node));
    let mut new = Vec::from_iter(found.iter().copied().filter(|node| !kept.contains(node)));
    new.sort_by_cached_key(|node| crate::random::hash((seed, node)));
    kept.extend(new.into_iter().chain(gone));
    kept.truncate(MOST_NODES);
    kept.sort_unstable();
    memory.nodes = kept;
}
