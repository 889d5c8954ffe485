//! Notes the clients whose checks end before the handshake does.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::ResponseCache;
use crate::datapath::Checker;
use crate::kernel::netfilter::Family;
use crate::kernel::syns::{Syn, Syns};
use crate::time::{Uptime, uptime};

/// By then a SYN that became a connection has been noted as what it asked for.
const SETTLE: Duration = Duration::from_millis(400);
const MOST_WAITING: usize = 256;

/// Never ends. The check port is watched only while nobody checks it properly, so that usually nothing is.
pub async fn watch(check_port: u16, listeners: &[u16], cache: &ResponseCache) {
    let unchecked = || !cache.clients.borrow().has_regular_http_checker(uptime());
    loop {
        let was_unchecked = unchecked();
        let ports = Vec::from_iter(listeners.iter().copied().chain(was_unchecked.then_some(check_port)));
        let follow = async |family| {
            // Without the privilege or the family, only whole connections are seen.
            if let Some(Ok(syns)) = (!ports.is_empty()).then(|| Syns::watch(family, &ports)) {
                note_each(&syns, check_port, &ports, cache).await;
            }
            std::future::pending::<()>().await;
        };
        let change = async {
            while unchecked() == was_unchecked {
                cache.posted.notified().await;
            }
        };
        tokio::select! {
            () = change => {}
            () = follow(Family::V4) => {}
            () = follow(Family::V6) => {}
        }
    }
}

async fn note_each(syns: &Syns, check_port: u16, ports: &[u16], cache: &ResponseCache) {
    let mut waiting: VecDeque<(Syn, Uptime)> = VecDeque::new();
    loop {
        while let Some((Syn { from, to, port }, at)) = waiting.pop_front_if(|(_, at)| *at + SETTLE <= uptime()) {
            cache.clients.borrow_mut().note_syn(Checker { from, to }, (port != check_port).then_some(port), at);
        }
        let due = waiting.front().map_or(Duration::MAX, |(_, at)| (*at + SETTLE).saturating_sub(uptime()));
        // Under a flood the kernel drops the rest, at no cost to us.
        if waiting.len() >= MOST_WAITING {
            sleep(due).await;
            continue;
        }
        match timeout(due, syns.next()).await {
            Ok(Ok(Some(syn))) if ports.contains(&syn.port) => waiting.push_back((syn, uptime())),
            Ok(Ok(_)) => tokio::task::yield_now().await,
            Ok(Err(_)) => sleep(SETTLE).await,
            Err(_) => {}
        }
    }
}
