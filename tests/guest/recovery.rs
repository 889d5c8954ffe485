//! Reboots of a virtual machine with the real kubelet, containerd and kube-proxy.

use crate::rig::{Checker, Guest, Image, NODE, Proxy, Shell, eventually};

fn await_all_well(guest: &Guest) {
    for check in ["runtime", "kubelet", "service-proxy"] {
        guest.await_health(200, &format!("[+]{check} ok"));
    }
    guest.site.until(&format!("curl -fsm 5 {NODE}:30080"));
}

/// Makes a `mistake` that only shows after a reboot. `status` must list `change` first.
fn stays_out_until_repaired(guest: &Guest, mistake: &str, change: &str, repair: &str) {
    guest.sh(mistake);
    guest.reboot();
    let checker = Checker::every(guest, 1.0);
    guest.until("curl -fs localhost:10249/metrics | grep -E '^kubeproxy_sync_proxy_rules_last_timestamp.* [1-9]'");
    checker.await_more(20);
    assert!(matches!(checker.runs()[..], [(503, _)]), "{:?}", checker.runs());
    eventually(guest.patience(), change, || {
        let status = guest.json("status");
        status["changes"][0].to_string().contains(change).then_some(()).ok_or(status.to_string())
    });
    let screen = guest.try_sh("nodegate status").stdout;
    assert!(screen.contains(change), "{screen}");
    println!("{screen}");

    guest.sh(repair);
    await_all_well(guest);
    assert_eq!(guest.unit_property("NRestarts"), "0");
}

fn a_power_cut_is_unclean_and_leaves_the_history_whole(guest: &Guest) {
    // Acknowledged, so it must be on the disk.
    guest.sh("nodegate drain --reason 'before the cut'");
    let before = guest.json("boots");
    guest.cut_power();
    guest.await_health(503, "[+]nodeports ok");
    guest.sh("nodegate status | grep 'before the cut'; nodegate undrain");
    await_all_well(guest);

    let after = guest.json("boots");
    let ended: Vec<_> = after["boots"].as_array().unwrap().iter().map(|boot| &boot["ended"]).collect();
    assert_eq!(ended, ["clean", "clean", "clean", "crash", "running"], "{after}");
    for boot in 0..3 {
        assert_eq!(after["boots"][boot], before["boots"][boot]);
    }
    assert_eq!(after["boots"][3]["milestones"], before["boots"][3]["milestones"]);
    for milestone in ["runtime", "kubelet", "rules-synced", "ports", "ready", "first-200"] {
        assert!(after["boots"][3]["milestones"][milestone].is_number(), "{milestone}: {after}");
    }
    assert_eq!(guest.metric("nodegate_unclean_boots_total"), 1.0);
    println!("{}", guest.sh("nodegate boots"));
}

/// One machine goes through all four, because emulated boots are slow.
#[test]
#[ignore = "slow: boots a virtual machine"]
fn three_bad_reboots_and_a_power_cut_are_each_explained() {
    let Some(image) = Image::machine() else { return };
    let Some(_) = image.with_nodegate("").with_kubernetes(Proxy::IptablesNft) else { return };
    let guest = image.boot();
    await_all_well(&guest);
    stays_out_until_repaired(
        &guest,
        "echo 'table inet wall { chain passing { type filter hook forward priority 0; reject; }; }' >/etc/nftables.conf
         systemctl enable nftables",
        "wall",
        "systemctl disable nftables; nft delete table inet wall",
    );
    stays_out_until_repaired(
        &guest,
        "mv /etc/sysctl.d/90-kubernetes.conf /",
        "ip_forward",
        "mv /90-kubernetes.conf /etc/sysctl.d; sysctl net.ipv4.ip_forward=1",
    );
    stays_out_until_repaired(&guest, "systemctl disable kubelet", "kubelet", "systemctl enable --now kubelet");
    a_power_cut_is_unclean_and_leaves_the_history_whole(&guest);
}

#[test]
#[ignore = "slow: boots a virtual machine"]
fn a_stepped_clock_upsets_no_timer() {
    let Some(image) = Image::machine() else { return };
    image.with_web_server().with_nodegate("ports = [80]\n");
    let guest = image.boot();
    guest.await_health(200, "ready");
    let (checker, recovery) = (Checker::every(&guest, 0.2), guest.metric("nodegate_boot_recovery_seconds"));
    for step in ["+2 days", "-4 days"] {
        guest.sh(&format!("date -s '{step}'"));
        checker.await_more(10);
        guest.sh("systemctl restart nodegate");
        checker.await_more(10);
    }
    checker.assert_only_200();
    assert_eq!(guest.metric("nodegate_boot_recovery_seconds"), recovery);
    assert_eq!(guest.json("boots")["boots"].as_array().unwrap().len(), 1);

    // A drain neither ends early nor lasts for days.
    guest.sh("nodegate drain --for 1h; date -s '+2 days'");
    checker.await_more(15);
    assert_eq!(guest.get(10270, "/healthz").code, 503);
    guest.sh("nodegate undrain; nodegate drain --for 5s; date -s '-2 days'");
    guest.await_health(200, "ready");
}
