//! Where the state and the control socket live, for the service and for a user who is only trying nodegate.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use super::files;

const STATE_DIR: &str = "/var/lib/nodegate";
const RUN_DIR: &str = "/run/nodegate";
const SOCKET: &str = "control.sock";

fn uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

fn belongs_to(user: u32, dir: &Path) -> bool {
    fs::symlink_metadata(dir).is_ok_and(|found| found.is_dir() && found.uid() == user)
}

fn is_ours(dir: &Path) -> bool {
    belongs_to(uid(), dir)
}

fn personal_dir() -> PathBuf {
    match std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).filter(|dir| is_ours(dir)) {
        Some(dir) => dir.join("nodegate"),
        None => std::env::temp_dir().join(format!("nodegate-{}", uid())),
    }
}

/// The default state directory and control socket.
pub fn defaults() -> (PathBuf, PathBuf) {
    let choose = |system: &str| if uid() == 0 || is_ours(Path::new(system)) { system.into() } else { personal_dir() };
    (choose(STATE_DIR), choose(RUN_DIR).join(SOCKET))
}

/// Creates a private directory, if there is none.
pub fn prepare_dir(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    check_owner(dir)
}

/// Anybody can make a directory of our name in /tmp before we do.
pub(super) fn check_owner(dir: &Path) -> io::Result<()> {
    if dir == personal_dir() && !is_ours(dir) {
        return Err(io::Error::other("it belongs to another user"));
    }
    Ok(())
}

/// Creates or empties a file. After `sudo nodegate run`, the service must still be able to open it.
pub fn create_file(path: &Path) -> io::Result<File> {
    let file = File::options().write(true).create(true).truncate(true).custom_flags(libc::O_NOFOLLOW).open(path)?;
    if uid() == 0 {
        let dir = fs::metadata(path.parent().unwrap_or(path))?;
        // The unit's capabilities do not allow this, and there it is not needed.
        let _ = fchown(&file, Some(dir.uid()), Some(dir.gid()));
    }
    Ok(file)
}

/// When this returns Ok, the new contents survive a power cut. Until then the old ones do.
pub fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("tmp");
    let written = create_file(&draft).and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()));
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| drop(fs::remove_file(&draft)))?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// Finds the daemon even if the config has errors, because that is when `status` is needed.
pub fn control_socket_for_client(file: Option<&Path>) -> anyhow::Result<PathBuf> {
    let mut named = files::salvage_paths(file, "control_socket")?.into_iter();
    // A daemon that has refused the latest file still listens where an earlier one said.
    let configured = named.clone().find(|socket| socket.exists()).or(named.next());
    let own = Some(defaults().1).filter(|_| is_ours(&personal_dir()));
    let system = Path::new(RUN_DIR).join(SOCKET);
    let running = own.into_iter().chain([system.clone()]).chain(socket_of_sudo_user()).find(|socket| socket.exists());
    Ok(configured.or(running).unwrap_or(system))
}

/// Where a daemon listens that the user behind `sudo` started. sudo drops XDG_RUNTIME_DIR, so this tries its usual value.
fn socket_of_sudo_user() -> Option<PathBuf> {
    let user = std::env::var("SUDO_UID").ok()?.parse().ok()?;
    let dirs = [format!("/run/user/{user}/nodegate").into(), std::env::temp_dir().join(format!("nodegate-{user}"))];
    dirs.into_iter().filter(|dir| belongs_to(user, dir)).map(|dir| dir.join(SOCKET)).find(|socket| socket.exists())
}
