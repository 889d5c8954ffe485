//! The state file on disk. Everything here blocks.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::Deserialize;

use super::state::VERSION;
use super::{Identity, State};
use crate::config::{create_file, prepare_dir, replace_file};
use crate::health::Observation;
use crate::health::catalogue::node::STATE_SET_ASIDE;

const FILE: &str = "state.json";
/// An empty file whose time stamp dates a crash, so that the state itself need not be rewritten for that.
const ALIVE: &str = "alive";
const MAX_BYTES: u64 = 8 << 20;

pub struct Store {
    dir: PathBuf,
    /// The file that is there could not be used, and must be moved before anything is written.
    to_set_aside: Option<PathBuf>,
}

/// Why a file cannot be used: a word for its new name, and the evidence.
type Unusable = (&'static str, String);

pub(super) fn parse(bytes: &[u8], identity: &Identity) -> Result<State, Unusable> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let corrupt = |error: serde_json::Error| ("corrupt", format!("is corrupt ({error})"));
    let version = serde_json::from_slice::<Versioned>(bytes).map_err(corrupt)?.version;
    if version != VERSION {
        return Err(("newer", format!("has format {version}, and this nodegate reads format {VERSION}")));
    }
    let state: State = serde_json::from_slice(bytes).map_err(corrupt)?;
    if state.machine != identity.machine {
        return Err(("foreign", "comes from another machine".into()));
    }
    Ok(state)
}

fn read(dir: &Path, identity: &Identity) -> Result<Option<State>, Unusable> {
    let mut bytes = Vec::new();
    match File::open(dir.join(FILE)).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)) {
        Ok(_) => parse(&bytes, identity).map(Some),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Err(error) => Err(("unreadable", format!("cannot be read ({error})"))),
    }
}

impl Store {
    /// For a reader that must change nothing.
    pub fn peek(dir: &Path, identity: &Identity) -> anyhow::Result<Option<State>> {
        read(dir, identity).map_err(|(_, why)| anyhow::anyhow!("{} {why}", dir.join(FILE).display()))
    }

    /// Never fails: the load balancer needs an answer more than we need our history.
    pub fn open(dir: &Path, identity: &Identity) -> (Self, State, Option<Observation>) {
        let mut store = Self { dir: dir.into(), to_set_aside: None };
        let (state, problem) = match read(dir, identity) {
            Ok(state) => (state, None),
            Err((kind, why)) => {
                let name = dir.join(format!("{FILE}.{kind}-{}", Timestamp::now().as_microsecond()));
                let evidence = format!("{} {why}; it is kept as {}", dir.join(FILE).display(), name.display());
                store.to_set_aside = Some(name);
                (None, Some(Observation::warn(STATE_SET_ASIDE, evidence)))
            }
        };
        (store, state.unwrap_or_else(|| State::new(identity)), problem)
    }

    pub fn last_alive(&self) -> Option<Timestamp> {
        fs::metadata(self.dir.join(ALIVE)).and_then(|alive| alive.modified()).ok()?.try_into().ok()
    }

    pub fn mark_alive(&self) {
        let _ = create_file(&self.dir.join(ALIVE)).and_then(|alive| alive.set_modified(std::time::SystemTime::now()));
    }

    /// When this returns Ok, the state survives a power cut. Until then the old one does.
    pub fn save(&mut self, state: &State) -> Result<(), String> {
        let path = self.dir.join(FILE);
        let mut attempt = || -> io::Result<()> {
            prepare_dir(&self.dir)?;
            if let Some(name) = &self.to_set_aside {
                fs::rename(&path, name)
                    .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
                self.to_set_aside = None;
            }
            replace_file(&path, &serde_json::to_vec(state)?)
        };
        attempt().map_err(|error| format!("cannot write {}: {error}", path.display()))
    }
}
