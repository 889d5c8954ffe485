//! What the names of tables, chains and Services give away. None of them is an API.

use super::Owner;

/// Beginnings of the names of tables and chains that enforce network policy.
const POLICY: [(&str, &str); 13] = [
    ("cali-", "Calico"),
    ("calico", "Calico"),
    ("KUBE-ROUTER-", "kube-router"),
    ("KUBE-POD-FW-", "kube-router"),
    ("KUBE-NWPLCY-", "kube-router"),
    ("CILIUM_", "Cilium"),
    ("ANTREA-", "Antrea"),
    ("antrea", "Antrea"),
    ("kube-network-policies", "kube-network-policies"),
    ("kindnet-network-policies", "kube-network-policies"),
    ("WEAVE-NPC", "Weave Net"),
    ("AZURE-NPM", "Azure NPM"),
    ("azure-npm", "Azure NPM"),
];

/// Those of the others that change with pods, Services or bans.
const CHURNING: [&str; 12] = [
    "KUBE-",
    "kube-",
    "CNI-",
    "cni_",
    "crio-",
    "CRIO-",
    "AWS-",
    "FLANNEL",
    "DOCKER-ISOLATION",
    "OLD_CILIUM",
    "ISTIO_",
    "f2b-",
];

pub const API_SERVICE: &str = "default/kubernetes:https";
pub const PEERS_SERVICE: &str = "nodegate-peers";

fn network_policy(table: &str, chain: &str) -> Option<&'static str> {
    POLICY.into_iter().find(|(start, _)| table.starts_with(start) || chain.starts_with(start)).map(|(_, cni)| cni)
}

pub fn churns(table: &str, chain: &str) -> bool {
    network_policy(table, chain).is_some()
        || CHURNING.iter().any(|start| table.starts_with(start) || chain.starts_with(start))
}

/// Of a rule that stops packets.
pub fn owner(table: &str, chain: &str, comment: &str) -> Owner {
    match (table, chain) {
        ("kube-proxy", "reject-chain") => Owner::NoEndpoints,
        ("kube-proxy", _) if chain.ends_with("endpoints-check") => Owner::NoLocalEndpoints,
        ("kube-proxy", _) if chain.starts_with("firewall-") => Owner::SourceRanges,
        ("filter", "KUBE-PROXY-FIREWALL" | "KUBE-SOURCE-RANGES-FIREWALL") => Owner::SourceRanges,
        _ if chain.starts_with("KUBE-") && comment.ends_with(" has no endpoints") => Owner::NoEndpoints,
        _ if chain.starts_with("KUBE-") && comment.ends_with(" has no local endpoints") => Owner::NoLocalEndpoints,
        _ if comment.contains("Unknown interface") => Owner::UnknownInterface,
        // Calico also puts rules of its own straight into the built-in chains.
        _ if comment.starts_with("cali:") => Owner::NetworkPolicy("Calico"),
        _ => network_policy(table, chain).map_or(Owner::Host, Owner::NetworkPolicy),
    }
}

/// How well `namespace/name:port` fits the cluster DNS Service; lower is better. None: it is another Service.
pub fn dns_rank(service: &str) -> Option<u8> {
    let name = service.strip_prefix("kube-system/").or_else(|| service.strip_prefix("openshift-dns/"))?;
    match name.split(':').next()? {
        "kube-dns" | "dns-default" => Some(0),
        // NodeLocal DNSCache makes a second Service for the same pods.
        name => (name.contains("coredns") && !name.ends_with("upstream")).then_some(1),
    }
}

pub fn is_peers(service: &str) -> bool {
    service.split(['/', ':']).nth(1) == Some(PEERS_SERVICE)
}

/// Whether the rule with this comment, in `KUBE-SERVICES`, tells of more than a ClusterIP that nobody asks about.
pub fn matters(comment: &str) -> bool {
    let of_cluster_ip = [" cluster IP", " endpoints"].iter().any(|end| comment.ends_with(end));
    let service = service_of(comment);
    !of_cluster_ip || service == API_SERVICE || dns_rank(service).is_some() || is_peers(service)
}

/// kube-proxy's comments start with the Service's name.
pub fn service_of(comment: &str) -> &str {
    comment.split(' ').next().unwrap_or_default()
}
