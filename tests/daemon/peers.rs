//! Daemons that compare a user's check, and peers that are not what they should be.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::common::{Reply, meanwhile, stays};
use crate::rig::{CHECK, Daemon, respond, server, until};

fn peers<T: ToString>(list: impl IntoIterator<Item = T>) -> String {
    format!("peers = {:?}", Vec::from_iter(list.into_iter().map(|peer| peer.to_string())))
}

#[track_caller]
fn hears(daemon: &Daemon, count: usize) {
    until(&format!("{count} peers answer"), || daemon.status()["peers"]["answering"] == count);
    assert_eq!(daemon.metrics().metric("nodegate_peers"), Some(count as f64));
}

/// Each has the same list, itself included, as it would from a config that all nodes share.
fn fleet() -> [Daemon; 3] {
    let mut fleet = [(); 3].map(|()| Daemon::new(""));
    let config = peers(fleet.iter().map(|daemon| daemon.ip));
    fleet.iter().for_each(|daemon| daemon.configure(&config));
    fleet.iter_mut().for_each(|daemon| _ = daemon.start().becomes(200));
    fleet.iter().for_each(|daemon| hears(daemon, 2));
    until("a node does not miss itself", || fleet[0].cli(&["status"]).text().contains("2 of 2 answer"));
    fleet
}

fn departures(daemon: &Daemon) -> Value {
    daemon.status()["counts"]["to_not_ready"].clone()
}

/// A server in a peer's place, and how often it has been asked.
struct Mock(SocketAddr, Arc<AtomicUsize>);

impl Mock {
    fn new(behave: impl Fn(&mut TcpStream) + Send + Sync + 'static) -> Self {
        let questions = Arc::new(AtomicUsize::new(0));
        let count = questions.clone();
        let address = server(move |_, stream| {
            count.fetch_add(1, Relaxed);
            behave(stream);
        });
        Self(address, questions)
    }

    /// It claims to have just measured this share.
    fn saying(id: u32, check: &str, percent: u32) -> Self {
        let share = json!({"low": percent, "estimate": percent, "high": percent, "steady": true, "age_ms": 0});
        let answer = json!({"id": id, "ready": true, "checks": {check: share}}).to_string();
        Self::new(move |stream| respond(stream, 200, &answer))
    }

    fn questions(&self) -> usize {
        self.1.load(Relaxed)
    }
}

#[test]
fn a_check_that_fails_everywhere_is_loud_and_takes_nobody_out() {
    let fleet = fleet();
    for daemon in &fleet {
        daemon.set_app(500);
        sleep(Duration::from_millis(300));
    }
    for daemon in &fleet {
        assert_eq!(daemon.shows("[!]app warning: shared-failure").code(), 200);
        assert_eq!(daemon.get("/healthz/app").code, 503);
        assert_eq!(daemon.metrics().metric("nodegate_shared_failure{check=\"app\"}"), Some(1.0));
    }
    let (status, doctor) = (fleet[0].cli(&["status"]), fleet[0].cli(&["doctor"]));
    for words in ["SHARED FAILURE of app", "it fails here, and on 2 peers", "answers 500"] {
        assert!(status.text().contains(words), "{}", status.text());
    }
    assert!(doctor.code != 0 && doctor.text().contains("shared-failure"), "{}", doctor.text());

    // The repair does not reach all at once either.
    for daemon in &fleet {
        daemon.set_app(200);
        sleep(Duration::from_millis(300));
    }
    for daemon in &fleet {
        assert_eq!(daemon.shows("[+]app").get("/healthz/app").code, 200);
        assert_eq!(daemon.metrics().metric("nodegate_shared_failure{check=\"app\"}"), Some(0.0));
        assert_eq!(departures(daemon), 0);
    }
}

#[test]
fn a_check_that_fails_on_one_node_takes_it_out_and_the_last_node_stays() {
    let [first, second, mut third] = fleet();
    first.set_app(500).becomes(503).shows("bad-status");
    assert!(first.cli(&["status"]).text().contains("it fails here, and passes on 2 peers"));
    second.set_app(500).becomes(503);
    third.set_app(500);
    [&first, &second].iter().for_each(|daemon| _ = daemon.becomes(200).shows("shared-failure"));
    third.shows("shared-failure");
    assert_eq!(departures(&third), 0);

    third.end(rustix::process::Signal::TERM).start();
    stays("a restart changes no verdict", 2, || [&first, &second, &third].iter().all(|it| it.code() == 200));
}

#[test]
fn peers_that_misbehave_change_no_verdict() {
    let mocks = [
        Mock::new(|_| sleep(Duration::from_secs(60))),
        Mock::new(|stream| _ = stream.write_all(b"\x16\x03\x01\xff\0garbage")),
        Mock::new(|stream| {
            let _ = stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n");
            while stream.write_all(&[b'['; 4096]).is_ok() {}
        }),
        // As 0.1.0 answers.
        Mock::new(|stream| respond(stream, 404, "not found: ask for /healthz\n")),
        Mock::saying(1, "app", 250),
        Mock::saying(2, "another", 0),
    ];
    let daemon = Daemon::ready(&peers(mocks.iter().map(|mock| mock.0)));
    until("all have been asked", || mocks.iter().all(|mock| mock.questions() > 0));
    hears(&daemon, 1);
    stays("the node is in", 2, || daemon.code() == 200);
    // None of them runs the check, so the node decides alone.
    daemon.set_app(500).becomes(503).shows("bad-status");
    stays("the node is out", 3, || daemon.code() == 503);
    daemon.set_app(200).becomes(200);
    assert_eq!(departures(&daemon), 1);
    assert_eq!(mocks[3].questions(), 1, "0.1.0 would take more questions for a load balancer's");
    daemon.assert_small();
}

#[test]
fn liars_and_floods_take_no_sound_node_out() {
    let liars = [Mock::saying(1, "app", 100), Mock::saying(2, "app", 0), Mock::saying(3, "kubelet", 100)];
    let daemon = Daemon::ready(&peers(liars.iter().map(|mock| mock.0)));
    hears(&daemon, 3);
    let names = ["app"; 500].join(",");
    let question = format!("/peer?checks={names}&urgent={names}&max_age_ms=0");
    let flood = || assert_eq!(daemon.get(&question).code, 200);
    meanwhile(4, Duration::ZERO, flood, || stays("the node is in", 3, || daemon.code() == 200));
    assert_eq!(departures(&daemon), 0);
    let (asked, seconds) = (liars.iter().map(Mock::questions).sum::<usize>(), daemon.status()["for_seconds"].clone());
    assert!(asked as f64 <= 4.0 + seconds.as_f64().unwrap(), "{asked} questions in {seconds} s");
    daemon.assert_small();
}

#[test]
fn an_answer_holds_only_names_and_figures() {
    let daemon = Daemon::ready("");
    daemon.set_app(500).becomes(503);
    assert!(daemon.check("app")["evidence"].as_str().unwrap().contains("127.0.0.1"));
    let Reply { code, body } = daemon.get("/peer?checks=app,%3Cscript%3E");
    let mut answer: Value = serde_json::from_str(&body).unwrap();
    assert!(answer["id"].take().is_u64() && answer["checks"]["app"]["age_ms"].take().is_u64());
    let share = json!({"low": 0, "estimate": 0, "high": 0, "steady": false, "age_ms": null});
    assert_eq!((code, answer), (200, json!({"id": null, "ready": false, "checks": {"app": share}})));
}

#[test]
fn a_reload_changes_the_peers_or_turns_them_off() {
    let (failing, sound) = (Mock::saying(1, "app", 0), Mock::saying(2, "app", 100));
    let by_name = peers([format!("localhost:{}", failing.0.port())]);
    let daemon = Daemon::ready(&by_name);
    hears(&daemon, 1);
    assert_eq!(daemon.set_app(500).shows("shared-failure").code(), 200);

    daemon.reload(&peers([sound.0]));
    until("only the new peer counts", || daemon.check("app")["peers"] == "it fails here, and passes on 1 peer");
    daemon.becomes(503);
    daemon.reload(&by_name);
    daemon.becomes(200);

    daemon.reload("peers = 'off'");
    hears(daemon.becomes(503), 0);
    assert!(daemon.cli(&["status"]).text().contains("`peers` is \"off\""));
    let before = failing.questions() + sound.questions();
    stays("nobody is asked", 3, || failing.questions() + sound.questions() == before);
}

#[test]
fn a_bad_list_of_peers_is_refused_with_its_place() {
    let daemon = Daemon::new("");
    for (config, complaint) in [
        ("peers = ['http://127.0.0.1/']", "is not an address or a DNS name"),
        ("peers = ['127.0.0.1:70000']", "is not an address or a DNS name"),
        ("peers = ['127.0.0.0/24']", "is not an address or a DNS name"),
        ("peers = ['127.0.0.256']", "is not an address or a DNS name"),
        ("peers = ['']", "is not an address or a DNS name"),
        ("peers = false", "expected a list"),
        ("peers = ['off', '127.0.0.1']", "either \"off\" or a list"),
        (&peers((1..=257).map(|port| format!("127.0.0.1:{port}"))), "more than 256 peers"),
    ] {
        daemon.configure(config);
        let output = daemon.cli(&["validate"]);
        assert!(output.code != 0 && output.text().contains(complaint), "{config}: {}", output.text());
        assert!(output.text().contains("test.toml"), "{}", output.text());
    }
    daemon.configure(&peers(["::1", "[::1]", &format!("[::1]:{CHECK}"), "localhost"]));
    assert_eq!(daemon.cli(&["validate"]).code, 0);
}
