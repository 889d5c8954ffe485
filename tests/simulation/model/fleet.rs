//! The clock, the network between nodes, and what a test does to them. Times are in milliseconds.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use nodegate::peers::Silence;
use nodegate::time::Uptime;

use super::driver::Driver;
use super::node::{Due, Node, configure};
use super::world::{Fault, LOCAL, OTHER, WEB, World, node_at};

/// A change reaches all nodes within this time.
const SPREAD: u64 = 1000;
const PEER_PATIENCE: u64 = 600;

#[derive(Clone, Debug)]
pub struct Setup {
    pub nodes: usize,
    /// The config's `ports`.
    pub ports: Vec<u16>,
    /// The Services that exist.
    pub node_ports: Arc<[u16]>,
    pub sticky: bool,
    pub has_database: bool,
}

impl Setup {
    pub fn new(nodes: usize, ports: &[u16]) -> Self {
        let node_ports = [LOCAL, WEB, OTHER].into_iter().filter(|port| ports.is_empty() || ports.contains(port));
        Self { nodes, ports: ports.into(), node_ports: node_ports.collect(), sticky: false, has_database: false }
    }

    /// The nodes have yet to boot.
    pub fn build(&self, seed: u64) -> Fleet {
        let (mut rng, config) = (Rng::with_seed(seed), configure(&self.ports, self.has_database));
        let node = |index| {
            Node::new(Driver::new(World::new(index, self, rng.fork()), self.nodes), config.clone(), rng.u64(..1 << 62))
        };
        Fleet { nodes: (0..self.nodes).map(node).collect(), rng, now: 100_000, agenda: VecDeque::new() }
    }

    /// All nodes have booted and are ready, and the clock is at any point between their probes.
    pub fn running(&self, seed: u64) -> Fleet {
        let mut fleet = self.build(seed);
        fleet.boot(fleet.all());
        let pause = fleet.rng.u64(3000..4000);
        fleet.run(pause);
        fleet.assert_out(&[]);
        fleet
    }
}

enum Happening {
    /// With the process that waits for it.
    Due(u32, Due),
    Fault(Fault, bool),
    Boot,
}

pub struct Fleet {
    pub nodes: Vec<Node>,
    pub rng: Rng,
    pub now: u64,
    /// What happens to which node, for each millisecond from now on.
    agenda: VecDeque<VecDeque<(usize, Happening)>>,
}

impl Fleet {
    pub fn all(&self) -> Range<usize> {
        0..self.nodes.len()
    }

    fn schedule(&mut self, delay: u64, node: usize, happening: Happening) {
        let delay = delay as usize;
        if self.agenda.len() <= delay {
            self.agenda.resize_with(delay + 1, VecDeque::new);
        }
        self.agenda[delay].push_back((node, happening));
    }

    pub fn boot(&mut self, nodes: impl IntoIterator<Item = usize>) {
        for node in nodes {
            let delay = self.rng.u64(1..SPREAD);
            self.schedule(delay, node, Happening::Boot);
        }
    }

    /// The change reaches the first node at once.
    fn set(&mut self, nodes: impl IntoIterator<Item = usize>, faults: &[Fault], is_present: bool) {
        for (place, node) in nodes.into_iter().enumerate() {
            let delay = if place == 0 { 0 } else { self.rng.u64(..SPREAD) };
            faults.iter().for_each(|fault| self.schedule(delay, node, Happening::Fault(*fault, is_present)));
        }
    }

    pub fn inflict(&mut self, nodes: impl IntoIterator<Item = usize>, faults: &[Fault]) {
        self.set(nodes, faults, true);
    }

    pub fn repair(&mut self, nodes: impl IntoIterator<Item = usize>, faults: &[Fault]) {
        self.set(nodes, faults, false);
    }

    /// Does something to a node now, and sees to what follows from it.
    pub fn with<T>(&mut self, index: usize, act: impl FnOnce(&mut Node, Uptime) -> T) -> T {
        let result = act(&mut self.nodes[index], Uptime::from_millis(self.now));
        self.follow_up(index);
        result
    }

    fn follow_up(&mut self, index: usize) {
        let process = self.nodes[index].process;
        while let Some((at, due)) = self.nodes[index].agenda.pop() {
            let delay = (at.as_nanos().div_ceil(1_000_000) as u64).saturating_sub(self.now);
            self.schedule(delay, index, Happening::Due(process, due));
        }
        while let Some((address, query)) = self.nodes[index].questions.pop() {
            let peer = node_at(address.ip());
            let is_cut = self.nodes[index].driver.world.borrow().has(Fault::CutFrom(peer));
            let answer =
                if is_cut { Err(Silence::Unreachable) } else { self.with(peer, |it, now| it.answer(&query, now)) };
            let delay = if answer == Err(Silence::Unreachable) { PEER_PATIENCE } else { 2 };
            self.schedule(delay, index, Happening::Due(process, Due::Answer(address, answer)));
        }
    }

    pub fn run(&mut self, milliseconds: u64) {
        for _ in 0..milliseconds {
            let mut count = 0;
            while let Some((index, happening)) = self.agenda.front_mut().and_then(VecDeque::pop_front) {
                count += 1;
                assert!(count < 1_000_000, "node {index} spins without waiting");
                self.with(index, |node, now| match happening {
                    Happening::Due(process, due) if process == node.process => node.resume(due, now),
                    Happening::Due(..) => {}
                    Happening::Boot => node.start(true, now),
                    Happening::Fault(fault, is_present) => {
                        if !node.driver.world.borrow_mut().set(fault, is_present) {
                            return;
                        }
                        node.diary.push((now, format!("{fault:?} {}", if is_present { "begins" } else { "ends" })));
                        if let Some(event) = fault.announcement().filter(|_| node.process > 0) {
                            node.tell(event, now);
                        }
                    }
                });
            }
            self.agenda.pop_front();
            self.now += 1;
        }
    }

    /// Runs until exactly these nodes are out, and returns how long that took.
    #[track_caller]
    pub fn becomes(&mut self, out: &[usize], within: u64) -> u64 {
        let started = self.now;
        while self.now < started + within && !self.out().eq(out.iter().copied()) {
            self.run(10);
        }
        self.assert_out(out);
        self.now - started
    }

    /// Runs for that long, and no node may go in or out.
    #[track_caller]
    pub fn stays(&mut self, milliseconds: u64) {
        let since = self.now;
        self.run(milliseconds);
        self.assert_moves(since, |_| 0);
    }

    pub fn out(&self) -> impl Iterator<Item = usize> {
        self.all().filter(|node| !self.nodes[*node].is_ready())
    }

    /// When the node has gone out or come in, from that time on.
    pub fn moves(&self, node: usize, since: u64) -> Vec<u64> {
        let pairs = self.nodes[node].history.windows(2);
        let moves = pairs.filter(|pair| pair[0].1.cause.is_some() != pair[1].1.cause.is_some());
        moves.map(|pair| pair[1].0.as_millis() as u64).filter(|at| *at >= since).collect()
    }

    #[track_caller]
    pub fn assert_moves(&self, since: u64, most: impl Fn(usize) -> usize) {
        let restless = Vec::from_iter(self.all().filter(|node| self.moves(*node, since).len() > most(*node)));
        if let Some(first) = restless.first() {
            panic!("since {since}, the nodes {restless:?} went in or out too often\n{}", self.story(*first));
        }
    }

    #[track_caller]
    pub fn assert_out(&self, out: &[usize]) {
        if let Some(wrong) = self.all().find(|node| self.nodes[*node].is_ready() == out.contains(node)) {
            panic!("the nodes {:?} are out, and not {out:?}\n{}", Vec::from_iter(self.out()), self.story(wrong));
        }
    }

    /// For a failed test.
    pub fn story(&self, index: usize) -> String {
        let node = &self.nodes[index];
        let lines = node.diary[node.diary.len().saturating_sub(14)..].iter();
        let lines = lines.map(|(at, line)| format!("  {} {line}\n", at.as_millis()));
        let checks = node.report.iter().flat_map(|report| &report.checks);
        let checks = checks.map(|(name, state)| format!("  {name}: {:?}\n", state.observation));
        format!("node {index} at {}:\n{}", self.now, String::from_iter(lines.chain(checks)))
    }
}
