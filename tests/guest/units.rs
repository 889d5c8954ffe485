//! Checks that ask systemd.

use crate::rig::{Image, Shell};

#[test]
fn a_unit_check_follows_its_unit() {
    let Some(image) = Image::container() else { return };
    image.with_unit("app", "sleep infinity").with_nodegate(
        "[checks.app]\nkind = 'unit'\nunit = 'app'\n[checks.typo]\nkind = 'unit'\nunit = 'apq'\nrole = 'warn'\n",
    );
    let guest = image.boot();
    guest.await_health(200, "[!]typo warning");
    guest.sh("systemctl stop app");
    guest.await_health(503, "[-]app failed");
    guest.sh("nodegate status | grep app.service; systemctl start app");
    guest.await_health(200, "[+]app ok");
}

#[test]
fn the_runtime_is_found_and_stays_expected_until_forgotten() {
    let Some(image) = Image::container() else { return };
    image.with_web_server().with_nodegate("ports = [80]\n").sh("systemctl enable containerd");
    let guest = image.boot();
    guest.await_health(200, "[+]runtime ok");
    // Running containers outlive their runtime.
    guest.sh("systemctl disable --now containerd");
    guest.await_health(200, "[!]runtime warning");

    guest.reboot();
    guest.await_health(503, "[-]runtime failed");
    guest.sh("nodegate forget runtime");
    guest.await_health(200, "ready");
}

#[test]
fn a_runtime_that_is_installed_and_not_used_holds_nothing_back() {
    let Some(image) = Image::container() else { return };
    image.with_web_server().with_nodegate("ports = [80]\n");
    assert!(!image.boot().await_health(200, "ready").contains("[!]runtime"));
}

#[test]
fn the_journal_can_be_searched_by_check_reason_and_port() {
    let Some(image) = Image::container() else { return };
    image.with_web_server().with_nodegate("ports = [80, 81]\n");
    let guest = image.boot();
    let search = "journalctl -u nodegate -t nodegate -o cat";
    guest.until(&format!("{search} -p warning CHECK=port/81 PORT=81 REASON=port-not-served | grep '^port/81 '"));
    guest.until(&format!("{search} PORT=80 REASON=ok | grep -x 'port/80 passes: .*'"));
    assert!(!guest.sh(&format!("{search} PORT=80")).contains("port/81"));
}
