//! Reasons that the `dns` and `host` checks give.

reasons! {
    DNS_REMOTE_UNREACHABLE = "dns-remote-unreachable", "DNS pods on other nodes time out while this node's rules are sound.",
        "Admit UDP and TCP port 53 between the nodes: compare the node groups' security groups.";
}
