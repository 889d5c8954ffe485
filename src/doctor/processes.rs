//! Other processes, as `/proc` shows them.

use std::fs;
use std::path::{Path, PathBuf};

use crate::boot::read_trimmed;

fn all() -> impl Iterator<Item = (u32, PathBuf)> {
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
}

/// The name and id of a process that has this socket open.
pub fn holder_of(inode: u32) -> Option<String> {
    let socket = PathBuf::from(format!("socket:[{inode}]"));
    let holds = |process: &Path| {
        fs::read_dir(process.join("fd"))
            .into_iter()
            .flatten()
            .flatten()
            .any(|fd| fs::read_link(fd.path()).is_ok_and(|to| to == socket))
    };
    let (pid, process) = all().find(|(_, process)| holds(process))?;
    Some(format!("{} (pid {pid})", read_trimmed(process.join("comm"))?))
}

/// The arguments of a running program.
pub fn arguments_of(name: &str) -> Option<Vec<String>> {
    let (_, process) =
        all().find(|(_, process)| read_trimmed(process.join("comm")).is_some_and(|comm| comm == name))?;
    Some(read_trimmed(process.join("cmdline"))?.split('\0').map(Into::into).collect())
}
