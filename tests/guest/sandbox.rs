//! The unit's sandbox is tight, and everything works inside it.

use crate::rig::{Guest, Image, Proxy, Shell, documented, eventually};

#[test]
fn systemd_rates_the_unit_at_most_2_5() {
    let Some(image) = Image::container() else { return };
    image.with_nodegate("");
    let guest = image.boot();
    let report = guest.sh("systemd-analyze security --threshold=25 nodegate");
    println!("{}", report.lines().last().unwrap());
    assert_eq!(guest.sh("systemd-analyze verify --man=no nodegate.service 2>&1"), "");
    let status = guest.sh(&format!("cat /proc/{}/status", guest.unit_property("MainPID")));
    // NET_BIND_SERVICE, NET_ADMIN and NET_RAW.
    assert!(status.contains("CapBnd:\t0000000000003400") && !status.contains("Uid:\t0"), "{status}");
}

#[track_caller]
fn await_cause(guest: &Guest, text: &str) {
    guest.await_health(503, "not ready");
    eventually(guest.patience(), text, || {
        let cause = guest.json("status")["cause"].to_string();
        cause.contains(text).then_some(()).ok_or(cause)
    });
}

/// With no settings, so the NodePort must be read from the rules. Only an outside probe meets these faults.
fn sees_and_names_what_stops_outside_traffic(image: Option<Image>, proxy: Proxy) {
    let Some(image) = image else { return };
    let Some(_) = image.with_nodegate("").with_kubernetes(proxy) else { return };
    let guest = image.boot();
    guest.await_health(200, "[+]nodeports ok");
    guest.until("curl -fs localhost:10271/metrics | grep -x 'nodegate_outside_probe_active 1'");

    guest.sh("iptables -N OURS; iptables -A OURS -j REJECT; iptables -I FORWARD -j OURS");
    await_cause(&guest, "OURS");
    guest.sh("iptables -D FORWARD -j OURS");
    guest.await_health(200, "ready");

    guest.sh("nft 'add table inet wall; add chain inet wall edge { type filter hook prerouting priority -300; }
                   add rule inet wall edge iifname { eth0, host0 } tcp dport 30080 drop'");
    await_cause(&guest, "wall");
    guest.sh("nft delete table inet wall");
    guest.await_health(200, "ready");

    guest.sh("systemctl stop nodegate");
    assert_eq!(guest.sh("{ ip link; ip rule; nft list tables; } | grep nodegate || :"), "");
}

#[test]
fn the_outside_probe_and_rule_tracing_work() {
    sees_and_names_what_stops_outside_traffic(Image::container(), Proxy::IptablesNft);
}

#[test]
fn legacy_iptables_can_be_read() {
    sees_and_names_what_stops_outside_traffic(Image::container(), Proxy::IptablesLegacy);
}

/// A container ignores parts of the sandbox, and its kernel modules are already loaded.
#[test]
#[ignore = "slow: boots a virtual machine"]
fn so_they_do_on_a_machine_of_its_own() {
    sees_and_names_what_stops_outside_traffic(Image::machine(), Proxy::IptablesLegacy);
}

#[test]
fn an_exec_check_runs_without_capabilities_and_a_low_check_port_opens() {
    let Some(image) = Image::container() else { return };
    image.with_nodegate(
        r#"listen = "[::]:81"
           [checks.powerless]
           kind = "exec"
           command = ["sh", "-c", "! grep -E '^Cap(Eff|Prm|Amb):.*[1-9a-f]' /proc/self/status && ! touch /etc/x"]"#,
    );
    let guest = image.boot();
    guest.until("curl -fs localhost:81/healthz/powerless");
}

#[test]
fn it_still_gates_with_the_documented_drop_in_that_takes_every_capability() {
    let Some(image) = Image::container() else { return };
    let drop_in = documented("security.md", "What the daemon may touch", "ini");
    image.with_web_server().with_nodegate("ports = [80]\n");
    image.write("/etc/systemd/system/nodegate.service.d/override.conf", &drop_in);
    let guest = image.boot();
    guest.await_health(200, "[+]port/80 ok");
    assert_eq!(guest.metric("nodegate_outside_probe_active"), 0.0);
    guest.sh("systemctl stop web");
    guest.await_health(503, "[-]port/80 failed");
}
