//! The presets that name systemd units or a kubelet.

use crate::rig::{Image, NODE, Proxy, Shell, documented, programs, source};

fn preset(name: &str) -> String {
    std::fs::read_to_string(source(&format!("config/presets/{name}.toml"))).unwrap()
}

#[test]
fn a_typhoon_worker_is_ready_only_while_it_has_an_ingress_of_any_kind() {
    let Some(image) = Image::container() else { return };
    image.with_nodegate(&preset("typhoon")).with_unit("kubelet", "sleep infinity").write("/srv/healthz", "ok");
    let guest = image.boot();
    let await_answer = |status: u16, line: &str| {
        let answer = format!("curl -si {NODE}:10254/healthz | tee answer");
        guest.site.until(&format!("{answer}; grep 'HTTP/1.1 {status}' answer; grep -F '{line}' answer"));
    };
    await_answer(503, "[+]kubelet ok");
    await_answer(503, "[-]port/443 failed");

    // This ingress has no port 80, and no health port that the host can see.
    guest.sh("systemd-run --unit plain busybox httpd -f -p 443 -h /srv");
    await_answer(200, "[+]port/443 ok");
    guest.sh("systemctl stop plain");
    await_answer(503, "[-]port/443 failed");

    // This one has its health port where the preset of 0.1.0 wanted it.
    guest.sh("systemd-run --unit moved sh -c 'busybox httpd -p 443 -h /srv; busybox httpd -f -p 10253 -h /srv'");
    await_answer(200, "[+]ingress ok");
}

#[test]
fn a_kubeadm_worker_is_held_until_its_kubelet_runs() {
    let Some(image) = Image::container() else { return };
    let Some(_) = image.with_nodegate(&preset("kubeadm")).with_kubernetes(Proxy::IptablesNft) else { return };
    image.sh("systemctl disable kubelet");
    let guest = image.boot();
    guest.await_health(503, "[+]nodeports ok");
    guest.sh("systemctl start kubelet");
    guest.await_health(200, "[+]kubelet ok");
}

#[test]
fn the_documented_haproxy_backend_sends_traffic_only_to_a_ready_node() {
    let Some(image) = programs(&["haproxy"]).and_then(|()| Image::container()) else { return };
    image.write("/srv/index.html", "ok").with_unit("web", "busybox httpd -f -p 30080 -h /srv");
    image.with_nodegate("ports = [30080]\n");
    let guest = image.boot();
    let backend = documented("load-balancers.md", "HAProxy", "haproxy").replace("10.0.1.", "10.80.0.");
    let config = format!("frontend clients\n  bind 127.0.0.1:80\n  default_backend workers\n{backend}");
    guest.site.write("haproxy.cfg", &config);
    guest.site.spawn_script("haproxy", "haproxy -db -f haproxy.cfg");
    guest.sh("nodegate drain");
    guest.site.until("grep 'workers/worker1 is DOWN.*503' haproxy.log");
    guest.sh("nodegate undrain");
    guest.site.until("grep 'workers/worker1 is UP' haproxy.log; curl -fsm 2 127.0.0.1");
}
