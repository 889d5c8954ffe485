//! Debian's real firewalls on a worker, and rules modelled on those that flannel and kube-router write.

use crate::rig::common::programs;
use crate::rig::{Gate, Lab, Mode, Plan, Service, stays, until};
use crate::scenes::faults::{self, CONFIG};

/// Keeps a firewall's settings and logs in the lab. Each command has a mount namespace of its own.
const PRIVATE_FILES: &str = r#"
for name in firewalld ufw default; do
  [[ -d /etc/$name ]] || continue
  [[ -d etc-$name ]] || cp -a /etc/$name etc-$name
  mount --bind etc-$name /etc/$name
done
# Some sysctls, and all modules, belong to the whole machine.
[[ ! -e etc-default/ufw ]] || sed -Ei 's/^(IPT_SYSCTL|IPT_MODULES)=.*/\1=""/' etc-default/ufw
mount -t tmpfs log /var/log
"#;

fn far_client(lab: &Lab, port: u16) -> bool {
    lab.far_client(&format!("10.80.0.11:{port}"))
}

#[track_caller]
fn is_out_naming(gate: Gate, words: &[&str]) {
    until(&format!("the node is out, and the evidence mentions {words:?}"), || {
        let evidence = gate.status()["cause"]["evidence"].as_str().unwrap_or_default().to_owned();
        words.iter().all(|word| evidence.contains(word)) && gate.code() == 503
    });
}

#[test]
fn firewalld_is_named_while_it_stops_clients_and_not_held_against_the_node_otherwise() {
    let Some(()) = programs(&["firewalld", "dbus-daemon"]) else { return };
    let lab = lab!(faults::plan(Mode::Nftables));
    lab.web("site", "n1", &["8000"]);
    let gate = lab.nodegate(1, "ports = [8000, 30081]").becomes(200);
    lab.sh("n1", "mkdir /run/dbus");
    lab.spawn("dbus", "n1", "dbus-daemon --system --nofork --nopidfile --nosyslog");
    until("the bus listens", || lab.try_sh("n1", "test -S /run/dbus/system_bus_socket").ok());
    lab.define("firewalld", "n1", &format!("{PRIVATE_FILES}\nexec firewalld --nofork --nopid --log-target console"));
    lab.start("firewalld");
    until("firewalld runs", || lab.try_sh("n1", "firewall-cmd --state").ok());
    let change = |arguments: &str| lab.sh("n1", &format!("firewall-cmd {arguments}"));

    assert_eq!(gate.code(), 0, "as shipped it closes the check port too");
    change("--add-port 10270/tcp");
    assert!(!far_client(&lab, 8000));
    is_out_naming(gate, &["firewalld", "reject"]);

    change("--add-port 8000/tcp");
    assert!(far_client(&lab, 8000) && far_client(&lab, 30081));
    gate.becomes(200).stays(200, 3);

    // Only clients and the load balancer are admitted, so the probe is not.
    change("--zone trusted --add-source 198.51.100.0/24 --add-source 10.80.0.1");
    change("--remove-port 8000/tcp");
    stays("the node serves, and is in", 5, || far_client(&lab, 8000) && gate.code() == 200);
}

#[test]
fn ufw_is_named_while_it_denies_routing_and_its_limit_is_left_to_the_clients() {
    let Some(()) = programs(&["ufw"]) else { return };
    let lab = lab!(faults::plan(Mode::IptablesNft));
    lab.web("site", "n1", &["8000"]);
    let gate = lab.nodegate(1, "ports = [8000, 30081]").becomes(200);
    let ufw = |commands: &str| lab.sh("n1", &format!("{PRIVATE_FILES}\n{commands}"));
    ufw("ufw allow 10270/tcp; ufw allow 8000/tcp; ufw --force enable");
    assert!(!far_client(&lab, 30081));
    is_out_naming(gate, &["FORWARD", "DROP"]);

    ufw("ufw route allow to 10.244.0.0/16");
    assert!(far_client(&lab, 30081));
    gate.becomes(200);

    // A source is refused at its sixth connection in 30 s, as the probe soon is.
    ufw("ufw limit 8000/tcp");
    gate.stays(200, 10);
    assert!((0..5).all(|_| far_client(&lab, 8000) && lab.client("10.80.0.11:8000")), "the probes used up a limit");
}

const FLANNEL: &str = "
*filter
-N FLANNEL-FWD
-A FLANNEL-FWD -s 10.244.0.0/16 -j ACCEPT
-A FLANNEL-FWD -d 10.244.0.0/16 -j ACCEPT
-I FORWARD -j FLANNEL-FWD
-P FORWARD DROP
COMMIT
*nat
-N FLANNEL-POSTRTG
-A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
-A FLANNEL-POSTRTG -s 10.244.0.0/16 -d 10.244.0.0/16 -j RETURN
-A FLANNEL-POSTRTG -d 10.244.1.0/24 -j RETURN
-A FLANNEL-POSTRTG -s 10.244.0.0/16 ! -d 224.0.0.0/4 -j MASQUERADE --random-fully
-A FLANNEL-POSTRTG -d 10.244.0.0/16 -j MASQUERADE --random-fully
-I POSTROUTING -j FLANNEL-POSTRTG
COMMIT";

/// Its routes come from BGP, and it tells pods from the world by IP sets.
const KUBE_ROUTER: &str = "
ip route replace 10.244.2.0/24 via 10.80.0.12 proto 17
ipset create kube-router-pod-subnets hash:net timeout 0; ipset create kube-router-node-ips hash:ip timeout 0
for n in 1 2; do ipset add kube-router-pod-subnets 10.244.$n.0/24; ipset add kube-router-node-ips 10.80.0.1$n; done
iptables-restore --noflush <<END
*filter
-N KUBE-ROUTER-INPUT
-N KUBE-ROUTER-FORWARD
-A KUBE-ROUTER-INPUT -p tcp -m addrtype --dst-type LOCAL -m multiport --dports 30000:32767 -j RETURN
-I INPUT -j KUBE-ROUTER-INPUT
-I FORWARD -i cni0 -j ACCEPT
-I FORWARD -o cni0 -j ACCEPT
-I FORWARD -o eth0 -j ACCEPT
-I FORWARD -j KUBE-ROUTER-FORWARD
-P FORWARD DROP
COMMIT
*nat
-A POSTROUTING -m set --match-set kube-router-pod-subnets src -m set ! --match-set kube-router-pod-subnets dst \
  -m set ! --match-set kube-router-node-ips dst -j MASQUERADE --random-fully
COMMIT
END";

/// A NetworkPolicy that admits the far clients and other pods to worker 1's pod. The node itself is always admitted.
const KUBE_ROUTER_POLICY: &str = "
ipset create KUBE-SRC-LAB hash:net; ipset add KUBE-SRC-LAB 198.51.100.0/24; ipset add KUBE-SRC-LAB 10.244.0.0/16
iptables-restore --noflush <<END
*filter
-N KUBE-NWPLCY-LAB
-N KUBE-POD-FW-LAB
-A KUBE-NWPLCY-LAB -m set --match-set KUBE-SRC-LAB src -j MARK --set-xmark 0x10000/0x10000
-A KUBE-NWPLCY-LAB -m mark --mark 0x10000/0x10000 -j RETURN
-A KUBE-POD-FW-LAB -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A KUBE-POD-FW-LAB -m addrtype --src-type LOCAL -j ACCEPT
-A KUBE-POD-FW-LAB -j KUBE-NWPLCY-LAB
-A KUBE-POD-FW-LAB -m mark ! --mark 0x10000/0x10000 -m limit --limit 10/min --limit-burst 10 -j NFLOG --nflog-group 100
-A KUBE-POD-FW-LAB -m mark ! --mark 0x10000/0x10000 -j REJECT
-A KUBE-POD-FW-LAB -j MARK --set-xmark 0/0x10000
-A KUBE-ROUTER-FORWARD -d 10.244.1.2 -j KUBE-POD-FW-LAB
-I OUTPUT -d 10.244.1.2 -j KUBE-POD-FW-LAB
COMMIT
END";

/// The node is in under the CNI's rules, leaves when one of them is lost, and finds the other worker.
fn is_judged_rightly(lab: &Lab, needed_rule: &str) {
    assert!(faults::dead_ports(lab).is_empty());
    let gate = lab.nodegate(1, CONFIG).becomes(200).stays(200, 2);
    lab.sh("n1", &format!("iptables -D {needed_rule}"));
    assert!(!far_client(lab, 30081));
    is_out_naming(gate, &["FORWARD", "DROP"]);
    lab.sh("n1", &format!("iptables -A {needed_rule}"));
    gate.becomes(200);
    lab.nodegate(2, "");
    until("the other worker is a peer", || gate.metrics().metric("nodegate_peers") == Some(1.0));
}

#[test]
fn under_flannel_with_vxlan() {
    under_flannel(true);
}

#[test]
fn under_flannel_with_host_gw() {
    under_flannel(false);
}

fn under_flannel(vxlan: bool) {
    let lab = lab!(Plan { vxlan, ..faults::plan(Mode::IptablesNft) });
    lab.sh("n1", &format!("iptables-restore --noflush <<END{FLANNEL}\nEND"));
    is_judged_rightly(&lab, "FLANNEL-FWD -d 10.244.0.0/16 -j ACCEPT");
}

#[test]
fn under_kube_router() {
    let lab = lab!(faults::plan(Mode::IptablesLegacy));
    lab.sh("n1", KUBE_ROUTER);
    is_judged_rightly(&lab, "FORWARD -o cni0 -j ACCEPT");
}

#[test]
fn a_kube_router_policy_that_admits_clients_and_not_the_probe_takes_nobody_out() {
    let services = vec![Service::new("local", 30081).on(&[1]).local()];
    let lab = lab!(Plan { services, ..faults::plan(Mode::IptablesNft) });
    lab.hostport(1, 80, 80);
    lab.sh("n1", KUBE_ROUTER);
    let gate = lab.nodegate(1, "ports = [80, 30081]").becomes(200);
    lab.sh("n1", KUBE_ROUTER_POLICY);
    assert!(!lab.client("10.80.0.11:80"), "the policy is in force");
    gate.stays(200, 4).stop().wipe().start().becomes(200).stays(200, 2);
    assert!(far_client(&lab, 80) && far_client(&lab, 30081));
    // The policy must not hide a real fault.
    lab.stop("pod1");
    gate.becomes(503);
}
