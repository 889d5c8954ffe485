//! What needs a kernel of its own: IPVS, netfilter as modules, and the conntrack limit. All under the shipped unit.

use serde_json::json;

use crate::rig::{Guest, Image, NODE, Proxy, Service, Shell, entry, eventually};

fn client(guest: &Guest, port: u16) -> bool {
    guest.site.try_sh(&format!("curl -fsm3 {NODE}:{port}")).ok()
}

/// Waits until an entry of the status's `ports` or `checks` holds these texts.
#[track_caller]
fn await_entry(guest: &Guest, (list, key, name): (&str, &str, &str), texts: &[&str]) {
    eventually(guest.patience(), &format!("{name} with {texts:?}"), || {
        let status = guest.json("status");
        let entry = entry(&status[list], key, name).to_string();
        if texts.iter().all(|text| entry.contains(text)) { Ok(()) } else { Err(status.to_string()) }
    });
}

fn port(number: &str) -> (&str, &str, &str) {
    ("ports", "port", number)
}

fn check(name: &str) -> (&str, &str, &str) {
    ("checks", "name", name)
}

#[test]
#[ignore = "slow: boots a virtual machine"]
fn ipvs_is_discovered_and_its_faults_take_the_node_out() {
    let Some(image) = Image::machine() else { return };
    let Some(_) = image.with_nodegate("").with_kubernetes(Proxy::Ipvs) else { return };
    image.site.apply(&Service::new("local", 30081).on(&[1]).local().objects());
    image.site.apply(&Service::new("nobody", 30082).objects());
    image.site.apply(&[json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "kube-dns", "namespace": "kube-system"},
        "spec": {"clusterIP": "10.96.0.10", "ports": [{"port": 53, "protocol": "UDP"}]},
    })]);
    let guest = image.boot();
    guest.await_health(200, "ready");
    await_entry(&guest, port("30080"), &["Service", "\"pass\""]);
    await_entry(&guest, port("30081"), &["(Local)", "\"pass\""]);
    await_entry(&guest, check("dns"), &["dns-pods-down", "10.96.0.10:53"]);
    assert!(client(&guest, 30080) && client(&guest, 30081) && !client(&guest, 30082));
    assert_eq!(guest.get(10270, "/healthz/port/30082").code, 503);

    for (fault, repair, cause) in [
        (
            "iptables -I INPUT -i eth0 -p tcp --dport 30000:32767 -j DROP",
            "iptables -D INPUT 1",
            "--dport 30000:32767 -j DROP",
        ),
        ("ip link set cni0 down", "ip link set cni0 up", "cni0"),
        (
            "systemctl kill -s STOP kube-proxy; ipvsadm -C",
            "systemctl kill -s KILL kube-proxy",
            "the IPVS table is empty",
        ),
    ] {
        guest.sh(fault);
        assert!(!client(&guest, 30080), "{fault}");
        guest.await_health(503, "not ready");
        await_entry(&guest, check("nodeports"), &["\"fail\"", cause]);
        guest.sh(repair);
        guest.await_health(200, "ready");
        assert!(client(&guest, 30080), "{repair}");
    }

    // IPVS needs no iptables rule to reach a pod here.
    guest.sh("systemctl kill -s STOP kube-proxy; nft flush ruleset; sleep 8");
    assert!(client(&guest, 30080));
    assert_eq!(guest.get(10270, "/healthz").code, 200, "{}", guest.json("status"));
    assert_eq!(guest.sh("cat /proc/net/ip_tables_names 2>/dev/null || :"), "", "a legacy table was created");
}

#[test]
#[ignore = "slow: boots a virtual machine"]
fn a_legacy_proxy_is_found_beside_nftables_nat_and_a_full_conntrack_table_warns() {
    let Some(image) = Image::machine() else { return };
    let Some(_) = image.with_nodegate("[checks.host]\ninterval = '2s'").with_kubernetes(Proxy::IptablesLegacy) else {
        return;
    };
    let guest = image.boot();
    guest.sh("iptables-nft -t nat -A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE; systemctl restart nodegate");
    await_entry(&guest, port("30080"), &["Service default/web", "\"pass\""]);
    await_entry(&guest, check("host"), &["iptables-legacy table", "iptables-nft table ip nat"]);

    guest.sh("sysctl net.netfilter.nf_conntrack_max=1000 net.netfilter.nf_conntrack_udp_timeout=600
              bash -c 'for port in {20001..20950}; do echo >/dev/udp/127.0.0.1/$port; done'");
    await_entry(&guest, check("host"), &["conntrack-nearly-full"]);
}

#[test]
#[ignore = "slow: boots a virtual machine"]
fn under_ipvs_a_terminating_pod_fails_its_local_service() {
    let Some(image) = Image::machine() else { return };
    let Some(_) = image.with_nodegate("ports = [30081]").with_kubernetes(Proxy::Ipvs) else { return };
    let ingress = Service::new("ingress", 30081).on(&[1]).local().spec("type", "LoadBalancer");
    image.site.apply(&ingress.objects());
    let guest = image.boot();
    guest.await_health(200, "ready");
    await_entry(&guest, port("30081"), &["(Local)", "\"pass\""]);

    guest.site.apply(&ingress.clone().terminating(1).objects());
    await_entry(&guest, check("port/30081"), &["\"fail\"", "healthCheckNodePort"]);
    assert!(client(&guest, 30081), "the pod still serves");
    guest.site.apply(&ingress.objects());
    guest.await_health(200, "ready");
}
