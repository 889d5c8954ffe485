//! Notices that the rules have changed.
//!
//! It asks, and does not subscribe: while anybody listens to nftables events, the kernel builds a message for every
//! rule of every commit, in kube-proxy's time. Asking costs microseconds, cannot overrun, and covers legacy iptables.

use std::io;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tokio::sync::Notify;

const INTERVAL: Duration = Duration::from_millis(200);

/// Says when to look again. Our own traces do not count.
pub struct Changes(Arc<Notify>);

impl Changes {
    pub(super) fn watch(mut fingerprint: impl FnMut() -> Option<u64> + Send + 'static) -> io::Result<Self> {
        let changed = Arc::new(Notify::new());
        let listener = Arc::downgrade(&changed);
        thread::Builder::new().name("rule-changes".into()).spawn(move || {
            let mut last = fingerprint();
            loop {
                thread::sleep(INTERVAL);
                let Some(changed) = listener.upgrade() else { return };
                let now = fingerprint();
                if std::mem::replace(&mut last, now) != now {
                    changed.notify_one();
                }
            }
        })?;
        Ok(Self(changed))
    }

    /// Waits for the next change, or for several. Cancel-safe; never returns where the rules are unreadable.
    pub async fn next(&mut self) {
        self.0.notified().await;
    }
}
