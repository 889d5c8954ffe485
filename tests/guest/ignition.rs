//! The generated config, applied by real Ignition to a tree that is then booted.

use crate::cloud_init::{assert_installed, publish, right_checksum};
use crate::rig::{Image, Ran, Shell, cache, quote};

fn apply(image: &Image, checksum: &str) -> Ran {
    let config = publish(image, &format!("ignition --port 80 {checksum}"));
    image.site.write("config.ign", &config);
    // Debian's Ignition insists on relabelling for SELinux, which the guest does not have.
    image.write("/etc/selinux/config", "SELINUXTYPE=none\n");
    image.site.try_sh(&format!(
        "mkdir stubs; ln -s /bin/true stubs/setfiles
         ignition=$(find {} -type f -name ignition)
         for stage in fetch-offline fetch files; do
           PATH=$PWD/stubs:$PATH IGNITION_CONFIG_FILE=config.ign \
             $ignition -platform file -stage $stage -root $PWD/root -log-to-stdout
         done",
        quote(cache().join("ignition/usr/lib"))
    ))
}

#[test]
fn the_tree_boots_to_a_running_service() {
    let Some(image) = Image::container() else { return };
    let applied = apply(image.with_web_server(), &right_checksum());
    assert!(applied.ok(), "{applied:?}");
    assert_eq!(image.site.sh("find upper -path 'upper/usr/*'"), "");
    // What systemd does on a first boot, for our units alone.
    image.sh("echo 'disable *' >/etc/systemd/system-preset/99-rest.preset; systemctl preset nodegate nodegate-user");
    // As on Flatcar, /usr is not newer than /etc, so systemd-sysusers.service does nothing.
    image.sh("systemctl mask systemd-sysusers");
    image.without_polkit();
    assert_installed(&image.boot());
}

#[test]
fn a_wrong_checksum_installs_no_binary() {
    let Some(image) = Image::container() else { return };
    let applied = apply(&image, &format!("--sha256 {}", "0".repeat(64)));
    assert!(!applied.ok() && applied.stdout.contains("hash verification failed"), "{applied:?}");
    image.sh("test ! -e /opt/bin/nodegate; test ! -e /etc/systemd/system/nodegate.service");
}
