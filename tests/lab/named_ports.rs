//! `ports` entries that name a Service.

use serde_json::json;

use crate::rig::{Gate, Mode, Service, until};

fn shop(http: u16, https: u16) -> Service {
    let ports =
        json!([{"name": "http", "port": 80, "nodePort": http}, {"name": "https", "port": 443, "nodePort": https}]);
    Service::new("shop", http).spec("ports", ports).on(&[1])
}

fn probes(gate: Gate, expected: &[u64]) {
    until(&format!("the configured ports are {expected:?}"), || {
        let status = gate.status();
        let configured = status["ports"].as_array().unwrap().iter().filter(|it| it["configured"] == true);
        configured.map(|it| it["port"].as_u64().unwrap()).eq(expected.iter().copied())
    });
}

in_each_mode!(a_service_is_found_by_name_or_number_and_followed_to_a_new_node_port);

fn a_service_is_found_by_name_or_number_and_followed_to_a_new_node_port(mode: Mode) {
    let lab = lab!(mode);
    lab.apply(&shop(30090, 30091));
    until("the Service works", || lab.client("10.80.0.11:30090"));
    let gate = lab.nodegate(1, "ports = ['default/shop:80', 'default/here']").becomes(200);
    probes(gate, &[30080, 30090]);
    assert_eq!(gate.shows("[+]port/default/shop:80 ok").get("/healthz/port/default/shop:80").code, 200);

    // Only the port named http has endpoints, so the number of the other comes from a rule that rejects.
    gate.reload("ports = ['default/shop:http', 'default/shop:443', 'default/shop:81', 'default/shpo']");
    let warning = |name| format!("kube-proxy's rules on this node have no NodePort for default/{name} now.");
    assert_eq!(
        gate.user(crate::rig::User::Root).cli("validate --json").json()["warnings"],
        json!(["shop:81", "shpo"].map(warning))
    );

    gate.reload("ports = ['default/shop:http']\n[checks.'port/default/shop:http']\npath = '/'");
    gate.shows("[+]port/default/shop:http ok");
    lab.apply(&shop(30190, 30191));
    probes(gate, &[30190]);
    gate.becomes(200).stays(200, 1);
    lab.sh(
        "n1",
        "nft add table inet f; nft add chain inet f c '{ type filter hook prerouting priority -300; }'
        nft add rule inet f c tcp dport 30190 drop",
    );
    gate.becomes(503).shows("[-]port/default/shop:http failed: packet-dropped");
}
