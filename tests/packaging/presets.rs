//! Presets, run in a private network. `tests/guest/presets.rs` has the ones that need systemd.

use crate::common::{Shell, Site, programs, source};
use crate::{Here, NODEGATE, generate};

/// Gives the site an uplink, and runs nodegate there with `config`.
pub fn start_nodegate(site: &Site, config: &str) {
    let dir = site.dir().display();
    let own = format!("state_dir = '{dir}/state'\ncontrol_socket = '{dir}/control.sock'\n{config}");
    std::fs::write(site.dir().join("nodegate.toml"), own).unwrap();
    site.spawn("nodegate", &format!("{NODEGATE} run --config nodegate.toml"));
    site.until("curl -fs localhost:10271/metrics");
}

pub fn site() -> Option<Site> {
    let site = Site::new()?;
    site.sh("ip link add eth0 up type veth peer name gateway
         ip link set gateway up
         ip address add 10.80.0.11/24 dev eth0
         ip route add default via 10.80.0.1");
    Some(site)
}

fn is_open(site: &Site, port: u16) -> bool {
    site.try_sh(&format!("bash -c ': </dev/tcp/10.80.0.11/{port}'")).ok
}

fn await_open(site: &Site, port: u16, open: bool) {
    crate::common::eventually(site.patience(), &format!("port {port} open: {open}"), || {
        (is_open(site, port) == open).then_some(()).ok_or_else(|| site.log("nodegate"))
    });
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
    start_nodegate(&site, &generate::config(&["--preset", "k3s"]));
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
    start_nodegate(&site, &generate::config(&["--preset", "control-plane"]));
    assert!(!is_open(&site, 10272) && !is_open(&site, 10273));

    site.spawn("etcd", "etcd --data-dir etcd --listen-metrics-urls http://127.0.0.1:2381 & echo $! >etcd.pid");
    await_open(&site, 10273, true);
    assert!(!is_open(&site, 10272));

    site.start_api_server("--anonymous-auth=false");
    await_open(&site, 10272, true);
    assert_eq!(site.sh("curl -sko /dev/null -w '%{http_code}' https://localhost:6443/readyz"), "401");

    site.sh("kill -KILL $(cat etcd.pid)");
    await_open(&site, 10273, false);
    await_open(&site, 10272, false);
}
