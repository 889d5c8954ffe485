//! The monitor, the health core and the panel of one node, wired as `src/daemon` wires them.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use nodegate::config::Config;
use nodegate::datapath::monitor::{Action, Event, Monitor};
use nodegate::datapath::{Checker, Inputs, Memory, Report};
use nodegate::health::catalogue::checks::{BAD_STATUS, STARTING};
use nodegate::health::{Concern, Health, Observation, Policy, Presence, Reason, Role, Share, State, names};
use nodegate::peers::{Answer, Panel, Query, Silence, want_evidence};
use nodegate::time::Uptime;

use super::driver::{Driver, Task};
use super::world::{Fault, address_of};

pub const BALANCER: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 80, 255, 1));
const CHECK_PORT: u16 = 10270;
const DATABASE: &str = "database";
const TICK: Duration = Duration::from_secs(1);

/// How a node treats the peers that ask it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conduct {
    Honest,
    Silent,
    /// It answers as no peer does, like nodegate 0.1.0.
    Stranger,
    /// It is ready, and has just measured this percentage for whatever is asked.
    Claims(u8),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// None means 200.
    pub cause: Option<Reason>,
    /// In the order of the checks' names.
    pub checks: Vec<(State, Reason)>,
}

/// What a node waits for.
pub enum Due {
    Task(Task),
    Monitor,
    Tick,
    Panel,
    Answer(SocketAddr, Result<Answer, Silence>),
}

pub struct Node {
    pub driver: Rc<Driver>,
    pub conduct: Conduct,
    pub inputs: Inputs,
    pub report: Option<Box<Report>>,
    /// Every change of the verdict. It is never empty.
    pub history: Vec<(Uptime, Verdict)>,
    /// Those changes and their causes, to show when a test fails.
    pub diary: Vec<(Uptime, String)>,
    /// For the fleet to take away: what to hand back when, and the questions to carry to peers.
    pub agenda: Vec<(Uptime, Due)>,
    pub questions: Vec<(SocketAddr, Query)>,
    /// Counts its starts, so that what an earlier process waited for is dropped.
    pub process: u32,
    boot: u32,
    seed: u64,
    policies: Vec<(String, Policy)>,
    monitor: Monitor,
    /// The inputs that the monitor has.
    told: Inputs,
    health: Health,
    panel: Panel,
    candidates: Option<Arc<[IpAddr]>>,
    concern: Concern,
    /// When the latest failure was found, and whether there is a report. A change wakes the panel.
    concerned: (Option<Uptime>, bool),
    monitor_at: Uptime,
    panel_at: Uptime,
}

/// The entries of `ports`, and the policies that the real config gives their checks.
pub fn configure(ports: &[u16], has_database: bool) -> (Inputs, Vec<(String, Policy)>) {
    let config = Config::from_text(&format!("ports = {ports:?}"), "simulation").unwrap();
    let is_ours = |name: &str| name.starts_with(names::PORT_PREFIX) || (name == names::NODEPORTS && ports.is_empty());
    let checks = config.checks.into_iter().filter(|(name, _)| is_ours(name)).map(|(name, check)| (name, check.policy));
    let database =
        has_database.then(|| (DATABASE.into(), Policy { fall: 3, ..Policy::new(Role::Gate, Presence::Optional) }));
    (Inputs { ports: config.ports, outside_probe: true, ..Inputs::default() }, checks.chain(database).collect())
}

impl Node {
    /// It does nothing until it is started.
    pub fn new(driver: Rc<Driver>, (mut inputs, policies): (Inputs, Vec<(String, Policy)>), seed: u64) -> Self {
        inputs.checkers = vec![Checker { from: BALANCER, to: address_of(driver.world.borrow().node) }];
        Self {
            driver,
            conduct: Conduct::Honest,
            report: None,
            history: vec![(Uptime::ZERO, Verdict { cause: Some(STARTING), checks: Vec::new() })],
            diary: Vec::new(),
            agenda: Vec::new(),
            questions: Vec::new(),
            process: 0,
            boot: 0,
            seed,
            policies,
            monitor: Monitor::new(inputs.clone(), Memory::default(), None, seed, Uptime::ZERO),
            told: inputs.clone(),
            inputs,
            health: Health::default(),
            panel: Panel::new(seed),
            candidates: None,
            concern: Concern::default(),
            concerned: (None, false),
            monitor_at: Uptime::MAX,
            panel_at: Uptime::MAX,
        }
    }

    /// The memory is carried over. Within a boot, so are the checks' states.
    pub fn start(&mut self, is_new_boot: bool, now: Uptime) {
        (self.process, self.boot) = (self.process + 1, self.boot + u32::from(is_new_boot));
        self.diary.push((now, if is_new_boot { "boots" } else { "restarts" }.into()));
        let (old, seed) = (std::mem::take(&mut self.health), self.seed + u64::from(self.process));
        self.health.configure(self.policies.clone(), now);
        if !is_new_boot {
            self.health.learned = old.learned.clone();
            let tracks = BTreeMap::from_iter(old.tracks().map(|(name, track)| (name.clone(), track.clone())));
            self.health.resume(tracks, self.is_ready(), now);
        }
        let memory = self.report.take().map(|report| report.memory).unwrap_or_default();
        self.inputs.evidence_wanted.clear();
        self.told = self.inputs.clone();
        self.monitor = Monitor::new(self.inputs.clone(), memory, Some(self.boot.to_string()), seed, now);
        (self.panel, self.candidates, self.monitor_at, self.panel_at) =
            (Panel::new(seed), None, Uptime::MAX, Uptime::MAX);
        self.tell(Event::Timer, now);
        self.resume(Due::Tick, now);
    }

    fn set_ports(&mut self, ports: &[u16]) {
        let (inputs, policies) = configure(ports, self.policies.iter().any(|(name, _)| name == DATABASE));
        (self.inputs.ports, self.policies) = (inputs.ports, policies);
    }

    pub fn boot_with(&mut self, ports: &[u16], now: Uptime) {
        self.set_ports(ports);
        self.start(true, now);
    }

    pub fn reload(&mut self, ports: &[u16], now: Uptime) {
        self.set_ports(ports);
        self.inputs.evidence_wanted.clear();
        self.health.configure(self.policies.clone(), now);
        self.evaluate(now);
    }

    pub fn verdict(&self) -> &Verdict {
        &self.history.last().unwrap().1
    }

    pub fn is_ready(&self) -> bool {
        self.verdict().cause.is_none()
    }

    pub fn resume(&mut self, due: Due, now: Uptime) {
        match due {
            Due::Task(mut task) => {
                self.agenda.extend(self.driver.poll(&mut task, now).map(|at| (at, Due::Task(task))));
                self.driver.events.take().into_iter().for_each(|event| self.tell(event, now));
            }
            Due::Monitor if now >= self.monitor_at => {
                self.monitor_at = Uptime::MAX;
                self.tell(Event::Timer, now);
            }
            Due::Panel if now >= self.panel_at => self.run_panel(now),
            Due::Monitor | Due::Panel => {}
            Due::Tick => {
                let is_down = self.driver.world.borrow().has(Fault::DatabaseDown);
                let seen = if is_down { Observation::fail(BAD_STATUS, "it says 500") } else { Observation::pass("") };
                self.health.observe(DATABASE, seen, now);
                self.evaluate(now);
                self.agenda.push((now + TICK, Due::Tick));
            }
            Due::Answer(address, answer) => {
                self.panel.take(address, answer, &self.concern);
                if self.concern.failing_since.is_some() {
                    self.evaluate(now);
                }
                self.run_panel(now);
            }
        }
    }

    pub fn tell(&mut self, event: Event, now: Uptime) {
        let mut has_report = false;
        for action in self.monitor.handle(event, now) {
            let Action::Publish(report) = action else {
                self.agenda.push((now, Due::Task(self.driver.clone().start(action))));
                continue;
            };
            for (name, state) in &report.checks {
                self.health.observe(name, state.observation.clone(), now);
            }
            self.health.port_works = report.port_works;
            (self.report, has_report) = (Some(report), true);
        }
        let wake_at = self.monitor.wake_at();
        if wake_at < self.monitor_at {
            self.monitor_at = wake_at;
            self.agenda.push((wake_at, Due::Monitor));
        }
        if has_report {
            self.evaluate(now);
        }
    }

    pub fn evaluate(&mut self, now: Uptime) {
        self.health.compare(&self.panel.answers(now), now);
        let judged = self.health.judge(now);
        let verdict = Verdict {
            cause: judged.cause.map(|cause| cause.observation.reason),
            checks: judged.checks.iter().map(|check| (check.state, check.observation.reason)).collect(),
        };
        if verdict != *self.verdict() {
            self.diary.push((now, format!("{verdict:?}")));
            self.history.push((now, verdict));
        }
        let concerned = (self.health.concern().failing_since, self.report.is_some());
        if std::mem::replace(&mut self.concerned, concerned) != concerned {
            self.panel_at = now;
            self.agenda.push((now, Due::Panel));
        }
        if self.told != self.inputs {
            self.told = self.inputs.clone();
            self.tell(Event::Inputs(self.inputs.clone()), now);
        }
    }

    fn want_evidence(&mut self, check: &str, from: Uptime, now: Uptime) -> bool {
        want_evidence(&mut self.inputs.evidence_wanted, &self.health, check, from, now)
    }

    fn run_panel(&mut self, now: Uptime) {
        let found = self.report.as_ref().map(|report| &report.nodes);
        let new = found.filter(|found| self.candidates.as_ref().is_none_or(|known| !Arc::ptr_eq(known, found)));
        let mut is_news = new.is_some();
        if let Some(found) = new {
            self.panel.set_candidates(found.iter().map(|address| SocketAddr::new(*address, CHECK_PORT)).collect());
            self.candidates = Some(found.clone());
        }
        let concern = self.health.concern();
        for (check, from) in concern.decisive.iter().filter(|(_, from)| **from <= now) {
            is_news |= self.want_evidence(check, *from, now);
        }
        let (addresses, query) = self.panel.questions(&concern, now);
        self.questions.extend(addresses.into_iter().map(|address| (address, query.clone())));
        self.panel_at = now + self.panel.pause(&concern);
        self.agenda.push((self.panel_at, Due::Panel));
        self.concern = concern;
        if is_news {
            self.evaluate(now);
        }
    }

    pub fn answer(&mut self, query: &Query, now: Uptime) -> Result<Answer, Silence> {
        let id = self.seed as u32;
        match self.conduct {
            _ if self.process == 0 => Err(Silence::Unreachable),
            Conduct::Silent => Err(Silence::Unreachable),
            Conduct::Stranger => Err(Silence::Stranger),
            Conduct::Claims(percent) => {
                let shares = query.checks.iter().map(|check| (check.as_str(), Share::exactly(percent, now)));
                Ok(Answer::new(id, true, shares, query, now))
            }
            Conduct::Honest => {
                let from = now.saturating_sub(query.max_age);
                if query.urgent.iter().filter(|check| self.want_evidence(check, from, now)).count() > 0 {
                    self.evaluate(now);
                }
                Ok(Answer::new(id, self.is_ready(), self.health.shares(), query, now))
            }
        }
    }
}
