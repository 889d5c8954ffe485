//! Sending SYNs: from outside through our device, and from the node itself.

mod device;
mod door;
mod outside;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

pub use door::{Door, Way};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
pub use outside::Outside;
use tokio::time::{sleep, timeout};

use crate::kernel::net::{Answer, HalfOpen};

/// Between waves.
const GAP: Duration = Duration::from_millis(80);

/// Waves of probes. They are counted, not timed, so a pause of this process shortens nothing.
#[derive(Clone, Copy, Debug)]
pub struct Volley {
    pub waves: u32,
    pub size: usize,
    /// How long to wait after the last wave. Earlier probes stay open until then too.
    pub patience: Duration,
}

impl Volley {
    pub const ONE: Self = Self::of(1, 1);

    pub const fn of(waves: u32, size: usize) -> Self {
        Self { waves, size, patience: GAP }
    }

    pub const fn patient(self, milliseconds: u64) -> Self {
        Self { patience: Duration::from_millis(milliseconds), ..self }
    }

    /// The most telling answer. An error is our own trouble, and says nothing of the port.
    pub async fn inside(self, target: SocketAddr) -> io::Result<Answer> {
        self.fire(|patience| async move {
            let probe = HalfOpen::start(target)?;
            let _ = timeout(patience, probe.ready()).await;
            Ok(probe.answer().unwrap_or_default())
        })
        .await
    }

    pub async fn outside(self, door: &Door, target: SocketAddr) -> io::Result<Answer> {
        self.fire(|patience| door.probe(door.flow(target), patience)).await
    }

    /// Stops at the first acceptance.
    async fn fire<F: Future<Output = io::Result<Answer>>>(self, probe: impl Fn(Duration) -> F) -> io::Result<Answer> {
        let mut flying = FuturesUnordered::new();
        let mut best = Answer::Silent;
        for to_come in (0..self.waves).rev() {
            flying.extend((0..self.size).map(|_| probe(GAP * to_come + self.patience)));
            let mut gap = std::pin::pin!(sleep(GAP));
            loop {
                tokio::select! {
                    biased;
                    Some(answer) = flying.next() => best = best.max(answer?),
                    () = &mut gap, if to_come > 0 => break,
                    else => break,
                }
                if best == Answer::Accepted {
                    return Ok(best);
                }
            }
        }
        Ok(best)
    }
}
