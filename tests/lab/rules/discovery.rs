//! What kube-proxy and portmap were told to serve is what is found.

use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use nodegate::kernel::netfilter::{Arrivals, listeners};
use nodegate::rules::{ChainStatus, Endpoints, Family, HostPort, Need, Rules, RulesetSnapshot};
use rustix::thread::CapabilitySet;

use super::{Reader, address, as_user, publish_dns};
use crate::rig::{self, Mode, Plan, Service};

in_each_mode!(every_kind_of_port_is_found, changes_are_noticed_but_not_our_own, facts_ignore_churn);

fn every_kind_of_port_is_found(mode: Mode) {
    let dual = |name, port| Service::new(name, port).family(rig::Family::Dual);
    let udp = serde_json::json!([{"name": "http", "port": 80, "nodePort": 30085, "protocol": "UDP"}]);
    let services = vec![
        dual("both", 30080).on(&[1, 2]).spec("sessionAffinity", "ClientIP"),
        dual("local", 30081).on(&[1, 2]).local(),
        dual("elsewhere", 30082).on(&[2]).local(),
        dual("nobody", 30083),
        dual("udp", 30085).on(&[1]).spec("ports", udp),
        Service::new("cloud", 30086)
            .on(&[2])
            .load_balancer("203.0.113.1")
            .spec("loadBalancerSourceRanges", ["10.80.0.0/28"]),
        Service::new("idle", 30087).load_balancer("203.0.113.2"),
        Service::cluster_ip("inner").on(&[1]),
    ];
    let lab = lab!(Plan { dual_stack: true, services, ..mode.into() });
    lab.hostport(1, 8080, 80);
    publish_dns(&lab, &[("10.244.1.2", 1), ("10.244.2.2", 2)]);
    let reader = Reader::new(&lab);
    reader.until("DNS has endpoints", |snapshot| {
        snapshot.ports.dns.as_ref().is_some_and(|(_, dns)| dns.endpoints == Endpoints::Some)
    });

    for (family, pods) in
        [(Family::V4, ["10.244.1.2:80", "10.244.2.2:80"]), (Family::V6, ["[fd00:244:1::2]:80", "[fd00:244:2::2]:80"])]
    {
        let (snapshot, pods) = (reader.snapshot(family), pods.map(address));
        let proxy = snapshot.proxy.expect("a proxy");
        assert_eq!((proxy.mode.to_string().as_str(), proxy.chain_status), (mode.name(), ChainStatus::Intact));
        for (port, name, endpoints, local, backends) in [
            (30080, "default/both:http", Endpoints::Some, false, &pods[..]),
            (30081, "default/local:http", Endpoints::Some, true, &pods[..1]),
            (30082, "default/elsewhere:http", Endpoints::NoneLocal, true, &[]),
            (30083, "default/nobody:http", Endpoints::None, false, &[]),
        ] {
            let service = &snapshot.ports.node_ports[&port];
            let found = reader.with(|rules| rules.backends(family, service).unwrap());
            assert_eq!((&*service.name, service.endpoints), (name, endpoints));
            assert_eq!((found.local, &found.addresses[..], found.flushed), (local, backends, None), "{name}");
        }
        assert!(!snapshot.ports.node_ports.contains_key(&30085), "UDP is left out");
        assert_eq!(snapshot.portmap, Some(ChainStatus::Intact));
        assert_eq!(snapshot.ports.host_ports, [HostPort { host: (family.address(0), 8080).into(), pod: pods[0] }]);
    }

    let ports = reader.snapshot(Family::V4).ports;
    let backends = |service| reader.with(|rules| rules.backends(Family::V4, service).unwrap()).addresses;
    let balancers = Vec::from_iter(ports.load_balancers.iter().map(|(at, service)| (*at, service.endpoints)));
    assert_eq!(balancers, [(address("203.0.113.1:80"), Endpoints::Some), (address("203.0.113.2:80"), Endpoints::None)]);
    assert_eq!(backends(&ports.load_balancers[&address("203.0.113.1:80")]), [address("10.244.2.2:80")]);
    let (dns, api) = (ports.dns.as_ref().unwrap(), ports.api.as_ref().unwrap());
    assert_eq!(
        (dns.0, backends(&dns.1)),
        (address("10.96.0.10:53"), ["10.244.1.2:53", "10.244.2.2:53"].map(address).into())
    );
    assert_eq!((api.0, backends(&api.1)), (address("10.96.0.1:443"), vec![address("10.80.0.2:6443")]));

    if mode != Mode::IptablesLegacy {
        assert_eq!(lab.sh("n1", "cat /proc/net/ip{,6}_tables_names"), "", "a legacy table was created");
    }
}

/// The rules are those that portmap 1.6 writes; the Debian package is older than that backend.
#[test]
fn hostports_of_the_nftables_backend_are_found() {
    let lab = lab!();
    let rules = "table ip cni_hostport {
        chain hostports { tcp dport 8080 dnat to 10.244.1.2:80 comment pod; udp dport 53 dnat to 10.244.1.2:53; }
        chain hostip_hostports { ip daddr 10.80.0.11 tcp dport 8081 dnat to 10.244.1.2:80; }
        chain prerouting { type nat hook prerouting priority dstnat; jump hostip_hostports; jump hostports; }
    }";
    lab.sh("n1", &format!("nft -f {}", lab.write("portmap.nft", rules)));
    assert!(lab.client("10.80.0.11:8080") && lab.client("10.80.0.11:8081"));
    let (snapshot, pod) = (Reader::new(&lab).snapshot(Family::V4), address("10.244.1.2:80"));
    assert_eq!(
        snapshot.ports.host_ports,
        ["10.80.0.11:8081", "0.0.0.0:8080"].map(|host| HostPort { host: address(host), pod })
    );
    assert_eq!((snapshot.portmap, snapshot.proxy), (Some(ChainStatus::Intact), None));
}

#[test]
fn no_rules_and_no_privilege_are_told_apart() {
    let lab = lab!();
    let reader = Reader::new(&lab);
    assert_eq!(
        Family::ALL.map(|family| reader.snapshot(family)),
        [RulesetSnapshot::default(), RulesetSnapshot::default()]
    );
    assert!(reader.with(|rules| rules.facts().unwrap()).is_empty());
    assert_eq!(reader.trace(reader.syn("10.80.0.11:9")).stop, None);
    assert_eq!(lab.sh("n1", "cat /proc/net/ip{,6}_tables_names; nft list ruleset"), "", "something was left");

    let denied = as_user(&lab, CapabilitySet::empty(), || Rules::default().snapshot(Family::V4, Need::Routine));
    assert_eq!(denied.unwrap_err().kind(), ErrorKind::PermissionDenied);
}

fn changes_are_noticed_but_not_our_own(mode: Mode) {
    let lab = lab!(mode);
    lab.stop("proxy1");
    // The owner's thread inherits the namespace and the privileges.
    let rules = as_user(&lab, CapabilitySet::NET_ADMIN, || Rules::spawn().unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(rules.run(|rules| rules.snapshot(Family::V4, Need::Urgent))).unwrap();
    let mut changes = runtime.block_on(rules.run(|rules| rules.changes()));
    let mut changed = |seconds| {
        runtime.block_on(async { tokio::time::timeout(Duration::from_secs(seconds), changes.changed()).await.is_ok() })
    };

    let syn = Reader::new(&lab).syn("10.80.0.11:30080");
    let trace = runtime.block_on(rules.run(move |rules| rules.trace(syn)));
    assert!(lab.sh("n1", "nft list tables").contains("nodegate-trace"));
    drop(trace);
    assert!(!changed(1));
    lab.sh("n1", "iptables -I FORWARD -j REJECT");
    assert!(changed(20));
}

fn facts_ignore_churn(mode: Mode) {
    let lab = lab!(mode);
    let reader = Reader::new(&lab);
    lab.hostport(1, 8080, 80);
    let before = reader.with(|rules| rules.facts().unwrap());
    assert_eq!(before["proxy mode"], mode.name());
    lab.apply(&Service::new("nobody", 30083));
    lab.hostport(1, 8081, 80);
    reader.until("the Service is there", |snapshot| snapshot.ports.node_ports.contains_key(&30083));
    assert_eq!(reader.with(|rules| rules.facts().unwrap()), before);

    lab.sh("n1", "iptables -P FORWARD DROP; iptables -N mine; iptables -A INPUT -j mine; iptables -A mine -p tcp --dport 22 -j REJECT");
    let mut added = reader.with(|rules| rules.facts().unwrap());
    added.retain(|item, _| !before.contains_key(item));
    let backend = if mode == Mode::IptablesLegacy { "iptables-legacy" } else { "iptables-nft" };
    assert_eq!(
        Vec::from_iter(added.iter().map(|(item, value)| format!("{item}: {value}"))),
        [
            format!("drops in {backend} table ip filter, chain mine: -p tcp --dport 22 -j REJECT"),
            format!("policy of {backend} table ip filter, chain FORWARD: DROP"),
        ]
    );
}

#[test]
fn listeners_need_no_privilege() {
    let lab = lab!();
    let (socket, found) =
        as_user(&lab, CapabilitySet::empty(), || (TcpListener::bind("[::]:4000").unwrap(), listeners().unwrap()));
    let inode = std::fs::File::from(std::os::fd::OwnedFd::from(socket)).metadata().unwrap().ino();
    let summary = Vec::from_iter(found.iter().map(|listener| (listener.address, listener.uid, listener.v6_only)));
    assert_eq!(summary, [(address("127.0.0.1:10248"), 0, false), (address("[::]:4000"), 65534, false)]);
    assert_eq!(u64::from(found[1].inode), inode);
}

#[test]
fn only_new_connections_from_outside_are_arrivals() {
    let lab = lab!(Plan { dual_stack: true, ..Plan::default() });
    lab.hostport(1, 8080, 80);
    lab.hostport(1, 8081, 80);
    for (family, target) in [(Family::V4, "10.80.0.11:8080"), (Family::V6, "[fd00:80::11]:8080")] {
        let reader = Reader::new(&lab);
        let _old = lab.connect("lb", target).unwrap();
        assert!(lab.client(target));
        let mut arrivals = reader.with(|_| Arrivals::watch(family, 8080).unwrap());
        let _from_here = lab.connect("n1", target).unwrap();
        assert!(lab.client(&target.replace("8080", "8081")));
        assert_eq!(reader.with(|_| arrivals.since_last_look().unwrap()), []);

        let new = lab.connect("lb", target).unwrap();
        assert_eq!(
            reader.with(|_| arrivals.since_last_look().unwrap()),
            [(new.local_addr().unwrap(), address(target))]
        );
        assert_eq!(reader.with(|_| arrivals.since_last_look().unwrap()), []);
    }
}

#[test]
fn on_a_busy_port_no_old_connection_passes_for_new() {
    let lab = lab!();
    lab.hostport(1, 8080, 80);
    let connect = |count| {
        lab.within("lb", || {
            Vec::from_iter((0..count).map(|_| TcpStream::connect("10.80.0.11:8080").unwrap().local_addr().unwrap()))
        })
    };
    connect(6000);
    let reader = Reader::new(&lab);
    let mut arrivals = reader.with(|_| Arrivals::watch(Family::V4, 8080).unwrap());
    // That lets a look reach further into the table than the one before.
    lab.sh(
        "n1",
        "conntrack -L -p tcp --dport 8080 2>/dev/null | grep -oP ' sport=\\K\\d+(?= dport=8080)' | sed -n 1,20p >ports
                  for port in $(<ports); do conntrack -D -p tcp --sport $port; done",
    );
    assert_eq!(reader.with(|_| arrivals.since_last_look().unwrap()), []);
    let new = connect(200);
    let found = reader.with(|_| arrivals.since_last_look().unwrap());
    assert!(!found.is_empty() && found.iter().all(|(source, _)| new.contains(source)), "{found:?}");
}
