//! No install, upgrade or removal disturbs the network, under real networkd and netplan.

use crate::cloud_init::{publish, right_checksum};
use crate::packages::{assemble, merge_extension};
use crate::rig::{Guest, Image, NODE, OUTSIDE, Shell, documented, programs};

/// All but the probe's own device and route.
const NETWORK: &str =
    "{ ip -4 rule; ip -4 route show table all; ip -4 -br address; } | grep -v -e nodegate -e 'lookup 1027'";

/// Adds what the VPC CNI adds for a pod, and never puts back. Returns the network's state.
fn add_pod_routes(guest: &Guest) -> String {
    guest.until("networkctl list host0 | grep configured");
    guest.sh(&format!(
        "ip rule add from 10.80.0.50 lookup 2 priority 1536
         ip route add default via {OUTSIDE} dev host0 table 2
         ip route add 10.244.2.0/24 via 10.80.0.12
         {NETWORK}"
    ))
}

#[test]
fn no_installer_costs_the_cni_its_routes_under_netplan() {
    let Some(image) = programs(&["dpkg-deb", "unsquashfs"]).and_then(|()| Image::container()) else { return };
    image.write("/install", &publish(image.with_web_server(), &format!("cloud-init --port 80 {}", right_checksum())));
    assemble(&image, &["1.0.0"]);
    image.site.sh("unsquashfs -q -d root/packages/nodegate root/packages/*.raw");
    let uplink = format!("{{addresses: [{NODE}/24], routes: [{{to: default, via: {OUTSIDE}}}], link-local: []}}");
    image.write("/etc/netplan/50-uplink.yaml", &format!("network: {{version: 2, ethernets: {{host0: {uplink}}}}}\n"));
    image.sh("rm /etc/systemd/network/20-uplink.network");
    let guest = image.boot();
    let before = add_pod_routes(&guest);
    let step = |script: &str, runs: bool| {
        guest.sh(script);
        if runs {
            guest.until("ip link show nodegate0");
        }
        guest.until("networkctl list host0 | grep configured");
        assert_eq!(guest.sh(NETWORK), before, "after: {script}");
    };

    step("sh /install", true);
    step("sh /install", true);
    step(&documented("install.md", "Uninstalling", "sh"), false);
    for _ in 0..2 {
        step("dpkg -i /packages/*.deb", true);
    }
    step("dpkg --purge nodegate", false);
    guest.sh("mkdir -p /var/lib/extensions; mv /packages/nodegate /var/lib/extensions");
    merge_extension(&guest);
    step("systemctl start nodegate", true);
    step("systemctl mask --now nodegate; rm -r /var/lib/extensions/nodegate; systemd-sysext refresh", false);

    // The danger is real on this guest, so the steps above have proved something.
    guest.sh("networkctl reload");
    guest.until("! ip rule | grep 10.80.0.50");
}

/// networkd reads our `.network` file only at its next start. These settings are Flatcar's, in short.
#[test]
fn the_outside_probe_works_while_networkd_still_claims_every_device() {
    let Some(image) = Image::container() else { return };
    image.write("/install", &publish(image.with_web_server(), &format!("cloud-init --port 80 {}", right_checksum())));
    image.write("/etc/systemd/network/zz-default.network", "[Match]\nType=ether\n[Network]\nDHCP=yes\n");
    image
        .write("/etc/systemd/networkd.conf", "[Network]\nManageForeignRoutes=no\nManageForeignRoutingPolicyRules=no\n");
    let guest = image.boot();
    let before = add_pod_routes(&guest);
    guest.sh("sh /install");
    guest.until("networkctl list nodegate0 | grep configuring");
    guest.await_health(200, "[+]port/80 ok");
    assert_eq!(guest.sh(NETWORK), before);

    // Only the outside probe meets this rule.
    guest.sh("iptables -I INPUT -i host0 -p tcp --dport 80 -j DROP");
    guest.await_health(503, "[-]port/80 failed");
}
