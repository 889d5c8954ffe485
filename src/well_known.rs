//! Ports and links by which the programs of a Kubernetes node are known.

use std::ops::RangeInclusive;

pub const INGRESS_PORTS: [u16; 2] = [80, 443];
/// The API server's default. A cluster may have another range.
pub const NODE_PORTS: RangeInclusive<u16> = 30000..=32767;
pub const KUBELET_HEALTH_PORT: u16 = 10248;
pub const PROXY_METRICS_PORT: u16 = 10249;
pub const KUBELET_API_PORT: u16 = 10250;
/// kube-proxy's. Cilium has this one too, and so may nodegate.
pub const PROXY_HEALTH_PORT: u16 = 10256;
/// nodegate's default.
pub const CHECK_PORT: u16 = 10270;

/// Links that only an eBPF data plane has: Cilium's and Calico's.
pub const EBPF_LINKS: [&str; 2] = ["cilium_host", "bpfin.cali"];
