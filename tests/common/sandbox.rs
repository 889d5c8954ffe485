//! Commands and long-running parts inside private PID, mount and network namespaces.
//!
//! The sandbox's first process reads a pipe from the test. However the test ends, the pipe closes, that process exits,
//! and the kernel takes every other process, mount and named network namespace with it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use rustix::process::{Pid, Signal};

use super::{Ran, Shell, need, programs, search_path, until};

/// The working directory of every command, in memory. Only the sandbox sees it under this name.
pub const DIR: &str = "/run/lab";
/// The sandbox's own network namespace. Mounts made from here are seen by later commands in all the others.
pub const ROOT: &str = "";

pub struct Sandbox {
    holder: Child,
    parts: Mutex<BTreeMap<String, Part>>,
}

struct Part {
    ns: String,
    script: String,
    process: Option<Child>,
}

impl Sandbox {
    /// `None` means that this machine cannot make one, and that the test has been skipped.
    pub fn new() -> Option<Self> {
        need(rustix::process::geteuid().is_root(), "root, which tests/run gets through sudo")?;
        programs(&["bash", "unshare", "nsenter", "ip", "curl"])?;
        let init =
            format!("mount -t tmpfs -o mode=755 lab /run; mkdir -p {DIR}/bin; ip link set lo up; echo; cat; exit");
        let mut holder = Command::new("unshare")
            .args(["--net", "--pid", "--mount-proc", "--kill-child", "sh", "-ec", &init])
            .env("PATH", search_path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("start unshare");
        let started = holder.stdout.as_mut().unwrap().read_exact(&mut [0]).is_ok();
        let sandbox = Self { holder, parts: Mutex::default() };
        need(started, "permission to create namespaces").map(|()| sandbox)
    }

    /// Runs a Bash script in `ROOT`, or in a network namespace that `ip netns add` has made here.
    pub fn try_sh_in(&self, ns: &str, script: &str) -> Ran {
        self.launch(ns, script, Stdio::piped(), Stdio::piped()).wait_with_output().unwrap().into()
    }

    /// Runs `work` in a network namespace. Sockets that it returns stay there.
    pub fn within<T: Send>(&self, ns: &str, work: impl FnOnce() -> T + Send) -> T {
        let namespace = if ns == ROOT { "ns/net".into() } else { format!("root/run/netns/{ns}") };
        on_thread_in(self.proc().join(namespace), work)
    }

    /// Starts one command line as a named part, logging to `NAME.log`.
    pub fn spawn(&self, name: &str, ns: &str, command: &str) {
        self.define(name, ns, &format!("exec {command}"));
        self.start(name);
    }

    /// Starts a whole script as a part, in `ROOT`.
    pub fn spawn_script(&self, name: &str, script: &str) {
        self.define(name, ROOT, script);
        self.start(name);
    }

    /// Starts `program` as part `nodegate` in `ROOT`, with its files in the working directory, and waits until it runs.
    pub fn start_nodegate(&self, program: &str, config: &str) {
        let config = format!("state_dir = '{DIR}/state'\ncontrol_socket = '{DIR}/control.sock'\n{config}");
        self.spawn("nodegate", ROOT, &format!("{program} run --config {}", self.write("nodegate.toml", &config)));
        self.until("curl -fs localhost:10271/metrics");
    }

    /// Says what `start` will run. The script should `exec` its last command, so that signals reach that.
    pub fn define(&self, name: &str, ns: &str, script: &str) {
        assert!(!self.running(name), "{name} is already running");
        self.parts().insert(name.into(), Part { ns: ns.into(), script: script.into(), process: None });
    }

    pub fn start(&self, name: &str) {
        assert!(!self.running(name), "{name} is already running");
        let log = File::options().create(true).append(true).open(self.outside(&format!("{name}.log"))).unwrap();
        let mut parts = self.parts();
        let part = parts.get_mut(name).unwrap_or_else(|| panic!("no part is named {name}"));
        part.process = Some(self.launch(&part.ns, &part.script, log.try_clone().unwrap().into(), log.into()));
    }

    /// Kills a part outright.
    pub fn stop(&self, name: &str) {
        self.end(name, Signal::KILL);
    }

    /// Signals a part and waits for it to exit.
    pub fn end(&self, name: &str, signal: Signal) {
        self.signal(name, signal);
        until(&format!("{name} exits"), || !self.running(name));
    }

    pub fn signal(&self, name: &str, signal: Signal) {
        rustix::process::kill_process(Pid::from_raw(self.pid(name) as i32).unwrap(), signal).unwrap();
    }

    pub fn running(&self, name: &str) -> bool {
        let mut parts = self.parts();
        let process = parts.get_mut(name).and_then(|part| part.process.as_mut());
        process.is_some_and(|process| process.try_wait().unwrap().is_none())
    }

    /// As the test process sees it, not as commands in the sandbox do.
    pub fn pid(&self, name: &str) -> u32 {
        assert!(self.running(name), "{name} is not running");
        self.parts()[name].process.as_ref().unwrap().id()
    }

    /// All that a part has printed, over all its starts.
    pub fn log(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.outside(&format!("{name}.log"))).unwrap_or_default()).into_owned()
    }

    /// Writes a file in the working directory, and returns its path for commands in the sandbox.
    pub fn write(&self, name: &str, content: &str) -> String {
        let path = self.outside(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
        format!("{DIR}/{name}")
    }

    /// The test process's path to a file in the working directory.
    pub fn outside(&self, name: &str) -> PathBuf {
        self.proc().join(format!("root{DIR}/{name}"))
    }

    pub fn holder_pid(&self) -> u32 {
        self.holder.id()
    }

    /// Runs a script with this sandbox's network, but the machine's view of processes.
    pub fn sh_from_outside(&self, script: &str) {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}/ns/net", self.proc().display())).args(["sh", "-ec", script]);
        Ran::of(command.env("PATH", search_path())).expect_ok(script);
    }

    fn launch(&self, ns: &str, script: &str, stdout: Stdio, stderr: Stdio) -> Child {
        let path = format!("{DIR}/bin:{}", search_path());
        let mut command = Command::new("nsenter");
        command.env_clear().env("PATH", path).env("HOME", DIR).env("KUBECONFIG", format!("{DIR}/kubeconfig"));
        // The target is looked up before the mount namespace changes, so its number is the machine's.
        command.args(["--mount", "--net", "--target", &self.holder.id().to_string()]);
        if ns != ROOT {
            command.args(["ip", "netns", "exec", ns]);
        }
        command.args(["bash", "--norc", "-ec", &format!("cd {DIR}; umask 022\n{script}")]);
        command.stdin(Stdio::null()).stdout(stdout).stderr(stderr);
        // `nsenter --pid` would put a process between us and the part.
        on_thread_in(self.proc().join("ns/pid_for_children"), || command.spawn().expect("start nsenter"))
    }

    fn proc(&self) -> PathBuf {
        format!("/proc/{}", self.holder.id()).into()
    }

    fn parts(&self) -> MutexGuard<'_, BTreeMap<String, Part>> {
        self.parts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn print_logs(&self) {
        for name in self.parts().keys() {
            let log = self.log(name);
            let lines: Vec<_> = log.lines().collect();
            let wanted = if name.starts_with("nodegate") || name == "console" { 60 } else { 5 };
            if !lines.is_empty() {
                eprintln!("--- log of {name}\n{}", lines[lines.len().saturating_sub(wanted)..].join("\n"));
            }
        }
    }
}

impl Shell for Sandbox {
    fn try_sh(&self, script: &str) -> Ran {
        self.try_sh_in(ROOT, script)
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if thread::panicking() {
            self.print_logs();
        }
        drop(self.holder.stdin.take());
        // The first process cannot finish dying until we have reaped our children in its namespace.
        for process in self.parts().values_mut().filter_map(|part| part.process.as_mut()) {
            let _ = process.wait();
        }
        let _ = self.holder.wait();
    }
}

fn on_thread_in<T: Send>(namespace: PathBuf, work: impl FnOnce() -> T + Send) -> T {
    let file = File::open(&namespace).unwrap_or_else(|error| panic!("{}: {error}", namespace.display()));
    let entered = || {
        rustix::thread::move_into_link_name_space(file.as_fd(), None).expect("enter the namespace");
        work()
    };
    thread::scope(|scope| scope.spawn(entered).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
