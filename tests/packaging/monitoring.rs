//! The scrape config, the alerts and the dashboard.

use crate::common::{Sandbox, Shell, eventually, programs, quote, source};
use crate::{Here, presets};
use serde_json::Value;
use std::collections::BTreeSet;

fn read(path: &str) -> String {
    std::fs::read_to_string(source(path)).unwrap()
}

fn alerts() -> Vec<String> {
    let rules = read("packaging/prometheus/alerts.yml");
    rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).map(String::from).collect()
}

#[test]
fn the_alerts_pass_their_unit_tests() {
    let Some(()) = programs(&["promtool"]) else { return };
    Here.sh("cd packaging/prometheus; promtool check config prometheus.yml; promtool test rules alerts.test.yml");
}

#[test]
fn each_alert_has_a_unit_test_and_links_to_its_runbook_entry() {
    let [rules, tests, runbook] =
        ["packaging/prometheus/alerts.yml", "packaging/prometheus/alerts.test.yml", "docs/monitoring.md"].map(read);
    assert!(!alerts().is_empty());
    for alert in alerts() {
        assert!(rules.contains(&format!("runbook_url: docs/monitoring.md#{}\n", alert.to_lowercase())), "{alert}");
        assert!(runbook.contains(&format!("\n### {alert}\n")), "{alert} has no runbook entry");
        assert!(tests.contains(&format!("- alertname: {alert}\n")), "{alert} never fires in a test");
    }
}

/// Waits until `query`, with Grafana's variables filled in, returns some series.
fn await_series(site: &Sandbox, query: &str) {
    let query = query.replace("$job", "nodegate").replace("$instance", ".*").replace("$__rate_interval", "1m");
    eventually(site.patience(), &query, || {
        let answer =
            site.try_sh(&format!("curl -s localhost:9090/api/v1/query --data-urlencode query={}", quote(&query)));
        let parsed: Value = serde_json::from_str(&answer.stdout).unwrap_or_default();
        assert_ne!(parsed["errorType"], "bad_data", "{query}: {parsed}");
        parsed["data"]["result"].get(0).map(drop).ok_or(answer.stdout)
    });
}

#[test]
fn every_query_returns_data_from_a_real_prometheus() {
    let Some(()) = programs(&["prometheus"]) else { return };
    let Some(site) = presets::site() else { return };
    // A node that was ready, is checked by a load balancer, and is now out and drained.
    let config = "ports = [80]\n[checks.switch]\nkind = 'http'\nurl = 'http://127.0.0.1/on'\n";
    site.sh("touch on; busybox httpd -p 80");
    site.start_nodegate(&quote(crate::NODEGATE), config);
    site.sh("ip netns add lb; ip link set gateway netns lb
         ip -n lb address add 10.80.0.1/24 dev gateway; ip -n lb link set gateway up");
    site.until("ip netns exec lb curl -fs 10.80.0.11:10270/healthz");
    site.sh(&format!("rm on; {} drain --config nodegate.toml", crate::NODEGATE));

    let shipped = quote(source("packaging/prometheus"));
    site.sh(&format!(
        "cp {shipped}/alerts.yml .; sed 's/15s/1s/' {shipped}/prometheus.yml >prometheus.yml
         echo '- targets: [10.80.0.11:10271]' >nodes.yml"
    ));
    site.spawn_script("prometheus", "prometheus --config.file prometheus.yml --storage.tsdb.path data");

    let dashboard: Value = serde_json::from_str(&read("packaging/grafana/fleet.json")).unwrap();
    for panel in dashboard["panels"].as_array().unwrap() {
        for target in panel["targets"].as_array().unwrap() {
            await_series(&site, target["expr"].as_str().unwrap());
        }
    }
    for variable in dashboard["templating"]["list"].as_array().unwrap().iter().filter(|it| it["type"] == "query") {
        let arguments = variable["query"].as_str().unwrap().strip_prefix("label_values(").unwrap();
        let (series, label) = arguments.trim_end_matches(')').rsplit_once(", ").unwrap();
        // Leaves the series that have this label.
        await_series(&site, &format!("{series} unless on ({label}) vector(1)"));
    }

    // The unit tests make up their series, so they cannot tell that a metric was renamed.
    let rules = read("packaging/prometheus/alerts.yml");
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for metric in words.filter(|word| word.starts_with("nodegate_")).collect::<BTreeSet<_>>() {
        await_series(&site, metric);
    }
}
