//! The reference pages say what the code does. `UPDATE_DOCS=1 cargo test` rewrites the generated part.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use nodegate::config::Config;
use nodegate::health::catalogue::GROUPS;

use crate::common::source;
use crate::rig::Daemon;

fn page(name: &str) -> String {
    fs::read_to_string(source(name)).unwrap()
}

fn pages() -> Vec<PathBuf> {
    fs::read_dir(source("docs")).unwrap().map(|entry| entry.unwrap().path()).chain([source("README.md")]).collect()
}

/// The code in the first cell of each table row.
fn listed(text: &str) -> BTreeSet<&str> {
    let cells = text.lines().filter_map(|line| line.strip_prefix("| `")?.split(" | ").next());
    cells.flat_map(|cell| cell.split('`').step_by(2)).filter(|code| !code.is_empty()).collect()
}

#[test]
fn every_reason_code_has_its_entry() {
    const HEADING: &str = "## Reason codes\n";
    let mut tables = String::new();
    for (title, reasons) in GROUPS {
        tables += &format!("\n### {title}\n\n| Code | Meaning | What to try |\n|---|---|---|\n");
        for reason in *reasons {
            tables += &format!(
                "| `{reason}` | {} | {} |\n",
                reason.meaning.replace('|', "\\|"),
                reason.advice.replace('|', "\\|")
            );
        }
    }
    let text = page("docs/troubleshooting.md");
    let (written, generated) = text.split_once(HEADING).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(source("docs/troubleshooting.md"), format!("{written}{HEADING}{tables}")).unwrap();
    } else {
        assert!(generated == tables, "the reason codes have changed: run UPDATE_DOCS=1 cargo test --test daemon");
    }
}

#[test]
fn the_metrics_page_lists_exactly_what_is_exported() {
    let daemon = Daemon::ready(&format!("ports = ['{}']", crate::rig::server(|_, _| ())));
    let exported = daemon.set_app(500).becomes(503).metrics().body;
    let exported: BTreeSet<&str> =
        exported.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    let text = page("docs/metrics.md");
    assert_eq!(listed(&text), exported);
}

#[test]
fn the_config_page_lists_every_key_and_built_in_check() {
    let (text, defaults) = (page("docs/configuration.md"), Config::from_text("", "").unwrap());
    let listed = listed(&text);
    let missing = Vec::from_iter(nodegate::config::keys().filter(|key| !listed.contains(key)));
    assert!(missing.is_empty(), "{missing:?}");
    for (name, check) in &defaults.checks {
        let row =
            format!("| `{name}` | {} | {} s | {} |", check.policy.role, check.interval.as_secs(), check.policy.fall);
        assert!(text.contains(&row), "{row}");
    }
}

#[test]
fn every_config_example_is_valid_and_every_link_leads_somewhere() {
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        for example in text.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap()) {
            Config::from_text(example, &page.display().to_string()).unwrap();
        }
        for link in text
            .split("](")
            .skip(1)
            .map(|rest| rest.split([')', '#']).next().unwrap())
            .filter(|link| !link.contains("://"))
        {
            assert!(page.with_file_name("").join(link).exists(), "{} links to {link}", page.display());
        }
    }
}
