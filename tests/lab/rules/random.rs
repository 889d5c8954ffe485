//! On seeded random firewalls, a simulation predicts what the kernel does to a real client.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::Reader;

const FIREWALLS: usize = 30;

/// A rule takes at most one condition from each group.
const IPTABLES: &[&[&str]] = &[
    &[
        "-s 10.80.0.0/24",
        "! -s 10.80.0.1",
        "-s 10.64.0.0/11",
        "-m iprange --src-range 10.80.0.2-10.80.0.9",
        "-m set --match-set nets src",
    ],
    &["-d 10.244.1.2", "! -d 10.244.0.0/23", "-m addrtype ! --dst-type LOCAL", "-m set ! --match-set ends dst,dst"],
    &["-i eth0", "-i eth", "! -i e+", "-o cni+", "! -o cni0"],
    &[
        "-p tcp --dport 80",
        "-p tcp ! --dport 70:90",
        "! -p udp",
        "-p tcp ! --syn",
        "-p tcp -m multiport --dports 1,79:81",
        "-p tcp --sport 1024:",
    ],
    &[
        "-m state --state NEW",
        "-m conntrack ! --ctstate DNAT",
        "-m mark --mark 1/3",
        "-m mark ! --mark 2",
        "-m pkttype --pkt-type unicast",
    ],
];
const IPTABLES_ACTIONS: &[&str] = &[
    "-j ACCEPT",
    "-j DROP",
    "-j REJECT",
    "-j RETURN",
    "-j MARK --set-xmark 1/1",
    "-j MARK --set-mark 2",
    "",
    "-j NEXT",
    "-g NEXT",
];

const NFT: &[&[&str]] = &[
    &[
        "ip saddr 10.80.0.0/24",
        "ip saddr != 10.80.0.1",
        "ip saddr 10.64.0.0/11",
        "ip saddr { 10.1.0.0/16, 10.80.0.0/30 }",
        "ip saddr 10.80.0.2-10.80.0.9",
    ],
    &[
        "ip daddr 10.244.1.2",
        "ip daddr { 10.244.1.2, 10.3.0.1, 10.3.0.7 }",
        "ip daddr != { 10.244.0.0/23, 10.3.0.1 }",
        "fib daddr type != local",
        "ip daddr . tcp dport { 10.244.1.2 . 80 }",
    ],
    &["iif eth0", "iifname eth", "iifname != \"e*\"", "oifname { lo, cni0 }", "oif != cni0"],
    &[
        "tcp dport 80",
        "tcp dport != 70-90",
        "meta l4proto { udp, icmp }",
        "tcp flags & syn == 0",
        "tcp dport { 1, 81-90 }",
        "tcp dport > 79",
        "tcp dport < 80",
    ],
    &["ct state new", "ct status dnat", "ct state { established, related }", "meta mark & 3 == 1", "meta mark != 2"],
];
const NFT_ACTIONS: &[&str] = &[
    "accept",
    "drop",
    "reject",
    "return",
    "meta mark set meta mark | 1",
    "meta mark set 2",
    "counter",
    "jump NEXT",
    "goto NEXT",
];

/// (chain, text) of each rule. Chain N leads only to chain N + 1, and chain 3 is empty.
fn firewall(
    groups: &'static [&[&str]],
    actions: &'static [&str],
) -> impl Strategy<Value = (bool, Vec<(usize, String)>)> {
    let conditions = Vec::from_iter(groups.iter().map(|group| prop::option::weighted(0.3, select(*group))));
    let rule = (0..3_usize, conditions, select(actions)).prop_map(|(chain, conditions, action)| {
        let words = Vec::from_iter(conditions.into_iter().flatten().chain([action]));
        (chain, words.join(" ").replace("NEXT", &format!("C{}", chain + 1)))
    });
    (any::<bool>(), prop::collection::vec(rule, 4..16))
}

fn compare(scripts: impl Strategy<Value = String>) {
    let lab = lab!();
    lab.hostport(1, 8080, 80);
    lab.sh("n1", "ipset create nets hash:net; ipset add nets 10.80.0.0/25; ipset create ends hash:ip,port; ipset add ends 10.244.1.2,80");
    let (reader, mut runner, mut stopped) = (Reader::new(&lab), TestRunner::deterministic(), 0);
    // So that the reader learns of the legacy table.
    lab.sh("n1", "iptables-legacy -P FORWARD DROP");
    reader.trace(reader.syn("10.80.0.11:8080"));
    lab.sh("n1", "iptables-legacy -P FORWARD ACCEPT");
    for _ in 0..FIREWALLS {
        let script = scripts.new_tree(&mut runner).unwrap().current();
        lab.sh("n1", &script);
        let (traced, walked) =
            (reader.trace(reader.syn("10.80.0.11:8080")), reader.simulate(reader.syn("10.80.0.11:8080")));
        assert_eq!(walked.stop.is_none(), traced.progress.unwrap().passed, "{script}\n{walked:?}");
        assert_eq!(walked.stop, traced.stop.filter(|stop| !stop.of_reply), "{script}");
        stopped += usize::from(walked.stop.is_some());
    }
    assert!((5..FIREWALLS - 5).contains(&stopped), "{stopped} firewalls stop the client");
}

fn iptables(backend: &'static str) {
    compare(firewall(IPTABLES, IPTABLES_ACTIONS).prop_map(move |(drops, rules)| {
        let policy = if drops { "DROP" } else { "ACCEPT" };
        let rules = String::from_iter(rules.iter().map(|(chain, rule)| format!("-A C{chain} {rule}\n")));
        let chains = String::from_iter((0..4).map(|chain| format!(":C{chain} -\n")));
        format!(
            "iptables-{backend}-restore <<END\n*filter\n:FORWARD {policy}\n{chains}-A FORWARD -j C0\n{rules}COMMIT\nEND"
        )
    }));
}

#[test]
fn iptables_nft() {
    iptables("nft");
}

#[test]
fn iptables_legacy() {
    iptables("legacy");
}

#[test]
fn nftables() {
    compare(firewall(NFT, NFT_ACTIONS).prop_map(|(drops, rules)| {
        let policy = if drops { "drop" } else { "accept" };
        let rules = String::from_iter(rules.iter().map(|(chain, rule)| format!("add rule inet t C{chain} {rule}\n")));
        let chains = String::from_iter((1..4).map(|chain| format!("add chain inet t C{chain}\n")));
        let base = format!("add chain inet t C0 {{ type filter hook forward priority 10; policy {policy}; }}");
        format!("nft -f - <<'END'\nadd table inet t\ndelete table inet t\nadd table inet t\n{base}\n{chains}{rules}END")
    }));
}
