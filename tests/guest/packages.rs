//! The .deb and the system extension, around the binary under test. `release.rs` tries the real release.

use crate::cloud_init::assert_installed;
use crate::rig::{Checker, Guest, Image, NODEGATE, Shell, programs, quote, source};

#[path = "../../examples/manual.rs"]
#[expect(dead_code, reason = "its main")]
mod manual;

/// Puts packages of these versions in the image's /packages.
pub fn assemble(image: &Image, versions: &[&str]) {
    manual::write(&image.site.outside("manual")).unwrap();
    image.site.sh(&format!("strip -o nodegate {}; mkdir root/packages", quote(NODEGATE)));
    let script = quote(source("packaging/assemble"));
    for version in versions {
        image
            .site
            .sh(&format!("VERSION={version} DPKG_DEB_COMPRESSOR_LEVEL=0 {script} amd64 nodegate manual root/packages"));
    }
}

pub fn assert_purges_cleanly(guest: &Guest) {
    guest.sh("dpkg --purge nodegate");
    assert_eq!(guest.get(10270, "/livez").code, 0);
    assert_eq!(guest.sh("find /etc /run /usr /var/lib -name '*nodegate*'; ip link | grep nodegate || :"), "");
}

/// As Flatcar does at boot.
pub fn merge_extension(guest: &Guest) {
    guest.sh("systemd-sysext refresh; systemctl daemon-reload");
    guest.sh("systemctl restart --no-block multi-user.target");
}

#[test]
fn the_deb_installs_upgrades_without_a_gap_and_purges() {
    let Some(image) = programs(&["dpkg-deb", "mksquashfs"]).and_then(|()| Image::container()) else { return };
    assemble(image.with_web_server().without_polkit(), &["1.0.0", "1.0.1"]);
    let guest = image.boot();

    guest.sh("dpkg -i /packages/nodegate_1.0.0_amd64.deb; systemctl is-enabled nodegate");
    guest.sh("test -e /usr/share/man/man1/nodegate-drain.1.gz; grep -q undrain /usr/share/bash-completion/*/nodegate");
    guest.sh("echo 'ports = [80]' >>/etc/nodegate/nodegate.toml; systemctl reload nodegate");
    assert_installed(&guest);

    let (checker, old) = (Checker::flat_out(&guest), guest.unit_property("MainPID"));
    guest.sh("echo 'prots = [1]' >/etc/nodegate/conf.d/typo.toml");
    let upgrade = guest.try_sh("dpkg -i /packages/nodegate_1.0.1_amd64.deb; rm /etc/nodegate/conf.d/typo.toml");
    assert!(upgrade.ok() && upgrade.stderr.contains("typo.toml:1"), "{upgrade:?}");
    assert_eq!(guest.unit_property("MainPID"), old);

    guest.sh("dpkg -i /packages/nodegate_1.0.1_amd64.deb; grep '^ports' /etc/nodegate/nodegate.toml");
    checker.await_more(100);
    checker.assert_only_200();
    assert_ne!(guest.unit_property("MainPID"), old);

    guest.sh("dpkg --remove nodegate; test -e /etc/nodegate/nodegate.toml; ! systemctl is-active nodegate");
    guest.sh("dpkg -i /packages/nodegate_1.0.1_amd64.deb");
    guest.await_health(200, "ready");

    // An upgrade respects the administrator's decision.
    guest.sh("systemctl disable --now nodegate; dpkg -i /packages/nodegate_1.0.1_amd64.deb");
    assert_eq!([guest.unit_property("UnitFileState"), guest.unit_property("ActiveState")], ["disabled", "inactive"]);
    guest.sh("systemctl enable --now nodegate");
    assert_purges_cleanly(&guest);
}

#[test]
fn the_system_extension_merges_and_starts() {
    let Some(image) = programs(&["dpkg-deb", "unsquashfs"]).and_then(|()| Image::container()) else { return };
    assemble(image.with_web_server().write("/etc/nodegate/nodegate.toml", "ports = [80]\n"), &["1.0.0"]);
    // A container has no loop devices, so it gets the image's contents as a directory.
    image.site.sh("unsquashfs -q -d root/packages/nodegate root/packages/*.raw");
    assert_eq!(image.sh("ls /packages/nodegate; test ! -e /packages/nodegate/usr/sbin"), "usr");
    image.without_polkit();
    let guest = image.boot();
    guest.sh("mkdir -p /var/lib/extensions; mv /packages/nodegate /var/lib/extensions");
    merge_extension(&guest);
    assert_installed(&guest);
    let report = guest.json("doctor").to_string();
    assert!(!report.contains("systemctl enable nodegate"), "it needs no enabling: {report}");
}
