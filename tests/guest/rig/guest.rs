//! A booted image.

use super::image::Image;
use super::{NODE, agent};
use crate::common::{PATIENCE, ROOT, Ran, Reply, Sandbox, Shell, eventually, metric, quote};
use serde_json::Value;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

pub struct Guest {
    /// Outside the guest, on its link.
    pub site: Sandbox,
    /// Dropped after the site, because a cgroup can only be removed once its processes have ended.
    kind: Kind,
}

enum Kind {
    Container { cgroup: PathBuf },
    Machine,
}

impl Image {
    /// Returns once systemd has finished starting.
    pub fn boot(self) -> Guest {
        let guest = if self.emulated { start_machine(self.site) } else { start_container(self.site) };
        guest.await_boot_after("none");
        guest
    }
}

fn start_container(site: Sandbox) -> Guest {
    let hierarchy = site.sh("findmnt -nft cgroup2 -o TARGET");
    let name = format!("nodegate-guest-{:x}", fastrand::u64(..));
    let cgroup = PathBuf::from(&hierarchy).join(&name);
    std::fs::create_dir(&cgroup).unwrap();
    // A reboot ends systemd-nspawn with status 133.
    site.spawn_script(
        "console",
        &format!(
            "mount --bind {hierarchy} /sys/fs/cgroup
             echo 0 >/sys/fs/cgroup/{name}/cgroup.procs
             until systemd-nspawn --boot --directory=root --machine=n1 --network-bridge=br0 --register=no --keep-unit \
                 --resolv-conf=off --link-journal=no --console=read-only
             do [ $? = 133 ]; done"
        ),
    );
    Guest { site, kind: Kind::Container { cgroup } }
}

fn start_machine(site: Sandbox) -> Guest {
    site.sh("mke2fs -q -t ext4 -d root disk 4G; ip tuntap add tap0 mode tap; ip link set tap0 master br0 up");
    site.spawn_script(
        "console",
        "qemu-system-x86_64 -accel tcg -m 2G -nodefaults -display none -serial stdio \
         -kernel root/boot/vmlinuz-* -initrd root/boot/initrd.img-* \
         -append 'root=/dev/vda rw console=ttyS0 net.ifnames=0 mitigations=off systemd.default_timeout_start_sec=600' \
         -drive file=disk,format=raw,if=virtio,cache=unsafe -device virtio-rng \
         -netdev tap,id=uplink,ifname=tap0,script=no,downscript=no -device virtio-net,netdev=uplink,romfile= \
         -chardev socket,id=agent,path=agent,server=on,wait=off -device virtio-serial \
         -device virtserialport,chardev=agent,name=org.qemu.guest_agent.0 -monitor unix:monitor,server=on,wait=off",
    );
    Guest { site, kind: Kind::Machine }
}

impl Guest {
    pub fn reboot(&self) {
        self.across_reboot(|| drop(self.try_sh("systemctl reboot")));
    }

    /// Resets the machine: whatever the guest had not yet written to its disk is lost.
    pub fn cut_power(&self) {
        let mut monitor = UnixStream::connect(self.site.outside("monitor")).unwrap();
        self.across_reboot(|| monitor.write_all(b"system_reset\n").unwrap());
    }

    /// Runs `trigger`, and waits for the next boot to finish.
    pub fn across_reboot(&self, trigger: impl FnOnce()) {
        let before = self.sh(BOOT_ID);
        trigger();
        self.await_boot_after(&before);
    }

    fn await_boot_after(&self, boot_id: &str) {
        self.until(&format!("[ $({BOOT_ID}) != {boot_id} ]; systemctl is-system-running | grep -E 'running|degraded'"));
    }

    /// A GET from outside.
    pub fn get(&self, port: u16, path: &str) -> Reply {
        self.site.get(ROOT, &format!("{NODE}:{port}{path}"))
    }

    /// Waits until the load balancer would see `status`, with `text` in the body.
    #[track_caller]
    pub fn await_health(&self, status: u16, text: &str) -> String {
        eventually(self.patience(), &format!("{status} with {text:?}"), || match self.get(10270, "/healthz") {
            Reply { code, body } if code == status && body.contains(text) => Ok(body),
            other => Err(format!("{other:?}")),
        })
    }

    /// The value of one series, such as `nodegate_ready`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let metrics = self.sh("curl -fs localhost:10271/metrics");
        metric(&metrics, series).unwrap_or_else(|| panic!("no {series} in\n{metrics}"))
    }

    /// A property of nodegate's unit, such as `MainPID`.
    pub fn unit_property(&self, name: &str) -> String {
        self.sh(&format!("systemctl show nodegate --value -p {name}"))
    }

    /// What `nodegate ARGUMENTS --json` prints, whatever its exit status.
    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        self.try_sh(&format!("nodegate {arguments} --json")).json()
    }
}

impl Shell for Guest {
    fn try_sh(&self, script: &str) -> Ran {
        let script =
            format!("export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/opt/bin HOME=/root; unset KUBECONFIG\n{script}");
        match self.kind {
            Kind::Container { .. } => {
                // A shell forks in nsenter's place. A shutdown stops every process for a moment, and nsenter would
                // stop with its child, for good, and leave a zombie that keeps the container from ending.
                let enter = "init=$(pgrep -xo systemd); nsenter --no-fork -at $init sh -c '\"$@\"; exit' -";
                self.site.try_sh(&format!("{enter} sh -ec {}", quote(&script)))
            }
            Kind::Machine => agent::run(&self.site.outside("agent"), &script).unwrap_or_else(|error| Ran {
                code: -1,
                stdout: String::new(),
                stderr: format!("guest agent: {error}"),
            }),
        }
    }

    fn patience(&self) -> Duration {
        match self.kind {
            Kind::Container { .. } => PATIENCE,
            Kind::Machine => PATIENCE * 8,
        }
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let seen = self.try_sh(
                "systemctl --failed; journalctl -n 60 -u nodegate; tail -n 40 /var/log/pods/*/*/* || nodegate status",
            );
            eprintln!("--- guest\n{}", seen.text());
        }
    }
}

impl Drop for Kind {
    fn drop(&mut self) {
        if let Self::Container { cgroup } = self {
            let _ = Command::new("find").arg(cgroup).args(["-type", "d", "-delete"]).status();
        }
    }
}
