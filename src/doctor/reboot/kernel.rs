//! Sysctls, modules and swap: the running kernel beside what the next boot will set.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{Finding, lines_of, risk};
use crate::boot::facts::{active_swap, loaded_modules, sysctl};
use crate::doctor::processes::arguments_of;

/// Each matters if it is 1 now; the flag is whether a fresh kernel has it at 0.
const NEEDED_ON: [(&str, bool); 3] = [
    ("net.ipv4.ip_forward", true),
    ("net.ipv6.conf.all.forwarding", true),
    ("net.bridge.bridge-nf-call-iptables", false),
];

/// The files of a `NAME.d` in the order that systemd reads them. /run is left out, as a reboot empties it.
fn drop_ins(name: &str) -> Vec<PathBuf> {
    let dirs = ["/lib", "/usr/lib", "/usr/local/lib", "/etc"].map(|root| Path::new(root).join(name));
    let entries = dirs.iter().filter_map(|dir| dir.read_dir().ok()).flatten().flatten();
    let by_name: BTreeMap<_, _> = entries.map(|entry| (entry.file_name(), entry.path())).collect();
    by_name.into_values().filter(|path| path.extension().is_some_and(|extension| extension == "conf")).collect()
}

/// The value that the last of `files` to set this sysctl gives it.
fn persisted<'a>(name: &str, files: &'a [PathBuf]) -> Option<(String, &'a Path)> {
    let aliases = if name == "net.ipv4.ip_forward" { &[name, "net.ipv4.conf.all.forwarding"][..] } else { &[name] };
    files.iter().rev().find_map(|file| {
        lines_of(file).iter().rev().find_map(|line| {
            let (key, value) = line.split_once('=')?;
            let key = key.trim().trim_start_matches('-').replace('/', ".");
            aliases.contains(&key.as_str()).then(|| (value.trim().into(), file.as_path()))
        })
    })
}

/// With `files_decide`, a setting that no file makes is taken to be lost at boot.
pub fn settings(files_decide: bool) -> Vec<Finding> {
    let mut files = drop_ins("sysctl.d");
    // systemd reads this one only through a link in sysctl.d; other init systems read it themselves.
    if !sd_notify::booted().unwrap_or(false) {
        files.push("/etc/sysctl.conf".into());
    }
    let mut found = Vec::new();
    for (name, off_by_default) in
        NEEDED_ON.into_iter().filter(|(name, _)| sysctl(name).is_some_and(|value| value == "1"))
    {
        match persisted(name, &files) {
            Some((value, file)) if value == "0" => {
                let file = file.display();
                found.push(risk(
                    format!("{name} is 1 now, but {file} sets it to 0 at boot"),
                    format!("Set `{name} = 1` in {file}."),
                ));
            }
            None if off_by_default && files_decide => found.push(risk(
                format!("{name} is 1 now, but no file sets it at boot"),
                format!("Put `{name} = 1` in /etc/sysctl.d/90-kubernetes.conf."),
            )),
            _ => {}
        }
    }
    let listed = || {
        drop_ins("modules-load.d").iter().flat_map(lines_of).any(|module| module.replace('-', "_") == "br_netfilter")
    };
    let pods_are_bridged = Path::new("/sys/class/net/cni0/bridge").exists();
    if files_decide && pods_are_bridged && loaded_modules().iter().any(|module| module == "br_netfilter") && !listed() {
        found.push(risk(
            "br_netfilter is loaded, but no file loads it at boot".into(),
            "Put `br_netfilter` in /etc/modules-load.d/kubernetes.conf.".into(),
        ));
    }
    found
}

pub fn swap() -> Vec<Finding> {
    let kubelet = arguments_of("kubelet");
    // With no kubelet in sight, swap matters only where somebody has turned it off by hand.
    if kubelet.as_deref().map_or(!active_swap().is_empty(), accepts_swap) {
        return Vec::new();
    }
    let entries =
        lines_of("/etc/fstab").into_iter().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [device, _, "swap", ref rest @ ..]
                if !rest.first().is_some_and(|options| options.split(',').any(|it| it == "noauto")) =>
            {
                Some(risk(
                    format!("/etc/fstab turns on the swap {device} at boot, and the kubelet will not start with swap"),
                    "Comment out that line in /etc/fstab, or set failSwapOn: false for the kubelet.".into(),
                ))
            }
            _ => None,
        });
    entries.collect()
}

fn accepts_swap(arguments: &[String]) -> bool {
    let flag = |name: &str| {
        let at = arguments.iter().position(|argument| argument.split('=').next() == Some(name))?;
        arguments[at].split_once('=').map(|(_, value)| value).or(arguments.get(at + 1).map(String::as_str))
    };
    // The config is YAML or JSON.
    let says_false = |line: &String| line.replace(['"', ' '], "").contains("failSwapOn:false");
    flag("--fail-swap-on").map_or_else(
        || flag("--config").is_some_and(|file| lines_of(file).iter().any(says_false)),
        |value| value == "false",
    )
}
