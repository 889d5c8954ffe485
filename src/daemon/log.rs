//! The log: to the journal with fields under systemd, and otherwise to standard error.
//!
//! A thread of its own does the writing, because a blocked log must not block the check port.

use std::fmt::{Debug, Write as _};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Duration;

use tokio::sync::mpsc::{Sender, channel};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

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
    Flush(mpsc::Sender<()>),
}

/// Dropping it waits a moment for the entries that are still queued.
pub struct Log(Sender<Item>);

struct Formatter {
    queue: Sender<Item>,
    journal: bool,
}

/// Nothing here uses spans, so they are ignored.
impl Subscriber for Formatter {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && (*metadata.level() <= Level::INFO || metadata.target().starts_with("nodegate"))
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}

    fn event(&self, event: &Event<'_>) {
        let level = *event.metadata().level();
        if level > *LEVEL.lock().unwrap_or_else(PoisonError::into_inner) {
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
        let (journal, (queue, mut items)) = (journal(&stderr), channel(QUEUE));
        let formatter = Formatter { queue: queue.clone(), journal: journal.is_some() };
        tracing::subscriber::set_global_default(formatter).map_err(io::Error::other)?;
        std::thread::Builder::new().name("log".into()).spawn(move || {
            while let Some(item) = items.blocking_recv() {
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
        let (done, flushed) = mpsc::channel();
        if self.0.try_send(Item::Flush(done)).is_ok() {
            let _ = flushed.recv_timeout(Duration::from_millis(500));
        }
    }
}
