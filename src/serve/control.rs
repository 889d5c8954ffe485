//! The control socket: one line of JSON each way. Only root and the service's user can open it.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

const MAX_REQUEST: u64 = 16 * 1024;
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// `full` adds what takes time: every port, and what changed since the last good state.
    Status {
        full: bool,
    },
    /// Runs every check and probe again, and then answers as a full `Status` does.
    Refresh,
    /// The boots and the events.
    History,
    Drain {
        reason: Option<String>,
        duration: Option<Duration>,
        until_reboot: bool,
    },
    Undrain,
    Mute {
        check: String,
        duration: Option<Duration>,
    },
    Forget {
        check: String,
    },
}

/// What a command did.
#[derive(Debug, Serialize, Deserialize)]
pub struct Done {
    pub message: String,
    /// It has taken effect, but will not outlive this boot.
    pub not_stored: Option<String>,
}

/// A reply that is ready to send.
pub fn reply<T: Serialize>(result: Result<T, String>) -> Vec<u8> {
    serde_json::to_vec(&result).unwrap_or_default()
}

pub struct Server {
    listener: UnixListener,
    path: PathBuf,
    _lock: File,
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Server {
    pub fn bind(path: &Path) -> Result<Self> {
        let attempt = || {
            crate::config::prepare_dir(path.parent().unwrap_or(path))?;
            let lock = crate::config::create_file(&path.with_added_extension("lock"))?;
            if lock.try_lock().is_err() {
                bail!("another nodegate is using it");
            }
            if fs::symlink_metadata(path).is_ok_and(|stale| stale.file_type().is_socket()) {
                fs::remove_file(path)?;
            }
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, Permissions::from_mode(0o600))?;
            Ok(Self { listener, path: path.into(), _lock: lock })
        };
        attempt().with_context(|| format!("cannot open the control socket {}", path.display()))
    }

    pub async fn serve(&self, handle: impl AsyncFn(Request) -> Vec<u8> + 'static) {
        let handle = Rc::new(handle);
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    drop(tokio::task::spawn_local(tokio::time::timeout(PATIENCE, converse(stream, handle.clone()))))
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }
}

async fn converse(mut stream: UnixStream, handle: Rc<impl AsyncFn(Request) -> Vec<u8>>) -> io::Result<()> {
    let mut line = Vec::new();
    BufReader::new((&mut stream).take(MAX_REQUEST)).read_until(b'\n', &mut line).await?;
    let answer = match serde_json::from_slice(&line) {
        Ok(request) => handle(request).await,
        Err(error) => reply::<()>(Err(format!("the daemon does not understand the request: {error}"))),
    };
    stream.write_all(&answer).await
}

/// No daemon listens on the socket.
#[derive(Debug, thiserror::Error)]
#[error(
    "nodegate is not running: nothing listens on {0}. If it runs with --config or as another user, do the same here"
)]
pub struct NotRunning(PathBuf);

#[derive(Debug, thiserror::Error)]
#[error("cannot open {0}: only root and nodegate's user may; try sudo")]
pub struct NotAllowed(PathBuf);

pub fn ask<T: DeserializeOwned>(socket: &Path, request: &Request, patience: Duration) -> Result<T> {
    let mut stream = std::os::unix::net::UnixStream::connect(socket).map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => NotRunning(socket.into()).into(),
        ErrorKind::PermissionDenied => NotAllowed(socket.into()).into(),
        _ => anyhow!("cannot open {}: {error}", socket.display()),
    })?;
    let mut answer = Vec::new();
    let mut talk = || {
        stream.set_read_timeout(Some(patience))?;
        stream.write_all(&[serde_json::to_vec(request)?, b"\n".to_vec()].concat())?;
        stream.read_to_end(&mut answer)
    };
    match talk() {
        Ok(1..) => {}
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("nodegate does not answer on {}", socket.display())
        }
        _ => bail!("nodegate stopped before it answered on {}", socket.display()),
    }
    let result: Result<T, String> = serde_json::from_slice(&answer)
        .context("cannot read the daemon's answer; restart it if it is of another version")?;
    result.map_err(|message| anyhow!(message))
}
