use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::health::Role;

const CLEAN: &str = r#"listen = "[::]:10254"
ports = [80, "10.0.0.5:443"]
drain_timeout = "90s"
[checks.api]
kind = "http"
url = "https://localhost:6443/readyz"
verify = false
status = [401]
role = "boot"
"#;

fn parse(text: &str) -> Config {
    Config::from_text(text, "x.toml").unwrap()
}

fn error(text: &str) -> String {
    format!("{:#}", Config::from_text(text, "x.toml").unwrap_err())
}

#[test]
fn a_file_means_the_same_however_it_was_saved_or_typed() {
    let variants = [
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace("90s", "1 min 30 S"),
        CLEAN.replace("drain_timeout", "Drain-Timeout").replace("checks.api", "Checks.API"),
        CLEAN
            .replace("\"http\"", "\"HTTP\"")
            .replace("boot", " Boot")
            .replace("https://localhost", "HTTPS://LocalHost"),
        CLEAN.replace("[401]", "401").replace("false", "\"False\""),
        CLEAN.replace("\"[::]:10254\"", "10254").replace("[80,", "[\"80\", 80,"),
    ];
    for variant in variants {
        assert_eq!(parse(&variant), parse(CLEAN), "{variant}");
    }
}

#[test]
fn errors_name_the_file_the_line_and_the_cure() {
    for (text, expected) in [
        ("\nprots = [80]", "x.toml:2: unknown key `prots`; did you mean `ports`?"),
        ("[checks.a]\nkind = 'tcp'\nadress = ''", "x.toml:3: unknown key `adress`; did you mean `address`?"),
        ("[[tcp_listener]]\nlisten = 1\npth = '/'", "x.toml:3: unknown key `pth`; did you mean `path`?"),
        ("[checks.kublet]", "x.toml:1: checks.kublet: needs a `kind`"),
        (
            "[checks.ingress]\nrole = 'gaet'",
            "x.toml:2: checks.ingress.role: \"gaet\" is not one of gate, boot, warn, off",
        ),
        ("[checks.ingress]\n\ncommand = ['a']", "x.toml:3: checks.ingress: `command` does not apply here"),
        ("drain_timeout = 5", "x.toml:1: drain_timeout: \"5\" is not a duration"),
        ("ports = [\n70000]", "x.toml:2: ports: \"70000\" is not a port from 1 to 65535"),
        ("ports\u{a0}= [80]", "(the line has the character U+00A0)"),
        ("ports = [10270]", "x.toml:1: port 10270 is nodegate's own `listen`"),
        ("listen = 10271", "x.toml:1: `metrics_listen` and `listen` both use port 10271"),
        ("ports = [1]\nPorts = [2]", "`ports` is set twice"),
        ("aliases = ['/livez']", "x.toml:1: the alias \"/livez\" already has a meaning"),
        (
            "[[tcp_listener]]\nlisten = 1\npath = '/helthz'",
            "does not serve the path \"/helthz\"; did you mean `/healthz`?",
        ),
        ("[checks.'port/80']\npath = '/'", "this port is not in `ports`"),
        ("[checks.a]\nkind = 'http'\nurl = 'localhost/x'", "x.toml:3: checks.a: `url` must look like"),
        (
            "[checks.a]\nkind = 'http'\nurl = 'http://a'\nhost = \"a\\r\\nX: 1\"",
            "x.toml:4: checks.a: `host` must be a host name",
        ),
        ("[checks.\"a\\n[+]b\"]\nkind = 'tcp'\naddress = 'a:1'", "checks.a\\n[+]b: a name is up to 63 letters"),
        (
            "log_level = 'dbug'",
            "x.toml:1: log_level: \"dbug\" is not one of error, warn, info, debug; did you mean `debug`?",
        ),
        ("[checks.kubelet]\nheaders.a = 'b'", "x.toml:2: checks.kubelet: `headers` does not apply here"),
        (
            "[checks.ingress]\nurl = 'http://a'\nheaders.'a b' = 1",
            "x.toml:3: checks.ingress: `headers`: \"a b\" is not",
        ),
        ("[checks.ingress]\nurl = 'http://a'\nheaders.Connection = 'x'", "cannot set connection"),
        ("[checks.ingress]\nurl = 'http://a'\nhost = 'a'\nheaders.Host = 'b'", "sets host, and so does `host`"),
        ("[checks.lb]\nrole = 'gate'", "can only be warn or off"),
        (
            "[checks.ingress]\nurl = 'http://a'\nports = [80]",
            "x.toml:3: unknown key `ports`; it belongs at the top of the file",
        ),
    ] {
        assert!(error(text).contains(expected), "{text:?} gave {:?}", error(text));
    }
}

#[test]
fn a_suggestion_is_made_only_when_it_is_close() {
    for far in ["verbosity", "log_file", "debug", "x", "namespace", "lb", "alias_of_x"] {
        assert_eq!(error(&format!("{far} = 1")), format!("x.toml:1: unknown key `{far}`"));
    }
    for (typo, key) in
        [("port", "ports"), ("loglevel", "log_level"), ("metrics", "metrics_listen"), ("lsiten", "listen")]
    {
        assert!(error(&format!("{typo} = 1")).ends_with(&format!("did you mean `{key}`?")), "{typo}");
    }
}

#[test]
fn ports_name_services_and_each_gets_a_check() {
    let config = parse(
        "ports = [80, 'Shop/Web:https', 'shop/web:https', 'a/b', 'a/c:80']\n[checks.'port/shop/web:https']\npath = '/'",
    );
    assert_eq!((config.ports.len(), config.services.join(" ").as_str()), (1, "a/b a/c:80 shop/web:https"));
    assert!(["port/80", "port/a/b", "port/a/c:80"].iter().all(|name| config.checks.contains_key(*name)));
    let Probe::Port { exchange: Some(target) } = &config.checks["port/shop/web:https"].probe else { panic!() };
    assert_eq!(target.tls, Some(Trust::Anybody));
    for bad in
        ["80/tcp", "a/", "/b", "a/b:", "a/b:0", "a/b:080", "a/b:70000", "a/b/c", "a/b c", "10.0.0.0/8", "a/b:c:d"]
    {
        assert!(error(&format!("ports = '{bad}'")).contains("NAMESPACE/NAME:https"), "{bad}");
    }
}

#[test]
fn dns_names_are_checked_before_they_are_sent() {
    for good in ["localhost", "a.example.", "_http._tcp.web.default.svc.cluster.local"] {
        assert!(checks::is_dns_name(good), "{good}");
    }
    for bad in ["", ".", "a..b", "a b", "http://a/", &"a".repeat(64), &"a.".repeat(200)] {
        assert!(!checks::is_dns_name(bad), "{bad}");
    }
}

#[test]
fn a_password_is_shown_nowhere() {
    let check = "[checks.a]\nkind = 'http'\nurl = 'http://bob:hunter2@a:81/x?token=hunter2'";
    let Probe::Http(target) = &parse(check).checks["a"].probe else { panic!() };
    assert_eq!(target.to_string(), "http://a:81/x");
    assert_eq!(target.headers["authorization"], "Basic Ym9iOmh1bnRlcjI=");
    let headers = ["'X-Key: hunter2'", "['hunter2']", "{ a = \"hunter2\\r\\nb: c\" }", "{ Authorization = 'hunter2' }"];
    for broken in headers.map(|headers| format!("{check}\nheaders = {headers}")) {
        assert!(error(&broken).contains("headers") && !error(&broken).contains("hunter2"), "{}", error(&broken));
    }
    for broken in [check.replace(":81", ":x"), check.replace("http://", "ftp://"), check.replace("2'", "2")] {
        assert!(!error(&broken).contains("hunter2"), "{}", error(&broken));
    }
}

#[test]
fn drop_ins_override_key_by_key_in_order_of_name() {
    let dir = tempfile::tempdir().unwrap();
    let main = dir.path().join("nodegate.toml");
    fs::write(&main, format!("{CLEAN}[[tcp_listener]]\nlisten = 1")).unwrap();
    fs::create_dir(dir.path().join("conf.d")).unwrap();
    for (name, text) in [
        ("20.toml", "ports = [8080]\n[checks.api]\nrole = 'warn'\n[checks.ingress]\nrole = 'off'"),
        ("10.toml", "ports = [1234]\nstate_dir = 'state'\n[[tcp_listener]]\nlisten = 2"),
        ("30.toml.bak", "junk"),
        (".#10.toml", "junk"),
    ] {
        fs::write(dir.path().join("conf.d").join(name), text).unwrap();
    }
    let config = Config::load(Some(&main)).unwrap();
    assert_eq!(config.ports, [PortSpec { port: 8080, address: None }]);
    assert_eq!(
        (config.checks["api"].policy.role, &config.checks["api"].probe),
        (Role::Warn, &parse(CLEAN).checks["api"].probe)
    );
    assert_eq!((config.tcp_listeners.len(), config.checks.contains_key("ingress")), (2, false));
    assert_eq!(config.state_dir, dir.path().join("conf.d/state"));

    std::os::unix::fs::symlink("nowhere", dir.path().join("conf.d/40.toml")).unwrap();
    assert!(format!("{:#}", Config::load(Some(&main)).unwrap_err()).contains("40.toml: No such file"));
}

#[test]
fn too_much_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("big"), "#".repeat(2 << 20)).unwrap();
    assert!(Config::load(Some(&dir.path().join("big"))).unwrap_err().to_string().contains("larger than 1 MiB"));
    assert!(error(&format!("ports = {}", "[".repeat(100_000))).starts_with("x.toml:1"));
    assert!(error(&format!("[{}a]", "a.".repeat(100_000))).starts_with("x.toml:1"));
}

#[test]
fn the_limit_on_checks_is_exact_and_applies_before_the_next_file_is_read() {
    let checks = |numbers: std::ops::Range<u32>| -> String {
        numbers.map(|n| format!("[checks.c{n}]\nkind = 'tcp'\naddress = 'a:1'\n")).collect()
    };
    let full = parse(&format!("ports = [80]\n[checks.dns]\nfall = 3\n[checks.'port/80']\n{}", checks(0..2000)));
    assert_eq!(full.checks.values().filter(|check| !check.probe.is_built_in()).count(), 2000);
    assert_eq!(error(&checks(0..2001)), "x.toml: more than 2000 checks");

    let dir = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(dir.path().join(name), text).unwrap();
    let refusal = || Config::load(Some(&dir.path().join("main.toml"))).unwrap_err().to_string();
    fs::create_dir(dir.path().join("conf.d")).unwrap();
    write("main.toml", &checks(0..1500));
    write("conf.d/a.toml", &checks(1500..2001));
    write("conf.d/b.toml", "never parsed");
    assert!(refusal().ends_with("a.toml: more than 2000 checks"), "{}", refusal());
    (0..9).for_each(|n| write(&format!("conf.d/{n}.toml"), &"#".repeat(1 << 20)));
    assert!(refusal().ends_with("7.toml: the files together are larger than 8 MiB"), "{}", refusal());
}

#[test]
fn the_annotated_file_shows_the_real_defaults_and_valid_examples() {
    let annotated = include_str!("../../config/nodegate.toml");
    let uncomment = |text: &str| {
        text.lines()
            .filter_map(|line| line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')))
            .collect::<Vec<_>>()
            .join("\n")
    };
    let defaults = Config {
        state_dir: "/var/lib/nodegate".into(),
        control_socket: "/run/nodegate/control.sock".into(),
        ..parse(annotated)
    };
    assert_eq!(parse(&uncomment(annotated.split("# Examples").next().unwrap())), defaults);
    assert!(parse(&uncomment(annotated)).checks.contains_key("etcd"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 512, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_file_gives_a_config_or_an_error_that_names_it(at in 0..CLEAN.len(), cut in 0..8_usize, noise in "[ -~\né]{0,4}") {
        let text = format!("{}{noise}{}", &CLEAN[..at], &CLEAN[CLEAN.len().min(at + cut)..]);
        if let Err(error) = Config::from_text(&text, "x.toml") {
            prop_assert!(error.to_string().starts_with("x.toml:"), "{error}");
        }
    }
}
