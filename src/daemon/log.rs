//! Log lines go to standard error from a thread of their own: a blocked log must not block the check port.

use std::fmt;
use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::text::printable;

/// Beyond this many waiting lines, new ones are dropped.
const QUEUE: usize = 1024;

enum Item {
    Line(Vec<u8>),
    Flush(SyncSender<()>),
}

/// Dropping it waits a moment for the lines that are still queued.
pub struct Log(SyncSender<Item>);

struct Queue(SyncSender<Item>);

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.try_send(Item::Line(line.into()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Format {
    journal: bool,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Format {
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut out: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let (level, mut message) = (*event.metadata().level(), String::new());
        context.format_fields(Writer::new(&mut message), event)?;
        if self.journal {
            // journald adds the time, and reads a syslog priority in this form.
            write!(
                out,
                "<{}>",
                if level == Level::ERROR {
                    3
                } else if level == Level::WARN {
                    4
                } else {
                    6
                }
            )?;
        } else {
            write!(out, "{:.3} {level:5} ", jiff::Timestamp::now())?;
        }
        writeln!(out, "{}", printable(&message, 2000))
    }
}

impl Log {
    pub fn start() -> io::Result<Self> {
        let (sender, items) = mpsc::sync_channel(QUEUE);
        std::thread::Builder::new().name("log".into()).spawn(move || {
            // A handle of its own, so that being stuck here does not hold the lock on standard error.
            let mut stderr = std::os::fd::AsFd::as_fd(&io::stderr()).try_clone_to_owned().map(std::fs::File::from);
            for item in items {
                match (item, &mut stderr) {
                    (Item::Line(line), Ok(stderr)) => drop(stderr.write_all(&line)),
                    (Item::Flush(done), _) => drop(done.send(())),
                    _ => {}
                }
            }
        })?;
        let (queue, journal) = (
            sender.clone(),
            std::env::var_os("JOURNAL_STREAM").is_some() && std::env::var_os("NOTIFY_SOCKET").is_some(),
        );
        tracing_subscriber::fmt().event_format(Format { journal }).with_writer(move || Queue(queue.clone())).init();
        Ok(Self(sender))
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
