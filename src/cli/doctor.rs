//! `nodegate doctor`.

use std::path::Path;

use anyhow::Result;

use super::output::{BAD, FAINT, GOOD, Screen, Session, WARNING};
use crate::doctor::{self, Finding, Severity};

/// One screen's worth of a kind: hundreds of Services or checks can fail for one reason.
const MOST_OF_A_CODE: usize = 10;

pub fn run(kubeconfig: Option<&Path>, session: &Session) -> Result<bool> {
    if let Some(path) = kubeconfig {
        crate::config::open_file(path).map_err(|error| anyhow::anyhow!("cannot read {}: {error}", path.display()))?;
    }
    crate::kernel::process::raise_descriptor_limit();
    let (file, kubeconfig) = (session.config.clone(), kubeconfig.map(Path::to_path_buf));
    let findings =
        crate::daemon::block_on(async move { doctor::examine(file.as_deref(), kubeconfig.as_deref()).await })?;
    session.print(&serde_json::json!({ "findings": findings }), || render(&findings));
    Ok(findings.iter().all(|finding| finding.severity != Severity::Error))
}

fn render(findings: &[Finding]) -> Screen {
    let mut screen = Screen::default();
    if findings.iter().all(|finding| finding.severity == Severity::Info) {
        screen.line(GOOD, "No problems found.", "");
    }
    let mut left_out = 0;
    for (index, finding) in findings.iter().enumerate() {
        if findings[..index].iter().filter(|earlier| earlier.code == finding.code).nth(MOST_OF_A_CODE - 1).is_some() {
            left_out += 1;
            continue;
        }
        let (style, word) = match finding.severity {
            Severity::Error => (BAD, "error"),
            Severity::Warning => (WARNING, "warning"),
            Severity::Info => (FAINT, "info"),
        };
        if index > 0 || finding.severity == Severity::Info {
            screen.blank();
        }
        let checks = if finding.checks.is_empty() {
            String::new()
        } else {
            format!(" ({})", crate::text::some_of(&finding.checks))
        };
        screen.styled_field(style, word, &format!("{}{checks}: {}", finding.code, finding.meaning));
        screen.field("Evidence", &finding.evidence);
        finding.guess.iter().for_each(|guess| screen.field("Guess", guess));
        screen.field("Try", &finding.advice);
    }
    if left_out > 0 {
        screen.blank();
        screen.line(FAINT, &format!("{left_out} more findings have the same codes. Use --json to see them all."), "");
    }
    screen
}
