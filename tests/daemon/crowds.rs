//! The load balancer gets its answer whatever other clients, or the log, are doing.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use crate::rig::{CHECK, Daemon, METRICS, NODEGATE, http_check, until};

fn crowd(daemon: &Daemon, port: u16, size: usize, opening: &[u8]) -> Vec<TcpStream> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )
    .unwrap();
    let join = |index: usize| {
        let mut stream = daemon.connect(port).unwrap();
        let _ = stream.write_all(opening);
        assert!(!index.is_multiple_of(100) || daemon.code() == 200);
        stream
    };
    (0..size).map(join).collect()
}

#[test]
fn thousands_of_stalled_clients_keep_nobody_waiting() {
    let daemon = Daemon::ready("");
    let nearly_too_long = format!("GET /healthz HTTP/1.1\r\nx: {}", "a".repeat(8000));
    for opening in ["", "PROX", "GET /healthz HTTP/1.1\r\n", "GET /healthz HTTP/1.1\r\n\r\n", &nearly_too_long] {
        let _stalled =
            [crowd(&daemon, CHECK, 2000, opening.as_bytes()), crowd(&daemon, METRICS, 100, opening.as_bytes())];
        assert!(daemon.code() == 200 && daemon.metrics().metric("nodegate_ready") == Some(1.0));
    }
    daemon.assert_small();
}

#[test]
fn a_kept_connection_outlives_a_crowd_but_a_trickle_runs_out_of_time() {
    let daemon = Daemon::ready("");
    let ask = |stream: &mut TcpStream| {
        stream.write_all(b"HEAD / HTTP/1.1\r\n\r\n").is_ok() && stream.read(&mut [0; 512]).unwrap_or(0) > 0
    };
    let (mut envoy, mut trickler) = (daemon.connect(CHECK).unwrap(), daemon.connect(CHECK).unwrap());
    assert!(ask(&mut envoy) && ask(&mut trickler));
    drop(crowd(&daemon, CHECK, 900, b"GET"));
    trickler.write_all(b"GET / HTTP/1.1\r\nx: ").unwrap();
    until("the trickler is dropped", || trickler.write_all(b"a").is_err());
    assert!(ask(&mut envoy));
}

#[test]
fn with_few_descriptors_clients_cannot_starve_the_checks() {
    let mut daemon = Daemon::new("");
    let mut limited = Command::new("sh");
    limited
        .args(["-c", "ulimit -n 64; exec \"$0\" run --config \"$1\" 2>/dev/null", NODEGATE])
        .arg(daemon.path("nodegate.toml"));
    daemon.start_as(&mut limited).becomes(200);
    let _stalled = crowd(&daemon, CHECK, 500, b"GET");
    daemon.set_app(500).becomes(503).set_app(200).becomes(200);
}

#[test]
fn a_blocked_log_blocks_nothing() {
    let (_unread, mut full) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&full, true).unwrap();
    while full.write(&[b'.'; 4096]).is_ok() {}
    rustix::io::ioctl_fionbio(&full, false).unwrap();
    let chatty: String = (0..1200)
        .map(|n| http_check(&format!("c{n}"), "http://IP:1/", "role = 'warn'").replace("100ms", "1h"))
        .collect();
    let mut daemon = Daemon::new(&chatty);
    let mut command = daemon.command(&["run"]);
    daemon.start_as(command.stderr(full).stdout(Stdio::null())).becomes(200).shows("[!]c999 warning");
    daemon.set_app(500).becomes(503);
    daemon.end(rustix::process::Signal::TERM);
}
