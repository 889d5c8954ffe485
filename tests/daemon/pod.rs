//! The daemon as the DaemonSet runs it: two pods side by side in an upgrade, and a ConfigMap that changes.

use std::fs;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};

use crate::rig::{Daemon, LISTENER, Ran, until};

struct Pod(Child);

fn in_pod(daemon: &Daemon, arguments: &[&str]) -> Command {
    let mut command = daemon.command(arguments);
    command.env("NODEGATE_IN_POD", "1");
    command
}

impl Pod {
    fn start(daemon: &Daemon) -> Self {
        let log = fs::File::options().create(true).append(true).open(daemon.path("log")).unwrap();
        Self(in_pod(daemon, &["run"]).stderr(log).spawn().unwrap())
    }

    fn first(daemon: &Daemon) -> Self {
        let pod = Self::start(daemon);
        until("the first pod runs", || daemon.path("run/handover.sock").exists());
        daemon.becomes(200);
        pod
    }

    /// Waits until this pod is the one that listens on the control socket.
    fn serves(&self, daemon: &Daemon) -> &Self {
        until("the pod has taken over", || {
            let stream = std::os::unix::net::UnixStream::connect(daemon.path("run/control.sock"));
            stream.is_ok_and(|it| rustix::net::sockopt::socket_peercred(it).unwrap().pid == Pid::from_child(&self.0))
        });
        daemon.becomes(200);
        self
    }

    fn delete(mut self) {
        kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn await_standbys(daemon: &Daemon, count: usize) {
    until("the old pod stands by", || daemon.log().matches("standing by").count() == count);
}

#[test]
fn upgrades_and_a_rollback_refuse_no_check_and_change_no_answer() {
    let daemon = Daemon::new(&format!("[[tcp_listener]]\nlisten = 'IP:{LISTENER}'"));
    let mut old = Pod::first(&daemon);
    std::thread::scope(|scope| {
        let rollout = scope.spawn(|| {
            for upgrade in 1..=3 {
                let new = Pod::start(&daemon);
                new.serves(&daemon);
                await_standbys(&daemon, upgrade);
                std::mem::replace(&mut old, new).delete();
            }
            let unwanted = Pod::start(&daemon);
            unwanted.serves(&daemon);
            unwanted.delete();
            old.serves(&daemon);
        });
        while !rollout.is_finished() {
            assert_eq!(daemon.code(), 200);
            daemon.connect(LISTENER).unwrap();
        }
    });
}

#[test]
fn the_old_pod_serves_again_if_the_new_one_crashes_and_goes_on_if_it_cannot_start() {
    let daemon = Daemon::new("");
    let old = Pod::first(&daemon);
    let new = Pod::start(&daemon);
    new.serves(&daemon);
    drop(new);
    old.serves(&daemon);

    daemon.configure("prots = [1]");
    let refused = Ran::of(&mut in_pod(&daemon, &["run"]));
    assert!(!refused.ok() && refused.stderr.contains("prots"), "{refused:?}");
    old.serves(&daemon);

    // With nobody else to answer, the last good config will do.
    old.delete();
    Pod::start(&daemon).serves(&daemon);
}

#[test]
fn a_changed_file_is_reloaded_without_a_signal() {
    let daemon = Daemon::new("");
    let _pod = Pod::first(&daemon);
    daemon.configure("aliases = ['/up']");
    until("the alias is served", || daemon.get("/up").code == 200);
}

#[test]
fn doctor_says_what_it_skips_in_a_pod() {
    let daemon = Daemon::new("");
    let _pod = Pod::first(&daemon);
    let text = Ran::of(&mut in_pod(&daemon, &["doctor"])).expect_ok("doctor");
    assert!(text.contains("in-pod") && !text.contains("reboot-risk"), "{text}");
}
