//! The `http` and `tcp` checks, against servers that behave and servers that do not.

use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use crate::rig::{CHECK, Daemon, METRICS, http_check, respond, server, until};

/// Each case is a check's keys and the reason that it must give.
fn assert_reasons(cases: &[(String, &str, &str)]) -> Daemon {
    let table = |(index, (url, keys, _)): (usize, &(String, &str, &str))| {
        http_check(&format!("c{index}"), url, &format!("role = 'warn'\n{keys}"))
    };
    let daemon = Daemon::ready(&cases.iter().enumerate().map(table).collect::<String>());
    for (index, (url, keys, reason)) in cases.iter().enumerate() {
        until(&format!("{url} with {keys:?} gives {reason}"), || {
            daemon.check(&format!("c{index}"))["reason"] == *reason
        });
    }
    daemon
}

#[test]
fn status_body_and_host_are_heeded() {
    let app = server(|request, stream| match request.split(' ').nth(1) {
        _ if request.contains("host: shop.example\r\n") => respond(stream, 200, "the shop"),
        Some(path) => respond(stream, path[1..].parse().unwrap(), ""),
        None => {}
    });
    let url = |path: &str| format!("http://localhost:{}/{path}", app.port());
    assert_reasons(&[
        (url("204"), "", "ok"),
        (url("401"), "", "bad-status"),
        (url("401"), "status = [200, 401]", "ok"),
        (url("302"), "", "bad-status"),
        (url("200"), "body = 'shop'", "bad-body"),
        (url("404"), "body = 'shop'\nhost = 'shop.example'", "ok"),
        ("http://IP:1/".into(), "", "refused"),
    ]);
}

#[test]
fn a_hostile_upstream_costs_little_and_delays_no_other_check() {
    let drip = |head: &'static str, piece: &'static [u8], pause: u64| {
        let address = server(move |_, stream| {
            let _ = stream.write_all(head.as_bytes());
            while stream.write_all(piece).is_ok() {
                sleep(Duration::from_millis(pause));
            }
        });
        format!("http://{address}/")
    };
    let never_accepts = TcpListener::bind("127.0.0.1:0").unwrap();
    let hung = format!("http://{}/", never_accepts.local_addr().unwrap());
    let daemon = assert_reasons(&[
        (hung.clone(), "timeout = '1h'", "starting"),
        (hung, "timeout = '200ms'", "timeout"),
        (drip("HTTP/1.1 200 OK\r\nx: ", b"a", 20), "timeout = '200ms'", "timeout"),
        (drip("HTTP/1.1 200 OK\r\n\r\n", b"a", 20), "timeout = '200ms'", "timeout"),
        (drip("HTTP/1.1 200 OK\r\nx: ", &[b'a'; 65536], 0), "", "bad-response"),
        (drip("HTTP/1.1 200 OK\r\n\r\n", &[b'a'; 65536], 0), "body = 'b'", "bad-body"),
        (drip("SSH-2.0\r\n", b"\n", 20), "", "bad-response"),
        (format!("http://{}/", server(|_, _| {})), "", "bad-response"),
    ]);
    daemon.set_app(500).becomes(503).assert_small();
}

#[test]
fn an_answer_from_nodegate_itself_is_a_failure() {
    let daemon = assert_reasons(&[
        (format!("http://IP:{CHECK}/livez"), "status = [200, 508]", "self-loop"),
        (format!("http://IP:{METRICS}/metrics"), "", "self-loop"),
    ]);
    let other = server(|_, _| {});
    let tcp =
        |name: &str, address: String| format!("[checks.{name}]\nkind = 'tcp'\nrole = 'warn'\naddress = '{address}'\n");
    daemon.reload(
        &[tcp("us", format!("IP:{CHECK}")), tcp("other", other.to_string()), tcp("none", "IP:1".into())].concat(),
    );
    daemon.shows("[!]us warning: self-loop").shows("[+]other ok").shows("[!]none warning: refused");
}

fn https_server(certificate: &rcgen::Certificate, key: &rcgen::KeyPair) -> SocketAddr {
    let key = rustls::pki_types::PrivateKeyDer::try_from(key.serialize_der()).unwrap();
    #[expect(deprecated, reason = "so is its replacement, with ring")]
    let config = Arc::new(
        rustls::ServerConfig::builder()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], key)
            .unwrap(),
    );
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let mut tls = rustls::StreamOwned::new(rustls::ServerConnection::new(config.clone()).unwrap(), stream);
            if std::io::Read::read(&mut tls, &mut [0; 4096]).is_ok() {
                respond(&mut tls, 200, "ok");
            }
        }
    });
    address
}

#[test]
fn https_trusts_only_what_it_is_told_to() {
    let dir = tempfile::tempdir().unwrap();
    let authority = |name: &str, last_year: i32| {
        let (mut params, key) =
            (rcgen::CertificateParams::new([name.into()]).unwrap(), rcgen::KeyPair::generate().unwrap());
        (params.is_ca, params.not_after) =
            (rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained), rcgen::date_time_ymd(last_year, 1, 1));
        let certificate = params.self_signed(&key).unwrap();
        std::fs::write(dir.path().join(name), certificate.pem()).unwrap();
        let url = format!("https://{}/", https_server(&certificate, &key));
        (url, format!("ca_file = '{}'", dir.path().join(name).display()), rcgen::Issuer::new(params, key))
    };
    let ((self_signed, trust, issuer), (_, trust_another, _), (expired, trust_expired, _)) =
        (authority("ca.test", 4000), authority("other.test", 4000), authority("old.test", 2001));
    let key = rcgen::KeyPair::generate().unwrap();
    let mut leaf = rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap();
    leaf.distinguished_name.push(rcgen::DnType::CommonName, "leaf");
    let signed = format!("https://{}/", https_server(&leaf.signed_by(&key, &issuer).unwrap(), &key));
    assert_reasons(&[
        (signed.clone(), &trust, "ok"),
        (signed.clone(), &format!("{trust}\nhost = 'wrong.test'"), "tls-failed"),
        (signed.clone(), &trust_another, "tls-failed"),
        (signed, "verify = false", "ok"),
        (self_signed.clone(), &format!("{trust}\nhost = 'ca.test'"), "ok"),
        (self_signed.clone(), &trust, "tls-failed"),
        (self_signed, &format!("{trust_another}\nhost = 'ca.test'"), "tls-failed"),
        (expired, &format!("{trust_expired}\nhost = 'old.test'"), "tls-failed"),
    ]);
}

#[test]
fn a_check_sends_its_headers_and_shows_them_nowhere() {
    let picky = server(|request, stream| {
        let wanted = ["x-api-key: hunter2\r\n", "x_version: 2\r\n", "user-agent: mine\r\n", "host: shop.example\r\n"];
        respond(stream, if wanted.iter().all(|header| request.contains(header)) { 200 } else { 401 }, "");
    });
    let headers = "headers = { X-Api-Key = 'hunter2', X_Version = 2, User-Agent = 'mine', Host = 'shop.example' }";
    let daemon =
        Daemon::ready(&format!("log_level = 'debug'\n{}", http_check("api", &format!("http://{picky}/"), headers)));
    let shown = [daemon.status().to_string(), daemon.json("validate").to_string(), daemon.log()].concat();
    assert!(daemon.check("api")["state"] == "pass" && !shown.contains("hunter2"), "{shown}");
}
