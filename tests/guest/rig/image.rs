//! A guest's root file system before its first boot: a throwaway layer over the cached Debian tree.

use super::{NODE, NODEGATE, OUTSIDE};
use crate::common::{Ran, Sandbox, Shell, cache, need, programs, quote, source};
use std::path::Path;

/// The root is mounted at `root` in the site's directory.
pub struct Image {
    pub site: Sandbox,
    pub(super) emulated: bool,
}

impl Image {
    /// For systemd-nspawn: boots in seconds, on this machine's kernel. The uplink is `host0`.
    pub fn container() -> Option<Self> {
        programs(&["systemd-nspawn"])?;
        Self::new(false)
    }

    /// For QEMU: takes a minute to boot, on its own kernel. The uplink is `eth0`. Mark such a test `#[ignore]`.
    pub fn machine() -> Option<Self> {
        programs(&["qemu-system-x86_64", "mke2fs"])?;
        Self::new(true)
    }

    fn new(emulated: bool) -> Option<Self> {
        need(cache().join("guest.contents").exists(), "the guest tree, which tests/run builds")?;
        programs(&["busybox"])?;
        let image = Self { site: Sandbox::new()?, emulated };
        image.site.sh(&format!(
            "mkdir root upper work
             mount -t overlay root -o lowerdir={},upperdir=upper,workdir=work root
             ip link add br0 address 02:00:00:00:00:01 type bridge
             ip address add {OUTSIDE}/24 dev br0
             ip link set br0 up",
            quote(cache().join("guest"))
        ));
        image.write(
            "/etc/systemd/network/20-uplink.network",
            &format!(
                "[Match]\nName=eth0 host0\n[Network]\nAddress={NODE}/24\nGateway={OUTSIDE}\nLinkLocalAddressing=no\n"
            ),
        );
        // NoCloud alone, so that cloud-init never looks for a metadata service.
        image.write(
            "/etc/cloud/cloud.cfg.d/99-test.cfg",
            "datasource_list: [NoCloud]\nnetwork: {config: disabled}\nresize_rootfs: false\nlocale: false\n\
             growpart: {mode: 'off'}\nusers: []\nssh_genkeytypes: []\n",
        );
        image.sh("echo n1 >/etc/hostname
             echo '127.0.0.1 localhost n1' >/etc/hosts
             : >/etc/resolv.conf
             tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
             touch /etc/cloud/cloud-init.disabled
             systemctl enable systemd-networkd
             systemctl disable containerd ipvsadm apt-daily.timer apt-daily-upgrade.timer");
        Some(image)
    }

    pub fn write(&self, path: &str, contents: &str) -> &Self {
        self.copy(self.site.write("staged", contents), path, "644")
    }

    pub fn copy(&self, from: impl AsRef<Path>, to: &str, mode: &str) -> &Self {
        self.site.sh(&format!("install -D -m {mode} {} root{}", quote(from.as_ref()), quote(to)));
        self
    }

    /// Adds the unit `web`, a web server on the host's port 80.
    pub fn with_web_server(&self) -> &Self {
        self.write("/srv/index.html", "ok").with_unit("web", "busybox httpd -f -h /srv")
    }

    /// As on Amazon Linux's minimal image.
    pub fn without_polkit(&self) -> &Self {
        self.sh("rm /lib/systemd/system/polkit.service /usr/share/dbus-1/system-services/*PolicyKit1*");
        self
    }

    /// Installs the binary under test with the shipped unit, user and drop-ins, and enables it.
    pub fn with_nodegate(&self, config: &str) -> &Self {
        self.copy(NODEGATE, "/usr/bin/nodegate", "755");
        for (file, path) in [
            ("nodegate.service", "/etc/systemd/system/nodegate.service"),
            ("nodegate-inhibit.socket", "/etc/systemd/system/nodegate-inhibit.socket"),
            ("nodegate-inhibit@.service", "/etc/systemd/system/nodegate-inhibit@.service"),
            ("nodegate.sysusers", "/etc/sysusers.d/nodegate.conf"),
            ("nodegate-logind.conf", "/etc/systemd/logind.conf.d/50-nodegate.conf"),
            ("10-nodegate.network", "/etc/systemd/network/10-nodegate.network"),
        ] {
            self.copy(source("systemd").join(file), path, "644");
        }
        self.write("/etc/nodegate/nodegate.toml", config);
        self.sh("systemd-sysusers; systemctl enable nodegate");
        self
    }
}

/// Runs in a chroot, where `systemctl enable` works.
impl Shell for Image {
    fn try_sh(&self, script: &str) -> Ran {
        self.site.try_sh(&format!(
            "unshare --mount --root=root --mount-proc env PATH=/usr/sbin:/usr/bin SYSTEMD_OFFLINE=1 sh -ec {}",
            quote(script)
        ))
    }
}
