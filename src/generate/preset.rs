//! The config file that an installer writes.

use super::files::without_comments;
use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Preset {
    /// Typhoon workers: checked on 10254, ingress required
    Typhoon,
    /// k3s with Traefik and ServiceLB, and a port for TCP checks
    K3s,
    /// EKS nodes with the VPC CNI
    Eks,
    /// kubeadm workers behind your own load balancer, on NodePorts
    Kubeadm,
    /// API server and etcd, behind TCP checks
    ControlPlane,
}

pub fn config(preset: Option<Preset>, ports: &[u16]) -> String {
    let mut settings = without_comments(match preset {
        None => include_str!("../../config/nodegate.toml"),
        Some(Preset::Typhoon) => include_str!("../../config/presets/typhoon.toml"),
        Some(Preset::K3s) => include_str!("../../config/presets/k3s.toml"),
        Some(Preset::Eks) => include_str!("../../config/presets/eks.toml"),
        Some(Preset::Kubeadm) => include_str!("../../config/presets/kubeadm.toml"),
        Some(Preset::ControlPlane) => include_str!("../../config/presets/control-plane.toml"),
    });
    if !ports.is_empty() {
        let others: String = settings.split_inclusive('\n').filter(|line| !line.starts_with("ports = ")).collect();
        settings = format!("ports = {:?}\n{others}", Vec::from_iter(BTreeSet::from_iter(ports)));
    }
    format!("# From `nodegate generate`. Put your own settings in conf.d/*.toml.\n{settings}")
}
