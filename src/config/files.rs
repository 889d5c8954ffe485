//! Which files make up the configuration.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const MAX_BYTES: u64 = 1 << 20;
pub const MAX_TOTAL_BYTES: usize = 8 << 20;
const MAX_DROP_INS: usize = 1000;

/// The main file, then its drop-ins in order of name. Only the default file may be missing.
pub fn list(given: Option<&Path>) -> Result<Vec<PathBuf>> {
    let main = given.unwrap_or(Path::new(super::DEFAULT_FILE));
    let missing = fs::symlink_metadata(main).is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let mut files = if missing && given.is_none() { Vec::new() } else { vec![main.to_path_buf()] };

    let directory = main.with_file_name("conf.d");
    let cannot_list = || format!("cannot read {}", directory.display());
    let entries = match fs::read_dir(&directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(files),
        entries => entries.with_context(cannot_list)?,
    };
    let mut drop_ins: Vec<PathBuf> = entries
        .map(|entry| entry.map(|entry| entry.path()))
        .filter(|path| path.as_deref().map_or(true, is_drop_in))
        .take(MAX_DROP_INS + 1)
        .collect::<io::Result<_>>()
        .with_context(cannot_list)?;
    ensure!(drop_ins.len() <= MAX_DROP_INS, "{} holds more than {MAX_DROP_INS} files", directory.display());
    drop_ins.sort();
    files.extend(drop_ins);
    Ok(files)
}

/// Editors keep their locks and backups under names that start with a dot.
fn is_drop_in(path: &Path) -> bool {
    let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    !hidden && path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
}

/// Opens a file that the user has named. A FIFO or a device is refused, because reading it may never end.
pub fn open(path: &Path) -> io::Result<File> {
    let from_the_shell = path == Path::new("/dev/stdin") || path.starts_with("/dev/fd");
    // A link to /dev/null masks a drop-in, as it does in systemd.
    let masked = || fs::canonicalize(path).is_ok_and(|target| target == Path::new("/dev/null"));
    if fs::metadata(path)?.is_file() || from_the_shell || masked() {
        File::open(path)
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

pub fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut text))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(text.len() as u64 <= MAX_BYTES, "{} is larger than 1 MiB", path.display());
    Ok(text)
}

/// Each path that the files give for `key`, the one that overrides the others first, even if the files have errors.
pub fn salvage_paths(given: Option<&Path>, key: &str) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    let main = given.unwrap_or(Path::new(super::DEFAULT_FILE));
    let mut bytes = 0;
    for path in list(given).unwrap_or_else(|_| vec![main.into()]) {
        match read(&path) {
            Ok(text) if bytes <= MAX_TOTAL_BYTES => {
                bytes += text.len();
                found.extend(super::fragment::salvage_path(&text, &path, key));
            }
            Ok(_) => break,
            // A mistyped --config must not lead to some other daemon.
            Err(error) if Some(path.as_path()) == given => return Err(error),
            Err(_) => {}
        }
    }
    found.reverse();
    Ok(found)
}
