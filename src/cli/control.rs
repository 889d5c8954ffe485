//! The subcommands that give the daemon an order, or wait for it.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;

use super::output::{BAD, Screen, Session};
use crate::checks::lb::IN_FLIGHT;
use crate::config::control_socket_for_client;
use crate::serve::control::{Done, NotAllowed, Request};
use crate::status::{Checker, Status};
use crate::time::{self, human, human_seconds};

const POLL: Duration = Duration::from_millis(100);
const BRIEF: Request = Request::Status { full: false };

#[derive(clap::Args)]
pub struct DrainArgs {
    /// Why, for whoever runs `status` next
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// End the drain by itself after this long, such as 30m
    #[arg(long = "for", value_name = "DURATION", value_parser = time::parse)]
    duration: Option<Duration>,
    /// End the drain at the next boot
    #[arg(long)]
    until_reboot: bool,
    /// Return only when every load balancer has been refused often enough to act
    #[arg(long)]
    wait: bool,
    /// Stop waiting after this long [default: drain_timeout]
    #[arg(long, value_name = "DURATION", value_parser = time::parse, requires = "wait")]
    timeout: Option<Duration>,
}

pub fn order(request: &Request, session: &Session) -> Result<bool> {
    let done = session.ask(request)?;
    Ok(conclude(&done, None, session))
}

/// `unfinished` is why a wait did not end well.
fn conclude(done: &Done, unfinished: Option<String>, session: &Session) -> bool {
    let status = session.ask::<Status>(&BRIEF).ok();
    let (ready, reason) = (status.as_ref().map(|it| it.ready), status.as_ref().map(|it| it.reason));
    let result = json!({"message": done.message, "not_stored": done.not_stored, "unfinished": unfinished, "ready": ready, "reason": reason});
    session.print(&result, || {
        let outcome = status.as_ref().map(|it| format!(" The node is {}.", verdict(it))).unwrap_or_default();
        let mut message = done.message.clone();
        message.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
        let mut screen = Screen::of(&format!("{message}.{outcome}"));
        if let Some(error) = &done.not_stored {
            screen.line(BAD, "It was not stored,", &format!(" so it is in effect only until a reboot: {error}"));
        }
        if let Some(why) = &unfinished {
            screen.line(BAD, "The wait did not finish:", &format!(" {why}"));
        }
        screen
    });
    done.not_stored.is_none() && unfinished.is_none()
}

fn verdict(status: &Status) -> String {
    if status.ready { "ready".into() } else { format!("not ready ({})", status.reason) }
}

pub fn drain(args: DrainArgs, session: &Session) -> Result<bool> {
    let DrainArgs { reason, duration, until_reboot, wait, timeout } = args;
    anyhow::ensure!(
        reason.as_ref().is_none_or(|reason| reason.chars().count() <= 300),
        "--reason is longer than 300 characters"
    );
    let done = session.ask(&Request::Drain { reason, duration, until_reboot })?;
    let unfinished = if wait { await_load_balancers(timeout, session).err() } else { None };
    Ok(conclude(&done, unfinished, session))
}

fn progress(checker: &Checker, needed: u32) -> String {
    let count = checker.refusals.map_or("cannot be refused".into(), |count| {
        format!("has been refused {} of {needed} times", count.min(needed))
    });
    format!("{} {}, and {count}", checker.from, checker.asks)
}

fn await_load_balancers(mut deadline: Option<Duration>, session: &Session) -> Result<(), String> {
    let (began, mut shown) = (Instant::now(), Vec::new());
    loop {
        // The daemon may be restarting; the drain and the counts carry over.
        let still_needed = match session.ask::<Status>(&BRIEF) {
            Ok(Status { drain: None, .. }) => return Err("the drain ended before the load balancer had noticed".into()),
            Ok(Status { drain: Some(drain), checkers, .. }) => {
                deadline.get_or_insert(Duration::from_secs_f64(drain.timeout_seconds));
                let lines: Vec<String> =
                    checkers.iter().map(|checker| progress(checker, drain.refusals_needed)).collect();
                for (line, checker) in lines.iter().zip(&checkers).filter(|(line, _)| !shown.contains(*line)) {
                    let pace = checker
                        .interval_seconds
                        .map_or("it may be a load balancer that has only just begun to check".into(), |seconds| {
                            format!("it checks every {}", human_seconds(seconds))
                        });
                    session.progress(&format!("{line} ({pace})"));
                }
                let left = |can_be_refused: bool| {
                    let open = checkers
                        .iter()
                        .zip(&lines)
                        .filter(|(it, _)| !it.turned_away && it.refusals.is_some() == can_be_refused);
                    open.map(|(_, line)| line.as_str()).collect::<Vec<_>>().join("; ")
                };
                let (waiting, hopeless) = (left(true), left(false));
                if waiting.is_empty() {
                    match lines.is_empty() && shown.is_empty() {
                        true => {
                            session.progress("No load balancer is checking this node, so there is nobody to wait for.")
                        }
                        false => sleep(IN_FLIGHT),
                    }
                    if !lines.is_empty() && hopeless.is_empty() {
                        session.progress("Every load balancer has seen the drain.");
                    }
                    return if hopeless.is_empty() { Ok(()) } else { Err(hopeless) };
                }
                shown = lines;
                waiting
            }
            Err(error) => format!("{error:#}"),
        };
        if began.elapsed() >= deadline.unwrap_or(Duration::from_secs(10)) {
            return Err(format!(
                "it gave up after {}, and the node stays drained. Still open: {still_needed}",
                human(began.elapsed())
            ));
        }
        sleep(POLL);
    }
}

pub fn wait_ready(timeout: Duration, session: &Session) -> Result<bool> {
    let (socket, began, mut shown) =
        (control_socket_for_client(session.config.as_deref())?, Instant::now(), String::new());
    loop {
        let patience = timeout.saturating_sub(began.elapsed()).max(Duration::from_millis(500));
        let answer = crate::serve::control::ask::<Status>(&socket, &BRIEF, patience);
        let out_of_time = began.elapsed() >= timeout;
        let waiting_for = match answer {
            Ok(status) if status.ready || out_of_time => {
                let evidence = status.cause.as_ref().map(|cause| format!(": {}", cause.evidence)).unwrap_or_default();
                let result = json!({"ready": status.ready, "reason": status.reason, "cause": status.cause});
                session.print(&result, || {
                    Screen::of(&format!("{}{}", verdict(&status), crate::text::printable(&evidence, 1000)))
                });
                return Ok(status.ready);
            }
            Ok(status) => verdict(&status),
            Err(error) if out_of_time || error.is::<NotAllowed>() => return Err(error),
            Err(error) => error.to_string(),
        };
        if shown != waiting_for {
            session.progress(&format!("waiting: {waiting_for}"));
            shown = waiting_for;
        }
        sleep(POLL);
    }
}
