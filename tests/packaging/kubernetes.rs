//! The manifests and the image, read by a real API server and by skopeo. `tests/guest/daemonset.rs` runs them.

use nodegate::config::Config;
use serde_json::{Value, json};

use crate::common::{Shell, entry, programs, quote, source};
use crate::{Here, NODEGATE, generate, presets};

const KUBECTL: &str = "kubectl -n kube-system";

#[test]
fn a_real_api_server_takes_every_manifest_and_lets_the_pod_only_read_nodes() {
    let Some(site) = programs(&["etcd", "kube-apiserver", "kubectl", "openssl"]).and_then(|()| presets::site()) else {
        return;
    };
    site.start_etcd();
    site.start_api_server(presets::NODE, "");
    let apply = format!("{KUBECTL} apply --validate=strict --warnings-as-errors -o json -f");
    let of_kind = |list: &str, kind| entry(&serde_json::from_str::<Value>(list).unwrap()["items"], "kind", kind);
    let assert_lists_every_node = |list: &str| {
        let (service, pod) = (&of_kind(list, "Service"), &of_kind(list, "DaemonSet")["spec"]["template"]);
        assert_eq!(service["metadata"]["name"], "nodegate-peers");
        assert!(service["spec"]["clusterIP"].as_str().unwrap().starts_with("10.96."), "{service}");
        assert_eq!(
            (&service["spec"]["ports"][0]["port"], &service["spec"]["selector"]),
            (&json!(10270), &pod["metadata"]["labels"])
        );
        assert!(service["spec"]["publishNotReadyAddresses"] == true && pod["spec"]["hostNetwork"] == true);
    };
    assert_lists_every_node(&site.sh(&format!("{apply} {}", source("packaging/kubernetes/peers.yaml").display())));

    let mine = "aliases = ['/a:@PORT@']\n[[tcp_listener]]\nlisten = '[::]:81'";
    site.write("mine.toml", mine);
    let presets = generate::presets().into_iter().map(|preset| format!("--preset {preset}"));
    for arguments in presets.chain(["--config mine.toml".into()]) {
        let list = site.sh(&format!("{NODEGATE} generate kubernetes --image a:1 --port 8443 {arguments} | {apply} -"));
        assert_lists_every_node(&list);
        let config =
            Config::from_text(of_kind(&list, "ConfigMap")["data"]["nodegate.toml"].as_str().unwrap(), "").unwrap();
        let container = &of_kind(&list, "DaemonSet")["spec"]["template"]["spec"]["containers"][0];
        assert_eq!(Vec::from_iter(config.ports.iter().map(ToString::to_string)), ["8443"]);
        assert_eq!(container["livenessProbe"]["httpGet"]["port"], config.listen.port());
        assert_eq!(of_kind(&list, "Service")["spec"]["ports"][0]["targetPort"], config.listen.port());
        let is_mine = arguments.contains("mine");
        assert_eq!(config.aliases == ["/a:@PORT@"], is_mine);
        assert_eq!(container["securityContext"]["capabilities"]["add"][2] == "NET_BIND_SERVICE", is_mine);
    }

    let can = |action| {
        site.try_sh(&format!("{KUBECTL} auth can-i {action} --as system:serviceaccount:kube-system:nodegate")).ok()
    };
    assert_eq!(["watch nodes", "patch nodes", "list pods", "get secrets"].map(can), [true, false, false, false]);
}

#[test]
fn what_a_pod_cannot_honour_is_refused() {
    for (config, arguments, complaint) in [
        ("", "kubernetes", "--image"),
        ("", "kubernetes --image 'a\nb: c'", "--image"),
        ("", "kubernetes --image a --url https://example.com/a", "cannot be used with"),
        ("", "kubernetes --image a --json", "--json"),
        ("", "butane --image a", "--url"),
        ("[checks.kubelet]\nunit = 'kubelet'", "kubernetes --image a", "systemd unit"),
        ("state_dir = '/data'", "kubernetes --image a", "state_dir"),
    ] {
        let dir = tempfile::tempdir().unwrap();
        let file = quote(generate::write_config(&dir, &[config]));
        let ran = Here.try_sh(&format!("\"$NODEGATE\" generate {arguments} --config {file}"));
        assert!(!ran.ok() && !ran.stdout.contains("kind:") && ran.stderr.contains(complaint), "{arguments}: {ran:?}");
    }
}

#[test]
fn skopeo_finds_each_architectures_binary_in_the_image() {
    let Some(()) = programs(&["skopeo"]) else { return };
    let scratch = tempfile::tempdir().unwrap();
    let dir = scratch.path().display();
    Here.sh(&format!("packaging/image {dir}/image.tar localhost/nodegate:1 amd64=/bin/true arm64=/bin/false"));
    for (arch, binary) in [("amd64", "/bin/true"), ("arm64", "/bin/false")] {
        Here.sh(&format!(
            "cd {dir}
             skopeo --insecure-policy --override-arch {arch} copy oci-archive:image.tar:1 dir:{arch}
             layer=$(skopeo inspect --format '{{{{index .Layers 0}}}}' dir:{arch})
             tar -xOf {arch}/${{layer#*:}} usr/bin/nodegate | cmp - {binary}"
        ));
    }
}
