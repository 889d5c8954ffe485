//! Presets, run in a private network. `tests/guest/presets.rs` has the ones that need systemd.

use crate::common::{ROOT, Sandbox, Shell, programs, quote, source, until_within};
use crate::{Here, NODEGATE, generate};

/// The address of a site's uplink.
pub const NODE: &str = "10.80.0.11";

/// A sandbox with an uplink and a default route, as a node has.
pub fn site() -> Option<Sandbox> {
    programs(&["busybox"])?;
    let site = Sandbox::new()?;
    site.sh("ip link add eth0 up type veth peer name gateway
         ip link set gateway up
         ip address add 10.80.0.11/24 dev eth0
         ip route add default via 10.80.0.1");
    Some(site)
}

fn is_open(site: &Sandbox, port: u16) -> bool {
    site.connect(ROOT, &format!("{NODE}:{port}")).is_ok()
}

fn await_open(site: &Sandbox, port: u16, open: bool) {
    until_within(&format!("port {port} open: {open}"), 120, || is_open(site, port) == open);
}

#[test]
fn every_preset_is_valid_as_it_stands() {
    for preset in std::fs::read_dir(source("config/presets")).unwrap() {
        Here.sh(&format!("\"$NODEGATE\" validate --config config/presets/{}", preset.unwrap().file_name().display()));
    }
}

#[test]
fn k3s_opens_its_tcp_port_while_both_ingress_ports_work() {
    let Some(site) = site() else { return };
    site.start_nodegate(&quote(NODEGATE), &generate::config(&["--preset", "k3s"]));
    site.sh("busybox httpd -p 80");
    site.until("curl -fs localhost:10270/healthz/port/80");
    assert!(!is_open(&site, 10272));
    site.sh("busybox httpd -p 443");
    await_open(&site, 10272, true);
}

#[test]
fn control_plane_follows_a_real_etcd_and_an_api_server_that_answers_401() {
    let Some(()) = programs(&["etcd", "kube-apiserver", "openssl"]) else { return };
    let Some(site) = site() else { return };
    site.start_nodegate(&quote(NODEGATE), &generate::config(&["--preset", "control-plane"]));
    assert!(!is_open(&site, 10272) && !is_open(&site, 10273));

    site.start_etcd();
    await_open(&site, 10273, true);
    assert!(!is_open(&site, 10272));

    site.start_api_server(NODE, "--anonymous-auth=false");
    await_open(&site, 10272, true);
    assert_eq!(site.sh("curl -sko /dev/null -w '%{http_code}' https://localhost:6443/readyz"), "401");

    site.stop("etcd");
    await_open(&site, 10273, false);
    await_open(&site, 10272, false);
}
