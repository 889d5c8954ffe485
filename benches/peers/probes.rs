//! How many connections nodegate starts for one port.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::report::{self, Target};
use crate::rig::{Lab, Mode, Plan, Service};
use crate::scenes::fleet::{firewall, no_firewall};

/// Time for the first burst after a change, which is not what a lasting state costs.
const SETTLE: Duration = Duration::from_secs(8);
const WINDOW: Duration = Duration::from_secs(20);

/// Counts, ahead of NAT, every SYN to the port or to a pod, whether it comes from outside or from the node.
const COUNTER: &str = "nft -f - <<END
table ip bench {
  counter syns { }
  chain count {
    tcp flags & (syn | ack) != syn return
    tcp dport 30080 counter name syns return
    ip daddr 10.244.0.0/16 counter name syns
  }
  chain arriving { type filter hook prerouting priority -400; iifname != lo jump count; }
  chain leaving { type filter hook output priority -400; jump count; }
}
END";

pub fn run() {
    let lab = crate::build(Plan { services: vec![Service::new("web", 30080).on(&[1, 2])], ..Mode::IptablesNft.into() });
    lab.sh("n1", COUNTER);
    lab.nodegate(1, "ports = [30080]").becomes(200);
    let mut targets = vec![Target::at_most("Probes a second, sound port", rate(&lab), 2.0)];
    firewall(&lab, 1, "tcp dport 30080 drop");
    targets.push(Target::at_most("Probes a second, port dropped by a rule", rate(&lab), 10.0));
    no_firewall(&lab, 1);
    lab.stop("pod2");
    targets.push(Target::at_most("Probes a second, one pod of two dead", rate(&lab), 10.0));
    report::targets("Probes", targets);
}

fn rate(lab: &Lab) -> f64 {
    let count = || {
        let listed = lab.try_sh("n1", "nft -j list counter ip bench syns").json();
        listed["nftables"][1]["counter"]["packets"].as_f64().expect("a count")
    };
    sleep(SETTLE);
    let (before, start) = (count(), Instant::now());
    sleep(WINDOW);
    (count() - before) / start.elapsed().as_secs_f64()
}
