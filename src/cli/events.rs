//! `nodegate events`.

use anstyle::Style;
use anyhow::Result;
use jiff::civil::{DateTime, Time};
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use serde_json::json;

use super::output::{BAD, GOOD, HEADING, Screen, Session, WARNING, clock};
use crate::boot::events::{Event, Events, Kind};
use crate::boot::history::{Boot, History};
use crate::boot::{Identity, State, Store};
use crate::config::Loader;
use crate::health;
use crate::serve::control::{NotRunning, Request};
use crate::time::{self, human_seconds, uptime};

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    event: &'a Event,
    /// How long the verdict or the check stayed so.
    duration_seconds: Option<f64>,
    ongoing: bool,
}

/// From the daemon or, if it is stopped, from its state file. Also returns whether it runs.
pub(super) fn read(session: &Session) -> Result<(History, Events, bool)> {
    match session.ask(&Request::History) {
        Err(error) if error.is::<NotRunning>() => {
            let identity = Identity::read()?;
            let loader = Loader { file: session.config.clone(), ports: Vec::new() };
            let config = loader.load().map(|(config, _)| config).or_else(|error| loader.last_good().ok_or(error))?;
            let stored = Store::peek(&config.state_dir, &identity)?;
            let mut state = stored.unwrap_or_else(|| State::new(&identity));
            state.move_transitions_to_events();
            Ok((state.history, state.events, false))
        }
        answer => answer.map(|(history, events)| (history, events, true)),
    }
}

/// Reads how long ago, or a time in UTC: the latest such time of day, or one with a date.
pub fn parse_since(text: &str) -> Result<Timestamp, String> {
    let (now, text) = (Offset::UTC.to_datetime(Timestamp::now()), text.trim().trim_end_matches("UTC").trim_end());
    let latest =
        |time: Time| now.date().to_datetime(time) - SignedDuration::from_hours(if time > now.time() { 24 } else { 0 });
    let by_clock =
        text.parse::<DateTime>().or_else(|_| text.parse().map(latest)).ok().filter(|_| text.contains([':', '-']));
    let at = text.parse().ok().or_else(|| Offset::UTC.to_timestamp(by_clock?).ok());
    at.or_else(|| time::parse(text).ok().map(|ago| Timestamp::now() - ago)).ok_or_else(|| {
        format!("{text:?} is not a duration such as \"2h\", or a time in UTC such as \"02:10\" or \"2026-03-01 02:10\"")
    })
}

pub fn run(since: Option<Timestamp>, session: &Session) -> Result<bool> {
    let (history, events, running) = read(session)?;
    let since = since.unwrap_or(Timestamp::MIN);
    let row = |(index, event)| row(event, events.successor(index), &history.boots, running);
    let mut rows = Vec::from_iter(events.iter().enumerate().map(row));
    // What began earlier and lasted into the period belongs to it.
    rows.retain(|it| it.event.at.duration_until(since).as_secs_f64() <= it.duration_seconds.unwrap_or(0.0));
    let mut dropped = events.dropped.clone();
    dropped.retain(|_, it| it.until >= since);
    session.print(&json!({"events": rows, "dropped": dropped}), || {
        if rows.is_empty() && dropped.is_empty() {
            return Screen::of("No event has been recorded in that time.");
        }
        let mut screen = Screen::default();
        screen.line(HEADING, &format!("{:19}  {:>7}  {:7}  What happened", "Time (UTC)", "Lasted", "Kind"), "");
        rows.iter().for_each(|row| render(&mut screen, row));
        for (kind, it) in &dropped {
            let until = clock(it.until);
            let note = format!("{} older {kind} events, up to {until}, are no longer kept. See the log.", it.count);
            screen.line(WARNING, &note, "");
        }
        screen
    });
    Ok(true)
}

fn row<'a>(event: &'a Event, next: Option<&Event>, boots: &[Boot], running: bool) -> Row<'a> {
    let lasts = matches!(event.kind, Kind::Verdict | Kind::Check);
    let ongoing = lasts && running && next.is_none() && boots.last().is_some_and(|boot| boot.id == event.boot);
    let seconds = match (next, boots.iter().find(|boot| boot.id == event.boot)) {
        (Some(next), _) => Some(next.after_seconds - event.after_seconds),
        (None, Some(boot)) if ongoing => Some(boot.seconds_at(uptime()) - event.after_seconds),
        (None, boot) => boot.map(|boot| boot.last_seen.duration_since(event.at).as_secs_f64()),
    };
    let duration_seconds = seconds.filter(|_| lasts).map(|seconds| (seconds.max(0.0) * 1000.0).round() / 1000.0);
    Row { event, duration_seconds, ongoing }
}

fn render(screen: &mut Screen, Row { event, duration_seconds, ongoing }: &Row<'_>) {
    let Event { reason, evidence, .. } = event;
    let check = event.check.as_deref().unwrap_or_default();
    let (style, text) = match (event.kind, event.state) {
        (Kind::Verdict, _) if event.ready => (GOOD, "READY".into()),
        (Kind::Verdict, _) if check.is_empty() => (BAD, format!("NOT READY, {reason}: {evidence}")),
        (Kind::Verdict, _) => (BAD, format!("NOT READY, {reason} ({check}): {evidence}")),
        (_, Some(state @ (health::State::Warn | health::State::Fail))) => {
            (WARNING, state.sentence(check, reason, evidence))
        }
        (_, Some(state)) => (Style::new(), state.sentence(check, reason, evidence)),
        (_, None) => (Style::new(), evidence.clone()),
    };
    let lasted = duration_seconds.map(human_seconds).unwrap_or_default() + if *ongoing { "+" } else { "" };
    let head = format!("{}  {lasted:>7}  {:7}", event.at.strftime("%F %T"), event.kind);
    screen.line(style, &head, &format!("  {text}"));
}
