//! The files of `systemd/`, as installers write them.

pub const CONFIG_PATH: &str = "/etc/nodegate/nodegate.toml";

/// The drop-ins for logind and networkd, and the service's user, by path.
pub fn support() -> [(&'static str, String); 3] {
    [
        ("/etc/sysusers.d/nodegate.conf", include_str!("../../systemd/nodegate.sysusers")),
        ("/etc/systemd/logind.conf.d/50-nodegate.conf", include_str!("../../systemd/nodegate-logind.conf")),
        ("/etc/systemd/network/10-nodegate.network", include_str!("../../systemd/10-nodegate.network")),
    ]
    .map(|(path, text)| (path, without_comments(text)))
}

/// The units by name, for a binary at `program`.
pub fn units(program: &str) -> [(&'static str, String); 3] {
    [
        ("nodegate.service", include_str!("../../systemd/nodegate.service")),
        ("nodegate-inhibit.socket", include_str!("../../systemd/nodegate-inhibit.socket")),
        ("nodegate-inhibit@.service", include_str!("../../systemd/nodegate-inhibit@.service")),
    ]
    .map(|(name, text)| {
        // Only the packages carry the man page.
        let text = without_comments(text).replace("Documentation=man:nodegate(1)\n", "");
        let commands = ["ExecStart", "ExecReload"].iter();
        (name, commands.fold(text, |text, key| text.replace(&format!("{key}=nodegate "), &format!("{key}={program} "))))
    })
}

/// User data is small, so comments and blank lines stay behind.
pub fn without_comments(text: &str) -> String {
    text.split_inclusive('\n').filter(|line| !line.trim_start().starts_with('#') && *line != "\n").collect()
}

/// Replaces each `@NAME@` of the template. It takes one pass, so that nothing in a value is taken for a placeholder.
pub fn fill(template: &str, values: &[(&str, &str)]) -> String {
    let parts = template.split('@').enumerate();
    parts
        .map(|(index, part)| values.iter().find(|(name, _)| index % 2 == 1 && *name == part).map_or(part, |it| it.1))
        .collect()
}
