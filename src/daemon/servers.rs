//! The tasks that serve our TCP ports.

use std::rc::Rc;
use std::time::Duration;

use tokio::task::{JoinSet, LocalSet};

use super::{Engine, peers, report};
use crate::serve::sockets::Sockets;
use crate::serve::{ConnectionLimiter, check_port, half_open, metrics, tcp_listener};

/// A stalled connection can hold 24 KiB of buffers, so these limits bound what a flood costs.
const CHECK_CONNECTIONS: usize = 320;
const LISTENER_CONNECTIONS: usize = 128;
const METRICS_CONNECTIONS: usize = 16;

pub struct Servers {
    check_port: Rc<ConnectionLimiter>,
    listeners: Rc<ConnectionLimiter>,
    metrics: Rc<ConnectionLimiter>,
    accepting: JoinSet<()>,
}

impl Servers {
    /// Clients never get so many of the `descriptors` that the checks have none.
    pub fn new(descriptors: usize) -> Self {
        let limiter = |limit: usize, share: usize| ConnectionLimiter::new(limit.min(descriptors / share).max(2));
        Self {
            check_port: limiter(CHECK_CONNECTIONS, 3),
            listeners: limiter(LISTENER_CONNECTIONS, 8),
            metrics: limiter(METRICS_CONNECTIONS, 32),
            accepting: JoinSet::new(),
        }
    }

    /// Accepts on the sockets of the present config.
    pub fn start(&mut self, engine: &Rc<Engine>, sockets: &Sockets) {
        let (config, cache, identity) = (&engine.node.borrow().config, &engine.cache, &engine.context.identity);
        let (tasks, socket) = (&mut self.accepting, |address| sockets.get(address).cloned());
        if let Some(socket) = socket(config.listen) {
            let (limiter, engine) = (self.check_port.clone(), engine.clone());
            let answer_peer = move |query: &str| peers::answer(&engine, query);
            tasks.spawn_local(check_port::serve(socket, limiter, identity.clone(), cache.clone(), answer_peer));
        }
        if let Some(socket) = config.metrics_listen.and_then(socket) {
            let engine = engine.clone();
            tasks.spawn_local(metrics::serve(socket, self.metrics.clone(), identity.clone(), move || {
                report::status(&engine)
            }));
        }
        let ports: Vec<u16> = config.tcp_listeners.iter().map(|listener| listener.listen.port()).collect();
        cache.clients.borrow_mut().keep_listeners(|port| ports.contains(&port));
        for (listener, socket) in config.tcp_listeners.iter().filter_map(|it| Some((it.clone(), socket(it.listen)?))) {
            tasks.spawn_local(tcp_listener::serve(listener, socket, cache.clone(), self.listeners.clone()));
        }
        let (cache, check_port) = (cache.clone(), config.listen.port());
        tasks.spawn_local(async move { half_open::watch(check_port, &ports, &cache).await });
    }

    /// Open connections go on being served.
    pub async fn stop_accepting(&mut self) {
        self.accepting.shutdown().await;
    }

    pub async fn finish(mut self) {
        self.stop_accepting().await;
        let requests = async { tokio::join!(self.check_port.finish(), self.metrics.finish()) };
        let _ = tokio::time::timeout(Duration::from_millis(300), requests).await;
    }
}

/// Runs `work` on the one thread that everything but blocking calls shares.
pub fn block_on<T: 'static>(work: impl Future<Output = anyhow::Result<T>> + 'static) -> anyhow::Result<T> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    // An idle thread keeps the memory that it last freed.
    let runtime = builder.enable_all().max_blocking_threads(8).thread_keep_alive(Duration::from_secs(1)).build()?;
    let tasks = LocalSet::new();
    // As a task it is polled only when it has something to do, and not on each turn of the loop.
    let main = tasks.spawn_local(Box::pin(work));
    let result = tasks.block_on(&runtime, main)?;
    drop(tasks);
    // A name lookup that hangs must not keep the process alive.
    runtime.shutdown_background();
    result
}
