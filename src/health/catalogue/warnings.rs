//! Reasons that the `dns` and `host` checks give.

reasons! {
    CONNTRACK_NEARLY_FULL = "conntrack-nearly-full", "The connection tracking table is 90% full. When it fills, new connections are dropped.",
        "Raise `conntrack.maxPerCore` in kube-proxy's config, or find the source of the connections with `conntrack -L`.";
    DISK_LOW = "disk-low", "A file system has under 10% of its space or 5% of its inodes left. At that point the kubelet starts to evict pods.",
        "Remove unused images (`crictl rmi --prune`) and old logs, or grow the disk.";
    MEMORY_LOW = "memory-low", "Under 5% of the memory is available.",
        "Set memory limits on the pods, or reserve more for the system in the kubelet's config.";
    IPTABLES_MIXED = "iptables-mixed", "Both iptables-legacy and iptables-nft hold rules. A packet must pass both, but each tool shows only its own.",
        "Compare `iptables-legacy-save` with `iptables-nft-save`, and move every program to one backend.";
    DNS_RULES_LOST = "dns-rules-lost", "This node's rules do not carry queries from the cluster DNS address to the DNS pods.",
        "Restart kube-proxy on this node. In nftables mode, first run `nft delete table ip kube-proxy`.";
    DNS_BLOCKED_HERE = "dns-blocked-here", "This node's own firewall or routes stop queries to the DNS pods.",
        "Allow UDP and TCP port 53 to the pod network in this node's firewall, and check its routes to the pods.";
    DNS_PODS_DOWN = "dns-pods-down", "DNS pods are missing, refuse queries or answer with an error.",
        "Check them with `kubectl -n kube-system get pods -l k8s-app=kube-dns -o wide`.";
    DNS_REMOTE_UNREACHABLE = "dns-remote-unreachable", "DNS pods on other nodes time out, although this node's rules are correct.",
        "Allow UDP and TCP port 53 between the nodes. Compare the security groups of the node groups.";
    DNS_NO_ANSWER = "dns-no-answer", "The DNS server does not answer.", "Check that it runs, and that it listens on this address.";
    DNS_NOT_RESOLVED = "dns-not-resolved", "The DNS server answers, but not with an address for the name.",
        "Check the name in `query`, and the server's zones and upstreams.";
}
