//! The manifest that runs nodegate as a DaemonSet.

use anyhow::{Result, bail, ensure};

use super::files::fill;
use crate::config::Config;

pub fn render(image: &str, settings: &str) -> Result<String> {
    let is_reference = image.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c));
    ensure!(is_reference && !image.is_empty(), "--image must be a reference such as example.com/nodegate:0.2.0");
    let config = Config::from_text(settings, "the generated config")?;
    if let Some((name, _)) = config.checks.iter().find(|(_, check)| check.probe.unit().is_some()) {
        bail!("the check `{name}` names a systemd unit, which a pod cannot read");
    }
    let moves_directory =
        settings.lines().any(|line| line.starts_with("state_dir ") || line.starts_with("control_socket "));
    ensure!(!moves_directory, "remove `state_dir` and `control_socket`: the pod mounts their default directories");

    let has_low_port = config.bindings().any(|(_, address)| address.port() < 1024);
    let host = Some(config.listen.ip()).filter(|ip| !ip.is_unspecified()).unwrap_or([127, 0, 0, 1].into());
    Ok(fill(
        include_str!("../../packaging/kubernetes/daemonset.in"),
        &[
            ("CONFIG", &format!("    {}", settings.trim_end().replace('\n', "\n    "))),
            ("IMAGE", &format!("\"{image}\"")),
            ("HOST", &host.to_string()),
            ("PORT", &config.listen.port().to_string()),
            ("CAPABILITIES", if has_low_port { "NET_ADMIN, NET_RAW, NET_BIND_SERVICE" } else { "NET_ADMIN, NET_RAW" }),
        ],
    ))
}
