//! Private network, mount and process namespaces. Nothing in them reaches this machine's network or outlives the test.

use super::needs::{need, programs, search_path};
use super::shell::{Ran, Shell};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use tempfile::TempDir;

pub struct Site {
    /// Its child is the namespace's init, which ends everything when its input closes.
    holder: Child,
    dir: TempDir,
}

impl Site {
    pub fn new() -> Option<Self> {
        need(rustix::process::geteuid().is_root(), "root")?;
        programs(&["unshare", "nsenter", "ip", "curl", "busybox"])?;
        let dir = tempfile::Builder::new().prefix("nodegate-guest-").tempdir().unwrap();
        let mut holder = Command::new("unshare")
            .args(["--net", "--mount", "--pid", "--kill-child", "--mount-proc", "sh", "-c", "echo; read -r _"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let started = BufReader::new(holder.stdout.take().unwrap()).read_line(&mut String::new()).unwrap() > 0;
        let site = Self { holder, dir };
        need(started, "permission to create namespaces")?;
        site.sh("mount -t tmpfs run /run; ip link set lo up");
        Some(site)
    }

    /// Scratch space, and the working directory of the site's commands.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Starts `script` in the background, logging to `NAME.log`.
    pub fn spawn(&self, name: &str, script: &str) {
        self.sh(&format!("({script}\n) </dev/null >{name}.log 2>&1 &"));
    }

    pub fn log(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.dir().join(format!("{name}.log"))).unwrap_or_default()).into()
    }

    /// A real kube-apiserver on port 6443, for an etcd on localhost. It knows the token `test`.
    pub fn start_api_server(&self, flags: &str) {
        self.sh("openssl ecparam -genkey -name prime256v1 -noout -out accounts.key
             echo test,test,test,system:masters >tokens");
        self.spawn(
            "apiserver",
            &format!(
                "kube-apiserver {flags} --etcd-servers http://localhost:2379 --cert-dir pki --token-auth-file tokens \
                 --service-cluster-ip-range 10.96.0.0/16 --service-account-issuer test \
                 --service-account-key-file accounts.key --service-account-signing-key-file accounts.key"
            ),
        );
    }

    /// Ends every process of the site.
    pub fn stop(&mut self) {
        drop(self.holder.stdin.take());
        let _ = self.holder.wait();
    }
}

impl Shell for Site {
    fn try_sh(&self, script: &str) -> Ran {
        let holder = self.holder.id();
        Ran::of(
            Command::new("nsenter")
                .args([&format!("--target={holder}"), "--net", "--mount"])
                .arg(format!("--pid=/proc/{holder}/ns/pid_for_children"))
                .args(["env", "-C"])
                .arg(self.dir())
                .args(["sh", "-ec", script])
                .env_clear()
                .env("PATH", search_path())
                .env("HOME", self.dir()),
        )
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.stop();
    }
}
