//! What is measured beyond one SYN: the share that connects, the exchange after it, packet size and the way back.

use std::io::Read;
use std::net::{TcpListener, UdpSocket};
use std::thread::{self, sleep};
use std::time::Duration;

use crate::outside::{firewall, no_firewall, passes_from_outside, port, port_shows};
use crate::rig::{FAR_CLIENT, Gate, Lab, Mode, Plan, Reply, Service, Signal, common, meanwhile, stays, until};
use crate::stays_in::stays_in_during;

/// The lab's addresses in one family.
struct Side {
    /// A worker's address is this and its number.
    workers: &'static str,
    gateway: &'static str,
    vacant: &'static str,
    far_client: &'static str,
    ip: &'static str,
}

const V4: Side =
    Side { workers: "10.80.0.1", gateway: "10.80.0.1", vacant: "10.80.0.99", far_client: FAR_CLIENT, ip: "ip -4" };
const V6: Side = Side {
    workers: "fd00:80::1",
    gateway: "fd00:80::1",
    vacant: "fd00:80::99",
    far_client: "2001:db8::7",
    ip: "ip -6",
};

impl Side {
    /// Port 80 of a worker.
    fn port(&self, n: u8) -> String {
        std::net::SocketAddr::new(format!("{}{n}", self.workers).parse().unwrap(), 80).to_string()
    }

    /// Puts a server behind the worker's hostPort 80, and returns the config that checks it. The pod's health port is
    /// another process's, so that it gives nothing away.
    fn ingress(&self, lab: &Lab, n: u8, directives: &str) -> String {
        lab.sh("lb", &format!("ip addr replace {} dev lo", self.far_client));
        let server = format!("server {{ listen 8000; listen [::]:8000; {directives} }}");
        lab.nginx(&format!("ingress{n}"), &format!("p{n}"), &server);
        lab.hostport(n, 80, 8000);
        format!("ports = ['{}']\n", self.port(n))
    }

    fn serves(&self, lab: &Lab, path: &str) -> bool {
        lab.within("lb", || Reply::fetch_once(self.far_client, &format!("{}/{path}", self.port(1)))).code == 200
    }
}

macro_rules! in_each_family {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn ipv4() {
                super::$test(&super::V4)
            }
            #[test]
            fn ipv6() {
                super::$test(&super::V6)
            }
        }
    )+};
}

in_each_family!(
    an_ingress_may_pause_but_not_hang,
    what_is_lost_after_the_handshake,
    replies_that_cannot_reach_clients,
    a_path_is_requested_from_outside,
);

const OK: &str = "return 200 ok;";

fn dual_stack() -> Plan {
    Plan { dual_stack: true, ..Plan::default() }
}

/// Waits until a check has a reason, and its evidence each of the words.
#[track_caller]
pub fn check_shows(gate: Gate, name: &str, reason: &str, words: &[&str]) {
    until(&format!("{name} has {reason} with {words:?}"), || {
        let check = gate.check(name);
        let evidence = check["evidence"].as_str().unwrap_or_default();
        check["reason"] == reason && words.iter().all(|word| evidence.contains(word))
    });
}

fn an_ingress_may_pause_but_not_hang(side: &Side) {
    let lab = lab!(dual_stack());
    let gate = lab.nodegate(1, &side.ingress(&lab, 1, OK)).becomes(200).stays(200, 2);
    stays_in_during(gate, || {
        lab.signal("ingress1", Signal::STOP);
        sleep(Duration::from_secs(3));
        lab.signal("ingress1", Signal::CONT);
        sleep(Duration::from_secs(3));
    });

    lab.signal("ingress1", Signal::STOP);
    assert!(lab.connect("lb", &side.port(1)).is_ok(), "its kernel still completes handshakes");
    gate.becomes(503).shows("server-not-answering");
    gate.stop().start().stays(503, 2);
    gate.kill().new_boot().start().stays(503, 7).shows("server-not-answering");
    lab.signal("ingress1", Signal::CONT);
    gate.becomes(200).stays(200, 2);
    assert!(side.serves(&lab, ""));
}

#[test]
fn a_hung_ingress_is_caught_with_no_config() {
    let lab = lab!(Mode::Nftables);
    V4.ingress(&lab, 1, OK);
    let gate = lab.nodegate(1, "").becomes(200).stays(200, 2);
    lab.signal("ingress1", Signal::STOP);
    check_shows(gate.becomes(503), "nodeports", "server-not-answering", &["10.80.0.11:80"]);
    lab.signal("ingress1", Signal::CONT);
    gate.becomes(200);
}

#[test]
fn only_web_ports_are_half_closed_and_one_that_never_closes_is_not_blamed() {
    let lab = lab!();
    let [database, web] = [5432, 8080].map(|number| {
        lab.hostport(1, number, number);
        lab.within("p1", || TcpListener::bind(("0.0.0.0", number)).unwrap())
    });
    [&database, &web].iter().for_each(|listener| listener.set_nonblocking(true).unwrap());
    let gate = lab.nodegate(1, "ports = [5432, 8080]").becomes(200);
    let mut held = Vec::new();
    until("the web port gets a connection", || web.accept().map(|(stream, _)| held.push(stream)).is_ok());
    assert_eq!(held[0].read(&mut [0]).unwrap(), 0, "it brings no data");
    gate.stays(200, 8);
    [5432, 8080].into_iter().for_each(|number| passes_from_outside(gate, number, "10.80.0.11"));
    check_shows(gate, "port/8080", "ok", &["could be hung unnoticed"]);
    assert!(database.accept().is_err());
}

fn what_is_lost_after_the_handshake(side: &Side) {
    let lab = lab!(dual_stack());
    let [config, peers_config] = [1, 2].map(|n| side.ingress(&lab, n, OK));
    let gate = lab.nodegate(1, &config).becomes(200).stays(200, 2);
    // The request fills most of one packet.
    let long = "x".repeat(1340);
    assert!(side.serves(&lab, &long));

    firewall(&lab, "forward", "tcp dport 8000 tcp flags & (syn | rst) == 0 drop");
    assert!(!side.serves(&lab, ""));
    check_shows(gate, "port/80", "data-dropped", &[&side.port(1)]);
    // No cause is proven, so it takes a better node to make this one leave.
    assert_eq!(gate.code(), 200);
    lab.nodegate(2, &peers_config).becomes(200);
    gate.becomes(503).shows("data-dropped");
    no_firewall(&lab);
    gate.becomes(200);

    // A bridge has no way to tell the sender.
    lab.sh("n1", "ip link set veth0 mtu 1300; ip link set cni0 mtu 1400; ip link set cni0 mtu 1500");
    assert!(side.serves(&lab, "") && !side.serves(&lab, &long));
    gate.becomes(503).shows("mtu-black-hole");
    check_shows(gate, "port/80", "mtu-black-hole", &["1500 bytes"]);

    // Now the node answers "fragmentation needed".
    lab.sh("n1", "ip link set cni0 mtu 1300");
    assert!(side.serves(&lab, &long));
    gate.becomes(200).stays(200, 3);
    passes_from_outside(gate, 80, &side.port(1));
}

/// Clients send no more than the pod asks for, so a pod that knows its path's MTU has no black hole.
#[test]
fn full_size_follows_what_the_pods_ask_for() {
    let lab = lab!(three_pods(false, Service::new("web", 30080)));
    let gate = lab.nodegate(1, "ports = [30080]").becomes(200);
    let large_requests_pass = || (0..20).all(|_| lab.client(&format!("10.80.0.11:30080/{}", "x".repeat(1340))));
    // Some pods have the new MTU, and one does not yet.
    [2, 3].into_iter().for_each(|n| _ = lab.sh(&format!("p{n}"), "ip link set eth0 mtu 1300"));
    stays("the port is sound", 15, || gate.get("/healthz").body.contains("[+]port/30080"));
    assert!(large_requests_pass());

    firewall(&lab, "prerouting", "meta length > 1200 drop");
    check_shows(gate, "port/30080", "mtu-black-hole", &[]);
    lab.workers().for_each(|n| _ = lab.sh(&format!("p{n}"), "ip link set eth0 mtu 1200"));
    passes_from_outside(gate, 30080, "10.80.0.11");
}

fn replies_that_cannot_reach_clients(side: &Side) {
    let Side { ip, gateway, vacant, .. } = side;
    let lab = lab!(dual_stack());
    let [config, peers_config] = [1, 2].map(|n| side.ingress(&lab, n, OK));
    let gate = lab.nodegate(1, &config).becomes(200);
    assert!(side.serves(&lab, ""));

    lab.sh("n1", &format!("{ip} route del default"));
    assert!(!side.serves(&lab, "") && lab.client(&side.port(1)));
    check_shows(gate, "port/80", "no-return-path", &["no default route"]);
    // Behind a load balancer that proxies, a node needs no such route.
    assert_eq!(gate.code(), 200);
    lab.nodegate(2, &peers_config).becomes(200);
    gate.becomes(503).shows("no-return-path");
    until("a peer with two addresses counts once", || gate.status()["peers"]["asked"] == 1);
    lab.sh("n1", &format!("{ip} route add default via {gateway}"));
    gate.becomes(200);

    lab.sh("n1", &format!("{ip} route replace default via {vacant}"));
    assert!(!side.serves(&lab, ""));
    // As on any busy node, packets for the gateway keep coming, so the kernel never stops asking for it.
    let socket = lab.within("n1", || UdpSocket::bind(side.port(1)).unwrap());
    let send = || _ = socket.send_to(b"", (side.far_client, 9));
    meanwhile(1, Duration::from_millis(5), send, || _ = gate.becomes(503).stop().start().stays(503, 4));
    check_shows(gate, "port/80", "no-return-path", &[vacant]);
    lab.sh("n1", &format!("{ip} route replace default via {gateway}"));
    gate.becomes(200);
    assert!(side.serves(&lab, ""));
}

fn a_path_is_requested_from_outside(side: &Side) {
    let lab = lab!(dual_stack());
    // Only the first 64 KiB count, and the rest must not be waited for.
    let page = |last_words: &str| format!("{}{last_words}{}", "a".repeat(60_000), "z".repeat(4_000_000));
    lab.write("www/page", &page("all is well"));
    let config = side.ingress(&lab, 1, "root www; access_log requests.log;");
    let check = "[checks.'port/80']\npath = '/page'\nstatus = [200]\nbody = 'all is well'";
    let gate = lab.nodegate(1, &(config + check)).becomes(200).stays(200, 3);

    let requests = std::fs::read_to_string(lab.outside("requests.log")).unwrap();
    let source = requests.split(' ').next().unwrap();
    assert!(source.starts_with(&side.workers[..8]), "{requests}");
    assert!(requests.lines().all(|line| line.starts_with(source) && line.contains("GET /page")), "{requests}");
    for host in ["lb", "n1", "n2"] {
        assert!(!lab.sh(host, "ip addr").contains(&format!(" {source}/")), "{host} has {source}");
    }

    // Handshakes and half-closes still pass, and so does every request from the node.
    firewall(&lab, "forward", "tcp dport 8000 tcp flags & psh != 0 drop");
    assert_eq!(lab.get("n1", &format!("{}/page", side.port(1))).code, 200);
    gate.becomes(503).shows("timeout");
    no_firewall(&lab);
    gate.becomes(200);

    lab.write("www/page", &page("out of order"));
    gate.becomes(503).shows("bad-body");
    lab.write("www/page", &page("all is well"));
    gate.becomes(200);
}

#[test]
fn a_path_on_port_443_is_requested_over_tls_from_outside() {
    let Some(()) = common::programs(&["openssl"]) else { return };
    let lab = lab!();
    lab.sh(
        "n1",
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -noenc -subj /CN=shop -keyout key -out cert",
    );
    let tls = "ssl_certificate cert; ssl_certificate_key key; return 200 'from $remote_addr';";
    lab.nginx("ingress", "n1", &format!("server {{ listen 443 ssl; {tls} }}"));
    let config = "ports = [443]\n[checks.'port/443']\npath = '/'\nverify = false\nbody = 'from 10.80.0.0'";
    check_shows(lab.nodegate(1, config).becomes(200).stays(200, 2), "port/443", "ok", &["https://"]);
}

#[track_caller]
fn share_becomes(gate: Gate, number: u16, share: f64) {
    until(&format!("port {number} serves {share}"), || {
        let metric = gate.metrics().metric(&format!("nodegate_port_success_ratio{{port=\"{number}\"}}"));
        metric == Some(share) && port(gate, number)["success_ratio"] == share
    });
}

fn three_pods(vxlan: bool, service: Service) -> Plan {
    Plan { workers: 3, vxlan, services: vec![service.on(&[1, 2, 3])], ..Mode::IptablesNft.into() }
}

#[test]
fn a_partial_failure_shows_its_share_its_backends_and_its_cause() {
    let lab = lab!(three_pods(true, Service::new("web", 30080)));
    let gate = lab.nodegate(1, "ports = [30080]").becomes(200);
    share_becomes(gate, 30080, 1.0);
    let metric = gate.metrics().metric("nodegate_port_latency_seconds{port=\"30080\"}");
    for latency in [metric, port(gate, 30080)["latency_seconds"].as_f64()] {
        assert!(latency.is_some_and(|seconds| seconds > 0.0 && seconds < 1.0), "{latency:?}");
    }
    let screen = gate.cli("status").stdout;
    assert!(screen.lines().any(|line| ["30080", "100%", "ms"].iter().all(|it| line.contains(it))), "{screen}");

    let (second, third) = ("10.244.2.2:80", "10.244.3.2:80");
    let nothing = "true";
    let states: [(&str, &str, &str, f64, &[&str]); 4] = [
        ("ip route replace blackhole 10.244.3.0/24", nothing, "route-missing", 0.67, &["blackhole", third]),
        ("ip link set flannel.1 down", nothing, "link-down", 0.33, &["flannel.1", second, third]),
        (
            "iptables -A INPUT -p udp --dport 8472 -j DROP",
            "iptables -D INPUT -p udp --dport 8472 -j DROP",
            "packet-dropped",
            0.33,
            &["INPUT", second, third],
        ),
        ("bridge fdb del 02:00:0a:f4:02:00 dev flannel.1 self", nothing, "backends-down", 0.67, &["1 of 3", second]),
    ];
    stays_in_during(gate, || {
        for (fault, repair, reason, share, words) in states {
            lab.sh("n1", fault);
            port_shows(gate, 30080, "warn", reason, words);
            share_becomes(gate, 30080, share);
            let screen = gate.cli("status").stdout;
            assert!(words.iter().chain([&reason]).all(|word| screen.contains(word)), "{screen}");
            lab.sh("n1", repair);
            lab.route_pods(1);
            port_shows(gate, 30080, "pass", "ok", &[]);
            share_becomes(gate, 30080, 1.0);
        }
    });
}

#[test]
fn a_pod_that_is_dead_for_all_hides_no_second_fault() {
    let lab = lab!(Plan { proxies: &[1, 2], ..three_pods(false, Service::new("web", 30080)) });
    let [gate, peer] = [1, 2].map(|n| lab.nodegate(n, "ports = [30080]").becomes(200).stays(200, 1));
    stays_in_during(peer, || {
        lab.sh("p3", "iptables -A INPUT -p tcp --dport 80 -j DROP");
        check_shows(gate, "port/30080", "shared-failure", &["backends-down"]);
        // The dead pod swallows full-size probes too, and is no black hole.
        stays("the loss is the dead pod's alone", 8, || port(gate, 30080)["reason"] == "backends-down");
        for (rule, reason) in [
            ("tcp dport 30080 meta length > 1200 drop", "mtu-black-hole"),
            ("tcp dport 30080 tcp flags & (syn | rst) == 0 drop", "data-dropped"),
        ] {
            firewall(&lab, "prerouting", rule);
            gate.becomes(503).shows(reason);
            let screen = gate.cli("status").stdout;
            assert!(screen.contains("[-] 30080"), "{screen}");
            no_firewall(&lab);
            gate.becomes(200);
        }
    });
    let screen = gate.cli("status").stdout;
    assert!(screen.contains("[!] 30080"), "{screen}");
}

#[test]
fn nor_does_it_hide_a_path_that_fails() {
    let lab = lab!(three_pods(false, Service::new("web", 30080)));
    let gate = lab.nodegate(1, "ports = [30080]\n[checks.'port/30080']\npath = '/'").becomes(200);
    lab.stop("pod3");
    check_shows(gate, "port/30080", "backends-down", &["1 of 3"]);
    for n in [1, 2] {
        lab.stop(&format!("pod{n}"));
        lab.nginx(&format!("pod{n}"), &format!("p{n}"), "server { listen 80; return 500; }");
    }
    check_shows(gate, "port/30080", "bad-status", &["500"]);
}

#[test]
fn a_missing_masquerade_rule_is_named_though_every_pod_answers() {
    let lab = lab!(three_pods(false, Service::new("web", 30080)));
    let gate = lab.nodegate(1, "ports = [30080]").becomes(200);
    lab.sh("n1", "iptables -t nat -F POSTROUTING");
    port_shows(gate, 30080, "warn", "masquerade-missing", &["POSTROUTING"]);
    until("about a third is served", || port(gate, 30080)["success_ratio"].as_f64().is_some_and(|it| it < 0.6));
    assert_eq!(gate.code(), 200);
    lab.sh("n1", "iptables -t nat -I POSTROUTING -j KUBE-POSTROUTING");
    share_becomes(gate, 30080, 1.0);
}

/// Whichever pod the probe is pinned to, one of these deaths is that pod's, and one is not.
#[test]
fn session_affinity_does_not_turn_one_dead_pod_into_a_dead_port() {
    let lab = lab!(three_pods(false, Service::new("web", 30080).sticky()));
    let gate = lab.nodegate(1, "ports = [30080]").becomes(200);
    stays_in_during(gate, || {
        for n in lab.workers() {
            lab.stop(&format!("pod{n}"));
            // It examines every pod now, which spares the wait for the next round.
            gate.cli("doctor");
            port_shows(gate, 30080, "warn", "backends-down", &[&format!("1 of 3 pods (10.244.{n}.2:80)")]);
            share_becomes(gate, 30080, 0.67);
            lab.start(&format!("pod{n}"));
            share_becomes(gate, 30080, 1.0);
        }
    });
}

/// A node's probes all meet one pod, which says nothing of the clients that are pinned to the others.
#[test]
fn session_affinity_does_not_make_a_bad_pod_the_fault_of_the_node_that_meets_it() {
    let lab = lab!(Plan { proxies: &[1, 2], ..three_pods(false, Service::new("web", 30080).sticky()) });
    for n in [1, 2] {
        // Pins the probe's address on each worker to that worker's pod.
        let script = format!(
            "chain=$(iptables -t nat -S | grep 'to-destination 10.244.{n}.2:80' | cut -d' ' -f2)
             echo +10.80.0.0 >/proc/net/xt_recent/$chain"
        );
        lab.sh(&format!("n{n}"), &script);
    }
    let config = "ports = [30080]\n[checks.'port/30080']\npath = '/'";
    let [gate, peer] = [1, 2].map(|n| lab.nodegate(n, config).becomes(200).stays(200, 1));
    let only_warns = |reason| {
        check_shows(gate, "port/30080", reason, &[]);
        gate.stays(200, 5);
        assert_eq!(peer.check("port/30080")["state"], "pass");
    };
    stays_in_during(gate, || {
        lab.signal("pod1", Signal::STOP);
        only_warns("backends-down");
        lab.stop("pod1");
        lab.nginx("pod1", "p1", "server { listen 80; return 500; }");
        only_warns("bad-status");
    });
}

/// Its accept queue overflows, so for a moment it does not even complete handshakes.
#[test]
fn a_host_listener_that_pauses_under_load_stays_in_with_or_without_the_outside_probe() {
    let lab = lab!();
    let gates = [(1, ""), (2, "outside_probe = false")].map(|(n, config)| {
        lab.web(&format!("web{n}"), &format!("n{n}"), &["8080 backlog=2"]);
        lab.nodegate(n, &format!("ports = [8080]\npeers = 'off'\n{config}")).becomes(200).stays(200, 1)
    });
    let signal = |signal| lab.workers().for_each(|n| lab.signal(&format!("web{n}"), signal));
    let pause = || {
        signal(Signal::STOP);
        let connect = |n| lab.connect("lb", &format!("10.80.0.1{n}:8080")).ok();
        let queued = thread::scope(|scope| {
            let clients =
                [1, 2].map(|n| scope.spawn(move || Vec::from_iter(std::iter::from_fn(|| connect(n)).take(5))));
            sleep(Duration::from_secs(3));
            signal(Signal::CONT);
            clients.map(|client| client.join().unwrap())
        });
        drop(queued);
        sleep(Duration::from_secs(4));
    };
    stays_in_during(gates[0], || stays_in_during(gates[1], pause));
    signal(Signal::STOP);
    gates.into_iter().for_each(|gate| _ = gate.becomes(503).shows("server-not-answering"));
    signal(Signal::CONT);
    gates.into_iter().for_each(|gate| _ = gate.becomes(200));
}
