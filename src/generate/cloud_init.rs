//! User data for cloud-init.
//!
//! A script and not a cloud-config: cloud-init lets a later cloud-config's `runcmd` replace an earlier one's,
//! which would erase either the node's join step or ours. Scripts are never merged.

use super::Install;
use super::files::{self, CONFIG_PATH, File};

pub fn script(install: &Install) -> String {
    let unit = File { path: "/etc/systemd/system/nodegate.service", contents: files::unit("/usr/local/bin/nodegate") };
    let files = files::support().into_iter().chain([unit]);
    let writes: Vec<_> = files.map(|File { path, contents }| format!("put {path} <<'END'\n{contents}END")).collect();
    include_str!("install.sh")
        .replace("@SHA256@", &install.checksum.0)
        .replace("@CONFIG_PATH@", CONFIG_PATH)
        .replace("@CONFIG@\n", &install.config())
        .replace("@FILES@", &writes.join("\n"))
        // Last, so that nothing in the URL is taken for a placeholder.
        .replace("@URL@", &format!("'{}'", install.url.0.replace('\'', "'\\''")))
}

/// The only form that EKS managed node groups take.
pub fn multipart(install: &Install) -> String {
    format!(
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"nodegate\"\n\n\
         --nodegate\nContent-Type: text/x-shellscript; charset=\"us-ascii\"\n\n{}\n--nodegate--\n",
        script(install)
    )
}
