//! Makes an image a Kubernetes worker: etcd and the API server run outside it, and kube-proxy inside.

use super::image::Image;
use super::{NODE, OUTSIDE};
use crate::common::{Shell, Site, programs, quote, source};
use serde_json::{Value, json};
use std::path::Path;

#[derive(Clone, Copy, Debug)]
pub enum Proxy {
    IptablesNft,
    IptablesLegacy,
    /// Only in a machine.
    Ipvs,
}

impl Image {
    /// Adds the units `containerd`, `kubelet`, `kube-proxy` and `pod`, and the Service `web` on NodePort 30080.
    ///
    /// The pod is a web server at 10.244.1.2:80, behind the bridge `cni0`. The real kubelet writes kernel-wide
    /// sysctls, so in a container a stand-in serves its health port.
    pub fn with_kubernetes(&self, proxy: Proxy) -> Option<&Self> {
        programs(&["etcd", "kube-apiserver", "kubectl", "kube-proxy", "kubelet", "openssl"])?;
        self.site.start_control_plane();
        self.site.service("web", 30080, "Cluster", &["10.244.1.2"]);

        let (mode, backend) = match proxy {
            Proxy::IptablesNft => ("iptables", "nft"),
            Proxy::IptablesLegacy => ("iptables", "legacy"),
            Proxy::Ipvs => ("ipvs", "nft"),
        };
        self.copy(&self.site.dir().join("kubeconfig"), "/etc/kubernetes/kubeconfig", "600");
        self.copy(&source("tests/guest/rig/pod"), "/usr/local/bin/pod", "755");
        self.write("/srv/index.html", "ok").write("/srv/healthz", "ok");
        self.write("/etc/sysctl.d/90-kubernetes.conf", "net.ipv4.ip_forward = 1\n");
        self.with_unit("pod", "pod");
        self.with_program("kube-proxy").with_unit(
            "kube-proxy",
            &format!(
                "kube-proxy --kubeconfig /etc/kubernetes/kubeconfig --proxy-mode {mode} --cluster-cidr 10.244.0.0/16 \
                 --conntrack-max-per-core 0 --oom-score-adj 0"
            ),
        );
        if self.emulated {
            // The kubelet does not sync its certificate to disk, and cannot start if a power cut has emptied it.
            let command = "kubelet --kubeconfig /etc/kubernetes/kubeconfig --cert-dir /run/kubelet";
            self.with_program("kubelet").with_unit("kubelet", command);
            self.write("/etc/modules-load.d/kubernetes.conf", "nf_conntrack\n");
        } else {
            self.with_unit("kubelet", "busybox httpd -f -p 127.0.0.1:10248 -h /srv");
        }
        self.sh(&format!(
            "systemctl enable containerd
             update-alternatives --set iptables /usr/sbin/iptables-{backend}
             update-alternatives --set ip6tables /usr/sbin/ip6tables-{backend}"
        ));
        Some(self)
    }

    /// Adds and enables `NAME.service`.
    pub fn with_unit(&self, name: &str, command: &str) -> &Self {
        self.write(
            &format!("/etc/systemd/system/{name}.service"),
            &format!(
                "[Unit]\nAfter=network.target containerd.service\nStartLimitIntervalSec=0\n\
                 [Service]\nExecStart={command}\nRestart=always\nRestartSec=1\n\
                 [Install]\nWantedBy=multi-user.target\n"
            ),
        );
        self.sh(&format!("systemctl enable {name}"));
        self
    }

    fn with_program(&self, name: &str) -> &Self {
        self.copy(Path::new(&self.site.sh(&format!("command -v {name}"))), &format!("/usr/local/bin/{name}"), "755")
    }
}

impl Site {
    fn start_control_plane(&self) {
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {
                "server": format!("https://{OUTSIDE}:6443"), "insecure-skip-tls-verify": true}}],
            "users": [{"name": "test", "user": {"token": "test"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        std::fs::write(self.dir().join("kubeconfig"), kubeconfig.to_string()).unwrap();
        self.spawn("etcd", "etcd --data-dir etcd --unsafe-no-fsync");
        self.start_api_server(&format!(
            "--advertise-address {OUTSIDE} --authorization-mode RBAC --kubelet-preferred-address-types InternalIP"
        ));
        self.until("kubectl --kubeconfig kubeconfig get --raw /readyz");
        self.apply(&json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"},
            "status": {"addresses": [{"type": "InternalIP", "address": NODE}]},
        }));
    }

    /// Creates or changes a NodePort Service whose endpoints are port 80 of `pods`, all on this node.
    pub fn service(&self, name: &str, node_port: u16, policy: &str, pods: &[&str]) {
        self.apply(&json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"name": name},
            "spec": {"type": "NodePort", "externalTrafficPolicy": policy, "ports": [{"port": 80, "nodePort": node_port}]},
        }));
        let endpoints: Vec<_> = pods.iter().map(|pod| json!({"addresses": [pod], "nodeName": "n1"})).collect();
        self.apply(&json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
            "ports": [{"port": 80}], "endpoints": endpoints,
        }));
    }

    pub fn apply(&self, object: &Value) {
        let object = quote(&object.to_string());
        self.sh(&format!("printf %s {object} | kubectl --kubeconfig kubeconfig apply --validate=false -f -"));
    }
}
