//! What a server costs on a small node while it is only asked now and then, and how soon it answers after a start.

use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use crate::report::{self, Target, milliseconds, quantile, share_of_a_core};
use crate::rig::{Lab, Reply};
use crate::servers::{self, ALL, BLACKBOX, BLACKBOX_COMMAND, HAPROXY, HAPROXY_COMMAND, NODEGATE, Server};

const CHECK_INTERVAL: Duration = Duration::from_secs(5);
const STARTS: usize = 11;

pub fn run() {
    let lab = servers::side_by_side();
    let be_checked = |times| {
        for _ in 0..times {
            ALL.iter().for_each(|server| assert!(lab.client(server.target), "{}", server.name));
            sleep(CHECK_INTERVAL);
        }
        ALL.map(|server| lab.usage(server.part))
    };
    let (before, start) = (be_checked(2), Instant::now());
    let (after, window) = (be_checked(12), start.elapsed());

    let nodegate = start_up(&lab, &NODEGATE, "nodegate --config n1/nodegate.toml run");
    let (haproxy, blackbox) = (start_up(&lab, &HAPROXY, HAPROXY_COMMAND), start_up(&lab, &BLACKBOX, BLACKBOX_COMMAND));
    let cpu = before.iter().zip(&after).map(|(before, after)| share_of_a_core(after.cpu - before.cpu, window));
    let rows = [
        report::row("Resident memory", after.map(|usage| format!("{:.1} MiB", usage.resident_mib))),
        report::row("Private memory (heap and stacks)", after.map(|usage| format!("{:.1} MiB", usage.anonymous_mib))),
        report::row("Idle CPU, of one core", cpu),
        report::row("Start to first answer", [nodegate, haproxy, "–".into(), blackbox]),
    ];
    report::table("Footprint", &[&[""][..], &ALL.map(|server| server.name)].concat(), rows);

    let ([ours, haproxy, ..], binary) = (after, lab.outside("bin/nodegate").metadata().unwrap().len());
    let idle = 100.0 * (ours.cpu - before[0].cpu).div_duration_f64(window);
    let targets = [
        Target::at_most("Resident memory against HAProxy's", ours.resident_mib / haproxy.resident_mib, 0.6),
        Target::at_most("Private memory against HAProxy's", ours.anonymous_mib / haproxy.anonymous_mib, 0.35),
        Target::at_most("Idle CPU, % of one core", idle, 0.3),
        Target::at_most("Binary, MB", binary as f64 / 1e6, 8.0),
    ];
    report::targets("Footprint", targets);
}

/// The median time from `exec` to any HTTP answer.
fn start_up(lab: &Lab, server: &Server, command: &str) -> String {
    let once = |_| {
        lab.stop(server.part);
        lab.define(server.part, "n1", &format!("echo $EPOCHREALTIME >started; exec {command}"));
        servers::on_core(0, || lab.start(server.part));
        let answered = lab.within("lb", || {
            let start = Instant::now();
            while Reply::fetch(server.target).code == 0 {
                assert!(start.elapsed().as_secs() < 30, "{} does not start", server.name);
                sleep(Duration::from_micros(500));
            }
            SystemTime::UNIX_EPOCH.elapsed().unwrap()
        });
        answered - Duration::from_secs_f64(lab.sh("n1", "cat started").parse().unwrap())
    };
    milliseconds(quantile(&(0..STARTS).map(once).collect::<Vec<_>>(), 0.5))
}
