//! What a server costs on a small node while it is only asked now and then, and how soon it answers after a start.

use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use crate::report::{self, milliseconds, quantile, share_of_a_core};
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
        report::row(
            "… against HAProxy's",
            after.map(|usage| format!("{:.2}", usage.resident_mib / after[1].resident_mib)),
        ),
        report::row("Idle CPU, of one core", cpu),
        report::row("Start to first answer", [nodegate, haproxy, "–".into(), blackbox]),
    ];
    report::table("Footprint", &[&[""][..], &ALL.map(|server| server.name)].concat(), rows);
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
        answered - Duration::from_secs_f64(lab.sh("n1", "cat started").trim().parse().unwrap())
    };
    milliseconds(quantile(&(0..STARTS).map(once).collect::<Vec<_>>(), 0.5))
}
