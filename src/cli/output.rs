//! What every subcommand shares: reaching the daemon, and printing for a terminal or as JSON.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::control_socket_for_client;
use crate::serve::control::{self, Request};
use crate::text::printable;

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const FAINT: Style = Style::new().dimmed();
pub const HEADING: Style = Style::new().bold();

pub const WIDTH: usize = 100;
const LABEL: usize = 10;

pub struct Session {
    pub config: Option<PathBuf>,
    pub json: bool,
}

impl Session {
    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let patience = Duration::from_secs(if matches!(request, Request::Status { .. }) { 4 } else { 10 });
        control::ask(&control_socket_for_client(self.config.as_deref())?, request, patience)
    }

    /// Colour is dropped under NO_COLOR or off a terminal. A closed pipe is no error.
    pub fn print(&self, value: &impl Serialize, text: impl FnOnce() -> Screen) {
        let _ = match self.json {
            true => writeln!(std::io::stdout(), "{}", serde_json::to_string_pretty(value).unwrap_or_default()),
            false => anstream::stdout().write_all(text().0.as_bytes()),
        };
    }

    /// Progress goes to standard error, so that standard output holds only the result.
    pub fn progress(&self, line: &str) {
        let _ = writeln!(std::io::stderr(), "{}", printable(line, 2000));
    }

    pub fn print_error(&self, error: &anyhow::Error) {
        let message = printable(&format!("{error:#}"), 2000);
        let _ = writeln!(anstream::stderr(), "{BAD}error:{BAD:#} {message}");
        if self.json {
            self.print(&serde_json::json!({ "error": message }), Screen::default);
        }
    }
}

/// Text for a terminal. All that goes in is made printable, because evidence quotes other people's text.
#[derive(Default)]
pub struct Screen(String);

impl Screen {
    pub fn of(line: &str) -> Self {
        let mut screen = Self::default();
        screen.line(Style::new(), line, "");
        screen
    }

    pub fn height(&self) -> usize {
        self.0.lines().count()
    }

    pub fn blank(&mut self) {
        self.0.push('\n');
    }

    /// `head` is ours, and is styled; `rest` follows it as it is.
    pub fn line(&mut self, style: Style, head: &str, rest: &str) {
        let indent = &rest[..rest.len() - rest.trim_start_matches(' ').len()];
        let line = format!("{style}{head}{style:#}{indent}{}", printable(rest, 4000));
        self.0 += line.trim_end();
        self.blank();
    }

    /// A labelled paragraph, wrapped under itself.
    pub fn field(&mut self, label: &str, text: &str) {
        self.styled_field(FAINT, label, text);
    }

    pub fn styled_field(&mut self, style: Style, label: &str, text: &str) {
        self.wrapped(style, &format!("{label:LABEL$}"), text, WIDTH);
    }

    /// Breaks `text` between words, and indents the later lines as far as `head` reaches.
    pub fn wrapped(&mut self, style: Style, head: &str, text: &str, width: usize) {
        let (indent, mut head, mut line) = (head.len(), head, String::new());
        for word in text.split(' ') {
            if !line.is_empty() && indent + line.chars().count() + word.chars().count() > width {
                self.line(style, &format!("{:indent$}", std::mem::take(&mut head)), &std::mem::take(&mut line));
            }
            line += word;
            line.push(' ');
        }
        self.line(style, &format!("{head:indent$}"), &line);
    }
}

pub fn clock(at: jiff::Timestamp) -> String {
    at.strftime("%F %T UTC").to_string()
}
