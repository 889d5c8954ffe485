//! Runs a packet through chains as the kernel would, noting what else could have changed the outcome.

use std::io;

use ipnet::IpNet;

use super::packet::{Link, Packet, Side};
use super::path::RateLimit;
use super::sets;
use crate::kernel::netfilter::rule::{Action, Base, Field, Match, Rule};
use crate::rules::discover::backends::mapped_backend;
use crate::rules::names;
use crate::rules::store::{Presence, Store, Table, push_at_most};
use crate::time::{CpuTimer, uptime};

/// The kernel's own limit in nftables.
const MOST_DEPTH: usize = 16;
/// Chains that jump to each other twice over would otherwise take for ever.
const MOST_CHAINS: usize = 512;
const MOST_RULES: usize = 4096;
pub const MOST_SOURCES: usize = 16;

/// A rule that stops the packet, or the policy of a chain.
#[derive(Clone)]
pub struct Culprit {
    pub table: Table,
    pub chain: String,
    pub rule: Option<Rule>,
    pub action: Action,
}

pub enum Flow {
    Return,
    Accept,
    /// It goes where we cannot follow.
    Lost,
    Stop(Box<Culprit>),
}

#[derive(Default)]
pub struct Notes {
    /// A rule that could have decided was not understood.
    pub unsure: bool,
    pub chance: bool,
    pub limit: Option<RateLimit>,
    pub sender: bool,
    /// The last chain with a reverse path filter that the packet may have failed.
    pub reverse_path: Option<String>,
    pub interface: bool,
    pub source: bool,
    pub sources: Vec<IpNet>,
    /// The first rule that may have stopped the packet, for all that we can tell.
    pub suspect: Option<Culprit>,
    pub reads_mark: bool,
}

impl Notes {
    pub fn add(&mut self, later: Self) {
        self.unsure |= later.unsure;
        self.chance |= later.chance;
        self.sender |= later.sender;
        self.interface |= later.interface;
        self.source |= later.source;
        self.sources.extend(later.sources);
        self.limit = self.limit.take().max(later.limit);
        self.reverse_path = later.reverse_path.or(self.reverse_path.take());
        self.suspect = self.suspect.take().or(later.suspect);
    }
}

pub struct Simulator<'a> {
    pub store: &'a mut Store,
    pub packet: Packet,
    pub notes: Notes,
    /// A rule that keeps the packet from being translated counts as stopping it.
    pub seeks_detour: bool,
    uplink: Link,
    nat: bool,
    chains: usize,
}

impl<'a> Simulator<'a> {
    pub fn new(store: &'a mut Store, packet: Packet, uplink: Link) -> Self {
        Self { store, packet, notes: Notes::default(), seeks_detour: false, uplink, nat: false, chains: 0 }
    }

    /// Never returns `Flow::Return`.
    pub fn base(&mut self, table: &Table, chain: &str, base: &Base) -> io::Result<Flow> {
        self.nat = base.nat;
        let timer = CpuTimer::start();
        let flow = self.chain(table, chain, 0)?;
        self.store.budget.charge(timer.elapsed(), uptime());
        Ok(match flow {
            Flow::Return if base.drops => Flow::Stop(culprit(table, chain, None, Action::Drop).into()),
            Flow::Return => Flow::Accept,
            flow => flow,
        })
    }

    fn chain(&mut self, table: &Table, chain: &str, depth: usize) -> io::Result<Flow> {
        self.chains += 1;
        if depth > MOST_DEPTH || self.chains > MOST_CHAINS {
            return Ok(Flow::Lost);
        }
        // What is for other addresses and ports need not be held. DNAT ends a chain, so the destination is fixed.
        let (mut rules, packet) = (Vec::new(), &self.packet);
        let wanted = |comment: &str| !comment.ends_with(" cluster IP");
        self.store.rules(table, chain, wanted, |rule| {
            let settled = |field| match packet.side(field) {
                Some(side) => side == Side::Address && stops(&rule.action),
                None => {
                    matches!(field, Field::Source(_) | Field::Destination(_) | Field::DestinationPort | Field::Protocol)
                }
            };
            let misses = rule.tests().any(|test| settled(test.field) && !test.holds(packet.value(test.field)));
            if !misses {
                push_at_most(MOST_RULES, &mut rules, rule);
            }
        })?;
        let cut_short = rules.len() == MOST_RULES;
        for rule in rules {
            let Some(action) = self.apply(table, chain, &rule)? else { continue };
            if self.seeks_detour && self.is_detour(table, chain, depth, &action)? {
                return Ok(Flow::Stop(culprit(table, chain, Some(rule), action).into()));
            }
            match action {
                Action::Continue | Action::Untrack | Action::Map { .. } | Action::DnatMap(_) => {}
                Action::Accept => return Ok(Flow::Accept),
                Action::Return => return Ok(Flow::Return),
                Action::Drop | Action::Reject => {
                    return Ok(Flow::Stop(culprit(table, chain, Some(rule), action).into()));
                }
                Action::Queue => {
                    self.notes.suspect.get_or_insert_with(|| culprit(table, chain, Some(rule), action));
                    return Ok(Flow::Accept);
                }
                Action::Goto(next) => return self.chain(table, &next, depth + 1),
                Action::Jump(next) => match self.chain(table, &next, depth + 1)? {
                    Flow::Return => {}
                    flow => return Ok(flow),
                },
                Action::Dnat(backend) => return self.packet.translate(self.store, backend).map(|()| Flow::Accept),
                Action::Redirect(port) if self.packet.value(Field::DestinationType) == libc::RTN_LOCAL.into() => {
                    let here = (self.packet.destination.ip(), port).into();
                    return self.packet.translate(self.store, here).map(|()| Flow::Accept);
                }
                Action::Redirect(_) | Action::Divert(_) => return Ok(Flow::Lost),
            }
        }
        Ok(if cut_short { Flow::Lost } else { Flow::Return })
    }

    fn is_detour(&mut self, table: &Table, chain: &str, depth: usize, action: &Action) -> io::Result<bool> {
        let foreign_nat = self.nat && !names::churns(table.name(), chain);
        let leaves_table = *action == Action::Accept || (*action == Action::Return && depth == 0);
        if foreign_nat && leaves_table {
            // Another table's NAT chains would still get the packet.
            let mut has = |chain| self.store.presence(table, chain).map(|presence| presence != Presence::Missing);
            return Ok(has("KUBE-SERVICES")? || has("CNI-HOSTPORT-DNAT")?);
        }
        let translates = matches!(action, Action::Dnat(_) | Action::DnatMap(_) | Action::Redirect(_));
        Ok(*action == Action::Untrack || (foreign_nat && translates))
    }

    /// What the rule does to the packet, with maps looked up. None: it does not match, as far as we can tell.
    fn apply(&mut self, table: &Table, chain: &str, rule: &Rule) -> io::Result<Option<Action>> {
        let is_idle = rule.action == Action::Continue || (rule.action == Action::Untrack && !self.seeks_detour);
        if is_idle && rule.mark.is_none() {
            return Ok(None);
        }
        self.notes.reads_mark |= rule.tests().any(|test| test.field == Field::Mark);
        let results = rule.matches.iter().map(|found| self.packet.meets(self.store, table, found));
        let results = results.collect::<io::Result<Vec<_>>>()?;
        if !self.nat || chain.starts_with("KUBE-FW-") {
            self.note(table, rule, &results)?;
        }
        if results.contains(&Some(false)) {
            return Ok(None);
        }
        if results.contains(&None) {
            if self.changes_nothing(table, rule)? {
                return Ok(None);
            }
            let by_chance = rule.matches.iter().any(Match::varies);
            for found in &rule.matches {
                if let Match::Limit(_, interval) = found {
                    let limit = RateLimit { interval: *interval, place: table.place(chain) };
                    self.notes.limit = self.notes.limit.take().max(Some(limit));
                }
            }
            if !stops(&rule.action) && rule.matches.iter().any(|found| matches!(found, Match::ReversePath(_))) {
                self.notes.reverse_path = Some(chain.into());
            }
            let by_sender = rule.matches.iter().any(|found| matches!(found, Match::Sender(_)));
            // In a NAT chain, chance or session affinity picks among backends.
            if !(self.nat && (by_chance || by_sender)) {
                self.notes.chance |= by_chance && !stops(&rule.action);
                self.notes.sender |= by_sender && !stops(&rule.action);
                // Whether this rule or a later one stops the packet, it is stopped.
                self.notes.unsure |= !stops(&rule.action);
            }
            if stops(&rule.action) {
                self.notes
                    .suspect
                    .get_or_insert_with(|| culprit(table, chain, Some(rule.clone()), rule.action.clone()));
            }
            return Ok(None);
        }
        if let Some(mark) = rule.mark {
            self.packet.mark = self.packet.mark & mark.keep ^ mark.flip;
        }
        Ok(match &rule.action {
            Action::Map { fields, name } if fields.is_empty() => {
                self.notes.unsure |= !self.nat;
                self.store.some_elements(table, name, 1)?.pop().filter(|_| self.nat).map(|element| element.verdict)
            }
            Action::Map { fields, name } => {
                let found = self.packet.look_up(self.store, table, fields, name)?;
                self.notes.unsure |= found.is_none();
                found.flatten().map(|element| element.verdict)
            }
            Action::DnatMap(name) => {
                let first = self.store.some_elements(table, name, 1)?.pop();
                first.and_then(|element| mapped_backend(self.packet.family(), &element.value)).map(Action::Dnat)
            }
            action => Some(action.clone()),
        })
    }

    /// It jumps to a chain that only returns, as one that logs does, so whether it matches is of no account.
    fn changes_nothing(&mut self, table: &Table, rule: &Rule) -> io::Result<bool> {
        let Action::Jump(next) = &rule.action else { return Ok(false) };
        let idle = |rule: &Rule| matches!(rule.action, Action::Continue | Action::Return) && rule.mark.is_none();
        Ok(!self.nat && self.store.chain(table, next)?.iter().all(idle))
    }

    /// Notes whether the rule would have done otherwise for another link or source.
    fn note(&mut self, table: &Table, rule: &Rule, results: &[Option<bool>]) -> io::Result<()> {
        let (packet, conditions) = (&self.packet, || rule.matches.iter().zip(results.iter().copied()));
        let about = |side| conditions().filter(move |(found, _)| packet.asks_about(side, found));
        let others_hold =
            |side| conditions().all(|(found, held)| packet.asks_about(side, found) || held != Some(false));
        let matched = !results.contains(&Some(false));
        let keyed_by = |side| match &rule.action {
            Action::Map { fields, .. } => matched && fields.iter().any(|field| packet.side(*field) == Some(side)),
            _ => false,
        };

        if self.uplink.index != packet.client_link().index && others_hold(Side::Link) {
            let other = packet.on(self.uplink.clone());
            self.notes.interface |= keyed_by(Side::Link);
            for (found, held) in about(Side::Link) {
                self.notes.interface |= held.is_none() || other.meets(self.store, table, found)? != held;
            }
        }
        // Escaping a rule that stops, or meeting one that accepts, is what could help.
        let could_help = match rule.action {
            Action::Drop | Action::Reject => matched,
            Action::Accept => results.iter().any(|held| *held != Some(true)),
            _ => true,
        };
        self.notes.source |= keyed_by(Side::Address);
        if could_help && others_hold(Side::Address) {
            for (found, _) in about(Side::Address) {
                // No client comes from loopback.
                let networks = sets::sources(self.store, table, found)?;
                if networks.is_empty() || !networks.iter().all(|network| network.addr().is_loopback()) {
                    self.notes.source = true;
                    networks
                        .into_iter()
                        .for_each(|network| push_at_most(MOST_SOURCES, &mut self.notes.sources, network));
                }
            }
        }
        Ok(())
    }
}

fn culprit(table: &Table, chain: &str, rule: Option<Rule>, action: Action) -> Culprit {
    Culprit { table: table.clone(), chain: chain.into(), rule, action }
}

pub fn stops(action: &Action) -> bool {
    matches!(action, Action::Drop | Action::Reject)
}
