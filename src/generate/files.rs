//! The files of `systemd/`, as installers write them.

pub const CONFIG_PATH: &str = "/etc/nodegate/nodegate.toml";

pub struct File {
    pub path: &'static str,
    pub contents: String,
}

/// The drop-ins for logind and networkd, and the service's user.
pub fn support() -> [File; 3] {
    [
        ("/etc/sysusers.d/nodegate.conf", SYSUSERS),
        ("/etc/systemd/logind.conf.d/50-nodegate.conf", include_str!("../../systemd/nodegate-logind.conf")),
        ("/etc/systemd/network/10-nodegate.network", include_str!("../../systemd/10-nodegate.network")),
    ]
    .map(|(path, text)| File { path, contents: without_comments(text) })
}

const SYSUSERS: &str = include_str!("../../systemd/nodegate.sysusers");

/// The unit, for a binary at `program`.
pub fn unit(program: &str) -> String {
    without_comments(include_str!("../../systemd/nodegate.service"))
        .split_inclusive('\n')
        // Only the packages carry the man page.
        .filter(|line| !line.starts_with("Documentation="))
        .map(|line| line.replace("=nodegate ", &format!("={program} ")))
        .collect()
}

/// User data is small, so comments and blank lines stay behind.
pub fn without_comments(text: &str) -> String {
    text.split_inclusive('\n').filter(|line| !line.trim_start().starts_with('#') && *line != "\n").collect()
}
