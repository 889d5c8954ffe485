//! What `/proc` says about forwarding.

use std::fs::read_to_string;

use crate::kernel::Family;

fn number(path: &str) -> Option<i32> {
    read_to_string(format!("/proc/sys/net/{path}")).ok()?.trim().parse().ok()
}

/// The setting, if any, that keeps packets which arrive on this link from being forwarded.
pub fn forwarding_off(family: Family, link: &str) -> Option<String> {
    let off = |path: &str| number(path) == Some(0);
    match family {
        Family::V4 if !off(&format!("ipv4/conf/{link}/forwarding")) => None,
        Family::V4 if off("ipv4/ip_forward") => Some("net.ipv4.ip_forward".into()),
        // sysctl writes a dot in a link's name as a slash.
        Family::V4 => Some(format!("net.ipv4.conf.{}.forwarding", link.replace('.', "/"))),
        // A link's own IPv6 `forwarding` does not decide this, but its `force_forwarding` (Linux 6.17) does.
        Family::V6 if number(&format!("ipv6/conf/{link}/force_forwarding")) == Some(1) => None,
        Family::V6 => off("ipv6/conf/all/forwarding").then(|| "net.ipv6.conf.all.forwarding".into()),
    }
}

/// Whether the link drops IPv4 packets whose source is routed elsewhere. The higher of two settings counts.
pub fn strict_reverse_path(link: &str) -> bool {
    ["all", link].iter().filter_map(|name| number(&format!("ipv4/conf/{name}/rp_filter"))).max() == Some(1)
}
