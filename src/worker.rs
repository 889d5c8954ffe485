//! A thread for one kind of blocking work, so that a hung disk or a slow kernel call delays nothing else.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

type Job<S> = Box<dyn FnOnce(&mut S) + Send>;

/// Runs jobs one at a time, in order, on state that only its thread touches.
pub struct Worker<S = ()> {
    jobs: mpsc::Sender<Job<S>>,
}

impl<S> Clone for Worker<S> {
    fn clone(&self) -> Self {
        Self { jobs: self.jobs.clone() }
    }
}

impl<S: Send + 'static> Worker<S> {
    /// The thread ends when the last clone is dropped.
    pub fn spawn(name: &str, state: S) -> std::io::Result<Self> {
        Self::spawn_ticking(name, state, Duration::MAX, |_| {})
    }

    /// Also calls `tick` between jobs, once in each `period`.
    pub fn spawn_ticking(name: &str, mut state: S, period: Duration, tick: fn(&mut S)) -> std::io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job<S>>();
        let mut ticked = Instant::now();
        let work = move || {
            loop {
                match queue.recv_timeout(period.saturating_sub(ticked.elapsed())) {
                    Ok(job) => job(&mut state),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                if ticked.elapsed() >= period {
                    tick(&mut state);
                    ticked = Instant::now();
                }
            }
        };
        std::thread::Builder::new().name(name.into()).spawn(work).map(|_| Self { jobs })
    }

    /// Queues the job at once; it runs even if the returned future is dropped.
    pub fn run<T, F>(&self, job: F) -> impl Future<Output = T> + use<S, T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut S) -> T + Send + 'static,
    {
        let (reply, result) = oneshot::channel();
        let _ = self.jobs.send(Box::new(move |state| drop(reply.send(job(state)))));
        async move { result.await.expect("a worker thread panicked") }
    }
}
