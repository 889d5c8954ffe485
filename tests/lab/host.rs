//! The `host` warning. The conntrack limit belongs to the whole machine, so that case runs in a guest.

use std::path::Path;

use nodegate::checks::host;
use nodegate::rules::Rules;

#[test]
fn rules_in_both_iptables_backends_are_reported() {
    let lab = lab!();
    let evidence =
        || lab.within("n1", || host::observe(Rules::default().iptables_backends(), Path::new("/nowhere"))).evidence;
    lab.sh("n1", "iptables-nft -A INPUT -j ACCEPT; iptables-legacy -S");
    assert!(!evidence().contains("iptables"), "an empty table is no use of a backend: {}", evidence());
    lab.sh("n1", "iptables-legacy -P FORWARD DROP");
    let both =
        "rules in iptables-legacy table ip filter, chain FORWARD and in iptables-nft table ip filter, chain INPUT";
    assert!(evidence().contains(both), "{}", evidence());
}

#[test]
fn a_full_disk_is_reported() {
    let lab = lab!();
    lab.sh("", "mkdir small; mount -t tmpfs -o size=20m small small; head -c 19M /dev/zero >small/filler");
    let seen = lab.within("n1", || host::observe(Rules::default().iptables_backends(), &lab.outside("small")));
    assert_eq!(seen.reason.code, "disk-low");
    assert!(seen.evidence.contains("small: 1 of 20 free"), "{seen:?}");
}
