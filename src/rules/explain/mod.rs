//! Names the rule that stops a packet.

mod packet;
pub mod path;
pub mod render;
mod sets;
mod simulator;
mod trace;

use std::io;
use std::net::{SocketAddr, UdpSocket};

use packet::{Link, Packet, Side};
use path::{DropRule, Owner, Path, Syn, Verdict};
pub use simulator::stops;
use simulator::{Culprit, Flow, Notes, Simulator};
pub use trace::Trace;

use super::store::{Store, Table};
use super::{Need, names};
use crate::kernel::net::RouteType;
use crate::kernel::netfilter::rule::{Action, Base, Match};
use crate::kernel::netfilter::xtables::Kind;
use crate::kernel::netfilter::{Family, Hook};

const MOST_STOPS: usize = 4;

type Bases = [(Table, String, Base)];

struct Outcome {
    culprit: Option<(Culprit, Hook)>,
    /// The index of the last chain that a hook called.
    last_base: usize,
    notes: Notes,
    packet: Packet,
}

struct Findings {
    culprit: Culprit,
    hook: Hook,
    notes: Notes,
    packet: Packet,
}

/// Runs `syn` through the rules of every hook.
pub fn simulate(store: &mut Store, syn: Syn) -> io::Result<Path> {
    let packet = Packet::new(store, syn.source, syn.destination, syn.interface)?;
    let mut bases = store.bases(packet.family(), &Kind::ALL, Need::Urgent)?;
    let (mut path, mut stops) = (Path::default(), Vec::new());
    while stops.len() < MOST_STOPS {
        let outcome = judge(store, &syn, &packet, &bases)?;
        if stops.is_empty() {
            path.backend = outcome.packet.translated.then_some(outcome.packet.destination);
            path.limit = outcome.notes.limit.clone();
        }
        let last = outcome.last_base;
        let Some(findings) = outcome.findings() else { break };
        stops.push(findings.describe(store)?);
        bases.remove(last);
    }
    path.stop = (!stops.is_empty()).then(|| stops.remove(0));
    Ok(Path { later: stops, ..path })
}

/// What would stop a tunnel's packets between this node and another, in either direction.
pub fn simulate_tunnel(store: &mut Store, inbound: Syn, protocol: u8) -> io::Result<Option<DropRule>> {
    let mut packet = Packet::new(store, inbound.source, inbound.destination, inbound.interface)?;
    packet.protocol = protocol;
    let mut bases = store.bases(packet.family(), &Kind::ALL, Need::Urgent)?;
    bases.retain(|(_, _, base)| !base.nat);
    match judge(store, &inbound, &packet, &bases)?.findings() {
        Some(findings) => findings.describe(store).map(Some),
        None => simulate_outgoing(store, SocketAddr::new(inbound.source.ip(), inbound.destination.port()), protocol),
    }
}

/// Somebody else's rule that gets `syn` before kube-proxy or portmap can translate it.
pub fn find_detour(store: &mut Store, syn: Syn) -> io::Result<Option<DropRule>> {
    let packet = Packet::new(store, syn.source, syn.destination, syn.interface)?;
    let mut bases = store.bases(packet.family(), &Kind::ALL, Need::Urgent)?;
    bases.retain(|(_, _, base)| base.hook == Hook::Prerouting);
    let uplink = Link::find(store, syn.uplink);
    let mut simulator = Simulator::new(store, packet, uplink);
    simulator.seeks_detour = true;
    let findings = run(simulator, &bases)?.findings().filter(|findings| !stops(&findings.culprit.action));
    findings.map(|findings| findings.describe(store)).transpose()
}

/// What would stop the answer to `syn` from `server` on its way out by `link`.
pub fn simulate_reply(store: &mut Store, syn: Syn, server: SocketAddr, link: u32) -> io::Result<Option<DropRule>> {
    const SOURCE_NAT: i32 = 100;
    let Some(route) = store.net.routes().find(server.ip())? else { return Ok(None) };
    let (first_hook, incoming) =
        if route.kind == RouteType::Local { (Hook::Output, 0) } else { (Hook::Forward, route.link) };
    let mut packet = Packet::new(store, server, syn.source, incoming)?;
    (packet.outgoing, packet.translated) = (Link::find(store, link), server != syn.destination);
    (packet.routed, packet.reply, packet.imagined) = (true, true, true);
    let mut bases = store.bases(packet.family(), &[Kind::Mangle, Kind::Filter], Need::Routine)?;
    bases.retain(|(_, _, base)| {
        !base.nat && (base.hook == first_hook || (base.hook == Hook::Postrouting && base.priority < SOURCE_NAT))
    });
    let link = packet.outgoing.clone();
    run(Simulator::new(store, packet, link), &bases)?.findings().map(|findings| findings.describe(store)).transpose()
}

pub fn simulate_outgoing(store: &mut Store, destination: SocketAddr, protocol: u8) -> io::Result<Option<DropRule>> {
    let family = Family::of(destination.ip());
    let Some(route) = store.net.routes().find(destination.ip())? else { return Ok(None) };
    // Connecting picks a source address, and sends nothing.
    let socket = UdpSocket::bind((family.address(0), 0))?;
    socket.connect(destination)?;
    let syn = Syn { source: socket.local_addr()?, destination, interface: 0, uplink: 0 };
    let mut packet = Packet::new(store, syn.source, destination, 0)?;
    (packet.outgoing, packet.routed, packet.protocol) = (Link::find(store, route.link), true, protocol);
    let mut bases = store.bases(family, &Kind::ALL, Need::Urgent)?;
    bases.retain(|(_, _, base)| base.hook >= Hook::Output && !base.nat);
    judge(store, &syn, &packet, &bases)?.findings().map(|findings| findings.describe(store)).transpose()
}

/// Runs the packet through `bases`. Where a rule tells links apart, a second run shows whether the uplink fares any better.
fn judge(store: &mut Store, syn: &Syn, packet: &Packet, bases: &Bases) -> io::Result<Outcome> {
    let uplink = Link::find(store, syn.uplink);
    let mut outcome = run(Simulator::new(store, packet.clone(), uplink.clone()), bases)?;
    if outcome.notes.interface && outcome.culprit.is_some() {
        let there = run(Simulator::new(store, packet.on(uplink.clone()), uplink), bases)?;
        outcome.notes.interface = there.culprit.is_none() || there.notes.unsure;
        outcome.notes.source |= there.notes.source;
        outcome.notes.sources.extend(there.notes.sources);
    }
    Ok(outcome)
}

fn run(mut simulator: Simulator, bases: &Bases) -> io::Result<Outcome> {
    let (mut culprit, mut last_base, mut earlier) = (None, 0, Notes::default());
    for (index, (table, chain, base)) in bases.iter().enumerate() {
        if !meets(&mut simulator, base)? {
            continue;
        }
        last_base = index;
        match simulator.base(table, chain, base)? {
            // Doubt about a translation is doubt about all that follows.
            Flow::Accept | Flow::Return if base.nat => continue,
            Flow::Accept | Flow::Return => {
                earlier.add(std::mem::take(&mut simulator.notes));
                continue;
            }
            Flow::Lost => {}
            Flow::Stop(found) => culprit = Some((*found, base.hook)),
        }
        break;
    }
    // All that one chain can pass on to the next is a mark. Without that, its doubts are its own.
    if culprit.is_some() && (simulator.packet.imagined || !simulator.notes.reads_mark) {
        earlier = Notes { limit: earlier.limit, ..Notes::default() };
    }
    earlier.add(simulator.notes);
    Ok(Outcome { culprit, last_base, notes: earlier, packet: simulator.packet })
}

fn meets(simulator: &mut Simulator, base: &Base) -> io::Result<bool> {
    let packet = &mut simulator.packet;
    Ok(match base.hook {
        _ if packet.routed => true,
        Hook::Ingress => base.links.contains(&packet.incoming.name),
        Hook::Prerouting => !(base.nat && packet.translated),
        _ if base.nat || base.hook == Hook::Output => false,
        hook => match simulator.store.net.routes().find(packet.destination.ip())? {
            Some(route) if route.kind == RouteType::Local => hook == Hook::Input,
            Some(route) => {
                packet.outgoing = Link::find(simulator.store, route.link);
                hook != Hook::Input
            }
            None => false,
        },
    })
}

impl Outcome {
    fn findings(self) -> Option<Findings> {
        self.culprit.map(|(culprit, hook)| Findings { culprit, hook, notes: self.notes, packet: self.packet })
    }
}

impl Findings {
    fn describe(self, store: &mut Store) -> io::Result<DropRule> {
        let Self { culprit: Culprit { table, chain, rule, action }, hook, mut notes, packet } = self;
        let conditions = rule.as_ref().map_or(&[][..], |rule| &rule.matches);
        let comment = rule.as_ref().and_then(|rule| rule.comment.as_deref()).unwrap_or_default();
        let owner = names::owner(table.name(), &chain, comment);
        notes.sources.sort_unstable();
        notes.sources.dedup();
        notes.sources.truncate(simulator::MOST_SOURCES);
        Ok(DropRule {
            backend: table.backend(),
            family: table.family_name(),
            table: table.name().into(),
            hook,
            rule: rule.as_ref().map(|rule| render::rule(store, &table, rule)).transpose()?,
            verdict: match action {
                Action::Reject => Verdict::Reject,
                Action::Queue => Verdict::Queue,
                Action::Drop => Verdict::Drop,
                _ => Verdict::Detour,
            },
            of_reply: packet.reply,
            reverse_path: notes.reverse_path.as_ref() == Some(&chain)
                || conditions.iter().any(|found| matches!(found, Match::ReversePath(_))),
            certain: !notes.unsure,
            owner,
            random: notes.chance || conditions.iter().any(Match::varies),
            sender_matters: notes.sender || conditions.iter().any(|found| matches!(found, Match::Sender(_))),
            interface_matters: notes.interface,
            source_matters: notes.source
                || owner == Owner::SourceRanges
                || conditions.iter().any(|found| packet.asks_about(Side::Address, found)),
            sources: notes.sources,
            chain,
        })
    }
}
