//! `nodegate boots`.

use anstyle::Style;
use anyhow::{Context, Result, bail};

use super::output::{BAD, FAINT, GOOD, HEADING, Screen, Session, clock};
use crate::boot::history::{Boot, Ending, MILESTONES, READY};
use crate::time::human_seconds;

const MOST_CHANGES: usize = 16;
const BAR: f64 = 50.0;

pub fn run(wanted: Option<&str>, session: &Session) -> Result<bool> {
    let (mut history, events, _) = super::events::read(session)?;
    for boot in &mut history.boots {
        boot.transitions = events.verdicts(&boot.id).cloned().collect();
    }
    match wanted {
        None => session.print(&history, || list(&history.boots)),
        Some(wanted) => {
            let boot = find(&history.boots, wanted)?;
            session.print(boot, || timeline(boot));
        }
    }
    Ok(true)
}

/// As journalctl does, takes an offset, or an id with or without its dashes.
fn find<'a>(boots: &'a [Boot], wanted: &str) -> Result<&'a Boot> {
    let missing = || format!("there is no boot {wanted:?}: `nodegate boots` lists them");
    if let Some(offset) = wanted.parse::<isize>().ok().filter(|offset| *offset <= 0 && offset.to_string() == wanted) {
        return boots.iter().rev().nth(offset.unsigned_abs()).with_context(missing);
    }
    let plain = |id: &str| id.to_lowercase().replace('-', "");
    match boots.iter().filter(|boot| plain(&boot.id).starts_with(&plain(wanted))).collect::<Vec<_>>()[..] {
        [boot] => Ok(boot),
        [] => bail!(missing()),
        _ => bail!("more than one boot's id starts with {wanted:?}"),
    }
}

fn list(boots: &[Boot]) -> Screen {
    if boots.is_empty() {
        return Screen::of("No boot has been recorded yet.");
    }
    let row = |cells: [&str; 6]| {
        let [id, started, down, ready, ended, kernel] = cells;
        format!(" {id:36}  {started:16}  {down:>6}  {ready:>6}  {ended:7}  {kernel}")
    };
    let mut screen = Screen::default();
    screen.line(HEADING, &format!("  #{}", row(["Boot id", "Started (UTC)", "Down", "Ready", "Ended", "Kernel"])), "");
    for (boot, offset) in boots.iter().zip(1 - boots.len() as isize..) {
        let down = boot.downtime_seconds.map_or("-".into(), human_seconds);
        let ready = boot.milestones.get(READY).map_or("never".into(), |at| human_seconds(*at));
        let style = if boot.ended == Ending::Crash || !boot.has_been_ready() { BAD } else { Style::new() };
        let started = boot.started_at.strftime("%F %R").to_string();
        screen.line(
            style,
            &format!("{offset:3}"),
            &row([&boot.id, &started, &down, &ready, boot.ended.into(), &boot.kernel]),
        );
    }
    screen
}

fn timeline(boot: &Boot) -> Screen {
    let mut screen = Screen::default();
    screen.line(HEADING, "Boot", &format!(" {}", boot.id));
    let down = boot.downtime_seconds.map(|down| format!(", after {} down", human_seconds(down))).unwrap_or_default();
    let origin = if boot.origin.is_zero() { "" } else { " (when nodegate did, not the kernel)" };
    screen.field("Started", &format!("{}{origin}{down}", clock(boot.started_at)));
    screen.field("Kernel", &boot.kernel);
    screen.field("Ended", &format!("{}; restarts of nodegate: {}", boot.ended, boot.restarts));
    screen.blank();

    let mut milestones = MILESTONES.map(|name| (name, boot.milestones.get(name).copied()));
    milestones.sort_by(|a, b| a.1.unwrap_or(f64::MAX).total_cmp(&b.1.unwrap_or(f64::MAX)));
    let last = boot.milestones.values().copied().fold(0.001, f64::max);
    for (name, at) in milestones {
        match at {
            Some(at) => {
                let bar = "█".repeat((at / last * BAR).ceil().clamp(1.0, BAR) as usize);
                screen.line(GOOD, &format!("{name:12} {:>7} {bar}", human_seconds(at)), "");
            }
            None => screen.line(if name == READY { BAD } else { FAINT }, &format!("{name:12} {:>7}", "never"), ""),
        }
    }
    screen.blank();
    for change in boot.transitions.iter().take(MOST_CHANGES) {
        let check = change.check.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        let what = if change.ready { "ready".into() } else { format!("{}{check}: {}", change.reason, change.evidence) };
        screen.field(&format!("+{}", human_seconds(change.after_seconds)), &what);
    }
    if boot.transitions.len() > MOST_CHANGES {
        screen.field("", &format!("and {} more: see `nodegate events`", boot.transitions.len() - MOST_CHANGES));
    }
    screen
}
