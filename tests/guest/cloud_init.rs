//! The generated user data, run by real cloud-init against a local web server.

use crate::rig::{Checker, Guest, Image, NODEGATE, OUTSIDE, Shell, documented, quote};

/// The cloud-config that a node would have anyway. Merging with another cloud-config would lose one of them.
const JOIN: &str = "#cloud-config\nwrite_files: [{path: /join-token, content: t}]\nruncmd: [touch /joined]\n";
/// A name that only survives if it stays text in the script, and curl does not expand it.
const FILE: &str = "it's$(false)[1-2]";

/// Serves the binary, and returns what `generate ARGUMENTS` prints for it.
pub fn publish(image: &Image, arguments: &str) -> String {
    image.site.sh(&format!("mkdir www; cp {} www/{}; busybox httpd -p 8000 -h www", quote(NODEGATE), quote(FILE)));
    generate(image, 8000, arguments)
}

fn generate(image: &Image, port: u16, arguments: &str) -> String {
    let url = quote(format!("http://{OUTSIDE}:{port}/{FILE}"));
    image.site.sh(&format!("{} generate {arguments} --url {url}", quote(NODEGATE))) + "\n"
}

pub fn right_checksum() -> String {
    format!("--binary {}", quote(NODEGATE))
}

fn multipart(parts: &[(&str, &str)]) -> String {
    let parts = parts.iter().map(|(kind, text)| format!("--part\nContent-Type: text/{kind}\n\n{text}\n"));
    format!(
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=part\n\n{}--part--\n",
        parts.collect::<String>()
    )
}

fn boot_with(image: Image, user_data: &str) -> Guest {
    image.write("/var/lib/cloud/seed/nocloud/meta-data", "instance-id: n1\n");
    image.write("/var/lib/cloud/seed/nocloud/user-data", user_data).sh("rm /etc/cloud/cloud-init.disabled");
    let guest = image.boot();
    guest.until("test -e /run/cloud-init/result.json");
    guest
}

#[track_caller]
fn assert_nothing_installed(guest: &Guest) {
    assert_eq!(guest.sh("find /etc /usr/local /var/lib -name '*nodegate*'; grep nodegate /etc/passwd || :"), "");
}

/// The installation works, and so do its drop-ins.
pub fn assert_installed(guest: &Guest) {
    guest.await_health(200, "[+]port/80 ok");
    assert_eq!(guest.sh(&format!("ps -o user= {}", guest.unit_property("MainPID"))), "nodegate");
    let delay = "busctl get-property org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager";
    guest.until(&format!("{delay} InhibitDelayMaxUSec | grep 't 120000000'"));
    guest.until("networkctl list nodegate0 | grep unmanaged");
    guest.until("systemd-inhibit --list | grep 'nodegate.*shutdown.*delay'");
}

#[test]
fn installs_beside_the_join_step_and_survives_a_reboot() {
    let Some(image) = Image::container() else { return };
    let script = publish(image.with_web_server(), &format!("cloud-init --port 80 {}", right_checksum()));
    let guest = boot_with(image, &multipart(&[("cloud-config", JOIN), ("x-shellscript", &script)]));
    guest.sh("cloud-init status | grep done; test -e /joined; test -e /join-token");
    assert_installed(&guest);
    guest.reboot();
    assert_installed(&guest);

    guest.sh(&documented("install.md", "Uninstalling", "sh"));
    assert_nothing_installed(&guest);
}

#[test]
fn the_eks_form_installs_as_it_stands() {
    let Some(image) = Image::container() else { return };
    let user_data =
        publish(image.with_web_server(), &format!("cloud-init --preset eks --port 80 {}", right_checksum()));
    let guest = boot_with(image, &user_data);
    guest.await_health(503, "[-]kubelet failed");
    guest.sh("systemd-run --unit kubelet sleep infinity; systemctl start containerd");
    guest.await_health(200, "[!]vpc-cni warning");
}

#[test]
fn a_wrong_checksum_installs_nothing_and_the_node_still_joins() {
    let Some(image) = Image::container() else { return };
    let script = publish(&image, &format!("cloud-init --sha256 {}", "0".repeat(64)));
    let guest = boot_with(image, &multipart(&[("x-shellscript", &script), ("cloud-config", JOIN)]));
    guest.sh("grep 'wrong checksum' /var/log/cloud-init-output.log; test -e /joined");
    assert_nothing_installed(&guest);
}

#[test]
fn a_failed_download_is_retried_and_leaves_nothing_behind() {
    let Some(image) = Image::container() else { return };
    image
        .with_web_server()
        .write("/install", &generate(&image, 8000, &format!("cloud-init --port 80 {}", right_checksum())));
    image.site.sh(&format!("mkdir www; cp {} www/{}", quote(NODEGATE), quote(FILE)));
    image.write("/no-pause/sleep", "#!/bin/sh\n").sh("chmod +x /no-pause/sleep");
    let guest = image.boot();

    let failed = guest.try_sh("PATH=/no-pause:$PATH sh /install");
    assert!(!failed.ok() && failed.stderr.contains("the download failed"), "{failed:?}");
    assert_eq!(failed.stderr.matches("curl:").count(), 8, "{failed:?}");
    assert_nothing_installed(&guest);

    // The first answer breaks off halfway.
    let cut_short = "printf 'HTTP/1.1 200 OK\\r\\nContent-Length: 9\\r\\n\\r\\nhalf' | busybox nc -l -p 8000";
    guest.site.spawn_script("server", &format!("{cut_short}; busybox httpd -f -p 8000 -h www"));
    guest.site.until("ss -ltn | grep :8000");
    let retried = guest.try_sh("sh /install");
    assert!(retried.ok() && retried.stderr.contains("curl:"), "{retried:?}");
    assert_installed(&guest);
}

#[test]
fn running_it_again_changes_no_answer_and_loses_no_setting() {
    let Some(image) = Image::container() else { return };
    let script = publish(image.with_web_server(), &format!("cloud-init --port 80 {}", right_checksum()));
    image.write("/install", &script);
    image.write("/bad-upgrade", &generate(&image, 8000, &format!("cloud-init --sha256 {}", "0".repeat(64))));
    image.without_polkit();
    let guest = image.boot();
    guest.sh("umask 077; sh /install");
    assert_installed(&guest);
    let checker = Checker::every(&guest, 0.1);
    let files = "find /etc /usr/local -path '*nodegate*' -type f | sort | xargs sha256sum";
    let before = guest.sh(files);

    assert!(!guest.try_sh("sh /bad-upgrade").ok());
    guest.site.sh("rm www/*");
    guest.sh("sh /install");
    assert_eq!(guest.sh(files), before);

    // The daemon would not start on a typo in conf.d, nor on a file there that only root can read.
    let pid = guest.unit_property("MainPID");
    for (mistake, complaint) in [("echo 'prots = [1]' >", "mine.toml:1"), ("install -m 600 /dev/null", "cannot read")] {
        guest.sh(&format!("mkdir /etc/nodegate/conf.d; {mistake} /etc/nodegate/conf.d/mine.toml"));
        let refused = guest.try_sh("sh /install");
        assert!(!refused.ok() && refused.stderr.contains(complaint), "{refused:?}");
        guest.sh("rm -r /etc/nodegate/conf.d");
        assert_eq!((guest.sh(files), guest.unit_property("MainPID")), (before.clone(), pid.clone()));
    }

    guest.sh("echo '# mine' >>/etc/nodegate/nodegate.toml; sh /install; grep mine /etc/nodegate/nodegate.toml.old");
    checker.await_more(3);
    checker.assert_only_200();
}
