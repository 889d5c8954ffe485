//! The log: to the journal with fields under systemd, and otherwise to standard error.
//!
//! A thread of its own does the writing, because a blocked log must not block the check port.

use std::fmt::{Debug, Write as _};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

use crate::health::names;
use crate::text::printable;

/// Beyond this many waiting entries, new ones are dropped.
const QUEUE: usize = 1024;
const JOURNAL: &str = "/run/systemd/journal/socket";

static LEVEL: Mutex<Level> = Mutex::new(Level::INFO);

pub fn set_level(level: Level) {
    *LEVEL.lock().unwrap_or_else(PoisonError::into_inner) = level;
}

enum Item {
    Entry(String),
    Flush(SyncSender<()>),
}

/// Dropping it waits a moment for the entries that are still queued.
pub struct Log(SyncSender<Item>);

struct Formatter {
    queue: SyncSender<Item>,
    journal: bool,
}

impl<S: Subscriber> Layer<S> for Formatter {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (level, is_ours) = (*event.metadata().level(), event.metadata().target().starts_with("nodegate"));
        if level > *LEVEL.lock().unwrap_or_else(PoisonError::into_inner) || (level > Level::INFO && !is_ours) {
            return;
        }
        // The journal counts as syslog does, from 0 for an emergency.
        let priority = [(Level::ERROR, 3), (Level::WARN, 4), (Level::INFO, 6)]
            .iter()
            .find(|it| it.0 == level)
            .map_or(7, |it| it.1);
        let mut entry = match self.journal {
            true => format!("PRIORITY={priority}\nSYSLOG_IDENTIFIER=nodegate\n"),
            false => format!("{:.3} {level:5} ", jiff::Timestamp::now()),
        };
        event.record(&mut |field: &Field, value: &dyn Debug| {
            // With no line break left in it, a value cannot forge a line or a field.
            let value = printable(&format!("{value:?}"), 2000);
            if self.journal && !value.is_empty() {
                let _ = writeln!(entry, "{}={value}", field.name().to_uppercase());
                if let Some(port) = value.strip_prefix(names::PORT_PREFIX).filter(|_| field.name() == "check") {
                    let _ = writeln!(entry, "PORT={port}");
                }
            } else if field.name() == "message" {
                let _ = writeln!(entry, "{value}");
            }
        });
        let _ = self.queue.try_send(Item::Entry(entry));
    }
}

/// The journal's socket, if that is where standard error leads. systemd names the stream by its device and inode.
fn journal(stderr: &File) -> Option<UnixDatagram> {
    let stream = stderr.metadata().map(|it| format!("{}:{}", it.dev(), it.ino())).ok()?;
    let is_journal = std::env::var("JOURNAL_STREAM") == Ok(stream) && std::path::Path::new(JOURNAL).exists();
    UnixDatagram::unbound().ok().filter(|_| is_journal)
}

impl Log {
    pub fn start() -> io::Result<Self> {
        // A handle of its own, so that being stuck in a write does not hold the lock on standard error.
        let mut stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let (journal, (queue, items)) = (journal(&stderr), mpsc::sync_channel(QUEUE));
        tracing_subscriber::registry().with(Formatter { queue: queue.clone(), journal: journal.is_some() }).init();
        std::thread::Builder::new().name("log".into()).spawn(move || {
            for item in items {
                match (item, &journal) {
                    (Item::Entry(entry), Some(journal)) => drop(journal.send_to(entry.as_bytes(), JOURNAL)),
                    (Item::Entry(entry), None) => drop(stderr.write_all(entry.as_bytes())),
                    (Item::Flush(done), _) => drop(done.send(())),
                }
            }
        })?;
        Ok(Self(queue))
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let (done, flushed) = mpsc::sync_channel(1);
        if self.0.try_send(Item::Flush(done)).is_ok() {
            let _ = flushed.recv_timeout(Duration::from_millis(500));
        }
    }
}
