//! Which files make up the configuration.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const MAX_BYTES: u64 = 1 << 20;
const MAX_DROP_INS: usize = 1000;

/// The main file, then its drop-ins in order of name. Only the default file may be missing.
pub fn list(given: Option<&Path>) -> Result<Vec<PathBuf>> {
    let main = given.unwrap_or(Path::new(super::DEFAULT_FILE));
    let missing = fs::symlink_metadata(main).is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let mut files = if missing && given.is_none() { Vec::new() } else { vec![main.to_path_buf()] };

    let directory = main.with_file_name("conf.d");
    let mut drop_ins = match fs::read_dir(&directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()),
    }
    .with_context(|| format!("cannot read {}", directory.display()))?;
    // Editors keep their locks and backups under names that start with a dot.
    drop_ins.retain(|path| {
        let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        !hidden && path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
    });
    ensure!(drop_ins.len() <= MAX_DROP_INS, "{} holds more than {MAX_DROP_INS} files", directory.display());
    drop_ins.sort();
    files.extend(drop_ins);
    Ok(files)
}

pub fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut text))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(text.len() as u64 <= MAX_BYTES, "{} is larger than 1 MiB", path.display());
    Ok(text)
}
