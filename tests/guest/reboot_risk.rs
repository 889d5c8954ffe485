//! `doctor` on a node that works now, and would not after a reboot.

use crate::rig::{Guest, Image, Proxy, Shell};

fn risks(guest: &Guest) -> Vec<String> {
    let report = guest.json("doctor");
    let findings = report["findings"].as_array().unwrap().iter().filter(|finding| finding["code"] == "reboot-risk");
    findings.map(|finding| format!("{} {}", finding["evidence"], finding["advice"])).collect()
}

#[test]
fn each_risk_is_named_and_its_advice_cures_it() {
    let Some(image) = Image::container() else { return };
    let Some(_) = image.with_nodegate("ports = [30080]\n").with_kubernetes(Proxy::IptablesNft) else { return };
    let guest = image.boot();
    guest.await_health(200, "ready");
    assert_eq!(risks(&guest), [""; 0]);

    // The mistake, what the finding must say, and the cure.
    for (mistake, words, cure) in [
        ("systemctl disable kubelet", &["systemctl enable kubelet"][..], "systemctl enable kubelet"),
        ("systemctl disable containerd", &["systemctl enable containerd"], "systemctl enable containerd"),
        ("systemctl disable nodegate", &["systemctl enable nodegate"], "systemctl enable nodegate"),
        (
            "rm /etc/sysctl.d/90-kubernetes.conf",
            &["net.ipv4.ip_forward", "/etc/sysctl.d/"],
            "echo 'net.ipv4.ip_forward = 1' >/etc/sysctl.d/90-forward.conf",
        ),
        (
            "echo 'net.ipv4.ip_forward=0' >/etc/sysctl.d/95-hardening.conf",
            &["net.ipv4.ip_forward", "95-hardening.conf"],
            "rm /etc/sysctl.d/95-hardening.conf",
        ),
        ("echo '/swap.img none swap sw 0 0' >>/etc/fstab", &["/swap.img", "/etc/fstab"], "sed -i '/swap/s/^/#/' /etc/fstab"),
        (
            "echo 'table inet wall { chain in { type filter hook input priority 0; policy drop; }; }' >/etc/nftables.conf
             systemctl enable nftables",
            &["nftables"],
            "systemctl disable nftables",
        ),
        (
            "mkdir /etc/iptables; printf '*filter\\n-A FORWARD -j REJECT\\nCOMMIT\\n' >/etc/iptables/rules.v4
             printf '[Service]\\nType=oneshot\\nRemainAfterExit=yes\\nExecStart=true\\n[Install]\\nWantedBy=multi-user.target\\n' \
               >/etc/systemd/system/netfilter-persistent.service
             systemctl enable --now netfilter-persistent",
            &["/etc/iptables/rules.v4", "REJECT"],
            "sed -i /REJECT/d /etc/iptables/rules.v4",
        ),
    ] {
        guest.sh(mistake);
        let found = risks(&guest);
        assert!(found.iter().any(|risk| words.iter().all(|word| risk.contains(word))), "{mistake}: {found:?}");
        guest.sh(cure);
        assert_eq!(risks(&guest), [""; 0], "after {cure}");
    }
    guest.reboot();
    guest.await_health(200, "ready");
}
