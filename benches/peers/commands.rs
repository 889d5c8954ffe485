//! How long an operator waits.

use std::time::{Duration, Instant};

use crate::report::{self, milliseconds, quantile};
use crate::rig::{Lab, Mode, Signal};
use crate::scenes::faults::CONFIG;

pub const NAMES: [&str; 4] = ["`status`", "`doctor`", "`/metrics`", "Reload"];
const REPEATS: usize = 5;

pub fn run() {
    let lab = crate::build(Mode::IptablesNft.into());
    lab.nodegate(1, CONFIG).becomes(200);
    report::table("Commands on a small node", &NAMES, [measure(&lab).to_vec()]);
}

/// The median for each of `NAMES`, with nodegate running on worker 1.
pub fn measure(lab: &Lab) -> [String; 4] {
    let median = |once: &dyn Fn() -> Duration| milliseconds(quantile(&[(); REPEATS].map(|()| once()), 0.5));
    [
        median(&|| command(lab, "status")),
        median(&|| command(lab, "doctor")),
        median(&|| scrape(lab)),
        median(&|| reload(lab)),
    ]
}

/// Timed by the shell, which leaves out the cost of entering the lab.
fn command(lab: &Lab, name: &str) -> Duration {
    let script = format!(
        "start=${{EPOCHREALTIME/.}}
         nodegate --config n1/nodegate.toml {name} >/dev/null || (($? == 1))
         echo $((${{EPOCHREALTIME/.}} - start))"
    );
    Duration::from_micros(lab.sh("n1", &script).parse().unwrap())
}

fn scrape(lab: &Lab) -> Duration {
    let start = Instant::now();
    assert_eq!(lab.gate(1).metrics().code, 200);
    start.elapsed()
}

/// From SIGHUP to the end of the first scrape that counts it.
fn reload(lab: &Lab) -> Duration {
    let gate = lab.gate(1);
    let reloads = || gate.metrics().metric("nodegate_config_reloads_total{result=\"ok\"}").unwrap_or(0.0);
    let (before, start) = (reloads(), Instant::now());
    gate.signal(Signal::HUP);
    while reloads() == before {
        assert!(start.elapsed().as_secs() < 30, "the reload does not finish");
    }
    start.elapsed()
}
