//! Real load balancers and monitoring, asking in their own ways.

use crate::rig::{Gate, Lab, pool, until};

/// Name, HAProxy's directive, and its server options.
const CHECK_STYLES: [(&str, &str, &str); 8] = [
    ("options", "option httpchk", "port 10270"),
    ("get", "option httpchk GET /healthz", "port 10270"),
    ("head", "option httpchk HEAD /readyz", "port 10270"),
    ("http11", "option httpchk\n http-check send meth GET uri /healthz ver HTTP/1.1 hdr host lb", "port 10270"),
    ("proxy-v1", "option httpchk GET /healthz", "port 10270 send-proxy check-send-proxy"),
    ("proxy-v2", "option httpchk GET /healthz", "port 10270 send-proxy-v2 check-send-proxy"),
    ("tcp", "mode tcp", "port 10272"),
    ("tcp-proxy-v2", "mode tcp", "port 10272 send-proxy-v2 check-send-proxy"),
];

/// A worker whose verdict follows the part `app`.
fn worker(lab: &Lab) -> Gate<'_> {
    lab.web("app", "n1", &["8000"]);
    lab.nodegate(1, "ports = [8000]\n[[tcp_listener]]\nlisten = '[::]:10272'\npath = '/healthz'").becomes(200)
}

#[test]
fn haproxy_follows_the_verdict_in_every_style_of_check() {
    let lab = lab!();
    let gate = worker(&lab);
    let pools = CHECK_STYLES
        .iter()
        .zip(8001..)
        .map(|((name, directive, options), port)| pool(name, port, directive, &format!("check inter 200ms {options}")));
    lab.haproxy(&pools.collect::<String>());
    let all_say = |status: &str, http_result: &str, tcp_result: &str| {
        for (name, directive, _) in CHECK_STYLES {
            let result = if directive == "mode tcp" { tcp_result } else { http_result };
            let stat = |column| lab.haproxy_stat(name, "n1", column);
            until(&format!("{name} is {status} by {result}"), || {
                stat("status") == status && stat("check_status") == result
            });
        }
    };
    all_say("UP", "L7OK", "L4OK");
    lab.stop("app");
    all_say("DOWN", "L7STS", "L4CON");
    lab.start("app");
    all_say("UP", "L7OK", "L4OK");

    let lines = gate.log().lines().count();
    gate.stays(200, 3);
    let checks = 3 * 5 * CHECK_STYLES.len();
    assert!(gate.log().lines().count() - lines < checks / 20, "checks are logged");
}

#[test]
fn prometheus_reads_the_verdict() {
    let lab = lab!();
    worker(&lab);
    lab.prometheus("10.80.0.11:10271");
    until("a query says ready", || lab.query("nodegate_ready") == Some(1.0));
    lab.stop("app");
    until("a query says not ready", || lab.query("nodegate_ready") == Some(0.0));
    assert_eq!(lab.query("sum(nodegate_not_ready_reason)"), Some(1.0));
}

#[test]
fn promtool_accepts_the_metrics_whether_ready_or_not() {
    let lab = lab!();
    let gate = worker(&lab);
    let lint = || {
        let metrics = gate.metrics();
        assert!(metrics.metric("nodegate_ready").is_some(), "{metrics:?}");
        lab.sh("n1", &format!("promtool check metrics <{}", lab.write("metrics", &metrics.body)));
    };
    lint();
    lab.stop("app");
    gate.becomes(503);
    lint();
}
