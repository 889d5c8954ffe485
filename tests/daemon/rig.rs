//! A daemon with a loopback address and a directory of its own, and servers for it to check.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU64, Ordering};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub use crate::common::{NODEGATE, Ran, until};
use crate::common::{Reply, entry, memory_mib};

/// Below the ephemeral ports, and not the defaults, which a real nodegate on this machine would hold.
pub const CHECK: u16 = 20270;
pub const METRICS: u16 = 20271;
pub const LISTENER: u16 = 20272;
const PATIENCE: Duration = Duration::from_secs(30);

/// A server that does `behave` on each connection, after reading the request. Returns its address.
pub fn server(behave: impl Fn(&str, &mut TcpStream) + Send + Sync + 'static) -> SocketAddr {
    let (listener, behave) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(behave));
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let behave = behave.clone();
            std::thread::spawn(move || {
                let mut request = [0; 4096];
                let length = stream.read(&mut request).unwrap_or(0);
                behave(&String::from_utf8_lossy(&request[..length]), &mut stream);
            });
        }
    });
    address
}

pub fn respond(stream: &mut impl Write, status: u16, body: &str) {
    let _ = write!(stream, "HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{body}", body.len());
}

pub fn http_check(name: &str, url: &str, more: &str) -> String {
    format!("[checks.{name}]\nkind = 'http'\nurl = '{url}'\ninterval = '100ms'\n{more}\n")
}

pub struct Daemon {
    pub dir: tempfile::TempDir,
    pub ip: Ipv4Addr,
    /// The status that the upstream of the check `app` answers with.
    app_status: Arc<AtomicU16>,
    app: SocketAddr,
    child: Option<Child>,
    peak_kib: Arc<AtomicU64>,
}

impl Daemon {
    /// Configured, not started.
    pub fn new(config: &str) -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(2);
        let [_, _, high, low] = std::process::id().to_be_bytes();
        let ip = Ipv4Addr::new(127, high | 1, low, NEXT.fetch_add(1, Ordering::Relaxed));
        let app_status = Arc::new(AtomicU16::new(200));
        let status = app_status.clone();
        let app = server(move |_, stream| respond(stream, status.load(Ordering::Relaxed), ""));
        let daemon =
            Self { dir: tempfile::tempdir().unwrap(), ip, app_status, app, child: None, peak_kib: Arc::default() };
        daemon.configure(config);
        daemon
    }

    pub fn ready(config: &str) -> Self {
        let mut daemon = Self::new(config);
        daemon.start().becomes(200);
        daemon
    }

    /// `config` is a drop-in, in which IP stands for the daemon's address.
    pub fn configure(&self, config: &str) {
        let mut main = format!("listen = 'IP:{CHECK}'\nmetrics_listen = 'IP:{METRICS}'\nstate_dir = 'state'\n");
        main += "control_socket = 'run/control.sock'\noutside_probe = false\n";
        // What else runs on this machine must not matter.
        for name in ["ingress", "kubelet", "runtime", "service-proxy", "nodeports", "api-server", "dns", "host"] {
            main += &format!("[checks.{name}]\nrole = 'off'\n");
        }
        main += &http_check("app", &format!("http://{}/", self.app), "");
        fs::create_dir_all(self.path("conf.d")).unwrap();
        fs::write(self.path("nodegate.toml"), main.replace("IP", &self.ip.to_string())).unwrap();
        fs::write(self.path("conf.d/test.toml"), config.replace("IP", &self.ip.to_string())).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(NODEGATE);
        command.args(arguments).arg("--config").arg(self.path("nodegate.toml")).stdin(Stdio::null());
        command
    }

    pub fn start(&mut self) -> &mut Self {
        let log = fs::File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut command = self.command(&["run"]);
        self.start_as(command.stderr(log))
    }

    pub fn start_as(&mut self, command: &mut Command) -> &mut Self {
        self.child = Some(command.spawn().unwrap());
        watch_memory(self.pid(), self.peak_kib.clone());
        until("the control socket is open", || {
            std::os::unix::net::UnixStream::connect(self.path("run/control.sock")).is_ok()
        });
        self
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.child.as_ref().unwrap()), signal).unwrap();
    }

    pub fn end(&mut self, signal: Signal) -> &mut Self {
        self.signal(signal);
        let status = self.child.take().unwrap().wait().unwrap();
        assert!(status.success() || signal == Signal::KILL, "{status}");
        self
    }

    pub fn reload(&self, config: &str) {
        let reloads = || ["reloads", "failed_reloads"].map(|key| self.status()["counts"][key].clone());
        let before = reloads();
        self.configure(config);
        self.signal(Signal::HUP);
        until("the reload is done", || reloads() != before);
    }

    pub fn set_app(&self, status: u16) -> &Self {
        self.app_status.store(status, Ordering::Relaxed);
        self
    }

    pub fn connect(&self, port: u16) -> std::io::Result<TcpStream> {
        let stream = TcpStream::connect((self.ip, port))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(stream)
    }

    /// All that comes back until the connection closes.
    pub fn send(&self, port: u16, request: &[u8]) -> String {
        let (mut stream, mut answer) = (self.connect(port).unwrap(), String::new());
        stream.write_all(request).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        answer
    }

    pub fn get(&self, path: &str) -> Reply {
        Reply::over(self.connect(CHECK).unwrap(), path).unwrap()
    }

    pub fn code(&self) -> u16 {
        self.get("/healthz").code
    }

    pub fn becomes(&self, code: u16) -> &Self {
        until(&format!("/healthz says {code}"), || self.code() == code);
        self
    }

    pub fn shows(&self, line: &str) -> &Self {
        until(&format!("/healthz shows {line:?}"), || self.get("/healthz").body.contains(line));
        self
    }

    pub fn metrics(&self) -> Reply {
        Reply::over(self.connect(METRICS).unwrap(), "/metrics").unwrap()
    }

    pub fn cli(&self, arguments: &[&str]) -> Ran {
        let ran = Ran::of(&mut self.command(arguments));
        assert_ne!(ran.code, -1, "{arguments:?} was ended by a signal: {ran:?}");
        ran
    }

    pub fn json(&self, subcommand: &str) -> Value {
        self.cli(&[subcommand, "--json"]).json()
    }

    pub fn status(&self) -> Value {
        self.json("status")
    }

    pub fn check(&self, name: &str) -> Value {
        let check = entry(&self.status()["checks"], "name", name);
        assert!(!check.is_null(), "there is no check named {name}");
        check
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// Counts the heap and the stacks, because the program's own pages are far more in a debug build.
    pub fn assert_small(&self) {
        let peak = self.peak_kib.load(Ordering::Relaxed);
        assert!((1..10 * 1024).contains(&peak), "{peak} KiB, beside 6 MiB of code in a release build");
    }
}

/// Ends with the process.
fn watch_memory(pid: u32, peak_kib: Arc<AtomicU64>) {
    std::thread::spawn(move || {
        while let Some(mib) = memory_mib(pid, "RssAnon") {
            peak_kib.fetch_max((mib * 1024.0) as u64, Ordering::Relaxed);
            std::thread::sleep(Duration::from_millis(10));
        }
    });
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = (child.kill(), child.wait());
        }
        if std::thread::panicking() {
            eprintln!("--- the daemon's log\n{}", self.log());
        }
    }
}
