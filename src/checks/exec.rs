//! The `exec` check.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, waitpid};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::signal::unix::{SignalKind, signal};

use super::{Context, tcp};
use crate::health::Observation;
use crate::health::catalogue::checks::{COMMAND_FAILED, PROBE_ERROR, TIMEOUT};
use crate::text::printable;
use crate::time::human;
use crate::worker::Worker;

/// In evidence, this comes before what a command printed.
pub const COMMAND_OUTPUT: &str = ", and printed: ";
const KEPT_OUTPUT: u64 = 1024;
const MAX_OUTPUT: u64 = 1 << 20;
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin";

/// The commands that are running. Any other child outside our own session is something that one of them left behind.
type Running = HashSet<Pid>;

/// Starts and ends commands on one thread, because exec can block on a disk and a sweep must not race a start.
#[derive(Default)]
pub struct Launcher(OnceCell<Worker<Running>>);

impl Launcher {
    fn worker(&self) -> io::Result<&Worker<Running>> {
        if let Some(worker) = self.0.get() {
            return Ok(worker);
        }
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let worker = Worker::spawn("exec", Running::new())?;
        Ok(self.0.get_or_init(|| worker))
    }

    pub async fn sweep(&self) {
        if let Some(worker) = self.0.get() {
            worker.run(|_| sweep(&Running::new())).await;
        }
    }
}

/// Dropping it ends the command and all that it started.
struct Child {
    pid: Pid,
    worker: Worker<Running>,
}

impl Drop for Child {
    fn drop(&mut self) {
        let pid = self.pid;
        drop(self.worker.run(move |running| {
            // It has not been reaped, so the id is still its own.
            if running.remove(&pid) {
                let _ = kill_process_group(pid, Signal::KILL);
            }
            sweep(running);
        }));
    }
}

impl Child {
    async fn exit(&self) -> io::Result<ExitStatus> {
        use rustix::process::{WaitId, WaitIdOptions, waitid};
        let mut exits = signal(SignalKind::child())?;
        loop {
            let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            if let Some(end) = waitid(WaitId::Pid(self.pid), peek)? {
                let raw = end.exit_status().map(|code| code << 8).or(end.terminating_signal());
                return Ok(ExitStatus::from_raw(raw.unwrap_or(libc::SIGKILL)));
            }
            exits.recv().await;
        }
    }
}

fn session_of(process: &str) -> Option<String> {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    // After the name come the state, the parent, the group and the session.
    stat.rsplit_once(')')?.1.split_whitespace().nth(3).map(Into::into)
}

/// Each stray that dies hands its own children to us, so this goes on until there are none.
fn sweep(running: &Running) {
    // Commands get sessions of their own, and no process can join ours. A child in it, such as kubectl, is not theirs.
    let own_session = session_of("self");
    // A process stuck on a dead disk cannot be killed; the next sweep tries again.
    for _ in 0..200 {
        let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        let lists: Vec<String> =
            threads.filter_map(|it| std::fs::read_to_string(it.path().join("children")).ok()).collect();
        let children =
            lists.iter().flat_map(|list| list.split_whitespace()).filter_map(|id| Pid::from_raw(id.parse().ok()?));
        let strays: Vec<Pid> =
            children.filter(|pid| !running.contains(pid) && session_of(&pid.to_string()) != own_session).collect();
        if strays.is_empty() {
            return;
        }
        let lives = |pid: &&Pid| {
            kill_process(**pid, Signal::KILL).is_ok() && matches!(waitpid(Some(**pid), WaitOptions::NOHANG), Ok(None))
        };
        if strays.iter().filter(lives).count() > 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

async fn launch(argv: &[String], launcher: &Launcher) -> io::Result<(Child, Receiver)> {
    let (output, writer) = io::pipe()?;
    let output = Receiver::from_owned_fd(output.into())?;
    let mut command = Command::new(&argv[0]);
    // A bare environment: with NOTIFY_SOCKET, a command could speak to systemd in our name.
    command.args(&argv[1..]).env_clear().env("PATH", std::env::var_os("PATH").unwrap_or(PATH.into())).current_dir("/");
    command.stdin(Stdio::null()).stderr(writer.try_clone()?).stdout(writer);
    crate::kernel::process::confine(&mut command);
    let worker = launcher.worker()?.clone();
    let start = launcher.worker()?.run(move |running| {
        let pid = Pid::from_child(&command.spawn()?);
        running.insert(pid);
        Ok::<_, io::Error>(Child { pid, worker })
    });
    Ok((start.await?, output))
}

pub async fn observe(argv: &[String], timeout: Duration, context: &Context) -> Observation {
    // Arguments may be secrets, so only the program is named.
    let program = printable(&argv[0], 100);
    let mut kept = Vec::new();
    let run = async {
        let (child, mut output) = launch(argv, &context.launcher).await?;
        let read = async {
            (&mut output).take(KEPT_OUTPUT).read_to_end(&mut kept).await?;
            tokio::io::copy(&mut (&mut output).take(MAX_OUTPUT), &mut tokio::io::sink()).await
        };
        let exit = async move { child.exit().await };
        tokio::pin!(exit, read);
        tokio::select! {
            // Its end sweeps away whatever else holds the pipe, so the read ends too.
            status = &mut exit => {
                let _ = tokio::time::timeout(Duration::from_millis(250), read).await;
                status
            }
            length = &mut read => match length? {
                MAX_OUTPUT => Err(io::Error::other("it printed more than 1 MiB")),
                _ => exit.await,
            },
        }
    };
    let result = tokio::time::timeout(timeout, run).await;
    let first_line = String::from_utf8_lossy(&kept)
        .trim()
        .lines()
        .next()
        .map(|line| format!("{COMMAND_OUTPUT}{}", printable(line, 160)));
    match result {
        Ok(Ok(status)) if status.success() => Observation::pass(format!("{program} succeeds")),
        Ok(Ok(status)) => Observation::fail(
            COMMAND_FAILED,
            format!("{program} ended with {status}{}", first_line.unwrap_or_default()),
        ),
        Ok(Err(error)) if tcp::is_our_fault(&error) => Observation::unknown(PROBE_ERROR, format!("{program}: {error}")),
        Ok(Err(error)) => Observation::fail(COMMAND_FAILED, format!("{program}: {error}")),
        Err(_) => Observation::fail(TIMEOUT, format!("{program} was killed after {}", human(timeout))),
    }
}
