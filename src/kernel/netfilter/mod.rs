//! nftables, legacy iptables, IPVS, conntrack and listening sockets.
