//! Whether real clients complete connections to a port that the probe cannot reach.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use super::{Host, network};
use crate::kernel::Family;
use crate::kernel::netfilter::Arrivals;

const WATCH: Duration = Duration::from_millis(150);

/// What conntrack held at the last look, for each port that is being watched.
#[derive(Default)]
pub struct ClientWatch(RefCell<BTreeMap<SocketAddr, Arrivals>>);

impl ClientWatch {
    /// Whether hosts outside have completed connections since the last look. The first only notes those that exist.
    /// Without `wanted`, the watch ends.
    pub async fn look(&self, host: &Host, address: SocketAddr, wanted: bool) -> bool {
        let known = self.0.borrow_mut().remove(&address);
        if !wanted {
            return false;
        }
        let look = host.rules.run(move |_| match known {
            Some(mut arrivals) => Ok((arrivals.since_last_look().unwrap_or_default(), arrivals)),
            None => Arrivals::watch(Family::of(address.ip()), address.port()).map(|arrivals| (Vec::new(), arrivals)),
        });
        let Ok((found, arrivals)) = look.await else { return false };
        self.0.borrow_mut().insert(address, arrivals);
        found.into_iter().any(|(from, to)| to == address && network::is_outsider(&host.net, from.ip()))
    }

    /// As `look`, but a first look is followed by a second.
    pub async fn watch(&self, host: &Host, address: SocketAddr) -> bool {
        if !self.0.borrow().contains_key(&address) {
            self.look(host, address, true).await;
            tokio::time::sleep(WATCH).await;
        }
        self.look(host, address, true).await
    }
}
