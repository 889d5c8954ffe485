//! User data for cloud-init.
//!
//! A script and not a cloud-config: cloud-init lets a later cloud-config's `runcmd` replace an earlier one's,
//! which would erase either the node's join step or ours. Scripts are never merged.

use super::Install;
use super::files::{self, CONFIG_PATH};

pub fn script(install: &Install) -> String {
    let put = |path: &str, contents| format!("put {path} <<'END'\n{contents}END");
    let units =
        files::units("/usr/local/bin/nodegate").map(|(name, it)| put(&format!("/etc/systemd/system/{name}"), it));
    let support = files::support().map(|(path, contents)| put(path, contents));
    files::fill(
        include_str!("../../packaging/install.sh"),
        &[
            ("URL", &format!("'{}'", install.url.0.replace('\'', "'\\''"))),
            ("SHA256", &install.checksum.0),
            ("CONFIG_PATH", CONFIG_PATH),
            ("CONFIG", install.config.trim_end()),
            ("FILES", &[support, units].concat().join("\n")),
        ],
    )
}

/// The only form that EKS managed node groups take.
pub fn multipart(install: &Install) -> String {
    format!(
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"nodegate\"\n\n\
         --nodegate\nContent-Type: text/x-shellscript; charset=\"us-ascii\"\n\n{}\n--nodegate--\n",
        script(install)
    )
}
