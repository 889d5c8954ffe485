//! What the control socket's requests do.

use std::time::Duration;

use jiff::Timestamp;

use super::node::Node;
use super::persistence::Persistence;
use super::report;
use crate::boot::events::Kind;
use crate::boot::{Drain, Expiry};
use crate::checks::Context;
use crate::config::{CheckConfig, Probe};
use crate::health::{State, names};
use crate::serve::control::{Done, Request, reply};
use crate::text::{printable, suggestion};
use crate::time::{human, uptime};

const LONGEST_MUTE: Duration = Duration::from_secs(30 * 24 * 3600);

pub async fn handle(request: Request, persistence: &Persistence) -> Vec<u8> {
    let engine = &persistence.engine;
    let kind = if matches!(request, Request::Drain { .. } | Request::Undrain) { Kind::Drain } else { Kind::Command };
    let changed = match request {
        Request::Status { full: true } => return reply(Ok(report::full_status(engine).await)),
        Request::Status { full: false } => return reply(Ok(report::status(engine))),
        Request::Refresh => return reply(Ok(report::fresh_status(engine).await)),
        Request::History => {
            let state = &engine.node.borrow().state;
            return reply(Ok((&state.history, &state.events)));
        }
        Request::Drain { reason, duration, until_reboot } => {
            Ok(drain(&mut engine.node.borrow_mut(), reason, duration, until_reboot))
        }
        Request::Undrain => Ok(undrain(&mut engine.node.borrow_mut(), &engine.context)),
        Request::Mute { check, duration } => mute(&mut engine.node.borrow_mut(), &check.to_lowercase(), duration),
        Request::Forget { check } => forget(&mut engine.node.borrow_mut(), &check.to_lowercase()).inspect(|_| {
            if check.eq_ignore_ascii_case(names::INGRESS) {
                engine.context.ingress_ports.take();
            }
        }),
    };
    let Ok(message) = changed else { return reply(changed) };
    tracing::info!("operator: {message}");
    engine.node.borrow_mut().state.note(kind, "operator", &message);
    engine.evaluate();
    let not_stored = persistence.save().await.err();
    persistence.hand_off().await;
    reply(Ok(Done { message, not_stored }))
}

fn drain(node: &mut Node, reason: Option<String>, duration: Option<Duration>, until_reboot: bool) -> String {
    let (drains, now, since) = (&mut node.state.drains, uptime(), Timestamp::now());
    let reason = reason.map(|reason| printable(&reason, 300));
    let expiry = duration.map(|duration| Expiry::after(duration, now, since));
    drains.expire(now);
    if drains.add(Drain { reason, since, expiry, until_reboot }) {
        format!("the node is drained {}", drains.describe(now))
    } else {
        format!("the node is already drained {}, which lasts longer", drains.describe(now))
    }
}

fn undrain(node: &mut Node, context: &Context) -> String {
    let was_drained = std::mem::take(&mut node.state.drains).longest().is_some();
    match node.drain(context, uptime()) {
        Some(other) => format!("no drain by command is left, but {}", other.evidence),
        None if was_drained => "the node is undrained".into(),
        None => "the node was not drained".into(),
    }
}

fn no_such_check(node: &Node, name: &str) -> String {
    format!(
        "there is no check {:?}{}",
        printable(name, 80),
        suggestion(name, node.config.checks.keys().map(String::as_str))
    )
}

fn mute(node: &mut Node, name: &str, duration: Option<Duration>) -> Result<String, String> {
    if !node.config.checks.contains_key(name) && !node.state.mutes.contains_key(name) {
        return Err(no_such_check(node, name));
    }
    match duration {
        Some(duration) if duration > LONGEST_MUTE => {
            Err("a mute lasts at most 30 days; to turn a check off, give it role = \"off\"".into())
        }
        Some(duration) => {
            node.state.mutes.insert(name.into(), Expiry::after(duration, uptime(), Timestamp::now()));
            Ok(format!("the check {name} is muted for {}", human(duration)))
        }
        None => {
            let was_muted = node.state.mutes.remove(name).is_some();
            Ok(match node.state.mute_ends().contains_key(name) {
                true => format!("the check {name} stays muted by the Node's annotation nodegate/mute"),
                false if was_muted => format!("the check {name} counts again"),
                false => format!("the check {name} was not muted"),
            })
        }
    }
}

fn forget(node: &mut Node, name: &str) -> Result<String, String> {
    let is_port = |check: &CheckConfig| matches!(check.probe, Probe::Port { .. } | Probe::NodePorts);
    if name == "peers" || node.config.checks.get(name).is_some_and(is_port) {
        node.forgotten += 1;
        return Ok("this node forgot what it had learnt of its ports and peers".into());
    }
    let here = node.health.tracks().any(|(check, track)| check == name && track.state == State::Pass);
    let required = node
        .config
        .checks
        .get(name)
        .is_some_and(|check| !matches!(check.policy.presence, crate::health::Presence::Remembered(_)));
    if required {
        Err(format!("{name} cannot be forgotten, because the config decides whether it is expected"))
    } else if here {
        Err(format!("{name} is here and working, so it would be remembered again at once; forget it once it is gone"))
    } else if node.health.forget(name, uptime()) {
        node.forgotten += u64::from([names::SERVICE_PROXY, names::INGRESS].contains(&name));
        Ok(format!("this node forgot {name}, and no longer expects it"))
    } else if node.config.checks.contains_key(name) {
        Ok(format!("there was nothing to forget about {name}"))
    } else {
        Err(no_such_check(node, name))
    }
}
