//! Keeps the state file, the last good state and the handoff up to date, and writes the disk rarely.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::Engine;
use super::node::Node;
use super::publish::record_verdict;
use crate::boot::events::Kind;
use crate::boot::facts::Facts;
use crate::boot::handoff::{self, Handoff};
use crate::boot::history::Ending;
use crate::boot::{Identity, LastGood, State, Store};
use crate::config::{Config, Sources};
use crate::health::catalogue::node::NOT_RUNNING;
use crate::health::{Cause, Observation};
use crate::rate::TokenBucket;
use crate::systemd::system_is_stopping;
use crate::time::{uptime, whole_second};
use crate::worker::Worker;

const HANDOFF_EVERY: Duration = Duration::from_secs(3);
const ALIVE_EVERY: Duration = Duration::from_secs(60);
const FACTS_EVERY: Duration = Duration::from_secs(60);
/// Facts count as good only if the node stays sound for this long after, in which the checks would see a fault.
const FACTS_PROBATION: Duration = Duration::from_secs(4);
/// A flapping node may write this many times in a burst, and then once in each `WRITE_EVERY`.
const WRITE_BURST: f64 = 20.0;
const WRITE_EVERY: Duration = Duration::from_secs(15);
const DISK_PATIENCE: Duration = Duration::from_secs(5);

pub struct Persistence {
    pub engine: Rc<Engine>,
    disk: Worker<Store>,
    /// A thread of its own, as it writes to memory and must not wait for the disk.
    runtime_dir: Worker<PathBuf>,
    saved: RefCell<Option<State>>,
    writing: Arc<Mutex<()>>,
}

impl Persistence {
    /// Makes an engine from what earlier processes left.
    pub fn resume(config: Config) -> Result<Self> {
        let (identity, now, handoff_path) = (Identity::read()?, uptime(), handoff::path(&config.control_socket));
        let (store, stored, set_aside) = Store::open(&config.state_dir, &identity);
        let mut handoff = Handoff::read(&handoff_path, &identity.boot);
        let mut state = handoff
            .as_mut()
            .and_then(|handoff| handoff.unsaved.take())
            .filter(|_| set_aside.is_none())
            .unwrap_or(stored);
        // Whoever has deleted the state wants a fresh start.
        handoff.take_if(|_| state.history.boots.is_empty() && set_aside.is_none());
        let earlier_run = state.history.boots.last().filter(|boot| boot.id == identity.boot).map(|boot| boot.last_seen);
        state.begin(&identity, store.last_alive(), now, Timestamp::now());
        if let Some(last_seen) = earlier_run.filter(|_| handoff.as_ref().is_none_or(|it| !it.is_fresh(now))) {
            let silence = Timestamp::now().duration_since(last_seen.max(store.last_alive().unwrap_or(last_seen)));
            let stopped = now.saturating_sub(silence.try_into().unwrap_or_default());
            let observation = Observation::fail(NOT_RUNNING, "nodegate had stopped, so nothing answered the checks");
            let cause = Cause { check: None, observation };
            record_verdict(&mut state, Some(&cause), handoff.as_ref().map_or(stopped, |it| it.written_at));
        }
        let occasion = if earlier_run.is_some() { "again" } else { "in a new boot" };
        state.note(Kind::Start, "started", &format!("nodegate {} started {occasion}", env!("CARGO_PKG_VERSION")));
        let engine = Engine::new(config, state, now)?;
        engine.node.borrow_mut().own.set_aside = set_aside;
        if let Some(handoff) = handoff {
            take_over(&engine, handoff);
        }
        Ok(Self {
            engine,
            disk: Worker::spawn("disk", store)?,
            runtime_dir: Worker::spawn("handoff", handoff_path)?,
            saved: RefCell::default(),
            writing: Arc::default(),
        })
    }

    fn is_dirty(&self) -> bool {
        let node = self.engine.node.borrow();
        node.own.store_error.is_some() || self.saved.borrow().as_ref() != Some(&node.state)
    }

    /// Returns when the state is on the disk, or why it is not.
    pub async fn save(&self) -> Result<(), String> {
        let hung = || Err(format!("{} does not answer", self.engine.context.state_dir.display()));
        let attempt = async {
            // One write at a time, so that a hung disk does not collect a queue of them.
            let turn = self.writing.clone().lock_owned().await;
            let state = self.engine.node.borrow().state.clone();
            let state = self.disk.run(move |store| store.save(&state).map(|()| (state, turn))).await?.0;
            self.saved.replace(Some(state));
            Ok(())
        };
        let result = timeout(DISK_PATIENCE, attempt).await.unwrap_or_else(|_| hung());
        self.engine.node.borrow_mut().own.store_error = result.clone().err();
        result
    }

    /// Keeps a copy of the config that is now in use, without waiting for the disk.
    pub fn save_config(&self, sources: Sources) {
        let dir = self.engine.context.state_dir.clone();
        drop(self.disk.run(move |_| {
            if let Err(error) = sources.save_as_last_good(&dir) {
                tracing::warn!("cannot keep a copy of the config in {}: {error}", dir.display());
            }
        }));
    }

    pub async fn hand_off(&self) {
        let handoff = {
            let (node, cache, now) = (self.engine.node.borrow(), &self.engine.cache, uptime());
            let clients = cache.clients.borrow().clone();
            Handoff {
                boot: node.state.history.current().id.clone(),
                written_at: now,
                healthy: node.published.healthy,
                since: node.published.since,
                tracks: node.health.tracks().map(|(name, track)| (name.clone(), track.clone())).collect(),
                port_works: node.health.port_works,
                ineligible: self.engine.context.ineligible.get(),
                working_ports: clients
                    .asked_ports(now)
                    .into_iter()
                    .filter(|port| cache.fault_of_port(*port).is_none())
                    .collect(),
                clients,
                unsaved: self.is_dirty().then(|| node.state.clone()),
            }
        };
        let bytes = serde_json::to_vec(&handoff);
        self.runtime_dir.run(move |path| handoff::write(path, bytes)).await;
    }

    /// Never ends.
    pub async fn run(&self) {
        let handoffs = async {
            loop {
                self.hand_off().await;
                sleep(Duration::from_millis(20)).await;
                let now = uptime();
                let _ = timeout(whole_second(now + HANDOFF_EVERY) - now, self.engine.changed.notified()).await;
            }
        };
        let signs_of_life = async {
            loop {
                sleep(ALIVE_EVERY).await;
                self.disk.run(|store| store.mark_alive()).await;
            }
        };
        tokio::join!(handoffs, signs_of_life, self.save_changes(), self.remember_good_states());
    }

    async fn save_changes(&self) {
        let mut budget = TokenBucket::new(1.0 / WRITE_EVERY.as_secs_f64(), WRITE_BURST);
        loop {
            if self.is_dirty() && budget.take(1.0, uptime()) && self.save().await.is_ok() {
                // What changes in the next moment goes into one write.
                sleep(Duration::from_millis(50)).await;
            } else {
                self.engine.cache.posted.notified().await;
            }
        }
    }

    async fn remember_good_states(&self) {
        let while_sound = async |wanted: bool| {
            while self.engine.node.borrow().is_sound(uptime()) == wanted {
                self.engine.cache.posted.notified().await;
            }
        };
        loop {
            while_sound(false).await;
            let mut pause = Duration::ZERO;
            let refresh = async {
                loop {
                    let facts = self.engine.facts().await;
                    if self.engine.node.borrow().state.last_good.is_some() {
                        sleep(FACTS_PROBATION).await;
                    }
                    self.remember(facts);
                    // Just after a boot, things are still being set up.
                    pause = FACTS_EVERY.min(pause * 2 + Duration::from_secs(5));
                    sleep(pause).await;
                }
            };
            tokio::select! {
                () = while_sound(true) => {}
                () = refresh => {}
            }
        }
    }

    fn remember(&self, mut facts: Facts) {
        let mut node = self.engine.node.borrow_mut();
        let old = node.state.last_good.as_ref().map(|good| &good.facts);
        // A group that could not be read this time is not thereby gone.
        for (group, items) in old.into_iter().flatten() {
            facts.entry(group.clone()).or_insert_with(|| items.clone());
        }
        if old != Some(&facts) && !node.shutting_down {
            node.state.last_good = Some(LastGood { since: Timestamp::now(), facts });
        }
    }

    /// The daemon is stopping. Under systemd that may be only a restart, so it says nothing of the machine.
    pub async fn finish(&self) {
        let bus = &self.engine.context.bus;
        let announced = self.engine.node.borrow().shutting_down;
        let clean = announced || !bus.expected() || system_is_stopping(bus).await.unwrap_or(false);
        {
            let mut node = self.engine.node.borrow_mut();
            let boot = node.state.history.current_mut();
            (boot.ended, boot.last_seen) = (if clean { Ending::Clean } else { Ending::Unknown }, Timestamp::now());
        }
        let _ = self.save().await;
        let _ = timeout(Duration::from_secs(1), self.hand_off()).await;
    }
}

fn take_over(engine: &Engine, handoff: Handoff) {
    let (mut node, now) = (engine.node.borrow_mut(), uptime());
    let fresh = handoff.is_fresh(now);
    engine.cache.clients.replace(handoff.clients);
    if fresh {
        node.health.resume(handoff.tracks, handoff.healthy, now);
        node.health.port_works = handoff.port_works;
        engine.context.ineligible.set(handoff.ineligible);
        engine.cache.carried_ports.replace(handoff.working_ports);
        // The same verdict goes on: it is no transition, and keeps its age.
        let (counts, last_event) = (node.published.counts.clone(), |node: &Node| {
            node.state.events.verdicts(&handoff.boot).next_back().map(|event| event.at)
        });
        let before = last_event(&node);
        node.evaluate(&engine.context, &engine.cache, now);
        if last_event(&node) == before {
            (node.published.counts, node.published.since) = (counts, handoff.since);
        }
    }
}
