//! The namespaces and their links. The table in `mod.rs` has the addresses.

use super::{Lab, ROOT};

/// A client beyond the workers' subnet, so that replies to it need a route.
pub const FAR_CLIENT: &str = "198.51.100.7";

const IPV4: &str = r#"
for ns in lb $(for n in $workers; do echo n$n p$n; done); do
  ip netns add $ns
  # New namespaces inherit the machine's IPv4 settings. Without DAD, IPv6 addresses work at once.
  ip netns exec $ns sysctl -qw net.ipv4.conf.{all,default}.rp_filter=0 net.ipv6.conf.{all,default}.accept_dad=0 \
    net.ipv4.ip_forward=$([[ $ns == n? ]] && echo 1 || echo 0)
done
ip -n lb -batch - <<END
link set lo up
addr add $far_client/32 dev lo
link add br0 address 02:00:0a:50:00:01 up type bridge
addr add 10.80.0.1/24 dev br0
END
for n in $workers; do
  ip -n lb link add to-n$n master br0 up type veth peer name eth0 address 02:00:0a:50:00:1$n netns n$n
  ip -n n$n -batch - <<END
link set lo up
link set eth0 up
addr add 10.80.0.1$n/24 dev eth0
route add default via 10.80.0.1
link add cni0 address 02:00:0a:f4:0$n:01 mtu $pod_mtu up type bridge
addr add 10.244.$n.1/24 dev cni0
link add veth0 mtu $pod_mtu master cni0 up type veth peer name eth0 mtu $pod_mtu netns p$n
END
  ip -n p$n -batch - <<END
link set lo up
link set eth0 up
addr add 10.244.$n.2/24 dev eth0
route add default via 10.244.$n.1
END
done"#;

const IPV6: &str = r#"
ip -n lb addr add fd00:80::1/64 dev br0 nodad
for n in $workers; do
  ip netns exec n$n sysctl -qw net.ipv6.conf.all.forwarding=1
  ip -n n$n -6 -batch - <<END
addr add fd00:80::1$n/64 dev eth0 nodad
addr add fd00:244:$n::1/64 dev cni0 nodad
route add default via fd00:80::1
END
  for m in ${workers/$n/}; do ip -n n$n -6 route add fd00:244:$m::/64 via fd00:80::1$m; done
  ip -n p$n addr add fd00:244:$n::2/64 dev eth0 nodad
  ip -n p$n -6 route add default via fd00:244:$n::1
done"#;

/// As flannel's host-gw backend routes pods.
const ROUTES: &str = "for m in ${workers/$n/}; do ip route replace 10.244.$m.0/24 via 10.80.0.1$m; done";

/// As flannel's VXLAN backend does: for each other node a route, a neighbour and a forwarding entry.
const VXLAN: &str = r#"
if [[ ! -e /sys/class/net/flannel.1 ]]; then
  ip link add flannel.1 address 02:00:0a:f4:0$n:00 type vxlan id 1 local 10.80.0.1$n dev eth0 dstport 8472 nolearning
  ip addr add 10.244.$n.0/32 dev flannel.1
fi
ip link set flannel.1 up
for m in ${workers/$n/}; do
  ip neigh replace 10.244.$m.0 lladdr 02:00:0a:f4:0$m:00 dev flannel.1 nud permanent
  bridge fdb replace 02:00:0a:f4:0$m:00 dev flannel.1 dst 10.80.0.1$m self permanent
  ip route replace 10.244.$m.0/24 via 10.244.$m.0 dev flannel.1 onlink
done"#;

impl Lab {
    pub(super) fn wire(&self) {
        self.sh(ROOT, &(self.variables() + IPV4));
        self.workers().for_each(|worker| self.route_pods(worker));
        if self.dual_stack {
            self.sh(ROOT, &(self.variables() + IPV6));
        }
    }

    /// Writes a worker's way to the other workers' IPv4 pods, as its CNI does when it starts.
    pub fn route_pods(&self, n: u8) {
        self.sh(&format!("n{n}"), &format!("n={n} {}{}", self.variables(), if self.vxlan { VXLAN } else { ROUTES }));
    }

    fn variables(&self) -> String {
        let workers = Vec::from_iter(self.workers().map(|n| n.to_string())).join(" ");
        format!("workers='{workers}' far_client={FAR_CLIENT} pod_mtu={}\n", if self.vxlan { 1450 } else { 1500 })
    }
}
