//! How many health checks a server answers on one core, with wrk on another.

use crate::report::{self, Target, quantile};
use crate::rig::Lab;
use crate::servers::{self, ALL, Server};

const ROUNDS: usize = 5;
const SECONDS: u32 = 3;

#[derive(Clone, Copy)]
struct Sample {
    per_second: f64,
    /// The server's own, including its system calls.
    cpu_microseconds: f64,
}

pub fn run() {
    let lab = servers::side_by_side();
    // Where the client closes first, its ports would run out in TIME_WAIT, and that would be all that is measured.
    lab.sh("lb", "sysctl -w net.ipv4.tcp_max_tw_buckets=0");
    let (mut table, mut targets) = (Vec::new(), Vec::new());
    for (style, header) in [("Keep-alive", "keep-alive"), ("A connection each", "close")] {
        // Taking turns spreads the machine's moods over all of them.
        let rounds: Vec<_> = (0..ROUNDS).map(|_| ALL.each_ref().map(|server| load(&lab, server, header))).collect();
        let median = |value: &dyn Fn(&[Sample; 4]) -> f64| quantile(&rounds.iter().map(value).collect::<Vec<_>>(), 0.5);
        let ratio = median(&|[nodegate, _, kube_proxy, _]| nodegate.per_second / kube_proxy.per_second);
        targets.push(Target::at_least(&format!("{style}: rate against kube-proxy's"), ratio, 2.0));
        for (index, server) in ALL.iter().enumerate() {
            let cells = [
                server.name.into(),
                format!("{:.0}", median(&|round| round[index].per_second)),
                format!("{:.1} µs", median(&|round| round[index].cpu_microseconds)),
                format!("{:.2}", median(&|round| round[0].per_second / round[index].per_second)),
            ];
            table.push(report::row(style, cells));
        }
    }
    report::table(
        "Request rate",
        &["Client", "Server", "Answers a second", "CPU an answer", "nodegate's rate against it"],
        table,
    );
    report::targets("Request rate", targets);
}

fn load(lab: &Lab, server: &Server, connection: &str) -> Sample {
    lab.sh("n1", "conntrack -F");
    let command = format!("wrk -t1 -c32 -d{SECONDS}s -H 'Connection: {connection}' 'http://{}'", server.target);
    let before = lab.usage(server.part).cpu;
    let output = servers::on_core(1, || lab.sh("lb", &command));
    let cpu = lab.usage(server.part).cpu - before;
    assert!(!output.contains("Non-2xx"), "{} failed checks under load:\n{output}", server.name);
    let per_second: f64 =
        output.lines().find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse().ok()).unwrap();
    Sample { per_second, cpu_microseconds: cpu.as_secs_f64() * 1e6 / (per_second * f64::from(SECONDS)) }
}
