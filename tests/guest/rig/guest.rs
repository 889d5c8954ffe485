//! A booted image.

use super::image::Image;
use super::{NODE, agent};
use crate::common::{PATIENCE, Ran, Shell, Site, eventually, quote};
use serde_json::Value;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

pub struct Guest {
    /// Outside the guest, on its link.
    pub site: Site,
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

fn start_container(site: Site) -> Guest {
    let hierarchy = site.sh("findmnt -nft cgroup2 -o TARGET");
    let cgroup = PathBuf::from(&hierarchy).join(site.dir().file_name().unwrap());
    std::fs::create_dir(&cgroup).unwrap();
    let name = cgroup.file_name().unwrap().display();
    // A reboot ends systemd-nspawn with status 133.
    site.spawn(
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

fn start_machine(site: Site) -> Guest {
    site.sh("mke2fs -q -t ext4 -d root disk 4G; ip tuntap add tap0 mode tap; ip link set tap0 master br0 up");
    site.spawn(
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
        let mut monitor = UnixStream::connect(self.site.dir().join("monitor")).unwrap();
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

    /// A GET from outside: the status, 0 if there was no answer, and the body.
    pub fn get(&self, port: u16, path: &str) -> (u16, String) {
        let answer = self.site.try_sh(&format!("curl -sm 5 -w '%{{http_code}}' http://{NODE}:{port}{path}")).stdout;
        let (body, status) = answer.split_at(answer.len() - 3);
        (status.parse().unwrap(), body.to_owned())
    }

    /// Waits until the load balancer would see `status`, with `text` in the body.
    #[track_caller]
    pub fn await_health(&self, status: u16, text: &str) -> String {
        eventually(self.patience(), &format!("{status} with {text:?}"), || match self.get(10270, "/healthz") {
            (seen, body) if seen == status && body.contains(text) => Ok(body),
            other => Err(format!("{other:?}")),
        })
    }

    /// The value of one series, such as `nodegate_ready`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let metrics = self.sh("curl -fs localhost:10271/metrics");
        let value = metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {series} in\n{metrics}")).parse().unwrap()
    }

    /// A property of nodegate's unit, such as `MainPID`.
    pub fn unit_property(&self, name: &str) -> String {
        self.sh(&format!("systemctl show nodegate --value -p {name}"))
    }

    /// What `nodegate ARGUMENTS --json` prints, whatever its exit status.
    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        let ran = self.try_sh(&format!("nodegate {arguments} --json"));
        serde_json::from_str(&ran.stdout).unwrap_or_else(|error| panic!("{error}: {ran:?}"))
    }
}

impl Shell for Guest {
    fn try_sh(&self, script: &str) -> Ran {
        let script = format!("export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/opt/bin HOME=/root\n{script}");
        match self.kind {
            Kind::Container { .. } => {
                // A shell forks in nsenter's place. A shutdown stops every process for a moment, and nsenter would
                // stop with its child, for good, and leave a zombie that keeps the container from ending.
                let enter = "init=$(pgrep -xo systemd); nsenter --no-fork -at $init sh -c '\"$@\"; exit' -";
                self.site.try_sh(&format!("{enter} sh -ec {}", quote(&script)))
            }
            Kind::Machine => agent::run(&self.site.dir().join("agent"), &script).unwrap_or_else(|error| Ran {
                ok: false,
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
            let console = self.site.log("console");
            let tail = &console[console.floor_char_boundary(console.len().saturating_sub(1500))..];
            eprintln!("--- console\n{tail}\n--- guest\n{}\n{}", seen.stdout, seen.stderr);
        }
        self.site.stop();
        if let Kind::Container { cgroup } = &self.kind {
            let _ = Command::new("find").arg(cgroup).args(["-type", "d", "-delete"]).status();
        }
    }
}
