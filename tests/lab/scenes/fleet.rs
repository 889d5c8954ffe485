//! The fleet table: states of three workers, what each does to clients, and who must leave the pool.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::rig::{FAR_CLIENT, Lab, Mode, Plan, Reply, Service, Signal, until};

pub const WORKERS: [u8; 3] = [1, 2, 3];
const NODE_PORTS: &[u16] = &[30080, 30443];
/// A change does not reach all nodes at the same instant.
const STAGGER: Duration = Duration::from_millis(300);
const REQUESTS: usize = 60;

/// What a lab must hold for a row. Rows of one stage can share a lab.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// Two Services under policy Cluster, each with a pod on every worker.
    Routed,
    /// The same over VXLAN.
    Vxlan,
    /// As `Routed`, with an ingress on hostPort 80 of every worker.
    HostPort,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// Not a single 503.
    In,
    Out,
    Either,
}
use Verdict::*;

pub struct Row {
    pub name: &'static str,
    pub state: &'static str,
    pub stage: Stage,
    pub config: &'static str,
    /// Where clients go.
    pub ports: &'static [u16],
    /// The percentage of requests that each worker serves. None: it varies.
    pub clients: Option<[u8; 3]>,
    pub verdicts: [Verdict; 3],
    /// The seconds that those which must leave have for it.
    pub within: u64,
    pub enter: fn(&Lab),
    pub repair: fn(&Lab),
}

const SHARED: Row = Row {
    name: "",
    state: "",
    stage: Stage::Routed,
    config: "ports = [30080, 30443]",
    ports: NODE_PORTS,
    clients: Some([100; 3]),
    verdicts: [In; 3],
    within: 8,
    enter: |_| {},
    repair: |_| {},
};
const LONE: Row = Row { clients: Some([0, 100, 100]), verdicts: [Out, In, In], ..SHARED };
const LONE_INGRESS: Row = Row { stage: Stage::HostPort, config: "ports = [80]", ports: &[80], ..LONE };
const SHARED_INGRESS: Row = Row { clients: Some([100; 3]), verdicts: [In; 3], ..LONE_INGRESS };

const MOST_CONNECTIONS: &str = "tcp dport { 30080, 30443 } ct state new numgen random mod 100 < 80 drop";
pub const ONE_PORT: &str = "tcp dport 30443 drop";

pub const ROWS: [Row; 19] = [
    Row {
        name: "pod_routes_gone",
        state: "Worker 1's routes to the other workers' pods are gone",
        clients: Some([33, 100, 100]),
        enter: |lab| on(lab, 1, "ip route del 10.244.2.0/24; ip route del 10.244.3.0/24"),
        repair: |lab| lab.route_pods(1),
        ..LONE
    },
    Row {
        name: "vxlan_down",
        state: "Worker 1's VXLAN link is down",
        stage: Stage::Vxlan,
        clients: Some([33, 67, 67]),
        within: 20,
        enter: |lab| on(lab, 1, "ip link set flannel.1 down"),
        repair: |lab| lab.route_pods(1),
        ..LONE
    },
    Row {
        name: "postrouting_flushed",
        state: "Worker 1's nat POSTROUTING chain is flushed",
        clients: Some([33, 100, 100]),
        enter: |lab| on(lab, 1, "iptables -t nat -F POSTROUTING"),
        repair: |lab| on(lab, 1, "iptables -t nat -I POSTROUTING -j KUBE-POSTROUTING"),
        ..LONE
    },
    Row {
        name: "proxy_deaf",
        state: "Worker 1's kube-proxy hears nothing from the API server, and the pods move",
        enter: |lab| {
            firewall(lab, 1, "ip saddr 10.80.0.2 drop");
            move_pods(lab, 2, 3, &[2, 3]);
        },
        repair: |lab| {
            no_firewall(lab, 1);
            until("worker 1 hears of the move", || has_pods_at(lab, 1, 3));
            move_pods(lab, 3, 2, &WORKERS);
        },
        ..LONE
    },
    Row {
        name: "ingress_stopped",
        state: "Worker 1's ingress is stopped by SIGSTOP",
        within: 12,
        enter: |lab| lab.signal("ingress1", Signal::STOP),
        repair: |lab| lab.signal("ingress1", Signal::CONT),
        ..LONE_INGRESS
    },
    Row {
        name: "default_route_gone",
        state: "Worker 1's default route is gone",
        enter: |lab| on(lab, 1, "ip route del default"),
        repair: |lab| on(lab, 1, "ip route add default via 10.80.0.1"),
        ..LONE
    },
    Row {
        name: "only_syn_and_rst",
        state: "Worker 1 drops all but SYN and RST to the ports",
        within: 12,
        enter: |lab| firewall(lab, 1, "tcp dport { 30080, 30443 } tcp flags & (syn | rst) == 0 drop"),
        repair: |lab| no_firewall(lab, 1),
        ..LONE
    },
    Row {
        name: "most_connections_dropped",
        state: "Worker 1 drops 80% of new connections",
        clients: Some([20, 100, 100]),
        enter: |lab| firewall(lab, 1, MOST_CONNECTIONS),
        repair: |lab| no_firewall(lab, 1),
        ..LONE
    },
    Row {
        name: "stale_host_port",
        state: "A stale hostPort rule comes first on worker 1",
        enter: |lab| {
            let rules = "iptables -t nat -N CNI-DN-stale
                iptables -t nat -A CNI-DN-stale -p tcp --dport 80 -j DNAT --to-destination 10.244.1.9:8000
                iptables -t nat -I CNI-HOSTPORT-DNAT -p tcp -m multiport --dports 80 -j CNI-DN-stale";
            on(lab, 1, rules);
        },
        repair: |lab| {
            on(lab, 1, "for step in '-D CNI-HOSTPORT-DNAT 1' -{F,X}' CNI-DN-stale'; do iptables -t nat $step; done")
        },
        ..LONE_INGRESS
    },
    Row {
        name: "service_deleted",
        state: "One of the two Services is deleted",
        clients: Some([50; 3]),
        enter: |lab| lab.delete(&services(2)[1]),
        repair: |lab| lab.apply_all(&services(2)),
        ..SHARED
    },
    Row {
        name: "port_closed_everywhere",
        state: "A firewall rule closes one port on every worker",
        clients: Some([50; 3]),
        enter: |lab| everywhere(|n| firewall(lab, n, ONE_PORT)),
        repair: |lab| everywhere(|n| no_firewall(lab, n)),
        ..SHARED
    },
    Row {
        name: "database_down",
        state: "A user's check of a shared database fails",
        config: "ports = [30080, 30443]\n[checks.database]\nkind = 'tcp'\naddress = '10.80.0.1:5432'",
        enter: |lab| lab.stop("database"),
        repair: |lab| lab.start("database"),
        ..SHARED
    },
    Row {
        name: "mistyped_port",
        state: "A reload adds a mistyped port",
        enter: |lab| everywhere(|n| lab.gate(n).reload("ports = [30080, 30443, 30444]")),
        repair: |lab| everywhere(|n| lab.gate(n).reload(SHARED.config)),
        ..SHARED
    },
    Row {
        name: "ingress_retired",
        state: "With no `ports`, the hostPort ingress is removed and NodePorts remain",
        config: "",
        ports: NODE_PORTS,
        enter: |lab| everywhere(|n| lab.remove_hostport(n, 80, 8000)),
        repair: |lab| everywhere(|n| lab.hostport(n, 80, 8000)),
        ..SHARED_INGRESS
    },
    Row {
        name: "unknown_senders_dropped",
        state: "A tc filter drops frames from unknown senders, and so only the probe",
        enter: |lab| {
            // Classic BPF: pass a frame whose source starts with 02:00:0a:50, as every host's does, and drop any other.
            let filter = "tc qdisc add dev eth0 clsact
                tc filter add dev eth0 ingress bpf da bytecode '4,32 0 0 6,21 0 1 33557072,6 0 0 0,6 0 0 2'";
            everywhere(|n| on(lab, n, filter));
        },
        repair: |lab| everywhere(|n| on(lab, n, "tc qdisc del dev eth0 clsact")),
        ..SHARED
    },
    Row {
        name: "service_takes_port_80",
        state: "Port 80 is a hostPort, and a LoadBalancer Service then lists the nodes' addresses",
        config: "",
        enter: |lab| lab.apply(&service_lb()),
        repair: |lab| lab.delete(&service_lb()),
        ..SHARED_INGRESS
    },
    Row {
        name: "one_pod_dead",
        state: "One pod of three is dead and still listed",
        clients: Some([67; 3]),
        enter: |lab| lab.stop("pod3"),
        repair: |lab| lab.start("pod3"),
        ..SHARED
    },
    Row {
        name: "one_pod_dead_with_affinity",
        state: "The same, with `sessionAffinity: ClientIP`",
        clients: None,
        enter: |lab| {
            lab.apply_all(&services(2).map(Service::sticky));
            WORKERS.into_iter().for_each(|n| _ = until("affinity is on", || nat(lab, n).contains("--rcheck")));
            lab.stop("pod3");
        },
        repair: |lab| {
            lab.start("pod3");
            lab.apply_all(&services(2).map(|service| service.spec("sessionAffinity", "None")));
        },
        ..SHARED
    },
    Row {
        name: "no_default_route_needed",
        state: "Every worker loses its default route, and clients have a route of their own",
        enter: |lab| everywhere(|n| on(lab, n, "ip route add 198.51.100.0/24 via 10.80.0.1; ip route del default")),
        repair: |lab| everywhere(|n| on(lab, n, "ip route add default via 10.80.0.1; ip route del 198.51.100.0/24")),
        ..SHARED
    },
];

/// States in which it is neither one worker nor all that fail.
pub const MORE_ROWS: [Row; 4] = [
    Row {
        name: "two_of_three_fail",
        state: "Workers 1 and 2 drop 80% of new connections",
        clients: Some([20, 20, 100]),
        verdicts: [Out, Out, In],
        enter: |lab| [1, 2].into_iter().for_each(|n| firewall(lab, n, MOST_CONNECTIONS)),
        repair: |lab| [1, 2].into_iter().for_each(|n| no_firewall(lab, n)),
        ..SHARED
    },
    Row {
        name: "ingress_on_one_node",
        state: "The ingress runs only on worker 3",
        config: "ports = [80, 30080]",
        ports: &[80, 30080],
        clients: Some([50, 50, 100]),
        verdicts: [Out, Out, In],
        enter: |lab| [1, 2].into_iter().for_each(|n| lab.remove_hostport(n, 80, 8000)),
        repair: |lab| [1, 2].into_iter().for_each(|n| lab.hostport(n, 80, 8000)),
        ..SHARED_INGRESS
    },
    Row {
        name: "ingress_rolls_everywhere",
        state: "The ingress says \"not ready\" on all workers at once, and still serves",
        enter: |lab| drop(lab.write("terminating", "")),
        repair: |lab| on(lab, 1, "rm terminating"),
        ..SHARED_INGRESS
    },
    Row {
        name: "one_link_cut",
        state: "Only the link between workers 1 and 2 is cut",
        stage: Stage::Vxlan,
        clients: Some([67, 67, 100]),
        verdicts: [Either, Either, In],
        enter: |lab| [1, 2].into_iter().for_each(|n| firewall(lab, n, &format!("ip saddr 10.80.0.1{} drop", 3 - n))),
        repair: |lab| [1, 2].into_iter().for_each(|n| no_firewall(lab, n)),
        ..SHARED
    },
];

pub fn row(name: &str) -> &'static Row {
    ROWS.iter().chain(&MORE_ROWS).find(|row| row.name == name).unwrap_or_else(|| panic!("no row is named {name}"))
}

impl Stage {
    /// kube-proxy must not happen upon a fault, and undo it, in the middle of a row.
    pub fn plan(self) -> Plan {
        let plan = super::faults::plan(Mode::IptablesNft);
        Plan { workers: 3, vxlan: self == Self::Vxlan, services: services(2).into(), proxies: &WORKERS, ..plan }
    }

    /// Adds to a lab that was built from `plan` what that cannot say.
    pub fn set(self, lab: &Lab) {
        lab.web("database", "lb", &["10.80.0.1:5432"]);
        for n in WORKERS.into_iter().filter(|_| self == Self::HostPort) {
            // The health port is another process's, so it does not give a stopped server away.
            lab.stop(&format!("pod{n}"));
            let health = "server { listen 10254; if (-f /run/lab/terminating) { return 500; } return 200 ok; }";
            lab.nginx(
                &format!("pod{n}"),
                &format!("p{n}"),
                &format!("server {{ listen 80; return 200 ok; }} {health}"),
            );
            lab.web(&format!("ingress{n}"), &format!("p{n}"), &["8000"]);
            lab.hostport(n, 80, 8000);
            // kube-proxy's jump comes first on a real node.
            on(lab, n, "iptables -t nat -I PREROUTING -j KUBE-SERVICES");
        }
    }
}

impl Row {
    /// Starts a new nodegate on every worker, so that no row is held against the next.
    pub fn start_gates(&self, lab: &Lab) {
        let gates = WORKERS.map(|n| lab.gate(n).configure(self.config).wipe().start());
        gates.iter().for_each(|gate| _ = gate.becomes(200));
        // A real fleet has been running for a while. If the peers have not met by then, the row will show it.
        let start = Instant::now();
        let have_met = || gates.iter().all(|gate| gate.metrics().metric("nodegate_peers") >= Some(2.0));
        until("the peers have met", || start.elapsed().as_secs() >= if have_met() { 2 } else { 5 });
    }

    pub fn stop_gates(&self, lab: &Lab) {
        WORKERS.into_iter().for_each(|n| _ = lab.gate(n).stop());
    }

    /// Whether measured shares are the table's. Where chance picks, it allows four standard deviations.
    pub fn is_borne_out(&self, shares: [u8; 3]) -> bool {
        let slack = |expected: u8| if [0, 50, 100].contains(&expected) { 0 } else { 25 };
        self.clients.is_none_or(|all| all.into_iter().zip(shares).all(|(it, share)| it.abs_diff(share) <= slack(it)))
    }

    /// Repairs, and waits until a client can tell.
    pub fn leave(&self, lab: &Lab) {
        (self.repair)(lab);
        until("clients get through again", || shares(lab, self.ports) == [100; 3]);
    }
}

/// The percentage of a far client's requests to these ports that each worker serves now.
pub fn shares(lab: &Lab, ports: &[u16]) -> [u8; 3] {
    let served = |n: u8| {
        let targets = ports.iter().cycle().take(REQUESTS).map(|port| format!("10.80.0.1{n}:{port}"));
        thread::scope(|scope| {
            let tries = Vec::from_iter(targets.map(|to| scope.spawn(move || Reply::fetch_once(FAR_CLIENT, &to))));
            tries.into_iter().map(|reply| usize::from(reply.join().unwrap().code == 200)).sum::<usize>()
        })
    };
    lab.within("lb", || {
        thread::scope(|scope| {
            let counts = WORKERS.map(|n| scope.spawn(move || served(n)));
            counts.map(|count| (100 * count.join().unwrap() / REQUESTS) as u8)
        })
    })
}

/// The two Services, with the pods at this host number of their workers' subnets.
fn services(host: u8) -> [Service; 2] {
    let with_pods =
        |service| WORKERS.iter().fold(service, |it: Service, &n| it.endpoint(&format!("10.244.{n}.{host}"), n));
    [Service::new("web", 30080), Service::new("secure", 30443)].map(with_pods)
}

/// As k3s's ServiceLB leaves it.
fn service_lb() -> Service {
    let service = Service::new("traefik", 30090).target(8000).on(&WORKERS);
    WORKERS.iter().fold(service, |service, n| service.load_balancer(&format!("10.80.0.1{n}")))
}

/// Gives every pod a new address, and takes the old one away once the `listening` workers have followed.
fn move_pods(lab: &Lab, from: u8, to: u8, listening: &[u8]) {
    let in_pods = |script: &str| WORKERS.iter().for_each(|n| _ = lab.sh(&format!("p{n}"), &format!("n={n}; {script}")));
    in_pods(&format!("sysctl -w net.ipv4.conf.eth0.promote_secondaries=1; ip addr add 10.244.$n.{to}/24 dev eth0"));
    lab.apply_all(&services(to));
    listening.iter().for_each(|&n| _ = until("kube-proxy follows the pods", || has_pods_at(lab, n, to)));
    in_pods(&format!("ip addr del 10.244.$n.{from}/24 dev eth0"));
}

fn has_pods_at(lab: &Lab, n: u8, host: u8) -> bool {
    nat(lab, n).matches(&format!("--to-destination 10.244.1.{host}:80\n")).count() == NODE_PORTS.len()
}

fn nat(lab: &Lab, n: u8) -> String {
    lab.sh(&format!("n{n}"), "iptables -t nat -S")
}

fn on(lab: &Lab, n: u8, script: &str) {
    lab.sh(&format!("n{n}"), script);
}

/// Each worker makes the change by itself, so that a slow one does not hold up the next.
fn everywhere(change: impl Fn(u8) + Sync) {
    thread::scope(|scope| {
        for n in WORKERS {
            let change = &change;
            scope.spawn(move || change(n));
            sleep(STAGGER);
        }
    });
}

pub fn firewall(lab: &Lab, n: u8, rule: &str) {
    let chain = format!("type filter hook prerouting priority -150; iifname eth0 {rule}");
    on(lab, n, &format!("nft 'table inet site {{ chain guard {{ {chain}; }}; }}'"));
}

pub fn no_firewall(lab: &Lab, n: u8) {
    on(lab, n, "nft delete table inet site");
}
