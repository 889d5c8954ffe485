//! Reads the config, and keeps a copy of the last one that the daemon ran on.
//!
//! A reload survives a bad file because the old config is still in memory. The copy lets a restart survive it too.

use std::io::{self, BufReader};
use std::path::{self, Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::fragment::Fragment;
use super::values::{List, TrafficPort};
use super::{Config, DEFAULT_FILE, files, paths};

const LAST_GOOD: &str = "last-good-config.json";

/// What the command line says about the config.
#[derive(Clone, Default)]
pub struct Loader {
    /// The main file, if it is not the default one.
    pub file: Option<PathBuf>,
    /// If there are any, they replace `ports`.
    pub ports: Vec<TrafficPort>,
}

/// The text of each file of a config, in the order of reading.
#[derive(Serialize, Deserialize)]
pub struct Sources {
    /// A copy must not stand in for another config that uses the same state directory.
    main: PathBuf,
    files: Vec<(PathBuf, String)>,
}

impl Loader {
    fn main_file(&self) -> io::Result<PathBuf> {
        path::absolute(self.file.as_deref().unwrap_or(Path::new(DEFAULT_FILE)))
    }

    pub fn load(&self) -> Result<(Config, Sources)> {
        let (files, mut merged) = (files::list(self.file.as_deref())?, Fragment::default());
        let (mut texts, mut bytes) = (Vec::new(), 0);
        for path in &files {
            let text = files::read(path)?;
            bytes += text.len();
            ensure!(bytes <= files::MAX_TOTAL_BYTES, "{}: the files together are larger than 8 MiB", path.display());
            merged.absorb(&text, path)?;
            texts.push((path::absolute(path)?, text));
        }
        Ok((self.finish(merged, files)?, Sources { main: self.main_file()?, files: texts }))
    }

    /// The bad file may be one that moves `state_dir`, so this looks in each directory that any file names.
    pub fn last_good(&self) -> Option<Config> {
        let named = files::salvage_paths(self.file.as_deref(), "state_dir").unwrap_or_default();
        named.into_iter().chain([paths::defaults().0]).find_map(|dir| {
            paths::check_owner(&dir).ok()?;
            let copy: Sources =
                serde_json::from_reader(BufReader::new(files::open(&dir.join(LAST_GOOD)).ok()?)).ok()?;
            let mut merged = Some(Fragment::default()).filter(|_| self.main_file().is_ok_and(|it| it == copy.main))?;
            copy.files.iter().try_for_each(|(path, text)| merged.absorb(text, path)).ok()?;
            self.finish(merged, copy.files.into_iter().map(|(path, _)| path).collect()).ok()
        })
    }

    fn finish(&self, mut merged: Fragment, files: Vec<PathBuf>) -> Result<Config> {
        if !self.ports.is_empty() {
            merged.ports = Some(List(self.ports.clone()));
            merged.origins.insert("ports".into(), "--port".into());
        }
        Config::validate(merged, files)
    }
}

impl Sources {
    pub fn save_as_last_good(&self, state_dir: &Path) -> io::Result<()> {
        let (path, bytes) = (state_dir.join(LAST_GOOD), serde_json::to_vec(self)?);
        if std::fs::read(&path).is_ok_and(|saved| saved == bytes) {
            return Ok(());
        }
        paths::prepare_dir(state_dir)?;
        paths::replace_file(&path, &bytes)
    }
}
