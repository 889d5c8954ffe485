//! Accepts connections, within limits that stalled clients cannot use to lock the load balancer out.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use rustix::io::Errno;
use socket2::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, spawn_local, yield_now};
use tokio::time::{Instant, sleep, timeout};

use crate::datapath::Checker;

const HEADER_TIME: Duration = Duration::from_secs(5);
/// Longer than Envoy's 60 s between checks on one connection.
const IDLE_TIME: Duration = Duration::from_secs(120);

/// What a connection is doing, and since when.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Request(Instant),
    Idle(Instant),
}

impl Phase {
    pub fn is_idle(self) -> bool {
        matches!(self, Self::Idle(_))
    }

    fn has_timed_out(self) -> bool {
        match self {
            Self::Request(since) => since.elapsed() > HEADER_TIME,
            Self::Idle(since) => since.elapsed() > IDLE_TIME,
        }
    }
}

pub struct Connection {
    pub stream: TcpStream,
    /// Its two addresses, unless it comes from this node.
    pub remote: Option<Checker>,
    pub phase: Rc<Cell<Phase>>,
    pub limiter: Rc<ConnectionLimiter>,
}

impl Connection {
    /// Closing with unread input sends a reset, which can overtake our answer and which Azure counts as a failure.
    pub async fn close(mut self, patience: Duration) {
        let _ = self.stream.shutdown().await;
        let _ = timeout(patience, tokio::io::copy(&mut self.stream.take(1 << 20), &mut tokio::io::sink())).await;
    }
}

/// The open connections of one port. A new one is never refused: at the limit, an old one is dropped.
#[derive(Default)]
pub struct ConnectionLimiter {
    limit: usize,
    next_id: Cell<u64>,
    open: RefCell<BTreeMap<u64, Entry>>,
    /// The daemon is stopping, so each response tells its client to reconnect.
    pub(super) closing: Cell<bool>,
}

type Entry = (Rc<Cell<Phase>>, AbortHandle);

impl ConnectionLimiter {
    pub fn new(limit: usize) -> Rc<Self> {
        Rc::new(Self { limit, ..Self::default() })
    }

    /// Waits for the requests that are under way.
    pub async fn finish(&self) {
        self.closing.set(true);
        loop {
            sleep(Duration::from_millis(5)).await;
            if self.open.borrow().values().all(|(phase, _)| phase.get().is_idle()) {
                return;
            }
        }
    }

    /// Drops the oldest of the larger group, so that neither stalled nor idle clients can push out all of the others.
    fn drop_one(&self) -> bool {
        let mut open = self.open.borrow_mut();
        let (idle, stalled): (Vec<_>, Vec<_>) =
            open.iter().map(|(id, (phase, _))| (phase.get(), *id)).partition(|(phase, _)| phase.is_idle());
        let larger = if stalled.len() > idle.len() { stalled } else { idle };
        larger.iter().min().and_then(|(_, id)| open.remove(id)).map(|(_, task)| task.abort()).is_some()
    }

    /// Hands each connection to `serve`. Ends if the socket is closed.
    pub async fn accept<F: Future<Output = ()> + 'static>(
        self: &Rc<Self>,
        socket: &Socket,
        serve: impl Fn(Connection) -> F,
    ) {
        let listener = loop {
            match socket.try_clone().and_then(|socket| TcpListener::from_std(socket.into())) {
                Ok(listener) => break listener,
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        };
        loop {
            match listener.accept().await.map_err(|error| Errno::from_io_error(&error)) {
                Ok((stream, peer)) => {
                    let phase = Rc::new(Cell::new(Phase::Request(Instant::now())));
                    let remote = remote(peer, &stream);
                    self.spawn(phase.clone(), serve(Connection { stream, remote, phase, limiter: self.clone() }));
                }
                Err(Some(Errno::INVAL)) => return,
                Err(Some(Errno::MFILE | Errno::NFILE)) if self.drop_one() => {}
                Err(_) => sleep(Duration::from_millis(10)).await,
            }
            // The new connection is served before the next is taken, so that a flood cannot push it out first.
            yield_now().await;
        }
    }

    fn spawn(self: &Rc<Self>, phase: Rc<Cell<Phase>>, work: impl Future<Output = ()> + 'static) {
        if self.open.borrow().len() >= self.limit {
            self.drop_one();
        }
        let (id, limiter, watched) = (self.next_id.replace(self.next_id.get() + 1), self.clone(), phase.clone());
        let work = Box::pin(work);
        let task = spawn_local(async move {
            let timed_out = async {
                while !watched.get().has_timed_out() {
                    sleep(Duration::from_secs(1)).await;
                }
            };
            tokio::select! {
                biased;
                () = work => {}
                () = timed_out => {}
            }
            limiter.open.borrow_mut().remove(&id);
        });
        self.open.borrow_mut().insert(id, (phase, task.abort_handle()));
    }
}

fn remote(peer: SocketAddr, stream: &TcpStream) -> Option<Checker> {
    let from = Some(peer.ip().to_canonical()).filter(|from| !from.is_loopback())?;
    let to = stream.local_addr().ok()?.ip().to_canonical();
    (from != to).then_some(Checker { from, to })
}
