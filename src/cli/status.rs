//! `nodegate status`: one screen, the most needed first.

use std::io::IsTerminal;

use anstyle::Style;
use anyhow::Result;

use super::output::{BAD, FAINT, GOOD, HEADING, Screen, Session, WARNING, WIDTH, clock};
use crate::health::catalogue::checks::SHARED_FAILURE;
use crate::health::{State, names};
use crate::serve::control::Request;
use crate::status::{Check, Peers, Port, Status};
use crate::text::some_of;
use crate::time::human_seconds;

const MOST_CHANGES: usize = 4;
const MOST_CHECKS: usize = 8;
const FEWEST_PORTS: usize = 4;
const SCREEN_LINES: usize = 23;

type Filter<'a> = &'a dyn Fn(&Check) -> bool;

pub fn run(session: &Session) -> Result<bool> {
    let status: Status = session.ask(&Request::Status { full: true })?;
    session.print(&status, || render(&status));
    Ok(status.ready)
}

fn render(status: &Status) -> Screen {
    let mut screen = Screen::default();
    let since = format!(" for {}, since {}", human_seconds(status.for_seconds), clock(status.since));
    match &status.cause {
        None => screen.line(GOOD.bold(), "READY", &since),
        Some(cause) => {
            screen.line(BAD, "NOT READY", &since);
            let check = cause.check.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
            screen.field("Cause", &format!("{}{check}: {}", cause.code, cause.meaning));
            screen.field("Evidence", &cause.evidence);
            cause.guess.iter().for_each(|guess| screen.field("Guess", guess));
            screen.field("Try", &cause.advice);
        }
    }
    let shared = Vec::from_iter(status.checks.iter().filter(|it| it.reason == SHARED_FAILURE).map(|it| &*it.name));
    if !shared.is_empty() {
        screen.line(
            BAD,
            "SHARED FAILURE",
            &format!(" of {}: other nodes fail too, so that takes no node out", some_of(&shared)),
        );
    }
    screen.field("Peers", &peers(status));
    changes(&mut screen, status);
    if let Some(last) = status.outages.last() {
        let check = last.check.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        let often = match status.outages.len() {
            1 => String::new(),
            count => format!(" It went out {count} times in the last 24 hours."),
        };
        let (length, at, reason) = (human_seconds(last.seconds), clock(last.at), &last.reason);
        let text = format!("The node was out for {length} from {at}: {reason}{check}.{often} See `nodegate events`.");
        screen.field("Earlier", &text);
    }
    if status.boot.looping {
        screen.field("Boot", "This machine keeps rebooting. See `nodegate boots`.");
    }
    screen.field("LB", &load_balancer(status));
    if let Some(probe) = status.outside_probe.as_ref().filter(|probe| !probe.passed()) {
        screen.field("Probe", &format!("The outside probe is not in use: {}", probe.evidence));
    }
    screen.blank();
    checks(&mut screen, status);
    ports(&mut screen, status);
    screen
}

fn changes(screen: &mut Screen, status: &Status) {
    for (index, change) in status.changes.iter().take(MOST_CHANGES).enumerate() {
        screen.field(if index == 0 { "Changed" } else { "" }, &change.to_string());
    }
    if status.changes.len() > MOST_CHANGES {
        screen.field(
            "",
            &format!("and {} more since the last good state: see --json", status.changes.len() - MOST_CHANGES),
        );
    }
}

/// How the peers do at the check that matters most, or else how many there are.
fn peers(status: &Status) -> String {
    let cause = status.cause.as_ref().and_then(|cause| cause.check.as_ref());
    let compared = status.checks.iter().filter_map(|check| Some((&check.name, check.peers.as_ref()?)));
    match (compared.min_by_key(|(name, _)| Some(*name) != cause), &status.peers) {
        (Some((name, summary)), _) => format!("{name}: {summary}."),
        (_, Peers { enabled: false, .. }) => "None is asked, because `peers` is \"off\".".into(),
        (_, Peers { known: 0, .. }) => "None was found, so this node decides alone.".into(),
        (_, Peers { known, asked, answering, .. }) if known > asked => {
            format!("{answering} of the {asked} that are asked answer; {known} are known.")
        }
        (_, Peers { asked, answering, .. }) => format!("{answering} of {asked} answer."),
    }
}

fn load_balancer(status: &Status) -> String {
    let Some(last) = &status.last_check else {
        return "No load balancer has checked this node since it booted.".into();
    };
    let interval = status.checkers.iter().find(|checker| checker.from == last.from).and_then(|it| it.interval_seconds);
    let every = interval.map(|seconds| format!(", which checks every {}", human_seconds(seconds))).unwrap_or_default();
    let others = match status.checkers.len() {
        0 | 1 => String::new(),
        count => format!("; {count} clients check this node"),
    };
    format!("The last check came {} ago from {}{every}{others}.", human_seconds(last.seconds_ago), last.from)
}

fn mark(state: State, blocking: bool) -> (Style, &'static str) {
    match state {
        State::Pass => (GOOD, "[+]"),
        _ if blocking => (BAD, "[-]"),
        State::Fail | State::Warn => (WARNING, "[!]"),
        _ => (FAINT, "[?]"),
    }
}

fn checks(screen: &mut Screen, status: &Status) {
    let cause = status.cause.as_ref().and_then(|cause| cause.check.as_deref());
    let names_of = |keep: Filter<'_>| {
        let names: Vec<&str> =
            status.checks.iter().filter(|check| keep(check)).map(|check| check.name.as_str()).collect();
        some_of(&names)
    };
    let needs_a_line =
        |check: &Check| check.muted || !(check.folded || matches!(check.state, State::Pass | State::Absent));
    let mut notable: Vec<&Check> = status.checks.iter().filter(|check| needs_a_line(check)).collect();
    notable.sort_by_key(|check| (Some(check.name.as_str()) != cause, !check.blocking, check.state == State::Unknown));
    let width = notable.iter().take(MOST_CHECKS).map(|check| check.name.len()).max().unwrap_or(0);
    // Through a pipe each check stays on one line, for grep.
    let room = if std::io::stdout().is_terminal() { WIDTH } else { usize::MAX };
    for check in notable.iter().take(MOST_CHECKS) {
        let (style, mark) = mark(check.state, check.blocking);
        let muted = match check.muted_seconds {
            Some(left) => format!("muted for {}; ", human_seconds(left)),
            None if check.muted => "muted by the Node's annotation; ".into(),
            None => String::new(),
        };
        let evidence = if Some(check.name.as_str()) == cause { "see above" } else { &check.evidence };
        screen.wrapped(
            style,
            &format!("{mark} {:width$}  ", check.name),
            &format!("{muted}{}: {evidence}", check.reason),
            room,
        );
    }
    if notable.len() > MOST_CHECKS {
        screen.line(FAINT, "   ", &format!(" and {} more: see --json", notable.len() - MOST_CHECKS));
    }
    let summaries: [(Style, &str, &str, Filter<'_>); 2] = [
        (BAD, "[-]", "failing for the same cause: ", &|check| check.folded),
        (GOOD, "[+]", "", &|check| check.state == State::Pass && !needs_a_line(check) && check.name != names::NODEGATE),
    ];
    for (style, mark, label, keep) in summaries {
        let names = names_of(keep);
        if !names.is_empty() {
            screen.wrapped(style, &format!("{mark} "), &format!("{label}{names}"), room);
        }
    }
}

fn ports(screen: &mut Screen, Status { ports, checks, .. }: &Status) {
    if ports.is_empty() {
        return;
    }
    let mut shown: Vec<&Port> = ports.iter().collect();
    shown.sort_by_key(|port| {
        (!port.configured, !matches!(port.state, State::Fail | State::Warn), port.state != State::Pass)
    });
    shown.truncate(FEWEST_PORTS.max(SCREEN_LINES.saturating_sub(screen.height() + 3)));
    let name = |port: &Port| crate::datapath::PortSpec { port: port.port, address: port.address }.to_string();
    let width = shown.iter().map(|port| name(port).len()).max().unwrap_or(0).max(5);
    let server_width = shown.iter().map(|port| port.server.len()).max().unwrap_or(0).max(9);
    screen.blank();
    screen.line(HEADING, &format!("    {:width$}  {:server_width$}  Success  Latency  State", "Port", "Served by"), "");
    for port in &shown {
        let keeps_the_node_out = checks.iter().any(|check| check.blocking && check.evidence == port.evidence);
        let (style, mark) = mark(port.state, keeps_the_node_out);
        let success = port.success_ratio.map_or("-".into(), |ratio| format!("{:.0}%", 100.0 * ratio));
        let latency = port.latency_seconds.map_or("-".into(), |seconds| format!("{:.1}ms", 1000.0 * seconds));
        let (name, Port { server, reason, .. }) = (name(port), port);
        screen.line(
            style,
            mark,
            &format!(" {name:width$}  {server:server_width$}  {success:>7}  {latency:>7}  {reason}"),
        );
    }
    if ports.len() > shown.len() {
        screen.line(FAINT, "   ", &format!(" and {} more: see --json", ports.len() - shown.len()));
    }
}
