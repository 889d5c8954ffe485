//! The tasks that serve our TCP ports.

use std::rc::Rc;

use tokio::task::{JoinSet, LocalSet};

use super::Engine;
use crate::serve::check_port::CheckPort;
use crate::serve::sockets::Sockets;
use crate::serve::{ConnectionLimiter, half_open, metrics, tcp_listener};
use crate::time::Uptime;

const CHECK_CONNECTIONS: usize = 384;
const LISTENER_CONNECTIONS: usize = 128;
const METRICS_CONNECTIONS: usize = 16;

pub struct Servers {
    check_port: Rc<ConnectionLimiter>,
    listeners: Rc<ConnectionLimiter>,
    metrics: Rc<ConnectionLimiter>,
}

impl Servers {
    /// Clients never get so many of the `descriptors` that the checks have none.
    pub fn new(descriptors: usize) -> Self {
        let crowd = |limit: usize, share: usize| ConnectionLimiter::new(limit.min(descriptors / share).max(2));
        Self {
            check_port: crowd(CHECK_CONNECTIONS, 3),
            listeners: crowd(LISTENER_CONNECTIONS, 8),
            metrics: crowd(METRICS_CONNECTIONS, 32),
        }
    }

    pub fn expire(&self, now: Uptime) {
        [&self.check_port, &self.listeners, &self.metrics].iter().for_each(|crowd| crowd.expire(now));
    }

    pub async fn finish(&self) {
        tokio::join!(self.check_port.finish(), self.metrics.finish());
    }

    /// Accepts on each socket until the returned set is shut down. Open connections outlive that.
    pub fn serve(&self, engine: &Rc<Engine>, sockets: &Sockets) -> JoinSet<()> {
        let (config, cache, identity) = (&engine.node.borrow().config, &engine.cache, &engine.context.identity);
        let mut tasks = JoinSet::new();
        if let Some(socket) = sockets.get(config.listen) {
            let port = CheckPort { cache: cache.clone(), crowd: self.check_port.clone(), identity: identity.clone() };
            tasks.spawn_local(Rc::new(port).serve(socket.clone()));
        }
        if let Some(socket) = config.metrics_listen.and_then(|address| sockets.get(address)) {
            let engine = engine.clone();
            tasks.spawn_local(metrics::serve(socket.clone(), self.metrics.clone(), identity.clone(), move || {
                engine.status()
            }));
        }
        cache
            .clients
            .borrow_mut()
            .keep_listeners(|port| config.tcp_listeners.iter().any(|it| it.listen.port() == port));
        for (listener, socket) in config.tcp_listeners.iter().filter_map(|it| Some((it, sockets.get(it.listen)?))) {
            tasks.spawn_local(tcp_listener::serve(
                listener.clone(),
                socket.clone(),
                cache.clone(),
                self.listeners.clone(),
            ));
        }
        let (cache, check_port) = (cache.clone(), config.listen.port());
        let listeners: Vec<u16> = config.tcp_listeners.iter().map(|listener| listener.listen.port()).collect();
        tasks.spawn_local(async move { half_open::watch(check_port, &listeners, &cache).await });
        tasks
    }
}

/// Runs `work` on the one thread that everything but blocking calls shares.
pub fn block_on<T: 'static>(work: impl Future<Output = anyhow::Result<T>> + 'static) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(8).build()?;
    let tasks = LocalSet::new();
    // As a task it is polled only when it has something to do, and not on each turn of the loop.
    let main = tasks.spawn_local(Box::pin(work));
    let result = tasks.block_on(&runtime, main)?;
    drop(tasks);
    // A name lookup that hangs must not keep the process alive.
    runtime.shutdown_background();
    result
}
