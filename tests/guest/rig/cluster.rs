//! Makes an image a Kubernetes worker: etcd and the API server run outside it, and kube-proxy inside.

use super::image::Image;
use super::{NODE, OUTSIDE};
use crate::common::{Request, Sandbox, Service, Shell, programs, source};
use serde_json::{Value, json};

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
        self.site.start_etcd();
        self.site.start_api_server(OUTSIDE, "");
        self.site.apply(&[json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"},
            "status": {"addresses": [{"type": "InternalIP", "address": NODE}]},
        })]);
        self.site.apply(&Service::new("web", 30080).on(&[1]).objects());

        let (mode, backend) = match proxy {
            Proxy::IptablesNft => ("iptables", "nft"),
            Proxy::IptablesLegacy => ("iptables", "legacy"),
            Proxy::Ipvs => ("ipvs", "nft"),
        };
        self.copy("kubeconfig", "/etc/kubernetes/kubeconfig", "600");
        self.copy(source("tests/guest/rig/pod"), "/usr/local/bin/pod", "755");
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
        self.copy(self.site.sh(&format!("command -v {name}")), &format!("/usr/local/bin/{name}"), "755")
    }
}

impl Sandbox {
    /// Creates or changes objects in the site's cluster.
    pub fn apply(&self, objects: &[Value]) {
        self.call_api(&Vec::from_iter(objects.iter().flat_map(Request::apply)));
    }
}
