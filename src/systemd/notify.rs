//! Messages to the service manager. Without one they go nowhere.

use std::os::fd::BorrowedFd;

use sd_notify::NotifyState::{self, Custom, FdName, FdStore, FdStoreRemove};

fn send(state: NotifyState<'_>) {
    let _ = sd_notify::notify(&[state]);
}

/// The check port answers. It says nothing of the verdict, so that no boot waits for a broken node.
pub fn started() {
    send(NotifyState::Ready);
}

pub fn status(line: &str) {
    send(NotifyState::Status(line));
}

pub fn feed_watchdog() {
    send(NotifyState::Watchdog);
}

/// systemd holds the socket over a restart, and passes it to the next process.
pub fn keep(name: &str, socket: BorrowedFd<'_>) {
    // A TCP listener that is closed for now reports a hang-up, on which systemd would drop it.
    let _ = sd_notify::notify_with_fds(&[FdStore, FdName(name), Custom("FDPOLL=0")], &[socket]);
}

pub fn release(name: &str) {
    let _ = sd_notify::notify(&[FdStoreRemove, FdName(name)]);
}
