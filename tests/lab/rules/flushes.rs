//! Flushed rules are told from deleted Services, by a reader that watched and by one that starts afterwards.

use nodegate::rules::{ChainStatus, Family, Need, Rules, RulesetSnapshot};

use super::Reader;
use crate::rig::{Mode, Plan, Service, until};

in_each_mode!(each_kind_of_damage_is_named, deleted_services_leave_the_wiring_intact);

fn chain_status(snapshot: &RulesetSnapshot) -> String {
    format!("{:?}", snapshot.proxy.as_ref().map(|proxy| &proxy.chain_status))
}

fn each_kind_of_damage_is_named(mode: Mode) {
    let iptables = [
        ("iptables -t nat -F PREROUTING", "JumpMissing", "chain PREROUTING has no jump to KUBE-SERVICES"),
        ("iptables -t nat -F", "Flushed", "chain KUBE-SERVICES is empty"),
        ("iptables -t nat -F KUBE-SERVICES", "Flushed", "chain KUBE-SERVICES is empty"),
        ("iptables -t nat -F KUBE-NODEPORTS", "Flushed", "chain KUBE-NODEPORTS is empty"),
        ("iptables -t nat -F; iptables -t nat -X", "Flushed", "chain KUBE-SERVICES is gone"),
        ("iptables-save | grep -v 'j KUBE-NODEPORTS' | iptables-restore", "JumpMissing", "no jump to KUBE-NODEPORTS"),
        ("iptables-save | grep -v '^-A KUBE-SEP' | iptables-restore", "Flushed", "chain KUBE-SEP-"),
    ];
    let nftables = [
        ("nft flush chain ip kube-proxy nat-prerouting", "JumpMissing", "nat-prerouting has no jump to services"),
        ("nft flush table ip kube-proxy", "Flushed", "chain services is empty"),
        ("nft flush map ip kube-proxy service-nodeports", "Flushed", "map service-nodeports is empty"),
        (
            "nft list ruleset | grep -v 'dnat to\\|saddr.*jump mark' >less; nft flush ruleset; nft -f less",
            "Flushed",
            "chain endpoint-",
        ),
    ];
    let (cases, save, restore, wipe) = match mode {
        Mode::Nftables => (&nftables[..], "nft list ruleset", "nft flush ruleset; nft -f saved", "nft flush ruleset"),
        _ => (
            &iptables[..],
            "iptables-save",
            "iptables-restore <saved",
            "for t in nat filter; do iptables -t $t -F; iptables -t $t -X; done",
        ),
    };
    let lab = lab!(mode);
    lab.stop("proxy1");
    lab.sh("n1", &format!("{save} >saved"));
    let watcher = Reader::new(&lab);
    for (damage, kind, evidence) in cases {
        lab.sh("n1", restore);
        watcher.until("the chain_status is intact", |snapshot| chain_status(snapshot) == "Some(Intact)");
        lab.sh("n1", damage);
        assert!(!lab.client("10.80.0.11:30080"), "{damage}");
        // An empty legacy nat table is no proof that there is a filter table, so only root can look there.
        let fresh = match mode == Mode::IptablesLegacy && damage.ends_with("-X") {
            true => lab.within("n1", || Rules::default().snapshot(Family::V4, Need::Routine).unwrap()),
            false => Reader::new(&lab).snapshot(Family::V4),
        };
        for snapshot in [watcher.snapshot(Family::V4), fresh] {
            let found = chain_status(&snapshot);
            assert!(found.contains(kind) && found.contains(evidence), "{damage}: {found}");
        }
    }
    lab.sh("n1", wipe);
    let snapshot = watcher.snapshot(Family::V4);
    assert!(chain_status(&snapshot).contains("Vanished") && snapshot.ports.node_ports.is_empty(), "{snapshot:?}");
    assert_eq!(Reader::new(&lab).snapshot(Family::V4).proxy, None);
}

fn deleted_services_leave_the_wiring_intact(mode: Mode) {
    let service = Service::new("only", 30080).on(&[1]);
    let lab = lab!(Plan { services: vec![service.clone()], ..mode.into() });
    let reader = Reader::new(&lab);
    lab.hostport(1, 8080, 80);
    let old = reader.snapshot(Family::V4).ports.node_ports[&30080].clone();
    lab.delete(&service);
    lab.remove_hostport(1, 8080, 80);
    until("the ports are gone", || {
        let snapshot = reader.snapshot(Family::V4);
        assert_eq!((chain_status(&snapshot).as_str(), snapshot.portmap), ("Some(Intact)", Some(ChainStatus::Intact)));
        snapshot.ports.node_ports.is_empty() && snapshot.ports.host_ports.is_empty()
    });
    assert_eq!(reader.with(|rules| rules.backends(Family::V4, &old).unwrap()), Default::default());
}

#[test]
fn lost_hostport_rules_are_named() {
    for (damage, expected) in [
        ("-F PREROUTING", "JumpMissing"),
        ("-F", "Flushed"),
        ("-F $(iptables -t nat -S | grep -om1 'CNI-DN-.*')", "Flushed"),
    ] {
        let lab = lab!();
        lab.hostport(1, 8080, 80);
        lab.sh("n1", &format!("iptables -t nat {damage}"));
        assert!(!lab.client("10.80.0.11:8080"));
        let found = format!("{:?}", Reader::new(&lab).snapshot(Family::V4).portmap);
        assert!(found.contains(expected), "{damage}: {found}");
    }
}

in_each_mode!(a_family_with_no_services_is_not_damaged);

/// With no IPv6 address to take NodePorts on, kube-proxy leaves its IPv6 entry chain empty.
fn a_family_with_no_services_is_not_damaged(mode: Mode) {
    let lab = lab!(Plan { proxy_flags: "--nodeport-addresses 10.80.0.0/24,fd00:99::/64", ..mode.into() });
    let reader = Reader::new(&lab);
    until("both families are intact", || {
        Family::ALL.iter().all(|family| chain_status(&reader.snapshot(*family)) == "Some(Intact)")
    });
}
