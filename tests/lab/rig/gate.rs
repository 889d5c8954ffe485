//! nodegate on a worker: part `nodegateN`, with its files in the directory `nN`.

use serde_json::Value;

use super::common::{DIR, ROOT, Ran, entry};
use super::{Lab, Reply, Signal, Usage, stays, until};

const UNIT_CAPABILITIES: &str = "-all,+net_admin,+net_raw,+net_bind_service";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum User {
    /// As under the shipped unit: not root, three capabilities, and a read-only `/proc/sys`.
    Unit,
    Root,
    /// No privilege at all.
    Nobody,
}

#[derive(Clone, Copy)]
pub struct Gate<'a> {
    lab: &'a Lab,
    worker: u8,
    user: User,
}

impl Lab {
    /// Starts nodegate on a worker as its unit would, and waits until it runs.
    pub fn nodegate(&self, worker: u8, config: &str) -> Gate<'_> {
        self.gate(worker).configure(config).start()
    }

    /// A worker's nodegate, running or not: `lab.gate(1).user(User::Root).configure("").start()`.
    pub fn gate(&self, worker: u8) -> Gate<'_> {
        Gate { lab: self, worker, user: User::Unit }
    }
}

impl Gate<'_> {
    pub fn user(self, user: User) -> Self {
        Self { user, ..self }
    }

    /// Writes the config: the given text, after the paths of this worker's state and control socket.
    pub fn configure(self, config: &str) -> Self {
        let ns = self.ns();
        let paths = format!("state_dir = '{DIR}/{ns}/state'\ncontrol_socket = '{DIR}/{ns}/run/control.sock'");
        self.lab.write(&format!("{ns}/nodegate.toml"), &format!("{paths}\n{config}\n"));
        self.lab
            .sh(ROOT, &format!("chmod -R a+rX {ns}/nodegate.toml; install -d -o 65534 -g 65534 {ns}/{{state,run}}"));
        self
    }

    /// Gives later starts and commands a new boot id, and empties the runtime directory as a boot does.
    pub fn new_boot(self) -> Self {
        self.lab.sh(
            ROOT,
            &format!("mkdir -p {0}; cat /proc/sys/kernel/random/uuid >{0}/boot_id; rm -rf {0}/run/*", self.ns()),
        );
        self
    }

    /// Removes the stored state, so that the next start is the first on this node.
    pub fn wipe(self) -> Self {
        self.lab.sh(ROOT, &format!("rm -rf {}/{{state,run}}/*", self.ns()));
        self
    }

    /// Starts the daemon and waits until it has opened its control socket.
    pub fn start(self) -> Self {
        self.launch();
        until("nodegate runs", || {
            assert!(self.lab.running(&self.part()), "nodegate exited");
            std::os::unix::net::UnixStream::connect(self.lab.outside(&format!("{}/run/control.sock", self.ns())))
                .is_ok()
        });
        self
    }

    /// Starts the daemon without waiting.
    pub fn launch(self) {
        self.lab.define(&self.part(), &self.ns(), &self.script(self.user, "run"));
        self.lab.start(&self.part());
    }

    /// SIGTERM, and waits for the exit.
    pub fn stop(self) -> Self {
        self.lab.end(&self.part(), Signal::TERM);
        self
    }

    pub fn kill(self) -> Self {
        self.lab.stop(&self.part());
        self
    }

    pub fn reload(self, config: &str) {
        self.configure(config).signal(Signal::HUP);
    }

    pub fn signal(self, signal: Signal) {
        self.lab.signal(&self.part(), signal);
    }

    pub fn usage(self) -> Usage {
        self.lab.usage(&self.part())
    }

    pub fn log(self) -> String {
        self.lab.log(&self.part())
    }

    /// Asks the check port from the load balancer's address.
    pub fn get(self, path: &str) -> Reply {
        self.lab.get("lb", &format!("10.80.0.1{}:10270{path}", self.worker))
    }

    /// The status code of `/healthz`.
    pub fn code(self) -> u16 {
        self.get("/healthz").code
    }

    /// Waits until `/healthz` gives this code.
    #[track_caller]
    pub fn becomes(self, code: u16) -> Self {
        until(&format!("/healthz says {code}"), || self.code() == code);
        self
    }

    #[track_caller]
    pub fn stays(self, code: u16, seconds: u64) -> Self {
        stays(&format!("/healthz says {code}"), seconds, || self.code() == code);
        self
    }

    /// Waits until the body of `/healthz` holds this text.
    #[track_caller]
    pub fn shows(self, text: &str) -> Self {
        until(&format!("/healthz shows {text:?}"), || self.get("/healthz").body.contains(text));
        self
    }

    pub fn metrics(self) -> Reply {
        self.lab.get(&self.ns(), "127.0.0.1:10271/metrics")
    }

    /// Runs a subcommand as root on the worker. The shell splits `arguments`.
    pub fn cli(self, arguments: &str) -> Ran {
        self.lab.try_sh(&self.ns(), &self.script(User::Root, arguments))
    }

    #[track_caller]
    pub fn status(self) -> Value {
        self.cli("status --json").json()
    }

    /// One entry of the status's `checks`, or null.
    #[track_caller]
    pub fn check(self, name: &str) -> Value {
        entry(&self.status()["checks"], "name", name)
    }

    pub fn print_status(self) {
        if self.lab.running(&self.part()) {
            self.signal(Signal::CONT);
            let command = format!("timeout 5 nodegate --config {}/nodegate.toml status", self.ns());
            let screen = self.lab.try_sh(&self.ns(), &command).text();
            eprintln!("--- status of {}\n{screen}{}", self.part(), self.get("/healthz").body);
        }
    }

    /// `ip netns exec` gives each command a mount namespace of its own, so these mounts affect no other.
    fn script(self, user: User, arguments: &str) -> String {
        let ns = self.ns();
        let drop_to = |capabilities| {
            format!(
                "setpriv --reuid 65534 --regid 65534 --clear-groups --no-new-privs \
                 --bounding-set {capabilities} --inh-caps {capabilities} --ambient-caps {capabilities}"
            )
        };
        let (protect, wrapper) = match user {
            User::Unit => ("mount --bind -o ro /proc/sys /proc/sys", drop_to(UNIT_CAPABILITIES)),
            User::Nobody => ("", drop_to("-all")),
            User::Root => ("", String::new()),
        };
        format!(
            "{protect}
             [[ ! -e {ns}/boot_id ]] || mount --bind {ns}/boot_id /proc/sys/kernel/random/boot_id
             exec {wrapper} {DIR}/bin/nodegate --config {DIR}/{ns}/nodegate.toml {arguments}"
        )
    }

    fn ns(self) -> String {
        format!("n{}", self.worker)
    }

    fn part(self) -> String {
        format!("nodegate{}", self.worker)
    }
}
