//! The watch of the Node object, against answers that a real API server rarely gives.

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde_json::json;

use crate::rig::{Daemon, Ran, respond, server, until};

fn watching(address: std::net::SocketAddr) -> Daemon {
    Daemon::new(&format!("[kubernetes]\nnode = 'w1'\nserver = 'http://{address}'"))
}

#[test]
fn an_expired_watch_or_a_strange_answer_ends_no_drain_and_the_pauses_grow() {
    let lists = Arc::new(Mutex::new(Vec::new()));
    let times = lists.clone();
    let api = server(move |request, stream| {
        if request.contains("watch=true&resourceVersion=7&") {
            let expired = json!({"type": "ERROR", "object": {"kind": "Status", "metadata": {}, "code": 410}});
            return respond(stream, 200, &format!("{expired}\n"));
        }
        let node = json!({"metadata": {"name": "w1", "annotations": {"nodegate/drain": ""}}});
        let mut times = times.lock().unwrap();
        times.push(Instant::now());
        match times.len() {
            1 => respond(stream, 200, &json!({"metadata": {"resourceVersion": "7"}, "items": [node]}).to_string()),
            2 => respond(stream, 200, "{}"),
            _ => drop(stream.write_all(&[b"HTTP/1.0 200 OK\r\n\r\n".to_vec(), vec![b' '; 5 << 20]].concat())),
        }
    });
    let mut daemon = watching(api);
    daemon.start().shows("not ready: drained");
    until("it has listed three times", || {
        assert_eq!(daemon.code(), 503);
        daemon.check("node-watch")["evidence"].as_str().unwrap().contains("larger than 4 MiB")
    });
    let times = lists.lock().unwrap().clone();
    assert!((times[1] - times[0]).as_millis() >= 500 && (times[2] - times[1]).as_millis() >= 1000);

    assert_eq!((daemon.cli(&["mute", "node-watch", "--for", "1h"]).code, daemon.code()), (0, 200));
    daemon.cli(&["mute", "node-watch", "--off"]);
    daemon.becomes(503).reload("");
    daemon.becomes(200);
}

#[test]
fn a_node_that_was_never_there_only_warns() {
    let api = server(|_, stream| respond(stream, 200, r#"{"metadata": {"resourceVersion": "7"}, "items": []}"#));
    watching(api).start().shows("[!]node-watch warning: node-unreadable").becomes(200);
}

#[test]
fn a_watch_that_never_begins_is_given_up() {
    let api = server(|request, stream| match request.contains("watch=true") {
        true => drop(std::io::copy(stream, &mut std::io::sink())),
        false => respond(stream, 200, r#"{"metadata": {}, "items": [{"metadata": {"name": "w1"}}]}"#),
    });
    let mut daemon = watching(api);
    daemon.start().shows("[+]node-watch ok");
    until("it gives up", || daemon.log().contains("has not answered within 10s"));
}

#[test]
fn bad_settings_are_refused_with_their_cause() {
    for (settings, cause) in [
        ("", "`node` is needed"),
        ("node = 'a&b'", "not a Node's name"),
        ("node = 'w1'\nserver = '10.0.0.1'", "`server` must look like"),
        ("node = 'w1'\nserver = 'http://192.0.2.1'", "must be https"),
        ("node = 'w1'\nserver = 'https://192.0.2.1'", "`token_file` is needed"),
        ("node = 'w1'\n[checks.node-watch]\nrole = 'gate'", "only be warn or off"),
    ] {
        let daemon = Daemon::new(&format!("[kubernetes]\n{settings}"));
        let mut validate = daemon.command(&["validate"]);
        let ran = Ran::of(validate.env_remove("NODEGATE_NODE").env_remove("KUBERNETES_SERVICE_HOST"));
        assert!(!ran.ok() && ran.stderr.contains(cause) && ran.stderr.contains("test.toml:"), "{ran:?}");
    }
}
