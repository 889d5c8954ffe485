//! The namespaces and their links. The table in `mod.rs` has the addresses.

use super::Lab;
use super::sandbox::ROOT;

const IPV4: &str = r#"
for ns in lb n1 n2 p1 p2; do
  ip netns add $ns
  # New namespaces inherit the machine's IPv4 settings. Without DAD, IPv6 addresses work at once.
  ip netns exec $ns sysctl -qw net.ipv4.conf.{all,default}.rp_filter=0 net.ipv6.conf.{all,default}.accept_dad=0 \
    net.ipv4.ip_forward=$([[ $ns == n? ]] && echo 1 || echo 0)
done
ip -n lb -batch - <<END
link set lo up
link add br0 address 02:00:0a:50:00:01 up type bridge
addr add 10.80.0.1/24 dev br0
link add to-n1 master br0 up type veth peer name eth0 netns n1
link add to-n2 master br0 up type veth peer name eth0 netns n2
END
for n in 1 2; do
  ip -n n$n -batch - <<END
link set lo up
link set eth0 up
addr add 10.80.0.1$n/24 dev eth0
route add default via 10.80.0.1
route add 10.244.$((3 - n)).0/24 via 10.80.0.1$((3 - n))
link add cni0 address 02:00:0a:f4:0$n:01 up type bridge
addr add 10.244.$n.1/24 dev cni0
link add veth0 master cni0 up type veth peer name eth0 netns p$n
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
for n in 1 2; do
  ip netns exec n$n sysctl -qw net.ipv6.conf.all.forwarding=1
  ip -n n$n -6 -batch - <<END
addr add fd00:80::1$n/64 dev eth0 nodad
addr add fd00:244:$n::1/64 dev cni0 nodad
route add default via fd00:80::1
route add fd00:244:$((3 - n))::/64 via fd00:80::1$((3 - n))
END
  ip -n p$n addr add fd00:244:$n::2/64 dev eth0 nodad
  ip -n p$n -6 route add default via fd00:244:$n::1
done"#;

impl Lab {
    pub(super) fn wire(&self) {
        self.sh(ROOT, IPV4);
        if self.dual_stack {
            self.sh(ROOT, IPV6);
        }
    }
}
