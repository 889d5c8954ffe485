//! Restarts, reloads, the watchdog and shutdowns, under the shipped unit.

use crate::rig::{Checker, Guest, Image, NODE, Shell, eventually};

const LOCK: &str = "systemd-inhibit --list | grep 'nodegate.*shutdown.*delay'";

fn ready_guest(config: &str) -> Option<Guest> {
    let image = Image::container()?;
    image.with_web_server().with_nodegate(&format!("ports = [80]\n{config}"));
    let guest = image.boot();
    guest.await_health(200, "ready");
    Some(guest)
}

#[test]
fn reboots_restarts_and_crashes_are_told_apart() {
    let Some(guest) = ready_guest("") else { return };
    let first = guest.sh("cat /proc/sys/kernel/random/boot_id");
    guest.sh("systemctl restart nodegate; systemctl restart nodegate");
    guest.reboot();
    guest.await_health(200, "ready");
    // No unit is stopped, as in a crash.
    guest.across_reboot(|| drop(guest.try_sh("systemctl reboot --force --force")));
    guest.await_health(200, "ready");

    let history = guest.json("boots");
    let boots = history["boots"].as_array().unwrap();
    let seen: Vec<_> =
        boots.iter().map(|it| (it["ended"].as_str().unwrap(), it["restarts"].as_u64().unwrap())).collect();
    assert_eq!(seen, [("clean", 2), ("crash", 0), ("running", 0)], "{history}");
    assert_eq!(boots[0]["id"], first);
    assert_eq!(guest.metric("nodegate_unclean_boots_total"), 1.0);
}

#[test]
fn a_shutdown_waits_for_the_load_balancer() {
    let Some(guest) = ready_guest("") else { return };
    guest.until(LOCK);
    // Four refusals take longer than logind would wait without our drop-in.
    let checker = Checker::every(&guest, 2.0);
    checker.await_more(5);
    guest.reboot();
    assert!(matches!(checker.runs()[..], [(200, _), (503, 4..), ..]), "{:?}", checker.runs());
    assert!(!guest.sh("journalctl -u systemd-logind").contains("inhibitor timeout"), "the lock was never released");
    guest.await_health(200, "ready");
}

#[test]
fn without_polkit_a_shutdown_waits_too_even_after_a_cancelled_one() {
    let Some(image) = Image::container() else { return };
    image.with_web_server().without_polkit().with_nodegate("ports = [80]\n");
    let guest = image.boot();
    guest.await_health(200, "ready");
    guest.until(&format!("{LOCK} | grep root"));
    guest.sh("systemctl restart nodegate; ! setpriv --reuid 65534 --regid 65534 --clear-groups test -w /run/nodegate-inhibit.sock");
    assert_a_cancelled_shutdown_ends_the_drain(&guest);

    guest.sh("rm -r /run/systemd/system/reboot.target.d; systemctl daemon-reload");
    let checker = Checker::every(&guest, 0.5);
    checker.await_more(5);
    guest.reboot();
    assert!(matches!(checker.runs()[..], [(200, _), (503, 4..), ..]), "{:?}", checker.runs());
    assert!(!guest.sh("journalctl -u systemd-logind").contains("inhibitor timeout"), "the lock was never released");
}

#[test]
fn a_cancelled_shutdown_ends_the_drain() {
    let Some(guest) = ready_guest("") else { return };
    assert_a_cancelled_shutdown_ends_the_drain(&guest);
}

fn assert_a_cancelled_shutdown_ends_the_drain(guest: &Guest) {
    guest.sh("mkdir /run/systemd/system/reboot.target.d
         printf '[Unit]\\nRefuseManualStart=yes\\n' >/run/systemd/system/reboot.target.d/refuse.conf
         systemctl daemon-reload");
    guest.until(LOCK);
    let checker = Checker::every(guest, 0.5);
    checker.await_more(5);
    guest.sh("systemctl reboot");
    eventually(guest.patience(), "a drain and its end", || match checker.runs()[..] {
        [(200, _), (503, _), (200, _)] => Ok(()),
        ref runs => Err(format!("{runs:?}")),
    });
    guest.until(LOCK);
}

#[test]
fn a_restart_of_the_system_bus_changes_no_answer_and_the_shutdown_is_still_held() {
    let Some(guest) = ready_guest("[checks.web]\nkind = 'unit'\nunit = 'web'\ninterval = '200ms'\n") else { return };
    let (checker, pid) = (Checker::every(&guest, 0.5), guest.unit_property("MainPID"));
    guest.sh("systemctl stop dbus.socket dbus.service");
    checker.await_more(8);
    guest.sh("systemctl start dbus.socket dbus.service; systemctl restart systemd-logind");
    guest.await_health(200, "[+]web ok");
    checker.assert_only_200();
    assert_eq!(guest.unit_property("MainPID"), pid);

    guest.until(LOCK);
    guest.reboot();
    assert!(matches!(checker.runs()[..], [(200, _), (503, 4..), ..]), "{:?}", checker.runs());
}

#[test]
fn a_drain_outlasts_a_reboot_unless_told_otherwise() {
    let Some(guest) = ready_guest("") else { return };
    guest.sh("nodegate drain --reason 'new disk'");
    guest.reboot();
    guest.await_health(503, "[+]port/80 ok");
    guest.sh("nodegate status | grep 'new disk'; nodegate undrain; nodegate drain --until-reboot");
    guest.reboot();
    guest.await_health(200, "ready");
}

#[test]
fn the_watchdog_replaces_a_frozen_daemon() {
    let Some(guest) = ready_guest("") else { return };
    guest.sh(&format!("kill -STOP {}", guest.unit_property("MainPID")));
    guest.until("journalctl -u nodegate | grep 'Watchdog timeout'");
    guest.await_health(200, "ready");
    assert_eq!(guest.unit_property("NRestarts"), "1");
}

#[test]
fn restarts_under_load_refuse_nothing_and_change_no_answer() {
    let Some(guest) = ready_guest("[[tcp_listener]]\nlisten = '[::]:10272'\n") else { return };
    let checker = Checker::flat_out(&guest);
    guest.site.spawn_script("tcp", &format!("bash -c 'while :; do : </dev/tcp/{NODE}/10272; sleep 0.01; done'"));
    for _ in 0..8 {
        guest.sh("systemctl restart nodegate");
        checker.await_more(100);
    }
    checker.assert_only_200();
    assert_eq!(guest.site.log("tcp"), "");
}

#[test]
fn after_sigkill_the_first_answer_is_200() {
    let Some(guest) = ready_guest("") else { return };
    for _ in 0..3 {
        guest.sh(&format!("kill -KILL {}", guest.unit_property("MainPID")));
        assert_eq!(guest.get(10270, "/healthz").code, 200);
        guest.until("systemctl is-active nodegate");
    }
}

#[test]
fn systemd_holds_no_port_open_that_should_be_closed() {
    let Some(guest) = ready_guest("[[tcp_listener]]\nlisten = '[::]:10272'\n") else { return };
    let connects = |port: u16| format!("bash -c ': </dev/tcp/{NODE}/{port}'");
    guest.sh("systemctl restart nodegate; nodegate drain");
    guest.site.until(&format!("! {}", connects(10272)));
    guest.sh("systemctl restart nodegate");
    guest.site.sh(&format!("! {}", connects(10272)));
    guest.sh("nodegate undrain");
    guest.site.until(&connects(10272));

    guest.sh("sed -i '1i listen = \"[::]:10254\"' /etc/nodegate/nodegate.toml; systemctl restart nodegate");
    guest.site.until(&format!("{}; ! {}", connects(10254), connects(10270)));
    guest.sh("systemctl stop nodegate");
    guest.until("! ss -Hltn | grep -E ':102(54|7.) '");
}

#[test]
fn a_reload_of_a_bad_file_fails_and_the_daemon_goes_on() {
    let Some(guest) = ready_guest("") else { return };
    let pid = guest.unit_property("MainPID");
    guest.sh("echo 'prots = [1]' >>/etc/nodegate/nodegate.toml; ! systemctl reload nodegate");
    guest.until("journalctl -u nodegate | grep prots");
    guest.until("curl -fs localhost:10271/metrics | grep -x 'nodegate_config_last_reload_successful 0'");
    guest.await_health(200, "ready");
    assert_eq!(guest.unit_property("MainPID"), pid);
}

#[test]
fn a_daemon_that_cannot_start_passes_no_tcp_check() {
    let Some(guest) = ready_guest("[[tcp_listener]]\nlisten = '[::]:10272'\n") else { return };
    // With a copy of the last good config, it would start on that.
    guest.until("rm /var/lib/nodegate/last-good-config.json");
    guest.sh("echo 'prots = [1]' >>/etc/nodegate/nodegate.toml; ! systemctl restart nodegate");
    guest.until("! ss -Hltn | grep :10272");
    guest.sh("sed -i /prots/d /etc/nodegate/nodegate.toml");
    guest.await_health(200, "ready");
}
