//! What users get: the output of `packaging/build`, and `cargo install`.

use crate::cloud_init::assert_installed;
use crate::packages::{assert_purges_cleanly, merge_extension};
use crate::rig::{Here, Image, NODE, Ran, Shell, cache, need, programs, quote, source};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn scratch() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR"))
}

/// Runs `script` in the checkout, with the oldest supported Rust as `$CARGO`.
fn build(script: &str) -> Option<()> {
    let rust = cache().join("rust/bin");
    need(rust.exists(), "the cross toolchain, which tests/run --slow installs")?;
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(source(".")).env("SCRATCH", scratch());
    shell.env("CARGO", rust.join("cargo")).env("RUSTC", rust.join("rustc"));
    shell.env("CARGO_TARGET_DIR", scratch().join("release")).env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", "gcc");
    Ran::of(&mut shell).expect_ok(script);
    Some(())
}

pub fn dist() -> Option<PathBuf> {
    static BUILT: OnceLock<Option<()>> = OnceLock::new();
    (*BUILT.get_or_init(|| build("rm -rf \"$SCRATCH/dist\"; DIST=\"$SCRATCH/dist\" packaging/build")))?;
    Some(scratch().join("dist"))
}

/// The main job: 200 while the traffic port works, and 503 once it does not.
fn assert_follows_port_80(image: Image) {
    image.with_web_server().write("/etc/nodegate/nodegate.toml", "ports = [80]\n");
    let guest = image.boot();
    guest.await_health(200, "[+]port/80 ok");
    guest.sh("systemctl stop web");
    guest.await_health(503, "[-]port/80 failed");
}

#[test]
#[ignore = "slow: builds a release"]
fn the_release_is_complete_and_passes_lintian() {
    let Some(dist) = programs(&["lintian"]).and_then(|()| dist()) else { return };
    let script = "sha256sum --check SHA256SUMS; lintian --allow-root --fail-on error,warning ./*.deb";
    let report = Here.sh(&format!("cd {}; {script}", quote(dist)));
    assert!(report.contains(&format!("nodegate-{VERSION}.oci.tar: OK")), "{report}");
    for arch in ["amd64", "arm64"] {
        for file in [format!("-{arch}"), format!("_{VERSION}_{arch}.deb"), format!("-{VERSION}-{arch}.raw")] {
            assert!(report.contains(&format!("nodegate{file}: OK")), "{report}");
        }
    }
}

#[test]
#[ignore = "slow: builds a release"]
fn the_static_binary_in_the_deb_looks_up_host_names() {
    let Some((image, dist)) = Image::container().zip(dist()) else { return };
    image.with_web_server().copy(dist.join(format!("nodegate_{VERSION}_amd64.deb")), "/nodegate.deb", "644");
    image.site.spawn_script("dns", &format!("dnsmasq -dC /dev/null --no-resolv --host-record=in-dns.test,{NODE}"));
    // Static glibc would try to load these modules, as it would on Flatcar or Ubuntu.
    image.sh(&format!(
        "echo 'nameserver {}' >/etc/resolv.conf; echo '{NODE} in-hosts' >>/etc/hosts
         echo 'hosts: mymachines resolve [!UNAVAIL=return] myhostname files dns' >/etc/nsswitch.conf",
        crate::rig::OUTSIDE
    ));
    let check = |name, host| format!("[checks.{name}]\nkind = 'http'\nurl = 'http://{host}/'\n");
    let checks = [check("local", "localhost"), check("hosts", "in-hosts"), check("dns-name", "in-dns.test")].concat();
    let missing = check("missing", "missing.test") + "role = 'warn'\n";
    image.write("/etc/nodegate/conf.d/names.toml", &format!("ports = [80]\n{checks}{missing}"));
    let guest = image.boot();
    guest.sh("dpkg -i /nodegate.deb");
    assert_installed(&guest);
    guest.await_health(200, "[!]missing warning");
    assert_eq!(guest.unit_property("NRestarts"), "0");
    guest.sh("rm /etc/nodegate/conf.d/names.toml");
    assert_purges_cleanly(&guest);
}

#[test]
#[ignore = "slow: builds a release and boots a virtual machine"]
fn the_system_extension_image_merges_and_starts() {
    let Some((image, dist)) = Image::machine().zip(dist()) else { return };
    image.with_web_server().write("/etc/nodegate/nodegate.toml", "ports = [80]\n");
    image.copy(dist.join(format!("nodegate-{VERSION}-amd64.raw")), "/etc/extensions/nodegate.raw", "644");
    let guest = image.boot();
    merge_extension(&guest);
    assert_installed(&guest);
}

#[test]
#[ignore = "slow: builds a release"]
fn the_arm64_binary_answers_under_emulation() {
    let Some((image, dist)) = programs(&["qemu-aarch64"]).and_then(|()| Image::container()).zip(dist()) else { return };
    let site = image.site;
    site.sh("touch on; busybox httpd -p 80");
    let emulated = format!("qemu-aarch64 {}", quote(dist.join("nodegate-arm64")));
    site.start_nodegate(&emulated, "[checks.web]\nkind = 'http'\nurl = 'http://localhost/on'");
    site.until("curl -fs localhost:10270/healthz");
    site.until("rm -f on; curl -si localhost:10270/healthz | grep 'HTTP/1.1 503'");
}

fn assert_cargo_installs(name: &str, prepare: &str, from: &str) {
    let Some(image) = Image::container() else { return };
    // The profile is not what is being tried here, and the release one takes minutes.
    let install = format!("\"$CARGO\" install --debug --locked --force --root \"$SCRATCH/{name}\" {from}");
    let Some(()) = build(&format!("{prepare}\n{install}")) else { return };
    image.with_nodegate("").copy(scratch().join(name).join("bin/nodegate"), "/usr/bin/nodegate", "755");
    image.sh("nodegate generate butane --preset k3s --url https://example.com/nodegate --binary /usr/bin/nodegate");
    assert_follows_port_80(image);
}

#[test]
#[ignore = "slow: builds from scratch"]
fn cargo_installs_it_from_git() {
    assert_cargo_installs("from-git", "", "--git \"file://$PWD\" nodegate");
}

#[test]
#[ignore = "slow: builds from scratch"]
fn cargo_installs_it_from_the_packaged_crate() {
    let unpack = "\"$CARGO\" package --no-verify --allow-dirty
         crate=$(mktemp -d); trap 'rm -r \"$crate\"' EXIT
         tar -xzf \"$CARGO_TARGET_DIR\"/package/nodegate-*.crate -C \"$crate\" --strip-components=1";
    assert_cargo_installs("from-crate", unpack, "--path \"$crate\"");
}
