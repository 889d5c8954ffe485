//! What load balancers really send.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use rustix::process::Signal;

use crate::rig::{CHECK, Daemon, LISTENER, http_check, until};

const V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

#[test]
fn every_style_of_request_hears_the_verdict() {
    let daemon = Daemon::ready("");
    let nlb = [V2, &[0x20, 0x11, 0, 84, 3, 0, 4, 1, 2, 3, 4, 4, 0, 74], &[0; 74]].concat();
    let only_a_checksum = [V2, &[0x20, 0x11, 0, 7, 3, 0, 4, 1, 2, 3, 4]].concat();
    let preambles: [&[u8]; 5] =
        [b"", b"PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n", b"PROXY UNKNOWN\r\n", &nlb, &only_a_checksum];
    let requests = [
        "OPTIONS / HTTP/1.0\r\n\r\n",
        "OPTIONS * HTTP/1.0\r\n\r\n",
        "HEAD /readyz HTTP/1.1\r\nconnection: close\r\n\r\n",
        "GET /healthz?verbose HTTP/1.1\r\nhost: 10.0.0.1:80\r\nConnection: close\r\n\r\n",
        "GET http://node/healthz/ HTTP/1.0\n\n",
        "GET /healthz HTTP/1.0\r\nContent-Length: 2\r\n\r\nhi",
    ];
    for (upstream, code) in [(200, 200), (500, 503)] {
        daemon.set_app(upstream).becomes(code);
        for (preamble, request) in preambles.iter().flat_map(|preamble| requests.map(|request| (preamble, request))) {
            let answer = daemon.send(CHECK, &[preamble, request.as_bytes()].concat());
            assert!(
                answer[9..].starts_with(&code.to_string()) && answer.contains("content-length: "),
                "{request}{answer}"
            );
            assert_eq!(answer.ends_with("\r\n\r\n"), request.starts_with("HEAD"), "{request}{answer}");
        }
    }
    assert_eq!(daemon.status()["last_check"], serde_json::Value::Null, "a claimed address was trusted");
}

#[test]
fn keep_alive_half_close_and_a_request_in_pieces() {
    let daemon = Daemon::ready("");
    let mut stream = daemon.connect(CHECK).unwrap();
    stream.set_nodelay(true).unwrap();
    for byte in b"PROXY UNKNOWN\r\nGET /livez HTTP/1.1\r\n\r\n" {
        stream.write_all(&[*byte]).unwrap();
        std::thread::sleep(Duration::from_millis(2));
    }
    stream.write_all(b"GET /healthz HTTP/1.0\r\nConnection: Keep-alive\r\n\r\nGET / HTTP/1.1\r\n\r\n").unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    let mut answers = String::new();
    stream.read_to_string(&mut answers).unwrap();
    assert_eq!(answers.matches(" 200 OK").count(), 3, "{answers}");
}

#[test]
fn each_path_has_its_own_meaning() {
    let broken = http_check("extra", "http://IP:1/secret", "role = 'warn'");
    let daemon = Daemon::ready(&format!("aliases = ['/health']\n{broken}"));
    daemon.shows("[!]extra warning: refused\n").shows("[+]app ok\n");
    let codes = || {
        ["/", "/health", "/healthz/app", "/healthz/extra", "/healthz/port/1", "/livez", "/metrics", "/healthz/x"]
            .map(|path| daemon.get(path).code)
    };
    assert_eq!(codes(), [200, 200, 200, 503, 503, 200, 404, 404]);
    assert!(daemon.send(CHECK, b"POST /healthz HTTP/1.0\r\n\r\n").contains(" 405 "));
    daemon.cli(&["drain", "--reason", "secret"]);
    assert_eq!(codes(), [503, 503, 503, 503, 503, 200, 404, 404]);
    let body = daemon.get("/healthz").body;
    assert!(body.ends_with("not ready: drained\n") && !body.contains("secret") && !body.contains("127."), "{body}");
}

#[test]
fn a_tcp_listener_is_open_exactly_while_its_path_says_200() {
    let daemon = Daemon::ready(&format!("[[tcp_listener]]\nlisten = 'IP:{LISTENER}'"));
    let is_open = || daemon.connect(LISTENER).is_ok();
    until("it opens", is_open);
    assert_eq!(daemon.send(LISTENER, b"PROXY UNKNOWN\r\n"), "", "it must close without a reset");
    daemon.set_app(500);
    until("it closes", || !is_open());
    daemon.set_app(200);
    until("it opens again", is_open);
    daemon.cli(&["drain"]);
    assert!(!is_open());
}

#[test]
fn junk_gets_no_200_and_no_log_line() {
    let daemon = Daemon::ready("");
    until("start-up is logged", || ["no outside probe", "INFO  ready"].iter().all(|line| daemon.log().contains(line)));
    let huge = format!("GET /healthz HTTP/1.1\r\nx: {}\r\n\r\n", "a".repeat(100_000));
    assert!(daemon.send(CHECK, huge.as_bytes()).contains(" 431 "));
    let lines = daemon.log().lines().count();
    let mut noise = 1_u32;
    let random = Vec::from_iter((0..5000).map(|_| {
        noise = noise.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (noise >> 24) as u8
    }));
    let (long_v1, bad_v2) = ([b"PROXY ", &[b'x'; 300][..]].concat(), [V2, &[0x77, 0, 0xff, 0xff]].concat());
    for junk in [&b""[..], b"\x16\x03\x01\x02\x00\x01", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &long_v1, &bad_v2]
        .into_iter()
        .chain(random.chunks(50))
    {
        let (mut stream, mut answer) = (daemon.connect(CHECK).unwrap(), Vec::new());
        let _ = (stream.write_all(junk), stream.shutdown(Shutdown::Write), stream.read_to_end(&mut answer));
        assert!(!String::from_utf8_lossy(&answer).contains(" 200 "));
        socket2::SockRef::from(&daemon.connect(CHECK).unwrap()).set_linger(Some(Duration::ZERO)).unwrap();
    }
    assert_eq!((daemon.code(), daemon.log().lines().count()), (200, lines));
}

#[test]
fn the_default_address_takes_both_families() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut daemon = Daemon::new(&format!("listen = '[::]:{port}'"));
    daemon.start();
    assert!(TcpStream::connect(("127.0.0.1", port)).is_ok());
    assert_eq!(TcpStream::connect(("::1", port)).is_ok(), std::net::TcpListener::bind("[::1]:0").is_ok());
}

#[test]
fn after_a_long_pause_the_answer_comes_from_fresh_evidence() {
    let (steady, broken) = (Daemon::ready(""), Daemon::ready("[checks.app]\nfall = 1"));
    let signal_both = |signal| [&steady, &broken].iter().for_each(|daemon| daemon.signal(signal));
    signal_both(Signal::STOP);
    broken.set_app(500);
    std::thread::sleep(Duration::from_secs(13));
    signal_both(Signal::CONT);
    assert_eq!((broken.code(), steady.code()), (503, 200));
}
