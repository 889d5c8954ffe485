//! What installs nodegate on a machine or a cluster, made from the files in `systemd/`, `config/` and `packaging/`.

pub mod butane;
pub mod cloud_init;
mod download;
mod files;
pub mod ignition;
pub mod kubernetes;
pub mod settings;

pub use download::{Checksum, Url};

/// What user data installs.
pub struct Install {
    pub url: Url,
    pub checksum: Checksum,
    /// The text of `nodegate.toml`.
    pub config: String,
}
