//! `nodegate generate`, read back by real parsers.

use crate::common::{Ran, Shell, cache, need, programs, quote, source};
use crate::{Here, NODEGATE};
use base64::prelude::{BASE64_STANDARD, Engine};
use nodegate::config::Config;
use serde_json::{Value, json};
use std::fs;
use std::process::Command;

const URL: &str = "https://example.com/nodegate";
/// Means something to a shell, to YAML, to curl and to our own template.
const AWKWARD_URL: &str = "https://example.com/a'b$(false);[1-2]*!@CONFIG@@FILES@?c=$HOME&d=\\:%20#e";
const FORMATS: [&str; 3] = ["cloud-init", "butane", "ignition"];

fn run(arguments: &[&str]) -> Ran {
    Ran::of(Command::new(NODEGATE).arg("generate").args(arguments))
}

fn generate(format: &str, url: &str, more: &[&str]) -> String {
    let ran = run(&[&[format, "--url", url, "--sha256", &"ab".repeat(32)], more].concat());
    assert!(ran.ok(), "{ran:?}");
    ran.stdout
}

pub fn presets() -> Vec<String> {
    let names = fs::read_dir(source("config/presets")).unwrap();
    names.map(|entry| entry.unwrap().path().file_stem().unwrap().to_str().unwrap().to_owned()).collect()
}

/// An Ignition config with its embedded files decoded, which is how Butane writes them.
fn with_inline_files(ignition: &str) -> Value {
    let mut config: Value = serde_json::from_str(ignition).unwrap();
    for file in config["storage"]["files"].as_array_mut().unwrap() {
        if let Some(encoded) = file["contents"]["source"].as_str().unwrap().strip_prefix("data:;base64,") {
            file["contents"] = json!({"inline": String::from_utf8(BASE64_STANDARD.decode(encoded).unwrap()).unwrap()});
        }
    }
    config
}

/// The nodegate.toml that a machine gets.
pub fn config(arguments: &[&str]) -> String {
    let ignition = with_inline_files(&generate("ignition", URL, arguments));
    let mut files = ignition["storage"]["files"].as_array().unwrap().iter();
    let file = files.find(|file| file["path"] == "/etc/nodegate/nodegate.toml").unwrap();
    file["contents"]["inline"].as_str().unwrap().to_owned()
}

#[test]
fn the_examples_are_what_generate_prints() {
    let fresh = tempfile::tempdir().unwrap();
    let fresh = quote(fresh.path());
    let ran = Here.try_sh(&format!("cloud-init/update {fresh}; diff -u -x update -x README.md cloud-init {fresh}"));
    assert!(ran.ok(), "run cloud-init/update\n{}{}", ran.stdout, ran.stderr);
}

#[test]
fn every_preset_fits_in_6_kb_with_a_long_signed_url() {
    let url = format!("{URL}?signature={}", "a".repeat(700));
    for preset in presets() {
        for format in FORMATS {
            assert!(generate(format, &url, &["--preset", &preset]).len() <= 6000);
        }
    }
}

#[test]
fn ports_replace_the_presets_and_leave_the_rest() {
    let typhoon = config(&["--preset", "typhoon", "--port", "8443", "--port", "8080", "--port", "8080"]);
    let parsed = Config::from_text(&typhoon, "typhoon").unwrap();
    assert_eq!(parsed.ports.iter().map(|spec| spec.port).collect::<Vec<_>>(), [8080, 8443]);
    assert_eq!(parsed.listen.port(), 10254);
    assert!(config(&["--port", "Shop/web:https,10.0.0.5:80"]).contains(r#"ports = ["10.0.0.5:80", "shop/web:https"]"#));
    assert!(config(&["--port", "80"]).contains("\nports = [80]\n"));
}

/// Writes a config file and its drop-ins, and returns the file's path.
pub fn write_config(dir: &tempfile::TempDir, texts: &[&str]) -> String {
    let main = dir.path().join("nodegate.toml");
    fs::create_dir_all(dir.path().join("conf.d")).unwrap();
    fs::write(&main, texts[0]).unwrap();
    for (index, text) in texts.iter().enumerate().skip(1) {
        fs::write(dir.path().join(format!("conf.d/{index}.toml")), text).unwrap();
    }
    main.to_str().unwrap().into()
}

#[test]
fn config_files_lie_over_the_preset_as_drop_ins_would_and_their_text_stays_text() {
    let preset = fs::read_to_string(source("config/presets/control-plane.toml")).unwrap();
    let main = "LB-Fall = 6\nports = [1]\n[[tcp_listener]]\nlisten = '[::]:10273'\n[Checks.ETCD]\nrole = 'warn'\nheaders = {X-Who = 'a', X-Kept = 'b'}\n";
    let drop_in = "lb_fall = 7\nchecks.etcd.headers.x-who = 'c'\n[checks.'port/80']\npath = '/'\nbody = \"\"\"\nEND\n--nodegate\n@URL@ $(x) \u{e9}\\\\\"\"\"\n";
    let (ours, layered) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let file = write_config(&ours, &[main, drop_in]);
    let arguments = ["--preset", "control-plane", "--config", &file, "--port", "80"];

    let text = config(&arguments);
    let expected = Config::load(Some(write_config(&layered, &[&preset, main, drop_in, "ports = [80]"]).as_ref()));
    let merged = Config::load(Some(write_config(&layered, &[&text, "", "", ""]).as_ref())).unwrap();
    let expected = expected.unwrap();
    assert_eq!((merged.lb_fall, &merged.ports, &merged.checks), (7, &expected.ports, &expected.checks));
    assert_eq!(merged.tcp_listeners, expected.tcp_listeners);

    let script = generate("cloud-init", URL, &arguments);
    assert!(script.is_ascii() && script.contains(&format!("<<'END'\n{text}END\n")), "{script}");
    assert!(!text.lines().any(|line| line == "END"), "{text}");
}

#[test]
fn a_mistake_in_the_config_is_refused_with_its_place() {
    let dir = tempfile::tempdir().unwrap();
    for (text, complaint) in [("\nprots = [1]", "1.toml:2"), ("ports = [", "1.toml:1"), ("state_dir = 'a'", "absolute")]
    {
        let ran = run(&["butane", "--url", URL, "--binary", "/bin/sh", "--config", &write_config(&dir, &["", text])]);
        assert!(!ran.ok() && ran.stdout.is_empty() && ran.stderr.contains(complaint), "{text}: {ran:?}");
    }
}

#[test]
fn json_is_refused_for_a_format_that_is_not_json() {
    for format in FORMATS {
        let ran = run(&[format, "--url", URL, "--binary", "/bin/sh", "--json"]);
        assert_eq!((ran.ok(), ran.stderr.contains("--json")), (format == "ignition", format != "ignition"), "{ran:?}");
        ran.json();
    }
}

#[test]
fn binary_works_out_the_checksum() {
    let ran = run(&["ignition", "--url", URL, "--binary", "/bin/sh"]);
    assert!(ran.stdout.contains(&format!("\"sha256-{}\"", &Here.sh("sha256sum /bin/sh")[..64])), "{ran:?}");
}

#[test]
fn bad_arguments_are_named_and_nothing_is_printed() {
    let (sum, long) = ("ab".repeat(32), format!("{URL}?{}", "a".repeat(12_000)));
    for (arguments, complaint) in [
        (vec!["--url", URL], "--sha256"),
        (vec!["--url", URL, "--sha256", "abc"], "64 hex digits"),
        (vec!["--url", URL, "--sha256", &sum, "--binary", "/bin/sh"], "cannot be used with"),
        (vec!["--url", URL, "--binary", "/missing"], "/missing"),
        (vec!["--url", URL, "--binary", "/dev/zero"], "not a Linux executable"),
        (vec!["--url", "ftp://example.com/a", "--sha256", &sum], "https://"),
        (vec!["--url", &long, "--sha256", &sum], "shorter --url"),
        (vec!["--url", URL, "--sha256", &sum, "--port", "0"], "--port"),
        (vec!["--url", URL, "--sha256", &sum, "--port", "10254", "--preset", "typhoon"], "nodegate's own"),
        (vec!["--url", URL, "--sha256", &sum, "--preset", "typhon"], "typhoon"),
        (vec!["--url", URL, "--sha256", &sum, "--config", "/missing.toml"], "/missing.toml"),
    ] {
        let ran = run(&[&["cloud-init"], &arguments[..]].concat());
        assert!(!ran.ok() && ran.stdout.is_empty() && ran.stderr.contains(complaint), "{arguments:?}: {ran:?}");
    }
}

#[test]
fn a_url_stays_text_in_the_script() {
    let script = generate("cloud-init", AWKWARD_URL, &[]);
    let assignment = script.lines().find(|line| line.starts_with("url=")).unwrap();
    assert_eq!(Here.sh(&format!("{assignment}\nprintf %s \"$url\"")), AWKWARD_URL);
}

#[test]
fn the_script_passes_shellcheck() {
    let Some(()) = programs(&["shellcheck"]) else { return };
    Here.sh(&format!("printf %s {} | shellcheck -", quote(generate("cloud-init", URL, &[]))));
}

#[test]
fn butane_says_what_ignition_says() {
    let python = "/usr/bin/python3 -c 'import json, sys, yaml; json.dump(yaml.safe_load(sys.stdin), sys.stdout)'";
    let Some(()) = need(Here.try_sh(&format!("echo | {python}")).ok(), "python3-yaml") else { return };
    for preset in presets() {
        let [butane, ignition] = ["butane", "ignition"].map(|it| generate(it, AWKWARD_URL, &["--preset", &preset]));
        let butane: Value =
            serde_json::from_str(&Here.sh(&format!("printf %s {} | {python}", quote(&butane)))).unwrap();
        let Value::Object(ignition) = with_inline_files(&ignition) else { panic!("{ignition}") };
        let (storage, systemd) = (&ignition["storage"], &ignition["systemd"]);
        assert_eq!(butane, json!({"variant": "flatcar", "version": "1.0.0", "storage": storage, "systemd": systemd}));
        assert_eq!(storage["files"][0]["contents"]["source"], AWKWARD_URL);
    }
}

#[test]
fn ignition_finds_nothing_to_warn_of() {
    let validate = cache().join("ignition/usr/bin/ignition-validate");
    let Some(()) = need(validate.exists(), "Ignition, which tests/run installs") else { return };
    for preset in presets() {
        let config = generate("ignition", AWKWARD_URL, &["--preset", &preset]);
        assert!(config.contains("\"version\": \"3.3.0\"") && !config.contains("/usr"), "{config}");
        assert_eq!(Here.sh(&format!("printf %s {} | {} - 2>&1", quote(&config), validate.display())), "");
    }
}
