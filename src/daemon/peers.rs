//! Puts the panel's questions to peers, and answers theirs.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Engine;
use super::node::Node;
use crate::checks::{self, http::Client};
use crate::config::{HostPort, HttpTarget};
use crate::health::catalogue::checks::SELF_LOOP;
use crate::peers::{self, Answer, Query, Silence};
use crate::time::{Uptime, uptime};

/// Between nodes an answer takes a millisecond. A peer that takes longer than this holds up no decision.
const PATIENCE: Duration = Duration::from_millis(600);
const RESOLVE_EVERY: Duration = Duration::from_secs(30);
const RESOLVE_PATIENCE: Duration = Duration::from_secs(2);

fn want_evidence(node: &mut Node, check: &str, from: Uptime) -> bool {
    peers::want_evidence(&mut node.evidence_wanted, &node.health, check, from, uptime())
}

pub fn answer(engine: &Engine, query: &str) -> Answer {
    let (query, now) = (Query::parse(query), uptime());
    let from = now.saturating_sub(query.max_age);
    if query.urgent.iter().filter(|check| want_evidence(&mut engine.node.borrow_mut(), check, from)).count() > 0 {
        engine.evaluate();
    }
    let node = engine.node.borrow();
    Answer::new(engine.context.id, node.published.cause.is_none(), node.health.shares(), &query, now)
}

/// Runs for ever.
pub async fn run(engine: &Engine) {
    let (resolved, named) = watch::channel(None);
    tokio::join!(resolve_peers(engine, resolved), run_panel(engine, named));
}

/// A name that stops resolving keeps its addresses: the DNS may fail together with this node's network.
async fn resolve_peers(engine: &Engine, resolved: watch::Sender<Option<Vec<SocketAddr>>>) {
    let mut known: Vec<(HostPort, Vec<SocketAddr>)> = Vec::new();
    loop {
        let names = engine.node.borrow().config.peers.clone().unwrap_or_default();
        let resolve = async |name: HostPort| match timeout(RESOLVE_PATIENCE, checks::resolve(&name)).await {
            Ok(Ok(addresses)) => (name, addresses),
            _ => known.iter().find(|(old, _)| *old == name).cloned().unwrap_or((name, Vec::new())),
        };
        known = join_all(names.into_iter().map(resolve)).await;
        resolved.send_replace(Some(known.iter().flat_map(|(_, addresses)| addresses).copied().collect()));
        let _ = timeout(RESOLVE_EVERY, engine.reloaded.notified()).await;
    }
}

async fn run_panel(engine: &Engine, mut named: watch::Receiver<Option<Vec<SocketAddr>>>) {
    let (mut asked, mut sources) = (FuturesUnordered::new(), None);
    loop {
        let (concern, pause, is_news) = {
            let (node, now) = (&mut *engine.node.borrow_mut(), uptime());
            let listen = node.config.listen;
            // A daemon that peers cannot ask is being tried out, and leaves the other nodes alone.
            let found = match node.config.peers.is_some() && !listen.ip().to_canonical().is_loopback() {
                true => engine.context.latest_report().map(|report| report.nodes.clone()),
                false => Some([].into()),
            };
            let latest = found.zip(named.borrow_and_update().clone()).map(|it| (it, listen.port()));
            let mut is_news = latest != sources;
            if let Some(((found, named), port)) = latest.as_ref().filter(|_| is_news) {
                let found = found.iter().map(|address| SocketAddr::new(*address, *port));
                node.panel.set_candidates(found.chain(named.iter().copied()).collect());
            }
            sources = latest;
            let concern = node.health.concern();
            for (check, from) in concern.decisive.iter().filter(|(_, from)| **from <= now) {
                is_news |= want_evidence(node, check, *from);
            }
            let (addresses, query) = node.panel.questions(&concern, now);
            asked.extend(addresses.into_iter().map(|address| ask(engine, address, query.to_path())));
            let pause = node.panel.pause(&concern);
            (concern, pause, is_news)
        };
        if is_news {
            engine.evaluate();
        }
        tokio::select! {
            Some((address, answer)) = asked.next() => {
                engine.node.borrow_mut().panel.take(address, answer, &concern);
                if concern.failing_since.is_some() {
                    engine.evaluate();
                }
            }
            () = engine.concerned.notified() => {}
            _ = named.changed() => {}
            () = sleep(pause) => {}
        }
    }
}

async fn ask(engine: &Engine, address: SocketAddr, path: String) -> (SocketAddr, Result<Answer, Silence>) {
    let client = Client::new(HttpTarget::new(address.into(), path.parse().unwrap_or_default()), None);
    let answer = match client.get(PATIENCE, &engine.context).await {
        Ok(reply) => Answer::parse(reply.body.as_bytes()).filter(|_| reply.status == 200).ok_or(Silence::Stranger),
        Err(failure) if failure.reason == SELF_LOOP => Err(Silence::Alias),
        Err(_) => Err(Silence::Unreachable),
    };
    (address, answer)
}
