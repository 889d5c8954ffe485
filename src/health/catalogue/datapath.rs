//! Reasons why traffic to a port does not get through.

reasons! {
    LINK_DOWN = "link-down", "A link that the traffic must cross is down.",
        "Bring it up with `ip link set NAME up`. If it is the pod bridge, restart the CNI's pod too.";
    FORWARDING_OFF = "forwarding-off", "The kernel does not forward packets, so none reach a pod.",
        "Set the named sysctl to 1 with `sysctl -w`, and in /etc/sysctl.d/ so that it survives a reboot.";
    RULES_MISSING = "rules-missing", "kube-proxy's rules have been flushed, or were never written.",
        "Restart kube-proxy. Left alone, it may not rewrite its rules for an hour. In nftables mode, first run `nft delete table ip kube-proxy` (and `ip6`).";
    JUMP_MISSING = "jump-missing", "kube-proxy's rules are there, but packets from outside are not sent into them.",
        "Restart kube-proxy, which puts the jump back. Then find what removed it: usually a firewall reload.";
    HOSTPORT_RULES_MISSING = "hostport-rules-missing", "The rules that publish pods' hostPorts are gone, or nothing leads to them.",
        "Delete the pod that has the hostPort: its rules come back only with a new pod.";
    PACKET_DROPPED = "packet-dropped", "A firewall rule or policy on this node stops traffic to the port.",
        "Remove the named rule or admit the traffic ahead of it, in the running firewall and in its saved rules.";
    MASQUERADE_MISSING = "masquerade-missing", "Traffic leaves for another node unmasqueraded, so the replies miss this one.",
        "Restart kube-proxy, which puts its POSTROUTING rules back.";
    ROUTE_MISSING = "route-missing", "This node has no usable route to the pods behind the port.",
        "Check the CNI's pod on this node, and on the node that has those pods, which may have withdrawn the route. Remove any route or `ip rule` that discards them.";
    NO_LOCAL_ENDPOINTS = "no-local-endpoints", "The Service has policy Local and no ready pod on this node.",
        "Expected on nodes without such a pod. Otherwise see why the pod is not ready, or use policy Cluster.";
    PORT_NOT_SERVED = "port-not-served", "Nothing on this node serves the port.",
        "Start the ingress or whatever else should serve it, or correct `ports` and the load balancer's target port.";
    RULES_BROKEN = "rules-broken", "The Service's pods answer this node directly, but not through the port.",
        "Restart kube-proxy, and check that its `--nodeport-addresses` covers this node's address.";
    SERVER_NOT_ANSWERING = "server-not-answering", "The pod or process that serves the port on this node refuses connections, or leaves them unanswered.",
        "Read its log and restart it. A listener that times out is hung, or its accept queue is full.";
    OUTSIDE_UNREACHABLE = "outside-unreachable", "The port works from the node itself, but not from outside.",
        "No rule explains it. Look at `tc filter show dev UPLINK ingress`, `ip rule`, and the pod's own routes and firewall.";
    DATA_DROPPED = "data-dropped", "Connections to the port open, but what is sent after the handshake is lost.",
        "Look for a firewall rule that admits SYN packets and not the rest of a connection.";
    MTU_BLACK_HOLE = "mtu-black-hole", "Small packets reach the pods, but full-size ones vanish with no ICMP error.",
        "Compare the MTU of the pods, the tunnel and the uplink with what the network carries, and admit ICMP \"fragmentation needed\".";
    NO_RETURN_PATH = "no-return-path", "Replies cannot reach clients beyond this node's subnet.",
        "Restore the default route, usually by renewing the DHCP lease, and check that its gateway answers.";
    BALANCER_BLOCKED = "balancer-blocked", "A firewall rule stops the address from which the health checks come, and admits others.",
        "Lift the ban, and exempt the load balancer's addresses in fail2ban or whatever wrote the rule.";
    CONNECTIONS_FAILING = "connections-failing", "Some connections to the port fail, and no rule, route or pod explains it.",
        "Look for packet loss, a full conntrack table, or a server whose accept queue overflows.";
    PORT_UNREACHABLE = "port-unreachable", "The port does not answer, and no rule says why.",
        "Check the pods behind the port. Without privilege, run nodegate under its systemd unit to learn the cause.";
    NODE_UNPROVEN = "node-unproven", "The Service's pods do not answer, and no Service has worked through this node since it booted.",
        "Check the Service's pods, then the CNI on this node. Any one working Service admits the node.";
    NO_ENDPOINTS = "no-endpoints", "The Service has no ready pod anywhere, according to this node's rules.",
        "See why its pods are not ready: `kubectl describe service NAME`.";
    BACKENDS_DOWN = "backends-down", "Some or all of the pods behind the port do not answer, and nothing on this node explains it.",
        "Check the pods, their nodes and their network policies. If other nodes reach them, check kube-proxy and the CNI on this node.";
    PORT_ELSEWHERE = "port-elsewhere", "The port is served on another address than the one that the load balancer checks.",
        "Make the load balancer's target and kube-proxy's `--nodeport-addresses` agree, or write the port as \"ADDR:PORT\".";
    PORT_UNPROVEN = "port-unproven", "The port has not been probed yet.", "Ask again in a second.";
    CHECK_PORT_SHADOWED = "check-port-shadowed", "Something else has the check port, so the load balancer never reaches nodegate.",
        "Move the pod's hostPort or the other process to another port, or change `listen`.";
    CHECK_PORT_BLOCKED = "check-port-blocked", "The host firewall stops the check port or a TCP listener.",
        "Admit the load balancer to this port, in the running firewall and in its saved rules.";
    OUTSIDE_PROBE_OFF = "outside-probe-off", "The outside probe is turned off, so ports are probed from the node itself.",
        "Remove `outside_probe = false` to see faults in PREROUTING and FORWARD too.";
    OUTSIDE_PROBE_UNAVAILABLE = "outside-probe-unavailable", "The outside probe cannot run here, so ports are probed from the node itself.",
        "It needs CAP_NET_ADMIN, /dev/net/tun (`modprobe tun`) and an address other than loopback.";
    OUTSIDE_PROBE_INCONCLUSIVE = "outside-probe-inconclusive", "The outside probe fails where real clients may not, so the probe from the node itself decides.",
        "Nothing to do if clients get through. Admit the node's own subnet to the port to get the outside probe back.";
}
