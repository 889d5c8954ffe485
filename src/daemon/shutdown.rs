//! Drains the node when logind announces a shutdown, and holds the shutdown until the load balancer has noticed.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{Engine, report};
use crate::checks::lb::IN_FLIGHT;
use crate::systemd::logind::{self, Announcements, Lock};

const RETRY: Duration = Duration::from_secs(1);
/// A reloaded logind may have a new delay, and says nothing.
const LOOK_AGAIN: Duration = Duration::from_secs(30);
/// Until it is this late in the process's life, logind may simply not be up yet.
const QUIET_TRIES: u32 = 30;

/// Never ends.
pub async fn watch(engine: &Engine) {
    if !engine.context.bus.expected() {
        tracing::info!("systemd does not run this machine, so there are no unit checks and no drain at shutdown");
        return std::future::pending().await;
    }
    // It outlives a broken connection, so that a restart of the bus leaves no gap.
    let mut lock = None;
    let mut failures = 0;
    loop {
        let Err(error) = Box::pin(follow(engine, &mut lock, &mut failures)).await;
        sleep(note_failure(engine, &mut failures, &error)).await;
    }
}

/// Returns how long to wait before the next try.
fn note_failure(engine: &Engine, failures: &mut u32, error: &zbus::Error) -> Duration {
    *failures += 1;
    if *failures == QUIET_TRIES {
        tracing::warn!("cannot hold a shutdown until the load balancer has stopped sending traffic: {error}");
        engine.node.borrow_mut().own.shutdown_delay = Some(Duration::ZERO);
    }
    if *failures < QUIET_TRIES { RETRY } else { LOOK_AGAIN }
}

async fn follow(
    engine: &Engine,
    lock: &mut Option<Lock>,
    failures: &mut u32,
) -> zbus::Result<std::convert::Infallible> {
    let bus = &engine.context.bus;
    let mut announcements = Announcements::subscribe(bus).await?;
    let mut began = None;
    loop {
        let shutting_down = logind::is_shutting_down(bus).await?;
        engine.node.borrow_mut().shutting_down = shutting_down;
        let mut pause = LOOK_AGAIN;
        if shutting_down {
            let (status, began) = (report::status(engine), *began.get_or_insert_with(Instant::now));
            let waiting = status.checkers.iter().any(|checker| checker.refusals.is_some() && !checker.turned_away);
            if lock.is_some() && (!waiting || began.elapsed() > engine.node.borrow().config.drain_timeout) {
                sleep(if status.checkers.is_empty() { Duration::ZERO } else { IN_FLIGHT }).await;
                tracing::info!(
                    "letting the shutdown go on{}",
                    if waiting { ", though a load balancer may still send traffic" } else { "" }
                );
                *lock = None;
            }
            pause = Duration::from_millis(200);
        } else {
            began = None;
            engine.evaluate();
            if !lock.as_ref().is_some_and(Lock::is_held) {
                // Keep listening without a lock: the kubelet's may still leave time to drain.
                *lock = Lock::take(bus).await.inspect_err(|error| pause = note_failure(engine, failures, error)).ok();
            }
            if lock.is_some() {
                let delay = logind::longest_delay(bus).await?;
                engine.node.borrow_mut().own.shutdown_delay = Some(delay);
                *failures = 0;
            }
        }
        timeout(pause, announcements.next()).await.unwrap_or(Ok(()))?;
    }
}
