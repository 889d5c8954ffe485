//! A copy of the last config that the daemon ran on, kept in the state directory.
//!
//! A reload survives a bad file because the old config is still in memory. This lets a restart survive it too.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{DEFAULT_FILE, files, paths};

const FILE: &str = "last-good-config.json";

/// The text of each file of a config, in the order of reading.
#[derive(Debug, Serialize, Deserialize)]
pub struct Sources {
    /// Which config this is. A copy must not stand in for another config that uses the same state directory.
    main: PathBuf,
    pub(super) files: Vec<(PathBuf, String)>,
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}

impl Sources {
    pub(super) fn new(main: Option<&Path>) -> Self {
        Self { main: absolute(main.unwrap_or(Path::new(DEFAULT_FILE))), files: Vec::new() }
    }

    pub(super) fn push(&mut self, path: &Path, text: String) {
        self.files.push((absolute(path), text));
    }

    /// The bad file may be one that moves `state_dir`, so this looks in each directory that any file names.
    pub fn last_good(main: Option<&Path>) -> Option<Self> {
        let wanted = Self::new(main).main;
        let named = files::salvage_paths(main, "state_dir").unwrap_or_default();
        named.into_iter().chain([paths::defaults().0]).find_map(|dir| {
            paths::check_owner(&dir).ok()?;
            let copy: Self = serde_json::from_reader(io::BufReader::new(files::open(&dir.join(FILE)).ok()?)).ok()?;
            (copy.main == wanted).then_some(copy)
        })
    }

    pub fn save_as_last_good(&self, state_dir: &Path) -> io::Result<()> {
        let (path, bytes) = (state_dir.join(FILE), serde_json::to_vec(self)?);
        if fs::read(&path).is_ok_and(|saved| saved == bytes) {
            return Ok(());
        }
        paths::prepare_dir(state_dir)?;
        let draft = path.with_added_extension("tmp");
        let mut file = paths::create_file(&draft)?;
        file.write_all(&bytes)?;
        file.sync_all()?;
        fs::rename(&draft, &path)?;
        File::open(state_dir)?.sync_all()
    }
}
