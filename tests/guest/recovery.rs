//! Reboots of a virtual machine with the real kubelet and containerd.

use crate::rig::{Image, NODE, Proxy, Shell};

#[test]
#[ignore = "slow: boots a virtual machine"]
fn the_node_serves_again_after_a_power_cut() {
    let Some(image) = Image::machine() else { return };
    let Some(_) = image.with_kubernetes(Proxy::Ipvs) else { return };
    let guest = image.boot();
    guest.site.until(&format!("curl -fsm2 {NODE}:30080"));
    guest.cut_power();
    guest.site.until(&format!("curl -fsm2 {NODE}:30080"));
    guest.until("curl -fs localhost:10248/healthz");
}
