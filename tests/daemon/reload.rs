//! Starting and reloading, with good files and bad.

use std::net::TcpListener;

use rustix::process::Signal;

use crate::rig::{CHECK, Daemon, LISTENER, http_check};

#[test]
fn a_reload_keeps_check_state_and_applies_the_rest() {
    let daemon = Daemon::ready("");
    daemon.set_app(500).becomes(503);
    let before = daemon.check("app");
    daemon.reload(&format!("aliases = ['/new']\n{}", http_check("extra", "http://IP:1/", "role = 'warn'")));
    let after = daemon.check("app");
    assert!(
        after["for_seconds"].as_f64() > before["for_seconds"].as_f64()
            && after["failures"].as_u64() >= before["failures"].as_u64()
    );
    assert_eq!(daemon.shows("[!]extra").get("/new").code, 503);

    daemon.reload(&format!("listen = 'IP:{LISTENER}'"));
    assert!(daemon.connect(CHECK).is_err() && !daemon.metrics().body.contains("extra"));
    assert!(daemon.send(LISTENER, b"GET /livez HTTP/1.0\r\n\r\n").contains(" 200 "));
}

#[test]
fn a_bad_file_or_a_taken_port_leaves_the_old_config_running_and_says_so() {
    let daemon = Daemon::ready("aliases = ['/old']");
    let _taken = TcpListener::bind((daemon.ip, LISTENER)).unwrap();
    for (config, complaint) in [
        ("prots = [80]", "test.toml:1: unknown key `prots`"),
        ("ports = [", "test.toml:1"),
        (&format!("listen = 'IP:{LISTENER}'"), "Address already in use"),
        ("state_dir = 'elsewhere'", "needs a restart"),
    ] {
        daemon.reload(config);
        assert_eq!(daemon.shows("[!]nodegate warning: config-invalid").get("/old").code, 200);
        assert!(daemon.cli(&["status"]).text().contains(complaint), "{complaint}");
        assert_eq!(daemon.metrics().metric("nodegate_config_last_reload_successful"), Some(0.0));
        crate::rig::until("it is logged", || daemon.log().contains(complaint));
    }
    daemon.reload("");
    assert_eq!(daemon.shows("[+]nodegate ok").get("/old").code, 404);
}

#[test]
fn what_stops_a_start_is_named() {
    let daemon = Daemon::new("");
    let fails = |subcommand: &str, code: i32, words: &str| {
        let output = daemon.cli(&[subcommand]);
        assert!(
            output.code == code && output.text().contains(words),
            "{subcommand}: {} {}",
            output.code,
            output.text()
        );
    };
    fails("status", 2, "nodegate is not running");
    let taken = TcpListener::bind((daemon.ip, CHECK)).unwrap();
    fails("run", 2, &format!("cannot listen on {}:{CHECK} (`listen`)", daemon.ip));
    fails("doctor", 1, &format!("(pid {}) listens on", std::process::id()));
    drop(taken);

    daemon.configure(&http_check("tls", "https://IP:1/", "ca_file = 'missing.pem'"));
    fails("run", 2, "conf.d/missing.pem");
    daemon.configure("lb_fall = 0");
    fails("validate", 1, "test.toml:1: lb_fall");
    std::fs::remove_file(daemon.path("nodegate.toml")).unwrap();
    fails("run", 2, "cannot read");
    fails("validate", 2, "nodegate.toml: No such file");
}

#[test]
fn a_second_daemon_cannot_take_the_control_socket() {
    let daemon = Daemon::ready("");
    daemon.configure(&format!("listen = 'IP:{LISTENER}'\nmetrics_listen = 'off'"));
    assert!(daemon.cli(&["run"]).text().contains("another nodegate is using it"));
    assert_eq!(daemon.cli(&["status"]).code, 0);
}

#[test]
fn a_restart_on_a_bad_config_runs_on_the_last_good_one_and_says_so() {
    let mut daemon = Daemon::ready("aliases = ['/first']");
    daemon.reload("aliases = ['/good']");
    let _taken = TcpListener::bind((daemon.ip, LISTENER)).unwrap();
    for (config, complaint) in [
        ("prots = [80]", "test.toml:1: unknown key `prots`"),
        ("state_dir = 'moved'\ncontrol_socket = 'moved/socket'\nports = [", "test.toml:3"),
        (&http_check("tls", "https://IP:1/", "ca_file = 'missing.pem'"), "missing.pem"),
        (&format!("listen = 'IP:{LISTENER}'"), "Address already in use"),
    ] {
        daemon.end(Signal::TERM).configure(config);
        assert_eq!(daemon.start().becomes(200).shows("[!]nodegate warning: config-invalid").get("/good").code, 200);
        assert!(daemon.cli(&["status"]).text().contains("started on the last good config"));
        assert!(daemon.status()["config_error"].as_str().unwrap().contains(complaint), "{complaint}");
        assert_eq!(daemon.metrics().metric("nodegate_config_last_reload_successful"), Some(0.0));
        crate::rig::until("it is logged", || daemon.log().contains(complaint));
    }
    daemon.reload("");
    assert_eq!(daemon.shows("[+]nodegate ok").get("/good").code, 404);

    daemon.end(Signal::TERM).configure("prots = [80]");
    std::fs::remove_dir_all(daemon.path("state")).unwrap();
    let without_a_copy = daemon.cli(&["run"]);
    assert!(without_a_copy.code == 2 && without_a_copy.text().contains("prots"), "{}", without_a_copy.text());
}

#[test]
fn a_fifo_is_refused_wherever_a_file_is_named() {
    let daemon = Daemon::new("");
    let fifo = daemon.path("conf.d/fifo.toml");
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU).unwrap();
    let refused = |arguments: &[&str]| {
        let output = daemon.cli(arguments);
        assert!(output.code != 0 && output.text().contains("not a regular file"), "{arguments:?}: {}", output.text());
    };
    refused(&["validate"]);
    refused(&["run"]);
    assert!(daemon.cli(&["status"]).text().contains("not running"));
    std::fs::rename(&fifo, daemon.path("fifo")).unwrap();
    std::os::unix::fs::symlink("/dev/null", &fifo).unwrap();
    assert_eq!(daemon.cli(&["validate"]).code, 0);
    refused(&["doctor", "--kubeconfig", daemon.path("fifo").to_str().unwrap()]);
    daemon.configure(&http_check("tls", "https://IP:1/", "ca_file = '../fifo'"));
    refused(&["validate"]);
}

#[test]
fn run_refuses_json() {
    let output = Daemon::new("").cli(&["run", "--json"]);
    assert!(output.code == 2 && output.text().contains("`run` has no JSON output"), "{}", output.text());
}

#[test]
fn run_port_replaces_the_ports_of_the_files_even_after_a_reload() {
    let mut daemon = Daemon::new("ports = [1]");
    let server = TcpListener::bind((daemon.ip, 0)).unwrap().local_addr().unwrap();
    let mut command = daemon.command(&["run", "--port", &server.to_string(), "--port", "2"]);
    daemon.start_as(command.stderr(std::process::Stdio::null())).reload("ports = [3]");
    let body = daemon.shows(&format!("]port/{} ", server.port())).shows("]port/2 ").get("/healthz").body;
    assert!(!body.contains("port/1 ") && !body.contains("port/3 "), "{body}");
    assert!(daemon.cli(&["run", "--port", "http"]).text().contains("\"http\" is not a port"));
    assert!(daemon.cli(&["run", "--port", &CHECK.to_string()]).text().contains("--port: port 20270 is nodegate's own"));
}

#[test]
fn the_log_level_hides_and_adds_lines_and_follows_a_reload() {
    let daemon = Daemon::ready("log_level = 'warn'");
    daemon.set_app(500).becomes(503);
    crate::rig::until("the failure is logged", || daemon.log().contains("WARN  app fails"));
    assert!(!daemon.log().contains("INFO") && !daemon.log().contains("DEBUG"));
    daemon.reload("log_level = 'debug'");
    daemon.set_app(200);
    crate::rig::until("each result is logged", || daemon.log().contains("DEBUG app reports ok"));
}
