//! Ignition configs, for Flatcar and Fedora CoreOS, where `/usr` is read-only.

use super::Install;
use super::files::{self, CONFIG_PATH};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

const PROGRAM: &str = "/opt/bin/nodegate";

pub fn render(install: &Install) -> String {
    let mut config =
        sections(install, |text| json!({"source": format!("data:;base64,{}", BASE64_STANDARD.encode(text))}));
    config["ignition"] = json!({"version": "3.3.0"});
    format!("{config:#}\n")
}

/// What Ignition and Butane share. They differ in how they `embed` a file's text.
pub fn sections(install: &Install, embed: impl Fn(&str) -> Value) -> Value {
    let file = |path, mode: u32, contents| json!({"path": path, "mode": mode, "overwrite": true, "contents": contents});
    let hash = format!("sha256-{}", install.checksum.0);
    let mut entries = vec![
        file(PROGRAM, 0o755, json!({"source": install.url.0, "verification": {"hash": hash}})),
        file(CONFIG_PATH, 0o644, embed(&install.config)),
    ];
    entries.extend(files::support().map(|(path, contents)| file(path, 0o644, embed(&contents))));
    let user = files::without_comments(include_str!("../../systemd/nodegate-user.service"));
    let units = files::units(PROGRAM).into_iter().chain([("nodegate-user.service", user)]).map(|(name, contents)| {
        let mut unit = json!({"name": name, "contents": contents});
        if contents.contains("[Install]") {
            unit["enabled"] = true.into();
        }
        unit
    });
    json!({"storage": {"files": entries}, "systemd": {"units": Vec::from_iter(units)}})
}
