//! The live verdict, left beside the control socket for the next process of this boot.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::State;
use crate::clients::ClientTable;
use crate::health::{STALL, Track};
use crate::time::Uptime;

#[derive(Serialize, Deserialize)]
pub struct Handoff {
    pub boot: String,
    pub written_at: Uptime,
    /// The checks had no objection; a drain may still have kept the node out.
    pub healthy: bool,
    pub since: Uptime,
    pub tracks: BTreeMap<String, Track>,
    #[serde(rename = "vouched")]
    pub port_works: bool,
    pub ineligible: bool,
    pub working_ports: Vec<u16>,
    #[serde(rename = "visitors")]
    pub clients: ClientTable,
    /// State that has not reached the disk.
    pub unsaved: Option<State>,
}

pub fn path(control_socket: &Path) -> PathBuf {
    control_socket.with_added_extension("verdict")
}

impl Handoff {
    pub fn read(path: &Path, boot: &str) -> Option<Self> {
        serde_json::from_slice::<Self>(&fs::read(path).ok()?).ok().filter(|handoff| handoff.boot == boot)
    }

    pub fn is_fresh(&self, now: Uptime) -> bool {
        now.checked_sub(self.written_at).is_some_and(|age| age < STALL)
    }
}

/// Not synced: it is of no use after a power cut.
pub fn write(path: &Path, handoff: serde_json::Result<Vec<u8>>) {
    let draft = path.with_added_extension("tmp");
    let written = handoff.map_err(Into::into).and_then(|bytes| crate::config::create_file(&draft)?.write_all(&bytes));
    // An older verdict must not stand in for one that could not be written.
    if written.and_then(|()| fs::rename(&draft, path)).is_err() {
        let _ = fs::remove_file(path);
    }
}
