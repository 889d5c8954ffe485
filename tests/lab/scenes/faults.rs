//! The fault table: states of worker 1, and what each does to a client.

use crate::rig::{Lab, Mode, Plan, until};

/// The worker's own pod, the same under policy Local, and the other worker's pod.
pub const PORTS: [u16; 3] = [30080, 30081, 30082];
pub const CONFIG: &str = "ports = [30080, 30081, 30082]";

pub struct Row {
    pub name: &'static str,
    pub state: &'static str,
    /// Ports that are dead in every proxy mode. With none, nodegate must say 200.
    pub dead: &'static [u16],
    /// What the evidence for a 503 must mention, in any case.
    pub evidence: &'static [&'static str],
    enter: Step,
    leave: Step,
}

enum Step {
    Nothing,
    /// A script for worker 1.
    Shell(&'static str),
    /// Scripts for the iptables modes and for nftables mode.
    ByProxy(&'static str, &'static str),
    /// Arguments for the iptables backend that kube-proxy does not use.
    OtherIptables(&'static str),
    /// The body of a chain in a table of its own, `inet site`.
    Firewall(&'static str),
    StopProxy,
    StartProxy,
    /// The only cure for lost rules, short of waiting up to an hour.
    RestartProxy,
    ApiReachable(bool),
}
use Step::*;

const NO_FIREWALL: Step = Shell("nft delete table inet site");
const SOUND: Row = Row { name: "", state: "", dead: &[], evidence: &[], enter: Nothing, leave: Nothing };

pub const ROWS: [Row; 17] = [
    Row {
        name: "forwarding_off",
        state: "`ip_forward=0`",
        dead: &PORTS,
        evidence: &["forward"],
        enter: Shell("sysctl -w net.ipv4.ip_forward=0"),
        leave: Shell("sysctl -w net.ipv4.ip_forward=1"),
    },
    Row {
        name: "forward_reject",
        state: "REJECT first in FORWARD",
        dead: &PORTS,
        evidence: &["filter", "FORWARD", "reject"],
        enter: Shell("iptables -I FORWARD -j REJECT"),
        leave: Shell("iptables -D FORWARD -j REJECT"),
    },
    Row {
        name: "forward_policy",
        state: "FORWARD policy DROP",
        dead: &[30081],
        evidence: &["filter", "FORWARD", "policy"],
        enter: Shell("iptables -P FORWARD DROP"),
        leave: Shell("iptables -P FORWARD ACCEPT"),
    },
    Row {
        name: "foreign_table",
        state: "Another nftables table drops forwarded packets",
        dead: &PORTS,
        evidence: &["site", "guard"],
        enter: Firewall("type filter hook forward priority 10; drop"),
        leave: NO_FIREWALL,
    },
    Row {
        name: "other_backend",
        state: "The other iptables backend has FORWARD DROP",
        dead: &PORTS,
        evidence: &["filter", "FORWARD", "policy"],
        enter: OtherIptables("-P FORWARD DROP"),
        leave: OtherIptables("-P FORWARD ACCEPT"),
    },
    Row {
        name: "uplink_drop",
        state: "The ports are dropped on the uplink only",
        dead: &PORTS,
        evidence: &["site", "guard"],
        enter: Firewall("type filter hook prerouting priority -150; iifname eth0 tcp dport 30080-30082 drop"),
        leave: NO_FIREWALL,
    },
    Row {
        name: "jump_gone",
        state: "The PREROUTING jump into kube-proxy's rules is gone",
        dead: &PORTS,
        evidence: &["PREROUTING"],
        enter: ByProxy("iptables -t nat -F PREROUTING", "nft flush chain ip kube-proxy nat-prerouting"),
        leave: RestartProxy,
    },
    Row {
        name: "route_gone",
        state: "The route to the other worker's pods is gone",
        dead: &[30082],
        evidence: &["route", "10.244.2."],
        enter: Shell("ip route del 10.244.2.0/24"),
        leave: Shell("ip route add 10.244.2.0/24 via 10.80.0.12"),
    },
    Row {
        name: "bridge_down",
        state: "The pod bridge is down",
        dead: &[30080, 30081],
        evidence: &["cni0"],
        enter: Shell("ip link set cni0 down"),
        leave: Shell("ip link set cni0 up"),
    },
    Row {
        name: "nat_flushed",
        state: "The nat table is flushed",
        dead: &PORTS,
        evidence: &["rule"],
        enter: ByProxy("iptables -t nat -F", "nft flush table ip kube-proxy"),
        leave: RestartProxy,
    },
    Row {
        name: "all_flushed",
        state: "The whole rule set is flushed",
        dead: &PORTS,
        evidence: &["rule"],
        enter: Shell(
            "for table in nat filter mangle; do iptables -t $table -F; iptables -t $table -X; done; nft flush ruleset",
        ),
        leave: RestartProxy,
    },
    Row { name: "sound", state: "Nothing wrong", ..SOUND },
    Row {
        name: "proxy_down",
        state: "kube-proxy is restarting, and its rules stay",
        enter: StopProxy,
        leave: StartProxy,
        ..SOUND
    },
    Row {
        name: "api_unreachable",
        state: "The API server is unreachable",
        enter: ApiReachable(false),
        leave: ApiReachable(true),
        ..SOUND
    },
    Row {
        name: "subnet_only",
        state: "The firewall admits only the node's subnet, on the uplink",
        enter: Firewall(
            "type filter hook prerouting priority -150; policy drop; ct state established,related accept; \
             iifname { lo, cni0 } accept; iifname eth0 ip saddr 10.80.0.0/24 accept",
        ),
        leave: NO_FIREWALL,
        ..SOUND
    },
    Row {
        name: "balancer_only",
        state: "The firewall admits only the load balancer's address",
        enter: Firewall(
            "type filter hook prerouting priority -150; policy drop; ct state established,related accept; \
             iifname { lo, cni0 } accept; iifname eth0 ip saddr 10.80.0.1 accept",
        ),
        leave: NO_FIREWALL,
        ..SOUND
    },
    Row {
        name: "strict_rp_filter",
        state: "Strict `rp_filter`",
        enter: Shell("sysctl -w net.ipv4.conf.all.rp_filter=1"),
        leave: Shell("sysctl -w net.ipv4.conf.all.rp_filter=0"),
        ..SOUND
    },
];

/// A cluster whose kube-proxy does not happen upon a flush, and undo it, in the middle of a row.
pub fn plan(mode: Mode) -> Plan {
    Plan { proxy_flags: "--iptables-sync-period 1h", ..mode.into() }
}

pub fn row(name: &str) -> &'static Row {
    ROWS.iter().find(|row| row.name == name).unwrap_or_else(|| panic!("no row is named {name}"))
}

/// Which of the ports a real client finds dead on worker 1.
pub fn dead_ports(lab: &Lab) -> Vec<u16> {
    std::thread::scope(|scope| {
        let tries = PORTS.map(|port| scope.spawn(move || (!lab.client(&format!("10.80.0.11:{port}"))).then_some(port)));
        tries.into_iter().filter_map(|attempt| attempt.join().unwrap()).collect()
    })
}

impl Row {
    pub fn is_fault(&self) -> bool {
        !self.dead.is_empty()
    }

    pub fn enter(&self, lab: &Lab) {
        self.enter.take(lab);
    }

    /// Returns as soon as the repair is made.
    pub fn repair(&self, lab: &Lab) {
        self.leave.take(lab);
    }

    /// Repairs, and waits until a client can tell.
    pub fn leave(&self, lab: &Lab) {
        self.repair(lab);
        until("a client gets through again", || dead_ports(lab).is_empty());
    }
}

impl Step {
    fn take(&self, lab: &Lab) {
        let shell = |script: &str| drop(lab.sh("n1", script));
        match *self {
            Nothing => {}
            Shell(script) => shell(script),
            ByProxy(_, script) if lab.mode() == Mode::Nftables => shell(script),
            ByProxy(script, _) => shell(script),
            OtherIptables(arguments) => {
                let backend = if lab.mode() == Mode::IptablesLegacy { "nft" } else { "legacy" };
                shell(&format!("xtables-{backend}-multi iptables {arguments}"));
            }
            Firewall(chain) => shell(&format!("nft 'table inet site {{ chain guard {{ {chain}; }}; }}'")),
            StopProxy => lab.stop("proxy1"),
            StartProxy => {
                lab.start("proxy1");
                lab.wait_for_sync(1);
            }
            RestartProxy => {
                StopProxy.take(lab);
                // In nftables mode, a new kube-proxy would not refill the chains of a table that it finds.
                shell("nft add table ip kube-proxy; nft delete table ip kube-proxy");
                StartProxy.take(lab);
            }
            ApiReachable(reachable) => lab.set_api_reachable(reachable),
        }
    }
}
