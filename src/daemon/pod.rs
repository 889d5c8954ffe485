//! What systemd does for the service, done for a pod: passing the sockets to the next process, and reloading.
//!
//! In an upgrade two pods run side by side. The new one connects to the old one, which stops, sends its listening
//! sockets, and stands by on that connection. It serves again if the new one ends first, so a version that cannot
//! run halts the rollout without taking the node out.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use rustix::process::{Signal, getpid, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use super::block_on;
use crate::config::{self, files};
use crate::serve::sockets::Sockets;

/// Set when standard input is the connection to the pod that has taken over.
const STANDBY: &str = "NODEGATE_STANDBY";
const BUFFER: usize = rustix::cmsg_space!(ScmRights(128));

pub fn run(loader: config::Loader) -> Result<()> {
    let control = config::control_socket_for_client(loader.file.as_deref())?;
    let path = control.with_file_name("handover.sock");
    let previous = if env::var_os(STANDBY).is_some() {
        tracing::info!("standing by, because another pod has taken over");
        Some(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?))
    } else {
        if UnixStream::connect(&control).is_ok() {
            super::load(&loader).context("leaving the running nodegate in charge")?;
        }
        UnixStream::connect(&path).ok()
    };
    let source = previous.as_ref().map(UnixStream::try_clone).transpose()?;

    let stopped = block_on(async move {
        // The first process of a container ignores SIGTERM unless it has a handler.
        let mut terminate = signal(SignalKind::terminate())?;
        let mut sockets = tokio::select! {
            received = tokio::task::spawn_blocking(|| source.and_then(receive)) => Sockets::inherit(received?.unwrap_or_default()),
            _ = terminate.recv() => return Ok(None),
        };
        reload_on_change(loader.file.clone());
        let mut next = None;
        tokio::select! {
            // The daemon locks the control socket first, which gives it the right to `path` as well.
            biased;
            result = super::serve(&loader, &mut sockets) => result?,
            result = stop_for_successor(&path, &mut next) => result.with_context(|| path.display().to_string())?,
        }
        Ok(Some((sockets, next)))
    })?;

    let Some((sockets, next)) = stopped else { return Ok(()) };
    let descriptors = sockets.descriptors();
    let (mut space, heir) = ([MaybeUninit::uninit(); BUFFER], next.as_ref().or(previous.as_ref()));
    let mut message = SendAncillaryBuffer::new(&mut space);
    message.push(SendAncillaryMessage::ScmRights(&descriptors));
    // The other pod may be gone by now.
    let _ = heir.map(|heir| net::sendmsg(heir, &[IoSlice::new(&[0])], &mut message, net::SendFlags::NOSIGNAL));
    let Some(next) = next else { return Ok(()) };
    // The kubelet would restart a container that exits, and that would take the sockets back.
    let mut standby = std::process::Command::new(env::current_exe()?);
    Err(standby.args(env::args_os().skip(1)).env(STANDBY, "1").stdin(OwnedFd::from(next)).exec().into())
}

/// Blocks until the other pod has stopped.
fn receive(from: UnixStream) -> Option<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); BUFFER];
    let mut message = RecvAncillaryBuffer::new(&mut space);
    let _ = net::recvmsg(from, &mut [IoSliceMut::new(&mut [0])], &mut message, net::RecvFlags::CMSG_CLOEXEC);
    if let Some(RecvAncillaryMessage::ScmRights(descriptors)) = message.drain().next() {
        return Some(descriptors.collect());
    }
    // It has crashed, and the kernel may not have closed its ports yet.
    thread::sleep(Duration::from_millis(250));
    None
}

/// Ends only with an error.
async fn stop_for_successor(path: &Path, next: &mut Option<UnixStream>) -> io::Result<()> {
    let _ = fs::remove_file(path);
    let stream = tokio::net::UnixListener::bind(path)?.accept().await?.0.into_std()?;
    next.insert(stream).set_nonblocking(false)?;
    kill_process(getpid(), Signal::TERM)?;
    std::future::pending().await
}

/// The kubelet rewrites a ConfigMap's files without telling the pod.
fn reload_on_change(file: Option<PathBuf>) {
    let read =
        move || files::list(file.as_deref()).ok().map(|all| Vec::from_iter(all.iter().map(|it| files::read(it).ok())));
    let mut known = read();
    thread::spawn(move || {
        loop {
            thread::sleep(Duration::from_secs(2));
            if std::mem::replace(&mut known, read()) != known {
                let _ = kill_process(getpid(), Signal::HUP);
            }
        }
    });
}
